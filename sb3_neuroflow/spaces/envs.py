"""What we read of a VecEnv besides its steps: action masks, and a ``VecNormalize``'s statistics."""

from collections.abc import Mapping
from typing import Any

from gymnasium import spaces
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, VecNormalize, unwrap_vec_normalize
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from sb3_neuroflow.spaces.observations import WHOLE


def has_attribute(env: VecEnv, name: str) -> bool:
    try:
        return env.has_attr(name)
    except AttributeError, NotImplementedError:  # SuperSuit's and EnvPool's VecEnvs cannot look inside their envs
        return False


def attribute(env: VecEnv | None, name: str) -> Any:
    """The first env's, or None."""
    return env.get_attr(name, [0])[0] if env is not None and has_attribute(env, name) else None


def has_action_masks(env: VecEnv) -> bool:
    return has_attribute(env, "action_masks")


def wrapper_statistics(wrapper: VecNormalize | None) -> Mapping[str, RunningMeanStd]:
    """The statistics of each part that a ``VecNormalize`` normalises."""
    if wrapper is None or not wrapper.norm_obs:
        return {}
    return wrapper.obs_rms if isinstance(wrapper.obs_rms, dict) else {WHOLE: wrapper.obs_rms}


def statistics_fit(wrapper: VecNormalize | None, space: spaces.Space) -> bool:
    return all(
        (space[key] if isinstance(space, spaces.Dict) else space).shape == statistics.mean.shape
        for key, statistics in wrapper_statistics(wrapper).items()
    )


class _Relabelled(VecEnvWrapper):
    def reset(self) -> VecEnvObs:
        return self.venv.reset()

    def step_wait(self) -> VecEnvStepReturn:
        return self.venv.step_wait()


def with_any_bounds(env: VecEnv, space: spaces.Space) -> VecEnv:
    """``env`` with this observation space, if its own differs only in bounds and types, which logs do not state."""

    def shapes(of: spaces.Space) -> dict[str, object]:
        members = of.spaces if isinstance(of, spaces.Dict) else {WHOLE: of}
        return {key: x.shape if isinstance(x, spaces.Box) else x for key, x in members.items()}

    return _Relabelled(env, space) if shapes(env.observation_space) == shapes(space) else env


def check_env(env: VecEnv, uses_masks: bool) -> None:
    """Refuse an env whose raw observations or masks the model cannot get at."""
    if not statistics_fit(unwrap_vec_normalize(env), env.observation_space):
        raise ValueError(
            "A wrapper outside VecNormalize, such as VecFrameStack, reshapes the observations, so their raw values "
            "cannot be stored. Make VecNormalize the outer one, or drop it: NeuroFlow normalises by itself."
        )
    if uses_masks != has_action_masks(env):
        has, lacks = ("model", "env") if uses_masks else ("env", "model")
        raise ValueError(
            f"The {has} has action masks and the {lacks} does not. Use an env like the one it was built on."
        )
