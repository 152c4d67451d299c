"""Running the memories over a batch of windows, for the heads to read."""

from collections.abc import Callable
from typing import NamedTuple

import torch as th
from torch import Tensor

from sb3_neuroflow.networks.inputs import Sight
from sb3_neuroflow.networks.network import Weights
from sb3_neuroflow.networks.policy import MlpLiquidPolicy
from sb3_neuroflow.networks.unrolled import Unrolled


class Recalled(NamedTuple):
    """What the heads read, with one row for each step of each window."""

    inter: Tensor  # the actor's
    command: Tensor
    features: Tensor
    critic_command: Tensor
    critic_features: Tensor

    def map(self, function: Callable[[Tensor], Tensor]) -> Recalled:
        return Recalled(*map(function, self))


def recall(policy: MlpLiquidPolicy, batch: Unrolled, w_actor: Weights[Tensor], w_critic: Weights[Tensor]) -> Recalled:
    """A shared extractor learns from the critic alone, and a memory of readings from ``memory_loss`` alone."""
    actor, critic, shared = policy.actor, policy.critic, policy.share_features_extractor
    with th.set_grad_enabled(policy.sight is not Sight.READINGS):
        inter, command = batch.run(actor, w_actor, batch.first.actor, actor.features_extractor, detach=shared)
        own = (
            batch.run(critic, w_critic, batch.first.critic, critic.features_extractor)[1]
            if critic.n_command
            else command
        )
    features = batch.inputs(actor.features_extractor)[:, : policy.n_features]
    critic_features = batch.for_critic(critic.features_extractor, policy.n_features)
    return Recalled(inter, command, features.detach() if shared else features, own, critic_features)


def last_reached(x: Tensor, is_step: Tensor) -> Tensor:
    """Of n rows for each window, (n * B, width), the one where its return ends: the last, or its sequence's end."""
    *earlier, last = x.unflatten(0, is_step.shape).unbind()
    for row, goes_on in zip(reversed(earlier), reversed(is_step[:-1].unbind()), strict=True):
        last = th.where(goes_on[:, None] > 0, last, row)
    return last
