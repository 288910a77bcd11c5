"""Makes sure that the server's ports are its own before anything slow starts."""

import errno
import socket

from smg_grpc_servicer.errors import FatalError
from smg_grpc_servicer.settings import Settings


def claim_ports(settings: Settings) -> socket.socket | None:
    """Return a claim on the serving port, to be held for as long as the server runs.

    Workers listen with SO_REUSEPORT, with which a second server would silently take a share of
    the connections. A plain bind finds any listener. The claim, an abstract socket and so one
    per network namespace, covers the moments in which a server of ours has no worker listening.
    """
    ports = {"--metrics-port": settings.metrics_port, "--health-port": settings.health_port}
    if not settings.is_follower:
        ports = {"--port": settings.port, **ports}
    for flag, port in ports.items():
        if port is None:
            continue
        try:
            family, address = resolve(settings.host, port)
            with socket.socket(family) as trial:
                trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                trial.bind(address)
        except OSError as error:
            raise _refusal(settings, flag, port, error) from None
    if settings.is_follower:
        return None
    claim = socket.socket(socket.AF_UNIX)
    try:
        claim.bind(f"\0smg-servicer {resolve(settings.host, settings.port)[1]}")
    except OSError as error:
        claim.close()
        raise _refusal(settings, "--port", settings.port, error) from None
    return claim


def resolve(host: str, port: int) -> tuple[socket.AddressFamily, tuple[str, int]]:
    family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    return family, (str(address[0]), port)


def _refusal(settings: Settings, flag: str, port: int, error: OSError) -> FatalError:
    cause = "it is in use" if error.errno == errno.EADDRINUSE else error.strerror
    return FatalError(f"cannot listen on {settings.address(port)} ({flag}): {cause}")
