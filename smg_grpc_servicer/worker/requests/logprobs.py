"""Logprobs as serialized protobuf, which is a tenth of their size as Python lists."""

from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from smg_grpc_servicer.ipc.work import Candidates, Logprobs

_CHUNK = pb.GenerateResponse.CHUNK_FIELD_NUMBER


def encode_output_logprobs(logprobs: Logprobs) -> bytes:
    values = logprobs.values
    message = pb.OutputLogProbs(
        token_logprobs=[each for each in values if each is not None] if None in values else values,  # type: ignore[arg-type]
        token_ids=logprobs.token_ids,
    )
    # Added in place, since a message that is passed in is copied.
    for top_values, ids in zip(*logprobs.top, strict=True):
        message.top_logprobs.add(values=top_values, token_ids=ids)
    for asked_values, ids in zip(*logprobs.requested, strict=True):
        message.token_ids_logprobs.add(values=asked_values, token_ids=ids)
    return message.SerializeToString()


def in_a_chunk(encoded: bytes, field: int) -> bytes:
    """A GenerateResponse that has only this field of its chunk. Appended to another, it merges."""
    return _length_delimited(_CHUNK, _length_delimited(field, encoded))


def _length_delimited(field: int, content: bytes) -> bytes:
    head, size = bytearray([field << 3 | 2]), len(content)
    while size >= 0x80:
        head.append(size & 0x7F | 0x80)
        size >>= 7
    head.append(size)
    return bytes(head) + content


def encode_input_logprobs(logprobs: Logprobs) -> bytes:
    return pb.InputLogProbs(
        token_logprobs=[pb.InputTokenLogProb(value=value) for value in logprobs.values],
        token_ids=logprobs.token_ids,
        top_logprobs=_positions(logprobs.top),
    ).SerializeToString()


def _positions(candidates: Candidates) -> list[pb.TopLogProbs]:
    # A prompt's first position has none. It stays, empty, so that positions line up.
    return [
        pb.TopLogProbs(values=values, token_ids=ids)
        for values, ids in zip(*candidates, strict=True)
    ]
