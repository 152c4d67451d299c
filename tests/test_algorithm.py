import os
import signal
import warnings

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3.common import callbacks
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    SubprocVecEnv,
    VecFrameStack,
    VecMonitor,
    VecNormalize,
    VecVideoRecorder,
)

from benchmarks.tasks import Recall
from sb3_neuroflow import NeuroFlow
from sb3_neuroflow.evaluation import score
from tests.helpers import Counter, Noise, assert_same_parameters, assert_windows_are_true, observations, small, stir


class Amnesic:
    def __init__(self, model):
        self.model = model

    def predict(self, observation, state, episode_start, deterministic):
        return self.model.predict(observation, None, np.ones(len(observation), bool), deterministic)


def test_a_cue_is_recalled_ten_steps_later_and_only_with_the_state():
    model, env = NeuroFlow("MlpLiquidPolicy", Recall(), seed=0, device="cpu").learn(3000), DummyVecEnv([Recall] * 20)
    assert score(model, env, 200, seed=0).mean == 1
    assert score(Amnesic(model), env, 200, seed=0).mean == pytest.approx(0.5, abs=0.12)


@pytest.mark.parametrize("env", ["Pendulum-v1", "CartPole-v1"])
def test_one_seed_gives_one_result_whatever_else_runs(env):
    def meddle(locals_, globals_):
        locals_["self"].predict(observations(locals_["self"].observation_space, 3), episode_start=True)
        return True

    first, same, other = small(env).learn(80), small(env).learn(80, meddle), small(env, seed=1).learn(80)
    assert_same_parameters(first, same)
    assert not th.equal(first.actor.flat, other.actor.flat)


@pytest.mark.parametrize("sequence_length", [1, 8, 64])
@pytest.mark.parametrize("episode_length", [1, 5, 200])
def test_any_window_trains_on_any_episode(sequence_length, episode_length):
    model = small(Noise(length=episode_length), sequence_length=sequence_length, learning_starts=0)
    before = model.critic.flat.clone()
    assert model.learn(30)._n_updates == 30
    assert model.critic.flat.isfinite().all() and not th.equal(model.critic.flat, before)


def test_episode_start_resets_only_its_env():
    model = stir(small(Noise()))
    first, second = observations(model.observation_space, 2, 3)
    _, state = model.predict(first, deterministic=True)
    given = state[0].copy()
    mixed = model.predict(second, state, np.array([False, True, False]), deterministic=True)[1][0]
    going_on, afresh = (model.predict(second, start, deterministic=True)[1][0] for start in (state, None))
    np.testing.assert_array_equal(mixed, [going_on[0], afresh[1], going_on[2]])
    assert (going_on != afresh).any(1).all()
    np.testing.assert_array_equal(state[0], given)


def test_dropping_the_state_warns_once():
    model, obs, state = small(Noise()), np.zeros(3), None
    for t in range(20):  # correct use: any warning would be an error here
        _, state = model.predict(obs, None if t % 2 else state)
    for _ in range(20):
        model.predict(obs, episode_start=np.array([True]))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(20):
            model.predict(obs)
    assert ["controller()" in str(warning.message) and warning.filename for warning in caught] == [__file__]


def test_the_controller_equals_predict_and_accepts_an_override():
    model, state = stir(small(Noise())), None
    controller = model.controller()
    for obs in observations(model.observation_space, 5):
        action, state = model.predict(obs, state, deterministic=True)
        np.testing.assert_array_equal(controller.act(obs), action)
    state[0][:, model.actor.n_command] = 0.5  # the features of the action 1.0
    np.testing.assert_allclose(
        controller.act(obs, previous_action=[1.0]), model.predict(obs, state, deterministic=True)[0]
    )
    controller.reset()
    state[0][:] = 0
    state[0][:, model.actor.n_command] = 0.5
    taking_over = controller.act(obs, previous_action=[1.0])
    assert taking_over == model.predict(obs, state, deterministic=True)[0] != model.predict(obs, deterministic=True)[0]
    with pytest.raises(ValueError, match="reset"):
        controller.act(np.stack([obs, obs]))


