import pickle

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from sb3_neuroflow import NeuroFlow
from sb3_neuroflow.replay import SequenceReplayBuffer
from sb3_neuroflow.replay.priorities import FLOOR, Priorities
from tests.helpers import IMAGE, Counter, Noise, assert_windows_are_true, counters, small

ENDINGS = st.sampled_from(["goes on"] * 5 + ["terminates", "times out", "jumps"])
EVENTS = st.one_of(*[st.lists(ENDINGS, min_size=4, max_size=4)] * 5, st.just("reload"), st.integers(1, 4))


class ListModel:
    """Every step ever added, in a plain list. An observation is a number that is never used twice."""

    def __init__(self, buffer):
        self.steps, self.kept, self.numbers = [], 0, iter(range(1, 10**6))
        self.restart(buffer.n_envs)

    def restart(self, n_envs):
        self.now, self.last = [next(self.numbers) for _ in range(n_envs)], [None] * n_envs

    def add(self, buffer, endings):
        new = []
        for env, ending in enumerate(endings[: buffer.n_envs]):
            step = dict(
                obs=self.now[env], next_obs=next(self.numbers), ending=ending, before=self.last[env], after=None
            )
            if self.last[env] is not None:
                self.last[env]["after"] = step
            self.now[env], self.last[env] = step["next_obs"] if ending == "goes on" else next(self.numbers), step
            new.append(step)
        obs, next_obs = (np.float32([[step[key]] for step in new]) for key in ("obs", "next_obs"))
        done = np.array([step["ending"] in ("terminates", "times out") for step in new])
        infos = [{"TimeLimit.truncated": step["ending"] == "times out"} for step in new]
        buffer.add(obs, next_obs, obs.astype(int) % 7, -obs[:, 0], done, infos)
        self.steps += new
        self.kept = min(self.kept + len(new), buffer.capacity)

    @staticmethod
    def window(step, length):
        """Each row's (observation, is_step)."""
        rows = []
        while len(rows) < length:
            rows.append((step["obs"], 1))
            if step["after"] is None:
                rows += [(step["next_obs"], 0)] * length
            elif step["ending"] != "goes on":
                rows.append((step["next_obs"], 0))
            step = step["after"]
        return rows[:length]


@settings(max_examples=150)
@given(st.integers(1, 30), st.integers(1, 4), st.lists(EVENTS, min_size=10, max_size=60), st.integers(2, 9))
def test_the_buffer_agrees_with_a_list_model(size, n_envs, events, length):
    buffer = SequenceReplayBuffer(size, spaces.Box(0, np.inf, (1,)), spaces.Discrete(7), n_envs=n_envs)
    model = ListModel(buffer)
    for event in events:
        if event == "reload":
            buffer = pickle.loads(pickle.dumps(buffer))
        elif isinstance(event, int):
            if event != buffer.n_envs:
                model.restart(event)
            buffer.adapt(event, size)
        else:
            model.add(buffer, event)
        assert buffer.sequences.count == model.kept
        if not model.kept:
            continue
        windows, _ = buffer.windows(buffer.sequences.latest(model.kept), length)
        for i, step in enumerate(model.steps[-model.kept :]):
            rows = zip(windows.observations["obs"][:, i, 0], windows.is_step[:, i], strict=True)
            assert list(rows) == model.window(step, length)
            assert (windows.actions[1, i, 0], windows.signals[0, i, 0]) == (step["obs"] % 7, -step["obs"])
            assert windows.survives[0, i] == (step["ending"] != "terminates")
            continued = step["before"] is not None and step["before"]["ending"] == "goes on"
            assert windows.has_past[0, i] == continued
            assert not continued or windows.actions[0, i, 0] == step["before"]["obs"] % 7


def test_nothing_crosses_an_env_an_episode_or_the_write_position():
    model = small(counters(5, 9, 200), buffer_size=60).learn(501)
    assert model.replay_buffer.full
    assert_windows_are_true(model.replay_buffer)
    assert model.replay_buffer.timeouts.any()


@pytest.mark.parametrize("burn_in", [0, 3])
def test_stored_states_are_those_from_before_each_step(burn_in):
    model = small(Counter(length=11), learning_rate=0.0, learning_starts=40, gradient_steps=0, burn_in=burn_in).learn(
        44
    )
    model.train(20)  # fits the statistics, so the states must be computed afresh
    buffer, controller = model.replay_buffer, model.controller(track_values=True)
    for t in range(44):
        controller.reset(t % 11 == 0)
        controller.act(buffer.observations[t], previous_action=buffer.actions[t - 1] if t % 11 else None)
        if (t + 1) % 11:
            expected = model.policy.state_layout.split(controller._state).actor
            np.testing.assert_allclose(buffer.states[t + 1], expected, atol=1e-5)
    assert not buffer.states[::11].any()


