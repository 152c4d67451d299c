"""One update as a fixed sequence of tensor operations: apply the rule, move the weights, measure."""

import math
from collections.abc import Collection, Sequence

import torch as th
from torch import Tensor

from sb3_neuroflow.learning import rule
from sb3_neuroflow.learning.optimizer import N_NUMBERS, OptimizerStep, follow
from sb3_neuroflow.learning.plan import Draw
from sb3_neuroflow.networks.inputs import Sight
from sb3_neuroflow.networks.network import why_not_recordable
from sb3_neuroflow.networks.policy import MlpLiquidPolicy
from sb3_neuroflow.networks.scan import Scan
from sb3_neuroflow.replay.windows import Windows
from sb3_neuroflow.watch import everything_in, has_gradient_hooks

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
_ERROR_AVERAGING = 0.005


class _Job:
    """:param steps: for the critic, the actor and, if it is learned, the temperature"""

    def __init__(self, policy: MlpLiquidPolicy, steps: Sequence[OptimizerStep], draw: Draw) -> None:
        self.policy, self.steps, self.span, self.terms = policy, steps, draw.span, draw.terms

    def places(self) -> list[Collection[object]]:
        optimizers = [place for step in self.steps for place in step.places()]
        return [*everything_in(self.policy), vars(self.policy.distribution).values(), *optimizers]

    def obstacle(self) -> str | None:
        policy = self.policy
        hooked = "a gradient hook" if any(map(has_gradient_hooks, policy.parameters())) else None
        obstacles = why_not_recordable(policy.actor, policy.critic), hooked, *(step.obstacle for step in self.steps)
        return next(filter(None, obstacles), None)

    def _windows(self, arrays: Sequence[Tensor]) -> Windows[Tensor]:
        return Windows.from_flat(arrays, self.policy.full_layout.parts, self.policy.normalizer.changing)


def predicting_weights(policy: MlpLiquidPolicy) -> list[Tensor]:
    """The parameters that the memory's loss trains."""
    networks = () if policy.sight is Sight.EXTRACTED else (policy.actor, policy.critic)
    return [network.flat for network in networks if network.n_command and network.flat.requires_grad]


class Rehearsal(_Job):
    """The memory's part of an update. It has windows of its own, and hands its gradients on to the ``Update``."""

    def __call__(self, scan: Scan, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Returns the loss, the fresh memories, and the gradient of each of the ``predicting_weights``."""
        with th.enable_grad():
            loss, memories, misses = rule.memory_loss(self.policy, self._windows(inputs), self.span, scan)
            usual = self.policy.usual_errors
            usual.copy_(th.where(misses < math.inf, th.lerp(usual, misses, _ERROR_AVERAGING), usual))
            weights = predicting_weights(self.policy)
            return [loss.detach(), memories, *(th.autograd.grad(loss, weights) if weights else ())]


class Update(_Job):
    def __call__(self, scan: Scan, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Returns the ``METRICS``, the fresh memories and, under prioritised replay, each window's error.

        The inputs are the numbers (the rule's ``Knobs``, the largest gradient norm, then what each step's ``begin``
        returned), the policy's noise, each window's importance (empty under uniform replay), a
        ``Rehearsal``'s gradients, and the windows.
        """
        numbers, normal, importance, *rest = inputs
        policy, values, n_knobs = self.policy, numbers.unbind(), len(rule.Knobs._fields)
        rehearsed = dict(zip(predicting_weights(policy), rest, strict=False))
        knobs, windows = rule.Knobs(*values[:n_knobs]), self._windows(rest[len(rehearsed) :])
        with th.enable_grad():
            weighted = importance if len(importance) else None
            losses, estimates, memories = rule.evaluate(
                policy, windows, self.span, knobs, self.terms, normal, weighted, scan
            )
            loss = losses.critic + losses.actor + losses.temperature
            norm = self._descend(loss, rehearsed, values[n_knobs], values[n_knobs + 1 :])
        with th.no_grad():
            (centre, lagging), targets = policy.units.centres, (estimates.q_taken - losses.td_errors)[:, 0]
            mean = (targets * losses.weights).sum((1, 2))
            centre.copy_(th.where(mean.abs() < math.inf, centre.lerp(mean, policy.units.centring), centre))
            lagging.lerp_(centre, knobs.tau)
            follow(policy.critic_target, policy.critic, knobs.tau)
            follow(policy.averaged_actor, policy.actor, knobs.averaging)
            is_step = windows.is_step[self.span.burn_in :][: self.span.steps]
            errors = [rule.window_errors(losses.td_errors, is_step)] if len(importance) else []
            return [self._metrics(estimates, losses, knobs.target_entropy, norm), memories, *errors]

    def _descend(
        self, loss: Tensor, rehearsed: dict[Tensor, Tensor], max_norm: Tensor, numbers: Sequence[Tensor]
    ) -> Tensor:
        """Step every optimiser. Returns the sum of their gradients' norms."""
        parameters, norm = [parameter for step in self.steps for parameter in step.trainable], th.zeros_like(max_norm)
        for parameter in parameters:
            parameter.grad = rehearsed.get(parameter)
        if parameters:
            loss.backward(inputs=parameters)
        with th.no_grad():
            for i, step in enumerate(self.steps):
                if step.trainable:
                    norm += step.apply(max_norm, numbers[N_NUMBERS * i : N_NUMBERS * (i + 1)])
            if len(self.steps) > 2:
                self.policy.units.log_temperature.clamp_(*rule.LOG_TEMPERATURE_RANGE)
        for step in self.steps:
            if step.obstacle is None:  # a tape sets no `grad`, so one that was left would only grow old
                step.optimizer.param_groups[0]["params"][0].grad = None
        return norm

    def _metrics(self, estimates: rule.Estimates, losses: rule.Losses, target_entropy: Tensor, norm: Tensor) -> Tensor:
        scale = self.policy.units.scale[0]
        temperature = self.policy.units.log_temperature[0].exp() * scale
        entropies = estimates.entropy[: self.span.steps], target_entropy * estimates.target_share
        means = [(value * losses.weights).sum() for value in (*entropies, estimates.q_taken[0, 0] * scale)]
        return th.stack((losses.critic, losses.actor, losses.temperature, *means, norm, temperature, scale))
