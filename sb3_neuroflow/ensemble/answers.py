"""What an ensemble thinks: the weighted mean of what its members think."""

from collections.abc import Callable, Sequence

import numpy as np
import torch as th

from sb3_neuroflow.acting.answers import Answer, Answers, Values
from sb3_neuroflow.ensemble.members import LiquidMember, Member
from sb3_neuroflow.networks.policy import MlpLiquidPolicy


def policies_to_ask(members: Sequence[Member]) -> list[MlpLiquidPolicy]:
    for member in members:
        if not isinstance(member, LiquidMember):
            raise ValueError(f"Only NeuroFlow models can be asked, and member {member.name} is not one. Leave it out.")
    return [member.policy for member in members]


class MeanAnswers:
    """Has the questions of a model's ``Answers``. ``members`` holds each member's own."""

    def __init__(self, members: list[Answers], weights: np.ndarray) -> None:
        self.members = members
        self._weighted = [(x, weight) for x, weight in zip(members, weights.tolist(), strict=True) if weight]

    def _mean(self, question: Callable[[Answers], Answer]) -> Answer:
        first, *rest = (question(answers) * weight for answers, weight in self._weighted)
        return sum(rest, first)

    def probabilities(self) -> Answer:
        return self._mean(Answers.probabilities)

    def q_values(self, actions: Values | None = None) -> Answer:
        return self._mean(lambda answers: answers.q_values(actions))

    def all_q_values(self) -> Answer:
        return self._mean(Answers.all_q_values)

    def value(self) -> Answer:
        return self._mean(Answers.value)

    def log_prob(self, actions: Values | None = None) -> Answer:
        """The logarithm of the members' mean probability, or density."""
        each = [answers.log_prob(actions) + float(np.log(weight)) for answers, weight in self._weighted]
        total = th.stack([th.as_tensor(x) for x in each]).logsumexp(0)
        return total.numpy() if isinstance(each[0], np.ndarray) else total
