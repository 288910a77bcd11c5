"""A name server for tests: `*.test` has the addresses in the file $NAMES, and "down" is a failure."""

import os
import socket
from pathlib import Path

_resolve = socket.getaddrinfo


def getaddrinfo(host, port, *args, **kwargs):
    if not str(host).endswith(".test"):
        return _resolve(host, port, *args, **kwargs)
    addresses = Path(os.environ["NAMES"]).read_text().split()
    if addresses == ["down"]:
        raise socket.gaierror(socket.EAI_AGAIN, "Temporary failure in name resolution")
    if not addresses:
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
    return [found for each in addresses for found in _resolve(each, port, *args, **kwargs)]


socket.getaddrinfo = getaddrinfo
