"""The learning runs behind the docs' tables. Seeds from 100 up were used for tuning; these never were."""

from importlib.resources import files

import yaml

from benchmarks.runs import Run
from sb3_neuroflow.zoo import HYPERPARAMS

FIVE, THREE = range(5), range(3)
REPEAT_FIRST = "popgym-RepeatFirstEasy-v0"

# env -> (return to reach, steps)
CORE = {
    "Pendulum-v1": (-190, 8_000),
    "PendulumNoVel-v1": (-220, 15_000),
    "CartPole-v1": (475, 20_000),
    "CartPoleNoVel-v1": (475, 25_000),
    REPEAT_FIRST: (0.9, 40_000),
    "popgym-RepeatPreviousEasy-v0": (0.9, 40_000),
    "PendulumNoVelLargeObservations-v0": (-220, 15_000),
    "PendulumNoVelLargeRewards-v0": (-22_000, 15_000),
}
# env -> (return to reach, most steps allowed, what others have published)
ZOO = {
    "CartPole-v1": (495, 15_000, "DQN 500 at 50k"),
    "CartPoleNoVel-v1": (495, 25_000, "RecurrentPPO 500 at 100k"),
    "Pendulum-v1": (-165, 6_000, "SAC -157 at 20k"),
    "PendulumNoVel-v1": (-200, 10_000, "RecurrentPPO -218 at 100k"),
    "Acrobot-v1": (-80, 40_000, "DQN -77 at 100k"),
    "MountainCar-v0": (-110, 60_000, "DQN -101 at 120k"),
    "MountainCarContinuousNoVel-v0": (90, 60_000, "RecurrentPPO 91.5 at 300k"),
    "InvertedPendulum-v5": (1000, 10_000, "SAC 909 at 1M"),
    REPEAT_FIRST: (0.99, 25_000, "PPO with a GRU 1.0 at 15M"),
    "popgym-RepeatPreviousEasy-v0": (0.99, 25_000, "PPO with a GRU 1.0 at 15M"),
    "LunarLander-v3": (240, 100_000, "PPO 242 at 1M"),
    "LunarLanderContinuous-v3": (260, 100_000, "SAC 260 at 500k"),
    "LunarLanderContinuousNoVel-v3": (200, 300_000, "none"),
    "HalfCheetah-v5": (6000, 100_000, "SAC 6156 at 100k"),
    "Hopper-v5": (1500, 100_000, "SAC 1103 at 100k"),
    "popgym-CountRecallEasy-v0": (0.55, 500_000, "about 0.51 at 15M"),
}
# env -> (the return that counts as solved in the race against the clock, steps between evaluations)
RACE = {
    "PendulumNoVel-v1": (-250, 500),
    "CartPoleNoVel-v1": (475, 1000),
    REPEAT_FIRST: (0.9, 1000),
    "Pendulum-v1": (-200, 250),
    "CartPole-v1": (475, 500),
}
MEMORY_TASKS = list(RACE)[:3]
ENSEMBLE_TASKS = ["PendulumNoVel-v1", "CartPoleNoVel-v1", "LunarLander-v3"]


def defaults(steps, **changes):
    return dict(policy="MlpLiquidPolicy", n_timesteps=steps) | changes


def core():
    for env, (_, steps) in CORE.items():
        every = RACE[env][1] if env == "PendulumNoVel-v1" else 0
        yield from (
            Run("defaults", env, seed, settings=defaults(steps), episodes=50, curve_every=every) for seed in FIVE
        )


