"""Several agents: with the critic's view of the state, without it, and SB3's PPO for the same CPU seconds."""

import importlib
import time

from stable_baselines3 import PPO

from benchmarks import runs
from sb3_neuroflow import NeuroFlow
from sb3_neuroflow.envs import MultiAgentVecEnv
from sb3_neuroflow.evaluation import score

TASKS = {"simple_spread_v4": 600_000, "simple_speaker_listener_v4": 200_000}  # agent steps
COPIES, EPISODES = 4, 200


def _score(model, make, with_state):
    env = MultiAgentVecEnv([make] * 20, with_state)
    return round(score(model, env, EPISODES * len(env.agents), runs.EVALUATION_SEED).mean, 2)


def measure(label, task, seed):
    make, with_state = importlib.import_module(f"mpe2.{task}").parallel_env, label == "defaults"
    env, started = MultiAgentVecEnv([make] * COPIES, with_state), time.process_time()
    if label == "PPO":
        ours = next((x for x in runs.select("agents", "defaults", task) if x["seed"] == seed), None)
        if ours is None:
            raise ValueError("PPO gets the seconds that the defaults took, so run those first.")
        model = PPO("MultiInputPolicy", env, n_steps=256, batch_size=256, seed=seed, device="cpu")
        model.learn(10**9, lambda *_: time.process_time() - started < ours["seconds"])
    else:
        model = NeuroFlow("MultiInputPolicy", env, seed=seed).learn(TASKS[task])
    seconds = round(time.process_time() - started, 1)
    return {"steps": model.num_timesteps, "seconds": seconds, "return": _score(model, make, with_state)}


def calls():
    labels = "defaults", "no state", "PPO"
    return {(x, task, seed): (measure, x, task, seed) for x in labels for seed in range(3) for task in TASKS}
