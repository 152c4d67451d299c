"""Letting the zoo build envs of several agents, from the ids that ``register_agents`` made."""

import functools
import importlib.util
import inspect
import os
import pkgutil
import re
from collections.abc import Callable
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from sb3_neuroflow.envs.multi_agent import Agents, MultiAgentVecEnv, register_agents
from sb3_neuroflow.envs.wrappers import FlatDict
from sb3_neuroflow.spaces.nested import flat_space, is_nested, leaves
from sb3_neuroflow.spaces.observations import ObservationLayout


class _Dones(np.ndarray):
    """With one copy of an env, ``enjoy`` takes the flags for a single one."""

    def __bool__(self) -> bool:
        return bool(np.asarray(self).all())


class _ZooAgents(MultiAgentVecEnv):
    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, dones, infos = super().step_wait()
        return observations, rewards, dones.view(_Dones), infos


def with_agents(make_vec_env: Callable[..., VecEnv]) -> Callable[..., VecEnv]:
    """The zoo's ``make_vec_env``, for several agents and for nested Dicts too."""

    @functools.wraps(make_vec_env)
    def patched(make_env: Callable[..., Any], **options: Any) -> VecEnv:
        spec = inspect.getclosurevars(make_env).nonlocals.get("spec") if inspect.isfunction(make_env) else None
        wrapper, agents = options.get("wrapper_class") or (lambda env: env), getattr(spec, "entry_point", None)
        if not isinstance(agents, Agents):

            def flattening(env: Any) -> Any:
                env = wrapper(env)
                if any(space.shape is None for space in leaves(env.observation_space).values()):
                    ObservationLayout(flat_space(env.observation_space))  # explains what no VecEnv can hold
                return FlatDict(env) if is_nested(env.observation_space) else env

            return make_vec_env(make_env, **options | dict(wrapper_class=flattening))
        folder, kwargs = options.get("monitor_dir"), options.get("env_kwargs") or {}
        copies = [lambda: wrapper(agents.make(**kwargs))] * options["n_envs"]
        env = _ZooAgents(copies, monitor_file=folder and os.path.join(folder, "0"))
        env.seed(options.get("seed"))
        return env

    return patched


def register_mpe2() -> None:
    """Its module simple_spread_v4 becomes the id mpe2-simple_spread-v4, and so on."""
    package = importlib.util.find_spec("mpe2")
    for module in pkgutil.iter_modules(package.submodule_search_locations) if package else ():
        if named := re.fullmatch(r"(\w+)_(v\d+)", module.name):
            register_agents(f"mpe2-{named[1]}-{named[2]}", f"mpe2.{module.name}")
