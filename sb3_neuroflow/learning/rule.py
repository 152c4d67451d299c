"""The whole learning rule: Soft Actor-Critic over windows of experience. Start at ``evaluate``, at the end.

Shapes: T steps take a loss, n more follow them for the targets, B windows, K critics, S signals.
A signal is a quantity to maximise: the reward and, under a cost limit, the negated cost.
A name that ends in ``_t`` belongs to a step, and one that ends in ``_tp1`` to the step after it.
"""

from typing import Generic, NamedTuple, TypeVar

import torch as th
from torch import Tensor

from sb3_neuroflow.networks.policy import MlpLiquidPolicy
from sb3_neuroflow.networks.scan import Scan
from sb3_neuroflow.networks.state import State
from sb3_neuroflow.networks.unrolled import Unrolled
from sb3_neuroflow.replay.windows import Windows
from sb3_neuroflow.spaces.actions import Actions, Distribution
from sb3_neuroflow.spaces.continuous import ContinuousActions
from sb3_neuroflow.spaces.discrete import DiscreteActions

Number = TypeVar("Number", float, Tensor)

DISCRETE_ENTROPY_SHARE = 0.3  # of the largest entropy, as the default target
LOG_TEMPERATURE_RANGE = (-20.0, 3.0)  # keeps a target that cannot be met from driving the temperature away for good
LONGEST_AVERAGE = 2000  # updates over which the predicting actor is averaged
AVERAGED_SHARE = 0.1  # of all updates so far, until that reaches the longest


class Span(NamedTuple):
    """The rows of a window, in order."""

    burn_in: int  # only bring the states up to date
    steps: int  # T
    n_steps: int  # n


class Knobs(NamedTuple, Generic[Number]):
    """The numbers that may change between updates."""

    gamma: Number
    tau: Number  # how far the target critics move towards the critics after this update
    averaging: Number  # the same for the predicting actor
    target_entropy: Number
    reward_weight: Number  # in the actor's objective
    cost_weight: Number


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


def default_n_steps(actions: Actions) -> int:
    return 6 if isinstance(actions, DiscreteActions) else 1


def entropy_target(actions: Actions, distribution: Distribution, requested: float | str) -> float:
    lowest, highest = distribution.entropy_range
    if requested == "auto":
        return -actions.n_free if isinstance(actions, ContinuousActions) else DISCRETE_ENTROPY_SHARE * highest
    if not lowest <= float(requested) <= highest:
        raise ValueError(
            f"target_entropy={requested} cannot be reached: the entropy of {actions.space} lies between {lowest:g} "
            f"and {'log(n) = ' * (lowest == 0)}{highest:.3f}. Use a value in that range, or 'auto'."
        )
    return float(requested)


def knobs(gamma: float, tau: float, target_entropy: float, updates: int, multiplier: float) -> Knobs[float]:
    """The actor maximises (Q_reward + multiplier Q_cost) / (1 + multiplier)."""
    averaging = 1 / min(1 + AVERAGED_SHARE * updates, LONGEST_AVERAGE)
    return Knobs(gamma, tau, averaging, target_entropy, 1 / (1 + multiplier), multiplier / (1 + multiplier))


def pool_critics(actions: Actions, q: Tensor) -> Tensor:
    """One value from the K critics, which are the second axis."""
    # For discrete actions, the minimum leaves those that are rarely tried undervalued for good.
    return q.mean(1) if isinstance(actions, DiscreteActions) else q.amin(1)


def traces(actions: Actions, probabilities: Tensor, taken: Tensor) -> Tensor | None:
    """How far an n-step return may follow each stored action, (rows,); None means all the way."""
    if not isinstance(actions, DiscreteActions):
        return None
    chances = actions.by_branch(probabilities * taken, 0.0).sum(-1)
    return chances.view(-1) if actions.size == 1 else chances.log().sum(-1).exp()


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


