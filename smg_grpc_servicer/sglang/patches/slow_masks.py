"""Gives up on a constraint whose token masks take long to build. The whole batch waits for them.

Each sample has an allowance of time. A mask earns it a little and spends what it took, so an
ordinary constraint never runs out, however long its answer is. One mask can take minutes and
cannot be interrupted, so a step's masks are built on a thread that can be left behind.
"""

import contextlib
import functools
import os
import queue
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from smg_grpc_servicer.sglang import versions
from smg_grpc_servicer.sglang.patches.patching import replace, require, wrap
from smg_grpc_servicer.sglang.seam import Sglang

# CPU time, so that a throttled or paused process does not blame the request.
_ALLOWANCE = 1.0
_EARNED_BY_A_MASK = 0.02
# Taking in this many known tokens earns as much as one mask.
_TOKENS_FOR_A_MASK = 32
_LOOK_EVERY = 0.01
_LOWEST_PRIORITY = 19
TOO_SLOW = (
    f"the constraint is too costly: its token masks took {_ALLOWANCE:g} s longer than the "
    f"{_EARNED_BY_A_MASK * 1000:g} ms each that is allowed"
)


class _Job(NamedTuple):
    """One sample's masks. `build` hands each to the function that it is given, to be timed."""

    grammar: Any
    build: Callable[[Callable[[Callable[[], None]], None]], None]


class _LeftBehindError(Exception):
    pass


class _Step:
    """The masks that one step still needs."""

    def __init__(self, jobs: Iterable[_Job], masks: Any) -> None:
        self.jobs = deque(job for job in jobs if not is_given_up(job.grammar))
        self.masks = masks
        # Outlines keeps its masks on the device. A thread has a device and a stream of its own, and
        # work on another stream than the sampler's may end after the sampler has read the masks.
        self._stream = None if masks.is_cpu else _accelerator().current_stream(masks.device)
        # Within a step the samples of one constraint share an allowance, or `n` would multiply it.
        self._overspent: defaultdict[object, float] = defaultdict(float)

    def take_the_schedulers_stream(self) -> None:
        # And its device, for good: going back would make a context on the thread's first, GPU 0.
        if self._stream is not None:
            _accelerator().set_stream(self._stream)

    def time_for(self, grammar: Any) -> float:
        shared = max(0.0, _ALLOWANCE - self._overspent[_text(grammar)])
        return min(_allowance(grammar), shared) + _EARNED_BY_A_MASK

    def charge(self, grammar: Any, spent: float) -> None:
        excess = spent - _EARNED_BY_A_MASK
        if excess > 0:
            is_over = spent > self.time_for(grammar)
            self._overspent[_text(grammar)] += excess
            if is_over:
                _give_up_on(grammar)
                return
        grammar.smg_allowance = min(_ALLOWANCE, _allowance(grammar) - excess)


class _Builder:
    """A thread that builds masks, until it is left behind in one."""

    def __init__(self) -> None:
        self._steps: queue.SimpleQueue[_Step] = queue.SimpleQueue()
        self._outcomes: queue.SimpleQueue[Exception | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        # The grammar whose mask is being built, and the thread's CPU time when that began.
        self._current: tuple[Any, float] | None = None
        self._is_left_behind = False
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def build(self, step: _Step) -> bool:
        """False if this builder is lost, with some of the step's jobs still to do."""
        self._steps.put(step)
        while True:
            try:
                error = self._outcomes.get(timeout=_LOOK_EVERY)
            except queue.Empty:
                if self._leave_behind_if_overdue(step):
                    return False
            else:
                if error is not None:
                    raise error
                return True

    def _leave_behind_if_overdue(self, step: _Step) -> bool:
        ident, native_id = self._thread.ident, self._thread.native_id
        assert ident is not None
        assert native_id is not None
        with self._lock:
            if self._current is None:
                return False
            grammar, began = self._current
            spent = time.clock_gettime(time.pthread_getcpuclockid(ident)) - began
            if spent <= step.time_for(grammar):
                return False
            self._is_left_behind = True
            step.charge(grammar, spent)
            with contextlib.suppress(OSError):
                os.setpriority(os.PRIO_PROCESS, native_id, _LOWEST_PRIORITY)
        return True

    def _work(self) -> None:
        import torch

        while not self._is_left_behind:
            step = self._steps.get()
            try:
                step.take_the_schedulers_stream()
                with torch.inference_mode(step.masks.is_inference()):
                    while step.jobs:
                        job = step.jobs.popleft()
                        job.build(functools.partial(self._timed, step, job.grammar))
            except Exception as error:  # noqa: BLE001 - raised again in the scheduler's thread
                self._outcomes.put(error)
            else:
                self._outcomes.put(None)

    def _timed(self, step: _Step, grammar: Any, fill: Callable[[], None]) -> None:
        if is_given_up(grammar):
            return
        began = time.thread_time()
        self._current = (grammar, began)
        fill()
        with self._lock:
            if self._is_left_behind:
                raise _LeftBehindError
            self._current = None
        step.charge(grammar, time.thread_time() - began)


class _Builders:
    def __init__(self) -> None:
        self._builder: _Builder | None = None

    def build(self, step: _Step) -> None:
        while step.jobs:
            self._builder = self._builder or _Builder()
            if not self._builder.build(step):
                self._builder = None


_FOR_EARLIER_TOKENS = _Builders()


class _TimedGrammar:
    def __init__(self, grammar: Any, timed: Callable[[Callable[[], None]], None]) -> None:
        self._grammar = grammar
        self._timed = timed

    def fill_vocab_mask(self, masks: Any, row: int) -> None:
        self._timed(functools.partial(self._grammar.fill_vocab_mask, masks, row))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._grammar, name)


