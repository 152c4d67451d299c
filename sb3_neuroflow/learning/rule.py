"""The whole learning rule: Soft Actor-Critic over windows of experience.

``evaluate``, at the end, gives the losses of the critic, the actor and the temperature. ``memory_loss`` gives that of
the memory, on windows of its own.

Shapes: T steps take a loss, n more follow them for the targets, B windows, K critics, S signals.
A signal is a quantity to maximise: the reward and, under a cost limit, the negated cost.
A name that ends in ``_t`` belongs to a step, and one that ends in ``_tp1`` to the step after it.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch as th
from torch import Tensor, nn

from sb3_neuroflow.learning.recall import Recalled, last_reached, recall
from sb3_neuroflow.networks.inputs import Sight, next_features
from sb3_neuroflow.networks.policy import MlpLiquidPolicy
from sb3_neuroflow.networks.scan import Scan
from sb3_neuroflow.networks.units import INITIAL_TEMPERATURE, VALUE_SCALE, Units
from sb3_neuroflow.networks.unrolled import Unrolled
from sb3_neuroflow.replay.windows import Windows
from sb3_neuroflow.spaces.actions import Actions, Distribution, PolicyTerms
from sb3_neuroflow.spaces.continuous import ContinuousActions
from sb3_neuroflow.spaces.discrete import DiscreteActions

DISCRETE_ENTROPY_SHARE = 0.15  # of the largest entropy, as the default target
BOX_ENTROPY = -0.5  # for each entry, as the default target
OUTLOOK_WEIGHT = 5.0  # against the critics' TD errors
TYPICAL_ERROR = 1.0  # of a prediction, since all that is predicted is scaled to this size
MATCHING_WEIGHT = 0.1  # against the memory's other losses
LOG_TEMPERATURE_RANGE = (-14.0, 3.0)  # keeps a target that cannot be met from driving the temperature away for good
LONGEST_AVERAGE = 10_000  # updates over which the predicting actor is averaged
AVERAGED_SHARE = 0.1  # of all updates so far, until that reaches the longest

MOVEMENT_COST = 0.1  # in typical rewards, for moving across half of a Box's range
SWITCHING_COST = 0.03  # the same for changing a discrete choice
SMALL_MOVE = 0.02  # below this the cost is quadratic, or the action would stick short of where it should be

# After learning from logs. `imitation_loss` explains the first three.
LEEWAY, LIVE_LEEWAY, DOUBT = 0.9, 0.15, 0.03
SETTLING_STEPS = 30_000  # live steps over which the policy gains its freedom
GENTLE_BOX_ENTROPY = -2.0, -1.0  # at first, and after twice that many: noise of 1.5% and 4% of the action's range
DISCRETE_SETTLING = 6.0  # times as quickly, for discrete actions
_SMALLEST_MISS = 1e-3


class Span(NamedTuple):
    """The rows of a window, in order."""

    burn_in: int  # only bring the states up to date
    steps: int  # T
    n_steps: int  # n


class Terms(NamedTuple):
    """Which optional terms the actor's loss has."""

    imitation: bool = False
    smoothness: bool = False


class Knobs[Number: (float, Tensor)](NamedTuple):
    """The numbers that may change between updates."""

    gamma: Number
    tau: Number  # how far the target critics move towards the critics after this update
    averaging: Number  # the same for the predicting actor
    target_entropy: Number
    learned: Number  # 1 if the temperature is learned, and 0 if the user has fixed it
    reward_weight: Number  # in the actor's objective
    cost_weight: Number
    smoothness: Number
    experience: Number  # live steps since learning from logs began, in units of SETTLING_STEPS


class Departure(NamedTuple):
    """How the policy departs from the stored actions. Each field is (T * B,)."""

    gains: Tensor  # has the gradient of the policy's value
    distances: Tensor  # from the stored action
    misses: Tensor | None  # the mode's mean squared distance, for a Box
    pulls: Tensor  # the size of Q's gradient by a Box action, or the stored choice's advantage


