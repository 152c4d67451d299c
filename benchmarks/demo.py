"""Swing up a pendulum whose velocity is hidden, with default arguments."""

import rl_zoo3.import_envs  # noqa: F401  # registers PendulumNoVel-v1
from matplotlib.figure import Figure
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from benchmarks.runs import MODELS
from sb3_neuroflow import NeuroFlow

ENV = "PendulumNoVel-v1"


def main(steps=10_000, folder=MODELS):
    env = make_vec_env(ENV)
    model = NeuroFlow("MlpLiquidPolicy", env, seed=0, device="cpu").learn(steps, progress_bar=True)
    model.save(folder / "demo")
    mean, spread = evaluate_policy(model, make_vec_env(ENV, 10, seed=1), n_eval_episodes=50)
    returns = env.env_method("get_episode_rewards")[0]
    figure = Figure((7, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot([200 * (i + 1) for i in range(len(returns))], returns, label="training episodes")
    axes.axhline(mean, color="C1", linestyle="--", label=f"final policy: {mean:.0f}")
    axes.set(title=ENV, xlabel="steps", ylabel="return")
    axes.legend(loc="lower right")
    figure.savefig(folder / "demo.png", dpi=110)
    print(f"Return over 50 episodes: {mean:.0f} +/- {spread:.0f} (random actions earn about -1200)")
    print(f"Learning curve: {folder / 'demo.png'}")


if __name__ == "__main__":
    main()
