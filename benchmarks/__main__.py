import argparse
import functools
import tempfile
from pathlib import Path

from benchmarks import against, embed, real, relay, scripted, starts, throughput, trials, tricks
from benchmarks.report import report


def main():
    parts = {
        part.__name__.rpartition(".")[2]: part.measure
        for part in (embed, starts, trials, relay, throughput, tricks, scripted, real)
    }
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("--rounds", type=int, default=3)
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--only", choices=parts, nargs="+")
    choice.add_argument(
        "--against", metavar="REVISION", help="compare only the working tree and this git revision"
    )
    parser.add_argument(
        "--without",
        nargs="+",
        default=(),
        metavar="PATCH[,PATCH...]",
        help="in the part throughput, also measure a server with each value for --disable-patches",
    )
    args = parser.parse_args()
    parts["throughput"] = functools.partial(throughput.measure, disabled=args.without)
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    commit = None
    if args.against is not None and not (commit := against.commit_of(args.against)):
        parser.error(f"git knows no revision {args.against!r}")
    samples = {}

    def record(measure, contender, value):
        samples.setdefault(measure, {}).setdefault(contender, []).append(value)

    try:
        with tempfile.TemporaryDirectory() as directory:
            if commit:
                against.measure(Path(directory), args.rounds, record, commit)
            else:
                for name in args.only or parts:
                    parts[name](Path(directory), args.rounds, record)
    finally:
        # A part that fails must not take the earlier ones' figures with it.
        if commit:
            against.report(samples, commit)
        else:
            report(samples, Path(__file__).with_name("results"))


if __name__ == "__main__":
    main()
