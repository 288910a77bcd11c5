"""The weights id: a name for what computes a token, equal on every replica of one model.

It rests on each file's whole SHA-256, since a sample would miss a fine-tune of a few rows. Files
are hashed in the background, and nothing waits for that.
"""

import contextlib
import hashlib
import json
import os
import re
import threading
from collections.abc import Iterable

from smg_grpc_servicer.ipc.files import FileMark, Files

# The hub's cache names a large file by its SHA-256, and a small one by a shorter hash of git's.
_HUB_BLOB = re.compile(r".*/blobs/([0-9a-f]{64})")
_BLOCK_BYTES = 1 << 20
_RETRY_EVERY = 10.0
_ID_CHARACTERS = 32


class Digests:
    def __init__(self) -> None:
        self._known: dict[FileMark, str] = {}
        self._wanted: dict[FileMark, None] = {}
        self._has_work = threading.Event()
        threading.Thread(target=self._hash_for_ever, name="digests", daemon=True).start()

    def want(self, wanted: Iterable[Files]) -> None:
        """In this order, and no others: a trainer's next update may come before this one's id."""
        marks = dict.fromkeys(mark for files in wanted for mark in files.tokenizer + files.marks)
        if marks != self._wanted:
            self._wanted = marks
            self._has_work.set()

    def id_of(self, files: Files) -> str:
        """Empty while it is unknown."""
        known = self._known
        digests = [
            [(mark.role, known.get(mark)) for mark in marks]
            for marks in (files.marks, files.tokenizer)
        ]
        if not files.marks or not all(digest for part in digests for _, digest in part):
            return ""
        described = json.dumps([digests, files.numerics]).encode()
        return hashlib.sha256(described).hexdigest()[:_ID_CHARACTERS]

    def _hash_for_ever(self) -> None:
        # At the usual priority: a thread that is starved while it has the GIL would delay probes.
        while True:
            self._has_work.wait(_RETRY_EVERY)
            self._has_work.clear()
            wanted = self._wanted
            self._known = {mark: self._known[mark] for mark in wanted if mark in self._known}
            for mark in wanted:
                with contextlib.suppress(OSError):
                    if mark not in self._known and (digest := self._digest(mark)):
                        self._known[mark] = digest

    def _digest(self, mark: FileMark) -> str:
        """Empty if the file is no longer the one that was marked, or no longer wanted."""
        if named := _HUB_BLOB.fullmatch(mark.path):
            return named[1]
        digest, block = hashlib.sha256(), memoryview(bytearray(_BLOCK_BYTES))
        if not _is_still(mark):
            return ""
        with open(mark.path, "rb", buffering=0) as file:
            while mark in self._wanted and (count := file.readinto(block)):
                digest.update(block[:count])
            is_whole = file.tell() == mark.size
        return digest.hexdigest() if is_whole and _is_still(mark) else ""


def _is_still(mark: FileMark) -> bool:
    stat = os.stat(mark.path)
    return (stat.st_size, stat.st_ino, stat.st_ctime_ns) == (mark.size, mark.inode, mark.ctime_ns)
