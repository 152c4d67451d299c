import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from sb3_neuroflow import Ensemble, NeuroFlow
from tests.helpers import IMAGE, LOPSIDED, VECTOR, Noise, at, observations, small

OFFSET = spaces.Discrete(3, start=-1)
GRID = spaces.MultiDiscrete([[2, 5], [3, 1]], start=[[0, -2], [7, 0]], dtype=np.int16)
OBSERVED = [
    spaces.Box(-1, 1, ()),
    spaces.Box(0, 9, (2, 1, 3), np.int32),
    LOPSIDED,
    OFFSET,
    GRID,
    spaces.MultiBinary([2, 2]),
    IMAGE,
    spaces.Dict({"a.b": OFFSET, "mask": VECTOR}),
    spaces.Dict(image=IMAGE, cell=OFFSET, vector=VECTOR),
]
ACTED = [
    LOPSIDED,
    spaces.Box(-1, 1, ()),
    OFFSET,
    spaces.Discrete(1),
    GRID,
    spaces.MultiBinary(3),
    spaces.MultiBinary([2, 2]),
]


def check_round_trip(model, env):
    model.learn(26).save("model")
    assert all(tensor.isfinite().all() for tensor in model.policy.state_dict().values())
    batch = observations(env.observation_space, 4)
    expected = model.predict(batch, episode_start=True, deterministic=True)[0]
    for agent in (model, NeuroFlow.load("model", device="cpu"), Ensemble([model, model])):
        for deterministic in (False, True):
            assert env.action_space.contains(agent.predict(at(batch, 0), None, True, deterministic)[0])
            actions = agent.predict(batch, None, True, deterministic)[0]
            assert (actions.shape, actions.dtype) == ((4, *env.action_space.shape), env.action_space.dtype)
        np.testing.assert_allclose(actions, expected, atol=1e-5)


@pytest.mark.parametrize("space", OBSERVED, ids=str)
def test_observation_spaces(space):
    env = Noise(space)
    check_round_trip(small(env, "CnnLiquidPolicy" if space is IMAGE else None), env)


@pytest.mark.parametrize("space", ACTED, ids=str)
def test_action_spaces(space):
    env = Noise(action_space=space)
    check_round_trip(small(env), env)


def test_cost_grows_with_the_sum_of_the_branches():
    model = small(Noise(action_space=spaces.MultiDiscrete([10] * 20))).learn(22)  # 1e20 joint actions
    assert model.critic.shapes["dense2"][-1] == 5 * 201  # the advantages and the value, and four joint terms


class Extractor(BaseFeaturesExtractor):
    def __init__(self, space, width):
        super().__init__(space, width)
        self.layers = th.nn.Sequential(th.nn.Linear(3, width), th.nn.BatchNorm1d(width), th.nn.Dropout(0.5))

    def forward(self, observation):
        return self.layers(observation)


@pytest.mark.parametrize("shared", [False, True])
def test_a_custom_extractor_and_optimiser(shared):
    options = dict(
        features_extractor_class=Extractor, features_extractor_kwargs=dict(width=5), share_features_extractor=shared
    )
    model = small(
        Noise(), policy_kwargs=options | dict(optimizer_class=th.optim.RMSprop, net_arch=dict(pi=[7], qf=[9]))
    )
    networks = model.actor, model.critic, model.policy.averaged_actor
    before = [network.features_extractor.layers[0].weight.clone() for network in networks]
    check_round_trip(model, Noise())
    for network, weight in zip(networks, before, strict=True):
        assert not th.equal(network.features_extractor.layers[0].weight, weight)
    assert (
        model.critic.features_extractor.layers[1].num_batches_tracked == 12
    )  # two parts an update, never while acting
    assert isinstance(model.actor.optimizer, th.optim.RMSprop)
    assert (model.actor.shapes["dense0"][-1], model.critic.shapes["dense0"][-1]) == (7, 9)


