"""A pass-through in bare grpc.aio on uvloop: what the library alone costs a relay."""

import asyncio
import sys

import grpc
import uvloop

SERVICE = "sglang.grpc.scheduler.SglangScheduler"


async def serve(upstream, port):
    channel = grpc.aio.insecure_channel(upstream)

    async def generate(request, context):
        async for response in channel.unary_stream(f"/{SERVICE}/Generate")(request):
            await context.write(response)

    handlers = {"Generate": grpc.unary_stream_rpc_method_handler(generate)}
    # Or gRPC turns calls away once 1,000 wait.
    options = [(f"grpc.server.max_pending_requests{end}", 1 << 20) for end in ("", "_hard_limit")]
    server = grpc.aio.server(options=options)
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE, handlers)])
    server.add_insecure_port(f"127.0.0.1:{port}")
    await server.start()
    await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(serve(*sys.argv[1:]))
