"""The patches of SGLang by name: which can be turned off, and what that costs."""

import difflib
from typing import NamedTuple

EVERY_PATCH = "all"


class Patch(NamedTuple):
    # What happens without it.
    cost: str
    # The patches without which it would do harm, or nothing.
    needs: tuple[str, ...] = ()


OPTIONAL = {
    "aborts": Patch("many aborts at once hold up the scheduler"),
    "adapter_trial": Patch("an adapter that does not fit crashes the engine at its first use"),
    "batches": Patch(
        "a request that crashes the engine is not found, and can use up the restarts",
        ("continuations",),
    ),
    "continuations": Patch("a stream that has had tokens cannot outlive its engine or its replica"),
    "crashes": Patch("only the log tells why a scheduler gave up"),
    "device_memory": Patch("under MIG, the request manager and its standby take GPU memory"),
    "embeddings": Patch("embeddings ignore the model's modules.json, and can be wrong"),
    "encoders": Patch(
        "embeddings of ModernBERT, RoBERTa and bidirectional decoders can be wrong", ("embeddings",)
    ),
    "hidden_states": Patch("a request for the hidden states of a chunked prompt fails"),
    "image_attention": Patch("Gemma's answers about images can be wrong", ("whole_images",)),
    "inner_sockets": Patch("the schedulers' sockets, which have no password, are on the network"),
    "json_logs": Patch("under --log-format json, SGLang's records lose their level"),
    "lean_outputs": Patch("each step's output takes more CPU"),
    "own_requests": Patch("probes and warm-ups enter the prefix cache and SGLang's counters"),
    "prefill_restarts": Patch("decode servers can miss a prefill server's restart, and time out"),
    "profiles": Patch("a profile that cannot be written crashes the engine"),
    "queue_times": Patch("queue times are not measured"),
    "retractions": Patch("after a pause, a full queue ends streams, and aborted ones can go on"),
    "sampling_guard": Patch(
        "NaN, or a constraint with no token left, crashes the engine or streams as an answer"
    ),
    "slow_masks": Patch("one slow constraint holds up the whole batch", ("sampling_guard",)),
    "speculation": Patch(
        "under speculative decoding, NaN streams as an answer and a stop can be overrun",
        ("sampling_guard",),
    ),
    "trials": Patch("new weights cannot be tried, so weight updates are refused"),
    "unpinned_adapters": Patch("on a CPU, a server with adapters does not start"),
    "vision_models": Patch(
        "answers of Gemma 3 about images, and of Llama 4 on a CPU, can be wrong"
    ),
    "weight_updates": Patch("weight updates are refused", ("trials",)),
    "whole_images": Patch("a chunk of a prompt can end inside an image"),
    "window_cache": Patch("under torch_native, models with a sliding window can be wrong"),
    "window_capacity": Patch(
        "a prompt too long for the sliding layers' cache can block all others"
    ),
}
# And what the server needs each for.
ESSENTIAL = {
    "load_samples": "the health checks need it to tell a busy scheduler from a stuck one",
    "special_tokens": "the request manager learns the model's special tokens through it",
}


def parse_disabled(text: str) -> tuple[str, ...]:
    """Raises ValueError, with words that follow the flag's name."""
    names = set(text.lower().replace("-", "_").replace(",", " ").split())
    for name in sorted(names - {EVERY_PATCH, *OPTIONAL}):
        if name in ESSENTIAL:
            raise ValueError(f"cannot turn {name} off: {ESSENTIAL[name]}")
        known = difflib.get_close_matches(name, OPTIONAL, 1) or [EVERY_PATCH, *OPTIONAL]
        raise ValueError(f"knows no patch {name!r}: try {', '.join(known)}")
    if EVERY_PATCH in names:
        return tuple(OPTIONAL)
    for name in sorted(names):
        needing = [other for other, patch in OPTIONAL.items() if name in patch.needs]
        if left_on := [other for other in needing if other not in names]:
            raise ValueError(
                f"cannot turn {name} off alone: it is needed by {' and '.join(left_on)}. "
                f"Use {','.join(sorted([*names, *left_on]))}"
            )
    return tuple(sorted(names))
