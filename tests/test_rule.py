"""The learning rule against values worked out on paper."""

import math

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from torch.distributions import Normal, TanhTransform, TransformedDistribution

from sb3_neuroflow.learning import rule
from sb3_neuroflow.learning.multiplier import Multiplier
from sb3_neuroflow.learning.optimizer import clipped, gradient_norm
from sb3_neuroflow.networks.scan import torch_scan
from sb3_neuroflow.networks.unrolled import Unrolled
from sb3_neuroflow.replay.windows import Windows
from sb3_neuroflow.spaces import action_type
from tests.helpers import VECTOR, Counter, Noise, small, stir

KNOBS = rule.Knobs(*map(th.tensor, (0.9, 0.0, 0.0, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0)))


def column(*values):
    return th.tensor(values, dtype=th.float32)[:, None]


@pytest.mark.parametrize(
    ("n", "discounts", "traces", "expected"),
    [
        (1, (0.5, 0.5, 0.5), (1, 1, 1), [1 + 5, 2 + 10, 3 + 15]),
        (3, (0.5, 0.5, 0.5), (1, 1, 1), [1 + 0.5 * 2 + 0.25 * 3 + 0.125 * 30]),
        (3, (0.5, 0.0, 0.5), (1, 0, 1), [1 + 0.5 * 2]),  # a terminal state
        (3, (0.5, 0.5, 0.5), (1, 0, 1), [1 + 0.5 * 2 + 0.25 * 20]),  # a time limit
        (2, (0.5, 0.5, 0.5), (0.25, 1, 1), [1 + 0.5 * (10 + 0.25 * (12 - 10)), 2 + 0.5 * 18]),  # an unlikely action
    ],
)
def test_n_step_targets(n, discounts, traces, expected):
    values = column(10, 20, 30)
    targets = rule.n_step_targets(column(1, 2, 3), column(*discounts), values, values, column(*traces), n)
    assert targets[:, 0].tolist() == pytest.approx(expected)


def example(**changes):
    """One window of two steps and the row after them, two critics, a temperature of 0.5."""
    q_policy = column(4, 6, 8)[None]
    estimates = rule.Estimates(th.stack((column(5, 5), column(3, 9)))[None], q_policy, None, column(1, 2, 4), 1.0)
    outcomes = rule.Outcomes(column(1, -1, 99)[None], column(0.5, 0.5), column(1, 1, 1), None, None)._replace(**changes)
    return rule.losses(
        estimates,
        outcomes,
        th.tensor([math.log(0.5)]),
        0.5 * estimates.entropy,
        KNOBS._replace(target_entropy=th.tensor(0.5)),
        th.ones(1, 1, 1),
    )


def test_losses():
    losses = example()  # targets: 1 + 0.5 * (6 + 1) = 4.5 and -1 + 0.5 * (8 + 2) = 4
    assert losses.td_errors.flatten().tolist() == pytest.approx([0.5, 1, -1.5, 5])
    assert losses.critic.item() == pytest.approx(0.5 * (0.25 + 1 + 2.25 + 25) / 2)
    assert losses.actor.item() == pytest.approx(-(4.5 + 7) / 2)
    assert losses.temperature.item() == pytest.approx(math.log(0.5) * (0.5 + 1.5) / 2)


def test_a_last_observation_takes_no_loss_and_importance_scales_the_rest():
    assert example(is_step=column(1, 0, 1), importance=th.tensor([3.0])).critic.item() == pytest.approx(3 * 0.5 * 2.5)


def test_an_unknown_mask_falls_back_on_the_value_of_the_step_before():
    losses = example(is_known=column(1, 1, 0).bool())
    assert losses.td_errors[0, 0, :, 0].tolist() == pytest.approx([0.5, 5 - (-1 + 0.5 * 7)])


def test_the_actor_weighs_cost_against_reward():
    q_policy, mix = th.tensor([4.0, -2.0]).view(2, 1, 1), th.tensor([0.25, 0.75]).view(2, 1, 1)
    assert rule.actor_loss(q_policy, column(2), th.tensor(0.1), mix, column(1)).item() == pytest.approx(
        -(1 - 1.5 + 0.2)
    )


