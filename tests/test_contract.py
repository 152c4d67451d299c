"""What SB3 lets users do to an algorithm, its env and its buffer."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor, VecNormalize

from benchmarks.tasks import Errand
from sb3_neuroflow import NeuroFlow
from sb3_neuroflow.evaluation import evaluate_policy
from sb3_neuroflow.replay import SequenceReplayBuffer
from tests.helpers import VECTOR, Counter, Noise, assert_same_parameters, assert_windows_are_true, small


class Opaque(DummyVecEnv):
    """Like SuperSuit's, once it has been built."""

    built = False

    def get_attr(self, *args, **options):
        if self.built:
            raise NotImplementedError
        return super().get_attr(*args, **options)


class WithoutHasAttr(DummyVecEnv):
    @property
    def has_attr(self):
        raise AttributeError("has_attr")


@pytest.mark.parametrize("kind", [Opaque, WithoutHasAttr])
def test_a_vec_env_that_cannot_look_inside_its_envs(kind):
    inner = kind([Noise] * 2)
    env, inner.built = VecMonitor(inner), True
    model = small(env).learn(30)
    assert model._n_updates == 10
    assert len(evaluate_policy(model, env, 2, return_episode_rewards=True)[0]) == 2


@pytest.mark.parametrize("wrap", [lambda env: env, VecNormalize])
def test_a_python_float_for_a_box_of_one(wrap):
    space = spaces.Box(0, 9, (1,))
    env = gym.wrappers.TransformObservation(Counter(length=5), lambda obs: float(obs[2]), space)
    model = small(wrap(DummyVecEnv([lambda: env]))).learn(25)
    assert model.replay_buffer.next_observations.ravel() == pytest.approx([1, 2, 3, 4, 5] * 5, abs=1e-4)
    assert model.predict(3.0)[0].shape == ()


@pytest.mark.parametrize("train_freq", [1, 8, (1, "episode")])
@pytest.mark.parametrize("force_reset", [True, False])
def test_set_env_from_a_callback(train_freq, force_reset):
    def curriculum(locals_, globals_):
        if locals_["self"].num_timesteps == 27:
            locals_["self"].set_env(Counter(index=1, length=11), force_reset)
        return True

    buffer = small(Counter(length=20), train_freq=train_freq).learn(50, curriculum).replay_buffer
    assert buffer.observations[:50, 0, 0].tolist() == [0] * 27 + [1] * 23
    assert buffer.observations[27, 0].tolist() == [1, 0, 0] and not buffer.dones[26]
    assert not buffer.states[27].any()
    windows, _ = buffer.windows(np.arange(buffer.size()), 2)
    np.testing.assert_array_equal(
        windows.observations["obs"][1] - windows.observations["obs"][0], [[0, 0, 1]] * buffer.size()
    )


class Scripted(NeuroFlow):
    def _sample_action(self, learning_starts, action_noise=None, n_envs=1):
        return np.ones(n_envs, int), np.ones(n_envs, int)


class Shielded(NeuroFlow):
    def _sample_action(self, *args, **options):
        action, _ = super()._sample_action(*args, **options)
        return np.ones_like(action), np.ones_like(action)


def test_a_subclass_may_choose_the_actions():
    models = [small(Counter(length=11), algorithm=kind, learning_starts=99).learn(30) for kind in (Scripted, Shielded)]
    for model in models:
        assert model.replay_buffer.actions.all() and model.replay_buffer.states[1:11].any(-1).all()
        assert_windows_are_true(model.replay_buffer)
    np.testing.assert_array_equal(*(model.replay_buffer.states for model in models))
    assert small(Counter(), algorithm=Scripted).learn(25)._n_updates == 5


class WithOptions(NeuroFlow):
    def __init__(self, *args, bonus=0.0, **kwargs):
        self.bonus = bonus
        super().__init__(*args, **kwargs)

    def train(self, *, gradient_steps, batch_size):
        super().train(2 * gradient_steps, batch_size)


def test_a_subclass_with_kwargs_loads_with_overrides():
    small(Noise(), algorithm=WithOptions, bonus=1.0).save("model")
    assert WithOptions.load("model").bonus == 1
    model = WithOptions.load("model", Noise(), gamma=0.5, bonus=2.0).learn(25)
    assert (model.gamma, model.bonus, model._n_updates) == (0.5, 2, 10)
    with pytest.raises(TypeError, match="Did you mean 'bonus'"):
        WithOptions.load("model", bonsu=1)


class Doubling(SequenceReplayBuffer):
    def add(self, obs, next_obs, action, reward, done, infos):
        super().add(obs, next_obs, action, 2 * reward, done, infos)


@pytest.mark.parametrize(
    ("make_env", "options"),
    [(Errand, dict(cost_limit=1)), (lambda: Noise(spaces.Dict(a=VECTOR, b=spaces.Discrete(2))), {})],
)
def test_a_buffers_own_add_is_called(make_env, options):
    doubled = gym.wrappers.TransformReward(make_env(), lambda reward: 2 * reward)
    model = small(make_env(), replay_buffer_class=Doubling, **options).learn(40)
    assert model.replay_buffer.rewards.any()
    assert_same_parameters(model, small(doubled, **options).learn(40))


def test_a_buffers_own_sample_is_not_ignored_in_silence():
    with pytest.warns(UserWarning, match="override windows"):
        small(Noise(), replay_buffer_class=type("Mine", (SequenceReplayBuffer,), {"sample": lambda *_: None}))


def test_a_callback_that_edits_rewards_and_dones_changes_what_is_learned():
    def relabel(locals_, globals_):
        buffer = locals_["replay_buffer"]
        if buffer.size():
            buffer.rewards[buffer.pos - 1], buffer.dones[buffer.pos - 1], buffer.timeouts[buffer.pos - 1] = 3, 1, 0
        return True

    model = small(Noise(), learning_starts=300, learning_rate=5e-3).learn(700, relabel)
    assert model.ask(np.zeros((1, 3)), [[0.0]]).q_values() == pytest.approx(3, abs=0.4)


def test_calling_a_network_says_what_to_call_instead():
    model, obs = small(Noise()), th.zeros(1, 3)
    for call in (lambda: model.policy(obs), lambda: model.actor(obs), lambda: model.critic(obs, th.zeros(1, 1))):
        with pytest.raises(TypeError, match=r"predict.*controller.*ask"):
            call()


def test_a_batch_that_cannot_fit_is_refused_at_once_with_the_estimate(monkeypatch):
    available = type("Memory", (), {"available": 8e9})
    monkeypatch.setattr("psutil.virtual_memory", lambda: available)
    with pytest.raises(ValueError, match=r"batch_size would need about \d+\.\dGB.*times smaller"):
        NeuroFlow("MlpPolicy", "Pendulum-v1", batch_size=1e6, device="cpu")