DISCRETE = dict(env=Noise(action_space=spaces.Discrete(4)))
LARGEST = np.finfo(np.float32).max


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(exploration_fraction=0.1), "Drop exploration_fraction"),
        (dict(target_update_interval=10_000), "Drop target_update_interval"),
        (dict(optimize_memory_usage=True), "Drop optimize_memory_usage"),
        (dict(replay_buffer_class=HerReplayBuffer), "Hindsight needs a Dict"),
        (dict(env=Noise(spaces.Text(5))), "FilterObservation"),
        (dict(env=Noise(action_space=spaces.Dict(a=OFFSET))), "ActionWrapper"),
        (dict(env=Noise(action_space=spaces.Box(-np.inf, np.inf))), "finite bounds"),
        (dict(env=Noise(action_space=spaces.Box(-LARGEST, LARGEST))), "finite bounds"),
        (dict(env=VecFrameStack(VecNormalize(make_vec_env(Noise)), 2)), "Make VecNormalize the outer one"),
        (dict(env=make_vec_env(Noise, 2), train_freq=(1, "episode")), "single env"),
        (DISCRETE | dict(target_entropy=-1), r"between 0 and log\(n\) = 1.386"),
        (DISCRETE | dict(target_entropy=1.4), r"between 0 and log\(n\) = 1.386"),
        (DISCRETE | dict(action_noise=NormalActionNoise(np.zeros(1), np.ones(1))), "needs Box actions"),
        (dict(action_noise=NormalActionNoise(np.zeros(2), np.ones(2))), "action_noise"),
        (dict(policy="LiquidPolicy"), "MlpLiquidPolicy"),
        (dict(gamma=1.5), "gamma must be a number, at least 0 and at most 1"),
        (dict(batch_size=2.5), "whole number"),
        (dict(sequence_length=0), "sequence_length"),
        (dict(learning_rate="fast"), "learning_rate"),
        (dict(ent_coef="auto_x"), "ent_coef"),
        (dict(elapsed_time=3), "no single Box entry"),
        (dict(policy_kwargs=dict(cell="lstm")), "cell must be one of"),
        (dict(policy_kwargs=dict(sparsity=1)), "sparsity"),
        (dict(policy_kwargs=dict(actor_neurons=1e6)), "actor_neurons"),
        (dict(policy_kwargs=dict(net_arch=dict(pi=[4], vf=[4]))), "qf"),
    ],
)
def test_what_cannot_work_is_refused_at_construction(options, message):
    with pytest.raises(ValueError, match=message):
        small(**dict(env=Noise()) | options)


def test_a_misspelt_argument_is_an_error_on_construction_and_on_load():
    small(Noise()).save("model")
    for build in (lambda **options: small(Noise(), **options), lambda **options: NeuroFlow.load("model", **options)):
        with pytest.raises(TypeError, match="Did you mean 'learning_rate'"):
            build(learning_rte=1e-3)
        with pytest.raises(ValueError, match="tau"):
            build(tau=2)
    with pytest.raises(TypeError, match="Did you mean 'sparsity'"):
        small(Noise(), policy_kwargs=dict(sparcity=0.1))


def test_numbers_may_be_written_loosely_and_the_callers_dict_is_left_alone():
    options = dict(actor_neurons=1e1)
    model = NeuroFlow(
        "MlpPolicy", Noise(), "3e-4", buffer_size=1e3, learning_starts="1e1", policy_kwargs=options
    ).learn(2e1)
    assert (model.lr_schedule(1), model.buffer_size, model._n_updates, options) == (
        3e-4,
        1000,
        10,
        dict(actor_neurons=10),
    )


@pytest.mark.parametrize(
    ("space", "observation", "message"),
    [
        (VECTOR, (np.zeros(3), {}), "mixing Gym API"),
        (VECTOR, np.zeros(4), "Unexpected observation shape"),
        (VECTOR, np.full(3, np.nan), "not finite"),
        (OFFSET, 2, "outside its space"),
        (spaces.Dict(a=VECTOR), {"b": np.zeros(3)}, "keys"),
    ],
)
def test_predict_refuses_a_bad_observation(space, observation, message):
    with pytest.raises(ValueError, match=message):
        small(Noise(space)).predict(observation)