def test_window_errors():
    assert rule.window_errors(column(1, -3, 50)[None, None], column(1, 1, 0)).item() == pytest.approx(0.9 * 3 + 0.1 * 2)


def test_clipping_keeps_the_direction_and_drops_non_finite_gradients():
    gradients = [th.tensor([3.0]), th.tensor([4.0])]
    norm = gradient_norm(gradients)
    assert ([clipped(x, norm, 1.0).item() for x in gradients], norm.item()) == (pytest.approx([0.6, 0.8]), 5)
    for bad in (th.tensor([math.nan, 1.0]), th.tensor([math.inf, 1.0])):
        assert clipped(bad, gradient_norm([bad]), 1.0).tolist() == [0, 0]


def test_the_squashed_gaussian_agrees_with_torch():
    th.manual_seed(0)
    actions, outputs, normal = (
        action_type(spaces.Box(-3, 5, (2,))).distribution((-5, 2)),
        th.randn(6, 4) / 3,
        th.randn(6, 2) / 2,
    )
    mean, log_std = actions.gaussian(outputs)
    terms = actions.terms(outputs, normal, None)
    expected = TransformedDistribution(Normal(mean, log_std.exp()), TanhTransform()).log_prob(terms.features).sum(1)
    th.testing.assert_close(-terms.entropy, expected, atol=1e-3, rtol=0)
    th.testing.assert_close(actions.log_prob(outputs, terms.features, None), expected, atol=1e-3, rtol=0)


def test_entropy_and_its_target_count_legal_actions_only():
    actions, masks = (
        action_type(spaces.MultiDiscrete([4, 2])).distribution((-5, 2)),
        th.tensor([[1, 0, 1, 0, 0, 1]]).bool(),
    )
    terms = actions.terms(th.tensor([[0, 9, math.log(3), 9, 9, 0]]), th.zeros(0), masks)
    assert terms.features[0].tolist() == pytest.approx([0.25, 0, 0.75, 0, 0, 1])
    assert terms.entropy.item() == pytest.approx(-0.25 * math.log(0.25) - 0.75 * math.log(0.75))
    assert terms.target_share.item() == pytest.approx(math.log(2) / math.log(8))


def test_the_multiplier_by_hand():
    multiplier = Multiplier()
    multiplier.observe(19.5, limit=10, gains=(1, 0.1, 2), weight=1)  # the error is 1, and 0.2 once smoothed
    assert multiplier.value == pytest.approx(0.2 + 0.1 + 2 * 0.2)
    for _ in range(20):
        multiplier.observe(0, limit=10, gains=(1, 0.1, 2), weight=1)
    assert (multiplier.value, multiplier.integral) == (0, 0)


class Steady(gym.Env):
    observation_space = spaces.Box(0, 5, (1,))

    def __init__(self, action_space, reward, terminates=False, elapsed=1.0):
        self.action_space, self.reward, self.terminates, self.seen = (
            action_space,
            reward,
            terminates,
            np.float32([elapsed]),
        )

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.seen, {}

    def step(self, action):
        self.t += 1
        return self.seen, self.reward, self.t == 5 and self.terminates, self.t == 5 and not self.terminates, {}


def first_q(env, **options):
    model = small(env, **dict(gamma=0.9, ent_coef=0, tau=0.1, learning_rate=2e-3, batch_size=64) | options).learn(2500)
    return model.ask(env.seen[None], [env.action_space.sample() * 0]).q_values()[0]


@pytest.mark.parametrize("space", [spaces.Box(-1, 1, (1,)), spaces.Discrete(2)])
@pytest.mark.parametrize("reward", [1.0, 1000.0])
def test_a_time_limit_bootstraps_and_q_is_in_the_envs_units(space, reward):
    assert first_q(Steady(space, reward)) == pytest.approx(10 * reward, rel=0.05)


def test_a_terminal_state_does_not_bootstrap():
    assert first_q(Steady(spaces.Discrete(1), 1.0, terminates=True)) == pytest.approx((1 - 0.9**5) / 0.1, rel=0.05)


def test_a_fixed_temperature_is_in_the_envs_units():
    q = first_q(Steady(spaces.Discrete(2), 100.0), ent_coef=50.0)
    assert q == pytest.approx((100 + 0.9 * 50 * math.log(2)) / 0.1, rel=0.05)


