"""gSDE, nested spaces, wrappers and ensembles' answers; then seeded draws of all features together."""

import copy
import random

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from sb3_contrib.common.maskable.utils import get_action_masks
from stable_baselines3 import SAC, HerReplayBuffer
from stable_baselines3.common.env_util import make_vec_env

from sb3_neuroflow import Ensemble, NeuroFlow
from sb3_neuroflow.envs import MultiAgentVecEnv, PreviousReward
from sb3_neuroflow.evaluation import evaluate_policy
from sb3_neuroflow.export.step import ExportedStep
from sb3_neuroflow.networks.noise import HeldNoise
from sb3_neuroflow.replay import SequenceReplayBuffer
from tests.helpers import IMAGE, VECTOR, Counter, Noise, observations, small, stir
from tests.test_agents import Shifts

NESTED = spaces.Dict(arm=spaces.Tuple((VECTOR, spaces.Dict(grip=spaces.Discrete(3)))), flag=spaces.MultiBinary(2))


def test_held_noise_is_standard_normal_and_follows_the_state():
    th.manual_seed(0)
    noise, rows = HeldNoise(2, 1), 20_000
    east, north, west, blank = (
        noise(np.tile(np.float32(x), (rows, 1)))[:, 0] for x in ((3, 0), (0, 1), (-1, 0), (0, 0))
    )
    np.testing.assert_allclose(np.cov([east, north, west, blank])[0], [1, 0.5, 0, 0.5**0.5], atol=0.03)
    assert blank.std() == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize(("options", "period"), [(dict(train_freq=8), 8), (dict(train_freq=16, sde_sample_freq=4), 4)])
def test_gsde_holds_its_noise_as_long_as_sac_does(options, period):
    env, kwargs = Noise(spaces.Box(0, 1e-9, (1,)), length=999), dict(log_std_init=-3, use_expln=True)
    model = small(env, use_sde=True, use_sde_at_warmup=True, learning_starts=999, policy_kwargs=kwargs, **options)
    moves = np.abs(np.diff(model.learn(400).replay_buffer.actions.ravel()))
    at_draws = np.arange(1, 400) % period == 0
    assert moves[at_draws].mean() > 3 * moves[~at_draws].mean()
    assert model.actor.get_std().item() == pytest.approx(np.exp(-1.5), rel=0.4)
    with pytest.raises(ValueError, match="needs Box actions"):
        small(Counter(), use_sde=True)


@pytest.mark.parametrize(
    "make", [lambda: gym.make("Blackjack-v1"), lambda: make_vec_env("Blackjack-v1", 2), lambda: Noise(NESTED)]
)
def test_tuples_and_nested_dicts_need_no_wrapper(make):
    env = make()
    stir(small(env).learn(40)).save("model")
    model, space = NeuroFlow.load("model", make()).learn(4), env.observation_space
    seen = space.sample()
    flat = (
        dict(zip("012", seen, strict=True))
        if space != NESTED
        else {"arm.0": seen["arm"][0], "arm.1.grip": seen["arm"][1]["grip"], "flag": seen["flag"]}
    )
    assert list(model.observation_space) == list(flat)
    for agent in (model, Ensemble([model])):
        assert agent.predict(seen, deterministic=True)[0] == agent.predict(flat, deterministic=True)[0]
    assert model.ask([seen, seen], [model.action_space.sample()]).value().shape == (2,)
    assert np.isfinite(evaluate_policy(model, make(), 2, warn=False)[0])


@pytest.mark.parametrize("space", [VECTOR, spaces.Discrete(3), IMAGE, NESTED])
def test_the_previous_reward_is_shown(space):
    env = PreviousReward(Noise(space))
    for _ in range(2):
        (first, _), (second, reward, *_) = env.reset(seed=0), env.step(np.float32([0]))
        assert env.observation_space.contains(first) and env.observation_space.contains(second)
        shown = [(x["previous_reward"] if isinstance(x, dict) else x)[-1] for x in (first, second)]
        assert shown == [0, np.float32(reward)]


