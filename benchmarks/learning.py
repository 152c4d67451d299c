"""Train what a suite still lacks, then print its table and draw its pictures."""

import argparse

from benchmarks import runs
from benchmarks.suites import SUITES


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("--only", nargs="+", metavar="ENV", help="train only on these envs")
    parser.add_argument("--seeds", type=int, nargs="+", help="train only these seeds")
    parser.add_argument("--workers", type=int, default=2, help="0 trains nothing")
    args = parser.parse_args()
    wanted = [
        run
        for run in SUITES[args.suite]()
        if run.env in (args.only or [run.env]) and run.seed in (args.seeds or [run.seed])
    ]
    if args.workers:
        runs.complete(args.suite, wanted, args.workers)


if __name__ == "__main__":
    main()
