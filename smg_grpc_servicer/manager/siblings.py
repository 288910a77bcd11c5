"""Prefills a request's prompt once, however many samples it has.

The first sample goes ahead. Its first token means that the prompt is in its rank's prefix cache,
and the others then follow it to that rank.
"""

from dataclasses import dataclass, field

from msgspec.structs import replace

from smg_grpc_servicer.ipc.work import Embed, Generate, Work


@dataclass(slots=True)
class Family:
    # As it came, and as it is sent.
    source: Work
    work: Generate
    # By scheduler id, which sample each of the others is.
    waiting: dict[str, int] = field(default_factory=dict)

    def work_on(self, dp_rank: int | None) -> Generate:
        return self.work if dp_rank is None else replace(self.work, dp_rank=dp_rank)


class Siblings:
    def __init__(self) -> None:
        # By the scheduler id of the sample that has gone ahead.
        self.families: dict[str, Family] = {}
        self._of_work: dict[int, Family] = {}
        self._of_waiting: dict[str, Family] = {}

    def __contains__(self, rid: str) -> bool:
        return rid in self._of_waiting

    def __len__(self) -> int:
        return len(self._of_waiting)

    def lead(self, rid: str, source: Work, work: Generate) -> None:
        self.families[rid] = self._of_work[id(source)] = Family(source, work)

    def follow(self, rid: str, work: Work, sample: int) -> bool:
        """False if no sample of this work is ahead."""
        family = self._of_work.get(id(work))
        if family is not None:
            family.waiting[rid], self._of_waiting[rid] = sample, family
        return family is not None

    def release(self, leader: str) -> Family:
        family = self.families.pop(leader)
        del self._of_work[id(family.source)]
        return family

    def withdraw(self, rid: str) -> bool:
        """False if it was not waiting."""
        family = self._of_waiting.pop(rid, None)
        if family is not None:
            del family.waiting[rid]
        return family is not None


def shares_its_prompt(work: Generate | Embed) -> bool:
    """A cached position gives neither a logprob nor a hidden state."""
    if work.samples == 1 or not isinstance(work, Generate):
        return False
    return not (work.return_hidden_states or (work.return_logprob and work.logprob_start_len == 0))


def reporting_at_once(work: Generate, sample: int) -> Generate:
    """A scheduler sends a first token at once, but a continued sample's only with the next ones."""
    if not (work.progress and work.progress[sample]):
        return work
    return replace(work, stream=True, sampling=work.sampling | {"stream_interval": 1})
