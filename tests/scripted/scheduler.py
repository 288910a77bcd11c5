"""A scheduler that behaves as a script says. Run as a module, with its options as JSON.

Like SGLang's, it aborts by prefix, runs a probe only when idle and otherwise acknowledges it
after a batch, and publishes a load sample on each idle pass and each prefill step.
"""

import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import msgspec
import zmq

from smg_grpc_servicer.ipc.batch_record import BatchRecord

VOCAB_SIZE = 1000
PREFILL_CHUNK = 64


def expected_tokens(prompt, count, sample=0):
    first = sum(prompt) + 100 * sample
    return [(first + position) % VOCAB_SIZE for position in range(count)]


class Script(msgspec.Struct):
    step_time: float = 0.0
    # A step does not end for as long as this is set.
    blocked: bool = False
    admits: bool = True
    waits_on_peer: bool = False
    # Requests whose ids start with this end with an internal error.
    fail_prefix: str | None = None
    failure: str = "scripted failure"
    # A control call does not return for as long as this is set.
    control_blocked: bool = False
    control_fails: bool = False
    update_fails: bool = False
    update_blocked: bool = False
    prefill_chunk: int = PREFILL_CHUNK
    max_running: int = 100_000
    max_queued: int = 100_000
    exit_code: int | None = None
    # A step that would make this token for a client crashes, or never ends.
    crashes_on: int | None = None
    hangs_on: int | None = None
    # A step crashes if it has a request with a prompt longer than this.
    crashes_above: int | None = None
    kv_batches: int = 0
    blocks_in_a_kv_batch: int = 1
    kv_padding: int = 0
    # Messages of these kinds, "request" or "control", are lost.
    loses: list[str] = []
    loses_prefix: str | None = None
    # These two happen in the request manager, each time the script is read.
    drops_workers: bool = False
    log_lines: int = 0


@dataclass(slots=True)
class Request:
    rid: str
    spec: dict
    first_token: int
    unfilled: int
    made: int = 0
    sent: int = 0


