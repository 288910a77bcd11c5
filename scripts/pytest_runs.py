"""Run pytest several times, as one test target.

Usage: pytest_runs.py 'ARGUMENTS OF ONE RUN' ... -- [ARGUMENT OF EVERY RUN ...]

The arguments of every run may select nothing in some of the runs, but not in all of them.
"""

import shlex
import subprocess
import sys

NONE_SELECTED = 5


def main() -> int:
    split = sys.argv.index("--")
    runs, selection = sys.argv[1:split], sys.argv[split + 1 :]
    has_tested = False
    for run in runs:
        arguments = [*shlex.split(run), *selection]
        print("pytest", shlex.join(arguments), flush=True)
        status = subprocess.run([sys.executable, "-m", "pytest", *arguments]).returncode
        if status and not (status == NONE_SELECTED and selection):
            return status
        has_tested |= status == 0
    if not has_tested:
        print(f"error: {shlex.join(selection)} selects no test", file=sys.stderr)
        return NONE_SELECTED
    return 0


if __name__ == "__main__":
    sys.exit(main())
