"""What an Embed costs the front end, on a one-layer BERT."""

import contextlib

from benchmarks import contenders
from benchmarks.contenders import OURS, PYTHON
from benchmarks.load import microseconds_of, run_embeds
from tests.support.models import tiny_bert

REQUESTS, TOKENS = 1024, 32


def measure(directory, rounds, record):
    flags = ("--model-path", tiny_bert(), "--is-embedding")
    # We would add these by ourselves, and the incumbent needs them.
    flags += ("--disable-radix-cache", "--chunked-prefill-size", -1, "--mem-fraction-static", 0.5)
    with contextlib.ExitStack() as stack:
        servers = {}
        for name in (OURS, PYTHON):
            servers[name] = stack.enter_context(contenders.running(name, directory, *flags))
            run_embeds(servers[name].address, REQUESTS, TOKENS)
        for name in contenders.in_turns(servers, 2 * rounds, "Embed"):
            server = servers[name]
            _, cost = microseconds_of(
                server.front_end(), run_embeds, server.address, REQUESTS, TOKENS
            )
            record("CPU per Embed (us)", name, cost / REQUESTS)
