"""One update: run the networks over a batch of windows, apply the learning rule, move the weights.

It is a fixed sequence of tensor operations, with all that varies passed in, so it can be traced.
"""

from typing import Any, NamedTuple

import torch as th
from torch import Tensor

from sb3_neuroflow.learning import rule
from sb3_neuroflow.learning.optimizer import Descent, clip_gradients, follow
from sb3_neuroflow.learning.units import LOG_TEMPERATURE_RANGE
from sb3_neuroflow.policies import MlpLiquidPolicy
from sb3_neuroflow.policies.unrolled import Unrolled
from sb3_neuroflow.replay.buffer import Windows

METRICS = (
    "critic_loss",
    "actor_loss",
    "ent_coef_loss",
    "entropy",
    "target_entropy",
    "q_mean",
    "gradient_norm",
    "ent_coef",
    "reward_scale",
)


class Knobs(NamedTuple):
    """The numbers that may change between updates. They travel as one tensor."""

    gamma: Any
    tau: Any
    averaging: Any
    target_entropy: Any
    reward_weight: Any
    cost_weight: Any


class Shape(NamedTuple):
    """What is fixed for a traced update."""

    burn_in: int
    steps: int
    n_steps: int
    learns_temperature: bool
    max_grad_norm: float | None


class Update:
    def __init__(self, policy: MlpLiquidPolicy, descents: list[Descent], shape: Shape) -> None:
        """:param descents: for the critic, the actor and, if it is learned, the temperature"""
        self.policy, self.descents, self.shape = policy, descents, shape

    def estimate(
        self, windows: Windows, batch: Unrolled, taken: Tensor, normal: Tensor
    ) -> tuple[rule.Estimates, Tensor]:
        """What the networks make of the windows, and their states after each step that takes a loss."""
        policy, actions, steps = self.policy, self.policy.actions, self.shape.steps
        actor, critic, target = policy.actor, policy.critic, policy.critic_target
        width = batch.keep.shape[1]
        rows, by_critic = steps * width, (policy.units.signals, policy.n_critics, -1, width)
        masks = None if windows.masks is None else windows.masks[batch.burn_in :].flatten(0, 1)

        w = actor.weights()
        _, inter, memory = batch.run(actor, w, batch.actor_state, frozen_features=policy.share_features_extractor)
        terms = actions.policy_terms(actor.read_out(w, inter, memory), normal, masks)

        w = critic.weights()
        features, _, command = batch.run(critic, w, batch.critic_state)
        q_taken = actions.q_values(critic, w, actions.assess(critic, w, command[:rows], features[:rows]), taken[:rows])

        w = target.unpack(target.flat)  # only its heads are used, and those are dense
        assessed = actions.assess(target, w, command.detach(), features.detach())
        q_policy = actions.pool_critics(actions.q_values(target, w, assessed, terms.features).view(by_critic))
        traces = actions.traces(terms.features.detach(), taken) if self.shape.n_steps > 1 else None

        share = terms.target_share
        estimates = rule.Estimates(
            q_taken=q_taken.view(by_critic),
            q_policy=q_policy,
            traces=None if traces is None else traces.view(-1, width),
            entropy=terms.entropy.view(-1, width),
            target_share=share[:rows].view(-1, width) if isinstance(share, Tensor) else share,
        )
        return estimates, th.cat((memory.detach()[:rows], command.detach()[:rows]), 1).view(steps, width, -1)

    def outcomes(self, windows: Windows, batch: Unrolled, gamma: Tensor, importance: Tensor) -> rule.Outcomes:
        start = batch.burn_in
        discount = gamma if batch.elapsed is None else gamma ** batch.elapsed[start + 1 :]
        return rule.Outcomes(
            signals=(windows.signals[start:] / self.policy.units.scale).permute(2, 0, 1),
            discounts=windows.survives[start:-1] * discount,
            is_step=windows.is_step[start:],
            is_known=None if windows.masks is None else windows.masks[start:].any(-1),
            importance=importance if len(importance) else None,
        )

    def state(self) -> list[Tensor]:
        """The model's tensors that an update may read or change."""
        moments = [tensor for descent in self.descents for tensor in descent.tensors()]
        return self.policy.tensors() + moments

    def __call__(self, numbers: Tensor, normal: Tensor, importance: Tensor, *flat_windows: Tensor) -> list[Tensor]:
        """Returns the ``METRICS``, the fresh states and, under prioritised replay, each window's error.

        :param numbers: the ``Knobs``, then what each descent's ``begin`` returned
        :param normal: the update's only randomness
        :param importance: each window's weight; empty under uniform replay
        """
        windows = Windows.from_flat(flat_windows, list(self.policy.layout.parts))
        policy, units, values = self.policy, self.policy.units, numbers.unbind()
        knobs, adam = Knobs(*values[: len(Knobs._fields)]), values[len(Knobs._fields) :]
        mix = th.stack((knobs.reward_weight, knobs.cost_weight)[: units.signals]).view(-1, 1, 1)

        action_features, start = policy.actions.features(windows.actions), self.shape.burn_in
        batch = Unrolled(policy, windows.observations, action_features[:-1], windows.has_past, windows.states[0], start)
        estimates, states = self.estimate(windows, batch, action_features[start + 1 :].flatten(0, 1), normal)
        outcomes = self.outcomes(windows, batch, knobs.gamma, importance)
        losses = rule.losses(estimates, outcomes, units.log_temperature, knobs.target_entropy, mix)
        gradient_norm = self.descend(losses.critic + losses.actor + losses.temperature, adam)
        with th.no_grad():
            follow(policy.critic_target, policy.critic, knobs.tau)
            follow(policy.averaged_actor, policy.actor, knobs.averaging)
            is_step = outcomes.is_step[: self.shape.steps]
            errors = [rule.window_errors(losses.td_errors, is_step)] if len(importance) else []
            return [self.metrics(estimates, losses, knobs.target_entropy, gradient_norm), states, *errors]

    def descend(self, loss: Tensor, adam: tuple[Tensor, ...]) -> Tensor:
        """Step every optimiser. Returns the sum of their gradients' norms."""
        groups, norms = [descent.trainable() for descent in self.descents], []
        gradients = iter(th.autograd.grad(loss, [p for group in groups for p in group], materialize_grads=True))
        with th.no_grad():
            for i, (descent, group) in enumerate(zip(self.descents, groups, strict=True)):
                if group:
                    clipped, norm = clip_gradients([next(gradients) for _ in group], self.shape.max_grad_norm)
                    descent.apply(clipped, *adam[3 * i : 3 * i + 3])
                    norms.append(norm)
            if self.shape.learns_temperature:
                self.policy.units.log_temperature.clamp_(*LOG_TEMPERATURE_RANGE)
            return th.stack(norms).sum()

    def metrics(self, estimates: rule.Estimates, losses: rule.Losses, target_entropy: Tensor, norm: Tensor) -> Tensor:
        scale = self.policy.units.scale[0]
        temperature = self.policy.units.log_temperature[0].exp() * scale
        entropies = estimates.entropy[: self.shape.steps], target_entropy * estimates.target_share
        means = [(value * losses.weights).sum() for value in (*entropies, estimates.q_taken[0, 0] * scale)]
        return th.stack((losses.critic, losses.actor, losses.temperature, *means, norm, temperature, scale))
