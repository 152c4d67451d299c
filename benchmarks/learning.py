"""Train what a suite still lacks, then print its tables and bring the docs up to date."""

import argparse

from benchmarks import report, runs
from benchmarks.suites import SUITES


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("--only", nargs="+", metavar="ENV", help="train only on these envs")
    parser.add_argument("--labels", nargs="+", help="train only the runs with these labels")
    parser.add_argument("--seeds", type=int, nargs="+", help="train only these seeds")
    parser.add_argument("--workers", type=int, default=2, help="runs at a time")
    args = parser.parse_args()
    filters = dict(env=args.only, label=args.labels, seed=args.seeds)
    wanted = list(SUITES[args.suite]())
    for name, values in filters.items():
        wanted = [run for run in wanted if values is None or getattr(run, name) in values]
    runs.complete(args.suite, wanted, args.workers)
    report.publish(args.suite)


if __name__ == "__main__":
    main()
