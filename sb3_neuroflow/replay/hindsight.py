"""Hindsight experience replay (Andrychowicz and others, 2017), for windows."""

from collections.abc import Collection
from typing import Any, Self

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.her.goal_selection_strategy import KEY_TO_GOAL_STRATEGY, GoalSelectionStrategy

from sb3_neuroflow import acceleration, checks
from sb3_neuroflow.replay.buffer import Infos, Past, SequenceReplayBuffer, Step
from sb3_neuroflow.replay.sequences import Sequences, Walk
from sb3_neuroflow.replay.table import Schema
from sb3_neuroflow.replay.windows import Windows
from sb3_neuroflow.spaces.envs import has_attribute
from sb3_neuroflow.spaces.observations import ACHIEVED, DESIRED, Parts

KEYWORDS = ("n_sampled_goal", "goal_selection_strategy", "copy_info_dict")


def strategy_name(strategy: GoalSelectionStrategy | str) -> str:
    name = str(getattr(strategy, "name", strategy)).lower()
    return checks.one_of("goal_selection_strategy", name, KEY_TO_GOAL_STRATEGY)


def _pick_goals(successor: np.ndarray, before: np.ndarray, nodes: np.ndarray, shares: np.ndarray, whole: bool) -> None:
    """Move each node on by a share of the way to its sequence's end; if ``whole``, from the sequence's start."""
    for i in range(len(nodes)):
        node = nodes[i]
        while whole and successor[2 * before[node // 2]] == node:
            node = 2 * before[node // 2]
        end, length = node, 0
        while end % 2 == 0:
            end, length = successor[end], length + 1
        for _ in range(1 + min(int(shares[i] * length), length - 1)):
            node = successor[node]
        nodes[i] = node


class HindsightBuffer(SequenceReplayBuffer):
    """What ``replay_buffer_class=HerReplayBuffer`` becomes. The keywords are SB3's.

    Most windows get, as their one goal, something that their episode achieved. The memory never reads the goal, so
    the stored states stay true.
    """

    env: VecEnv | None = None  # computes the rewards; it is not saved

    def __init__(
        self,
        *args: Any,
        n_sampled_goal: int = 4,
        goal_selection_strategy: GoalSelectionStrategy | str = "future",
        copy_info_dict: bool = False,
        **kwargs: Any,
    ) -> None:
        self.n_sampled_goal, self.copy_info_dict = checks.count("n_sampled_goal", n_sampled_goal), bool(copy_info_dict)
        self.strategy = strategy_name(goal_selection_strategy)
        self.goal_ends: bool | None = None  # whether reaching the goal has ended each episode in which that happened
        self.goal_reward: float | None = None
        super().__init__(*args, **kwargs)
        members = self.observation_space.spaces if isinstance(self.observation_space, spaces.Dict) else {}
        if not {ACHIEVED, DESIRED} <= members.keys() or members[ACHIEVED].shape != members[DESIRED].shape:
            raise ValueError(
                f"Hindsight needs a Dict observation with {ACHIEVED!r} and {DESIRED!r} of one shape, but the space is "
                f"{self.observation_space}. Add them, or drop replay_buffer_class."
            )

    goal_selection_strategy = property(lambda self: KEY_TO_GOAL_STRATEGY[self.strategy])

    def attach(self, env: VecEnv) -> None:
        if not has_attribute(env, "compute_reward"):
            raise ValueError(
                "Hindsight needs an env with compute_reward(achieved_goal, desired_goal, info), for batches of goals. "
                "Add that method, or drop replay_buffer_class."
            )
        self.env = env

    def _step_columns(self) -> Schema:
        return super()._step_columns() | ({"info": ((), object)} if self.copy_info_dict else {})

    def _append_all(self, step: Step, infos: Infos, past: Past | None) -> None:
        super()._append_all(step, infos, past)
        for row, info in zip(self.sequences.newest, infos, strict=True) if self.copy_info_dict else ():
            self.sequences.steps["info"][row] = {key: x for key, x in info.items() if key != "terminal_observation"}

    def _rewards(self, achieved: np.ndarray, desired: np.ndarray, rows: np.ndarray) -> np.ndarray:
        if self.env is None:
            raise ValueError("Hindsight needs the env's compute_reward. Pass env= to load(), or call set_env().")
        infos, shape = np.full(len(rows), {}), (-1, *(self._layout.parts[DESIRED].shape or (1,)))
        if self.copy_info_dict:
            infos[:] = [info or {} for info in self.sequences.steps["info"][rows]]
        (given,) = self.env.env_method(
            "compute_reward", achieved.reshape(shape), desired.reshape(shape), infos, indices=[0]
        )
        rewards = np.asarray(given, np.float32).ravel()
        if len(rewards) != len(rows) or not np.isfinite(rewards).all():
            raise ValueError(
                f"The env's compute_reward must give a finite reward for each of a batch of goals, but gave "
                f"{rewards[:3]} for {len(rows)}. Let it work along the last axis."
            )
        return rewards

    def _goals(self, sequences: Sequences, starts: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        nodes, shares = 2 * starts, np.ones(len(starts)) if self.strategy == "final" else rng.random(len(starts))
        links = sequences.steps["next"].reshape(-1), sequences.steps["before"]
        acceleration.compiled(_pick_goals, sequences.fast)(*links, nodes, shares, self.strategy == "episode")
        column = self._columns[ACHIEVED]
        return sequences.observations(Walk(nodes >> 1, (nodes & 1).astype(bool)), [column])[column]

    def imagine(self, windows: Windows[np.ndarray], walk: Walk, rng: np.random.Generator) -> None:
        chosen = np.flatnonzero(rng.random(walk.rows.shape[1]) * (self.n_sampled_goal + 1) >= 1)
        if not len(chosen):
            return
        seen, goals = windows.observations, self._goals(self.sequences, walk.rows[0, chosen], rng)
        for parts in (seen, windows.earlier) if DESIRED in windows.earlier else (seen,):
            parts[DESIRED][:, chosen] = goals
        times, picks = windows.is_step[:-1, chosen].nonzero()
        steps = times, chosen[picks]
        rewards = self._rewards(seen[ACHIEVED][times + 1, steps[1]], goals[picks], walk.rows[steps])
        # Until the goal has been reached, a reward of 0 there is taken for an end: staying would be worth the same.
        if self.goal_reward is not None and (self.goal_reward == 0 if self.goal_ends is None else self.goal_ends):
            failed = (windows.survives[steps] == 0) & (windows.signals[(*steps, 0)] < self.goal_reward)
            windows.survives[steps] = ~failed & (rewards < self.goal_reward)
        windows.signals[(*steps, 0)] = rewards

    def raw_parts(self, rows: np.ndarray, keys: Collection[str], imagined: bool = False) -> Parts:
        parts = super().raw_parts(rows, keys)
        if imagined and {ACHIEVED, DESIRED} <= parts.keys():  # the two get one scale, even if the goal never moves
            parts[ACHIEVED][::2] = parts[DESIRED][::2]
            parts[DESIRED] = parts[ACHIEVED]
        return parts

    def outcomes(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each row passes here once, so this is also where we find out what reaching the goal means."""
        (windows, walk), steps = self.windows(rows, 2), self.sequences.steps
        achieved = windows.observations[ACHIEVED][1]
        self.goal_reward = float(self._rewards(achieved, achieved, rows).max())
        reached = (windows.signals[0, :, 0] >= self.goal_reward) & (steps["timeout"][rows] == 0)
        if reached.any():
            self.goal_ends = self.goal_ends is not False and not windows.survives[0, reached].any()
        self.imagine(windows, walk, np.random.default_rng(self.sequences.appended))
        return windows.signals[0], windows.survives[0] == 0

    def as_saved(self) -> dict[str, Any]:
        state = {name: value for name, value in super().as_saved().items() if name != "env"}
        if self.copy_info_dict:
            steps = state["sequences"]["steps"]
            state["sequences"]["steps"] = steps | {"info": steps["info"].tolist()}
        return state

    @classmethod
    def from_saved(cls, state: dict[str, Any]) -> Self:
        if state["copy_info_dict"]:
            steps = state["sequences"]["steps"]
            steps["info"] = np.fromiter(steps["info"], object, len(steps["info"]))
        return super().from_saved(state)