def interrupt_at(step):
    def callback(locals_, globals_):
        if locals_["self"].num_timesteps == step:
            raise KeyboardInterrupt
        return True

    return callback


def cut_by_ctrl_c(model):
    with pytest.raises(KeyboardInterrupt):
        model.learn(50, interrupt_at(38))


CUTS = {
    "a second learn": lambda model: model.learn(37).learn(0),
    "set_env": lambda model: model.learn(37).set_env(Counter()),
    "a buffer load": lambda model: (
        small(Counter()).learn(37).save_replay_buffer("b"),
        model.learn(5).load_replay_buffer("b"),
    ),
    "a callback stop": lambda model: model.learn(50, lambda locals_, _: locals_["self"].num_timesteps < 37),
    "ctrl-c": cut_by_ctrl_c,
}


@pytest.mark.parametrize("cut", CUTS)
def test_a_cut_joins_no_episodes_and_is_no_terminal_state(cut):
    model = small(Counter())
    CUTS[cut](model)
    model.save("model")
    buffer = model.learn(37, reset_num_timesteps=False).replay_buffer
    assert buffer.size() == 74
    assert_windows_are_true(buffer)
    assert not buffer.dones.any()
    assert buffer.windows(np.arange(74), 2)[0].survives.all()


def test_a_real_ctrl_c_waits_for_the_row_to_be_written(monkeypatch):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
    model = small(Counter()).learn(25)
    add = model.replay_buffer.add
    monkeypatch.setattr(model.replay_buffer, "add", lambda *row: (os.kill(os.getpid(), signal.SIGINT), add(*row)))
    with pytest.raises(KeyboardInterrupt):
        model.learn(10, reset_num_timesteps=False)
    assert model.replay_buffer.size() == model.num_timesteps == 26
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


class Faulty(gym.Wrapper):
    def __init__(self, env, what, value):
        super().__init__(env)
        self.what, self.value, self.steps = what, value, 0

    def step(self, action):
        observation, reward, *rest = super().step(action)
        self.steps += 1
        if self.steps == 15 and self.what == "reward":
            reward = self.value
        elif self.steps == 15:
            observation[1] = self.value
        return observation, reward, *rest


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("wrap", "length"), [(lambda env: env, 15), (lambda env: env, 100), (VecNormalize, 100)])
@pytest.mark.parametrize(("what", "value"), [("observation", np.nan), ("observation", np.inf), ("reward", np.nan)])
def test_a_non_finite_value_is_named_and_never_stored_or_saved(wrap, length, what, value):
    model = small(wrap(DummyVecEnv([lambda: Noise(length=length), lambda: Faulty(Noise(length=length), what, value)])))
    with pytest.raises(ValueError, match=f"{what} of env 1 at step 30 is not finite"):
        model.learn(100)
    assert model.replay_buffer.size() == 14
    model.save("model")
    assert all(tensor.isfinite().all() for tensor in NeuroFlow.load("model").policy.state_dict().values())


def test_divergence_is_a_value_error_that_spoils_no_weight():
    with pytest.raises(ValueError, match=r"learning_rate is 10\.0 at step 0"):
        small(Noise(), learning_rate=10).learn(50)
    model = small(Noise()).learn(30)
    model.critic.flat.data *= 1e30
    with pytest.raises(ValueError, match="diverged at step 30"):
        model.train(1)
    assert model.actor.flat.isfinite().all() and model.critic.flat.isfinite().all()


def test_units_do_not_matter():
    def rescaled(factor):
        env = gym.wrappers.TransformObservation(
            Noise(), lambda obs: obs * factor, gym.spaces.Box(-factor, factor, (3,))
        )
        model = small(gym.wrappers.TransformReward(env, lambda reward: reward * factor), learning_starts=50).learn(50)
        model.train(1)  # so that no action is chosen before there are statistics
        return model.learn(20, reset_num_timesteps=False)

    reference = rescaled(1)
    for factor in (2.0**-20, 2.0**20):
        th.testing.assert_close(rescaled(factor).actor.flat, reference.actor.flat, atol=1e-4, rtol=0)


