"""The engine interface over scripted schedulers: real processes, real ZeroMQ, no model."""

import argparse
import itertools
import logging
import time
from pathlib import Path

import msgspec
import zmq

from smg_grpc_servicer.errors import FatalError, invalid
from smg_grpc_servicer.health.evidence import Load
from smg_grpc_servicer.ipc.calls import Result, UpdateWeights
from smg_grpc_servicer.ipc.facts import EngineFacts, SeriesLayout, Tracing, Vision
from smg_grpc_servicer.ipc.reports import EngineProcess, KeepsRecord, ReadingFiles, WeightsCached
from smg_grpc_servicer.ipc.work import Detail, Embed, Finish, Generate, Logprobs
from smg_grpc_servicer.manager.notify import notify
from smg_grpc_servicer.manager.zmq_reader import read_forever
from smg_grpc_servicer.standby.handover import wait_for_handover
from smg_grpc_servicer.weights.survey import survey_model
from tests.scripted.scheduler import VOCAB_SIZE, expected_tokens, spawn

CONTEXT_LENGTH = 100_000


def launch(instance):
    parser = argparse.ArgumentParser()
    parser.add_argument("--model-path")
    parser.add_argument("--dp-size", type=int, default=1)
    parser.add_argument("--nnodes", type=int, default=1)
    parser.add_argument("--rendezvous-port", type=int)
    for switch in ("--is-embedding", "--vision", "--no-journal", "--no-kv-events"):
        parser.add_argument(switch, action="store_true")
    parser.add_argument("--otlp-traces-endpoint")
    options = parser.parse_args(instance.settings.engine_argv)
    handover = wait_for_handover(instance, None)
    if Path(options.model_path, "unloadable").exists():
        raise FatalError("the scripted model does not load")
    return ScriptedEngine(instance, options, handover.cached)


def cache_weights(instance):
    model = Path(instance.settings.engine_argv[1])
    while (model / "caching").exists():
        time.sleep(0.02)
    notify(instance, WeightsCached(survey_model(str(model), None, "")))
    time.sleep(3600)


def scripted_facts(**changes):
    facts = EngineFacts(
        sglang_version="scripted",
        device="cpu",
        dp_size=1,
        is_generation=True,
        vocab_size=VOCAB_SIZE,
        context_length=CONTEXT_LENGTH,
        max_input_tokens=CONTEXT_LENGTH - 6,
        max_total_tokens=CONTEXT_LENGTH,
        has_lora=True,
        model_info={"served_model_name": "scripted"},
    )
    return msgspec.structs.replace(facts, **changes)


