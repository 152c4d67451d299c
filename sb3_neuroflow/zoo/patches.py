"""The zoo has no plugin mechanism, so these changes to it stand in for one. Other algorithms are unaffected."""

import functools
import importlib
import importlib.util
import inspect
from collections.abc import Callable
from typing import Any, Self

import rl_zoo3
from rl_zoo3 import exp_manager, hyperparams_opt, utils
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.type_aliases import PolicyPredictor
from stable_baselines3.common.vec_env import VecEnv

from sb3_neuroflow import checks
from sb3_neuroflow.evaluation import EvalCallback, with_masks
from sb3_neuroflow.neuroflow import NeuroFlow
from sb3_neuroflow.spaces.envs import has_action_masks
from sb3_neuroflow.zoo import ALGO, HYPERPARAMS, agents, search_space

_BELOW_ANY_RETURN = -1e15
_COUNTS = ("n_timesteps", "n_envs", "frame_stack")  # read by the zoo, so the model never checks them


def _defaulting_to_our_file(init: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(init)
    def patched(self: exp_manager.ExperimentManager, *args: Any, **kwargs: Any) -> None:
        init(self, *args, **kwargs)
        if self.algo == ALGO and not inspect.signature(init).bind(self, *args, **kwargs).arguments.get("config"):
            self.config = str(HYPERPARAMS)

    return patched


def _reading_numbers(read: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """YAML reads ``3e-4`` and ``1e5`` as text, on which the zoo's own parsing fails."""

    @functools.wraps(read)
    def patched(self: exp_manager.ExperimentManager) -> Any:
        if self.algo != ALGO:
            return read(self)
        try:
            versions = read(self)
        except (AttributeError, TypeError) as error:  # the zoo takes the file and each entry to be mappings
            raise ValueError(
                f"Cannot read {self.config} ({error}). It needs an env id or `default`, with the settings indented "
                "below it."
            ) from error
        for settings in versions:
            missing = [name for name in ("policy", "n_timesteps") if settings.get(name) is None]
            if missing:
                raise ValueError(f"The entry for {self.env_name.gym_id} in {self.config} lacks {missing[0]}. Add it.")
            for name, value in settings.items():
                if name in _COUNTS:
                    settings[name] = checks.count(name, value, 1)
                elif name in ("learning_rate", "gamma", "noise_std") and isinstance(value, str) and "lin_" not in value:
                    settings[name] = checks.number(name, value, 0)
        return versions

    return patched


def _passing_masks(create_test_env: Callable[..., VecEnv]) -> Callable[..., VecEnv]:
    """``enjoy`` and ``record_video`` make an env, load a model, then call ``predict`` without masks."""

    @functools.wraps(create_test_env)
    def patched(*args: Any, **kwargs: Any) -> VecEnv:
        env = create_test_env(*args, **kwargs)

        if has_action_masks(env):
            rl_zoo3.ALGOS[ALGO] = _OneLoad(rl_zoo3.ALGOS[ALGO], env)  # type: ignore[assignment]
        return env

    return patched


class _OneLoad:
    """Stands in for the class until the next ``load``, whose model then reads the masks of ``env``."""

    def __init__(self, algorithm: type[BaseAlgorithm] | _OneLoad, env: VecEnv) -> None:
        self._algorithm: type[BaseAlgorithm] = algorithm._algorithm if isinstance(algorithm, _OneLoad) else algorithm
        self._env = env

    def load(self, *args: Any, **kwargs: Any) -> PolicyPredictor:
        rl_zoo3.ALGOS[ALGO] = self._algorithm
        return with_masks(self._algorithm.load(*args, **kwargs), self._env)

    def __call__(self, *args: Any, **kwargs: Any) -> BaseAlgorithm:
        rl_zoo3.ALGOS[ALGO] = self._algorithm
        return self._algorithm(*args, **kwargs)


class _Trusting(NeuroFlow):
    """For ``--trusted``, since the zoo's scripts pass no arguments of ours to the loaders."""

    @classmethod
    def load(cls, *args: Any, **kwargs: Any) -> Self:
        return super().load(*args, trusted=True, **kwargs)

    def load_replay_buffer(self, *args: Any, **kwargs: Any) -> None:
        super().load_replay_buffer(*args, trusted=True, **kwargs)


class _CostFirst(EvalCallback):
    """Ranks a model that is over its cost limit below any that is within it, and by its cost among its like."""

    last_mean_reward: float

    def _on_step(self) -> bool:
        goes_on, limit = super()._on_step(), getattr(self.model, "cost_limit", None)
        if limit is not None and self.last_mean_cost > limit:
            self.last_mean_reward = _BELOW_ANY_RETURN * (1 + self.last_mean_cost - limit)
        return goes_on


class TrialEvalCallback(exp_manager.TrialEvalCallback, _CostFirst):
    """The zoo's pruning on top of our evaluation."""


def apply(trusted: bool) -> None:
    applied = ALGO in rl_zoo3.ALGOS
    rl_zoo3.ALGOS[ALGO] = _Trusting if trusted else NeuroFlow
    if applied:
        return
    hyperparams_opt.HYPERPARAMS_SAMPLER[ALGO] = search_space.sample_params
    hyperparams_opt.HYPERPARAMS_CONVERTER[ALGO] = search_space.convert_params
    manager: Any = exp_manager.ExperimentManager
    manager.__init__ = _defaulting_to_our_file(manager.__init__)
    manager.read_hyperparameters = _reading_numbers(manager.read_hyperparameters)
    for module in (exp_manager, utils):
        vars(module).update(make_vec_env=agents.with_agents(module.make_vec_env))
    agents.register_mpe2()
    vars(exp_manager).update(EvalCallback=EvalCallback, TrialEvalCallback=TrialEvalCallback)
    create_test_env = _passing_masks(utils.create_test_env)
    for script in (utils, importlib.import_module("rl_zoo3.enjoy")):
        vars(script).update(create_test_env=create_test_env)
    importlib.import_module("rl_zoo3.import_envs")
    if importlib.util.find_spec("popgym"):  # our file has entries for it, and record_video has no --gym-packages
        importlib.import_module("popgym")
