import copy
import os
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_neuroflow import NeuroFlow

ROOT = Path(__file__).parents[1]
LOPSIDED = spaces.Box(
    np.array([[-1, 0, 5], [-100, 2, 0.5]]), np.array([[3, 1e-3, 5], [-99, 40, 0.75]]), dtype=np.float64
)
VECTOR = spaces.Box(-1, 1, (3,))
IMAGE = spaces.Box(0, 255, (36, 36, 1), np.uint8)


def small(env, policy=None, algorithm=NeuroFlow, **options):
    """A model that starts updating early, on small networks."""
    if policy is None:
        policy = "MultiInputPolicy" if isinstance(getattr(env, "observation_space", None), spaces.Dict) else "MlpPolicy"
    sizes = dict(actor_neurons=12) | options.pop("policy_kwargs", {})
    defaults = dict(learning_starts=20, batch_size=32, sequence_length=8, seed=0, device="cpu", buffer_size=5000)
    return algorithm(policy, env, policy_kwargs=sizes, **defaults | options)


class Noise(gym.Env):
    """Random observations and rewards in any spaces. It refuses an action outside its space."""

    def __init__(self, observation_space=VECTOR, action_space=None, length=7, masked=False, cost=False):
        self.observation_space = copy.deepcopy(observation_space)  # it holds a generator
        self.action_space = spaces.Box(-2, 2, (1,)) if action_space is None else action_space
        self.length, self.info = length, {"cost": 1.0} if cost else {}
        if masked:
            self.action_masks = lambda: self.legal

    def _observe(self):
        if hasattr(self, "action_masks"):
            self.legal = self.np_random.permutation(self.action_space.n) < self.np_random.integers(1, 3)
        return self.observation_space.sample()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        self.t = 0
        return self._observe(), {}

    def step(self, action):
        assert self.action_space.contains(np.asarray(action)), action
        assert not hasattr(self, "action_masks") or self.legal[action]
        self.t += 1
        return self._observe(), self.np_random.normal(), False, self.t == self.length, dict(self.info)


class Counter(gym.Env):
    """Its observation is (env, episode, step), and its reward is the step."""

    observation_space = spaces.Box(0, np.inf, (3,))
    action_space = spaces.Discrete(2)

    def __init__(self, index=0, length=100, terminates=False):
        self.index, self.length, self.terminates, self.episode = index, length, terminates, -1

    def reset(self, *, seed=None, options=None):
        self.episode, self.t = self.episode + 1, 0
        return np.float32([self.index, self.episode, 0]), {}

    def step(self, action):
        self.t += 1
        over = self.t == self.length
        observation = np.float32([self.index, self.episode, self.t])
        return observation, float(self.t), over and self.terminates, over and not self.terminates, {}


def counters(*lengths):
    return DummyVecEnv([lambda i=i, n=n: Counter(i, n) for i, n in enumerate(lengths)])


def assert_windows_are_true(buffer, length=12):
    """For a buffer filled from Counter envs: no window joins steps that did not follow each other."""
    windows, _ = buffer.windows(np.arange(buffer.sequences.count), length)
    seen, step = windows.observations["obs"], windows.is_step[:-1] == 1
    np.testing.assert_array_equal(seen[1:][step], seen[:-1][step] + [0, 0, 1])
    np.testing.assert_array_equal(windows.signals[:-1][step][:, 0], seen[1:][step][:, 2])
    starts_afresh = (windows.has_past == 0) & (windows.is_step == 1)
    assert (seen[starts_afresh][:, 2] == 0).all()
    assert (windows.has_past[seen[..., 2] == 0] == 0).all()
    assert (windows.memories[windows.has_past[:1] == 0] == 0).all()
    assert (seen[..., 0] == seen[0, :, 0]).all()


def stir(model, seed=0):
    """Give an untrained model weights under which actions depend strongly on inputs and memory."""
    generator = th.Generator().manual_seed(seed)
    with th.no_grad():
        for network in (model.actor, model.critic):
            network.flat += 0.3 * th.randn(network.flat.shape, generator=generator).to(network.flat)
    return model


def observations(space, *shape, seed=0):
    """Random observations with these leading axes."""
    if isinstance(space, spaces.Dict):
        return {key: observations(member, *shape, seed=seed) for key, member in space.items()}
    space.seed(seed)
    return np.array([space.sample() for _ in range(int(np.prod(shape)))]).reshape(*shape, *space.shape)


def at(batch, index):
    return {key: value[index] for key, value in batch.items()} if isinstance(batch, dict) else batch[index]


def assert_same_parameters(first, second, **tolerance):
    first, second = (model.get_parameters() for model in (first, second))
    for name in first:
        key = "state" if "optimizer" in name else None
        pair = [parameters[name][key] if key else parameters[name] for parameters in (first, second)]
        th.testing.assert_close(*pair, **tolerance or dict(rtol=0, atol=0))


def trained(make_env, options, **more):
    model = small(make_env(), learning_starts=60, learning_rate=1e-4, **copy.deepcopy(options), **more)
    return model.learn(66)


def on_tape(model):
    runners = [*model._learner.engine._runners.values(), model._collector._runner._built[0]]
    return all(type(runner._engine._built[0]).__name__ == "Tape" for runner in runners)


def assert_equals_plain_torch(model, make_env, options):
    plain = trained(make_env, options, compile=False)
    assert not on_tape(plain)
    assert_same_parameters(model, plain, atol=3e-5, rtol=2e-3)
    for name, value in plain.logger.name_to_value.items():
        assert model.logger.name_to_value[name] == pytest.approx(value, rel=1e-3, abs=1e-5), name


def run_in(package, code, **variables):
    code = f"import sb3_neuroflow; assert sb3_neuroflow.__file__.startswith({str(package)!r})\n{code}"
    variables = os.environ | dict(PYTHONPATH=f"{package.parent}{os.pathsep}{ROOT}") | variables
    return subprocess.run([sys.executable, "-c", code], env=variables, text=True, capture_output=True, check=True)
