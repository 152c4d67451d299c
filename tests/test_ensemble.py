import random
from pathlib import Path

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from sb3_contrib import QRDQN, TQC, MaskablePPO, RecurrentPPO
from stable_baselines3 import A2C, DQN, PPO, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

from sb3_neuroflow import Ensemble
from tests.helpers import LOPSIDED, VECTOR, Noise, observations, small, stir

OBS = np.zeros(3)


def fixed(space, outputs):
    """A model whose actor always gives these outputs."""
    model = small(Noise(action_space=space), policy_kwargs=dict(net_arch=[]))
    model.actor.flat.data.zero_()
    model.actor.unpack(model.actor.flat.data)["dense0_bias"][0, : len(outputs)] = th.tensor(outputs)
    return model


@pytest.mark.parametrize(
    ("probabilities", "options", "expected", "disagreement"),
    [
        ([[0.4, 0.35, 0.25], [0.4, 0.35, 0.25], [0.01, 0.98, 0.01]], {}, -1, 1 / 3),
        ([[0.4, 0.35, 0.25], [0.4, 0.35, 0.25], [0.01, 0.98, 0.01]], dict(method="probabilities"), 0, 2 / 3),
        ([[0.4, 0.35, 0.25], [0.4, 0.35, 0.25], [0.01, 0.98, 0.01]], dict(weights=[1, 1, 3]), 0, 0.4),
        ([[0.5, 0.4, 0.1], [0.05, 0.35, 0.6]], {}, 1, 0.5),  # a tie: the likelier of the two tied actions
        ([[0.1, 0.1, 0.8], [0.1, 0.8, 0.1]], {}, 0, 0.5),  # a perfect tie: the first
    ],
)
def test_votes_by_hand(probabilities, options, expected, disagreement):
    models = [fixed(spaces.Discrete(3, start=-1), np.log(p)) for p in probabilities]
    opinion = Ensemble(models, **options).consult(OBS)
    assert (opinion.action, opinion.disagreement) == (expected, pytest.approx(disagreement))
    assert opinion.member_actions.tolist() == (np.argmax(probabilities, 1) - 1).tolist()


def test_each_branch_has_its_own_vote():
    models = [fixed(spaces.MultiBinary(2), logits) for logits in ([0.0, 1, 1, 0], [0.0, 1, 0, 1], [1.0, 0, 1, 0])]
    assert Ensemble(models).predict(OBS, deterministic=True)[0].tolist() == [1, 0]


@pytest.mark.parametrize(
    ("actions", "options", "expected"),
    [
        ([1, 2, 9], {}, 4),
        ([1, 2, 9], dict(weights=[2, 1, 1]), 3.25),
        ([9, 1, 2], dict(method="median"), 2),
        ([1, 9, 2, 4], dict(method="median"), 3),
        ([1, 2, 9], dict(method="median", weights=[1, 1, 3]), 9),
    ],
)
def test_means_and_medians_by_hand(actions, options, expected):
    ensemble = Ensemble([fixed(spaces.Box(0, 10, (1,)), [np.arctanh(a / 5 - 1)]) for a in actions], **options)
    opinion = ensemble.consult(OBS)
    assert opinion.action == pytest.approx([expected], abs=1e-5)
    assert "weights" in options or opinion.disagreement == pytest.approx(np.std(actions) / 5, abs=1e-5)


def normalised(space, shift):
    env = VecNormalize(make_vec_env(lambda: Noise(action_space=space)), training=False)
    env.obs_rms.mean += shift
    return env


@pytest.mark.parametrize("space", [spaces.Box(-1, 3, (2,)), spaces.Discrete(3)])
def test_members_act_as_they_would_alone_given_the_ensembles_actions(space):
    ours = [stir(small(normalised(space, seed), seed=seed), seed) for seed in range(2)]
    ours.append(stir(small(Noise(action_space=space), policy_kwargs=dict(actor_neurons=30)).learn(25)))
    kinds = (SAC, TQC) if isinstance(space, spaces.Box) else (DQN, QRDQN)
    theirs = [kind("MlpPolicy", normalised(space, -1), buffer_size=1, seed=0) for kind in kinds]
    theirs += [RecurrentPPO("MlpLstmPolicy", normalised(space, 2), policy_kwargs=dict(lstm_hidden_size=9), seed=0)]
    order = [0, 3, 2, 4, 1, 5]
    ensemble = Ensemble([(ours + theirs)[i] for i in order])
    controllers, states, opinion = [model.controller() for model in ours], [None] * 3, None
    for t, obs in enumerate(observations(VECTOR, 12, 3)):
        starts = np.array([t == 0, t % 4 == 0, t % 5 == 0])
        alone = []
        for controller in controllers:
            if opinion:
                executed = ensemble.actions.features(ensemble.actions.from_env(opinion.action))
                controller._states.split(controller._state).previous_action[:] = executed
            controller.reset(starts)
            alone.append(controller.act(obs))
        for i, model in enumerate(theirs):
            action, states[i] = model.predict(model.env.normalize_obs(obs), states[i], starts, deterministic=True)
            alone.append(action)
        opinion = ensemble.consult(obs, opinion and opinion.state, starts)
        np.testing.assert_allclose(opinion.member_actions, np.array(alone)[order], atol=1e-5)
        assert space.shape == () or np.allclose(opinion.action, np.mean(alone, 0), atol=1e-5)


