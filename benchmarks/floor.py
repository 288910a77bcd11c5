"""Bare grpc.aio on uvloop, awaiting writes of ready bytes: what the library alone costs."""

import asyncio
import functools
import sys

import grpc
import uvloop
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

# About the pace of the real scheduler at 128 streams.
STEP_SECONDS = 0.05
CHUNK = pb.GenerateResponse(request_id="0" * 9, chunk={"token_ids": [1]}).SerializeToString()
HEALTHY = pb.HealthCheckResponse(healthy=True).SerializeToString()


@functools.cache
def complete(tokens):
    return pb.GenerateResponse(
        complete={"output_ids": [1] * tokens, "completion_tokens": tokens}
    ).SerializeToString()


async def serve(port):
    step = asyncio.Event()

    async def generate(request, context):
        tokens = pb.GenerateRequest.FromString(request).sampling_params.max_new_tokens
        for _ in range(tokens):
            await step.wait()
            await context.write(CHUNK)
        await context.write(complete(tokens))

    async def health_check(request, context):
        return HEALTHY

    handlers = {
        "Generate": grpc.unary_stream_rpc_method_handler(generate),
        "HealthCheck": grpc.unary_unary_rpc_method_handler(health_check),
    }
    server = grpc.aio.server()
    server.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler("sglang.grpc.scheduler.SglangScheduler", handlers)]
    )
    server.add_insecure_port(f"127.0.0.1:{port}")
    await server.start()
    while True:
        await asyncio.sleep(STEP_SECONDS)
        step.set()
        step.clear()


if __name__ == "__main__":
    uvloop.run(serve(sys.argv[-1]))
