"""A server whose smg-grpc-proto has an RPC and fields that we have never heard of."""

import ast
import re
import shutil
from pathlib import Path

import pytest
import smg_grpc_proto
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from smg_grpc_proto.generated import common_pb2 as common

from tests.contract.conftest import OPEN_ADMIN
from tests.support.calls import failure, generate_request
from tests.support.server import ROOT

SERVICE = "/sglang.grpc.scheduler.SglangScheduler"
# Field 99, with the text "x".
NEW_FIELD = b"\x9a\x06\x01x"


def amend(module, change):
    source = module.read_text()
    literal = re.search(r"AddSerializedFile\((b'.*')\)", source)[1]
    file = FileDescriptorProto.FromString(ast.literal_eval(literal))
    change(file, {message.name: message for message in file.message_type})
    module.write_text(source.replace(literal, repr(file.SerializeToString())))


def add_field(message, **options):
    message.field.add(name="novel", number=99, type="TYPE_STRING", label=1, **options)


def newer_scheduler(file, messages):
    method = file.service[0].method.add()
    method.CopyFrom(file.service[0].method[2])
    method.name = "Novel"
    add_field(messages["GenerateRequest"])
    add_field(messages["SamplingParams"], oneof_index=0)


@pytest.fixture
def server(start, tmp_path):
    package = shutil.copytree(smg_grpc_proto.__path__[0], tmp_path / "newer" / "smg_grpc_proto")
    generated = Path(package, "generated")
    amend(generated / "sglang_scheduler_pb2.py", newer_scheduler)
    amend(generated / "common_pb2.py", lambda _, found: add_field(found["StartProfileRequest"]))
    return start(*OPEN_ADMIN, env={"PYTHONPATH": f"{package.parent}:{ROOT}"})


def test_a_new_rpc_is_unimplemented_and_new_fields_are_ignored(server):
    assert failure(server.channel.unary_unary(f"{SERVICE}/Novel"), b"")[0] == "UNIMPLEMENTED"
    generate = server.channel.unary_stream(f"{SERVICE}/Generate")
    request = generate_request(stream=False).SerializeToString()
    assert len(list(generate(request + NEW_FIELD))) == 1
    reply = server.channel.unary_unary(f"{SERVICE}/StartProfile")(NEW_FIELD)
    assert common.ProfileResponse.FromString(reply).success

    # To ignore a new kind of constraint would give an answer that breaks it.
    assert failure(generate, request + b"\x22\x04" + NEW_FIELD) == (
        "UNIMPLEMENTED",
        "sampling_params.novel is newer than this server",
    )
