import argparse
import io
import sys
import time
import uuid
import zipfile

import grpc
from smg_grpc_proto.generated import common_pb2
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb
from smg_grpc_proto.generated.sglang_scheduler_pb2_grpc import SglangSchedulerStub
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from smg_grpc_servicer.cli import client
from smg_grpc_servicer.errors import FatalError


def run(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    parser.add_argument("text", help="the prompt")
    parser.add_argument("--address", default=client.SERVING_ADDRESS, help="default: %(default)s")
    parser.add_argument("--max-tokens", type=int, default=48, help="default: %(default)s")
    parser.add_argument(
        "--temperature", type=float, default=0.7, help="0 is greedy (default: %(default)s)"
    )
    parser.add_argument(
        "--wait", type=float, default=120, help="seconds to wait for a loading server"
    )
    client.add_connection_flags(parser)
    args = parser.parse_args(argv)
    if not 0 <= args.max_tokens < 2**32:
        parser.error("--max-tokens must be 0 or more")
    try:
        with client.open_channel(args) as channel:
            stub = SglangSchedulerStub(channel)
            _wait_until_started(stub, args.wait)
            _stream(stub, _fetch_tokenizer(stub, args), args)
    except grpc.RpcError as error:
        raise client.call_failed(args, error) from None
    return 0


def _wait_until_started(stub: SglangSchedulerStub, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    said = None
    while True:
        try:
            stub.HealthCheck(pb.HealthCheckRequest(), timeout=5)
            return
        except grpc.RpcError as error:
            # gRPC reports a refused connection as UNAVAILABLE too, and that is not worth a wait.
            starting = error.code() == grpc.StatusCode.UNAVAILABLE and "connect" not in str(
                error.details()
            )
            if not starting or time.monotonic() >= deadline:
                raise
            if said != error.details():
                said = error.details()
                print(f"waiting: {said}", file=sys.stderr)
        time.sleep(0.5)


def _fetch_tokenizer(stub: SglangSchedulerStub, args: argparse.Namespace) -> Tokenizer:
    chunks = stub.GetTokenizer(
        common_pb2.GetTokenizerRequest(), timeout=120, metadata=client.metadata(args)
    )
    with zipfile.ZipFile(io.BytesIO(b"".join(chunk.data for chunk in chunks))) as archive:
        if "tokenizer.json" not in archive.namelist():
            raise FatalError("this client needs a model that comes with a tokenizer.json")
        return Tokenizer.from_buffer(archive.read("tokenizer.json"))


def _stream(stub: SglangSchedulerStub, tokenizer: Tokenizer, args: argparse.Namespace) -> None:
    prompt = tokenizer.encode(args.text).ids
    request = pb.GenerateRequest(
        request_id=uuid.uuid4().hex,
        tokenized=pb.TokenizedInput(original_text=args.text, input_ids=prompt),
        sampling_params=pb.SamplingParams(
            max_new_tokens=args.max_tokens, temperature=args.temperature
        ),
        stream=True,
    )
    decoder = DecodeStream(skip_special_tokens=True)
    # Some tokenizers drop the space before the first token that they are shown.
    for token in prompt:
        decoder.step(tokenizer, token)
    unprinted = args.text
    for response in stub.Generate(request, metadata=client.metadata(args)):
        pieces = (decoder.step(tokenizer, token) or "" for token in response.chunk.token_ids)
        print(unprinted + "".join(pieces), end="", flush=True)
        unprinted = ""
    print()
