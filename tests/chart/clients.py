"""Clients of the router that count their own failures."""

import http.client
import itertools
import json
import threading
import urllib.parse
from collections import defaultdict

# What a client would report as a failure, and which of those reached a replica for certain.
FAILURES, REACHED_US = ("error", "cut", "gave up"), ("cut", "gave up")
_CLIENTS = 30
_BETWEEN_REQUESTS = 0.25
# So that they do not move in step.
_BETWEEN_CLIENTS = 0.02
_COMPLETION = {"model": "scripted", "prompt": "!", "max_tokens": 90, "stream": True}
# By what a client does on purpose, if anything.
_KINDS = (
    *[("", {})] * 5,
    *[("", {"stream": False, "max_tokens": 20})] * 2,
    ("cancel", {}),
    ("mistake", {"top_p": 7}),
    ("mistake", {"prompt": ""}),
)


class Load:
    """Each client gives up after `patience` seconds of silence."""

    def __init__(self, router, patience, kinds=_KINDS):
        self._address, self._patience = urllib.parse.urlsplit(router.url).netloc, patience
        self._kinds, self._is_over = kinds, threading.Event()
        self._threads = [threading.Thread(target=self._ask_on, args=(n,)) for n in range(_CLIENTS)]
        # The ids of the requests, by how they ended.
        self.endings = defaultdict(list)

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *exception):
        self._is_over.set()
        for thread in self._threads:
            thread.join()

    def ids(self, *endings):
        return [each for ending in endings for each in self.endings[ending]]

    def _ask_on(self, client):
        self._is_over.wait(client * _BETWEEN_CLIENTS)
        for number in itertools.count():
            intent, changes = self._kinds[(client + number) % len(self._kinds)]
            request_id = f"drill-{id(self)}-{client}-{number}"
            self.endings[self._ask(request_id, _COMPLETION | changes, intent)].append(request_id)
            if self._is_over.wait(_BETWEEN_REQUESTS):
                return

    def _ask(self, request_id, body, intent):
        connection = http.client.HTTPConnection(self._address, timeout=self._patience)
        headers = {"Content-Type": "application/json", "X-Request-Id": request_id}
        try:
            connection.request("POST", "/v1/completions", json.dumps(body), headers)
            with connection.getresponse() as response:
                if response.status != 200:
                    is_own = intent == "mistake" and response.status in (400, 404)
                    return "mistake" if is_own else "error"
                if intent == "cancel":
                    response.readline()
                    return "cancelled"
                return "ok" if b'"finish_reason":"length"' in response.read() else "cut"
        except TimeoutError:
            return "gave up"
        except (OSError, http.client.HTTPException):
            return "cut"
        finally:
            connection.close()