def zoo():
    for env, (_, steps, _) in ZOO.items():
        curve = dict(curve_every=RACE[env][1]) if env in RACE else dict(curve_every=steps // 10, curve_episodes=3)
        seeds = FIVE if steps < 100_000 or env in ENSEMBLE_TASKS else THREE
        yield from (Run("NeuroFlow", env, seed, **curve) for seed in seeds)
    yield from rivals()


def _zoo_entry(algo, env):
    return yaml.safe_load((files("rl_zoo3") / "hyperparams" / f"{algo}.yml").read_text())[env]


def rivals():
    """Each stops once its score has held, or at its time limit. Where the zoo has no entry, a sibling env's serves."""
    stacked, one_hot = dict(frame_stack=4), dict(env_wrapper="gymnasium.wrappers.FlattenObservation")
    for label, algo, env, settings, every, limit in [
        ("RecurrentPPO", "ppo_lstm", "PendulumNoVel-v1", _zoo_entry("ppo_lstm", "PendulumNoVel-v1"), 4096, 150),
        ("RecurrentPPO", "ppo_lstm", "CartPoleNoVel-v1", _zoo_entry("ppo_lstm", "CartPoleNoVel-v1"), 1024, 150),
        ("RecurrentPPO", "ppo_lstm", REPEAT_FIRST, _zoo_entry("ppo_lstm", "CartPoleNoVel-v1") | one_hot, 1024, 60),
        ("SAC, 4 frames", "sac", "PendulumNoVel-v1", _zoo_entry("sac", "Pendulum-v1") | stacked, 250, 150),
        ("DQN, 4 frames", "dqn", "CartPoleNoVel-v1", _zoo_entry("dqn", "CartPole-v1") | stacked, 1024, 150),
        ("DQN, 4 frames", "dqn", REPEAT_FIRST, _zoo_entry("dqn", "CartPole-v1") | stacked | one_hot, 1024, 60),
        ("SAC", "sac", "Pendulum-v1", _zoo_entry("sac", "Pendulum-v1"), 250, 150),
        ("DQN", "dqn", "CartPole-v1", _zoo_entry("dqn", "CartPole-v1"), 512, 150),
    ]:
        options = dict(curve_every=every, stop_at=RACE[env][0], max_seconds=limit, episodes=20)
        yield from (
            Run(label, env, seed, algo, settings, **options) for seed in (THREE if env == REPEAT_FIRST else FIVE)
        )
    for env in MEMORY_TASKS:
        entry = yaml.safe_load(HYPERPARAMS.read_text())[env]
        entry["policy_kwargs"] = entry.get("policy_kwargs", {}) | {"cell": "cfc"}
        yield from (Run("NeuroFlow, plain CfC", env, seed, settings=entry, curve_every=RACE[env][1]) for seed in THREE)


def features():
    def runs(label, env, seeds, steps, **changes):
        settings = defaults(steps, train_freq=10) | changes
        return (Run(label, env, seed, settings=settings) for seed in seeds)

    images = dict(policy="CnnLiquidPolicy", learning_starts=500, sequence_length=8, batch_size=64)
    yield from runs("images", "ImageRecall-v0", [0], 1500, **images)
    yield from runs("Dict", "DictRecall-v0", [0], 4000, policy="MultiInputLiquidPolicy")
    yield from runs("MultiDiscrete", "MultiDiscreteRecall-v0", [0], 8000)
    yield from runs("masks", "MaskedRecall-v0", [0], 5000)
    yield from runs("masks", "MaskedTaxi-v0", [0], 24_000, sequence_length=8, batch_size=128)
    for env, limit in (("Spend-v0", 5), ("DiscreteSpend-v0", 10)):
        yield from runs("no limit", env, [0], 3000)
        yield from runs(f"limit of {limit}", env, FIVE, 16_000, cost_limit=limit, batch_size=128)
    for label, entry in (("time in the cell", -1), ("time as an input", None)):
        yield from runs(label, "IrregularPendulum-v0", FIVE, 8000, elapsed_time=entry)
    for label, flag in (("uniform", False), ("prioritised", True)):
        yield from runs(
            label, "FrozenLake-v1", FIVE, 24_000, prioritized_replay=flag, batch_size=128, sequence_length=8
        )


SUITES = {"core": core, "zoo": zoo, "features": features}
