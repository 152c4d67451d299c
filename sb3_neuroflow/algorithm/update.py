"""One update: run the networks over a batch of windows, apply the learning rule, move the weights.

It is a fixed sequence of tensor operations, with all that varies passed in, so it can be traced.
"""

from typing import Any, NamedTuple

import torch as th
from torch import Tensor

from sb3_neuroflow.learning import rule
from sb3_neuroflow.learning.optimizer import Descent, clip_gradients, follow
from sb3_neuroflow.liquid.arrays import Arrays
from sb3_neuroflow.policies import MlpLiquidPolicy
from sb3_neuroflow.policies.stepper import features_of
from sb3_neuroflow.replay.buffer import Windows

METRICS = ("critic_loss", "actor_loss", "ent_coef_loss", "entropy", "target_entropy", "q_mean", "gradient_norm")


class Knobs(NamedTuple):
    """The numbers that may change between updates. They travel as one tensor."""

    gamma: Any
    tau: Any
    averaging: Any
    fixed_temperature: Any  # in the env's units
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


class Unrolled:
    """A batch of windows, prepared once for every network that reads it. Results have one row per (step, window)."""

    def __init__(self, policy: MlpLiquidPolicy, windows: Windows, burn_in: int = 0) -> None:
        self.normalizer, self.burn_in, self.keep = policy.normalizer, burn_in, windows.has_past
        statistics = self.normalizer.arrays(numpy=False)
        parts = {key: x.flatten(0, 1) for key, x in windows.observations.items()}
        self.prepared = self.normalizer.prepare(statistics, parts)
        elapsed = self.normalizer.elapsed(statistics, parts)
        self.elapsed = None if elapsed is None else elapsed.reshape(self.keep.shape)
        self.action_features = policy.actions.features(windows.actions)
        self.previous = (self.action_features[:-1] * self.keep[..., None]).flatten(0, 1)
        self.masks = None if windows.masks is None else windows.masks[burn_in:].flatten(0, 1)
        self.actor_state, self.critic_state = windows.states.tensor_split([policy.actor.n_command], 1)
        self._plain: tuple[Tensor, Tensor] | None = None

    def _inputs(self, network: Any, frozen_features: bool) -> tuple[Tensor, Tensor]:
        if network.features_extractor is None and self._plain is not None:
            return self._plain
        with th.set_grad_enabled(th.is_grad_enabled() and not frozen_features):
            features = features_of(network, self.normalizer, self.prepared)
        self._plain = features, th.cat((features, self.previous), 1)
        return self._plain

    def run(
        self, network: Any, w: Arrays, state: Tensor, steps: int | None = None, frozen_features: bool = False
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Features, inter neurons and command neurons over the ``steps`` that follow the burn-in."""
        features, inputs = self._inputs(network, frozen_features)
        length, width = self.keep.shape

        def unroll(start: int, stop: int) -> tuple[Tensor, Tensor]:
            if stop - start == length:
                return network.unroll(w, inputs, state, self.keep, self.elapsed)
            elapsed = None if self.elapsed is None else self.elapsed[start:stop]
            return network.unroll(w, inputs[start * width : stop * width], state, self.keep[start:stop], elapsed)

        if self.burn_in:
            with th.no_grad():
                state = unroll(0, self.burn_in)[1][-width:]
        stop = length if steps is None else self.burn_in + steps
        return features[self.burn_in * width : stop * width], *unroll(self.burn_in, stop)


class Update:
    def __init__(self, policy: MlpLiquidPolicy, descents: list[Descent], shape: Shape) -> None:
        """:param descents: for the critic, the actor and, if it is learned, the temperature"""
        self.policy, self.descents, self.shape = policy, descents, shape

    def estimate(self, batch: Unrolled, normal: Tensor, target_entropy: Tensor) -> tuple[rule.Estimates, Tensor]:
        """What the networks make of the windows, and their states after each step that takes a loss."""
        policy, actions, steps = self.policy, self.policy.actions, self.shape.steps
        actor, critic, target = policy.actor, policy.critic, policy.critic_target
        width = batch.keep.shape[1]
        rows, by_critic = steps * width, (policy.units.signals, policy.n_critics, -1, width)

        w = actor.weights()
        _, inter, memory = batch.run(actor, w, batch.actor_state, frozen_features=policy.share_features_extractor)
        terms = actions.policy_terms(actor.read_out(w, inter, memory), normal, batch.masks)

        with th.no_grad():
            w = target.weights()
            features, _, command = batch.run(target, w, batch.critic_state)
            q_target = actions.q_values(target, w, actions.assess(target, w, command, features), terms.features)

        w = critic.weights()
        features, _, command = batch.run(critic, w, batch.critic_state, steps)
        assessed = actions.assess(critic, w, command, features)
        taken = batch.action_features[batch.burn_in + 1 : batch.burn_in + 1 + steps].flatten(0, 1)
        q_taken = actions.q_values(critic, w, assessed, taken)
        frozen = {name: weight.detach() for name, weight in w.items()}
        q_policy = actions.q_values(critic, frozen, assessed.detach(), terms.features[:rows])

        share = terms.target_share
        estimates = rule.Estimates(
            q_taken=q_taken.view(by_critic),
            q_policy=actions.pool_critics(q_policy.view(by_critic)),
            q_target=actions.pool_critics(q_target.view(by_critic)),
            entropy=terms.entropy.view(-1, width),
            target_entropy=target_entropy * share[:rows].view(-1, width) if isinstance(share, Tensor) else target_entropy,
        )
        return estimates, th.cat((memory.detach()[:rows], command.detach()), 1).view(steps, width, -1)

    def outcomes(self, windows: Windows, batch: Unrolled, gamma: Tensor, importance: Tensor | None) -> rule.Outcomes:
        start = batch.burn_in
        discount = gamma if batch.elapsed is None else gamma ** batch.elapsed[start + 1 :]
        return rule.Outcomes(
            signals=(windows.signals[start:] / self.policy.units.scale).permute(2, 0, 1),
            discounts=windows.survives[start:-1] * discount,
            is_step=windows.is_step[start:],
            is_known=None if windows.masks is None else windows.masks[start:].any(-1),
            importance=importance,
        )

    def __call__(
        self, windows: Windows, normal: Tensor, importance: Tensor | None, numbers: Tensor
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Returns the ``METRICS``, the fresh states and, given ``importance``, each window's error.

        :param normal: the update's only randomness
        :param numbers: the ``Knobs``, then each descent's step size and epsilon
        """
        policy, units, values = self.policy, self.policy.units, numbers.unbind()
        knobs, adam = Knobs(*values[: len(Knobs._fields)]), values[len(Knobs._fields) :]
        if self.shape.learns_temperature:
            temperature = units.log_temperature.detach().exp()
        else:
            temperature = knobs.fixed_temperature / units.scale[:1]
        mix = th.stack((knobs.reward_weight, knobs.cost_weight)[: units.signals]).view(-1, 1, 1)

        batch = Unrolled(policy, windows, self.shape.burn_in)
        estimates, states = self.estimate(batch, normal, knobs.target_entropy)
        outcomes = self.outcomes(windows, batch, knobs.gamma, importance)
        losses = rule.losses(estimates, outcomes, units.log_temperature, temperature, mix)
        groups = [descent.trainable() for descent in self.descents]
        total = losses.critic + losses.actor + losses.temperature
        gradients = iter(th.autograd.grad(total, [p for group in groups for p in group], materialize_grads=True))

        with th.no_grad():
            norms = []
            for i, (descent, group) in enumerate(zip(self.descents, groups, strict=True)):
                if group:
                    clipped, norm = clip_gradients([next(gradients) for _ in group], self.shape.max_grad_norm)
                    descent.apply(clipped, adam[2 * i], adam[2 * i + 1])
                    norms.append(norm)
            follow(policy.critic_target, policy.critic, knobs.tau)
            follow(policy.averaged_actor, policy.actor, knobs.averaging)

            steps = self.shape.steps
            per_step = estimates.entropy[:steps], estimates.target_entropy, estimates.q_taken[0, 0]
            means = [(value * losses.weights).sum() for value in per_step]
            metrics = th.stack((losses.critic, losses.actor, losses.temperature, *means, th.stack(norms).amax()))
            errors = None if importance is None else rule.window_errors(losses.td_errors, outcomes.is_step[:steps])
        return metrics, states, errors
