"""Acting in a plain loop, with the state kept for you."""

from collections import deque

import numpy as np
from numpy.typing import ArrayLike

from sb3_neuroflow.acting.answers import Answers, Question, read_observations
from sb3_neuroflow.acting.surprise import REMEMBERED, SURPRISING, Moment, copied, measure_surprise
from sb3_neuroflow.arrays import to_tensor
from sb3_neuroflow.networks.contract import read_starts
from sb3_neuroflow.networks.policy import MlpLiquidPolicy
from sb3_neuroflow.networks.scan import torch_scan
from sb3_neuroflow.networks.state import State
from sb3_neuroflow.networks.unrolled import Unrolled
from sb3_neuroflow.spaces.actions import Actions
from sb3_neuroflow.spaces.observations import Observation, count_rows


def override_previous(actions: Actions, previous_action: ArrayLike, rows: int) -> np.ndarray:
    """The features of an action that someone else executed."""
    features = actions.features(actions.from_env(previous_action))
    if len(features) != rows:
        raise ValueError(f"Got {len(features)} previous actions for {rows} observations. Pass one for each.")
    return features


class Controller:
    """Takes raw observations, one or a batch, and follows the policy's present weights.

    >>> controller = model.controller()
    >>> controller.reset()  # at the start of each episode
    >>> action = controller.act(obs)
    """

    SURPRISING = SURPRISING

    def __init__(self, policy: MlpLiquidPolicy, deterministic: bool = True, track_values: bool = False) -> None:
        self.policy, self.deterministic, self._tracks_values = policy, deterministic, track_values
        self._begin(0)

    def _begin(self, rows: int) -> None:
        self._actor_layout = self.policy.acting_layout
        self._states = self.policy.asking_layout if self._tracks_values else self._actor_layout
        self._state = self._states.zeros(rows).flat()
        self._starting: np.ndarray | None = np.ones(rows, dtype=bool)
        self._history: deque[Moment] = deque(maxlen=REMEMBERED)
        self._batched = False

    def reset(self, episode_start: ArrayLike | None = None) -> None:
        """Forget the past: everywhere, or for the envs that ``episode_start`` flags."""
        if episode_start is None or not len(self._state):
            self._begin(0)
        elif (starts := read_starts(episode_start, len(self._state))) is not None:
            self._state = np.where(starts[:, None], np.float32(0), self._state)
            self._starting = starts.copy() if self._starting is None else self._starting | starts

    def _state_for(self, rows: int, previous_action: ArrayLike | None) -> State[np.ndarray]:
        if self._actor_layout is not self.policy.acting_layout:  # weights of other sizes have been loaded
            self._begin(rows)
        if rows != len(self._state):
            if self._starting is None or not self._starting.all():
                raise ValueError(
                    f"This controller follows {len(self._state)} envs, but got {rows}. Call reset() first."
                )
            self._begin(rows)
        state = self._states.split(self._state)
        if previous_action is None:
            return state
        state.previous_action = override_previous(self.policy.actions, previous_action, rows)
        return state

    def act(
        self, observation: Observation, previous_action: ArrayLike | None = None, action_masks: ArrayLike | None = None
    ) -> np.ndarray:
        """The next action.

        :param previous_action: the action that was really executed, if it was not the last one returned. On
            a first call, it is the action of whoever ran the plant until now.
        :param action_masks: the legal actions, as from ``env.action_masks()``
        """
        parts, batched = self.policy.layout.read(observation)
        rows = count_rows(parts)
        state, masks = self._state_for(rows, previous_action), self.policy.read_masks(action_masks, parts)
        action, self._state = self.policy.act(parts, state, masks, self.deterministic, raw=True)
        self._starting, self._batched = None, batched
        self._history.append((copied(parts), state))
        return action if batched else action[0]

    def follow(
        self, observation: Observation, previous_action: ArrayLike | None, masks: ArrayLike | None, action: ArrayLike
    ) -> None:
        """Take a step at which someone else chose the ``action``."""
        self.act(observation, previous_action, masks)
        executed = override_previous(self.policy.actions, action, len(self._state))
        self._states.split(self._state).previous_action[:] = executed

    @property
    def surprise(self) -> float | np.ndarray:
        """How badly the model has foreseen the last observations, against how badly it usually does.

        It is a z-score, and ``SURPRISING`` is a level at which to raise an alarm. After a batch there is one figure
        for each env. It is worked out only when you ask, from the last observations, which ``act`` keeps.
        """
        figures = measure_surprise(self.policy, self._history)
        return figures if self._batched else float(figures[0])

    def ask(
        self, observation: Question, previous_action: ArrayLike | None = None, action_masks: ArrayLike | None = None
    ) -> Answers:
        """What the model thinks of the observation that ``act`` would get next. No state moves."""
        if not self._tracks_values:
            raise ValueError("This controller does not follow the critic's memory. Use controller(track_values=True).")
        policy, (parts, as_tensors) = self.policy, read_observations(self.policy, observation)
        rows = count_rows(parts)
        first = self._state_for(rows, previous_action).flat()
        state, windows = self._states.split(to_tensor(first, policy.device)), {key: x[None] for key, x in parts.items()}
        previous = state.previous_action[None]
        batch = Unrolled(policy.normalizer, windows, previous, previous.new_ones(1, rows), state, torch_scan)
        return Answers(policy, batch, policy.read_masks(action_masks, parts), None, as_tensors)
