"""What fits the KV cache. A scheduler keeps a request that can never fit at its queue's head."""

from smg_grpc_servicer.errors import FatalError

# Admission holds back a page, and two tokens.
_SPARE_TOKENS = 2


def longest_sequence(pool_tokens: int, page_size: int) -> int:
    """The most tokens, prompt and output together, that an empty pool admits.

    The prompt is rounded up to a page. After a retraction, so is the output so far with it.
    """
    return pool_tokens - page_size - (page_size - 1) - _SPARE_TOKENS


def less_the_decode_reserve(sequence: int, reserve: int) -> int:
    """A decode server admits a request, also a retracted one, only with this much room to grow."""
    if sequence <= reserve + 1:
        raise FatalError(
            f"the KV cache has room for {sequence} tokens, and a decode server holds {reserve} "
            "back for each request: enlarge it, or lower --num-reserved-decode-tokens"
        )
    return sequence - reserve