@pytest.mark.parametrize("space", [LOPSIDED, spaces.Discrete(3, start=-1), spaces.MultiDiscrete([2, 4])])
def test_an_ensemble_of_one_equals_its_models_controller(space):
    model = stir(small(Noise(action_space=space)).learn(25))
    controllers, executed = (model.controller(), Ensemble([model]).controller()), observations(space, 2)
    for t, obs in enumerate(observations(VECTOR, 12, 2)):
        for controller in controllers:
            controller.reset(None if t == 9 else [t == 4, False])
        np.testing.assert_array_equal(
            *(controller.act(obs, executed if t % 3 == 1 else None) for controller in controllers)
        )


@pytest.mark.parametrize("space", [spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(3)])
def test_other_models_probabilities_count(space):
    model = A2C("MlpPolicy", Noise(action_space=space), seed=0, device="cpu")
    model.policy.action_net.weight.data *= 100
    obs = observations(VECTOR, 30)
    actions = Ensemble([model], method="probabilities").predict(obs, deterministic=True)[0]
    np.testing.assert_array_equal(actions, model.predict(obs, deterministic=True)[0])


def test_masks_bind_every_member():
    env = Noise(action_space=spaces.Discrete(4), masked=True)
    ensemble = Ensemble([small(env), MaskablePPO("MlpPolicy", env), DQN("MlpPolicy", env, buffer_size=1)])
    masks = np.eye(4, dtype=bool)
    assert (
        ensemble.consult(np.zeros((4, 3)), deterministic=False, action_masks=masks).member_actions.tolist()
        == [[0, 1, 2, 3]] * 3
    )
    with pytest.raises(ValueError, match="action_masks"):
        ensemble.predict(OBS)


def generators():
    return random.getstate(), np.random.get_state()[1].tolist(), th.get_rng_state().tolist()  # noqa: NPY002


def test_saving_loading_and_sampling_leave_the_callers_generators_alone():
    env = VecNormalize(make_vec_env("Pendulum-v1"))
    models = [stir(small(env).learn(25)), PPO("MlpPolicy", env, n_steps=8, batch_size=8, seed=3, device="cpu").learn(8)]
    for name, model in zip("ab", models, strict=True):
        model.save(f"member_{name}")
    env.save("statistics.pkl")
    obs = observations(env.observation_space, 5)
    random.random(), th.rand(1)
    before = generators()
    live = Ensemble(models, weights=[1, 3], seed=0)
    live.save("ensemble")
    from_files = Ensemble.load("member_*.zip", vec_normalize=[None, "statistics.pkl"], weights=[1, 3], seed=0)
    sampled = [ensemble.predict(obs)[0] for ensemble in (live, Ensemble.load("ensemble").to("cpu"), from_files)]
    assert generators() == before
    np.testing.assert_array_equal(sampled[1:], [sampled[0]] * 2)
    assert not np.array_equal(live.predict(obs, episode_start=True)[0], sampled[0])
    assert evaluate_policy(live, make_vec_env("Pendulum-v1", 2), 2)[0] < 0
    with pytest.raises(ValueError, match=r"member_b\.zip.*VecNormalize"):
        Ensemble.load("member_*.zip")


def test_members_are_frozen_copies():
    model = small(Noise())
    ensemble = Ensemble([model])
    before = ensemble.consult(OBS).action
    stir(model)
    assert ensemble.consult(OBS).action == before


def test_errors_name_the_member():
    small(Noise()).save("good")
    small(Noise(action_space=LOPSIDED)).save("other")
    Path("damaged.zip").write_bytes(Path("good.zip").read_bytes()[:999])
    for paths, options, error, message in [
        ([], {}, ValueError, "empty"),
        (["good", "missing.zip"], {}, FileNotFoundError, "missing.zip"),
        (["good", "damaged.zip"], {}, ValueError, "damaged.zip.*damaged"),
        (["good", "other"], {}, ValueError, "other.zip has the action_space"),
        (["good"], dict(method="vote"), ValueError, "mean"),
        (["good"], dict(weights=[1, 2]), ValueError, "each of the 1 members"),
        (["good"], dict(weights=[-1]), ValueError, "weight"),
    ]:
        with pytest.raises(error, match=message):
            Ensemble.load(paths, **options)
