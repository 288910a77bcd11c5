"""Two real replicas, a relay and the real router."""

import contextlib
from concurrent import futures

import grpc
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from tests.support.relay import Relay
from tests.support.server import free_ports
from tests.support.waiting import wait_until


class Fleet(contextlib.ExitStack):
    """`launch` takes a port, and gives a server on it."""

    def __init__(self, directory, launch):
        super().__init__()
        self.directory, self._launch = directory, launch

    def open(self, *relay_flags):
        self.replicas = [self.enter_context(self._launch(free_ports())) for _ in range(2)]
        self.relay = self.enter_context(Relay(self.directory, self.replicas, *relay_flags))
        self.mend()
        self.router = self.router_before(self.relay)
        return self

    def router_before(self, relay):
        router = self.enter_context(relay.router(self.directory, "--policy", "round_robin"))
        wait_for_both(router)
        return router

    def mend(self):
        """Starts another in the place of each that has ended."""
        for position, server in enumerate(self.replicas):
            if server.process.poll() is not None:
                self.replicas[position] = self.enter_context(self._launch(server.port))
        for server in self.replicas:
            server.wait_ready().wait_weights_id()
        self.relay.wait_ready(2)

    def inject(self, **faults):
        for server in self.replicas:
            server.inject(**faults)


def wait_for_both(router):
    def has_both():
        workers = router.get("/workers")["workers"] if router.is_ready() else []
        return [each["is_healthy"] for each in workers] == [True, True]

    wait_until(has_both, 90, "two healthy workers")


@contextlib.contextmanager
def breaking_before_complete(server):
    """Yields an address for this server, where each Generate breaks in place of its `complete`."""

    class Breaker(grpc.GenericRpcHandler):
        def service(self, details):
            def answer(request, context):
                call = server.channel.unary_stream(details.method)
                responses = call(request, metadata=details.invocation_metadata)
                context.add_callback(responses.cancel)
                try:
                    for response in responses:
                        is_generate = details.method.endswith("/Generate")
                        if is_generate and pb.GenerateResponse.FromString(response).HasField(
                            "complete"
                        ):
                            context.abort(grpc.StatusCode.UNAVAILABLE, "broken")
                        yield response
                except grpc.RpcError as error:
                    context.abort(error.code(), error.details())

            return grpc.unary_stream_rpc_method_handler(answer)

    breaker = grpc.server(futures.ThreadPoolExecutor(64), [Breaker()])
    address = f"127.0.0.1:{free_ports(1)}"
    breaker.add_insecure_port(address)
    breaker.start()
    try:
        yield address
    finally:
        breaker.stop(None)
