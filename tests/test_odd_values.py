"""Tasks with known answers, on which default arguments must cope with odd values."""

import itertools

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env

import benchmarks.tasks  # noqa: F401
from sb3_neuroflow import NeuroFlow
from sb3_neuroflow.evaluation import score
from tests.helpers import Noise, small

SEEN = np.zeros(1, np.float32)


class OneStep(gym.Env):
    """:param pay: gives the reward from the action and the number of steps so far"""

    observation_space = spaces.Box(0, 1, (1,))

    def __init__(self, action_space, pay, ends=True):
        self.action_space, self.pay, self.ends, self.steps = action_space, pay, ends, 0

    def reset(self, *, seed=None, options=None):
        return SEEN, {}

    def step(self, action):
        self.steps += 1
        return SEEN, float(self.pay(action, self.steps)), self.ends, self.steps % 20 == 0, {}


@pytest.mark.filterwarnings("ignore:.*render_mode")
@pytest.mark.parametrize(("env", "goal"), [("PendulumWildReading-v0", -250), ("PendulumWildReward-v0", -300)])
def test_one_absurd_value_does_not_stop_learning(env, goal):
    model = NeuroFlow("MlpPolicy", gym.make(env), seed=0).learn(6000)
    assert max(abs(model.replay_buffer.observations).max(), -model.replay_buffer.rewards.min()) > 9e4
    assert score(model, make_vec_env("Pendulum-v1", 20), 20, seed=0).mean > goal


@pytest.mark.parametrize("step", [5, 150])
def test_statistics_shrug_off_a_glitch_but_follow_a_lasting_change(step):
    def spreads(wild):
        steps = itertools.count()
        env = gym.wrappers.TransformObservation(Noise(length=50), lambda x: x * wild(next(steps)), None)
        normalizer = small(env, learning_starts=100, gradient_steps=1, train_freq=10).learn(400).policy.normalizer
        return 1 / normalizer.gain0.numpy(), 1 / (normalizer.pace * normalizer.gain0).numpy()

    usual = np.array(spreads(lambda t: 1))
    assert (spreads(lambda t: 1e9 if t == step else 1) / usual).max() < 5
    assert (spreads(lambda t: 1e4 if t >= step else 1) / usual).min() > 5e3


def test_rewards_that_begin_at_next_to_nothing_are_learned():
    def pay(action, steps):
        return np.exp(-((action[0] - 0.5) ** 2)) * (1e-30 if steps <= 1500 else 1)

    far = OneStep(spaces.Box(-1, 1, (1,)), pay)
    env = gym.wrappers.TransformObservation(far, lambda _: np.float32([far.steps < 1500]), None)
    assert NeuroFlow("MlpPolicy", env, seed=0).learn(4000).controller().act(SEEN)[0] == pytest.approx(0.5, abs=0.2)


@pytest.mark.parametrize(
    ("space", "pay"),
    [
        (spaces.MultiDiscrete([2, 2]), lambda action, _: action[0] == action[1]),
        (spaces.MultiDiscrete([3, 2]), lambda action, _: action[0] == action[1]),
        (spaces.MultiBinary(3), lambda action, _: sum(action) % 2),
    ],
)
def test_values_represent_branches_that_affect_each_other(space, pay):
    model = NeuroFlow("MlpPolicy", OneStep(space, pay), seed=0).learn(2500)
    actions = list(itertools.product(*map(range, model.policy.actions.counts)))
    q = model.ask(np.zeros((len(actions), 1)), actions, episode_starts=True).q_values()
    np.testing.assert_allclose(q, [pay(action, 0) for action in actions], atol=0.1)
    if model.policy.actions.size == 2:  # under parity of three, no branch gains from leaving a uniform policy alone
        assert pay(model.controller().act(SEEN), 0) == 1


@pytest.mark.parametrize(
    ("space", "options"),
    [
        (spaces.Discrete(4), dict(target_entropy=np.log(4))),
        (spaces.Box(-1, 1, (2,)), dict(target_entropy=1.38)),
        (spaces.Box(-1, 1, (2,)), dict(policy_kwargs=dict(log_std_bounds=(-5, -4)))),
    ],
)
def test_values_stay_within_the_rewards_under_an_entropy_target_that_cannot_be_met(space, options):
    env = OneStep(space, lambda action, _: np.ravel(action)[0] > 0, ends=False)
    model = small(env, gamma=0.9, ent_coef_learning_rate=0.03, learning_starts=200, **options).learn(1500)
    assert model.policy.units.temperature > 3
    assert -0.5 < model.logger.name_to_value["train/q_mean"] < 10.5


@pytest.mark.parametrize(("varies", "given", "held"), [(False, None, True), (True, None, False), (False, 0, False)])
def test_bursts_search_for_as_long_as_every_step_pays_the_same(varies, given, held):
    env = OneStep(spaces.Box(-1, 1, (1,)), lambda action, steps: -1 - varies * (steps % 2), ends=False)
    actions = small(env, burst_probability=given, learning_starts=30).learn(130).replay_buffer.actions[40:, 0, 0]
    repeats = np.mean(actions[1:] == actions[:-1])
    assert repeats > 0.5 if held else repeats == 0
