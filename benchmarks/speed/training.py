"""Learning, at usual and unusual sizes."""

import importlib.util
import tempfile
import time
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
import torch as th
from gymnasium import spaces
from stable_baselines3 import DQN, HerReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, create_mlp
from stable_baselines3.common.vec_env import DummyVecEnv

from benchmarks.speed.timing import ENV, Seconds, ours, sac, seconds_per_call, stepper, versus
from benchmarks.tasks import Catch, Recall
from sb3_neuroflow._accel import machine
from sb3_neuroflow._accel.tape import Tape
from sb3_neuroflow.envs import MultiAgentVecEnv
from sb3_neuroflow.learning.update import Rehearsal, Update


class _Recorded(gym.Env):
    """Plays 25 random observations again and again, which costs next to nothing."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space
        self.observations = [observation_space.sample() for _ in range(26)]

    def reset(self, **_):
        self.t = 0
        return self.observations[0], {}

    def step(self, action):
        self.t += 1
        return self.observations[self.t], -self.t / 25, False, self.t == 25, {}


def _velora_stepper(steps):
    """The inner loop of Velora's ``train``, without its database and printing."""
    from velora.models import NeuroFlowCT

    agent = NeuroFlowCT(ENV, 20, 128, seed=0)
    agent.buffer.warm(agent, 512, 8)

    def call():
        state, hidden = agent.eval_env.reset()[0], None
        for _ in range(steps):
            action, hidden = agent.predict(state, hidden, train_mode=True)
            next_state, reward, *_ = agent.eval_env.step(action)
            agent.buffer.add(state, action, reward, next_state, False, hidden)
            agent._train_step(256)
            state = next_state

    return call


def learn():
    calls = {
        "NeuroFlow": stepper(ours(), 100),
        "compile=False": stepper(ours(compile=False), 100),
        "SB3 SAC": stepper(sac(), 100),
    }
    if importlib.util.find_spec("sbx"):
        calls["SBX SAC"] = stepper(sac(algorithm=importlib.import_module("sbx").SAC), 100)
    if importlib.util.find_spec("velora"):
        calls["Velora"] = _velora_stepper(100)
    times = seconds_per_call(calls, 5, 0.5, steps=100)
    yield from (versus("learn() per step", times["NeuroFlow"], peer, times[peer]) for peer in list(times)[1:])
    times = seconds_per_call({make: stepper(make(gym.make("walker-run-v0")), 96) for make in (ours, sac)}, 5, 0.5, 96)
    yield versus("learn() per step, walker-run", times[ours], "SB3 SAC", times[sac])


def _flops(model):
    """Of the matrix products in an average update, the recurrent ones and the memory's turns included."""
    learner, total = model._learner, 0
    plan = learner._plan(model._settings.settings, model.batch_size)
    jobs = [(Update, plan.values, 1), *((Rehearsal, draw, 1 / len(plan.memory)) for draw in plan.memory if draw)]
    for job, draw, share in jobs:
        rows = learner.engine.runner(job, draw)._engine._built[0]._rows
        scans = rows[rows[:, 0] >= machine.SCAN]
        products = (
            rows[rows[:, 0] == machine.MATMUL][:, 1:4].prod(1).sum() + (scans[:, 1:5].prod(1) * scans[:, 3]).sum()
        )
        total += 2 * int(products) * share
    return total


def _floor(model):
    """The seconds that the update's products would take at the best speed that any library here reaches."""
    matrix = th.randn(256, 256)
    array, tape = matrix.numpy(), Tape(lambda: [matrix @ matrix], [])
    calls = {"torch": lambda: matrix @ matrix, "NumPy": lambda: array @ array, "ours": tape}
    return min(seconds_per_call(calls, 3, 0.05, steps=2 * 256**3 / _flops(model)).values())


def sizes():
    wide = gym.wrappers.TransformAction(gym.make(ENV), lambda action: action[:1] / 9.0, spaces.MultiDiscrete([10] * 8))
    cases = {
        "default": {},
        "Discrete actions": dict(env="CartPole-v1"),
        "MultiDiscrete, 8 x 10": dict(env=wide),
        "Dict observations": dict(env=Recall(form="dict"), policy="MultiInputPolicy"),
        "walker": dict(env=gym.make("walker-run-v0")),
        "Humanoid": dict(env="Humanoid-v5"),
        "windows of 4": dict(sequence_length=4),
        "windows of 256": dict(sequence_length=256),
        "batch of 32": dict(batch_size=32),
        "batch of 4,096": dict(batch_size=4096),
        "512 neurons": dict(policy_kwargs=dict(actor_neurons=512)),
        "cost limit": dict(env=gym.make("Spend-v0"), cost_limit=5),
    }
    for name, options in cases.items():
        model = ours(**options, learning_starts=1000).learn(1016)
        update = seconds_per_call({"": lambda model=model: model.train(16)}, 5, 0.1, 16)[""]
        yield versus(f"update, {name} ({_flops(model) / 1e6:.0f} MFLOP)", update, "matrix-speed floor", _floor(model))


def pictures():
    options = dict(learning_starts=200, buffer_size=2000, batch_size=128, train_freq=1)
    for pixels, colours in ((36, 1), (64, 1), (64, 3), (84, 1), (84, 3)):
        make = partial(Catch, pixels, colours)
        models = {"ours": ours(make(), "CnnPolicy", **options), "DQN": sac(make(), "CnnPolicy", DQN, **options)}
        times = seconds_per_call({name: stepper(model, 3) for name, model in models.items()}, 5, steps=3)
        measure = f"learn() per step, {pixels} x {pixels} x {colours} pictures"
        yield versus(measure, times["ours"], "SB3 DQN, batch 128", times["DQN"])