def test_constant_entries_and_zero_rewards_that_wake_up_later_do_no_harm():
    env = Counter(length=60)  # its episode number stays 0 for 60 steps
    model = small(
        gym.wrappers.TransformReward(env, lambda reward: 1e-3 * env.episode), ent_coef_learning_rate=0.0
    ).learn(150)
    assert abs(model.logger.name_to_value["train/q_mean"]) < 0.1
    assert model.policy.normalizer.gain0.max() < 10


def test_updates_logs_and_separate_schedules():
    env = make_vec_env("Pendulum-v1", 4)
    model = small(
        env,
        learning_rate=0.0,
        critic_learning_rate=lambda left: 1e-3 * left,
        ent_coef_learning_rate="0",
        ent_coef="auto_0.7",
    )
    actor, critic = model.actor.flat.clone(), model.critic.flat.clone()
    model.learn(100, lambda locals_, _: locals_["self"].num_timesteps <= 80)
    logged = {name.removeprefix("train/"): value for name, value in model.logger.name_to_value.items()}
    assert th.equal(model.actor.flat, actor) and not th.equal(model.critic.flat, critic)
    assert logged["n_updates"] == 60  # one for each transition after the warm-up
    assert [logged[name] for name in ("critic_learning_rate", "ent_coef", "target_entropy")] == pytest.approx(
        [2e-4, 0.7, -0.5], rel=1e-4
    )
    assert logged.keys() >= {"actor_loss", "critic_loss", "ent_coef_loss", "entropy", "q_mean"}


def test_targets_move_by_tau_at_each_interval():
    model = small(Noise(), tau=0.25, target_update_interval=2).learn(21)
    before = model.critic_target.flat.clone()
    model.train(1)
    assert th.equal(model.critic_target.flat, before)
    model.train(1)
    th.testing.assert_close(model.critic_target.flat, 0.75 * before + 0.25 * model.critic.flat)


def test_the_noisy_action_is_the_one_executed_and_fed_back():
    executed = []
    model = small(Noise(length=50), action_noise=NormalActionNoise(np.full(1, 5.0), np.zeros(1)))
    model.learn(30, lambda locals_, _: executed.append(locals_["actions"].item()) or True)
    assert set(executed) == {2.0}
    assert (model.replay_buffer.windows(np.arange(1, 30), 1)[0].actions == 1).all()


def test_training_by_episode():
    model = small(Noise(length=7), train_freq=[1, "episode"], learning_starts=0).learn(20)
    assert (model.num_timesteps, model._n_updates) == (21, 21)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda: make_vec_env("Pendulum-v1", 2, vec_env_cls=SubprocVecEnv),
        lambda: VecNormalize(VecFrameStack(make_vec_env("CartPole-v1", 2), 3)),
        lambda: VecFrameStack(VecNormalize(make_vec_env("CartPole-v1", 2), norm_obs=False), 3),
        lambda: VecMonitor(DummyVecEnv([Noise] * 2)),
    ],
)
def test_vec_envs(wrap):
    env = wrap()
    assert small(env).learn(60)._n_updates == 40
    env.close()


