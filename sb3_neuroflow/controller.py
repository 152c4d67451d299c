"""Acting in a plain loop, with the state kept for you."""

from typing import Any

import numpy as np
import torch as th

from sb3_neuroflow.actions import ActionType
from sb3_neuroflow.answers import Answers, read_observations
from sb3_neuroflow.policies import MlpLiquidPolicy
from sb3_neuroflow.policies.state import read_starts
from sb3_neuroflow.policies.stepper import Stepper
from sb3_neuroflow.policies.unrolled import Unrolled


def override_previous(actions: ActionType, previous_action: Any, running: np.ndarray) -> np.ndarray:
    """The features of an action that someone else executed; zero where an episode is about to start."""
    features = actions.features(actions.from_env(previous_action))
    if len(features) != len(running):
        raise ValueError(f"Got {len(features)} previous actions for {len(running)} observations. Pass one for each.")
    return features * running[:, None]


class Controller:
    """Takes raw observations, one or a batch, and follows the model's present weights.

    >>> controller = model.controller()
    >>> controller.reset()  # at the start of each episode
    >>> action = controller.act(obs)
    """

    def __init__(self, policy: MlpLiquidPolicy, deterministic: bool = True, track_values: bool = False) -> None:
        self.policy, self.deterministic = policy, deterministic
        self._layout, self._actions = policy.layout, policy.actions
        self._critic = Stepper(policy.critic, policy.normalizer) if track_values else None
        self._begin(0)

    def _begin(self, rows: int) -> None:
        self._state = np.zeros((rows, self.policy.state_width), np.float32)
        self._critic_state = np.zeros((rows, self.policy.critic.n_command), np.float32)
        self._starting: np.ndarray | None = np.ones(rows, dtype=bool)

    def reset(self, episode_start: Any = None) -> None:
        """Forget the past: everywhere, or for the envs that ``episode_start`` flags."""
        if episode_start is None or not len(self._state):
            self._begin(0)
        elif (starts := read_starts(episode_start, len(self._state))) is not None:
            self._state[starts], self._critic_state[starts] = 0, 0
            self._starting = starts.copy() if self._starting is None else self._starting | starts

    def _state_for(self, rows: int, previous_action: Any) -> np.ndarray:
        if rows != len(self._state):
            if self._starting is None or not self._starting.all():
                raise ValueError(
                    f"This controller follows {len(self._state)} envs, but got {rows}. Call reset() first."
                )
            self._begin(rows)
        if previous_action is None:
            return self._state
        running = np.ones(rows, dtype=bool) if self._starting is None else ~self._starting
        memory = self._state[:, : -self._actions.n_features]
        return np.concatenate((memory, override_previous(self._actions, previous_action, running)), 1)

    def act(self, observation: Any, previous_action: Any = None, action_masks: Any = None) -> np.ndarray:
        """The next action.

        :param previous_action: the action that was really executed, if it was not the last one returned
        :param action_masks: the legal actions, as from ``env.action_masks()``
        """
        parts, batched = self._layout.read(observation)
        rows = len(next(iter(parts.values())))
        state, masks = self._state_for(rows, previous_action), self.policy.read_masks(action_masks, rows)
        action, self._state = self.policy.act(parts, state, masks, self.deterministic, raw=True)
        if self._critic is not None:
            previous = state[:, -self._actions.n_features :]
            _, self._critic_state = self._critic(parts, previous, self._critic_state)
        self._starting = None
        return action if batched else action[0]

    def ask(self, observation: Any, previous_action: Any = None, action_masks: Any = None) -> Answers:
        """What the model thinks of the observation that ``act`` would get next. No state moves."""
        if self._critic is None:
            raise ValueError("This controller does not follow the critic's memory. Use controller(track_values=True).")
        parts, as_tensors = read_observations(self.policy, observation)
        rows, device = len(next(iter(parts.values()))), self.policy.device
        memory, previous = np.split(self._state_for(rows, previous_action), [-self._actions.n_features], 1)
        states = th.tensor(np.concatenate((memory, self._critic_state), 1), device=device)
        windows, keep = {key: x[None] for key, x in parts.items()}, th.ones(1, rows, device=device)
        batch = Unrolled(self.policy, windows, th.tensor(previous[None], device=device), keep, states)
        return Answers(self.policy, batch, self.policy.read_masks(action_masks, rows), None, as_tensors)
