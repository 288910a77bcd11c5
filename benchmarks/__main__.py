import argparse
import tempfile
from pathlib import Path

from benchmarks import embed, real, scripted, starts, throughput, tricks
from benchmarks.report import report


def main():
    parts = {
        part.__name__.rpartition(".")[2]: part
        for part in (embed, starts, throughput, tricks, scripted, real)
    }
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=parts, nargs="+")
    args = parser.parse_args()
    samples = {}

    def record(measure, contender, value):
        samples.setdefault(measure, {}).setdefault(contender, []).append(value)

    try:
        with tempfile.TemporaryDirectory() as directory:
            for name in args.only or parts:
                parts[name].measure(Path(directory), args.rounds, record)
    finally:
        # A part that fails must not take the earlier ones' figures with it.
        report(samples, Path(__file__).with_name("results"))


if __name__ == "__main__":
    main()