class Scheduler:
    def __init__(self, rank, directory, sockets, journal):
        self.rank = rank
        self.script_path = Path(directory, f"script-{rank}.json")
        self.script, self.script_version = Script(), None
        self.journal = open(Path(directory, "journal"), "a", buffering=1) if journal else None  # noqa: SIM115
        context = zmq.Context()
        self.inbox, self.outbox = context.socket(zmq.PULL), context.socket(zmq.PUSH)
        self.inbox.set_hwm(0)
        self.outbox.set_hwm(0)
        self.inbox.connect(f"ipc://{sockets}/in-{rank}")
        self.outbox.connect(f"ipc://{sockets}/out")
        self.queue, self.running, self.acks = [], {}, []
        self.record = BatchRecord()
        self.deferred_flush = None
        self.prefill_work = self.steps = self.kv_sent = 0
        self.load_sent_at = 0.0
        # Its weights are a number that is added to each token.
        weights = Path(directory, "shift.safetensors")
        self.is_paused, self.shift = False, int(weights.read_text()) if weights.exists() else 0
        self.only_trials = False

    def run(self):
        self.send("ready", self.record.path)
        while True:
            self.read_script()
            while self.inbox.poll(0):
                kind, *fields = msgspec.msgpack.decode(self.inbox.recv())
                prefix = self.script.loses_prefix
                if kind in self.script.loses or (kind == "request" and fields[0][0] == prefix):
                    self.note("lost", kind=kind)
                else:
                    getattr(self, f"on_{kind}")(*fields)
            self.retry_flush()
            self.publish_kv_events()
            if self.is_paused:
                self.publish_load()
                self.inbox.poll(50)
                continue
            self.admit()
            self.record.write(
                {rid: (each.sent, self.unsent_tokens(each)) for rid, each in self.running.items()}
            )
            if self.running:
                self.step()
            else:
                self.publish_load()
            if self.acks:
                self.send("health", None, self.acks.pop(0))
            if not self.running:
                self.inbox.poll(50)

    def read_script(self):
        version = self.script_path.stat().st_ino
        if version != self.script_version:
            self.script = msgspec.json.decode(self.script_path.read_bytes(), type=Script)
            self.script_version = version
            self.note("script")
            if self.script.drops_workers:
                self.send("drop_workers")
            if self.script.log_lines:
                self.send("log", self.script.log_lines)
        if self.script.exit_code is not None:
            os._exit(self.script.exit_code)

    def wait_while(self, switch):
        while getattr(self.script, switch):
            time.sleep(0.01)
            self.read_script()

    def on_request(self, rid, spec):
        self.note("request", rid=rid, while_paused=self.is_paused, **spec)
        if rid.startswith("HEALTH_CHECK") and (self.running or self.queue):
            self.acks.append(rid)
        elif self.script.fail_prefix and rid.startswith(self.script.fail_prefix):
            self.end(rid, "INTERNAL", self.script.failure)
        elif len(self.queue) >= self.script.max_queued:
            self.end(rid, "RESOURCE_EXHAUSTED", "The request queue is full.")
        elif spec["segment"] and not self.take_segment(spec["segment"]):
            self.end(rid, "INTERNAL", "the segment is missing")
        else:
            made = spec["made"]
            self.queue.append(
                Request(rid, spec, spec["first_token"], spec["prompt_tokens"], made, made)
            )

    def take_segment(self, name):
        path = Path("/dev/shm", name)
        if not path.exists():
            return False
        self.note("segment", size=path.stat().st_size)
        path.unlink()
        return True

    def on_abort(self, prefix):
        self.note("abort", rid=prefix)
        for request in [*self.queue, *self.running.values()]:
            if request.rid.startswith(prefix):
                if self.running.pop(request.rid, None) is None:
                    self.queue.remove(request)
                else:
                    self.send("rows", [(request.rid, self.unsent_tokens(request), False)])
                self.end(request.rid, None, "Aborted")

    def on_control(self, call_id, name, fields):
        self.note("control", name=name, **fields)
        self.publish_load()
        self.wait_while("control_blocked")
        if name == "UpdateWeights":
            self.wait_while("update_blocked")
        if name == "FlushCache":
            self.deferred_flush = (call_id, time.monotonic() + fields["timeout"])
            self.retry_flush()
            return
        fails = self.script.control_fails or (name == "UpdateWeights" and self.script.update_fails)
        if name in ("Pause", "Continue", "ContinueForTrial"):
            self.is_paused, self.only_trials = name == "Pause", name == "ContinueForTrial"
            if fields.get("mode") == "retract":
                self.queue, self.running = [*self.running.values(), *self.queue], {}
            self.publish_load()
        elif name == "UpdateWeights" and not fails:
            self.shift = int(Path(fields["model_path"], "shift.safetensors").read_text())
        self.send("reply", call_id, not fails, f"{name} done")

    def on_freeze(self):
        self.note("freeze")

    def on_shutdown(self):
        os._exit(0)

    def retry_flush(self):
        if self.deferred_flush:
            call_id, deadline = self.deferred_flush
            idle = not (self.running or (self.queue and not self.is_paused))
            if idle or time.monotonic() >= deadline:
                self.send("reply", call_id, idle and not self.script.control_fails, "")
                self.deferred_flush = None

    def admit(self):
        if self.only_trials:
            self.running |= {each.rid: each for each in self.queue if each.rid.startswith("wtrial")}
            self.queue = [each for each in self.queue if each.rid not in self.running]
        elif self.script.admits and not self.script.waits_on_peer:
            room = self.script.max_running - len(self.running)
            self.running |= {request.rid: request for request in self.queue[:room]}
            del self.queue[:room]

    def step(self):
        if self.script.step_time:
            time.sleep(self.script.step_time)
        self.wait_while("blocked")
        if self.script.crashes_on or self.script.hangs_on:
            self.meet_poison()
        longest = max(each.spec["prompt_tokens"] for each in self.running.values())
        if longest > (self.script.crashes_above or longest):
            os._exit(1)
        self.steps += any(not rid.startswith("HEALTH_CHECK") for rid in self.running)
        rows, prefilled = [], self.prefill_work
        for request in list(self.running.values()):
            if request.unfilled > 0:
                request.unfilled -= self.script.prefill_chunk
                self.prefill_work += 1
                if request.unfilled > 0:
                    continue
            spec = request.spec
            request.made = min(request.made + 1, spec["count"])
            done = request.made == spec["count"]
            if done or spec["stream"] or request.made % 50 == 1:
                rows.append((request.rid, self.unsent_tokens(request), done))
                request.sent = request.made
            if done:
                del self.running[request.rid]
                self.note("end", rid=request.rid)
        if self.prefill_work > prefilled or time.monotonic() - self.load_sent_at > 0.2:
            self.publish_load()
        if rows:
            self.send("rows", rows)

    def unsent_tokens(self, request):
        first = request.first_token + self.shift
        return [(first + i) % VOCAB_SIZE for i in range(request.sent, request.made)]

    def meet_poison(self):
        clients = [each for each in self.running.values() if each.rid[0] in "rt"]
        tokens = {(each.first_token + each.made) % VOCAB_SIZE for each in clients}
        if self.script.crashes_on in tokens:
            os._exit(1)
        if self.script.hangs_on in tokens:
            self.note("hang")
            time.sleep(3600)

    def end(self, rid, code, message):
        self.note("end", rid=rid)
        self.send("aborted", rid, code, message)

    def publish_load(self):
        self.load_sent_at = time.monotonic()
        waiting = "awaiting_peer" if self.script.waits_on_peer else "queued"
        load = {"running": len(self.running), waiting: len(self.queue), "steps": self.steps}
        load["is_paused"] = self.is_paused
        self.send("load", {"stamp": time.time(), "prefill_work": self.prefill_work, **load})

    def publish_kv_events(self):
        while self.kv_sent < self.script.kv_batches:
            count = self.script.blocks_in_a_kv_batch
            event = {
                "type": "BlockStored",
                "block_hashes": list(range(self.kv_sent * count, (self.kv_sent + 1) * count)),
                "parent_block_hash": None,
            }
            event |= {"token_ids": [1, 2] * count, "block_size": 2, "medium": "GPU"}
            self.send(
                "kv",
                self.kv_sent,
                msgspec.msgpack.encode(
                    [time.time(), [event], self.rank, bytes(self.script.kv_padding)]
                ),
            )
            self.kv_sent += 1

    def send(self, kind, *fields):
        self.outbox.send(msgspec.msgpack.encode([kind, self.rank, *fields]))

    def note(self, event, **fields):
        if self.journal:
            self.journal.write(json.dumps({"event": event, "rank": self.rank, **fields}) + "\n")


def spawn(**options):
    command = [sys.executable, "-m", "tests.scripted.scheduler", json.dumps(options)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def control(ranks, **options):
    """As under SGLang's data-parallel controller, the ranks are grandchildren, never reaped."""
    children = [spawn(rank=rank, **options) for rank in range(ranks)]
    print(*(child.pid for child in children), flush=True)
    time.sleep(3600)


if __name__ == "__main__":
    options = json.loads(sys.argv[1])
    if "ranks" in options:
        control(**options)
    else:
        Scheduler(**options).run()
