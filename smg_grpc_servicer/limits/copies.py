"""A scheduler takes one sample at a time, so a request's contents are copied for each of `n`."""

from smg_grpc_servicer.errors import invalid
from smg_grpc_servicer.ipc.work import CONSTRAINT_OPTIONS, Generate

# Beyond the first copy, which --max-message-mib bounds.
MAX_COPIED_BYTES = 256 << 20
# These are checked and copied one by one, in Python, on the request manager's loop.
MAX_COPIED_ENTRIES = 1 << 18
_BYTES_PER_TOKEN = 8
# An image prompt has three rotary positions beside each token.
_BYTES_PER_IMAGE_PROMPT_TOKEN = 32


def check_copies(work: Generate) -> None:
    """Call it once the pixels have gone to /dev/shm, where all samples share them."""
    copies = work.samples - 1
    entries = len(work.sampling.get("logit_bias", ())) + len(work.token_ids_logprob or ())
    if copies * entries > MAX_COPIED_ENTRIES:
        raise invalid(
            f"n of {work.samples} repeats the {entries} entries of logit_bias and "
            f"token_ids_logprob too often: the limit is {MAX_COPIED_ENTRIES} beyond the first copy"
        )
    size = _size(work)
    if copies * size > MAX_COPIED_BYTES:
        raise invalid(
            f"n of {work.samples} repeats {size} bytes of prompt, tensors and constraint too "
            f"often: the limit is {MAX_COPIED_BYTES >> 20} MiB beyond the first copy"
        )


def _size(work: Generate) -> int:
    texts = [work.logit_processor, *map(work.sampling.get, CONSTRAINT_OPTIONS.values())]
    size = sum(len(text) for text in texts if text)
    if work.images is None:
        return size + len(work.input_ids) * _BYTES_PER_TOKEN
    tensors = (work.images.pixels, *work.images.extras.values())
    size += sum(len(tensor.data) for tensor in tensors)
    return size + len(work.input_ids) * _BYTES_PER_IMAGE_PROMPT_TOKEN
