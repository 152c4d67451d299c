"""The learning runs behind the docs' tables. Seeds from 100 up were used for tuning; these never were."""

import importlib
from functools import partial
from importlib.resources import files
from math import inf
from typing import NamedTuple

import yaml

from benchmarks.runs import Run, train

FIVE, THREE = range(5), range(3)


class Task(NamedTuple):
    goal: float
    steps: int
    published: str = ""
    episodes: int = 100  # for the final score
    seeds: range = THREE


def _control_suite(published):
    return Task(400, 50_000, "SAC {}, MR.Q {}, DR.Q {}".format(*published), 10)  # each step is two of the env's


CORE = {
    "Pendulum-v1": Task(-190, 8_000),
    "PendulumNoVel-v1": Task(-220, 10_000),
    "CartPole-v1": Task(475, 15_000),
    "CartPoleNoVel-v1": Task(475, 15_000),
    "popgym-RepeatFirstEasy-v0": Task(0.9, 10_000),
    "popgym-RepeatPreviousEasy-v0": Task(0.9, 15_000),
    "PendulumNoVelLargeObservations-v0": Task(-220, 10_000),
    "PendulumNoVelLargeRewards-v0": Task(-22_000, 10_000),
    "PendulumWildReading-v0": Task(-250, 10_000),
    "PendulumWildReward-v0": Task(-300, 10_000),
}
CONTROL = {
    "cheetah-run-v0": _control_suite((178, 648, 638)),
    "finger-spin-v0": _control_suite((475, 733, 819)),
    "quadruped-walk-v0": _control_suite((114, 884, 920)),
    "reacher-hard-v0": _control_suite((602, 806, 923)),
    "walker-run-v0": _control_suite((111, 479, 610)),
    "walker-walk-v0": _control_suite((449, 891, 936)),
    "HalfCheetah-v5": Task(7000, 100_000, "SAC 6156, DR.Q 9439", 10),
    "Hopper-v5": Task(2200, 100_000, "SAC 1104, DR.Q 2258", 10),
    "Walker2d-v5": Task(3000, 100_000, "SAC 690, DR.Q 4151", 10),
    "Ant-v5": Task(2500, 100_000, "SAC 747, DR.Q 3817", 10),
}
MEMORY = {
    "Cue100-v0": Task(0.97, 25_000),
    "Cue500-v0": Task(0.97, 250_000),
    "popgym-RepeatFirstMedium-v0": Task(0.9, 100_000, "GRU 1.0"),
    "popgym-CountRecallEasy-v0": Task(0.6, 100_000, "the best of all cells 0.51"),
    "popgym-MultiarmedBanditEasy-v0": Task(0.5, 100_000, "GRU 0.62"),
    "popgym-RepeatPreviousMedium-v0": Task(0.5, 300_000, "GRU -0.32, LMU 0.79"),
    "popgym-MineSweeperEasy-v0": Task(0.5, 300_000, "GRU 0.69"),
    "HalfCheetahPositions-v0": Task(5000, 100_000, episodes=10),
    "LunarLanderContinuousNoVel-v3": Task(200, 100_000, episodes=25),
}
DISCRETE = {
    "FrozenLake-v1": Task(0.65, 50_000, episodes=1000),
    "LunarLander-v3": Task(240, 100_000, "PPO 242 at 1M", 25),
    "MountainCar-v0": Task(-120, 100_000, "DQN -101 at 120k"),
}
STEADY = {
    env: Task(0.95 * most, 50_000, episodes=20, seeds=range(10))
    for env, most in (("CartPole-v1", 500), ("CartPoleNoVel-v1", 500), ("InvertedPendulum-v5", 1000))
}
ON_DEFAULTS = {"core": CORE, "control": CONTROL, "memory": MEMORY, "discrete": DISCRETE, "steady": STEADY}
# The entries that change more than the number of steps.
ZOO = {
    "CartPole-v1": Task(495, 12_000, "DQN 500 at 50k", seeds=FIVE),
    "CartPoleNoVel-v1": Task(495, 12_000, "RecurrentPPO 500 at 100k", seeds=FIVE),
    "Pendulum-v1": Task(-165, 5_000, "SAC -157 at 20k", seeds=FIVE),
    "PendulumNoVel-v1": Task(-200, 8_000, "RecurrentPPO -218 at 100k", seeds=FIVE),
    "MountainCarContinuousNoVel-v0": Task(90, 36_000, "RecurrentPPO 91.5 at 300k"),
}
ENSEMBLE_TASKS = ["PendulumNoVel-v1", "CartPoleNoVel-v1"]
CELLS = {"defaults": "liquid", "CfC": "cfc", "GRU": "gru"}  # label -> cell
ABLATED = {
    "walker-run-v0": 20_000,
    "quadruped-walk-v0": 20_000,
    "LunarLanderContinuousNoVel-v3": 25_000,
}  # env -> steps
# label -> (constants of the package, arguments)
ABLATIONS = {
    "the defaults": ({}, {}),
    "the critics do not predict the next step": ({"learning.rule.OUTLOOK_WEIGHT": 0.0}, {}),
    "predictions have a squared loss": ({"learning.rule.TYPICAL_ERROR": inf}, {}),
    "steps of any age are drawn alike": ({"learning.plan.RECENCY": 1.0}, {}),
    "the heads hold whole values": ({"networks.units.CENTRING": 0.0}, {}),
}
HALF_BLIND = {
    "HalfBlindPole-v0": Task(300, 12_000, episodes=50),
    "HalfBlindCheetah-v0": Task(1500, 20_000, episodes=10),
}
VIEWS = {
    "critic_only": dict(critic_only=["true_state"]),
    "without the true state": dict(env_wrapper=[{"gymnasium.wrappers.FilterObservation": dict(filter_keys=["seen"])}]),
}


