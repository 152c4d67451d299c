"""Learning from logs, going live, and running a plant."""

import copy
import csv
from pathlib import Path

import gymnasium as gym
import minari
import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.logger import configure

from benchmarks.tank import PI, Tank, figures, play
from sb3_neuroflow import Ensemble, NeuroFlow, inspection, offline
from sb3_neuroflow.cli import main
from sb3_neuroflow.learning import learner
from sb3_neuroflow.logs import read_episodes
from tests.helpers import (
    Counter,
    Noise,
    assert_same_parameters,
    assert_windows_are_true,
    counters,
    on_tape,
    small,
    stir,
)


class Constant:
    def reset(self):
        pass

    def act(self, observation):
        return 0


class Untouchable(Tank):
    def reset(self, **_):
        raise AssertionError("the env was touched")


def tank_log(count):
    return [play(Tank(), PI(), seed) for seed in range(count)]


def counted(*lengths):
    return [play(Counter(100, n, terminates=i % 2 == 1), Constant(), 0) for i, n in enumerate(lengths)]


@pytest.fixture(scope="module")
def from_the_loop():
    model = NeuroFlow("MlpPolicy", Untouchable(), smoothness=1, seed=0)
    model.add_episodes(tank_log(20))
    return model.learn_offline(3000)


def test_a_policy_from_logs_does_as_well_as_the_loop_and_moves_no_more(from_the_loop):
    (error, movement), (loops_error, loops_movement) = (
        figures(Tank(), x, range(9000, 9006)) for x in (from_the_loop.controller(), PI())
    )
    assert error < 1.1 * loops_error and movement < 1.2 * loops_movement
    assert from_the_loop.num_timesteps == 0


def test_going_live_explores_gently(from_the_loop):
    model = copy.deepcopy(from_the_loop)
    model.set_env(Tank())
    model.learn(300, reset_num_timesteps=False)
    live = model.replay_buffer.actions[6000:, 0, 0] * 50
    assert len(live) == 300 and 0.5 < np.abs(np.diff(live)).mean() < 4  # random actions would move 33% a step


def test_taking_over_a_running_plant_causes_no_bump(from_the_loop):
    episode, controller = play(Tank(), PI(), 77), from_the_loop.controller()
    for step in (90, 190, 290):
        controller.reset()
        action = controller.act(episode["observations"][step], previous_action=episode["actions"][step - 1])
        assert abs(action - episode["actions"][step]) < 10


def highest_surprise(controller, fault, seed):
    env, highest = Tank(), 0
    observation, _ = env.reset(seed=seed)
    controller.reset()
    assert controller.surprise == 0
    for step in range(150):
        env.gain /= 2 if (fault, step) == ("weak heater", 90) else 1
        following = env.step(controller.act(observation))[0]
        observation[:] = (observation if fault == "stuck sensor" and step >= 90 else following)[0], following[1]
        highest = max(highest, controller.surprise if step % 5 == 4 else 0)
    return highest


@pytest.mark.parametrize("as_ensemble", [False, True])
def test_surprise_rises_only_on_a_faulty_plant(from_the_loop, as_ensemble):
    controller = (Ensemble([from_the_loop] * 2) if as_ensemble else from_the_loop).controller()
    healthy, stuck, weak = (
        [highest_surprise(controller, fault, seed) for seed in range(9001, 9005)]
        for fault in (None, "stuck sensor", "weak heater")
    )
    assert min(healthy) > 0.1 and max(healthy) < controller.SURPRISING < min(stuck)
    # A weak heater always shows, but does not raise an alarm on every tank.
    assert min(weak) > 2 * max(healthy) and max(weak) > controller.SURPRISING


def test_surprise_is_kept_apart_for_each_env_and_needs_training(from_the_loop):
    controller = from_the_loop.controller()
    for step in range(30):
        controller.reset([False, step == 29])
        controller.act(np.float32([[30, 60], [30, 60]]))
    assert controller.surprise[0] > controller.SURPRISING and controller.surprise[1] == 0
    with pytest.raises(ValueError, match="Train it first"):
        _ = small(Noise()).controller().surprise


