"""Run a server, and the SMG router in front of it, until one ends or Ctrl-C.

Usage: serve_with_router.py MODEL [FLAG ...]
"""

import signal
import subprocess
import sys
import time
from pathlib import Path

from fetch_model import fetch_model

SERVICER = str(Path(sys.executable).with_name("smg-servicer"))
ROUTER = (
    *(sys.executable, "-m", "smg.launch_router", "--host", "127.0.0.1", "--port", "8000"),
    *("--prometheus-host", "127.0.0.1"),
    # By default the router would take minutes to notice a change of health.
    *("--health-check-interval-secs", "1", "--health-success-threshold", "1"),
    *("--cb-timeout-duration-secs", "5", "--log-level", "warn"),
)


def is_ready() -> bool:
    return subprocess.run([SERVICER, "probe"], capture_output=True).returncode == 0


def main() -> int:
    model, *flags = sys.argv[1:]
    folder = fetch_model(model)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # Each in a session of its own, so that Ctrl-C reaches it once, through us.
    serve = [SERVICER, "serve", folder, "--served-model-name", model, *flags]
    running = [subprocess.Popen(serve, start_new_session=True)]
    signal.signal(signal.SIGHUP, signal.default_int_handler)
    try:
        while all(process.poll() is None for process in running):
            if len(running) == 1 and is_ready():
                router = [
                    *ROUTER,
                    "--model-path",
                    folder,
                    "--worker-urls",
                    "grpc://127.0.0.1:30000",
                ]
                running.append(subprocess.Popen(router, start_new_session=True))
                print("the OpenAI API is at http://127.0.0.1:8000/v1", flush=True)
            time.sleep(1)
    except KeyboardInterrupt:
        pass
    finally:
        for process in running:
            process.terminate()
    return max(abs(process.wait()) for process in running)


if __name__ == "__main__":
    sys.exit(main())