class Estimates(NamedTuple):
    """What the networks make of a batch of windows."""

    q_taken: Tensor  # each critic's value of the stored action, (S, K, T, B); trains the critic
    q_policy: Tensor  # the target critics' pooled value of the policy's action, (S, T + n, B); trains the actor
    traces: Tensor | None  # the policy's probability of the stored action, (T + n, B)
    entropy: Tensor  # of the policy, (T + n, B)
    target_share: Tensor | float  # of the entropy target, given the legal actions, (T, B)
    matching_errors: Tensor | None = None  # if given, the actor learns from these and not from q_policy, (T, B)
    outlook_errors: Tensor | None = None  # the critics' error in foreseeing what the action leads to, (T, B)
    movement: Tensor | None = None  # the cost of leaving the previous action, (T, B)
    departure: Departure | None = None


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


def default_n_steps(actions: Actions, sight: Sight) -> int:
    if not isinstance(actions, DiscreteActions):
        return 3
    return 2 if sight is Sight.SYMBOLS else 4


def entropy_target(
    actions: Actions, distribution: Distribution, requested: float | str, live_steps: int | None
) -> float:
    lowest, highest = distribution.entropy_range
    if requested == "auto":
        if isinstance(actions, ContinuousActions):
            if live_steps is None:
                return BOX_ENTROPY * actions.n_free
            first, last = GENTLE_BOX_ENTROPY
            return (first + (last - first) * min(live_steps / (2 * SETTLING_STEPS), 1)) * actions.n_free
        return DISCRETE_ENTROPY_SHARE * highest
    if not lowest <= float(requested) <= highest:
        raise ValueError(
            f"target_entropy={requested} cannot be reached: the entropy of {actions.space} lies between {lowest:g} "
            f"and {'log(n) = ' * (lowest == 0)}{highest:.3f}. Use a value in that range, or 'auto'."
        )
    return float(requested)


def knobs(
    gamma: float,
    tau: float,
    target_entropy: float,
    learned: bool,
    smoothness: float,
    updates: int,
    live_steps: int,
    multiplier: float,
) -> Knobs[float]:
    """The actor maximises (Q_reward + multiplier Q_cost) / (1 + multiplier)."""
    averaging = 1 / min(1 + AVERAGED_SHARE * updates, LONGEST_AVERAGE)
    mix = 1 / (1 + multiplier), multiplier / (1 + multiplier)
    return Knobs(gamma, tau, averaging, target_entropy, learned, *mix, smoothness, live_steps / SETTLING_STEPS)


def pool_critics(actions: Actions, q: Tensor, pessimism: Tensor) -> Tensor:
    """One value from the K critics, which are the second axis: between their mean and their minimum.

    Where staying alive pays, the minimum guards against overrating a Box action that leads to a fall. Elsewhere it only
    makes the policy timid. For discrete actions, it leaves those that are rarely tried undervalued for good.
    """
    return q.mean(1) if isinstance(actions, DiscreteActions) else th.lerp(q.mean(1), q.amin(1), pessimism)


def entropy_bonus(actions: Actions, entropy: Tensor, temperature: Tensor, learned: Tensor) -> Tensor:
    """What the critics count as a reward for entropy. With a fixed temperature that is temperature * H, as in SAC.

    A learned temperature only enforces a target, and grows without bound if that cannot be met. So then the bonus is
    bounded and has a mean of zero, which leaves values within what the rewards allow. For discrete actions it is
    dropped, since it drowns the small differences between them.
    """
    most = 0.0 if isinstance(actions, DiscreteActions) else INITIAL_TEMPERATURE / VALUE_SCALE
    return th.lerp(temperature * entropy, temperature.clamp(max=most) * (entropy - entropy.mean()), learned)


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


def critic_targets(estimates: Estimates, outcomes: Outcomes, bonus: Tensor, n: int) -> Tensor:
    """(S, T, B). Only the reward, which is the first signal, earns the entropy bonus."""
    values = estimates.q_policy + th.nn.functional.pad(bonus[None], (0, 0, 0, 0, 0, len(outcomes.signals) - 1))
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


