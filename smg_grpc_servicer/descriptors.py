"""Keeps clients' connections from taking the file descriptors that a restart needs."""

import resource

# As SGLang asks for its own processes.
_ENOUGH = 65_536
# For links to our other processes, images in /dev/shm, and connections that are being turned away.
_RESERVE = 256


def raise_the_limit() -> None:
    """The usual soft limit of 1,024 is for programs that call select()."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _ENOUGH)), hard))


def most_connections() -> int:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return max(limit - _RESERVE, limit // 2)
