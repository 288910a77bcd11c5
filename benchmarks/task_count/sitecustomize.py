"""On the soak's PYTHONPATH: SIGUSR1 makes a process write down how many asyncio tasks it has."""

import os
import signal
import sys


def write_count(number, frame):
    path = os.path.join(os.environ["SOAK_DIRECTORY"], f"tasks-{os.getpid()}")
    with open(path + ".draft", "w") as file:
        file.write(str(len(sys.modules["asyncio"].all_tasks())))
    os.rename(path + ".draft", path)


signal.signal(signal.SIGUSR1, write_count)