def robust_critic_loss(td_errors: Tensor, weights: Tensor) -> Tensor:
    """Huber's loss, which is linear beyond the mean absolute error.

    On a slow plant, a new set point moves the return a hundred times as far as an action does. Under the square, the
    critics' slope by the action is then mostly noise, and following it is not safe.
    """
    sizes = td_errors.abs()
    inner = th.minimum(sizes, (sizes.detach().mean(1, keepdim=True) * weights).sum((2, 3), keepdim=True)).detach()
    return (inner * (sizes - 0.5 * inner) * weights).sum()


def actor_loss(q_policy: Tensor, entropy: Tensor, temperature: Tensor, mix: Tensor, weights: Tensor) -> Tensor:
    """-E[sum over s of mix_s Q_s + temperature H]; mix is (S, 1, 1)."""
    return (th.addcmul((q_policy * mix).sum(0), temperature, entropy) * -weights).sum()


def matching_errors(
    actions: DiscreteActions, log_p: Tensor, advantages: Tensor, masks: Tensor | None, temperature: Tensor
) -> Tensor:
    """-sum over a of softmax(Q / temperature)(a) log pi(a), for each row, summed over the branches.

    It is least for the same policy as ``actor_loss``. But its gradient does not vanish where the policy is sure of a
    wrong answer, which with symbols and many choices is most of the time. With readings it follows noise in Q.
    """
    goal = (actions.legal(advantages, masks) / temperature.clamp(min=1e-8)).softmax(-1)
    return -(actions.by_feature(goal) * log_p).sum(-1)


def departure(actions: Actions, now: PolicyTerms, taken: Tensor, pull: Tensor) -> Departure:
    """:param pull: the gradient of Q by the action's features"""
    gains = ((now.features - now.features.detach()) * pull).sum(-1)
    if now.gaussian is not None:
        mean, std = now.gaussian
        misses = (actions.features(mean.tanh()) - taken).square().sum(-1)
        distances = 0.5 * (misses + actions.features(std * std).sum(-1))
        return Departure(gains, distances, misses.detach() / actions.size, pull.square().mean(-1).sqrt())
    assert now.log_probabilities is not None
    advantages = (pull * (taken - now.features.detach())).sum(-1)
    return Departure(gains, -(now.log_probabilities * taken).sum(-1), None, advantages)


def imitation_loss(departure: Departure, td_errors: Tensor, weights: Tensor, experience: Tensor) -> Tensor:
    """-Q, and what keeps the policy near the stored actions, where alone the critics can be believed.

    Let g be the typical gradient of Q by the action, e the typical TD error, and s how far the policy typically misses
    the stored actions. For a Box the term is (g / D + doubt (e / g s)^2 g / s) |mode - a|^2 / 2. So in any units of
    reward the policy settles at most D = LEEWAY s away: logs with much variety say much about other actions, and those
    of an exact controller say nothing. It stays nearer still where the action's effect, g s, is lost in the critics'
    errors. For discrete actions the term is -2 g log pi(a), where g is the typical advantage.

    :param experience: live steps so far, in units of ``SETTLING_STEPS``. With it, Q takes over.
    """

    def mean(x: Tensor) -> Tensor:
        return (x.view(weights.shape) * weights).sum()

    pull = mean(departure.pulls.square()).sqrt() + 1e-12
    if departure.misses is None:
        return mean(departure.distances) * (2 * pull / (1 + DISCRETE_SETTLING * experience)) - mean(departure.gains)
    misses = mean(departure.misses) + _SMALLEST_MISS**2
    reach = (LEEWAY**2 * misses + (LIVE_LEEWAY * experience).square()).sqrt()
    doubt = DOUBT * (-experience).exp() * mean(td_errors[0, 0].square()) / (pull * misses * misses.sqrt())
    return mean(departure.distances) * (pull / reach + doubt) - mean(departure.gains)


