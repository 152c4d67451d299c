"""Hindsight, on the defaults. The score is the share of 100 episodes that reach their goal."""

import types

import gymnasium as gym
import numpy as np
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.vec_env import DummyVecEnv

from benchmarks import runs
from sb3_neuroflow import NeuroFlow


def _robotics(env_id):
    import mujoco
    from gymnasium_robotics.utils import mujoco_utils

    # gymnasium-robotics 1.4 compares integers with MuJoCo's enums, which MuJoCo 4 no longer takes for equal.
    joints = types.SimpleNamespace(**{name: int(x) for name, x in mujoco.mjtJoint.__members__.items()})
    mujoco_utils.mujoco = types.SimpleNamespace(**vars(mujoco) | dict(mjtJoint=joints))
    return gym.make(env_id)


def _maze_without_velocities():
    env = _robotics("PointMaze_UMaze-v3")
    return gym.wrappers.TransformObservation(env, lambda x: x | dict(observation=x["observation"] * [1, 1, 0, 0]), None)


TASKS = {
    "BitFlippingEnv, 15 bits": (lambda: BitFlippingEnv(15), 40_000),
    "PointMaze_UMaze": (lambda: _robotics("PointMaze_UMaze-v3"), 50_000),
    "PointMaze_UMaze, no velocities": (_maze_without_velocities, 100_000),
    "FetchReach": (lambda: _robotics("FetchReach-v4"), 20_000),
}


def _success(model, env, seed):
    """The maze counts at any step, since its episodes go on. The others count at the last."""
    env.seed(seed)
    seen, controller = env.reset(), model.controller()
    reached, running = np.zeros(env.num_envs, dtype=bool), np.ones(env.num_envs, dtype=bool)
    while running.any():
        seen, _, dones, infos = env.step(controller.act(seen))
        reached |= running & [
            bool(x.get("success") or (done and x.get("is_success"))) for x, done in zip(infos, dones, strict=True)
        ]
        running &= ~dones
    return reached.mean()


def measure(task, seed):
    make, steps = TASKS[task]
    model = NeuroFlow("MultiInputPolicy", make(), replay_buffer_class=HerReplayBuffer, seed=seed).learn(steps)
    env = DummyVecEnv([make] * 20)
    shares = [_success(model, env, runs.EVALUATION_SEED + first) for first in range(0, 100, 20)]
    return {"steps": steps, "return": round(float(np.mean(shares)), 2)}


def calls():
    return {("hindsight", task, seed): (measure, task, seed) for seed in range(3) for task in TASKS}
