"""Rebuilding the env that a checkpoint was trained on."""

import difflib
import importlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import gymnasium as gym
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.utils import check_for_correct_spaces
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecEnvWrapper, VecFrameStack

from sb3_neuroflow import zoo
from sb3_neuroflow.ensemble import Ensemble
from sb3_neuroflow.neuroflow import NeuroFlow
from sb3_neuroflow.spaces.envs import with_any_bounds
from sb3_neuroflow.storage import names, zoo_runs

_SHAPING_KEYS = ("env_wrapper", "vec_env_wrapper", "frame_stack", "env_kwargs")


def _check_wrappers(entry: object, config: Path) -> None:
    """The zoo would import and call whatever the entry names, so that must be a wrapper class."""
    for wrapper in entry if isinstance(entry, list) else [entry] if entry else []:
        for path in wrapper if isinstance(wrapper, dict) else [wrapper]:
            try:
                names.find_class(":".join(str(path).rsplit(".", 1)), False, (gym.Wrapper, VecEnvWrapper))
            except names.UntrustedError as error:
                raise ValueError(f"Cannot rebuild the env from {config}: {error}") from error


def _env_settings(checkpoint: Path, trusted: bool) -> dict[str, Any] | None:
    folder = zoo_runs.settings_folder(checkpoint)
    if folder is None:
        return None
    config = zoo_runs.read_yaml(folder / "config.yml", trusted)
    config["env_kwargs"] = zoo_runs.read_yaml(folder / "args.yml", trusted).get("env_kwargs") or config.get(
        "env_kwargs"
    )
    for key in () if trusted else ("env_wrapper", "vec_env_wrapper"):
        _check_wrappers(config.get(key), folder / "config.yml")
    return {key: config[key] for key in _SHAPING_KEYS if config.get(key)}


def make_env(
    env_id: str,
    checkpoints: Sequence[Path],
    n_envs: int,
    packages: Sequence[str] = (),
    trusted: bool = False,
    env_kwargs: Mapping[str, Any] | None = None,
) -> VecEnv:
    """The env with the wrappers of the checkpoints' zoo runs, but no ``VecNormalize``: observations stay raw."""
    zoo.register()
    from rl_zoo3 import create_test_env

    for package in packages:
        importlib.import_module(package)
    if env_id not in gym.registry:
        close = difflib.get_close_matches(env_id, gym.registry, n=1)
        advice = f"Did you mean {close[0]}? If it" if close else "If it"
        raise ValueError(f"No env is called {env_id}. {advice} comes from a package, name that with --gym-packages.")
    runs = [(path, settings) for path in checkpoints if (settings := _env_settings(path, trusted)) is not None]
    for path, settings in runs:
        if settings != runs[0][1]:
            raise ValueError(f"{path} was trained with {settings}, but {runs[0][0]} with {runs[0][1]}. Use one kind.")
    settings = runs[0][1] if runs else {}
    env = create_test_env(
        env_id,
        n_envs,
        should_render=False,
        hyperparams=settings,
        env_kwargs={**settings.get("env_kwargs", {}), **(env_kwargs or {})},
        vec_env_cls=DummyVecEnv,
    )
    return VecFrameStack(env, settings["frame_stack"]) if "frame_stack" in settings else env


def check_spaces(env: VecEnv, agent: BaseAlgorithm | Ensemble) -> None:
    """Raise a ValueError unless the env has the spaces that the agent was trained on."""
    wrapped = NeuroFlow._wrap_env(env)  # as in training, images are channels-first
    if isinstance(space := agent.observation_space, gym.spaces.Box) and not space.is_bounded("below"):
        wrapped = with_any_bounds(wrapped, space)  # as of a model that was built from logs
    check_for_correct_spaces(wrapped, agent.observation_space, agent.action_space)
