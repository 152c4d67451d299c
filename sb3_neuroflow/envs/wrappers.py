"""Wrappers that change what an env shows."""

from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from sb3_neuroflow.spaces.nested import flat_space, is_nested, leaves

_REWARD = "previous_reward"


class PreviousReward(gym.Wrapper):
    """Shows the last reward, which is 0 at the start of an episode. A policy needs it to adapt within an episode.

    A Dict gets the key "previous_reward", and a picture becomes a Dict with that key and "observation". Any other
    observation is flattened, with categories one-hot, and the reward is its last entry.
    """

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        space, reward = env.observation_space, spaces.Box(-np.inf, np.inf, (1,))
        if isinstance(space, spaces.Dict) and _REWARD in space.spaces:
            raise ValueError(f"The observation has a key {_REWARD!r} already. Drop this wrapper.")
        if isinstance(space, spaces.Dict) or is_image_space(space):
            members = space.spaces if isinstance(space, spaces.Dict) else {"observation": space}
            self.observation_space = spaces.Dict([*members.items(), (_REWARD, reward)])
        else:
            flat: Any = spaces.flatten_space(space)
            low, high = (np.append(*pair).astype(np.float32) for pair in ((flat.low, -np.inf), (flat.high, np.inf)))
            self.observation_space = spaces.Box(low, high)

    def _show(self, observation: Any, reward: SupportsFloat) -> Any:
        space, last = self.env.observation_space, np.array([reward], np.float32).reshape(1)
        if isinstance(self.observation_space, spaces.Dict):
            return {**(observation if isinstance(space, spaces.Dict) else {"observation": observation}), _REWARD: last}
        return np.concatenate((np.asarray(spaces.flatten(space, observation)), last), dtype=np.float32)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        return self._show(observation, 0.0), info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, *rest = self.env.step(action)
        return self._show(observation, reward), reward, *rest  # type: ignore[return-value]


class FlatDict(gym.ObservationWrapper):
    """Turns a Tuple or a nested Dict into a flat Dict with keys such as "arm.0".

    NeuroFlow does this by itself. You need it only to put a nested env into one of SB3's own VecEnvs, which refuse it.
    """

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.observation_space = flat_space(env.observation_space)

    def observation(self, observation: Any) -> Any:
        return leaves(observation) if isinstance(self.observation_space, spaces.Dict) else observation


class _VecFlatDict(VecEnvWrapper):
    def reset(self) -> VecEnvObs:
        return leaves(self.venv.reset())

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, dones, infos = self.venv.step_wait()
        for info in infos:
            if "terminal_observation" in info:
                info["terminal_observation"] = leaves(info["terminal_observation"])
        return leaves(observations), rewards, dones, infos


def with_flat_observations(env: gym.Env | VecEnv) -> gym.Env | VecEnv:
    if not is_nested(env.observation_space):
        return env
    return _VecFlatDict(env, flat_space(env.observation_space)) if isinstance(env, VecEnv) else FlatDict(env)