def defaults(steps, **changes):
    return dict(policy="MlpLiquidPolicy", n_timesteps=steps) | changes


def _runs(label, tasks, settings):
    """Seed by seed, so that a suite that is cut short has still seen each task."""
    for seed in range(10):
        for env, task in tasks.items():
            curve = dict(curve_every=task.steps // 10, curve_episodes=max(min(task.episodes // 5, 20), 2))
            if seed in task.seeds:
                yield Run(label, env, seed, settings=settings(task.steps), episodes=task.episodes, **curve)


def on_defaults(suite):
    yield from _runs("defaults", ON_DEFAULTS[suite], defaults)
    for label, cell in list(CELLS.items())[1:] if suite == "memory" else ():
        yield from _runs(label, MEMORY, partial(defaults, policy_kwargs=dict(cell=cell)))


def zoo():
    return _runs("NeuroFlow", ZOO, lambda steps: None)


def features():
    def runs(label, env, seeds, steps, **changes):
        settings = defaults(steps, train_freq=10) | changes
        return (Run(label, env, seed, settings=settings) for seed in seeds)

    yield from runs("images", "ImageRecall-v0", [0], 1500, policy="CnnLiquidPolicy", learning_starts=500)
    yield from runs("Dict", "DictRecall-v0", [0], 4000, policy="MultiInputLiquidPolicy")
    yield from runs("MultiDiscrete", "MultiDiscreteRecall-v0", [0], 8000)
    yield from runs("masks", "MaskedRecall-v0", [0], 5000)
    yield from runs("masks", "MaskedTaxi-v0", [0], 24_000)
    for env, limit in (("Spend-v0", 5), ("DiscreteSpend-v0", 10)):
        yield from runs("no limit", env, [0], 3000)
        yield from runs(f"limit of {limit}", env, THREE, 16_000, cost_limit=limit)
    for env, steps in (("IrregularPendulum-v0", 8000), ("Fading-v0", 4000)):
        for label, entry in (("time in the cell", -1), ("time as an input", None)):
            yield from runs(label, env, THREE, steps, elapsed_time=entry)
    few_updates = dict(learning_starts=90_000, train_freq=4, gradient_steps=1)
    for env, steps, changes in (("FrozenLake-v1", 24_000, {}), ("RareChoice-v0", 100_000, few_updates)):
        for label, flag in (("uniform", False), ("prioritised", True)):
            yield from runs(label, env, THREE, steps, prioritized_replay=flag, **changes)


def ablations():
    for seed in THREE:
        for env, steps in ABLATED.items():
            for label, (patches, changes) in ABLATIONS.items():
                yield Run(
                    label, env, seed, settings=defaults(steps, **changes), episodes=10, patches=(*patches.items(),)
                )


def critic_view():
    for seed in THREE:
        for env, task in HALF_BLIND.items():
            scoring = dict(curve_every=task.steps // 20, curve_episodes=task.episodes // 5, episodes=task.episodes)
            yield from (Run(x, env, seed, defaults(task.steps, **changes), **scoring) for x, changes in VIEWS.items())


def sac_entries():
    """The zoo's entries for SAC as they are. MountainCarContinuous runs in full, and the rest briefly."""
    import gymnasium as gym

    for env, entry in yaml.safe_load((files("rl_zoo3") / "hyperparams" / "sac.yml").read_text()).items():
        if env == "MountainCarContinuous-v0":
            yield from (Run("sac.yml", env, seed, settings=entry) for seed in THREE)
        elif env in gym.registry and env != "CarRacing-v3":  # its entry needs another project's autoencoder
            steps = int(float(entry.get("learning_starts", 5000))) + 130
            yield Run("sac.yml", env, 0, settings=entry | dict(n_timesteps=steps), episodes=1)


SUITES = {name: partial(on_defaults, name) for name in ON_DEFAULTS}
SUITES |= dict(zoo=zoo, features=features, ablations=ablations, critic_view=critic_view, sac_entries=sac_entries)
OWN_MODULES = ("plant", "offline", "goals", "agents")  # suites that do not train through the zoo


def calls(suite):
    if suite in OWN_MODULES:
        return importlib.import_module(f"benchmarks.{suite}").calls()
    return {run.key: (train, run) for run in SUITES[suite]()}
