"""Training several seeds through the zoo, in parallel. Settings and results travel as bytes, so no disk is shared."""

import io
import os
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import joblib

from sb3_neuroflow import extras, zoo

_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


class Job(NamedTuple):
    env: str
    config_suffix: str
    config: bytes
    zoo_arguments: list[str]


class Result(NamedTuple):
    seed: int
    run: bytes | None  # the zoo's run folder as a zip; None if training failed
    log: str


def train_seed(job: Job, seed: int) -> Result:
    """In a process of its own, so that even a crash costs only this seed."""
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, f"config{job.config_suffix}")
        config.write_bytes(job.config)
        command = [sys.executable, "-m", "sb3_neuroflow", "train", "--algo", zoo.ALGO, "--verbose", "0"]
        command += [*job.zoo_arguments, "--env", job.env, "--seed", str(seed), "--num-threads", "1"]
        command += ["-f", folder, "--conf-file", str(config)]
        done = subprocess.run(
            command, env=os.environ | _ONE_THREAD, capture_output=True, text=True, errors="replace", check=False
        )
        runs = [path.parent.parent for path in Path(folder).glob("*/*/*/config.yml")]
        if done.returncode or not runs:
            return Result(seed, None, f"{done.stdout}{done.stderr}exit status {done.returncode}")
        packed = io.BytesIO()
        with zipfile.ZipFile(packed, "w") as archive:
            for path in runs[0].rglob("*"):
                archive.write(path, path.relative_to(runs[0]))
        return Result(seed, packed.getvalue(), done.stdout + done.stderr)


def train_seeds(job: Job, seeds: Sequence[int], workers: int | None, ray_address: str | None) -> Iterator[Result]:
    """Results as they come.

    :param workers: how many train at a time; None means one for each CPU of this machine, or of the cluster
    """
    if ray_address is None:
        tasks = [joblib.delayed(train_seed)(job, seed) for seed in seeds]
        yield from joblib.Parallel(workers or -1, prefer="threads", return_as="generator_unordered")(tasks)
        return
    ray = extras.require("ray", "ray")
    ray.init(address=ray_address, ignore_reinit_error=True)
    train, waiting, running = ray.remote(num_cpus=1)(train_seed), list(seeds), list[object]()
    while waiting or running:
        while waiting and len(running) < (workers or len(seeds)):  # Ray holds back what the cluster has no CPU for
            running.append(train.remote(job, waiting.pop(0)))
        (done,), running = ray.wait(running)
        yield ray.get(done)
