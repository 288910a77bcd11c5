"""Makes decode servers notice that a prefill server has restarted.

They cache its ranks' ports until several heartbeats in a row fail. A restart in place can be over
before that, and every later transfer would then wait on a closed port.
"""

import importlib
import time
from http import HTTPStatus
from typing import Any

from smg_grpc_servicer.sglang.patches.patching import replace, require
from smg_grpc_servicer.sglang.seam import Sglang

_SHORTEST_HEARTBEAT = 2.0


def fail_heartbeats(sgl: Sglang) -> float:
    """Returns the monotonic time at which they pass again, and every decode server knows."""
    interval = max(sgl.envs.SGLANG_DISAGGREGATION_HEARTBEAT_INTERVAL.get(), _SHORTEST_HEARTBEAT)
    misses = max(sgl.envs.SGLANG_DISAGGREGATION_HEARTBEAT_MAX_FAILURE.get(), 1)
    until = time.monotonic() + interval * (misses + 1)
    connections = importlib.import_module("sglang.srt.disaggregation.common.conn")
    server_class = require(connections, "CommonKVBootstrapServer")
    answer = require(server_class, "_handle_health_check")

    async def unless_just_restarted(server: Any, request: Any) -> Any:
        response = await answer(server, request)
        if time.monotonic() < until:
            response.set_status(HTTPStatus.SERVICE_UNAVAILABLE)
        return response

    replace(server_class, "_handle_health_check", unless_just_restarted)
    return until
