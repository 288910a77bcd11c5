"""Streams that are read in the background, while a test does something to their server."""

import concurrent.futures
import contextlib
import threading

import grpc

from tests.support.calls import completes, streamed_tokens
from tests.support.waiting import holds_until


class Reader:
    def __init__(self, call):
        self.call, self.responses = call, []
        self._thread = threading.Thread(target=self._read, daemon=True)
        self._thread.start()

    def _read(self):
        with contextlib.suppress(grpc.RpcError):
            for response in self.call:
                self.responses.append(response)

    @property
    def done(self):
        return not self._thread.is_alive()

    def status(self):
        self._thread.join()
        return self.call.code().name

    def completes(self):
        assert self.status() == "OK", self.call.details()
        return completes(self.responses)

    def tokens(self, index=0):
        return streamed_tokens(self.responses, index)


def in_background(call, *args, **kwargs):
    return concurrent.futures.ThreadPoolExecutor(1).submit(call, *args, **kwargs)


def stays_live_until_read(server, readers, timeout=120):
    def passes():
        return all(server.check(service) for service in ("liveness", "startup", ""))

    holds_until(passes, lambda: all(reader.done for reader in readers), timeout)
