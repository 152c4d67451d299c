"""PettingZoo's parallel envs as a VecEnv with a row for each agent."""

import importlib
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.monitor import Monitor, ResultsWriter
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvStepReturn

from sb3_neuroflow.spaces.discrete import DiscreteActions, branches_of
from sb3_neuroflow.spaces.team import AGENT, IDLE, SEEN, STATE, Team

LARGEST_STATE = 4096  # numbers; a picture of the whole world would swamp the critic
_MASK = "action_mask"


def _without_mask(value: Any) -> Any:
    """An observation or its space. PettingZoo puts a mask beside what the agent sees."""
    if not isinstance(value, Mapping) or _MASK not in list(value):
        return value
    rest = {key: member for key, member in value.items() if key != _MASK}
    return rest[SEEN] if list(rest) == [SEEN] else spaces.Dict(rest) if isinstance(value, spaces.Dict) else rest


def _mask_of(observation: object, info: Mapping[str, Any]) -> Any:
    return observation.get(_MASK, info.get(_MASK)) if isinstance(observation, Mapping) else info.get(_MASK)


def _has_state(env: Any) -> bool:
    try:
        return env.state() is not None
    except NotImplementedError, AttributeError:
        return False


class MultiAgentVecEnv(VecEnv):
    """Copies of a PettingZoo parallel env, with one row for each possible agent of each copy.

    A row's observation is a Dict. "observation" is what the agent sees, and "agent" is its index. "state" is the env's
    ``state()``, or else all observations, and NeuroFlow shows that to the critic alone. A row's episode lasts while its
    agent takes part. At other steps the row is done and has ``info["agent_is_idle"]``, and its action is ignored.

    :param env_fns: a function for each copy, such as ``[simple_spread_v4.parallel_env] * 4``
    :param with_state: False leaves "state" out, as other algorithms need, since their actors would read it
    :param monitor_file: where to record the episodes, as SB3's ``Monitor`` does
    """

    def __init__(
        self, env_fns: Sequence[Callable[[], Any]], with_state: bool = True, monitor_file: str | None = None
    ) -> None:
        if callable(env_fns) or not env_fns or not all(map(callable, env_fns)):
            raise ValueError("Pass a list of functions that each make an env, such as [module.parallel_env] * 4.")
        self.envs = [make() for make in env_fns]
        first = self.envs[0]
        if hasattr(first, "agent_iter") or not hasattr(first, "possible_agents"):
            raise ValueError(
                f"{first} is not a PettingZoo parallel env with possible_agents. Use the module's parallel_env, or "
                "convert a turn-based env with pettingzoo.utils.turn_based_aec_to_parallel."
            )
        if len({id(env.unwrapped) for env in self.envs}) < len(self.envs):
            raise ValueError("The functions return one and the same env. Each must make a new one.")
        self.agents = list(first.possible_agents)
        members = [
            {x: (_without_mask(env.observation_space(x)), env.action_space(x)) for x in env.possible_agents}
            for env in self.envs
        ]
        if any(other != members[0] for other in members):
            raise ValueError("The copies differ in their agents or spaces. Make them all alike.")
        self.agent_spaces, self._team = members[0], Team(members[0])
        observations, infos = first.reset()  # only a running env shows whether it has a state and masks
        self._has_state, parts = _has_state(first), self._team.parts | {AGENT: spaces.Discrete(len(self.agents))}
        size = len(self._state_of(first, observations)) if with_state else 0
        self.critic_only = [STATE] if 0 < size <= LARGEST_STATE else []
        parts |= {key: spaces.Box(-np.inf, np.inf, (size,)) for key in self.critic_only}
        masked = any(_mask_of(x, infos.get(name, {})) is not None for name, x in observations.items())
        self._masked = isinstance(self._team.actions, DiscreteActions) and (masked or self._team.pads_actions)
        rows = len(self.envs) * len(self.agents)
        self._blank = {key: _blank(space) for key, space in parts.items() if key != AGENT}
        self._shown = {key: np.stack([_blank(space)] * rows) for key, space in parts.items()}
        self._shown[AGENT][:] = np.arange(rows) % len(self.agents)
        self._masks = np.ones((rows, self._team.actions.n_features), dtype=bool)
        self._choices = [self._team.choices(agent) for agent in range(len(self.agents) * self._masked)]
        # Masks that never change, which a model keeps, so that it needs none passed.
        self.agent_choices = None
        if self._masked and not masked:
            self.agent_choices = np.array([np.isin(range(self._masks.shape[1]), np.hstack(x)) for x in self._choices])
        self._active, self._totals = np.zeros(rows, dtype=bool), np.zeros((rows, 2))
        self._started = time.time()
        self._writer = monitor_file and ResultsWriter(monitor_file, header=dict(t_start=self._started))
        super().__init__(rows, spaces.Dict(list(parts.items())), self._team.actions.space)

    def _state_of(self, env: Any, observations: Mapping[Any, object]) -> np.ndarray:
        if self._has_state:
            state = env.state()
            flat: Any = spaces.flatten(env.state_space, state) if isinstance(state, dict | tuple) else state
            return np.ravel(flat)
        return np.concatenate(
            [
                spaces.flatten(space, _without_mask(observations[name]))
                if name in observations
                else np.zeros(spaces.flatdim(space))
                for name, (space, _) in self.agent_spaces.items()
            ]
        )

    def _show(self, copy: int, observations: Mapping[Any, object]) -> None:
        rows = range(copy * len(self.agents), (copy + 1) * len(self.agents))
        state = {key: self._state_of(self.envs[copy], observations) for key in self.critic_only}
        for agent, (row, name) in enumerate(zip(rows, self.agents, strict=True)):
            if name in observations:
                for key, value in (self._team.observe(agent, _without_mask(observations[name])) | state).items():
                    self._shown[key][row] = value

    def _await_actions(self, copy: int, observations: Mapping[Any, object], infos: Mapping[Any, Any]) -> None:
        present = set(self.envs[copy].agents)
        for agent, name in enumerate(self.agents):
            row = copy * len(self.agents) + agent
            self._active[row] = name in present and name in observations
            if not self._active[row]:
                self._masks[row] = True
                for key, value in self._blank.items():
                    self._shown[key][row] = value
            elif self._masked:
                mask, (own, spare) = _mask_of(observations[name], infos.get(name, {})), self._choices[agent]
                self._masks[row] = False
                self._masks[row, own], self._masks[row, spare] = True if mask is None else np.hstack(mask), True

    def _reset_copy(self, copy: int, **arguments: object) -> None:
        observations, infos = self.envs[copy].reset(**arguments)
        self._show(copy, observations)
        self._await_actions(copy, observations, infos)
        for row, name in enumerate(self.agents, copy * len(self.agents)):
            self.reset_infos[row], self._totals[row] = infos.get(name, {}), 0

    def reset(self) -> dict[str, np.ndarray]:
        for copy in range(len(self.envs)):
            self._reset_copy(copy, seed=self._seeds[copy], options=self._options[copy * len(self.agents)] or None)
        self._reset_seeds()
        self._reset_options()
        return {key: rows.copy() for key, rows in self._shown.items()}

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions

    def _ending(self, row: int, timed_out: bool) -> dict[str, Any]:
        total, length = self._totals[row].tolist()
        episode = dict(r=round(total, 6), l=int(length), t=round(time.time() - self._started, 6))
        self._totals[row] = 0
        if self._writer:
            self._writer.write_row(episode)
        last = {key: rows[row].copy() for key, rows in self._shown.items()}
        return {"episode": episode, "terminal_observation": last, "TimeLimit.truncated": timed_out}

    def step_wait(self) -> VecEnvStepReturn:
        rewards, dones, n = np.zeros(self.num_envs, np.float32), ~self._active, len(self.agents)
        infos: list[dict[str, Any]] = [{IDLE: True} for _ in range(self.num_envs)]
        for copy, env in enumerate(self.envs):
            acting = {name: row for row, name in enumerate(self.agents, copy * n) if self._active[row]}
            actions = {name: self._team.own_action(row % n, self._actions[row]) for name, row in acting.items()}
            observations, earned, terminated, truncated, told = env.step(actions)
            self._show(copy, observations)
            present = set(env.agents)
            for name, row in acting.items():
                rewards[row], infos[row] = earned.get(name, 0), dict(told.get(name, {}))
                self._totals[row] += earned.get(name, 0), 1
                dones[row] = terminated.get(name) or truncated.get(name) or name not in present
                if dones[row]:
                    infos[row] |= self._ending(row, bool(truncated.get(name)) and not terminated.get(name))
            if any(not (terminated.get(name) or truncated.get(name)) for name in present):
                self._await_actions(
                    copy, {x: observations[x] for x in observations if not (x in acting and dones[acting[x]])}, told
                )
            else:
                self._reset_copy(copy)
        return {key: rows.copy() for key, rows in self._shown.items()}, rewards, dones, infos

    def close(self) -> None:
        for env in self.envs:
            env.close()
        if self._writer:
            self._writer.close()

    def get_images(self) -> Sequence[np.ndarray | None]:
        return [env.render() for env in self.envs]

    def _envs_of(self, indices: VecEnvIndices) -> list[Any]:
        return [self.envs[row // len(self.agents)] for row in self._get_indices(indices)]

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        if attr_name == "action_masks" and self._masked:
            return [self._masks[row].copy for row in self._get_indices(indices)]
        if attr_name in ("critic_only", "agent_spaces", "agent_choices"):
            return [getattr(self, attr_name) for _ in self._get_indices(indices)]
        if attr_name == "render_mode":
            return [getattr(env, attr_name, None) for env in self._envs_of(indices)]
        return [getattr(env, attr_name) for env in self._envs_of(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        for env in self._envs_of(indices):
            setattr(env.unwrapped, attr_name, value)

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        """A copy's method is called once, and each of its rows gets the result."""
        if method_name == "action_masks" and self._masked:
            return list(self._masks[list(self._get_indices(indices))])
        envs = self._envs_of(indices)
        results = {key: getattr(env, method_name)(*args, **kwargs) for key, env in {id(x): x for x in envs}.items()}
        return [results[id(env)] for env in envs]

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        """We report episodes as a ``Monitor`` does, so that ``evaluate_policy`` counts no idle row as one."""
        return [wrapper_class is Monitor for _ in self._get_indices(indices)]


def _blank(space: spaces.Space) -> np.ndarray:
    """What an idle row shows."""
    values = np.zeros(space.shape or (), space.dtype)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        values += branches_of(space)[1].reshape(values.shape).astype(values.dtype)
    return values


@dataclass(frozen=True)
class Agents:
    """The entry point of an id that ``register_agents`` made."""

    parallel_env: str | Callable[..., Any]

    def make(self, **kwargs: Any) -> Any:
        given = self.parallel_env
        return (importlib.import_module(given).parallel_env if isinstance(given, str) else given)(**kwargs)

    def __call__(self, **kwargs: Any) -> NoReturn:
        raise ValueError("This id stands for several agents, so gym.make cannot build it. Use MultiAgentVecEnv.")


def register_agents(env_id: str, parallel_env: str | Callable[..., Any]) -> None:
    """Give a PettingZoo env an id for the zoo's scripts and the ``neuroflow`` command.

    :param parallel_env: the function that makes it, or the name of a module that has a ``parallel_env``
    """
    gym.register(env_id, Agents(parallel_env))