def movement_costs(actions: Actions, now: PolicyTerms, previous: Tensor) -> Tensor:
    """For moving away from the previous action, in typical rewards, as a mean over the entries, (rows,).

    The cost grows in line with the distance, and so calms jitter without forbidding a jump that pays.
    """
    if now.gaussian is None:
        return (previous * (1 - now.features)).sum(-1) * (SWITCHING_COST / actions.size)
    moved = actions.features(now.gaussian[0].tanh()) - previous
    return (moved * moved + SMALL_MOVE**2).sqrt().sum(-1) * (MOVEMENT_COST / actions.size)


def temperature_loss(log_temperature: Tensor, entropy: Tensor, target: Tensor | float, weights: Tensor) -> Tensor:
    """log(temperature) (H - target): the temperature falls while the entropy is above its target."""
    return (log_temperature * ((entropy.detach() - target) * weights).sum()).sum()


def losses(
    estimates: Estimates,
    outcomes: Outcomes,
    log_temperature: Tensor,
    bonus: Tensor,
    knobs: Knobs[Tensor],
    mix: Tensor,
) -> Losses:
    """All three losses. Each reaches its own heads only, so their sum can be differentiated."""
    steps = estimates.q_taken.shape[2]
    n = len(outcomes.is_step) - steps
    with th.no_grad():
        temperature = log_temperature.exp()
        targets = critic_targets(estimates, outcomes, bonus, n)
        weights = loss_weights(outcomes.is_step[:steps], outcomes.importance)
    td_errors, entropy = estimates.q_taken - targets[:, None], estimates.entropy[:steps]
    runs_a_plant = estimates.movement is not None and estimates.departure is not None
    critic = (robust_critic_loss if runs_a_plant else critic_loss)(td_errors, weights)
    if estimates.outlook_errors is not None:
        critic = critic + OUTLOOK_WEIGHT * (estimates.outlook_errors * weights).sum()
    if estimates.matching_errors is None:
        actor = actor_loss(estimates.q_policy[:, :steps], entropy, temperature, mix, weights)
    else:
        actor = MATCHING_WEIGHT * (estimates.matching_errors * weights).sum()
    if estimates.movement is not None:
        actor = actor + (estimates.movement * weights).sum() * (knobs.smoothness / VALUE_SCALE)
    if estimates.departure is not None:
        actor = actor + imitation_loss(estimates.departure, td_errors.detach(), weights, knobs.experience)
    return Losses(
        critic,
        actor,
        temperature_loss(log_temperature, entropy, knobs.target_entropy * estimates.target_share, weights),
        td_errors.detach(),
        weights,
    )


def window_errors(td_errors: Tensor, is_step: Tensor) -> Tensor:
    """How wrong the critics are about each window, (B,): 0.9 of the largest error and 0.1 of the mean, as in R2D2."""
    errors = td_errors.abs().mean(1).sum(0) * is_step
    return 0.9 * errors.amax(0) + 0.1 * errors.sum(0) / is_step.sum(0).clamp(min=1)


def consequences(policy: MlpLiquidPolicy, windows: Windows[Tensor], batch: Unrolled, span: Span) -> Tensor:
    """What each of the T steps led to, (T * B, foreseen), with a typical size of 1.

    That is the next observation, or its change where that is an input; then the signals; then 1 for a terminal state.
    """
    start, width = span.burn_in, batch.width
    following = next_features(policy.normalizer, batch.inputs(None)[width : (span.steps + 1) * width])
    signals = VALUE_SCALE * policy.units.scaled(windows.signals[start:][: span.steps])
    terminal = 1 - windows.survives[start:][: span.steps, :, None]
    return th.cat((*following, signals.flatten(0, 1), terminal.flatten(0, 1)), 1)


def prediction_errors(predicted: Tensor, actual: Tensor, outcomes: int, robust_outcomes: bool) -> Tensor:
    """Huber's loss of each row. The observation counts as much as one of the ``outcomes`` that end it.

    It is half the squared error up to ``TYPICAL_ERROR``, and linear beyond. Under the square, a few collisions and
    crashes would take up the networks, and leave nothing for the small effects of ordinary steps.

    :param robust_outcomes: False keeps the square for the outcomes, so that a rare reward counts in full
    """
    entries, errors = actual.shape[-1] - outcomes, predicted - actual

    def row(of_entries: float, of_outcomes: float) -> Tensor:
        return th.cat((actual.new_full((entries,), of_entries), actual.new_full((outcomes,), of_outcomes)))

    limits = row(TYPICAL_ERROR, TYPICAL_ERROR if robust_outcomes else math.inf)
    inner = th.clamp(errors.detach(), -limits, limits)
    return (th.add(errors, inner, alpha=-0.5) * (inner * row(1 / entries, 1.0))).sum(-1)


