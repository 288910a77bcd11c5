"""Run two replicas, a relay and the SMG router until Ctrl-C. A killed replica is replaced.

Usage: serve_fleet.py MODEL [FLAG ...]
"""

import os
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request

from fetch_model import fetch_model
from serve_with_router import ROUTER, SERVICER

PORTS = (30000, 30010)


def start(*command: str, **variables: str) -> subprocess.Popen[bytes]:
    """In a session of its own, so that Ctrl-C reaches it once, through us."""
    return subprocess.Popen(command, start_new_session=True, env=variables | os.environ)


def is_whole() -> bool:
    try:
        with urllib.request.urlopen("http://127.0.0.1:29002/metrics", timeout=5) as response:
            ready = response.read().decode().count('state="ready"} 1')
        with urllib.request.urlopen("http://127.0.0.1:8000/readiness", timeout=5):
            return bool(ready == len(PORTS))
    except OSError:
        return False


def main(file: str) -> int:
    model, *flags = sys.argv[1:]
    folder = fetch_model(model)
    threads = str(max(1, len(os.sched_getaffinity(0)) // len(PORTS)))

    def start_replica(port: int) -> subprocess.Popen[bytes]:
        serve = ("serve", folder, "--served-model-name", model, "--port", str(port))
        return start(SERVICER, *serve, "--standby", "off", *flags, OMP_NUM_THREADS=threads)

    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    replicas = {port: start_replica(port) for port in PORTS}
    addresses = ",".join(f"127.0.0.1:{port}" for port in PORTS)
    discovery = ("--discovery-provider", "file", "--discovery-check-interval-secs", "2")
    front = [
        start(*ROUTER, "--model-path", folder, *discovery, "--discovery-file", file),
        start(SERVICER, "relay", "--replicas", addresses, "--discovery-file", file),
    ]
    was_whole, code = False, 1
    try:
        while all(process.poll() is None for process in front):
            for port, replica in replicas.items():
                if (replica.poll() or 0) > 0:
                    return 1
                if replica.returncode is not None:
                    replicas[port] = start_replica(port)
            if (now := is_whole()) and not was_whole:
                print(
                    "the fleet is ready, and the OpenAI API is at http://127.0.0.1:8000/v1",
                    flush=True,
                )
            was_whole = now
            time.sleep(1)
    except KeyboardInterrupt:
        code = 0
    finally:
        everyone = [*front, *replicas.values()]
        for process in everyone:
            process.terminate()
        for process in everyone:
            process.wait()
    return code


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        sys.exit(main(f"{directory}/workers.json"))
