"""Tune and time what the race still lacks, then bring the docs up to date."""

import argparse
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

from benchmarks import report, runs
from benchmarks.race import heat, search
from benchmarks.race.courses import COURSES
from benchmarks.race.entrants import ENTRANTS


def _in_a_fresh_process(function, *arguments):
    """So that start-up is that of a new script, and RLtools never meets torch."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=COURSES, default=COURSES, metavar="ENV")
    parser.add_argument("--labels", nargs="+", choices=ENTRANTS, default=ENTRANTS)
    parser.add_argument("--core", type=int, default=0, help="the one CPU core to run on")
    args = parser.parse_args()
    os.sched_setaffinity(0, {args.core})
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", JAX_PLATFORMS="cpu")
    for name in args.only:
        for label in (label for label in args.labels if ENTRANTS[label].enters(COURSES[name])):
            _in_a_fresh_process(heat.complete, label, name, _in_a_fresh_process(search.tuned_settings, label, name))
            print(name, label, [result["seconds"] for result in runs.select("race", label, name)], flush=True)
    report.publish("race")


if __name__ == "__main__":
    main()
