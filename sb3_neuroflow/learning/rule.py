"""The learning rule: Soft Actor-Critic over windows of experience.

Shapes: T steps take a loss, n more follow them for the targets, B windows, K critics, S signals.
A signal is a quantity to maximise: the reward and, under a cost limit, the negated cost.
A name that ends in ``_t`` belongs to a step, and one that ends in ``_tp1`` to the step after it.
"""

from typing import NamedTuple

import torch as th
from torch import Tensor


class Estimates(NamedTuple):
    """What the networks make of a batch of windows."""

    q_taken: Tensor  # each critic's value of the stored action, (S, K, T, B); trains the critic
    q_policy: Tensor  # the target critics' pooled value of the policy's action, (S, T + n, B); trains the actor
    traces: Tensor | None  # the policy's probability of the stored action, (T + n, B)
    entropy: Tensor  # of the policy, (T + n, B)
    target_share: Tensor | float  # of the entropy target, given the legal actions, (T, B)


class Outcomes(NamedTuple):
    """What happened in those windows."""

    signals: Tensor  # (S, T + n, B)
    discounts: Tensor  # 0 after a terminal state, (T + n - 1, B)
    is_step: Tensor  # 0 on a row that only holds a sequence's last observation, (T + n, B)
    is_known: Tensor | None  # False on such a row whose legal actions are unknown, (T + n, B)
    importance: Tensor | None  # (B,)


class Losses(NamedTuple):
    critic: Tensor
    actor: Tensor
    temperature: Tensor
    td_errors: Tensor  # (S, K, T, B)
    weights: Tensor  # (T, B)


def n_step_targets(
    signals_t: Tensor, discounts_t: Tensor, values_tp1: Tensor, q_tp1: Tensor, traces_tp1: Tensor, n: int
) -> Tensor:
    """Soft n-step returns. Inputs have T + n - 1 steps on their second-last axis; the result has T.

    G_t(1) = r_t + d_t v_t+1
    G_t(n) = r_t + d_t (v_t+1 + c_t+1 (G_t+1(n - 1) - q_t+1))

    q is the policy's mean value, and v is q plus the entropy bonus. c = 1 gives the plain n-step return and c = 0
    ends it. For discrete actions c is the policy's probability of the stored action, so that a return does not
    follow actions which the policy has since given up.
    """
    one_step = th.addcmul(signals_t, discounts_t, values_tp1)
    if n == 1:
        return one_step
    carried = discounts_t * traces_tp1
    base, targets = one_step - carried * q_tp1, one_step
    for depth in range(1, n):
        targets = th.addcmul(base[..., :-depth, :], carried[:-depth], targets[..., 1:, :])
    return targets


def critic_targets(estimates: Estimates, outcomes: Outcomes, temperature: Tensor, n: int) -> Tensor:
    """(S, T, B). Only the reward, which is the first signal, earns the entropy bonus."""
    bonus = th.nn.functional.pad((temperature * estimates.entropy)[None], (0, 0, 0, 0, 0, len(outcomes.signals) - 1))
    values = estimates.q_policy + bonus
    values_tp1, traces_tp1 = values[:, 1:], outcomes.is_step[1:]
    if outcomes.is_known is not None:  # the value of the step before stands in for an unknown one
        values_tp1 = th.where(outcomes.is_known[1:], values_tp1, values[:, :-1])
    if estimates.traces is not None:
        traces_tp1 = traces_tp1 * estimates.traces[1:]
    signals_t, q_tp1 = outcomes.signals[:, :-1], estimates.q_policy[:, 1:]
    return n_step_targets(signals_t, outcomes.discounts, values_tp1, q_tp1, traces_tp1, n)


def loss_weights(is_step: Tensor, importance: Tensor | None) -> Tensor:
    """Weights that turn a sum over (T, B) into a mean over the real steps."""
    weights = is_step / is_step.sum().clamp(min=1)
    return weights if importance is None else weights * importance


def critic_loss(td_errors: Tensor, weights: Tensor) -> Tensor:
    """Half the mean squared error, summed over critics and signals."""
    return (td_errors * td_errors * (0.5 * weights)).sum()


def actor_loss(q_policy: Tensor, entropy: Tensor, temperature: Tensor, mix: Tensor, weights: Tensor) -> Tensor:
    """-E[sum over s of mix_s Q_s + temperature H]; mix is (S, 1, 1)."""
    return (th.addcmul((q_policy * mix).sum(0), temperature, entropy) * -weights).sum()


def temperature_loss(log_temperature: Tensor, entropy: Tensor, target: Tensor | float, weights: Tensor) -> Tensor:
    """log(temperature) (H - target): the temperature falls while the entropy is above its target."""
    return (log_temperature * ((entropy.detach() - target) * weights).sum()).sum()


def losses(
    estimates: Estimates, outcomes: Outcomes, log_temperature: Tensor, target_entropy: Tensor, mix: Tensor
) -> Losses:
    """All three losses. Each has gradients for its own parameters only, so their sum can be differentiated."""
    steps = estimates.q_taken.shape[2]
    n = len(outcomes.is_step) - steps
    with th.no_grad():
        temperature = log_temperature.exp()
        targets = critic_targets(estimates, outcomes, temperature, n)
        weights = loss_weights(outcomes.is_step[:steps], outcomes.importance)
    td_errors, entropy = estimates.q_taken - targets[:, None], estimates.entropy[:steps]
    return Losses(
        critic_loss(td_errors, weights),
        actor_loss(estimates.q_policy[:, :steps], entropy, temperature, mix, weights),
        temperature_loss(log_temperature, entropy, target_entropy * estimates.target_share, weights),
        td_errors.detach(),
        weights,
    )


def window_errors(td_errors: Tensor, is_step: Tensor) -> Tensor:
    """How wrong the critics are about each window, (B,): 0.9 of the largest error and 0.1 of the mean, as in R2D2."""
    errors = td_errors.abs().mean(1).sum(0) * is_step
    return 0.9 * errors.amax(0) + 0.1 * errors.sum(0) / is_step.sum(0).clamp(min=1)