def bound_mask_time(sgl: Sglang, *, speculates: bool) -> None:
    if speculates:
        _bound_tree_mask_time(*versions.tree_mask_builder())
    fill, builders = require(sgl.BaseGrammarObject, "fill_vocab_mask_batched"), _Builders()

    def fill_within_allowances(entries: list[Any], masks: Any) -> None:
        def job(entry: Any) -> _Job:
            return _Job(entry.grammar, lambda timed: timed(lambda: fill([entry], masks)))

        builders.build(_Step(map(job, entries), masks))

    replace(sgl.BaseGrammarObject, "fill_vocab_mask_batched", staticmethod(fill_within_allowances))


def _bound_tree_mask_time(module: Any, function: str) -> None:
    """A verify step has a mask for each drafted token. `function` walks every sample's draft."""
    jobs: list[_Job] = []
    builders = _Builders()

    @wrap(module, "traverse_tree")
    def later(walk: Any, *args: Any, **options: Any) -> None:
        *tree, grammar, masks = args
        jobs.append(
            _Job(
                grammar, lambda timed: walk(*tree, _TimedGrammar(grammar, timed), masks, **options)
            )
        )

    @wrap(module, function)
    def all_together(gather: Any, *args: Any, **kwargs: Any) -> Any:
        masks, grammar = gather(*args, **kwargs)
        if jobs:
            step = _Step(jobs, masks)
            jobs.clear()
            builders.build(step)
        return masks, grammar


def accept_tokens(grammar: Any, tokens: list[int]) -> None:
    for token in tokens:
        grammar.accept_token(token)


def accept_within_allowance(grammar: Any, tokens: list[int]) -> None:
    """A continued request's earlier tokens. Raises ValueError for one that the grammar forbids."""
    import torch

    def accept_all(timed: Callable[[Callable[[], None]], None]) -> None:
        for start in range(0, len(tokens), _TOKENS_FOR_A_MASK):
            timed(
                functools.partial(
                    accept_tokens, grammar, tokens[start : start + _TOKENS_FOR_A_MASK]
                )
            )

    _FOR_EARLIER_TOKENS.build(_Step([_Job(grammar, accept_all)], torch.empty(0)))


def is_given_up(grammar: Any) -> bool:
    return _allowance(grammar) < 0


def _accelerator() -> Any:
    import torch

    return torch.accelerator


def _allowance(grammar: Any) -> float:
    seconds: float = getattr(grammar, "smg_allowance", _ALLOWANCE)
    return seconds


def _text(grammar: Any) -> object:
    # With a reasoning parser, SGLang wraps each grammar in another.
    return getattr(getattr(grammar, "grammar", grammar), "key_string", None)


def _give_up_on(grammar: Any) -> None:
    grammar.smg_allowance = -1.0
    # A thread may still be in its matcher, so nothing else may touch that.
    grammar.accept_token = grammar.rollback = lambda _: None
    grammar.is_terminated = lambda: False
