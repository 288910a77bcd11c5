"""Building requests and reading responses."""

import contextlib

import grpc
import pytest
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb


def generate_request(prompt=(1, 2, 3), tokens=4, *, sampling=None, **fields):
    sampling = {"max_new_tokens": tokens, "ignore_eos": True, **(sampling or {})}
    fields = {"stream": True, "logprob_start_len": -1, **fields}
    return pb.GenerateRequest(tokenized={"input_ids": prompt}, sampling_params=sampling, **fields)


def completes(responses):
    """Each sample's `complete`, by index."""
    done = [response.complete for response in responses if response.HasField("complete")]
    return sorted(done, key=lambda complete: complete.index)


def chunks(responses, index=0):
    return [r.chunk for r in responses if r.HasField("chunk") and r.chunk.index == index]


def streamed_tokens(responses, index=0):
    return [token for chunk in chunks(responses, index) for token in chunk.token_ids]


def outcome(stream):
    """Read the stream to its end, and return the name of its status."""
    with contextlib.suppress(grpc.RpcError):
        list(stream)
    return stream.code().name


def failure(call, *args, **kwargs):
    """The name of the status that the call ends with, and its details."""
    with pytest.raises(grpc.RpcError) as caught:  # noqa: PT012
        result = call(*args, **kwargs)
        if isinstance(result, grpc.Call):
            list(result)
    return caught.value.code().name, caught.value.details()
