"""Where new requests wait while the schedulers are paused, or get new weights."""

from smg_grpc_servicer.errors import RequestError
from smg_grpc_servicer.ipc.work import Embed, Generate


class Gate:
    def __init__(self, most: int) -> None:
        self._most = most
        self.is_closed = False
        # A new engine has to be warmed before it can be paused again.
        self.passes_warmups = False
        # By scheduler id and in the order of their arrival, the work and which sample of it.
        self.waiting: dict[str, tuple[Generate | Embed, int]] = {}

    def holds(self, work: Generate | Embed) -> bool:
        """Raises RequestError if it would have to wait, and there is no room."""
        if not self.is_closed or (work.is_warmup and self.passes_warmups):
            return False
        was_admitted = work.is_warmup or has_begun(work)
        if len(self.waiting) + work.samples > self._most and not was_admitted:
            raise RequestError(
                "RESOURCE_EXHAUSTED",
                f"generation is paused, and --max-paused-requests ({self._most}) wait already",
            )
        return True


def has_begun(work: Generate | Embed) -> bool:
    """Whether an earlier engine had it."""
    return isinstance(work, Generate) and work.progress is not None
