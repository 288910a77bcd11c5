"""Reading a process's log."""

import json
import re


def request_lines(log):
    """The fields of each request's line, in either format."""
    found = []
    for line in log[: log.rfind("\n") + 1].splitlines():
        if '"event":"request.finished"' in line:
            found.append(json.loads(line))
        elif pairs := re.fullmatch(r"\[.*?\] \w+ request (request_id=.*)", line):
            found.append(_fields(pairs[1]))
    return found


def _fields(pairs):
    fields, decoder = {}, json.JSONDecoder()
    while pairs:
        name, _, rest = pairs.partition("=")
        fields[name], end = decoder.raw_decode(rest)
        pairs = rest[end + 1 :]
    return fields
