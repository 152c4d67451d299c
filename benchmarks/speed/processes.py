"""What only shows between processes: start-up, threads and workers."""

import os
import subprocess
import sys
import tempfile
import time

import numpy as np

from benchmarks.speed.timing import ALL_CORES, Seconds, seconds_per_call, versus


def _start(*arguments, **options):
    environment = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
    options |= dict(env=environment, preexec_fn=lambda: os.sched_setaffinity(0, ALL_CORES), text=True)
    return subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, **options)


def _finish(process):
    output = process.communicate()[0]
    if process.returncode:
        raise RuntimeError(f"{process.args} failed")
    return output


def start_up():
    commands = {
        "import": ["-c", "from sb3_neuroflow import NeuroFlow, Ensemble"],
        "sb3": ["-c", "import stable_baselines3"],
        "help": ["-m", "sb3_neuroflow", "--help"],
    }
    times = seconds_per_call({name: lambda c=c: _finish(_start(*c)) for name, c in commands.items()}, 5, 0)
    yield versus("import NeuroFlow and Ensemble", times["import"], "import stable_baselines3", times["sb3"], 1)
    yield versus("neuroflow --help", times["help"], "import stable_baselines3", times["sb3"], 1)


def first_learn():
    """The same script twice, on a cache of kernels that starts empty."""
    script = """
import os, time
os.environ["NUMBA_CACHE_DIR"] = {!r}
from sb3_neuroflow import NeuroFlow
model, started = NeuroFlow("MlpPolicy", "Pendulum-v1", device="cpu"), time.perf_counter()
model.learn(1016)
print(time.perf_counter() - started)
"""
    with tempfile.TemporaryDirectory() as folder:
        first, second = (float(_finish(_start("-c", script.format(folder)))) for _ in range(2))
    yield versus("the first learn() on a machine, up to its 16th update", first, "a later one", second, 1)


_TIMED_RUN = """
import sys, time, torch
from sb3_neuroflow import NeuroFlow
if sys.argv[1] == "one":
    torch.set_num_threads(1)
model = NeuroFlow("MlpPolicy", "Pendulum-v1", device="cpu").learn(1100)
started = time.perf_counter()
model.learn(2000, reset_num_timesteps=False)
print((time.perf_counter() - started) / 2000)
"""


def threads():
    def timed(mode, runs):
        return np.mean([float(_finish(process)) for process in [_start("-c", _TIMED_RUN, mode) for _ in range(runs)]])

    rounds = [[timed("one", 1), timed("default", 1), timed("default", 2)] for _ in range(3)]
    one, default, pair = map(Seconds.of, np.transpose(rounds))
    yield versus("learn() per step, torch's default threads", default, "one thread", one)
    yield versus("learn() per step, two runs side by side", pair, "one run", default)


def workers():
    command, times = "-m sb3_neuroflow train-ensemble --env PendulumNoVel-v1 --members 4", {}
    for count in (1, 2):
        with tempfile.TemporaryDirectory() as folder:
            started = time.perf_counter()
            _finish(_start(*command.split(), "-j", str(count), "-o", folder))
            times[count] = time.perf_counter() - started
    yield versus("train-ensemble, 4 members, 2 workers", times[2], "1 worker", times[1], 1)


_READ_LOG = """
import pathlib, sys, time
from gymnasium.spaces import Box
from sb3_neuroflow import NeuroFlow
from sb3_neuroflow.logs import read_episodes

def peak():
    return int(pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1e3

before, started = peak(), time.perf_counter()
log = read_episodes(sys.argv[1], ["temp", "set point"], "heater", lambda table: -table["temp"], time="time")
NeuroFlow.from_episodes("MlpPolicy", log, Box(0, 100))
print(time.perf_counter() - started, peak() - before)
"""


def logs():
    """From a CSV file with dates, and a missing value in each thousand rows, into a model's buffer."""
    import pyarrow.csv

    figures = {}
    with tempfile.TemporaryDirectory() as folder:
        for rows in (10**6, 10**7):
            temp, point, heater = np.random.default_rng(0).uniform(0, 100, (3, rows)).round(2)
            temp[::1000] = np.nan
            columns = {"time": (10 * np.arange(rows)).astype("datetime64[s]"), "temp": temp, "set point": point}
            pyarrow.csv.write_csv(pyarrow.table(columns | {"heater": heater}), f"{folder}/log.csv")
            printed = subprocess.check_output([sys.executable, "-c", _READ_LOG, f"{folder}/log.csv"], text=True)
            figures[rows] = list(map(float, printed.split()))
    (small, small_memory), (large, large_memory) = figures.values()
    yield versus("load a log of 10 million rows", large, "1 million rows", small, 1)
    yield dict(
        measure="memory for that",
        ours=large_memory,
        unit="MB",
        peer="1 million rows",
        theirs=small_memory,
        ratio=small_memory / large_memory,
    )
