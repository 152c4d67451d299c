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


def train_seeds(job: Job, seeds: Sequence[int], workers: int, ray_address: str | None) -> Iterator[Result]:
    """Results as they come."""
    tasks = [joblib.delayed(train_seed)(job, seed) for seed in seeds]
    if ray_address is None:
        yield from joblib.Parallel(workers, prefer="threads", return_as="generator_unordered")(tasks)
        return
    ray = extras.require("ray", "ray")
    extras.require("ray.util.joblib", "ray").register_ray()
    ray.init(address=ray_address, ignore_reinit_error=True)
    # Ray's backend returns only whole calls, so each round is one. With n_jobs=1 joblib would bypass it.
    with (
        joblib.parallel_config("ray", ray_remote_args={"num_cpus": 0}),
        joblib.Parallel(max(workers, 2), batch_size=1) as parallel,
    ):
        for first in range(0, len(tasks), workers):
            yield from parallel(tasks[first : first + workers])
