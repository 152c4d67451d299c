"""Predicting, in Python and in C."""

import contextlib
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from sb3_contrib import RecurrentPPO

from benchmarks.speed.timing import ENV, ours, predictor, sac, seconds_per_call, versus
from sb3_neuroflow import Ensemble
from sb3_neuroflow.export import export_c


def predict():
    model, peer, recurrent = ours(), sac(), RecurrentPPO("MlpLstmPolicy", ENV, device="cpu")
    for rows in (1, 256):
        observation = np.random.default_rng(0).random((rows, 3), dtype=np.float32)
        times = seconds_per_call({"ours": predictor(model, observation), "peer": predictor(recurrent, observation)})
        yield versus(f"predict, batch of {rows}", times["ours"], "RecurrentPPO", times["peer"], 1e6)
    one, controller = observation[0], model.controller()
    times = seconds_per_call(
        {"ours": lambda: controller.act(one), "peer": lambda: peer.predict(one, deterministic=True)}
    )
    yield versus("controller().act", times["ours"], "SAC's predict", times["peer"], 1e6)


def ensemble():
    observation = np.ones((1, 3), np.float32)
    models, peers = [ours(seed=seed) for seed in range(50)], [sac() for _ in range(10)]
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
        chip = ["-mcpu=cortex-m4", "-mthumb", "-mfpu=fpv4-sp-d16", "-mfloat-abi=hard"]
        link = ["-fstack-usage", "-Wl,--gc-sections", "--specs=nano.specs", "--specs=nosys.specs"]
        subprocess.run(["arm-none-eabi-gcc", *chip, *link, *build, "-o", "m4"], check=True, capture_output=True)
        text, data, bss = map(int, subprocess.check_output(["arm-none-eabi-size", "m4"]).split()[6:9])
        stack = sum(int(line.split("\t")[1]) for line in next(Path().glob("*policy.su")).read_text().splitlines())
    state = 4 * sum(ours().policy.acting_layout)
    sizes = {
        "flash, whole program": text + data,
        "RAM: the policy's stack and state": stack + state,
        "RAM: the C library's static data": data + bss - state,
    }
    yield from (dict(measure=f"Cortex-M4 {name}", ours=size / 1024, unit="KB") for name, size in sizes.items())
