import argparse
import tempfile
from pathlib import Path

from benchmarks import real, scripted
from benchmarks.report import report


def main():
    parts = {"real": real, "scripted": scripted}
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--only", choices=parts)
    args = parser.parse_args()
    samples = {}

    def record(measure, contender, value):
        samples.setdefault(measure, {}).setdefault(contender, []).append(value)

    with tempfile.TemporaryDirectory() as directory:
        for name in [args.only] if args.only else parts:
            parts[name].measure(Path(directory), args.rounds, record)
    report(samples, Path(__file__).with_name("results"))


if __name__ == "__main__":
    main()
