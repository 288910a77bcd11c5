"""The engine interface, over SGLang's own ZeroMQ sockets."""

import asyncio
import functools
from typing import Any

import zmq

from smg_grpc_servicer.errors import cannot
from smg_grpc_servicer.health.evidence import Load
from smg_grpc_servicer.instance import Instance
from smg_grpc_servicer.ipc.calls import Adapter, Control, UpdateWeights
from smg_grpc_servicer.ipc.facts import EngineFacts
from smg_grpc_servicer.ipc.files import Files
from smg_grpc_servicer.ipc.work import Embed, Generate
from smg_grpc_servicer.manager.engine import EngineEvents
from smg_grpc_servicer.manager.notify import open_record
from smg_grpc_servicer.manager.zmq_reader import read_forever
from smg_grpc_servicer.sglang import controls, versions
from smg_grpc_servicer.sglang.checkpoints import check_checkpoint
from smg_grpc_servicer.sglang.embedding_model import check_new_modules
from smg_grpc_servicer.sglang.inputs import Inputs
from smg_grpc_servicer.sglang.kv_events import KvSubscriber
from smg_grpc_servicer.sglang.loads import LoadReader
from smg_grpc_servicer.sglang.model import Model
from smg_grpc_servicer.sglang.outputs import Outputs
from smg_grpc_servicer.sglang.seam import Sglang

# As often as the data-parallel controller reads the samples to balance by.
_RELAY_EVERY = 0.02


class SglangEngine:
    facts: EngineFacts
    files: Files

    def __init__(self, sgl: Sglang, model: Model, port_args: Any, instance: Instance) -> None:
        self._record = open_record(instance, None)
        self._sgl = sgl
        self._model = model
        self._patches = instance.settings.patches
        self._traced: dict[str, Any] = {}
        self._is_leader = not instance.settings.is_follower
        args = model.args
        rank_count = versions.dp_rank_count(sgl) if self._is_leader else 0
        self._loads = LoadReader(sgl, port_args, rank_count)
        self._kv_events = KvSubscriber(sgl, args.kv_events_config, rank_count)
        self.publishes_kv_events = bool(self._kv_events.sockets)
        self.preloaded_adapters = [
            Adapter(ref.lora_id, ref.lora_name, ref.lora_path, bool(ref.pinned))
            for ref in args.lora_paths or ()
        ]
        self._receivers: list[zmq.Socket[bytes]] = []
        if not self._is_leader:
            return
        bind = functools.partial(sgl.get_zmq_socket, zmq.Context.instance(), bind=True)
        self._sender = bind(zmq.PUSH, port_args.scheduler_input_ipc_name)
        self._receivers = [
            bind(zmq.PULL, port_args.detokenizer_ipc_name),
            bind(zmq.PULL, port_args.tokenizer_ipc_name),
        ]
        # It serves prefill's peers for as long as something refers to it.
        self._bootstrap_server = sgl.start_disagg_service()
        if tracing := model.tracing:
            sgl.process_tracing_init(
                tracing.endpoint, tracing.service_name, trace_modules=args.trace_modules
            )
            sgl.trace_set_thread_info("Request manager")

    def finish_loading(self, scheduler_info: dict[str, Any], files: Files) -> None:
        self.files = files
        # A scheduler tells its admission limit only in the load samples of its running loop.
        load = self._loads.wait_for_first()
        max_running = load.report["max_running_requests"] if load else None
        self.facts = self._model.facts(scheduler_info, max_running)
        if not self._patches["continuations"]:
            self.facts.continues = "disabled"
        model = self._model
        self._inputs = Inputs(self._sgl, self.facts, model.tokenizer, model.position_processor)

    def start(self, events: EngineEvents) -> None:
        drafts = (self._model.args.speculative_num_draft_tokens or 1) - 1
        outputs = Outputs(
            self._sgl, events, self._send, drafts, has_queue_times=self._patches["queue_times"]
        )
        self._continued = outputs.continued

        def read_one(socket: "zmq.Socket[bytes]") -> None:
            outputs.dispatch(self._sgl.sock_recv(socket))

        for socket in self._receivers:
            read_forever(socket, functools.partial(read_one, socket))
        self._kv_events.start(events)
        if self._loads.relay is not None:
            self._relay_loads()

    def submit(self, rid: str, work: Generate | Embed, sample: int) -> None:
        # Images and texts pass through native code here, which can end this process.
        if work.images or not work.input_ids:
            self._record.write({rid: (0, [])})
        try:
            request = self._inputs.request(rid, work, sample)
        finally:
            self._record.write({})
        if self.facts.tracing and not (work.is_warmup or work.is_replay):
            stats = self._traced[rid] = request.time_stats
            stats.init_trace_ctx(rid, getattr(request, "bootstrap_room", None), work.trace_headers)
            stats.set_created_time()
            stats.set_tokenize_finish_time()
        if isinstance(work, Generate) and work.progress and (earlier := work.progress[sample]):
            self._continued[rid] = len(earlier)
        self._send_request(request)

    def abort(self, rid: str) -> None:
        self._send(self._sgl.AbortReq(rid=rid))

    def forget(self, rid: str) -> None:
        self._continued.pop(rid, None)
        if stats := self._traced.pop(rid, None):
            stats.set_finished_time()

    def probe(self, rid: str, dp_rank: int) -> None:
        self._send_request(self._inputs.probe(rid, dp_rank))

    def control(self, call_id: str, operation: Control) -> None:
        for message in controls.messages(self._sgl, self.facts, call_id, operation):
            self._send(message)

    def check(self, operation: Control) -> None:
        controls.check(operation, self.facts)
        if isinstance(operation, UpdateWeights):
            if not self._patches["weight_updates"]:
                raise cannot("--disable-patches has weight_updates, without which none is safe")
            check_checkpoint(operation, self._model.args, self._model.served_config)
            check_new_modules(operation.model_path, self._model.config)

    def read_loads(self) -> list[Load | None]:
        return self._loads.read()

    def freeze_heaps(self) -> None:
        if self._is_leader:
            self._send(versions.freeze_gc_request(self._sgl, self._model.args.gc_threshold))

    def shut_down(self) -> None:
        if self._is_leader:
            self._send(self._sgl.ShutdownReq())

    def _relay_loads(self) -> None:
        # On a timer, since an idle scheduler sends samples as fast as it can.
        self._loads.relay.poll()
        asyncio.get_running_loop().call_later(_RELAY_EVERY, self._relay_loads)

    def _send_request(self, request: Any) -> None:
        request.wrap_pickle_fields()
        self._send(request)

    def _send(self, message: Any) -> None:
        # The queue has no limit, so this blocks only while no scheduler is connected. They
        # connect before they report ready, and the supervisor ends us when one is gone.
        self._sgl.sock_send(self._sender, message)