def test_an_ensemble_gives_its_members_mean_answers():
    models = [stir(small(Counter(), seed=seed).learn(25), seed) for seed in range(2)]
    ensemble, seen = Ensemble(models, weights=[1, 3]), observations(spaces.Box(0, 9, (3,)), 5)
    controller, stepwise, taken = ensemble.controller(track_values=True), [], []
    for observation in seen:
        stepwise.append(controller.ask(observation).all_q_values()[0])
        taken.append(controller.act(observation))
    ours, (first, second) = ensemble.ask(seen, taken), (model.ask(seen, taken) for model in models)
    for name in ("probabilities", "q_values", "all_q_values", "value"):
        np.testing.assert_allclose(
            getattr(ours, name)(), (getattr(first, name)() + 3 * getattr(second, name)()) / 4, 1e-5
        )
    np.testing.assert_allclose(np.exp(ours.log_prob()), ours.probabilities()[range(5), taken], 1e-5)
    np.testing.assert_allclose(stepwise, ours.all_q_values(), 1e-4)
    with pytest.raises(ValueError, match=r"0 \(SAC\) is not one"):
        Ensemble([SAC("MlpPolicy", Noise(), buffer_size=1)]).ask(seen, taken)


def test_an_ensemble_needs_no_trust_in_a_members_buffer_class():
    class Local(SequenceReplayBuffer):
        pass

    small(Noise(), replay_buffer_class=Local).save("model")
    assert len(Ensemble.load("model")) == 1


class Goals(Noise):
    def compute_reward(self, achieved, desired, infos):
        return -np.abs(achieved - desired).sum(-1)


def logged(env):
    """The first row's first episode."""
    seen, steps = [env.reset()], []
    masks = [get_action_masks(env)] if env.has_attr("action_masks") else []
    while not steps or not steps[-1][2]:
        action = small(env, gradient_steps=0).predict(seen[-1], action_masks=masks[-1] if masks else None)[0]
        observation, rewards, dones, _ = env.step(action)
        seen.append(observation), steps.append((action[0], rewards[0], dones[0]))
        masks += [get_action_masks(env)] if masks else []
    episode = dict(zip(("actions", "rewards", "terminations"), map(np.array, zip(*steps, strict=True)), strict=True))
    episode |= dict(
        observations={key: np.array([x[key][0] for x in seen]) for key in seen[0]}, costs=episode["rewards"]
    )
    return episode | (dict(action_masks=np.array(masks)[:, 0]) if masks else {})


@pytest.mark.parametrize("seed", range(16))
def test_features_combine_or_are_refused_at_construction(seed):
    draw = random.Random(seed)
    names = "agents discrete masks cost hindsight critic_only nested sde logs smooth prioritized"
    on = {name for name in names.split() if draw.random() < (0.25 if name in ("agents", "sde") else 0.55)}
    members = dict(
        observation=NESTED if "nested" in on else VECTOR, achieved_goal=VECTOR, desired_goal=VECTOR, true=VECTOR
    )
    actions = spaces.Discrete(3) if "discrete" in on else None

    def make():
        if "agents" in on:
            return MultiAgentVecEnv([lambda: Shifts(boxes="discrete" not in on)])
        return NeuroFlow._wrap_env(
            Goals(spaces.Dict(copy.deepcopy(members)), actions, 4, {"masks", "discrete"} <= on, True)
        )

    options = dict(use_sde="sde" in on, smoothness=float("smooth" in on), prioritized_replay="prioritized" in on)
    options |= dict(cost_limit=3) if "cost" in on else {}
    options |= dict(replay_buffer_class=HerReplayBuffer) if "hindsight" in on else {}
    options |= dict(critic_only=["true"]) if "critic_only" in on and "agents" not in on else {}
    if {"sde", "discrete"} <= on or {"agents", "hindsight"} <= on:
        with pytest.raises(ValueError, match=r"needs Box actions|Hindsight needs"):
            small(make(), **options)
        return
    model = small(make(), compile=True, **options).learn(42)
    if "logs" in on:
        model.add_episodes([logged(make())])
    model.learn(9, reset_num_timesteps=False).save("model")
    model.save_replay_buffer("buffer")
    loaded = NeuroFlow.load("model", env := make())
    loaded.load_replay_buffer("buffer")
    seen, masks = env.reset(), get_action_masks(env) if model.uses_action_masks else None
    expected = model.controller().act(seen, action_masks=masks)
    Ensemble([loaded, *Ensemble.load("model").members]).save("ensemble")
    ensemble = Ensemble.load("ensemble")
    np.testing.assert_allclose(ensemble.controller().act(seen, action_masks=masks), expected, atol=1e-5)
    step = ExportedStep(ensemble, hand_over=False)
    given = {f"obs.{key}": x for key, x in seen.items()} | {"action_masks": masks}
    inputs = [
        th.tensor(given[name]).to(x) if name in given else x for name, x in step.example_inputs(len(expected)).items()
    ]
    np.testing.assert_allclose(step(*inputs)[0], expected, atol=1e-5)
    assert loaded.learn(9, reset_num_timesteps=False)._n_updates > model._n_updates > 0
