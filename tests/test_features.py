"""Action masks, cost limits, irregular time and prioritised replay."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from sb3_contrib.common.wrappers import ActionMasker
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import SubprocVecEnv, VecNormalize

from benchmarks.tasks import Errand, Recall
from sb3_neuroflow import Ensemble, NeuroFlow
from sb3_neuroflow.evaluation import EvalCallback, StopTrainingOnRewardAndCost, evaluate_policy, score
from tests.helpers import Counter, Noise, assert_same_parameters, small, stir


def masked_recall():
    return Recall(delay=4, choices=3, masked=True)  # it raises an error on an illegal action


def test_a_masked_task_that_needs_memory_is_learned_and_evaluated():
    callback = EvalCallback(
        make_vec_env(masked_recall, 3), n_eval_episodes=60, eval_freq=2000, verbose=0, best_model_save_path="."
    )
    model = NeuroFlow("MlpPolicy", masked_recall(), seed=0, device="cpu", learning_starts=500).learn(2000, callback)
    assert callback.last_mean_reward == 1
    for agent in (model, Ensemble.load("best_model")):
        assert evaluate_policy(agent, make_vec_env(masked_recall, 2), 40)[0] == 1


def test_masks_come_through_subprocesses_and_are_required_afterwards():
    env = make_vec_env(lambda: Noise(action_space=spaces.Discrete(5), masked=True), 2, vec_env_cls=SubprocVecEnv)
    small(env).learn(60).save("model")
    env.close()
    model, obs = NeuroFlow.load("model"), np.zeros(3)
    for ask in (model.predict, model.controller().act, Ensemble([model]).controller().act):
        with pytest.raises(ValueError, match="action_masks="):
            ask(obs)
        with pytest.raises(ValueError, match="allows no action"):
            ask(obs, action_masks=np.zeros(5))
        with pytest.raises(ValueError, match="must have shape"):
            ask(obs, action_masks=np.ones(4))
    with pytest.raises(ValueError, match="model has action masks and the env does not"):
        NeuroFlow.load("model", Noise(action_space=spaces.Discrete(5))).learn(1)


@pytest.mark.parametrize("stuck_at", [3, 7])
def test_no_legal_action_is_an_error_unless_the_episode_is_over(stuck_at):
    env = ActionMasker(Noise(action_space=spaces.Discrete(2), length=7), lambda inner: np.full(2, inner.t != stuck_at))
    if stuck_at == 7:
        assert small(env).learn(30)._n_updates == 10
    else:
        with pytest.raises(ValueError, match="env 0 allows no action"):
            small(env).learn(30)


def test_a_cost_limit_is_kept_and_training_stops_once_it_is_good():
    stop = StopTrainingOnRewardAndCost(reward_threshold=8)  # the optimum is 9.13
    env = make_vec_env(gym.spec("Spend-v0").make, 10)
    callback = EvalCallback(env, n_eval_episodes=40, eval_freq=500, callback_after_eval=stop, verbose=0)
    model = NeuroFlow("MlpPolicy", gym.make("Spend-v0"), cost_limit=5, seed=0, device="cpu", train_freq=10).learn(
        15_000, callback
    )
    assert model.num_timesteps < 15_000 and callback.last_mean_cost <= 5
    assert callback.best_mean_reward < 9.5  # evaluations that overspent earned more, and did not count
    assert np.mean(score(model, env, 100, seed=0).costs) <= 5.5


def test_cost_errors():
    with pytest.raises(ValueError, match=r"env 0 gave no info\['cost'\] at step 1"):
        small(Noise(), cost_limit=1).learn(5)
    with pytest.raises(ValueError, match="needs a model with a cost_limit"):
        small(Noise()).learn(5, StopTrainingOnRewardAndCost(0))
    small(Noise()).save("model")
    with pytest.raises(ValueError, match="not added or removed"):
        NeuroFlow.load("model", cost_limit=1)


def timed(times):
    space = spaces.Box(-9, 9, (3,))
    env = Noise(space)
    return gym.wrappers.TransformObservation(
        env, lambda obs: np.float32([*obs[:2], env.np_random.choice(times)]), space
    )


@pytest.mark.parametrize("cell", ["liquid", "cfc"])
def test_an_elapsed_time_of_one_equals_the_ordinary_path(cell):
    models = [small(timed([1]), elapsed_time=entry, policy_kwargs=dict(cell=cell)).learn(60) for entry in (None, 2)]
    assert_same_parameters(*models, atol=1e-6, rtol=1e-4)  # their loops round differently
    np.testing.assert_allclose(*(model.predict(np.ones(3), deterministic=True)[1] for model in models), atol=1e-6)


def test_elapsed_time_is_read_raw_under_vec_normalize():
    env = VecNormalize(make_vec_env(lambda: timed([0, 0.5, 3])))
    model = stir(small(env, elapsed_time=-1).learn(60))
    controller, state = model.controller(), None
    for time in (3, 0.5, 0):
        raw, before = np.float32([1, -1, time]), state
        action, state = model.predict(env.normalize_obs(raw), state, deterministic=True)
        np.testing.assert_allclose(controller.act(raw), action, atol=1e-4)
    np.testing.assert_allclose(state[0][:, :5], before[0][:, :5], atol=1e-5)  # no time passed, so nothing decayed
    with pytest.raises(ValueError, match="negative elapsed time"):
        model.predict(env.normalize_obs(np.float32([0, 0, -0.1])))


def test_a_negative_time_is_an_error():
    with pytest.raises(ValueError, match="negative elapsed time"):
        small(timed([1, -1]), elapsed_time=2).learn(30)
    model = small(Noise(spaces.Dict(x=spaces.Discrete(2), dt=spaces.Box(0, 1, (1,)))), elapsed_time="dt")
    for ask in (model.predict, model.controller().act, Ensemble([model]).predict):
        with pytest.raises(ValueError, match="negative elapsed time"):
            ask(dict(x=0, dt=[-1.0]))


def test_all_four_work_together_across_save_and_resume():
    options = dict(cost_limit=0.1, elapsed_time=-1, prioritized_replay=True, importance_exponent="lin_0.9")
    model = small(Errand(), **options).learn(200)
    model.save("model")
    model.save_replay_buffer("buffer")
    resumed = NeuroFlow.load("model", Errand(), device="cpu")
    resumed.load_replay_buffer("buffer")
    assert resumed.cost_multiplier == model.cost_multiplier and model.cost_multiplier.value > 0
    priorities = [m.replay_buffer.sequences.steps["priority"][:200] for m in (model, resumed)]
    assert np.array_equal(*priorities) and len(set(priorities[0])) > 100
    resumed.learn(50, log_interval=None, reset_num_timesteps=False)
    assert not th.equal(resumed.actor.flat, model.actor.flat)
    assert resumed.logger.name_to_value.keys() >= {"rollout/ep_cost_mean", "train/cost_multiplier"}


class TwoLives(gym.Wrapper):
    """Clips rewards, and reports an end half way through each episode of six steps, as Atari's wrappers do."""

    resumed = None

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        self.resumed = observation if observation[2] == 3 else None
        return observation, min(reward, 1), terminated or self.resumed is not None, truncated, info

    def reset(self, **options):
        return self.env.reset(**options) if self.resumed is None else (self.resumed, {})


def test_a_score_is_the_monitors_whatever_wrappers_make_of_it():
    model, env = small(Counter()), make_vec_env(lambda: Counter(length=6), 2, wrapper_class=TwoLives)
    result = score(model, env, 3, seed=0)
    assert (result.returns, result.lengths) == ([21] * 3, [6] * 3)
    assert result.mean == evaluate_policy(model, env, 4)[0]
