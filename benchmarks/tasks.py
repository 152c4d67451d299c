"""Small tasks with known answers, for benchmarks and tests. Importing this module registers them."""

import os
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.envs.classic_control import PendulumEnv

from benchmarks.runs import EVALUATION_SEED


class Recall(gym.Env):
    """A cue is shown once and asked for ``delay`` steps later. The right answer earns 1.

    :param form: how observations look: "vector", "image" or "dict"
    :param branches: with more than one, there is a cue for each and actions are MultiDiscrete
    :param masked: make one wrong action illegal at each step; taking it raises an error
    """

    def __init__(self, delay=10, form="vector", branches=1, choices=2, masked=False, cue_step=0):
        self.delay, self.form, self.cue_step, self.choices = delay, form, cue_step, choices
        self.branches = branches
        self.action_space = spaces.Discrete(choices) if branches == 1 else spaces.MultiDiscrete([choices] * branches)
        self.observation_space = {
            "vector": spaces.Box(0, 1, (branches * choices + 1,)),
            "image": spaces.Box(0, 255, (36, 36, 1), np.uint8),
            "dict": spaces.Dict(cue=spaces.Box(0, 1, (branches * choices,)), asked=spaces.Discrete(2)),
        }[form]
        if masked:
            self.action_masks = lambda: np.arange(choices) != self.illegal

    def _observe(self):
        cue = np.eye(self.choices, dtype=np.float32)[self.cue].ravel() * (self.t == self.cue_step)
        asked = int(self.t == self.cue_step + self.delay)
        self.illegal = (self.cue[0] + self.np_random.integers(1, self.choices)) % self.choices
        if self.form == "dict":
            return {"cue": cue, "asked": asked}
        vector = np.append(cue, np.float32(asked))
        if self.form == "image":  # a bright band for each entry
            return np.tile((255 * vector).astype(np.uint8).repeat(36 // len(vector))[:, None, None], (1, 36, 1))
        return vector

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.cue = 0, self.np_random.integers(self.choices, size=self.branches)
        return self._observe(), {}

    def step(self, action):
        if hasattr(self, "action_masks") and action == self.illegal:
            raise RuntimeError("An illegal action was taken.")
        asked = self.t == self.cue_step + self.delay
        self.t += 1
        return self._observe(), float(asked and np.all(action == self.cue)), asked, False, {}


class Spend(gym.Env):
    """50 offers, each worth a uniformly random amount. Effort earns worth * effort and costs effort ** 2.

    Unconstrained, full effort costs 50. Within a limit d, the best return is sqrt(50 d / 3) if effort
    lies in [0, 1], and d - d ** 2 / 100 if it is 0 or 1.
    """

    def __init__(self, discrete=False):
        self.observation_space = spaces.Box(0, 1, (1,))
        self.action_space = spaces.Discrete(2) if discrete else spaces.Box(0, 1, (1,))

    def _offer(self):
        self.worth = self.np_random.random(1, dtype=np.float32)
        return self.worth

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._offer(), {}

    def step(self, action):
        effort = float(np.ravel(action)[0])
        reward = float(self.worth[0]) * effort
        return self._offer(), reward, False, False, {"cost": effort**2}


class IrregularPendulum(PendulumEnv):
    """Pendulum without velocity, whose steps last 0.5 to 3 times the usual. The last entry is that factor."""

    def __init__(self, render_mode=None):
        super().__init__(render_mode)
        self.usual_dt = self.dt
        self.observation_space = spaces.Box(np.float32([-1, -1, 0]), np.float32([1, 1, 3]))

    def reset(self, *, seed=None, options=None):
        return np.append(super().reset(seed=seed)[0][:2], np.float32(1)), {}

    def step(self, action):
        elapsed = self.np_random.uniform(0.5, 3)
        self.dt = self.usual_dt * elapsed
        observation, *rest = super().step(action)
        return np.append(observation[:2], np.float32(elapsed)), *rest


class Errand(Recall):
    """Masked recall with a cost for action 0 and irregular time, to use every feature at once."""

    def __init__(self, render_mode=None):
        super().__init__(delay=3, choices=3, masked=True)
        self.observation_space = spaces.Box(0, 3, (5,))

    def _observe(self):
        return np.append(super()._observe(), np.float32(self.np_random.uniform(0.5, 2)))

    def step(self, action):
        return *super().step(action)[:4], {"cost": float(action == 0)}


class _RefuseIllegal(gym.Wrapper):
    def step(self, action):
        if not _taxi_mask(self)[action]:
            raise RuntimeError("An illegal action was taken.")
        return super().step(action)


def _taxi_mask(env):
    return env.unwrapped.action_mask(env.unwrapped.s)


def masked_taxi():
    from sb3_contrib.common.wrappers import ActionMasker  # the race needs this module without torch

    return ActionMasker(_RefuseIllegal(gym.make("Taxi-v4")), _taxi_mask)


def rescaled_pendulum(observations=1.0, rewards=1.0):
    import rl_zoo3.import_envs  # noqa: F401

    env = gym.wrappers.TransformReward(gym.make("PendulumNoVel-v1"), lambda reward: reward * rewards)
    space = spaces.Box(env.observation_space.low * observations, env.observation_space.high * observations)
    return gym.wrappers.TransformObservation(env, lambda observation: observation * np.float32(observations), space)


class ControlSuite(gym.Env):
    """A task of DeepMind's control suite, with flat observations. Each action is held for two of its steps."""

    def __init__(self, domain, task, render_mode=None):
        os.environ.setdefault("MUJOCO_GL", "disable")
        from dm_control import suite

        self.env = suite.load(domain, task, environment_kwargs=dict(flat_observation=True))
        actions, (observations,) = self.env.action_spec(), self.env.observation_spec().values()
        self.action_space = spaces.Box(np.float32(actions.minimum), np.float32(actions.maximum))
        self.observation_space = spaces.Box(-np.inf, np.inf, observations.shape)

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.env.task.random.seed(seed)
        return np.float32(self.env.reset().observation["observations"]), {}

    def step(self, action):
        first, second = self.env.step(action), self.env.step(action)
        return np.float32(second.observation["observations"]), first.reward + second.reward, False, second.last(), {}


def first_entries(env_id, count, render_mode=None):
    """An env that shows only the first entries of its observation."""
    env = gym.make(env_id)
    space = spaces.Box(-np.inf, np.inf, (count,))
    return gym.wrappers.TransformObservation(env, lambda observation: np.float32(observation[:count]), space)


def half_blind(env_id, count, noise, render_mode=None):
    """The key "seen" holds the first entries of the observation, with noise, and "true_state" holds it whole."""
    env = gym.make(env_id)
    space = spaces.Dict(seen=spaces.Box(-np.inf, np.inf, (count,)), true_state=env.observation_space)

    def observe(state):
        return dict(seen=np.float32(state[:count] + env.np_random.normal(0, noise, count)), true_state=state)

    return gym.wrappers.TransformObservation(env, observe, space)


class Glitch(gym.Wrapper):
    """Pendulum, where at step 1,500 of training one reading or one reward is absurd."""

    def __init__(self, reading=None, reward=None, render_mode=None):
        super().__init__(gym.make("Pendulum-v1"))
        self.reading, self.reward, self.steps = reading, reward, 0

    def step(self, action):
        observation, reward, *rest = super().step(action)
        self.steps += 1
        if self.steps == 1500 and self.np_random_seed < EVALUATION_SEED:
            observation[2], reward = self.reading or observation[2], self.reward or reward
        return observation, reward, *rest


class RareChoice(gym.Env):
    """At one step in 100 a flag is up, and saying whether two numbers have one sign earns 1 or -1. No other pays."""

    observation_space, action_space = spaces.Box(-1, 1, (3,)), spaces.Discrete(2)

    def _observe(self):
        self.seen = np.float32([*self.np_random.uniform(-1, 1, 2), self.np_random.random() < 0.01])
        return self.seen

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._observe(), {}

    def step(self, action):
        first, second, flag = self.seen
        return self._observe(), float(flag * (1 if action == (first * second > 0) else -1)), False, False, {}


class Fading(gym.Env):
    """A hidden level follows the input with a lag of 10. Steps last 0.1 to 30, and the action must match the level."""

    observation_space, action_space = spaces.Box(np.float32([-1, 0]), np.float32([1, 30])), spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level = 0.0
        return np.float32([0, 1]), {}

    def step(self, action):
        reward, given = -abs(float(action[0]) - self.level), self.np_random.uniform(-1, 1)
        elapsed = np.exp(self.np_random.uniform(np.log(0.1), np.log(30)))
        self.level = given + (self.level - given) * np.exp(-elapsed / 10)
        return np.float32([given, elapsed]), reward, False, False, {}


class Catch(gym.Env):
    """A ball falls through 6 rows, drifting left or right, and a paddle must meet it. Both wrap around the edges.

    A catch earns 1 and a miss -1. One picture does not show which way the ball drifts.
    """

    CELLS, action_space = 6, spaces.Discrete(3)

    def __init__(self, pixels=36, colours=1):
        self.observation_space = spaces.Box(0, 255, (pixels, pixels, colours), np.uint8)
        self.cell_of_pixel = np.arange(pixels) * self.CELLS // pixels

    def _picture(self):
        cells = np.zeros((self.CELLS, self.CELLS, self.observation_space.shape[2]), np.uint8)
        cells[-1, self.paddle], cells[self.row, self.ball] = 128, 255
        return cells[self.cell_of_pixel][:, self.cell_of_pixel]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.ball, self.paddle = self.np_random.integers(self.CELLS, size=2)
        self.row, self.drift = 0, self.np_random.choice([-1, 1])
        return self._picture(), {}

    def step(self, action):
        self.row, self.ball = self.row + 1, (self.ball + self.drift) % self.CELLS
        self.paddle, landed = (self.paddle + int(action) - 1) % self.CELLS, self.row == self.CELLS - 1
        return self._picture(), landed * (1.0 if self.ball == self.paddle else -1.0), landed, False, {}


def _register(name: str, entry_point: Any, steps: int | None = None, **kwargs: Any) -> None:
    gym.register(f"{name}-v0", entry_point, max_episode_steps=steps, kwargs=kwargs, disable_env_checker=True)


_register("ImageRecall", Recall, form="image", delay=4)
_register("Catch", Catch)
_register("DictRecall", Recall, form="dict")
_register("MultiDiscreteRecall", Recall, branches=3)
_register("MaskedRecall", Recall, choices=4, masked=True)
_register("MaskedTaxi", masked_taxi)
_register("Spend", Spend, 50)
_register("DiscreteSpend", Spend, 50, discrete=True)
_register("IrregularPendulum", IrregularPendulum, 200)
_register("Errand", Errand)
_register("PendulumWildReading", lambda: Glitch(reading=99_999))
_register("PendulumWildReward", lambda: Glitch(reward=-1e6))
_register("RareChoice", RareChoice, 1000)
_register("Fading", Fading, 100)
_register("HalfBlindCheetah", half_blind, env_id="HalfCheetah-v5", count=8, noise=0.1)
_register("HalfBlindPole", half_blind, env_id="InvertedPendulum-v5", count=2, noise=0.07)
_register("Cue100", Recall, delay=100)
_register("Cue500", Recall, delay=500)
_register("HalfCheetahPositions", first_entries, env_id="HalfCheetah-v5", count=8)
CONTROL_SUITE = ("cheetah-run", "finger-spin", "quadruped-walk", "reacher-hard", "walker-run", "walker-walk")
for _name in CONTROL_SUITE:
    _register(_name, ControlSuite, domain=_name.split("-")[0], task=_name.split("-")[1])
_register("PendulumNoVelLargeObservations", rescaled_pendulum, observations=1000.0)
_register("PendulumNoVelLargeRewards", rescaled_pendulum, rewards=100.0)
