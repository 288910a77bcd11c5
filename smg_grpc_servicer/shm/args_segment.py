"""The segment that hands a server's arguments to its processes, and proves that it lives.

The supervisor holds an exclusive flock on it until it exits. A pid or an age proves nothing
across PID namespaces; the kernel drops a lock exactly when its holder is gone.
"""

import contextlib
import fcntl
import os
import struct
from pathlib import Path
from typing import BinaryIO, NamedTuple

import msgspec

from smg_grpc_servicer.errors import FatalError
from smg_grpc_servicer.instance import Instance
from smg_grpc_servicer.shm.names import SHM_DIR, args_segment_name

MAGIC = b"SMGARGS\0"
VERSION = 1
# The header keeps this layout in every version, so that any release can sweep any other's files.
HEADER = struct.Struct("<8sI16sI")


class Header(NamedTuple):
    version: int
    instance_id: str
    length: int


def publish(instance: Instance, pid: int, directory: Path = SHM_DIR) -> BinaryIO:
    """Create the segment. It stays locked for as long as the returned file is open."""
    path = directory / args_segment_name(pid)
    # It gets its name only when whole and locked, so that no sweep takes it for a leftover.
    draft = directory / f"smg_args_{instance.id}"
    body = msgspec.json.encode(instance)
    try:
        segment = os.fdopen(os.open(draft, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600), "wb")
        fcntl.flock(segment, fcntl.LOCK_EX)
        segment.write(HEADER.pack(MAGIC, VERSION, instance.id.encode(), len(body)) + body)
        segment.flush()
        os.link(draft, path)
    except FileExistsError:
        raise FatalError(
            f"{path} belongs to another program or a live server; remove it if it is neither"
        ) from None
    except OSError as error:
        raise FatalError(f"cannot write {path}: {error.strerror}") from None
    finally:
        # On a read-only file system this fails even though there is no such file.
        with contextlib.suppress(OSError):
            draft.unlink()
    return segment


def read(pid: int, directory: Path = SHM_DIR) -> Instance:
    path = directory / args_segment_name(pid)
    try:
        with open_own_file(path) as segment:
            header = read_header(segment)
            if header is None:
                raise FatalError(f"{path} was not written by smg-servicer")
            if header.version > VERSION:
                raise FatalError(
                    f"{path} has format {header.version}, and this release reads up to {VERSION}"
                )
            body = segment.read()
            if len(body) < header.length:
                raise FatalError(f"{path} is truncated: {len(body)} of {header.length} bytes")
            if try_lock(segment, fcntl.LOCK_SH):
                raise FatalError(f"{path} was left by a server that is no longer running")
            return msgspec.json.decode(body, type=Instance)
    except FileNotFoundError:
        raise FatalError(f"no server has pid {pid} in this PID namespace: no {path}") from None
    except (OSError, msgspec.DecodeError) as error:
        raise FatalError(f"cannot read {path}: {error}") from None


def first_running() -> Instance:
    """This user's server with the lowest pid in this PID namespace. Raises FatalError."""
    prefix = args_segment_name(0).removesuffix("0")
    suffixes = (path.name.removeprefix(prefix) for path in SHM_DIR.glob(f"{prefix}*"))
    for pid in sorted(int(each) for each in suffixes if each.isdecimal()):
        with contextlib.suppress(FatalError):
            return read(pid)
    raise FatalError("no server of this user is running in this PID namespace")


def open_own_file(path: Path) -> BinaryIO:
    """Open a file in a directory where anyone can plant links, pipes and files."""
    file = os.fdopen(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb")
    if os.fstat(file.fileno()).st_uid != os.geteuid():
        file.close()
        raise PermissionError("it belongs to another user")
    return file


def read_header(segment: BinaryIO) -> Header | None:
    raw = segment.read(HEADER.size) or b""
    if not raw.startswith(MAGIC):
        return None
    if len(raw) < HEADER.size:
        raise OSError("its header is truncated")
    _, version, instance_id, length = HEADER.unpack(raw)
    return Header(version, instance_id.decode(errors="replace"), length)


def try_lock(file: BinaryIO, mode: int) -> bool:
    try:
        fcntl.flock(file, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
