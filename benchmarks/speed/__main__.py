"""Time each interface beside its peer, in one run, on one thread. Use an idle machine.

Name sections to run only those. Each is saved to results/speed.json as it ends.
SBX and Velora are timed if they can be imported; the package does not depend on them.
"""

import argparse
import contextlib
import io
import json
import os

import torch as th
from threadpoolctl import threadpool_limits

from benchmarks import report
from benchmarks.runs import RESULTS
from benchmarks.speed import acting, processes, training
from benchmarks.speed.timing import ALL_CORES

SECTIONS = {
    section.__name__: section
    for section in (
        *(training.learn, training.sizes, training.pictures, training.agents_and_goals, training.collect),
        *(training.million_steps, training.long_run),
        *(acting.predict, acting.ensemble, acting.c_export),
        *(processes.logs, processes.start_up, processes.first_learn, processes.threads, processes.workers),
    )
} | ({"gpu": training.gpu} if th.cuda.is_available() else {})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
    path = RESULTS / "speed.json"
    os.sched_setaffinity(0, {min(ALL_CORES)})  # JAX has no thread setting
    th.set_num_threads(1)
    for name in parser.parse_args().sections or SECTIONS:
        with threadpool_limits(1), contextlib.redirect_stdout(io.StringIO()):
            rows = [
                {key: round(float(x), 3) if isinstance(x, float) else x for key, x in row.items()}
                for row in SECTIONS[name]()
            ]
        print(*rows, sep="\n", flush=True)
        path.write_text(json.dumps((json.loads(path.read_text()) if path.is_file() else {}) | {name: rows}, indent=1))
    report.publish("speed")


if __name__ == "__main__":
    main()