class ScriptedEngine:
    def __init__(self, instance, options, cached):
        ranks = range(options.dp_size)
        self.facts = scripted_facts(
            dp_size=options.dp_size,
            nodes=options.nnodes,
            rendezvous=options.rendezvous_port and ("127.0.0.1", options.rendezvous_port),
            is_generation=not options.is_embedding,
            vision=Vision(shared_memory=True) if options.vision else None,
            tokenizer_dir=options.model_path,
            model_info={"served_model_name": "scripted", "model_path": options.model_path},
            series=SeriesLayout({"model_name": "scripted"}),
            hidden_states="last",
            hidden_size=4,
            tracing=options.otlp_traces_endpoint and Tracing(options.otlp_traces_endpoint, "test"),
        )
        self.preloaded_adapters = []
        self.publishes_kv_events = not options.no_kv_events
        self.outbox = self.bind(zmq.PULL, f"{instance.engine_dir}/out")
        self.inboxes = [self.bind(zmq.PUSH, f"{instance.engine_dir}/in-{rank}") for rank in ranks]
        self.turns = itertools.cycle(ranks)
        self.loads = [None] * options.dp_size
        self.special = {}
        self.files = cached or survey_model(options.model_path, None, "")
        notify(instance, ReadingFiles(self.files))
        self.start_schedulers(instance, options)

    @staticmethod
    def bind(kind, path):
        socket = zmq.Context.instance().socket(kind)
        socket.set_hwm(0)
        socket.bind(f"ipc://{path}")
        return socket

    def start_schedulers(self, instance, options):
        common = {"directory": options.model_path, "sockets": instance.engine_dir}
        common["journal"] = not options.no_journal
        if options.dp_size == 1:
            self.child = spawn(rank=0, **common)
            pids = [self.child.pid]
        else:
            self.child = spawn(ranks=options.dp_size, **common)
            notify(
                instance, EngineProcess("controller", "data-parallel controller", self.child.pid)
            )
            pids = map(int, self.child.stdout.readline().split())
        for rank, pid in enumerate(pids):
            notify(instance, EngineProcess("scheduler", f"scheduler dp{rank} tp0 pp0", pid, rank))
        ready = 0
        while ready < options.dp_size:
            kind, rank, *fields = msgspec.msgpack.decode(self.outbox.recv())
            if kind == "ready":
                ready += 1
                notify(instance, KeepsRecord(*fields, rank))
        while Path(options.model_path, "loading").exists():
            time.sleep(0.02)

    def start(self, events):
        self.events = events

        def read_one():
            kind, rank, *fields = msgspec.msgpack.decode(self.outbox.recv())
            getattr(self, f"on_{kind}")(rank, *fields)

        read_forever(self.outbox, read_one)

    def submit(self, rid, work, sample):
        generates = isinstance(work, Generate)
        if not generates or work.return_logprob:
            self.special[rid] = work
        spec = {
            "prompt_tokens": len(work.input_ids),
            "first_token": expected_tokens(work.input_ids, 1, sample)[0],
            "count": work.sampling_of(sample)["max_new_tokens"] if generates else 0,
            "made": len(work.progress[sample]) if generates and work.progress else 0,
            "lora_id": work.lora_id,
            "trace": work.trace_headers,
            "stream": generates and work.stream,
            "segment": work.images and work.images.segments and work.images.segments[sample],
            "inline_bytes": len(work.images.pixels.data) if work.images else 0,
        }
        self.send(next(self.turns) if work.dp_rank is None else work.dp_rank, "request", rid, spec)

    def abort(self, rid):
        self.broadcast("abort", rid)

    def forget(self, rid):
        self.special.pop(rid, None)

    def probe(self, rid, dp_rank):
        self.submit(
            rid, Generate(input_ids=[0], dp_rank=dp_rank, sampling={"max_new_tokens": 1}), 0
        )

    def control(self, call_id, operation):
        fields = msgspec.to_builtins(operation)
        self.broadcast("control", call_id, fields.pop("type"), fields)

    def check(self, operation):
        if isinstance(operation, UpdateWeights) and not Path(operation.model_path).is_dir():
            raise invalid("model_path is not a folder")

    def read_loads(self):
        return self.loads

    def freeze_heaps(self):
        self.broadcast("freeze")

    def shut_down(self):
        self.broadcast("shutdown")

    def send(self, rank, *message):
        self.inboxes[rank].send(msgspec.msgpack.encode(message))

    def broadcast(self, *message):
        for rank in range(len(self.inboxes)):
            self.send(rank, *message)

    def on_rows(self, rank, rows):
        special = self.special
        detailed = [
            (rid, tokens, self.detail(rid, tokens, done) if done or rid in special else None)
            for rid, tokens, done in rows
        ]
        self.events.on_rows(rank, detailed)

    def detail(self, rid, tokens, done):
        detail = Detail(finish=Finish("length") if done else None)
        work = self.special.get(rid)
        if isinstance(work, Embed):
            detail.finish.embedding = [float(token) for token in work.input_ids]
        elif work is not None:
            top = (
                [[-1.0] * work.top_logprobs_num] * len(tokens),
                [[7] * work.top_logprobs_num] * len(tokens),
            )
            detail.output_logprobs = Logprobs([-float(token) for token in tokens], tokens, top)
            if work.caller_id == "unencodable":
                detail.output_logprobs.values = ["\ud800"]
            elif work.caller_id == "unreadable":
                detail.output_logprobs.token_ids = [-1]
        return detail

    def on_aborted(self, rank, rid, code, message):
        finish = Finish("abort", code=code, message=message)
        self.events.on_rows(rank, [(rid, [], Detail(finish=finish))])

    def on_health(self, rank, rid, echo):
        self.events.on_health_signal(rid, echo)

    def on_reply(self, rank, call_id, success, message):
        self.events.on_control_reply(call_id, Result(success, message))

    def on_kv(self, rank, number, payload):
        self.events.on_kv_events(rank, number, payload)

    def on_drop_workers(self, rank):
        for link, client in list(self.events._clients.items()):
            if client.segment_prefix:
                link.close()

    def on_log(self, rank, lines):
        for line in range(lines):
            logging.getLogger("smg_grpc_servicer").warning("line %d", line)

    def on_load(self, rank, fields):
        load = self.loads[rank] = Load(dp_rank=rank, **fields)
        load.queued_for_peer = load.awaiting_peer
        waiting = load.queued + load.queued_for_peer
        load.report = {"num_running_reqs": load.running, "num_waiting_reqs": waiting}
        load.report["queues"] = {"waiting": load.queued, "unknown_to_the_router": 1}
