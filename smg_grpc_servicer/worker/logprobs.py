"""Logprobs as serialized protobuf, which is a tenth of their size as Python lists."""

from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from smg_grpc_servicer.ipc.work import Candidates, Logprobs


def encode_output_logprobs(logprobs: Logprobs) -> bytes:
    return pb.OutputLogProbs(
        token_logprobs=[value for value in logprobs.values if value is not None],
        token_ids=logprobs.token_ids,
        top_logprobs=_positions(logprobs.top),
        token_ids_logprobs=_positions(logprobs.requested),
    ).SerializeToString()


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
