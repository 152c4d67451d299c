"""One update as a fixed sequence of tensor operations: apply the rule, move the weights, measure."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import torch as th
from torch import Tensor, nn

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
    "ent_coef",
    "reward_scale",
    "gradient_norm",
)
_ERROR_AVERAGING = 0.005


class _Job:
    """:param steps: for the critic, the actor and, if it is learned, the temperature"""

    def __init__(self, policy: MlpLiquidPolicy, steps: Sequence[OptimizerStep], draw: Draw) -> None:
        self.policy, self.steps, self.span, self.terms = policy, steps, draw.span, draw.terms

    def places(self) -> list[Collection[object]]:
        optimizers = [place for step in self.steps for place in step.places()]
        return [*everything_in(self.policy), vars(self.policy.distribution).values(), *optimizers]

    @property
    def parameters(self) -> list[Tensor]:
        """Those that get a gradient."""
        return [parameter for step in self.steps for parameter in step.trainable]

    def obstacle_in_networks(self) -> str | None:
        hooked = "a gradient hook" if any(map(has_gradient_hooks, self.parameters)) else None
        return why_not_recordable(self.policy.actor, self.policy.critic) or hooked

    def obstacle(self) -> str | None:
        return self.obstacle_in_networks() or next(filter(None, (step.obstacle for step in self.steps)), None)

    def windows(self, arrays: Sequence[Tensor]) -> Windows[Tensor]:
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
            loss, memories, misses = rule.memory_loss(self.policy, self.windows(inputs), self.span, scan)
            usual = self.policy.usual_errors
            usual.copy_(th.where(misses < math.inf, th.lerp(usual, misses, _ERROR_AVERAGING), usual))
            weights = predicting_weights(self.policy)
            return [loss.detach(), memories, *(th.autograd.grad(loss, weights) if weights else ())]


class Step(NamedTuple):
    """The inputs with which every update begins."""

    numbers: Tensor  # the rule's ``Knobs``, the largest gradient norm, then what each optimiser's ``begin`` returned
    normal: Tensor  # the policy's noise
    importance: Tensor  # of each window; empty under uniform replay

    @staticmethod
    def split(inputs: Sequence[Tensor]) -> tuple[Step, Sequence[Tensor]]:
        return Step(*inputs[:3]), inputs[3:]

    @property
    def knobs(self) -> rule.Knobs[Tensor]:
        return rule.Knobs(*self.numbers[: len(rule.Knobs._fields)])


class Update(_Job):
    def __call__(self, scan: Scan, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Returns the ``METRICS``, the fresh memories and, under prioritised replay, each window's error.

        The inputs are a ``Step``, a ``Rehearsal``'s gradients, and the windows.
        """
        step, rest = Step.split(inputs)
        rehearsed = dict(zip(predicting_weights(self.policy), rest, strict=False))
        for parameter in self.parameters:
            parameter.grad = rehearsed.get(parameter)
        return self.descend(step, self.judge(scan, step, self.windows(rest[len(rehearsed) :]), self.parameters))

    def judge(
        self,
        scan: Scan,
        step: Step,
        windows: Windows[Tensor],
        leaves: Sequence[Tensor],
        extracted: Mapping[nn.Module, Tensor] | None = None,
    ) -> list[Tensor]:
        """Add the losses' gradients to the ``leaves``. Returns the update's results, but for the gradients' norm."""
        units, knobs, weighted = self.policy.units, step.knobs, step.importance if len(step.importance) else None
        with th.enable_grad():
            losses, estimates, memories = rule.evaluate(
                self.policy, windows, self.span, knobs, self.terms, step.normal, weighted, scan, extracted
            )
            if leaves:
                (losses.critic + losses.actor + losses.temperature).backward(inputs=leaves)
        with th.no_grad():
            (centre, lagging), targets = units.centres, (estimates.q_taken - losses.td_errors)[:, 0]
            mean = (targets * losses.weights).sum((1, 2))
            centre.copy_(th.where(mean.abs() < math.inf, centre.lerp(mean, units.centring), centre))
            lagging.lerp_(centre, knobs.tau)
            is_step = windows.is_step[self.span.burn_in :][: self.span.steps]
            errors = [] if weighted is None else [rule.window_errors(losses.td_errors, is_step)]
            return [self._metrics(estimates, losses, knobs.target_entropy), memories, *errors]

    @th.no_grad()
    def descend(self, step: Step, report: Sequence[Tensor]) -> list[Tensor]:
        """Step every optimiser and move the averages. Returns the report of ``judge``, with the gradients' norm."""
        policy, knobs, (max_norm, *numbers) = self.policy, step.knobs, step.numbers[len(rule.Knobs._fields) :]
        norm = th.zeros_like(max_norm)
        for i, optimizer in enumerate(self.steps):
            if optimizer.trainable:
                norm += optimizer.apply(max_norm, numbers[N_NUMBERS * i : N_NUMBERS * (i + 1)])
        if len(self.steps) > 2:
            policy.units.log_temperature.clamp_(*rule.LOG_TEMPERATURE_RANGE)
        follow(policy.critic_target, policy.critic, knobs.tau)
        follow(policy.averaged_actor, policy.actor, knobs.averaging)
        return [th.cat((report[0], norm[None])), *report[1:]]

    def _metrics(self, estimates: rule.Estimates, losses: rule.Losses, target_entropy: Tensor) -> Tensor:
        scale = self.policy.units.scale[0]
        temperature = self.policy.units.log_temperature[0].exp() * scale
        entropies = estimates.entropy[: self.span.steps], target_entropy * estimates.target_share
        means = [(value * losses.weights).sum() for value in (*entropies, estimates.q_taken[0, 0] * scale)]
        return th.stack((losses.critic, losses.actor, losses.temperature, *means, temperature, scale))
