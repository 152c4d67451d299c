"""Learning from the log of a half-trained policy, beside d3rlpy on stacked frames for the same seconds.

d3rlpy pins an older gymnasium than ours, but runs on ours. Install it with:

    pip install --no-deps d3rlpy && pip install gym structlog colorama dataclasses-json scikit-learn h5py
"""

import contextlib
import io
import pickle
import time

import gymnasium as gym
import numpy as np
import rl_zoo3.import_envs  # noqa: F401
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack

import benchmarks.tasks  # noqa: F401
from benchmarks import runs
from benchmarks.tank import play
from sb3_neuroflow import NeuroFlow
from sb3_neuroflow.evaluation import score

# env -> (a return about half way from random to solved, steps between checks for it, episodes in a score)
TASKS = {
    "PendulumNoVel-v1": (-800, 50, 50),
    "LunarLander-v3": (0, 1000, 30),
    "HalfCheetahPositions-v0": (1500, 500, 5),
}
LOGGED_STEPS, UPDATES, FRAMES = 50_000, 20_000, 4


def _envs(env_id):
    return DummyVecEnv([lambda: gym.make(env_id)] * min(TASKS[env_id][2], 25))


def _score(agent, env_id, wrap=lambda env: env):
    return round(score(agent, wrap(_envs(env_id)), TASKS[env_id][2], runs.EVALUATION_SEED).mean, 1)


def make_log(env_id, seed):
    """The episodes that a half-trained policy samples, and that policy's own deterministic score."""
    path = runs.MODELS / "logs" / f"{env_id}_{seed}.pkl"
    if not path.is_file():
        (half_way, every, _), env = TASKS[env_id], gym.make(env_id)
        model, few = NeuroFlow("MlpPolicy", env_id, seed=seed).learn(1000), DummyVecEnv([lambda: gym.make(env_id)] * 5)
        while score(model.learn(every, reset_num_timesteps=False), few, 5, 0).mean < half_way:
            pass
        controller, episodes = model.controller(deterministic=False), []
        while sum(len(episode["rewards"]) for episode in episodes) < LOGGED_STEPS:
            episodes.append(play(env, controller, 10_000 * seed + len(episodes)))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(pickle.dumps((episodes, _score(model, env_id))))
    return pickle.loads(path.read_bytes())


def ours(env_id, episodes, seed, updates=UPDATES, **settings):
    """The score, and the seconds that training took."""
    started = time.perf_counter()
    model = NeuroFlow("MlpPolicy", env_id, seed=seed, **dict(smoothness=1) | settings)
    model.add_episodes(episodes)
    model.learn_offline(updates, log_interval=None)
    seconds = time.perf_counter() - started
    return _score(model, env_id), round(seconds, 1)


class _Stateless:
    def __init__(self, algorithm):
        self.algorithm = algorithm

    def predict(self, observation, **_):
        return self.algorithm.predict(observation), None


def peer(env_id, episodes, seed, seconds):
    """TD3+BC or discrete CQL, with the standardised observations that their authors use."""
    import d3rlpy
    from d3rlpy.preprocessing import MinMaxActionScaler, StandardObservationScaler

    def stacked(observations):  # as VecFrameStack does
        padded = np.concatenate((np.zeros((FRAMES - 1, observations.shape[1])), observations[:-1]))
        return np.hstack([padded[i : len(padded) - FRAMES + 1 + i] for i in range(FRAMES)]).astype(np.float32)

    d3rlpy.seed(seed)
    space, options = gym.make(env_id).action_space, dict(observation_scaler=StandardObservationScaler())
    if isinstance(space, gym.spaces.Box):
        config = d3rlpy.algos.TD3PlusBCConfig(action_scaler=MinMaxActionScaler(space.low, space.high), **options)
    else:  # its defaults are for Atari, and would move the target once in the time given
        config = d3rlpy.algos.DiscreteCQLConfig(
            learning_rate=3e-4, batch_size=128, target_update_interval=100, **options
        )
    columns = {name: np.concatenate([episode[name] for episode in episodes]) for name in episodes[0]}
    data = d3rlpy.dataset.MDPDataset(
        np.concatenate([stacked(episode["observations"]) for episode in episodes]),
        columns["actions"],
        columns["rewards"],
        columns["terminations"],
        columns["truncations"] & ~columns["terminations"],
    )
    algorithm, started = config.create(device="cpu"), None
    quiet = dict(show_progress=False, logger_adapter=d3rlpy.logging.NoopAdapterFactory())
    for _ in algorithm.fitter(data, 10**7, 50, **quiet):
        started = started or time.perf_counter()  # its set-up is free
        if time.perf_counter() - started > seconds:
            break
    return _score(_Stateless(algorithm), env_id, lambda env: VecFrameStack(env, FRAMES))


def measure(env_id, seed):
    episodes, logged = make_log(env_id, seed)
    learned, seconds = ours(env_id, episodes, seed)
    with contextlib.redirect_stdout(io.StringIO()):
        theirs = peer(env_id, episodes, seed, seconds)
    sampled = round(float(np.mean([episode["rewards"].sum() for episode in episodes])), 1)
    return dict(sampled=sampled, logged=logged, ours=learned, peer=theirs, seconds=seconds)


def calls():
    return {("", env, seed): (measure, env, seed) for seed in range(3) for env in TASKS}
