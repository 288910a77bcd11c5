"""Requests that were hurt are named, within a bound."""

import asyncio
import logging

from smg_grpc_servicer.logs.requests import RequestLines, ids_of
from tests.support.logs import request_lines


async def test_a_flood_of_refusals_is_bounded_and_leaves_room_for_a_whole_batch(
    capsys, caplog, monkeypatch
):
    monkeypatch.setattr(logging.getLogger("smg_grpc_servicer"), "propagate", True)
    caplog.set_level("WARNING", "smg_grpc_servicer")
    lines = RequestLines("worker 0", "text")
    for _ in range(20_000):
        lines.tell_of_harm({"request_id": "refused"}, is_refusal=True)
    for number in range(8192):
        lines.tell_of_harm({"request_id": f"{number}\nforged"})
    await asyncio.sleep(0)
    lines.close()
    named = [each["request_id"] for each in request_lines(capsys.readouterr().err)]
    assert named[-8192:] == [f"{number}\nforged" for number in range(8192)]
    assert 1000 <= named.count("refused") < 1050
    assert f"{20_000 - named.count('refused')} more requests were hurt" in caplog.text


def test_only_a_routers_suffix_and_a_real_traceparent_give_further_ids():
    uuid = "0b9f6c1e-8a43-4f0e-9d55-3a1f2c7e6b10"
    assert ids_of(uuid, "mine") == {"request_id": uuid}
    assert ids_of(f"cmpl-1-{uuid}", f"00-{'a' * 32}-{'b' * 16}-01") == {
        "request_id": f"cmpl-1-{uuid}",
        "router_id": "cmpl-1",
        "trace_id": "a" * 32,
    }
