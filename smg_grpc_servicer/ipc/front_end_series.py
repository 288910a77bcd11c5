"""The series of SGLang's own front end, which dashboards and autoscalers look for.

They follow its rules: each sample counts as a request, tokens count when it ends, and latencies
include requests that do not stream.
"""

from collections.abc import Sequence

from smg_grpc_servicer.ipc.facts import SeriesLayout

_SECONDS = (0.1, 0.2, 0.4, 0.6, 0.8, 1, 2, 4, 6, 8, 10, 20, 40, 60, 80, 100, 200, 400)
_MILLISECONDS = (2, 4, 6, 8, 10, 15, 20, 25, 30, 35, 40, 60, 80, 100, 200, 400, 600, 800)
FIRST_TOKEN, INTER_TOKEN = "time_to_first_token_seconds", "inter_token_latency_seconds"
END_TO_END = "e2e_request_latency_seconds"
_STREAMING = ("is_streaming", ("true", "false"))
# Each one's meaning, and its own label with the values that exist from the start.
SERIES: dict[str, tuple[str, tuple[str, tuple[str, ...]]]] = {
    "prompt_tokens_total": ("Prompt tokens of requests that have ended.", _STREAMING),
    "generation_tokens_total": ("Tokens made for requests that have ended.", _STREAMING),
    "cached_tokens_total": ("Prompt tokens found in a cache.", ("cache_source", ("device",))),
    "num_requests_total": ("Requests that have ended.", _STREAMING),
    FIRST_TOKEN: ("Until a request's first output.", _STREAMING),
    INTER_TOKEN: ("Between a request's tokens.", ("", ("",))),
    END_TO_END: ("Until a request has ended.", _STREAMING),
}


def bucket_bounds(layout: SeriesLayout) -> dict[str, Sequence[float]]:
    between_tokens = (*(each / 1000 for each in _MILLISECONDS), 1, 2, 4, 6, 8)
    return {
        FIRST_TOKEN: sorted(layout.first_token or _SECONDS),
        INTER_TOKEN: sorted(layout.inter_token or between_tokens),
        END_TO_END: sorted(layout.end_to_end or (*_SECONDS, 600, 1200, 1800, 2400)),
    }