@pytest.mark.filterwarnings("ignore")
def test_stock_callbacks_tensorboard_and_video(tmp_path):
    env = VecVideoRecorder(make_vec_env("CartPole-v1"), "videos", lambda step: step == 0, video_length=5)
    stop = callbacks.StopTrainingOnNoModelImprovement(100)
    stock = [
        callbacks.EvalCallback(
            make_vec_env("CartPole-v1", 3), eval_freq=30, best_model_save_path=".", callback_after_eval=stop
        ),
        callbacks.CheckpointCallback(40, ".", save_replay_buffer=True),
        callbacks.StopTrainingOnMaxEpisodes(8),
    ]
    model = small(env, tensorboard_log="board").learn(10_000, stock, progress_bar=True)
    env.close()
    assert model.replay_buffer.dones.sum() == 8
    resumed = NeuroFlow.load("rl_model_40_steps", make_vec_env("CartPole-v1"), force_reset=False)
    resumed.load_replay_buffer("rl_model_replay_buffer_40_steps")
    assert resumed.learn(5, reset_num_timesteps=False).replay_buffer.size() == 44
    assert all(
        any(tmp_path.glob(pattern)) for pattern in ("best_model.zip", "videos/*.mp4", "board/NeuroFlow_1/events*")
    )
    early = callbacks.EvalCallback(
        make_vec_env("CartPole-v1"), callbacks.StopTrainingOnRewardThreshold(5), eval_freq=30
    )
    assert small("CartPole-v1").learn(1000, early).num_timesteps == 30


def far_from_zero():
    return gym.wrappers.TransformObservation(Noise(), lambda obs: obs + 1000, gym.spaces.Box(990, 1010, (3,)))


def test_under_vec_normalize_raw_values_are_stored_and_statistics_are_embedded():
    env = VecNormalize(DummyVecEnv([far_from_zero]), clip_obs=1.5, clip_reward=0.1)
    model = stir(small(env).learn(80))
    assert model.replay_buffer.observations.min() > 990 and model.replay_buffer.rewards.max() > 1
    model.save("model")
    raw = observations(env.observation_space, 6) / 5 + 800
    expected = model.predict(env.normalize_obs(raw), deterministic=True)[0]
    loaded = NeuroFlow.load("model", device="cpu")
    np.testing.assert_array_equal(loaded.predict(env.normalize_obs(raw), deterministic=True)[0], expected)
    np.testing.assert_allclose(loaded.controller().act(raw), expected, atol=1e-3)
    fresh = VecNormalize(DummyVecEnv([far_from_zero]))
    NeuroFlow.load("model", fresh).learn(1)
    assert fresh.obs_rms.count > 80


def test_the_callers_thread_count_is_restored():
    th.set_num_threads(2)
    during = set()
    small(Noise()).learn(22, lambda *_: during.add(th.get_num_threads()) or True)
    assert (during, th.get_num_threads()) == ({1}, 2)
    th.set_num_threads(1)


def test_bursts_hold_a_random_action_for_ten_steps_on_average():
    env = Noise(length=2000)
    model = small(env, burst_probability=0.02, learning_starts=0, gradient_steps=0).learn(5000)
    held = np.flatnonzero(np.diff(model.replay_buffer.actions.ravel()) == 0)
    bursts = 1 + np.count_nonzero(np.diff(held) > 1)  # of two steps or more, which hold 10 times on average
    assert len(held) / bursts == pytest.approx(10, rel=0.25)
    assert bursts == pytest.approx(0.9 * 0.02 * (5000 - len(held)), rel=0.25)


def test_bursts_respect_action_masks():
    model = small(Recall(choices=3, masked=True), burst_probability=0.5).learn(300)  # the env refuses illegal actions
    assert model._n_updates == 280


@pytest.mark.parametrize(("joints", "steps", "held"), [(1, 1000, 0.95), (3, 1500, 0.95), (6, 3000, 0), (17, 5000, 0)])
def test_the_warm_up_grows_with_the_joints_and_holds_only_a_few(joints, steps, held):
    model = NeuroFlow("MlpPolicy", Noise(action_space=gym.spaces.Box(-1, 1, (joints,)), length=1000), seed=0)
    assert model.learning_starts == steps
    model.learning_starts = 800
    actions = model.learn(800).replay_buffer.actions[400:, 0, 0]
    assert np.mean(actions[1:] == actions[:-1]) == pytest.approx(held, abs=0.04)