def test_the_discount_follows_the_elapsed_time():
    assert first_q(Steady(spaces.Discrete(1), 1.0, elapsed=3), elapsed_time=0) == pytest.approx(
        1 / (1 - 0.9**3), rel=0.05
    )


@pytest.mark.parametrize("net_arch", [None, []])
def test_q_values_and_temperature_keep_their_meaning_when_the_scale_moves(net_arch):
    model = small(Noise(), policy_kwargs=dict(net_arch=net_arch, normalize_observations=False)).learn(60)
    obs, units = np.zeros((1, 3)), model.policy.units
    before = model.ask(obs, [[1.0]]).q_values()[0], units.temperature, units.reward_scale
    for _ in range(3):
        model.replay_buffer.add(
            obs, obs, np.zeros((1, 1)), np.array([25.0]), np.ones(1), [{"TimeLimit.truncated": True}]
        )
    model._learner.catch_up(model._settings.settings, model.replay_buffer, model._run())
    assert units.reward_scale > 4 * before[2]
    assert (model.ask(obs, [[1.0]]).q_values()[0], units.temperature) == pytest.approx(before[:2], rel=1e-4)


def test_the_critics_are_pooled_by_pessimism_for_a_box_and_by_their_mean_otherwise():
    q, box, choice = th.tensor([[1.0, 5.0]]), action_type(VECTOR), action_type(spaces.Discrete(2))
    assert [rule.pool_critics(box, q, th.tensor(x)).item() for x in (0.0, 0.5, 1.0)] == [3, 2, 1]
    assert rule.pool_critics(choice, q, th.tensor(1.0)).item() == 3


@pytest.mark.parametrize(("reward", "terminates", "expected"), [(2.0, True, 1), (2.0, False, 0), (-2.0, True, 0)])
def test_pessimism_is_for_tasks_where_staying_alive_pays(reward, terminates, expected):
    assert small(Steady(VECTOR, reward, terminates)).learn(22).policy.units.pessimism == expected


def test_the_bonus_of_a_learned_temperature_is_bounded_and_has_no_mean():
    box, choice, entropy, hot = (
        action_type(VECTOR),
        action_type(spaces.Discrete(2)),
        th.tensor([1.0, 3.0]),
        th.tensor(9.0),
    )
    assert rule.entropy_bonus(box, entropy, hot, learned=th.tensor(0.0)).tolist() == [9, 27]
    assert rule.entropy_bonus(box, entropy, hot, th.tensor(1.0)).tolist() == pytest.approx([-0.06, 0.06])
    assert rule.entropy_bonus(choice, entropy, hot, th.tensor(1.0)).tolist() == [0, 0]


def test_the_matching_error_is_a_cross_entropy_over_legal_actions():
    log_p, masks = th.tensor([[math.log(0.1), -1e9, math.log(0.9)]]), th.tensor([[True, False, True]])
    advantages = th.tensor([[-40 + 2 * math.log(3), 7, -40]])  # at a temperature of 2, the goal is 3 to 1
    errors = [
        rule.matching_errors(action_type(spaces.Discrete(3)), log_p, advantages, masks, th.tensor(temperature)).item()
        for temperature in (2.0, 1e-20)
    ]
    assert errors == pytest.approx([-0.75 * math.log(0.1) - 0.25 * math.log(0.9), -math.log(0.1)], rel=1e-4)


def stored(model, length):
    """Every window of a model's buffer, as tensors."""
    keys, buffer = (model.policy.layout.parts, model.policy.normalizer.changing), model.replay_buffer
    windows, _ = buffer.windows(np.arange(buffer.sequences.count), length, keys[1])
    return Windows.from_flat([th.from_numpy(x) for x in windows.flat(*keys)], *keys)


def test_the_memory_is_asked_for_the_next_change_the_reward_and_the_end():
    model = small(Counter(length=3, terminates=True), learning_starts=29).learn(30)
    windows, span = stored(model, 2), rule.Span(0, 1, 1)
    targets = rule.consequences(model.policy, windows, Unrolled.of(model.policy, windows, torch_scan)[0], span)
    size = math.sqrt((1 + 4 + 9) / 3)  # of the rewards. Only the step counter changes within an episode, always by 1.
    np.testing.assert_allclose(targets[:3], [[0, 0, 1, r / size, r == 3] for r in (1, 2, 3)], atol=1e-5)