def test_a_discrete_policy_improves_on_its_logs():
    rng = np.random.default_rng(0)
    seen, guessed = rng.integers(3, size=(2, 6001))
    actions = np.where(rng.random(6001) < 0.15, (seen + 1) % 3, guessed)[:-1]  # the likeliest choice is wrong
    episode = dict(observations=seen, actions=actions, rewards=actions == seen[:-1], terminations=np.zeros(6000))
    model = NeuroFlow.from_episodes("MlpPolicy", [episode], spaces.Discrete(3), spaces.Discrete(3), gamma=0, seed=0)
    controller = model.learn_offline(600).controller()
    assert [controller.act(x) for x in (0, 1, 2, 1)] == [0, 1, 2, 1]


def test_logs_are_never_overwritten_and_keep_half_of_the_batches():
    model = small(counters(9, 5), buffer_size=40, gradient_steps=0).learn(30)
    model.add_episodes(counted(7, 3))
    model.learn_offline(1).learn(100, reset_num_timesteps=False)
    model.add_episodes(counted(4))
    buffer = model.learn(10, reset_num_timesteps=False).replay_buffer
    model.save_replay_buffer("buffer")
    loaded = small(counters(9), buffer_size=100)
    loaded.load_replay_buffer("buffer")
    for each in (buffer, loaded.replay_buffer):
        assert_windows_are_true(each)
        assert each.observations.reshape(-1, 3)[:14, 2].tolist() == [*range(7), *range(3), *range(4)]
        assert (each.logged, each.sequences.count) == (14, 54)
        assert each.dones.ravel()[:14].sum() == 3 and each.timeouts.ravel()[:14].sum() == 2
        rows = each.sequences.draw(np.linspace(0, 1, 10_000, endpoint=False))
        assert (rows < 14).mean() == pytest.approx(0.5, abs=0.01) and len(set(rows)) == 54


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(actions=np.r_[np.zeros(7), 101, np.zeros(292)]), r"row 7 of episode 1, the action \[101.0\] is outside"),
        (dict(observations=np.zeros((300, 2))), "must be 301 rows of 2"),
        (dict(rewards=np.r_[0, np.nan, np.zeros(298)]), "row 1 of episode 1, the rewards .* not finite"),
        (dict(terminations=np.arange(300) == 5), "row 5 of episode 1.*steps follow it"),
        (dict(actions=None), "Episode 1 has no 'actions'"),
    ],
)
def test_a_faulty_episode_is_named_and_nothing_is_added(change, message):
    model, (first, second) = small(Tank()), tank_log(2)
    with pytest.raises(ValueError, match=message):
        model.add_episodes([first, second | change])
    assert model.replay_buffer.size() == 0
    with pytest.raises(ValueError, match="Call add_episodes"):
        model.learn_offline(1)


def test_an_action_outside_its_bounds_names_its_row_of_the_file():
    Path("log.csv").write_text("title\nx,y,u\n1,1,5\n\n2,1,150\n3,1,5\n")
    with pytest.raises(ValueError, match=r"In row 5, the action \[150.0\] is outside"):
        small(Tank()).add_episodes(read_episodes("log.csv", ["x", "y"], "u", "x"))


def test_with_no_env_the_fit_is_reported_and_callbacks_run(capsys):
    model = NeuroFlow.from_episodes("MlpPolicy", tank_log(2), Tank.action_space, held_out=0.25, seed=0)
    assert (model.get_env(), model.replay_buffer.size()) == (None, 450)
    model.set_logger(configure(".", ["csv"]))
    model.learn_offline(200, CheckpointCallback(100, "."), log_interval=100, progress_bar=True)
    first, second = csv.DictReader(Path("progress.csv").read_text().splitlines())
    assert float(second["held_out/action_error"]) == model.fit_to()["action_error"]
    assert (first["train/n_updates"], "200/200" in capsys.readouterr().err) == ("100", True)
    episode, controller = tank_log(3)[2], model.controller()
    previous = [None, *episode["actions"][:-1]]
    acted = [controller.act(*pair) for pair in zip(episode["observations"], previous, strict=False)]
    assert model.fit_to([episode])["action_error"] == pytest.approx(
        np.abs(acted - episode["actions"]).mean() / 100, 1e-3
    )
    with pytest.warns(UserWarning, match="learned from logs, which a checkpoint does not hold"):
        NeuroFlow.load("rl_model_200_steps", Tank()).learn(5)
    model.set_env(Tank())
    assert model.learn(5).replay_buffer.size() == 455


def test_learn_does_not_act_on_logs_that_it_has_not_learned_from(monkeypatch):
    monkeypatch.setattr(offline, "UPDATES_BEFORE_GOING_LIVE", 7)
    model = small(Tank())
    model.add_episodes(tank_log(1))
    assert model.learn(3)._n_updates == 7


