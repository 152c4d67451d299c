import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.her import GoalSelectionStrategy

from sb3_neuroflow import NeuroFlow
from sb3_neuroflow.evaluation import score
from tests.helpers import Noise, small, stir

GOAL = spaces.Box(-1e6, 1e6, (1,))


class Path(gym.Env):
    """Step t of episode e achieves 100 e + t, and an episode has 6 steps."""

    observation_space = spaces.Dict(observation=GOAL, achieved_goal=GOAL, desired_goal=GOAL)
    action_space = spaces.Box(-1, 1, (1,))
    episode = 0

    def _observe(self):
        here = np.float32([100 * self.episode + self.t])
        return dict(observation=here, achieved_goal=here, desired_goal=np.float32([-1]))

    def reset(self, *, seed=None, options=None):
        self.episode, self.t = self.episode + 1, 0
        return self._observe(), {}

    def step(self, action):
        self.t += 1
        return self._observe(), 0.5, False, self.t == 6, {"bonus": 1000.0 * self.t}

    def compute_reward(self, achieved, desired, infos):
        return (achieved - desired)[:, 0] + [info.get("bonus", 0) for info in infos]


def hindsight(env, **keywords):
    return small(env, "MultiInputPolicy", replay_buffer_class=HerReplayBuffer, replay_buffer_kwargs=keywords)


@pytest.mark.parametrize(
    ("strategy", "goals", "copied"),
    [("future", {3, 4, 5, 6}, False), (GoalSelectionStrategy.FINAL, {6}, True), ("episode", {*range(1, 7)}, False)],
)
def test_a_window_has_one_goal_from_its_episode_and_the_envs_rewards(strategy, goals, copied):
    keywords = dict(goal_selection_strategy=strategy, n_sampled_goal=3, copy_info_dict=copied)
    first = hindsight(make_vec_env(Path, 2), **keywords).learn(36)
    first.save("model")
    first.save_replay_buffer("buffer")
    model = NeuroFlow.load("model", Path())
    model.load_replay_buffer("buffer")
    buffer = model.replay_buffer
    windows, walk = buffer.windows(np.full(2000, 17), 4, ["desired_goal"])  # from step 2 of episode 2
    buffer.imagine(windows, walk, np.random.default_rng(0))
    desired = windows.observations["desired_goal"][..., 0]
    changed = desired[0] != -1
    assert (desired == desired[0]).all() and (windows.earlier["desired_goal"][..., 0] == desired[0]).all()
    assert set(desired[0, changed] - 200) == goals and changed.mean() == pytest.approx(0.75, abs=0.04)
    steps = np.arange(3, 6)[:, None]
    expected = np.where(changed, 200 + steps - desired[0] + 1000 * steps * copied, 0.5)
    np.testing.assert_array_equal(windows.signals[:3, :, 0], expected)
    assert (buffer.observations["desired_goal"] == -1).all() and (buffer.rewards == 0.5).all()


def test_the_goal_sways_the_action_and_never_the_memory():
    model, results = stir(hindsight(Path()).learn(30)), []
    for goal in (100, 300):
        action, state = None, None
        for step in range(3):
            seen = dict(observation=[200 + step], achieved_goal=[200 + step], desired_goal=[goal + step * goal / 100])
            action, state = model.predict(seen, state, deterministic=True)
            state[0][:, model.actor.n_command] = 0  # the previous action
        results.append((action, state[0][:, : model.actor.n_command]))
    assert results[0][0] != results[1][0]
    np.testing.assert_array_equal(results[0][1], results[1][1])


def test_bits_are_flipped():
    model = NeuroFlow("MultiInputPolicy", BitFlippingEnv(6), replay_buffer_class=HerReplayBuffer, seed=0).learn(2200)
    assert score(model, make_vec_env(lambda: BitFlippingEnv(6), 10), 20, 0).mean > -3


def test_what_hindsight_cannot_serve_is_refused():
    with pytest.raises(ValueError, match="needs a Dict observation with 'achieved_goal'"):
        hindsight(Noise())
    with pytest.raises(ValueError, match="needs an env with compute_reward"):
        hindsight(Noise(Path.observation_space))
    with pytest.raises(TypeError, match="Did you mean 'n_sampled_goal'"):
        hindsight(Path(), n_sampled_goals=2)
