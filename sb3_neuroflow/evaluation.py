"""SB3's evaluation, extended to action masks and costs. Without those, SB3's own works as it is."""

from typing import Any

import numpy as np
from stable_baselines3.common import callbacks, evaluation
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv


class WithMasks:
    """A model or an ensemble whose ``predict`` fetches the legal actions from ``env``."""

    def __init__(self, model: Any, env: VecEnv) -> None:
        self._model, self._env = model, env

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def predict(self, observation: Any, *args: Any, **kwargs: Any) -> Any:
        masks = np.stack(self._env.env_method("action_masks"))
        return self._model.predict(observation, *args, action_masks=masks, **kwargs)


def with_masks(model: Any, env: VecEnv) -> Any:
    """``model``, given the env's masks if there are any and it is one of ours."""
    return WithMasks(model, env) if hasattr(model, "uses_action_masks") and env.has_attr("action_masks") else model


def evaluate_policy(model: Any, env: Any, *args: Any, **kwargs: Any) -> Any:
    """SB3's ``evaluate_policy``, keeping both the recurrent state and the env's action masks."""
    vec_env = env if isinstance(env, VecEnv) else DummyVecEnv([lambda: env])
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
        self.model = with_masks(model, self.eval_env)
        try:
            return super()._on_step()
        finally:
            self.model = model
            if self.best_mean_reward == np.inf:
                self.best_mean_reward = self._best_before

    def _log_success_callback(self, locals_: dict[str, Any], globals_: dict[str, Any]) -> None:
        super()._log_success_callback(locals_, globals_)
        limit, env, info = getattr(self.model, "cost_limit", None), locals_["i"], locals_["info"]
        if limit is None:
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

    parent: Any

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
