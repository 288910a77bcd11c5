"""A name server: `*.test` and `*.svc` have the addresses in $NAMES, where "down" is a failure."""

import os
import socket
from pathlib import Path

_resolve = socket.getaddrinfo


def getaddrinfo(host, port, *args, **kwargs):
    if not str(host).endswith((".test", ".svc")):
        return _resolve(host, port, *args, **kwargs)
    addresses = Path(os.environ["NAMES"]).read_text().split()
    if addresses == ["down"]:
        raise socket.gaierror(socket.EAI_AGAIN, "Temporary failure in name resolution")
    if not addresses:
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
    return [found for each in addresses for found in _resolve(each, port, *args, **kwargs)]


socket.getaddrinfo = getaddrinfo