@pytest.mark.parametrize(("robust_outcomes", "of_reward", "slope"), [(True, 1.5, 1), (False, 2, 2)])
def test_a_large_error_in_a_prediction_counts_in_line_with_its_size(robust_outcomes, of_reward, slope):
    predicted = th.tensor([-3, 0.6, 0, 2, 0], requires_grad=True)  # three readings, the reward and the end
    loss = rule.prediction_errors(predicted, th.zeros(5), 2, robust_outcomes)
    assert loss.item() == pytest.approx((2.5 + 0.18) / 3 + of_reward)
    assert th.autograd.grad(loss, predicted)[0].tolist() == pytest.approx([-1 / 3, 0.2, 0, slope, 0])


def test_the_shortcut_for_a_lone_step_gives_the_whole_n_step_return(monkeypatch):
    model, errors = stir(small(Noise(length=4), ent_coef=0).learn(24)), []
    windows, knobs = stored(model, 4), KNOBS
    for rows in (2, 4):
        losses, *_ = rule.evaluate(
            model.policy, windows, rule.Span(0, 1, 3), knobs, rule.Terms(), th.zeros(24 * rows, 1), None, torch_scan
        )
        errors.append(losses.td_errors)
        monkeypatch.setattr(rule, "bootstraps_once", lambda *_: False)
    th.testing.assert_close(*errors)


@pytest.mark.parametrize(("observed", "by_values"), [(VECTOR, False), (spaces.Discrete(4), True)])
def test_values_train_the_memory_only_on_symbols(observed, by_values):
    model = small(Noise(observed)).learn(24)
    knobs, span = KNOBS._replace(learned=th.tensor(1.0)), rule.Span(0, 2, 1)
    losses, *_ = rule.evaluate(
        model.policy, stored(model, 3), span, knobs, rule.Terms(), th.zeros(72, 1), None, torch_scan
    )
    predicting = rule.memory_loss(model.policy, stored(model, 3), span, torch_scan)[0]
    first, second = (
        model.actor.unpack(*th.autograd.grad(x, model.actor.flat)) for x in (losses.critic + losses.actor, predicting)
    )
    assert (first["recurrent"].any(), first["motor"].any()) == (by_values, True)
    assert (second["recurrent"].any(), second["motor"].any()) == (True, False)


@pytest.mark.parametrize(
    ("experience", "strength"), [(0, 2 / 0.09 + 0.03 * 9 / (2 * 0.001)), (1, 2 / 0.17493 + 135 / math.e)]
)
def test_imitation_of_a_box_action(experience, strength):
    """The gradient of Q is 2, the policy misses by 0.1, and the TD error is 3."""
    departure = rule.Departure(*(th.tensor([x]) for x in (7.0, 0.005, 0.01, 2.0)))
    loss = rule.imitation_loss(departure, th.full((1, 1, 1, 1), 3.0), th.ones(1, 1), th.tensor(float(experience)))
    assert loss.item() == pytest.approx(0.005 * strength - 7, rel=1e-3)


def test_imitation_of_a_choice_fades_with_experience():
    departure = rule.Departure(th.tensor([5.0, 5.0]), th.tensor([1.0, 3.0]), None, th.tensor([2.0, -2.0]))
    errors, weights = th.ones(1, 1, 1, 2), th.full((1, 2), 0.5)
    assert [rule.imitation_loss(departure, errors, weights, th.tensor(x)).item() for x in (0.0, 0.5)] == [3, -3]


def test_the_robust_loss_is_hubers_at_the_mean_absolute_error():
    errors = th.tensor([[[[1.0, -1.0, 10.0]]]], requires_grad=True)
    ours, theirs = (
        rule.robust_critic_loss(errors, th.full((1, 3), 1 / 3)),
        th.nn.functional.huber_loss(errors, 0 * errors.detach(), delta=4),
    )
    th.testing.assert_close(*((x, *th.autograd.grad(x, errors)) for x in (ours, theirs)))
