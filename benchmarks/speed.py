"""Time each interface beside its peer, in one run, on one thread. Use an idle machine.

Name sections to run only those. Each is saved to results/speed.json as it ends.
SBX and Velora are timed if they can be imported; the package does not depend on them.
"""

import argparse
import contextlib
import importlib.util
import io
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
import torch as th
from gymnasium import spaces
from sb3_contrib import RecurrentPPO
from stable_baselines3 import DQN, SAC
from stable_baselines3.common.env_util import make_vec_env
from threadpoolctl import threadpool_limits

from benchmarks import report
from benchmarks.runs import RESULTS
from benchmarks.tasks import Recall
from benchmarks.timing import predictor, seconds_per_call, stepper
from sb3_neuroflow import Ensemble, NeuroFlow
from sb3_neuroflow.export import export_c
from sb3_neuroflow.tape import machine

ENV = "Pendulum-v1"
ALL_CORES = os.sched_getaffinity(0)


def ours(env=ENV, policy="MlpPolicy", **options):
    return NeuroFlow(policy, env, **dict(seed=0, device="cpu", compile=False) | options)


def sac(env=ENV, policy="MlpPolicy", algorithm=SAC, **options):
    return algorithm(policy, env, **dict(seed=0, device="cpu", buffer_size=10_000) | options)


def versus(measure, our_seconds, peer, peer_seconds, unit=1e3):
    row = dict(
        measure=measure,
        ours=our_seconds * unit,
        peer=peer,
        theirs=peer_seconds * unit,
        unit={1: "s", 1e3: "ms", 1e6: "us"}[unit],
    )
    return row | dict(ratio=peer_seconds / our_seconds)


def _velora_stepper(steps):
    """The inner loop of Velora's ``train``, without its database and printing."""
    from velora.models import NeuroFlowCT

    agent = NeuroFlowCT(ENV, 20, 128, seed=0)
    agent.buffer.warm(agent, 512, 8)

    def call():
        state, hidden = agent.env.reset()[0], None
        for _ in range(steps):
            action, hidden = agent.predict(state, hidden, train_mode=True)
            next_state, reward, *_ = agent.env.step(action)
            agent.buffer.add(state, action, reward, next_state, False, hidden)
            agent._train_step(256)
            state = next_state

    return call


def learn():
    calls = {
        "compile=False": stepper(ours(), 100),
        "compile=True": stepper(ours(compile=True), 100),
        "SB3 SAC": stepper(sac(), 100),
    }
    if importlib.util.find_spec("sbx"):
        calls["SBX SAC"] = stepper(sac(algorithm=importlib.import_module("sbx").SAC), 100)
    if importlib.util.find_spec("velora"):
        calls["Velora"] = _velora_stepper(100)
    times = {name: value / 100 for name, value in seconds_per_call(calls, rounds=5, seconds=0.5).items()}
    for mode in list(times)[:2]:
        yield from (versus(f"learn() per step, {mode}", times[mode], peer, times[peer]) for peer in list(times)[2:])


def _flops(model):
    """Of the matrix products on the update's tape, the recurrent ones included."""
    rows = next(iter(model.trainer._runners.values())).engine._rows
    products = rows[rows[:, 0] == machine.MATMUL][:, 1:4].prod(1).sum()
    scans = rows[rows[:, 0] >= machine.SCAN]
    return 2 * int(products + (scans[:, 5] * scans[:, 6] * scans[:, 10] * scans[:, 11]).sum())


def _floor(model):
    """The seconds that the update's products would take at torch's speed on large matrices."""
    matrix = th.randn(512, 512)
    return _flops(model) / (2 * 512**3) * seconds_per_call({"": lambda: matrix @ matrix}, 3, 0.05)[""]


def sizes():
    wide = gym.wrappers.TransformAction(gym.make(ENV), lambda action: action[:1] / 9.0, spaces.MultiDiscrete([10] * 8))
    cases = {
        "default": {},
        "Discrete actions": dict(env="CartPole-v1"),
        "MultiDiscrete, 8 x 10": dict(env=wide),
        "Dict observations": dict(env=Recall(form="dict"), policy="MultiInputPolicy"),
        "Humanoid": dict(env="Humanoid-v5"),
        "windows of 4": dict(sequence_length=4),
        "windows of 256": dict(sequence_length=256),
        "batch of 32": dict(batch_size=32),
        "batch of 4,096": dict(batch_size=4096),
        "512 neurons": dict(policy_kwargs=dict(actor_neurons=512, critic_neurons=512)),
        "cost limit": dict(env="Spend-v0", cost_limit=5),
    }
    for name, options in cases.items():
        model = ours(**options).learn(1002)
        update = seconds_per_call({"": lambda model=model: model.train(5)}, 5, 0.1)[""] / 5
        yield versus(f"update, {name} ({_flops(model) / 1e6:.0f} MFLOP)", update, "matrix-speed floor", _floor(model))
    pictures = [Recall(form="image"), "CnnPolicy"]
    models = {"ours": ours(*pictures, learning_starts=300), "DQN": sac(*pictures, DQN, batch_size=256, train_freq=1)}
    times = seconds_per_call({name: stepper(model, 3) for name, model in models.items()}, 3)
    yield versus("learn() per step, 36 x 36 images", times["ours"] / 3, "SB3 DQN, batch 256", times["DQN"] / 3)