@pytest.mark.parametrize("capacity", [12, 100])
def test_a_window_knows_the_observation_before_it_unless_that_is_gone(capacity):
    buffer = small(counters(5, 7), buffer_size=capacity, learning_starts=100).learn(40).replay_buffer
    for n_envs, larger in ((2, capacity), (3, 150)):
        buffer.adapt(n_envs, larger)
        windows, _ = buffer.windows(buffer.sequences.latest(40), 1, ["obs"])
        now, before = windows.observations["obs"][0], windows.earlier["obs"][0]
        known = (now[:, 2] > 0) & (np.arange(len(now)) >= 2)
        np.testing.assert_array_equal(now - before, known[:, None] * [0, 0, 1])


def test_a_long_window_moves_on_to_the_start_of_an_episode_that_it_holds():
    sequences = small(Counter(length=10), learning_starts=100).learn(35).replay_buffer.sequences
    assert sequences.onto_episode_starts(np.array([0, 3, 8, 10, 19, 33]), 4).tolist() == [0, 3, 10, 10, 20, 33]


def test_demonstrations_get_states_and_can_be_learned_from():
    teacher = small(Counter(length=150), learning_starts=300).learn(300).replay_buffer
    model = small(Counter(length=150), learning_rate=0.0)
    steps = teacher.observations, teacher.next_observations, teacher.actions, teacher.rewards, teacher.dones
    model.replay_buffer.extend(*steps, [[{}]] * 300)
    model.train(1)
    expected = model.ask(teacher.observations[:150, 0], teacher.actions[:150, 0]).command[:-1]
    np.testing.assert_allclose(model.replay_buffer.states[1:150, 0, : model.actor.n_command], expected, atol=1e-5)
    assert_windows_are_true(model.replay_buffer)


def test_bad_demonstrations_are_refused_and_not_stored():
    buffer, obs = small(Noise()).replay_buffer, np.zeros((1, 3))
    with pytest.raises(ValueError, match="scale_action"):
        buffer.add(obs, obs, np.array([[2.0]]), np.zeros(1), np.zeros(1), [{}])
    with pytest.raises(ValueError, match="reward of env 0"):
        buffer.add(obs, obs, np.zeros((1, 1)), np.array([np.nan]), np.zeros(1), [{}])
    assert buffer.size() == 0


def test_sample_gives_sb3_transitions():
    samples = small(Counter(length=5, terminates=True), learning_starts=50).learn(40).replay_buffer.sample(64)
    np.testing.assert_array_equal(samples.next_observations - samples.observations, [[0, 0, 1]] * 64)
    np.testing.assert_array_equal(samples.dones[:, 0], samples.rewards[:, 0] == 5)


def table_bytes(buffer):
    return sum(
        column.nbytes for table in (buffer.sequences.steps, buffer.sequences.ends) for column in table.columns.values()
    )


def test_memory_is_taken_as_it_fills_and_then_stays_flat():
    model = small(Noise(), buffer_size=2000, gradient_steps=0)
    sizes = [table_bytes(model.replay_buffer)]
    for steps in (100, 1900, 4000):
        sizes.append(table_bytes(model.learn(steps, reset_num_timesteps=False).replay_buffer))
    assert 0 == sizes[0] < 3 * sizes[1] < sizes[2] == sizes[3]
    assert 1e6 * NeuroFlow("MlpPolicy", "Pendulum-v1").replay_buffer.sequences.steps.row_bytes <= 390e6


def test_a_file_holds_filled_rows_only_and_images_once_as_bytes(tmp_path):
    small(Noise(IMAGE, length=50), buffer_size=100_000, gradient_steps=0).learn(200).save_replay_buffer("buffer")
    assert (tmp_path / "buffer.pkl").stat().st_size < 1.2 * 200 * 36 * 36


def test_a_buffer_larger_than_memory_is_told_at_once():
    with pytest.warns(UserWarning, match=r"would need \d+\.\d+GB of memory, hidden states included"):
        model = small(Noise(IMAGE), buffer_size=1e9)
    with pytest.raises(ValueError, match="Use a buffer_size below"):
        model.learn(1e9)
    assert model.learn(30).num_timesteps == 30  # a run that fits goes ahead


@pytest.mark.parametrize("exponent", [0.0, 0.6, 1.0])
def test_sampling_frequencies_match_the_priorities(exponent):
    sequences = small(Counter(), buffer_size=37, gradient_steps=0).learn(50).replay_buffer.sequences
    rng, priorities = np.random.default_rng(0), Priorities(sequences)
    priorities.sample(rng.random(1), 0.3, 1.0)
    errors = rng.exponential(size=37).astype(np.float32)
    priorities.update(np.arange(37), errors)
    rows, weights = priorities.sample(rng.random(100_000), exponent, 0.5)
    chances = (errors.astype(float) + 0.3 * errors.mean() + FLOOR) ** exponent
    chances /= chances.sum()
    assert stats.chisquare(np.bincount(rows, minlength=37), 100_000 * chances).pvalue > 0.001
    np.testing.assert_allclose(weights, chances[rows] ** -0.5 / (chances[rows] ** -0.5).mean(), rtol=1e-4)
