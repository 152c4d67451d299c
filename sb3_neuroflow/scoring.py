"""Scoring models on seeded episodes, so that each faces the same starts."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import stats
from stable_baselines3.common.vec_env import VecEnv

from sb3_neuroflow.evaluation import with_masks

MAX_EPISODE_STEPS = 100_000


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
        n = len(self.returns)
        return float(stats.t.ppf(0.975, n - 1) * np.std(self.returns, ddof=1) / np.sqrt(n)) if n > 1 else None


def score(agent: Any, env: VecEnv, episodes: int, seed: int, deterministic: bool = True) -> Score:
    """Play episodes with the seeds ``seed``, ``seed + 1``, and so on. ``agent`` has SB3's ``predict``."""
    agent, totals, has_cost = with_masks(agent, env), [], False
    for first in range(0, episodes, env.num_envs):
        env.seed(seed + first)
        observation, state, starts = env.reset(), None, np.ones(env.num_envs, dtype=bool)
        running, total = np.arange(env.num_envs) < episodes - first, np.zeros((env.num_envs, 3))
        while running.any():
            if total[:, 1].max() >= MAX_EPISODE_STEPS:
                raise ValueError(f"An episode has not ended after {MAX_EPISODE_STEPS} steps. Give the env a TimeLimit.")
            action, state = agent.predict(observation, state=state, episode_start=starts, deterministic=deterministic)
            observation, rewards, starts, infos = env.step(action)
            has_cost = has_cost or any("cost" in info for info in infos)
            total[running] += np.c_[rewards, running, [info.get("cost", 0.0) for info in infos]][running]
            running &= ~starts
        totals.append(total[: episodes - first])
    returns, lengths, costs = np.concatenate(totals).T
    return Score(returns.tolist(), lengths.astype(int).tolist(), costs.tolist() if has_cost else None)