def memory_loss(
    policy: MlpLiquidPolicy, windows: Windows[Tensor], span: Span, scan: Scan
) -> tuple[Tensor, Tensor, Tensor]:
    """How badly the memories foresee what each step leads to, the memories after each step, and for each feature
    the actor's mean squared error and how often it was zero.

    A memory that can predict the next observation and reward holds all that values depend on. With real-valued readings
    this is all that it learns from, since the gradients of values, whose targets keep moving, only disturb it. The next
    symbol is often pure chance, and teaches little, so with symbols it learns from the critic and the actor too.
    """
    (batch, taken), rows = Unrolled.of(policy, windows, scan, span.burn_in), span.steps * windows.is_step.shape[1]
    actual, predictions, memories = consequences(policy, windows, batch, span), [], []
    for network, first in policy.rememberers(batch.first):
        w = network.weights()
        inter, command = (x[:rows] for x in batch.run(network, w, first, None))
        predictions.append(network.foresee(w, inter, command, taken[:rows]))
        memories.append(command.detach())
    weights = loss_weights(windows.is_step[span.burn_in :][: span.steps], None).flatten()
    errors = sum(prediction_errors(predicted, actual, policy.units.signals + 1, False) for predicted in predictions)
    observed, foreseen = actual[:, : policy.n_features], predictions[0].detach()[:, : policy.n_features]
    usual = th.stack(((foreseen - observed).square(), (observed == 0).float()))
    return (
        (errors * weights).sum(),
        th.cat(memories, 1).view(span.steps, batch.width, -1),
        (weights.expand(2, 1, -1) @ usual)[:, 0],
    )


def bootstraps_once(actions: Actions, span: Span) -> bool:
    """A lone step with a plain n-step return needs the value of only one later row."""
    return span.steps == 1 and not isinstance(actions, DiscreteActions)


