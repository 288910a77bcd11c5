"""Building requests and reading responses."""

import contextlib

import grpc
import pytest
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from smg_grpc_servicer.proto.streams_pb2 import ResponseWeights, ResumeRequest
from smg_grpc_servicer.proto.streams_pb2_grpc import StreamsStub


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


def weights_ids(responses):
    """Those that the responses name, in order."""
    notes = (ResponseWeights.FromString(each.SerializeToString()) for each in responses)
    return [note.weights_id for note in notes if note.HasField("weights_id")]


def resume(server, request, responses, weights_id=None, **options):
    weights_id = weights_ids(responses)[-1] if weights_id is None else weights_id
    asked = ResumeRequest(request=request, responses=responses, weights_id=weights_id)
    return StreamsStub(server.channel).Resume(asked, timeout=120, **options)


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
