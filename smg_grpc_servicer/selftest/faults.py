"""The checks of health and recovery."""

import asyncio
import signal
import time
from collections.abc import Callable

from smg_grpc_servicer.ipc.offline import Answer
from smg_grpc_servicer.selftest.agreement import count_near_ties
from smg_grpc_servicer.selftest.findings import CheckError, DoesNotApplyError, Finding, passed
from smg_grpc_servicer.selftest.processes import LOOK_EVERY, send_signal
from smg_grpc_servicer.selftest.subject import Subject

_STREAM_TOKENS = 128
# Beyond the stall timeout: verdicts come four times a second, and a probe may take one.
_SLACK_SECONDS = 3
# SGLang sizes its cache from the free memory, so a smaller one means that the old engine kept some.
_LEAST_CACHE_SHARE = 0.98


async def prefill(subject: Subject) -> Finding:
    server, length = subject.server, subject.model.max_req_input_len
    [prompt] = subject.new_prompts(1, length, "prefill")
    began, slowest, complaint = time.monotonic(), 0.0, ""
    async with asyncio.TaskGroup() as group:
        request = group.create_task(_ask(subject, prompt, 1))
        while not request.done():
            if not await server.probe("readiness"):
                complaint = complaint or await server.why_unready() or "a probe got no answer"
            for rank in (await server.status()).ranks:
                if rank.state != "idle":
                    slowest = max(slowest, min(rank.progress_age_seconds, time.monotonic() - began))
            await asyncio.wait([request], timeout=LOOK_EVERY)
    seconds = time.monotonic() - began
    figures = {"prompt_tokens": length, "seconds": seconds, "slowest_step_seconds": slowest}
    detail = f"a prompt of {length} tokens, which took {seconds:.1f} s"
    if complaint:
        return Finding("failed", f"not ready during {detail}: {complaint}", figures)
    return Finding("passed", f"ready throughout {detail}", figures)


async def freeze(subject: Subject) -> Finding:
    server, limit = subject.server, subject.server.settings.stall_timeout
    schedulers, frozen = await server.schedulers(), asyncio.Event()

    def stop_them() -> None:
        send_signal(schedulers, signal.SIGSTOP)
        frozen.set()

    try:
        async with asyncio.TaskGroup() as group:
            # --release-on-stall would rightly end an Embed, which has sent nothing.
            if subject.model.is_generation:
                group.create_task(_ask_and_disturb(subject, stop_them))
            else:
                stop_them()
            await frozen.wait()
            began = time.monotonic()
            # An idle rank is first asked after half the timeout.
            most = 1.5 * limit + _SLACK_SECONDS
            if not await server.wait_for_probe("readiness", False, most):
                raise CheckError(f"still ready after its schedulers were frozen for {most:.0f} s")
            noticed = time.monotonic() - began
            if not await server.probe("liveness"):
                raise CheckError("liveness failed with readiness, before --hang-timeout")
            send_signal(schedulers, signal.SIGCONT)
            if not await server.wait_for_probe("readiness", True, most):
                raise CheckError(f"not ready again after the freeze: {await server.why_unready()}")
    finally:
        send_signal(schedulers, signal.SIGCONT)
    return passed(
        f"not ready {noticed:.1f} s after the schedulers froze, and ready once they went on",
        seconds_to_notice=noticed,
    )


async def kill(subject: Subject) -> Finding:
    server = subject.server
    before = (await server.status()).recovery
    if not before.restarts_allowed:
        raise DoesNotApplyError("restarts are off")
    await server.wait_for_standby()
    victim, killed_at = (await server.schedulers())[-1:], 0.0

    def kill_one() -> None:
        nonlocal killed_at
        killed_at = time.monotonic()
        send_signal(victim, signal.SIGKILL)

    async with asyncio.TaskGroup() as group:
        request = group.create_task(_ask_and_disturb(subject, kill_one))
        await server.wait_for(lambda status: status.recovery.restarts > before.restarts)
        was_under_way = not request.done()
        await server.wait_until_serving()
        seconds = time.monotonic() - killed_at
    if not was_under_way:
        raise CheckError("the request was over before the restart began, which proves nothing")
    if answer := request.result():
        await count_near_ties(server.client, subject.texts[:1], [answer], subject.args)
    had, has = (
        subject.args["max_total_tokens"],
        (await server.client.server_args())["max_total_tokens"],
    )
    if has < _LEAST_CACHE_SHARE * had:
        raise CheckError(
            f"the new engine has memory for {has:.0f} tokens, and the old had {had:.0f}"
        )
    return passed(
        f"serving {seconds:.1f} s after a scheduler was killed, and its request went on unchanged",
        restart_seconds=seconds,
    )


async def _ask(subject: Subject, prompt: list[int], count: int) -> None:
    if subject.model.is_generation:
        await subject.server.client.stream(prompt, count)
    else:
        await subject.server.client.embed(prompt)


async def _ask_and_disturb(subject: Subject, disturb: Callable[[], None]) -> Answer | None:
    """At the first token. An Embed has no middle, so it is sent to frozen schedulers."""
    server, prompt = subject.server, subject.texts[0]
    if subject.model.is_generation:
        count = subject.tokens_that_fit(_STREAM_TOKENS)
        return await server.client.stream(prompt, count, at_first_token=disturb)
    schedulers = await server.schedulers()
    send_signal(schedulers, signal.SIGSTOP)
    try:
        async with asyncio.TaskGroup() as group:
            group.create_task(server.client.embed(prompt))
            await server.wait_for(lambda status: status.requests_in_flight)
            disturb()
    finally:
        send_signal(schedulers, signal.SIGCONT)
    return None