def estimate(
    policy: MlpLiquidPolicy,
    windows: Windows[Tensor],
    batch: Unrolled,
    span: Span,
    taken: Tensor,
    normal: Tensor,
    mix: Tensor,
    terms: Terms,
) -> tuple[Estimates, Tensor]:
    """What the networks make of the windows, and their memories after each step that takes a loss.

    The target heads read the same memory as the critic's, and the actor learns from them.

    :param taken: the features of the windows' actions
    """
    actions, actor, critic, target = policy.actions, policy.actor, policy.critic, policy.critic_target
    width, rows, units = batch.width, span.steps * batch.width, policy.units
    w_actor, w_critic, w_target = actor.weights(), critic.weights(), target.unpack(target.flat)  # its heads are dense
    recalled = recall(policy, batch, w_actor, w_critic)
    present, later = recalled.map(lambda x: x[:rows]), recalled.map(lambda x: x.detach()[rows:])
    masks = None if windows.masks is None else windows.masks[span.burn_in :].flatten(0, 1)

    def by_critic(q: Tensor) -> Tensor:
        return q.view(units.signals, policy.n_critics, -1, width)

    def act(x: Recalled, part: slice) -> PolicyTerms:
        outputs = actor.read_out(w_actor, x.inter, x.command, x.features)
        return policy.distribution.terms(outputs, normal[part], None if masks is None else masks[part])

    def value(x: Recalled, action: Tensor) -> Tensor:
        assessed = target.assess(w_target, x.critic_command.detach(), x.critic_features.detach())
        return units.centres[1, :, None, None] + pool_critics(
            actions, by_critic(target.q_values(w_target, assessed, action)[0]), units.pessimism
        )

    now, matching, outlook = act(present, slice(rows)), None, None
    moved = departed = None
    if terms.imitation or (policy.sight is Sight.SYMBOLS and isinstance(actions, DiscreteActions)):
        # For discrete actions Q is linear in each branch's probabilities, so its gradient holds the advantages.
        q_now = value(present, action := now.features.detach().requires_grad_())
        (pull,), q_now = th.autograd.grad((q_now * mix).sum(), action), q_now.detach()
        if terms.imitation:
            departed = departure(actions, now, taken[:rows], pull)
        elif isinstance(actions, DiscreteActions) and now.log_probabilities is not None:
            legal, temperature = None if masks is None else masks[:rows], units.log_temperature.detach().exp()
            matching = matching_errors(actions, now.log_probabilities, pull, legal, temperature).view(-1, width)
    else:
        q_now = value(present, now.features)
    if terms.smoothness:
        goes_on = windows.has_past[span.burn_in :][: span.steps]
        moved = movement_costs(actions, now, batch.previous[:rows]).view(-1, width) * goes_on
    with th.no_grad():
        if bootstraps_once(actions, span):
            later = later.map(lambda x: last_reached(x, windows.is_step[span.burn_in + 1 :]))
        then = act(later, slice(rows, None))
        q_then = value(later, then.features)
        followed = traces(actions, th.cat((now.features, then.features)), taken) if span.n_steps > 1 else None

    q_taken, hidden = critic.q_values(w_critic, critic.assess(w_critic, *present[3:]), taken[:rows])
    if "outlook" in w_critic:  # foreseeing the next step teaches the heads what an action does, long before values can
        actual = consequences(policy, windows, batch, span)
        errors = prediction_errors(hidden @ w_critic["outlook"], actual, units.signals + 1, robust_outcomes=True)
        outlook = errors.sum(0).view(-1, width)
    estimates = Estimates(
        q_taken=by_critic(q_taken) + units.centres[0, :, None, None, None],
        q_policy=th.cat((q_now, q_then.expand(-1, span.n_steps, -1)), 1),
        traces=None if followed is None else followed.view(-1, width),
        entropy=th.cat((now.entropy.view(-1, width), then.entropy.view(-1, width).expand(span.n_steps, -1))),
        target_share=now.target_share.view(-1, width) if isinstance(now.target_share, Tensor) else now.target_share,
        matching_errors=matching,
        outlook_errors=outlook,
        movement=moved,
        departure=departed,
    )
    memories = (present.command, present.critic_command)[: 1 + bool(critic.n_command)]
    return estimates, th.cat(memories, 1).detach().view(span.steps, width, -1)


def read_outcomes(
    windows: Windows[Tensor], span: Span, units: Units, discount: Tensor, importance: Tensor | None
) -> Outcomes:
    start = span.burn_in
    return Outcomes(
        signals=units.scaled(windows.signals[start:]).permute(2, 0, 1),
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
    terms: Terms,
    normal: Tensor,
    importance: Tensor | None,
    scan: Scan,
    extracted: Mapping[nn.Module, Tensor] | None = None,
) -> tuple[Losses, Estimates, Tensor]:
    """The losses of one batch, the estimates behind them, and the networks' fresh memories.

    :param normal: the only randomness, for the policy's actions
    :param importance: each window's weight under prioritised replay
    :param extracted: what each feature extractor has made of the windows' observations
    """
    units, (batch, taken) = policy.units, Unrolled.of(policy, windows, scan, span.burn_in, extracted)
    mix = th.stack((knobs.reward_weight, knobs.cost_weight)[: units.signals]).view(-1, 1, 1)
    estimates, memories = estimate(policy, windows, batch, span, taken, normal, mix, terms)
    discount = knobs.gamma if batch.elapsed is None else knobs.gamma ** batch.elapsed[span.burn_in + 1 :]
    outcomes = read_outcomes(windows, span, units, discount, importance)
    with th.no_grad():
        bonus = entropy_bonus(policy.actions, estimates.entropy, units.log_temperature.exp(), knobs.learned)
    return losses(estimates, outcomes, units.log_temperature, bonus, knobs, mix), estimates, memories
