"""An ensemble in a plain loop, with the state kept for you."""

from collections import deque
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from sb3_neuroflow.acting.answers import Question
from sb3_neuroflow.acting.controller import Controller
from sb3_neuroflow.acting.surprise import REMEMBERED, SURPRISING, copied, measure_surprise
from sb3_neuroflow.ensemble.answers import MeanAnswers, policies_to_ask
from sb3_neuroflow.ensemble.stack import Stack
from sb3_neuroflow.networks.contract import read_starts
from sb3_neuroflow.spaces.observations import Observation, Parts

if TYPE_CHECKING:
    from sb3_neuroflow.ensemble.ensemble import Ensemble, EnsembleState, Opinion


class EnsembleController:
    """An ensemble that keeps its own state. After ``act``, ``opinion`` holds the members' actions and disagreement."""

    SURPRISING = SURPRISING

    def __init__(self, ensemble: Ensemble, deterministic: bool = True, track_values: bool = False) -> None:
        self.ensemble, self.deterministic = ensemble, deterministic
        self.opinion: Opinion | None = None
        self._starts: np.ndarray | None = None
        self._history: deque[tuple[Parts, EnsembleState]] = deque(maxlen=REMEMBERED)
        asked = policies_to_ask(ensemble.members) if track_values else []
        self._followers = [Controller(policy, track_values=True) for policy in asked]

    def reset(self, episode_start: ArrayLike | None = None) -> None:
        """Forget the past: everywhere, or for the envs that ``episode_start`` flags."""
        for follower in self._followers:
            follower.reset(episode_start)
        if episode_start is None or self.opinion is None:
            self.opinion, self._starts = None, None
            self._history.clear()
        elif (starts := read_starts(episode_start, len(self.opinion.state[0]))) is not None:
            self._starts = starts.copy() if self._starts is None else self._starts | starts

    def act(
        self, observation: Observation, previous_action: ArrayLike | None = None, action_masks: ArrayLike | None = None
    ) -> np.ndarray:
        """The next action; the arguments are those of a model's controller."""
        ensemble, state = self.ensemble, None if self.opinion is None else self.opinion.state
        step = ensemble._step(observation, state, self._starts, self.deterministic, action_masks, previous_action)
        self.opinion, self._starts = ensemble._opinion(step), None
        self._history.append((copied(step.parts), step.before))
        for follower in self._followers:
            follower.follow(observation, previous_action, action_masks, self.opinion.action)
        return self.opinion.action

    @property
    def surprise(self) -> float | np.ndarray:
        """The weighted mean of a model's ``Controller.surprise`` over the NeuroFlow members."""
        ensemble, figures, weights = self.ensemble, [], []
        for index, (group, members) in enumerate(zip(ensemble._groups, ensemble._grouped, strict=True), 1):
            if not isinstance(group, Stack):
                continue
            for place, member in enumerate(members):
                history = [(parts, group.state_of(place, state[0], state[index])) for parts, state in self._history]
                figures.append(measure_surprise(ensemble.members[member].policy, history))
                weights.append(ensemble.weights[member])
        if not sum(weights):
            raise ValueError("surprise needs a NeuroFlow model among the members, since only those predict.")
        mean = np.average(figures, 0, weights)
        return mean if self.opinion is not None and self.opinion.disagreement.ndim else float(mean[0])

    def ask(
        self, observation: Question, previous_action: ArrayLike | None = None, action_masks: ArrayLike | None = None
    ) -> MeanAnswers:
        """What the members think of the observation that ``act`` would get next. No state moves."""
        if not self._followers:
            raise ValueError(
                "This controller does not follow the critics' memories. Use controller(track_values=True)."
            )
        answers = [follower.ask(observation, previous_action, action_masks) for follower in self._followers]
        return MeanAnswers(answers, self.ensemble.weights)
