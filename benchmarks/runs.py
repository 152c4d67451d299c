"""One training run, scored, and the store that makes a list of them resumable."""

import argparse
import contextlib
import json
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest import mock

RESULTS = Path(__file__).parent / "results"
MODELS = Path(__file__).parents[1] / "runs"  # final checkpoints, which git ignores
EVALUATION_SEED = 1_000_000

Key = tuple[str, str, int]  # a run's label, env and seed
Call = tuple[Any, ...]  # a function that returns the run's result, and its arguments


@dataclass(frozen=True)
class Run:
    """:param settings: a zoo entry; None means the one that ships"""

    label: str
    env: str
    seed: int
    settings: dict[str, Any] | None = None
    episodes: int = 100  # for the final score
    curve_every: int = 0  # steps
    curve_episodes: int = 10
    patches: tuple[tuple[str, object], ...] = ()  # constants of the package to replace, for an ablation

    @property
    def key(self) -> Key:
        return self.label, self.env, self.seed

    @property
    def checkpoint(self) -> Path:
        return MODELS / self.label.replace(" ", "_") / self.env / f"seed_{self.seed}.zip"


def _train(run: Run, folder: str) -> dict[str, Any]:
    import yaml
    from rl_zoo3.exp_manager import ExperimentManager
    from stable_baselines3.common.vec_env import sync_envs_normalization

    import benchmarks.tasks  # noqa: F401
    from sb3_neuroflow import zoo
    from sb3_neuroflow.evaluation import score

    zoo.register()
    config = None
    if run.settings is not None:
        config = f"{folder}/config.yml"
        Path(config).write_text(yaml.dump({run.env: run.settings}))
    started, curve, not_training = time.perf_counter(), [], 0.0
    options = dict(eval_freq=0, seed=run.seed, verbose=0, device="cpu", config=config)
    manager = ExperimentManager(argparse.Namespace(), zoo.ALGO, run.env, folder, **options)
    model, _ = manager.setup_experiment()

    def evaluate(env, episodes, deterministic=True):
        if model.get_vec_normalize_env() is not None:
            sync_envs_normalization(model.get_env(), env)
        return score(model, env, episodes, EVALUATION_SEED, deterministic)

    def seconds():
        return time.perf_counter() - started - not_training

    def on_step(*_):
        nonlocal not_training
        if run.curve_every and model.num_timesteps >= (len(curve) + 1) * run.curve_every:
            paused, at = time.perf_counter(), seconds()
            curve.append([model.num_timesteps, round(at, 2), round(evaluate(curve_env, run.curve_episodes).mean, 3)])
            not_training += time.perf_counter() - paused
        return True

    before = time.perf_counter()
    curve_env = manager.create_envs(run.curve_episodes, eval_env=True)
    not_training += time.perf_counter() - before
    model.learn(manager.n_timesteps, on_step, log_interval=None)
    result = dict(steps=model.num_timesteps, seconds=round(seconds(), 1), curve=curve)
    env = manager.create_envs(min(run.episodes, 25), eval_env=True)
    final = evaluate(env, run.episodes)
    result["return"] = round(final.mean, 3)
    if final.costs is not None:
        sampled = evaluate(env, run.episodes, deterministic=False)
        result |= dict(cost=round(fmean(final.costs), 3), sampled_cost=round(fmean(sampled.costs), 3))
    model.save(run.checkpoint)
    return result


def train(run: Run) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as patches:
        for name, value in run.patches:
            patches.enter_context(mock.patch(f"sb3_neuroflow.{name}", value))
        return _train(run, folder)


def execute(key: Key, call: Call) -> dict[str, Any]:
    import torch as th

    th.set_num_threads(1)
    with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere):
        return dict(zip(("label", "env", "seed"), key, strict=True)) | call[0](*call[1:])


def load(suite: str) -> list[dict[str, Any]]:
    path = RESULTS / f"{suite}.jsonl"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.is_file() else []


def append(suite: str, result: dict[str, Any]) -> None:
    RESULTS.mkdir(exist_ok=True)
    with (RESULTS / f"{suite}.jsonl").open("a") as file:
        file.write(json.dumps(result, separators=(",", ":")) + "\n")


def select(suite: str, label: str, env: str) -> list[dict[str, Any]]:
    return sorted((r for r in load(suite) if (r["label"], r["env"]) == (label, env)), key=lambda r: r["seed"])


def complete(suite: str, calls: dict[Key, Call], workers: int) -> None:
    """Do the runs that have no result yet, each in a fresh process on one thread, and save each as it ends."""
    done = {(r["label"], r["env"], r["seed"]) for r in load(suite)}
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["rl_zoo3.exp_manager", "torch._dynamo", "numba"])  # imports are not timed
    with ProcessPoolExecutor(workers, context, max_tasks_per_child=1) as pool:
        for future in as_completed([pool.submit(execute, key, call) for key, call in calls.items() if key not in done]):
            result = future.result()
            append(suite, result)
            print({name: value for name, value in result.items() if name != "curve"}, flush=True)
