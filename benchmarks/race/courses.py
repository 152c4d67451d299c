"""The race's tasks. Nothing here imports torch, beside which RLtools cannot use MKL."""

from typing import NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import spaces, wrappers

import benchmarks.tasks  # noqa: F401

_NO_VELOCITY = {"PendulumNoVel-v1": ("Pendulum-v1", [1, 1, 0]), "CartPoleNoVel-v1": ("CartPole-v1", [1, 0, 1, 0])}


class Course(NamedTuple):
    goal: float  # the mean return that counts as solved
    cut_off: float  # training seconds
    discrete: bool = False
    frames: tuple[int, ...] = (1,)  # the stacks that an algorithm without memory may choose from
    large: bool = False
    pictures: bool = False

    @property
    def seeds(self):
        return range(3 if self.large else 5)

    @property
    def episodes(self):
        """In one evaluation. A game of catch is short, and only won or lost."""
        return 3 if self.large else 50 if self.pictures else 10

    @property
    def policy(self):
        return "CnnPolicy" if self.pictures else "MlpPolicy"


COURSES = {
    "Pendulum-v1": Course(-200, 25),
    "PendulumNoVel-v1": Course(-250, 40, frames=(2, 4)),
    "CartPole-v1": Course(475, 30, discrete=True),
    "CartPoleNoVel-v1": Course(475, 40, discrete=True, frames=(2, 4)),
    "popgym-RepeatFirstEasy-v0": Course(0.9, 20, discrete=True, frames=(52,)),  # a whole episode
    "Catch-v0": Course(0.9, 60, discrete=True, frames=(4,), pictures=True),
    "walker-walk-v0": Course(800, 150, large=True),
    "HalfCheetahPositions-v0": Course(4000, 150, frames=(2, 4), large=True),
}


def make(name, frames=None):
    """:param frames: for a peer, which gets flat observations and stacks this many; None leaves them as they are"""
    env_id, shown = _NO_VELOCITY.get(name, (name, None))
    env = gym.make(f"popgym:{env_id}" if env_id.startswith("popgym") else env_id, disable_env_checker=True)
    if shown:  # as the zoo's MaskVelocityWrapper does
        env = wrappers.TransformObservation(env, np.float32(shown).__mul__, env.observation_space)
    if frames and not isinstance(env.observation_space, spaces.Box):
        env = wrappers.DtypeObservation(wrappers.FlattenObservation(env), np.float32)
    return _Stacked(env, frames) if frames and frames > 1 else env


class _Stacked(gym.Wrapper):
    """As SB3's ``VecFrameStack``. Gymnasium's wrappers for this would cost the quickest peers much of their step."""

    def __init__(self, env, frames):
        super().__init__(env)
        *picture, self.size = env.observation_space.shape
        low, high, self.dtype = (0, 255, np.uint8) if picture else (-np.inf, np.inf, np.float32)
        self.observation_space = spaces.Box(low, high, (*picture, frames * self.size), self.dtype)

    def _push(self, observation):
        self.stack = np.concatenate((self.stack[..., self.size :], observation), -1, dtype=self.dtype)
        return self.stack

    def reset(self, **options):
        (observation, info), self.stack = self.env.reset(**options), np.zeros(self.observation_space.shape, self.dtype)
        return self._push(observation), info

    def step(self, action):
        observation, *rest = self.env.step(action)
        return self._push(observation), *rest