def predict():
    model, peer, recurrent = ours(), sac(), RecurrentPPO("MlpLstmPolicy", ENV, device="cpu")
    for rows in (1, 256):
        observation = np.random.default_rng(0).random((rows, 3), dtype=np.float32)
        times = seconds_per_call({"ours": predictor(model, observation), "peer": predictor(recurrent, observation)})
        yield versus(f"predict, {rows} observations", times["ours"], "RecurrentPPO", times["peer"], 1e6)
    one, controller = observation[0], model.controller()
    times = seconds_per_call(
        {"ours": lambda: controller.act(one), "peer": lambda: peer.predict(one, deterministic=True)}
    )
    yield versus("controller().act", times["ours"], "SAC's predict", times["peer"], 1e6)


def ensemble():
    observation, models, peers = (
        np.ones((1, 3), np.float32),
        [ours(seed=seed) for seed in range(50)],
        [sac() for _ in range(10)],
    )
    calls = {size: predictor(Ensemble(models[:size]), observation) for size in (1, 10, 50)}
    times = seconds_per_call(
        calls
        | {
            "model": predictor(models[0], observation),
            "SAC": lambda: [p.predict(observation, deterministic=True) for p in peers],
        }
    )
    yield versus("ensemble of 10, predict", times[10], "an ensemble of 1", times[1], 1e6)
    yield versus("ensemble of 10, predict", times[10], "one model's predict", times["model"], 1e6)
    yield versus("ensemble of 10, predict", times[10], "a loop over 10 SAC models", times["SAC"], 1e6)
    yield versus("ensemble of 50, predict", times[50], "an ensemble of 10", times[10], 1e6)


def collect():
    for envs in (1, 64):
        options = dict(learning_starts=0, gradient_steps=0)
        times = seconds_per_call({make: stepper(make(make_vec_env(ENV, envs), **options), 640) for make in (ours, sac)})
        yield versus(f"collection per step, {envs} envs", times[ours] / 640, "SB3 SAC", times[sac] / 640, 1e6)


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
        {"uniform": stepper(uniform, 100), "prioritised": stepper(_filled(ours, prioritized_replay=True), 100)}, 15
    )
    yield versus(
        "learn() per step, prioritised, a million stored", times["prioritised"] / 100, "uniform", times["uniform"] / 100
    )
    with tempfile.TemporaryDirectory() as folder:
        models = {"ours": uniform, "peer": _filled(sac)}
        for verb in ("save", "load"):
            calls = {
                name: lambda m=m, name=name, verb=verb: getattr(m, f"{verb}_replay_buffer")(f"{folder}/{name}")
                for name, m in models.items()
            }
            times, size = (
                seconds_per_call(calls, 3),
                Path(folder, "ours.pkl").stat().st_size / Path(folder, "peer.pkl").stat().st_size,
            )
            yield versus(
                f"{verb} a million steps ({size:.1f} times the bytes)", times["ours"], "SB3 SAC", times["peer"], 1
            )


def long_run():
    """Ten times the buffer's capacity."""
    model, laps = ours(buffer_size=2000), []
    for _ in range(10):
        started = time.perf_counter()
        model.learn(2000, reset_num_timesteps=False)
        laps.append((time.perf_counter() - started, psutil.Process().memory_info().rss))
    (early, early_memory), (late, late_memory) = np.median(laps[1:4], 0), np.median(laps[7:], 0)
    yield versus("learn() per step, laps 8 to 10 of the buffer", late / 2000, "laps 2 to 4", early / 2000)
    yield dict(measure="memory growth between those laps", ours=(late_memory - early_memory) / 1e6, unit="MB")


def _start(*arguments, **options):
    environment = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
    options |= dict(env=environment, preexec_fn=lambda: os.sched_setaffinity(0, ALL_CORES), text=True)
    return subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, **options)


def _finish(process):
    output = process.communicate()[0]
    if process.returncode:
        raise RuntimeError(f"{process.args} failed")
    return output