def test_a_minari_dataset_brings_its_spaces(monkeypatch, tmp_path):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    episodes = [play(gym.make("CartPole-v1"), Constant(), seed) for seed in range(3)]
    buffers = [EpisodeBuffer(id=i, **episode) for i, episode in enumerate(episodes)]
    with pytest.warns(UserWarning):
        dataset = minari.create_dataset_from_buffers("pole-v0", buffers, "CartPole-v1")
    model = NeuroFlow.from_episodes("MlpPolicy", dataset, held_out=0)
    expected = np.concatenate([episode["observations"][:-1] for episode in episodes])
    np.testing.assert_array_equal(model.replay_buffer.observations[:, 0], expected)
    main(["train-offline", "pole-v0", "--minari", "-n", "2", "-params", "gamma:0.5"])
    assert (NeuroFlow.load("offline").action_space, NeuroFlow.load("offline").gamma) == (spaces.Discrete(2), 0.5)


def test_the_names_of_the_signals_reach_the_pictures():
    table = pd.DataFrame(np.random.default_rng(0).random((40, 3)), columns=["temp", "set point", "heater"])
    model = small(Tank(), smoothness=1)
    model.add_episodes(read_episodes(table, ["temp", "set point"], "heater", "temp"))
    model.save("model")
    loaded = NeuroFlow.load("model")
    assert inspection.wiring(loaded)["input"].values[:4].tolist() == [
        "temp",
        "set point",
        "previous heater",
        "change in temp",
    ]
    assert inspection.episode(loaded, Tank(), max_steps=3)["action_entry"].values.tolist() == ["heater"]
    with pytest.raises(ValueError, match="Keep to that order"):
        model.add_episodes(read_episodes(table, ["set point", "temp"], "heater", "temp"))


@pytest.mark.parametrize("env", [Tank(), Counter()])
def test_the_offline_terms_run_on_the_tape_as_on_torch(env):
    models = [small(env, smoothness=1, learning_rate=1e-4, compile=mode) for mode in (True, False)]
    for model in models:
        model.add_episodes(tank_log(1) if isinstance(env, Tank) else counted(30, 20))
        model.learn_offline(4).learn(2)
    assert on_tape(models[0])
    assert_same_parameters(*models, atol=3e-5, rtol=2e-3)


def test_a_level_follows_the_executed_action_and_the_actor_acts_from_there():
    model = small(Tank(), smoothness=1)
    model.actor.unpack(model.actor.flat.data)["dense1"].zero_()
    controller, level = model.controller(), 80
    for executed in (80, 20, 20, 100):
        level += (executed - level) / 25
        assert controller.act([30, 50], [executed]) == pytest.approx(50 + 0.99 * (level - 50), abs=1e-3)


class Limited(gym.Wrapper):
    def step(self, action):
        *outcome, _ = super().step(executed := np.clip(action, 10, 30))
        return *outcome, {"executed_action": executed}


def test_an_override_is_stored_and_is_the_next_previous_action():
    model = stir(small(Limited(Tank()), learning_starts=0, gradient_steps=0)).learn(30)
    buffer, controller = model.replay_buffer, model.controller()
    executed = model.policy.unscale_action(buffer.actions[:, 0])
    assert executed.min() == pytest.approx(10) and executed.max() == pytest.approx(30)
    for step in range(29):
        controller.act(buffer.observations[step, 0], executed[step - 1] if step else None)
    np.testing.assert_allclose(buffer.states[29], controller._state[:, : model.actor.n_command], atol=1e-5)


def test_the_states_of_a_large_log_are_computed_again_as_the_weights_change(monkeypatch):
    monkeypatch.setattr(learner, "LARGE_LOG", 500)
    model, log = small(Tank(), batch_size=1, sequence_length=1, learning_rate=0.01), tank_log(2)
    model.add_episodes(log)
    before = model.learn_offline(256).replay_buffer.states.copy()
    model.learning_rate = 0
    model.learn_offline(1).policy.averaged_actor.overwrite(model.actor)
    expected = model.ask(log[0]["observations"][:299], log[0]["actions"][:299]).command
    np.testing.assert_allclose(model.replay_buffer.states[1:300, 0], expected, atol=1e-4)
    assert np.abs(before[1:300, 0] - expected.numpy()).max() > 0.01
