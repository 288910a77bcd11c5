"""A clock for upper bounds, which runs slower while more threads want a core than there are cores.

On an idle machine it is the wall clock, so a bound proves there just what it says. With six
threads on two cores, each gets a third of a core, and three seconds count as one. Lower bounds
stay on the wall clock, as the server's own timeouts do.
"""

import collections
import functools
import os
import statistics
import threading
import time
from pathlib import Path

_SAMPLE_EVERY = 0.1


def _crowding():
    runnable = int(Path("/proc/loadavg").read_text().split()[3].partition("/")[0])
    # One of them is the thread that asks.
    return max(1.0, (runnable - 1) / os.cpu_count())


class _Clock:
    def __init__(self):
        self.recent = collections.deque([_crowding()], maxlen=20)
        self._last = (time.monotonic(), 0.0, self.recent[-1])
        threading.Thread(target=self._follow, daemon=True).start()

    def now(self):
        wall, fair, crowding = self._last
        return fair + (time.monotonic() - wall) / crowding

    def _follow(self):
        while True:
            time.sleep(_SAMPLE_EVERY)
            self.recent.append(_crowding())
            self._last = (time.monotonic(), self.now(), self.recent[-1])


_clock = functools.cache(_Clock)


def fair_time():
    return _clock().now()


def stretched(seconds):
    """For a deadline that has to be named beforehand: what `seconds` have lately taken."""
    return seconds * max(_crowding(), statistics.fmean(_clock().recent.copy()))
