"""What a worker takes from the headers of a Generate, a Resume or an Embed."""

from typing import NamedTuple

from smg_grpc_servicer.recovery.moving import CONVICTED, TICKET, split_fingerprints
from smg_grpc_servicer.rpc.health_service import Context

_TRACE_HEADERS = ("traceparent", "tracestate")
_LONGEST_TICKET = 64


class Headers(NamedTuple):
    trace: dict[str, str] | None = None
    ticket: str = ""
    # What other replicas have convicted. A caller can only get its own request refused by it.
    convicted: tuple[bytes, ...] = ()

    @property
    def traceparent(self) -> str:
        return self.trace.get("traceparent", "") if self.trace else ""


def read_headers(context: Context) -> Headers:
    given = dict(context.invocation_metadata() or ())
    trace = {name: str(given[name]) for name in _TRACE_HEADERS if name in given}
    convicted = given.get(CONVICTED)
    return Headers(
        trace or None,
        str(given.get(TICKET, ""))[:_LONGEST_TICKET],
        tuple(split_fingerprints(convicted)) if isinstance(convicted, bytes) else (),
    )
