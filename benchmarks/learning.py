"""Train what a suite still lacks, then print its tables and bring the docs up to date."""

import argparse

from benchmarks import report, runs, suites


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=[*suites.SUITES, *suites.OWN_MODULES])
    parser.add_argument("--only", nargs="+", metavar="ENV", help="train only on these envs")
    parser.add_argument("--labels", nargs="+", help="train only the runs with these labels")
    parser.add_argument("--seeds", type=int, nargs="+", help="train only these seeds")
    parser.add_argument("--workers", type=int, default=2, help="runs at a time")
    args = parser.parse_args()
    filters = args.labels, args.only, args.seeds
    wanted = {
        key: call
        for key, call in suites.calls(args.suite).items()
        if all(values is None or part in values for part, values in zip(key, filters, strict=True))
    }
    runs.complete(args.suite, wanted, args.workers)
    report.publish(args.suite)


if __name__ == "__main__":
    main()
