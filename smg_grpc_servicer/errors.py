"""Errors that say whose fault it is."""

import json
from typing import Literal

# Names of grpc.StatusCode members. They are strings so that they can cross our sockets.
Code = Literal[
    "CANCELLED",
    "DATA_LOSS",
    "DEADLINE_EXCEEDED",
    "FAILED_PRECONDITION",
    "INTERNAL",
    "INVALID_ARGUMENT",
    "NOT_FOUND",
    "OUT_OF_RANGE",
    "PERMISSION_DENIED",
    "RESOURCE_EXHAUSTED",
    "UNAUTHENTICATED",
    "UNAVAILABLE",
    "UNIMPLEMENTED",
]
Trailers = tuple[tuple[str, str | bytes], ...]

NEEDS_ONE_NODE = "needs a server on one node: several restart together only as a group"


class FatalError(Exception):
    """A process cannot start or go on. The message is the one line that the operator reads."""

    # What stands before it on that line.
    context = ""
    exit_code = 1


class UnsoundEngineError(FatalError):
    """The engine keeps failing, and no request is to blame. So the machine may be."""

    exit_code = 3


class RequestError(Exception):
    """One call ends with this gRPC status; nothing else is affected."""

    def __init__(self, code: Code, message: str, trailers: Trailers = ()) -> None:
        super().__init__(message)
        self.code: Code = code
        self.message = message
        self.trailers = trailers


def invalid(message: str) -> RequestError:
    return RequestError("INVALID_ARGUMENT", message)


def encodable(text: str) -> str:
    """Python's strings can hold lone surrogates, which no message of ours can carry."""
    return text.encode(errors="backslashreplace").decode()


def quoted(text: str) -> str:
    """A caller's text for a log line, where it must not pass for anything else."""
    return json.dumps(text)


def one_line(error: BaseException) -> str:
    text = " ".join(encodable(str(error)).split())
    if isinstance(error, FatalError | RequestError):
        return text
    return f"{type(error).__name__}: {text}"


def unreturnable(error: Exception) -> RequestError:
    # Not INTERNAL: the router would retry it, and every replica would fail the same way.
    return RequestError("FAILED_PRECONDITION", f"the answer cannot be passed on: {one_line(error)}")


def cannot(message: str) -> RequestError:
    return RequestError("FAILED_PRECONDITION", message)