def estimate(
    policy: MlpLiquidPolicy, windows: Windows[Tensor], batch: Unrolled, span: Span, features: Tensor, normal: Tensor
) -> tuple[Estimates, Tensor]:
    """What the networks make of the windows, and their memories after each step that takes a loss.

    The target heads read the critic's own memory, and the actor learns from them.

    :param features: of the windows' actions
    """
    actions, actor, critic, target = policy.actions, policy.actor, policy.critic, policy.critic_target
    width, first = windows.is_step.shape[1], policy.state_layout.from_memories(windows.memories[0], features[0])
    rows, by_critic = span.steps * width, (policy.units.signals, policy.n_critics, -1, width)
    masks = None if windows.masks is None else windows.masks[span.burn_in :].flatten(0, 1)
    taken = features[span.burn_in + 1 :].flatten(0, 1)

    w, sensory = actor.weights(), batch.inputs(actor.features_extractor).sensory
    # A shared extractor learns from the critic alone.
    inter, actor_memory = batch.run(
        actor, w, sensory.detach() if policy.share_features_extractor else sensory, first.actor
    )
    terms = policy.distribution.terms(actor.read_out(w, inter, actor_memory), normal, masks)

    w, seen = critic.weights(), batch.features(critic.features_extractor)
    _, memory = batch.run(critic, w, batch.inputs(critic.features_extractor).sensory, first.critic)
    q_taken = critic.q_values(w, critic.assess(w, memory[:rows], seen[:rows]), taken[:rows])

    w = target.unpack(target.flat)  # only its heads are used, and those are dense
    q_policy = target.q_values(w, target.assess(w, memory.detach(), seen.detach()), terms.features)

    followed, share = traces(actions, terms.features.detach(), taken) if span.n_steps > 1 else None, terms.target_share
    estimates = Estimates(
        q_taken=q_taken.view(by_critic),
        q_policy=pool_critics(actions, q_policy.view(by_critic)),
        traces=None if followed is None else followed.view(-1, width),
        entropy=terms.entropy.view(-1, width),
        target_share=share[:rows].view(-1, width) if isinstance(share, Tensor) else share,
    )
    after = State(actor_memory.detach()[:rows], taken[:rows], memory.detach()[:rows])
    return estimates, after.memories().view(span.steps, width, -1)


def read_outcomes(
    windows: Windows[Tensor], span: Span, scale: Tensor, discount: Tensor, importance: Tensor | None
) -> Outcomes:
    start = span.burn_in
    return Outcomes(
        signals=(windows.signals[start:] / scale).permute(2, 0, 1),
        discounts=windows.survives[start:-1] * discount,
        is_step=windows.is_step[start:],
        is_known=None if windows.masks is None else windows.masks[start:].any(-1),
        importance=importance,
    )


def evaluate(
    policy: MlpLiquidPolicy,
    windows: Windows[Tensor],
    span: Span,
    knobs: Knobs[Tensor],
    normal: Tensor,
    importance: Tensor | None,
    scan: Scan,
) -> tuple[Losses, Estimates, Tensor]:
    """The losses of one batch, the estimates behind them, and the networks' fresh memories.

    :param normal: the only randomness, for the policy's actions
    :param importance: each window's weight under prioritised replay
    """
    units, features = policy.units, policy.actions.features(windows.actions)
    batch = Unrolled(policy.normalizer, windows.observations, features[:-1], windows.has_past, scan, span.burn_in)
    estimates, memories = estimate(policy, windows, batch, span, features, normal)
    discount = knobs.gamma if batch.elapsed is None else knobs.gamma ** batch.elapsed[span.burn_in + 1 :]
    outcomes = read_outcomes(windows, span, units.scale, discount, importance)
    mix = th.stack((knobs.reward_weight, knobs.cost_weight)[: units.signals]).view(-1, 1, 1)
    return losses(estimates, outcomes, units.log_temperature, knobs.target_entropy, mix), estimates, memories