def gpu():
    """Each place for the networks beside the one that "auto" chooses. It needs a GPU."""
    options = dict(learning_starts=200, buffer_size=2000, batch_size=128, train_freq=1)
    tasks = {f"{n} x {n} x {c} pictures": (partial(Catch, n, c), "CnnPolicy", {}) for n, c in ((36, 1), (84, 3))}
    for width in (128, 512):
        layers = dict(features_extractor_class=_Layers, features_extractor_kwargs=dict(width=width))
        tasks[f"an extractor of 2 x {width} units"] = lambda: ENV, "MlpPolicy", layers
    for task, (make, policy, kwargs) in tasks.items():
        models = {
            f"device='{device}'": ours(make(), policy, device=device, policy_kwargs=kwargs, **options)
            for device in ("auto", "cpu", "cuda")
        }
        models |= {} if kwargs else {"SB3 DQN on the GPU": sac(make(), policy, DQN, device="cuda", **options)}
        times = seconds_per_call({name: stepper(model, 10) for name, model in models.items()}, steps=10)
        auto = times.pop("device='auto'")
        yield from (versus(f"learn() per step beside a GPU, {task}", auto, *peer) for peer in times.items())


class _Layers(BaseFeaturesExtractor):
    def __init__(self, space, width):
        super().__init__(space, width)
        self.layers = th.nn.Sequential(*create_mlp(space.shape[0], 0, [width, width]))

    def forward(self, observations):
        return self.layers(observations)


def agents_and_goals():
    """Each beside a model with the same spaces and the same number of rows."""
    from mpe2.simple_spread_v4 import parallel_env

    team = MultiAgentVecEnv([parallel_env] * 4)
    alone = DummyVecEnv([partial(_Recorded, team.observation_space, team.action_space)] * team.num_envs)
    models = (
        ours(team, "MultiInputPolicy"),
        ours(alone, "MultiInputPolicy", critic_only=team.get_attr("critic_only")[0]),
    )
    times = seconds_per_call({model: stepper(model, 240) for model in models}, steps=240)
    yield versus("learn() per step, 3 agents", times[models[0]], "lone agents, on a free env", times[models[1]])
    buffers = HerReplayBuffer, None
    models = [ours(BitFlippingEnv(15), "MultiInputPolicy", replay_buffer_class=kind) for kind in buffers]
    times = seconds_per_call({model: stepper(model, 96) for model in models}, steps=96)
    yield versus("learn() per step, hindsight", times[models[0]], "without it", times[models[1]])


def collect():
    for envs in (1, 64):
        options = dict(learning_starts=0, gradient_steps=0)
        times = seconds_per_call(
            {make: stepper(make(make_vec_env(ENV, envs), **options), 640) for make in (ours, sac)}, steps=640
        )
        yield versus(f"collection per step, n_envs={envs}", times[ours], "SB3 SAC", times[sac], 1e6)


def _filled(make, **options):
    """A model whose buffer holds a million steps of random Pendulum-like data."""
    model, rng = make(make_vec_env(ENV, 1), buffer_size=1_000_000, **options), np.random.default_rng(0)
    buffer = model.replay_buffer
    if make is sac:
        buffer.observations[:] = buffer.next_observations[:] = 1
        buffer.full = True
        return model
    buffer.adapt(1000, buffer.capacity)
    observation = rng.random((1000, 3), dtype=np.float32)
    for t in range(1000):
        following = rng.random((1000, 3), dtype=np.float32)
        buffer.add(
            observation, following, following[:, :1], following[:, 1], np.full(1000, t % 200 == 199), [{}] * 1000
        )
        observation = following
    return model


def million_steps():
    before = psutil.Process().memory_info().rss
    uniform = _filled(ours)
    uniform.replay_buffer.states[:] = 1  # so that every page counts
    megabytes = (psutil.Process().memory_info().rss - before) / 1e6
    yield dict(measure="memory of a million Pendulum steps", ours=megabytes, unit="MB")
    times = seconds_per_call(
        {"uniform": stepper(uniform, 100), "prioritised": stepper(_filled(ours, prioritized_replay=True), 100)},
        15,
        steps=100,
    )
    yield versus("learn() per step, prioritised, a million stored", times["prioritised"], "uniform", times["uniform"])
    with tempfile.TemporaryDirectory() as folder:
        models = {"ours": uniform, "peer": _filled(sac)}
        for verb in ("save", "load"):
            calls = {
                name: lambda m=m, name=name, verb=verb: getattr(m, f"{verb}_replay_buffer")(f"{folder}/{name}")
                for name, m in models.items()
            }
            times = seconds_per_call(calls, 3)
            size = Path(folder, "ours.pkl").stat().st_size / Path(folder, "peer.pkl").stat().st_size
            measure = f"{verb} a million steps ({size:.1f} times the bytes)"
            yield versus(measure, times["ours"], "SB3 SAC", times["peer"], 1)


def long_run():
    """Ten times the buffer's capacity."""
    model, laps = ours(buffer_size=2000), []
    for _ in range(10):
        started = time.perf_counter()
        model.learn(2000, reset_num_timesteps=False)
        laps.append(((time.perf_counter() - started) / 2000, psutil.Process().memory_info().rss))
    (early, early_memory), (late, late_memory) = np.transpose(laps[1:4]), np.transpose(laps[7:])
    yield versus("learn() per step, laps 8 to 10 of the buffer", Seconds.of(late), "laps 2 to 4", Seconds.of(early))
    growth = np.median(late_memory) - np.median(early_memory)
    yield dict(measure="memory growth between those laps", ours=growth / 1e6, unit="MB")