def start_up():
    commands = {
        "import": ["-c", "from sb3_neuroflow import NeuroFlow, Ensemble"],
        "sb3": ["-c", "import stable_baselines3"],
        "help": ["-m", "sb3_neuroflow", "--help"],
    }
    times = seconds_per_call({name: lambda c=c: _finish(_start(*c)) for name, c in commands.items()}, 5, 0)
    yield versus("import NeuroFlow and Ensemble", times["import"], "import stable_baselines3", times["sb3"], 1)
    yield versus("neuroflow --help", times["help"], "import stable_baselines3", times["sb3"], 1)


_TIMED_RUN = """
import sys, time, torch
from sb3_neuroflow import NeuroFlow
if sys.argv[1] == "one":
    torch.set_num_threads(1)
model = NeuroFlow("MlpPolicy", "Pendulum-v1", device="cpu").learn(1100)
started = time.perf_counter()
model.learn(2000, reset_num_timesteps=False)
print((time.perf_counter() - started) / 2000)
"""


def threads():
    def timed(mode, runs):
        return np.mean([float(_finish(process)) for process in [_start("-c", _TIMED_RUN, mode) for _ in range(runs)]])

    one, default, pair = np.median([[timed("one", 1), timed("default", 1), timed("default", 2)] for _ in range(3)], 0)
    yield versus("learn() per step, torch's default threads", default, "one thread", one)
    yield versus("learn() per step, two runs side by side", pair, "one run", default)


def workers():
    times = {}
    for count in (1, 2):
        with tempfile.TemporaryDirectory() as folder:
            started = time.perf_counter()
            _finish(
                _start(
                    "-m",
                    "sb3_neuroflow",
                    "train-ensemble",
                    "--env",
                    ENV,
                    "--members",
                    "4",
                    "-j",
                    str(count),
                    "-o",
                    folder,
                )
            )
            times[count] = time.perf_counter() - started
    yield versus("train-ensemble, 4 members, 2 workers", times[2], "1 worker", times[1], 1)


_C_LOOP = """
#include "policy.h"
static policy_state state;
volatile float sensor, motor;
int main(void) {
    for (int i = 0; i < 200000; i++) {
        float obs[3] = {sensor, 0.1f * (i % 7), 1.0f}, action[1];
        policy_step(&state, obs, action);
        motor = action[0];
    }
    return 0;
}
"""


def c_export():
    """Needs gcc and Debian's gcc-arm-none-eabi."""
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        export_c(ours().learn(1500), "policy.c")
        Path("main.c").write_text(_C_LOOP)
        build = ["-std=c99", "-Wall", "-Werror", "-O2", "policy.c", "main.c", "-lm"]
        subprocess.run(["gcc", *build], check=True)
        yield dict(
            measure="C step, gcc -O2",
            ours=seconds_per_call({"": lambda: subprocess.run("./a.out", check=True)}, 3)[""] * 5,
            unit="us",
        )
        board = [
            "-mcpu=cortex-m4",
            "-mthumb",
            "-mfpu=fpv4-sp-d16",
            "-mfloat-abi=hard",
            "-fstack-usage",
            "-Wl,--gc-sections",
        ]
        subprocess.run(
            ["arm-none-eabi-gcc", *board, "--specs=nano.specs", "--specs=nosys.specs", *build, "-o", "m4"],
            check=True,
            capture_output=True,
        )
        text, data, bss = map(int, subprocess.check_output(["arm-none-eabi-size", "m4"]).split()[6:9])
        stack = sum(int(line.split("\t")[1]) for line in next(Path().glob("*policy.su")).read_text().splitlines())
        yield dict(measure="Cortex-M4 flash, whole program", ours=(text + data) / 1024, unit="KB")
        yield dict(
            measure="Cortex-M4 RAM: the policy's stack and state",
            ours=(stack + 4 * ours().policy.state_width) / 1024,
            unit="KB",
        )
        yield dict(
            measure="Cortex-M4 RAM: the C library's static data",
            ours=(data + bss - 4 * ours().policy.state_width) / 1024,
            unit="KB",
        )


SECTIONS = {
    f.__name__: f
    for f in (learn, sizes, predict, ensemble, collect, million_steps, long_run, start_up, threads, workers, c_export)
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
    path = RESULTS / "speed.json"
    os.sched_setaffinity(0, {min(ALL_CORES)})  # JAX has no thread setting
    th.set_num_threads(1)
    for name in parser.parse_args().sections or SECTIONS:
        with threadpool_limits(1), contextlib.redirect_stdout(io.StringIO()):
            rows = [
                {key: round(x, 3) if isinstance(x, float) else x for key, x in row.items()} for row in SECTIONS[name]()
            ]
        print(*rows, sep="\n", flush=True)
        path.write_text(json.dumps((json.loads(path.read_text()) if path.is_file() else {}) | {name: rows}, indent=1))
    report.publish("speed")


if __name__ == "__main__":
    main()
