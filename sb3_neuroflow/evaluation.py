"""Scoring models: SB3's evaluation extended to action masks and costs, and scores on seeded episodes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import gymnasium as gym
import numpy as np
from sb3_contrib.common.maskable.utils import get_action_masks
from stable_baselines3.common import callbacks, evaluation
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.type_aliases import PolicyPredictor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from sb3_neuroflow.envs.wrappers import with_flat_observations
from sb3_neuroflow.spaces.envs import has_action_masks
from sb3_neuroflow.spaces.team import IDLE

MAX_EPISODE_STEPS = 100_000


class WithMasks:
    """A model or an ensemble whose ``predict`` fetches the legal actions from ``env``."""

    def __init__(self, model: PolicyPredictor, env: VecEnv) -> None:
        self._model, self._env = model, env

    def __getattr__(self, name: str) -> object:
        return getattr(self._model, name)

    def predict(self, *args: Any, **kwargs: Any) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        kwargs["action_masks"] = get_action_masks(self._env)
        return self._model.predict(*args, **kwargs)


def with_masks(model: PolicyPredictor, env: VecEnv) -> PolicyPredictor:
    """``model``, given the env's masks if there are any and it is one of ours."""
    return WithMasks(model, env) if hasattr(model, "uses_action_masks") and has_action_masks(env) else model


def evaluate_policy(
    model: PolicyPredictor, env: gym.Env | VecEnv, *args: Any, **kwargs: Any
) -> tuple[float, float] | tuple[list[float], list[int]]:
    """SB3's ``evaluate_policy``, keeping both the recurrent state and the env's action masks."""
    flat = with_flat_observations(env)
    vec_env = flat if isinstance(flat, VecEnv) else DummyVecEnv([lambda: flat])
    return evaluation.evaluate_policy(with_masks(model, vec_env), vec_env, *args, **kwargs)


class EvalCallback(callbacks.EvalCallback):
    """SB3's ``EvalCallback``, with action masks and costs.

    Under a ``cost_limit`` it logs ``eval/mean_cost``, and only a model within the limit can be the best.
    """

    last_mean_cost = np.nan
    best_mean_reward: float

    def _on_step(self) -> bool:
        if self.eval_freq <= 0 or self.n_calls % self.eval_freq:
            return True
        model, self._best_before = self.model, self.best_mean_reward
        self._running_costs, self._episode_costs = np.zeros(self.eval_env.num_envs), list[float]()
        self.model = cast(BaseAlgorithm, with_masks(model, self.eval_env))
        try:
            return super()._on_step()
        finally:
            self.model = model
            if self.best_mean_reward == np.inf:
                self.best_mean_reward = self._best_before

    def _log_success_callback(self, locals_: dict[str, Any], globals_: dict[str, Any]) -> None:
        super()._log_success_callback(locals_, globals_)
        limit, env, info = getattr(self.model, "cost_limit", None), locals_["i"], locals_["info"]
        if limit is None or IDLE in info:
            return
        if "cost" not in info:
            raise ValueError(
                "The model has a cost_limit, but the evaluation env gives no info['cost']. Report it there too."
            )
        self._running_costs[env] += info["cost"]
        if locals_["done"]:
            self._episode_costs.append(self._running_costs[env])
            self._running_costs[env] = 0
            self.last_mean_cost = float(np.mean(self._episode_costs))
            self.logger.record("eval/mean_cost", self.last_mean_cost)
            self.best_mean_reward = self._best_before if self.last_mean_cost <= limit else np.inf  # unbeatable


class StopTrainingOnRewardAndCost(callbacks.BaseCallback):
    """Stops once an evaluation's return reaches ``reward_threshold`` with its cost within the model's limit.

    >>> EvalCallback(eval_env, callback_after_eval=StopTrainingOnRewardAndCost(200))
    """

    parent: EvalCallback

    def __init__(self, reward_threshold: float, verbose: int = 0) -> None:
        super().__init__(verbose)
        self.reward_threshold = reward_threshold

    def _init_callback(self) -> None:
        if getattr(self.model, "cost_limit", None) is None or not isinstance(
            getattr(self, "parent", None), EvalCallback
        ):
            raise ValueError(
                "StopTrainingOnRewardAndCost needs a model with a cost_limit, "
                "and must be the callback_after_eval of sb3_neuroflow.evaluation.EvalCallback."
            )

    def _on_step(self) -> bool:
        reward, cost = self.parent.last_mean_reward, self.parent.last_mean_cost
        reached = reward >= self.reward_threshold and cost <= self.model.cost_limit  # type: ignore[attr-defined]
        if reached and self.verbose:
            print(f"Stopping training: the return is {reward:.2f} at a cost of {cost:.2f}")
        return not reached


@dataclass
class Score:
    returns: list[float]
    lengths: list[int]
    costs: list[float] | None  # None if the env reports none

    @property
    def mean(self) -> float:
        return float(np.mean(self.returns))

    @property
    def margin(self) -> float | None:
        """Half the width of the mean's 95% confidence interval (Student's t), given two episodes or more."""
        from scipy import stats  # slow to import

        n = len(self.returns)
        return float(stats.t.ppf(0.975, n - 1) * np.std(self.returns, ddof=1) / np.sqrt(n)) if n > 1 else None


def score(
    agent: PolicyPredictor,
    env: VecEnv,
    episodes: int,
    seed: int,
    deterministic: bool = True,
    on_episodes: Callable[[int], object] = lambda count: None,
) -> Score:
    """Play episodes with the seeds ``seed``, ``seed + 1``, and so on. ``agent`` has SB3's ``predict``.

    As in SB3's ``evaluate_policy``, a ``Monitor`` decides where an episode ends and what it earned. Wrappers outside
    it may clip the rewards, or end an episode at each lost life.

    :param on_episodes: is told how many more episodes have ended, for a progress bar
    """
    agent, totals, has_cost = with_masks(agent, env), [], False
    monitored = env.env_is_wrapped(Monitor)[0]
    for first in range(0, episodes, env.num_envs):
        env.seed(seed + first)
        observation: Any = env.reset()
        state, starts = None, np.ones(env.num_envs, dtype=bool)
        running, total = np.arange(env.num_envs) < episodes - first, np.zeros((env.num_envs, 3))
        while running.any():
            if total[:, 1].max() >= MAX_EPISODE_STEPS:
                raise ValueError(f"An episode has not ended after {MAX_EPISODE_STEPS} steps. Give the env a TimeLimit.")
            action, state = agent.predict(observation, state=state, episode_start=starts, deterministic=deterministic)
            observation, rewards, starts, infos = env.step(action)
            has_cost = has_cost or any("cost" in info for info in infos)
            total[running] += np.c_[rewards, running, [info.get("cost", 0.0) for info in infos]][running]
            for i in np.flatnonzero(running & starts):
                if "episode" in infos[i]:
                    total[i, :2] = infos[i]["episode"]["r"], infos[i]["episode"]["l"]
                # A wrapper that ended the episode for good has also reset the monitor.
                goes_on = monitored and "episode" not in infos[i]
                running[i] = goes_on and (IDLE in infos[i] or bool(env.get_attr("rewards", int(i))[0]))
                on_episodes(int(not running[i]))
        totals.append(total[: episodes - first])
    returns, lengths, costs = np.concatenate(totals).T
    return Score(returns.tolist(), lengths.astype(int).tolist(), costs.tolist() if has_cost else None)
