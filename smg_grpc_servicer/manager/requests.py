"""The table of live requests: whose each one is, and where its output goes."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from msgspec.structs import replace

from smg_grpc_servicer.control.admission import at_the_gate
from smg_grpc_servicer.errors import RequestError, one_line, unreturnable
from smg_grpc_servicer.ipc.calls import Abort, Gate
from smg_grpc_servicer.ipc.link import Link
from smg_grpc_servicer.ipc.work import Detail, Embed, Finish, Generate, Row, Rows, scheduler_id
from smg_grpc_servicer.manager.engine import Engine, EngineRow
from smg_grpc_servicer.manager.siblings import Siblings, reporting_at_once, shares_its_prompt
from smg_grpc_servicer.shm.images import remove_segments
from smg_grpc_servicer.shm.names import SHM_DIR
from smg_grpc_servicer.waiting import wait_for

logger = logging.getLogger(__name__)


@dataclass(slots=True, eq=False)
class Client:
    """A connected worker."""

    link: Link
    segment_prefix: str = ""
    rids: dict[int, str] = field(default_factory=dict)
    serial: int = 0


@dataclass(slots=True)
class _Route:
    client: Client
    key: int
    caller_id: str
    # Its scheduler has been told to abort it.
    is_aborted: bool = False
    is_callers_wish: bool = False


@dataclass(slots=True)
class _Loan:
    """What a scheduler may go on using after an abort, until it says that the request ended."""

    segments: list[str] = field(default_factory=list)
    adapter_name: str | None = None


class RequestTable:
    def __init__(self, engine: Engine, most_waiting: int, engine_id: Callable[[str], str]) -> None:
        """`engine_id` gives the schedulers' id of an adapter, by its name."""
        self._engine = engine
        self._most_waiting = most_waiting
        self._engine_id = engine_id
        self._routes: dict[str, _Route] = {}
        self._by_caller_id: dict[str, set[str]] = {}
        self._loans: dict[str, _Loan] = {}
        self._siblings = Siblings()
        # At the gate: by scheduler id and in the order of arrival, the work and which sample of it.
        self._waiting: dict[str, tuple[Generate | Embed, int]] = {}
        self.gate = Gate()
        # By an adapter's name, how many samples have started with it.
        self.adapter_users: Counter[str] = Counter()

    def __len__(self) -> int:
        return len(self._routes)

    @property
    def in_schedulers(self) -> int:
        return len(self._routes) - len(self._waiting)

    @property
    def behind_siblings(self) -> int:
        return len(self._siblings)

    def begun(self) -> list[str]:
        """The ids of those that a scheduler has, or that one had before a restart."""
        waiting = self._waiting
        return [rid for rid in self._routes if rid not in waiting or waiting[rid][0].is_retry]

    def submit(self, client: Client, work: Generate | Embed) -> None:
        sample = 0
        try:
            waits = self._has_to_wait(work)
            for sample in range(work.samples):
                if _has_finished(work, sample):
                    remove_segments(work.images.segments_of(sample) if work.images else ())
                    continue
                rid = scheduler_id(client.serial, work.key + sample, work.id_prefix)
                if waits:
                    self._waiting[rid] = (work, sample)
                else:
                    self._start(rid, work, sample)
                self._add(rid, client, work, sample)
        except RequestError as error:
            self._refuse(client, work, error, sample)

    def set_gate(self, gate: Gate) -> None:
        self.gate = gate
        for rid, (work, sample) in list(self._waiting.items()):
            try:
                if isinstance(fate := at_the_gate(gate, work), RequestError):
                    raise fate
                if fate == "runs":
                    self._start(rid, work, sample)
                    del self._waiting[rid]
            except RequestError as error:
                self.end([rid], Detail.of_error(error))

    def _has_to_wait(self, work: Generate | Embed) -> bool:
        """Raises RequestError if it may neither start nor wait."""
        if isinstance(fate := at_the_gate(self.gate, work), RequestError):
            raise fate
        is_new = not (work.is_warmup or work.is_replay or work.is_retry)
        if fate == "waits" and is_new and self._new_waiting() + work.samples > self._most_waiting:
            raise RequestError(
                "RESOURCE_EXHAUSTED",
                f"generation is paused, and --max-paused-requests ({self._most_waiting}) "
                "wait already",
            )
        return fate == "waits"

    def _new_waiting(self) -> int:
        return sum(not work.is_retry for work, _ in self._waiting.values())

    def _refuse(
        self, client: Client, work: Generate | Embed, error: RequestError, sample: int
    ) -> None:
        """End the samples from `sample` on, which no scheduler has seen."""
        if work.images:
            for unsent in range(sample, work.samples):
                remove_segments(work.images.segments_of(unsent))
        live = next(each for each in range(sample, work.samples) if not _has_finished(work, each))
        client.link.send(Rows([(work.key + live, [], Detail.of_error(error))]))

    def deliver(self, rows: list[EngineRow], dp_rank: int | None) -> list[tuple[str, Finish]]:
        """Send each worker its rows in one frame. Return the endings that have no owner."""
        routes = self._routes
        frames: dict[Client, list[Row]] = {}
        unowned = []
        for rid, tokens, detail in rows:
            route = routes.get(rid)
            if route is not None:
                frame = frames.get(route.client)
                if frame is None:
                    frame = frames[route.client] = []
                if route.is_aborted and detail and detail.finish and detail.finish.code:
                    # Some of SGLang's queues end an aborted request as a failure, with a filler.
                    tokens, detail = [], Detail(finish=Finish("abort"))
                if route.is_callers_wish and detail and detail.finish:
                    detail.finish.is_callers_wish = True
                frame.append((route.key, tokens, detail))
            if detail is None:
                continue
            detail.dp_rank = dp_rank
            if detail.finish is not None:
                self._end_loan(rid)
                if route is None:
                    unowned.append((rid, detail.finish))
                else:
                    self._remove(rid)
        for client, frame in frames.items():
            try:
                client.link.send(Rows(frame))
            except (TypeError, ValueError, OverflowError):
                self._send_apart(client, frame)
        if self._siblings.families:
            self._send_siblings(rows, dp_rank)
        return unowned

    def cancel(self, client: Client, keys: Iterable[int]) -> None:
        for key in keys:
            if rid := client.rids.get(key):
                self._abort(rid)

    async def abort_caller_id(self, caller_id: str) -> int:
        """End every request with exactly this id, even if its scheduler is frozen."""
        rids = list(self._by_caller_id.get(caller_id, ()))
        for rid in rids:
            self._routes[rid].is_callers_wish = True
        await self.abort(rids, Abort.patience)
        return len(rids)

    async def abort(self, rids: list[str], patience: float) -> None:
        """A scheduler's last row has the tokens that it was holding back, so wait for that."""
        aborted = Detail(finish=Finish("abort"))
        self.end([rid for rid in rids if rid in self._waiting or rid in self._siblings], aborted)
        live = [rid for rid in rids if rid in self._routes]
        for rid in live:
            self._tell_to_abort(rid)
        await wait_for(lambda: self._routes.keys().isdisjoint(live), patience)
        self.end([rid for rid in live if rid in self._routes], aborted)

    def end(self, rids: list[str], detail: Detail) -> None:
        for rid in rids:
            route = self._abort(rid)
            if detail.finish is not None:
                detail.finish.is_callers_wish = route.is_callers_wish
            route.client.link.send(Rows([(route.key, [], detail)]))

    def fail_all(self, error: RequestError) -> None:
        self.end(list(self._routes), Detail.of_error(error))

    def drop_client(self, client: Client) -> None:
        self.cancel(client, list(client.rids))
        if client.segment_prefix:
            written = {path.name for path in SHM_DIR.glob(f"{client.segment_prefix}*")}
            lent = {name for loan in self._loans.values() for name in loan.segments}
            remove_segments(written - lent)

    def _start(self, rid: str, work: Generate | Embed, sample: int) -> None:
        adapter_name = self.gate.adapters[work.lora_id][0].lora_name if work.lora_id else None
        as_sent = replace(work, lora_id=self._engine_id(adapter_name)) if adapter_name else work
        if not (isinstance(as_sent, Generate) and shares_its_prompt(as_sent)):
            self._hand_over(rid, as_sent, sample)
        elif not self._siblings.follow(rid, work, sample):
            self._hand_over(rid, reporting_at_once(as_sent, sample), sample)
            self._siblings.lead(rid, work, as_sent)
        if adapter_name:
            self._loans.setdefault(rid, _Loan()).adapter_name = adapter_name
            self.adapter_users[adapter_name] += 1

    def _send_siblings(self, rows: list[EngineRow], dp_rank: int | None) -> None:
        siblings = self._siblings
        for leader, tokens, detail in rows:
            finish = detail and detail.finish
            if leader not in siblings.families or not (tokens or finish):
                continue
            family = siblings.release(leader)
            if finish and finish.reason == "abort":
                self.end(list(family.waiting), Detail(finish=Finish("abort")))
            work = family.work_on(dp_rank)
            for rid, sample in list(family.waiting.items()):
                try:
                    self._hand_over(rid, work, sample)
                    siblings.withdraw(rid)
                except RequestError as error:
                    self.end([rid], Detail.of_error(error))

    def _hand_over(self, rid: str, work: Generate | Embed, sample: int) -> None:
        try:
            self._engine.submit(rid, work, sample)
        except RequestError:
            raise
        except Exception as error:
            # A request that trips SGLang's own code must not end everyone else's.
            logger.exception("could not hand a request to the engine")
            raise RequestError("INTERNAL", one_line(error)) from error

    def _send_apart(self, client: Client, rows: list[Row]) -> None:
        """So that a row that cannot be encoded fails its own request only."""
        for row in rows:
            try:
                client.link.send(Rows([row]))
            except (TypeError, ValueError, OverflowError) as error:
                self.cancel(client, [row[0]])
                client.link.send(Rows([(row[0], [], Detail.of_error(unreturnable(error)))]))

    def _add(self, rid: str, client: Client, work: Generate | Embed, sample: int) -> None:
        self._routes[rid] = _Route(client, work.key + sample, work.caller_id)
        client.rids[work.key + sample] = rid
        self._by_caller_id.setdefault(work.caller_id, set()).add(rid)
        if work.images and (segments := work.images.segments_of(sample)):
            self._loans.setdefault(rid, _Loan()).segments = segments

    def _abort(self, rid: str) -> _Route:
        if rid in self._siblings.families:
            # Its worker cancels the others too.
            self._siblings.release(rid)
        if self._waiting.pop(rid, None) or self._siblings.withdraw(rid):
            self._end_loan(rid)
        else:
            self._tell_to_abort(rid)
        return self._remove(rid)

    def _tell_to_abort(self, rid: str) -> None:
        route = self._routes[rid]
        if not route.is_aborted:
            route.is_aborted = True
            self._engine.abort(rid)

    def _remove(self, rid: str) -> _Route:
        route = self._routes.pop(rid)
        del route.client.rids[route.key]
        namesakes = self._by_caller_id[route.caller_id]
        namesakes.remove(rid)
        if not namesakes:
            del self._by_caller_id[route.caller_id]
        self._engine.forget(rid)
        return route

    def _end_loan(self, rid: str) -> None:
        loan = self._loans.pop(rid, None)
        if loan is not None:
            remove_segments(loan.segments)
        if loan is not None and loan.adapter_name:
            self.adapter_users -= Counter([loan.adapter_name])


def _has_finished(work: Generate | Embed, sample: int) -> bool:
    return isinstance(work, Generate) and bool(work.progress and work.progress[sample] is None)
