import json
import pickle
import re
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from benchmarks.tasks import Errand
from sb3_neuroflow import Ensemble
from sb3_neuroflow.cli import main
from sb3_neuroflow.export import export_c, export_onnx
from sb3_neuroflow.export.step import ExportedStep
from tests.helpers import IMAGE, LOPSIDED, VECTOR, Noise, at, observations, small, stir

STEPS, ENVS = 1000, 3
OFFSET = spaces.Discrete(3, start=-1)
MIXED = spaces.Dict(
    {"*/ a": VECTOR, "cell": OFFSET, "bits": spaces.MultiBinary(2), "grid": spaces.MultiDiscrete([2, 3])}
)


def model(env, seed=0, **options):
    trained = stir(small(env, seed=seed, **options).learn(25), seed)
    w = trained.actor.unpack(trained.actor.flat.data)
    for name in ("inter", "command"):
        w[name] *= 3
    for name in ("motor_bias", "dense0_bias"):  # or one discrete action would always win
        w[name] *= 0
    return trained


def members(make_env, **options):
    return [
        model(make_env(), seed, policy_kwargs=dict(actor_neurons=10 + 5 * (seed % 2)), **options) for seed in range(3)
    ]


AGENTS = {
    "lopsided under VecNormalize": lambda: model(
        VecNormalize(make_vec_env(lambda: Noise(spaces.Box(990, 1010, (3,)), LOPSIDED)))
    ),
    "offset": lambda: model(Noise(OFFSET, OFFSET), policy_kwargs=dict(cell="cfc")),
    "dict": lambda: model(Noise(MIXED, spaces.MultiDiscrete([2, 4], start=[3, -1]))),
    "image": lambda: model(
        Noise(IMAGE),
        policy="CnnPolicy",
        policy_kwargs=dict(features_extractor_kwargs=dict(features_dim=4)),
    ),
    "symbols and flags": lambda: model(
        Noise(spaces.Discrete(9), spaces.MultiBinary(2)), policy_kwargs=dict(cell="gru")
    ),
    "voting with masks and time": lambda: Ensemble(members(Errand, elapsed_time=-1), weights=[1, 1, 2]),
    "median": lambda: Ensemble(members(Noise), method="median"),
}

RUN_ONNX = """
import pickle, sys
import numpy as np, onnxruntime
session, (inputs, starts) = onnxruntime.InferenceSession("policy.onnx"), pickle.load(open("inputs", "rb"))
width = {port.name: port.shape for port in session.get_inputs()}["state"][1]
results = []
for rows in (1, starts.shape[1]):
    state, actions = np.zeros((rows, width), np.float32), []
    for t in range(len(starts)):
        state[starts[t, :rows]] = 0
        feed = {"state": state} | {name: x[t, :rows] for name, x in inputs.items()}
        action, state = session.run(["action", "next_state"], feed)
        actions.append(action)
    results.append(np.array(actions))
assert not {"torch", "stable_baselines3"} & sys.modules.keys()
pickle.dump(results, open("outputs", "wb"))
"""

RUN_C = """
#include <stdio.h>
#include "policy.h"
int main(void) {{
    policy_state state;
    {declarations};
    for (int start; (start = getchar()) != EOF;) {{
        if (start) policy_reset(&state);
        if ({reads}) return 1;
        policy_step(&state, {names});
        fwrite(action, sizeof action, 1, stdout);
    }}
    return 0;
}}
"""


def record(agent):
    """The exported graph's inputs, the episode starts, and what predict does."""
    rng, space = np.random.default_rng(0), getattr(agent, "env", None) and agent.env.observation_space
    wrapper = agent.get_vec_normalize_env() if space else None
    obs, starts = observations(agent.observation_space, STEPS, ENVS), rng.random((STEPS, ENVS)) < 0.03
    starts[0] = True
    masks = rng.permuted(np.tile([True, True, False], (STEPS, ENVS, 1)), axis=2) if agent.uses_action_masks else None
    actions, state = [], None
    for t in range(STEPS):
        seen = wrapper.normalize_obs(obs[t]) if wrapper else at(obs, t)
        action, state = agent.predict(seen, state, starts[t], True, None if masks is None else masks[t])
        actions.append(action)
    inputs = {f"obs.{key}": x for key, x in obs.items()} if isinstance(obs, dict) else {"obs": obs}
    inputs = {name: x.astype(np.float32) if x.dtype == np.int8 else x for name, x in inputs.items()}
    assert len(np.unique(actions, axis=0)) > 3
    return inputs | ({} if masks is None else {"action_masks": masks}), starts, np.array(actions)


def run_c(inputs, starts, dtype):
    ports = (
        re.search(r"policy_step\(policy_state \*state, (.*)\);", Path("policy.h").read_text())[1]
        .replace("const ", "")
        .split(", ")
    )
    names = [re.search(r"(\w+)\[", port)[1] for port in ports]
    reads = " || ".join(f"!fread({name}, sizeof {name}, 1, stdin)" for name in names[:-1])
    Path("main.c").write_text(RUN_C.format(declarations="; ".join(ports), reads=reads, names=", ".join(names)))
    subprocess.run(["gcc", "-std=c99", "-Wall", "-Werror", "-O2", "main.c", "policy.c", "-lm"], check=True)
    stream = b"".join(x[t, 0].tobytes() for t in range(STEPS) for x in (starts, *inputs.values()))
    return np.frombuffer(subprocess.run(["./a.out"], input=stream, capture_output=True, check=True).stdout, dtype)


@pytest.mark.parametrize("case", AGENTS)
def test_onnx_runtime_and_c_match_predict(case):
    agent = AGENTS[case]()
    inputs, starts, expected = record(agent)
    export_onnx(agent, "policy.onnx")
    assert b"site-packages" not in Path("policy.onnx").read_bytes()
    Path("inputs").write_bytes(pickle.dumps((inputs, starts)))
    subprocess.run([sys.executable, "-c", RUN_ONNX], check=True)
    single, batch = pickle.loads(Path("outputs").read_bytes())
    tolerance = 5e-4 if "lopsided" in case else 1e-4  # one of its actions spans 38, which magnifies float32 rounding
    np.testing.assert_allclose(batch, expected, atol=tolerance, rtol=0)
    np.testing.assert_allclose(single, expected[:, :1], atol=tolerance, rtol=0)
    if shutil.which("gcc") is None:
        pytest.skip("the C half needs gcc")
    export_c(agent, "policy.c")
    assert not re.search(r"\b(malloc|calloc|fopen)\(", Path("policy.c").read_text())
    np.testing.assert_allclose(run_c(inputs, starts, batch.dtype), expected[:, 0].ravel(), atol=tolerance, rtol=0)


@pytest.mark.skipif(shutil.which("gcc") is None, reason="needs gcc")
def test_the_command_writes_policies_that_link_into_one_program():
    small(Noise()).save("model")
    main(["export", "model.zip", "--format", "c"])
    main(["export", "model.zip", "model.zip", "-o", "out/my-pair.c"])
    subprocess.run(["gcc", "-shared", "-fPIC", "policy.c", "out/my-pair.c"], check=True)
    assert "int my_pair_step(" in Path("out/my-pair.h").read_text()


def test_what_cannot_be_exported_is_named(monkeypatch):
    with pytest.raises(ValueError, match=r"1 \(SAC\) is not one"):
        export_onnx(Ensemble([small(Noise()), SAC("MlpPolicy", Noise(), buffer_size=1)]), "policy.onnx")
    with pytest.raises(ValueError, match="named after the file"):
        export_c(small(Noise()), '1"; evil.c')
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(ImportError, match=r"sb3_neuroflow\[export\]"):
        export_onnx(small(Noise()), "policy.onnx")


RUN_FAULTS = """
#include <math.h>
#include <stdio.h>
#include "policy.h"
int main(void) {
    const float obs[4][3] = {{.1, .2, .3}, {NAN, .2, .3}, {.1, INFINITY, .3}, {.3, .2, .1}}, running[1] = {1.5};
    float action[1];
    policy_state state;
    policy_reset(&state);
    for (int t = 0; t < 4; t++) {
        int fault = t ? policy_step(&state, obs[t], action) : policy_step_after(&state, obs[t], running, action);
        printf("%.7f %d %.7f\\n", action[0], fault, state.disagreement);
    }
    return 0;
}
"""


def test_exports_take_over_and_outlast_a_faulty_reading():
    ensemble = Ensemble([model(Noise(), seed, smoothness=1) for seed in range(2)])
    seen = np.float32([[0.1, 0.2, 0.3], [np.nan, 0.2, 0.3], [0.1, np.inf, 0.3], [0.3, 0.2, 0.1]])
    first = ensemble.consult(seen[0], previous_action=[1.5])
    last = ensemble.consult(seen[3], first.state)
    assert abs(first.action - ensemble.consult(seen[0]).action) > 0.01
    held = first.action[0], 1, 1
    expected = [(first.action[0], 0, first.disagreement), held, held, (last.action[0], 0, last.disagreement)]

    export_onnx(ensemble, "policy.onnx", hand_over=True)
    session, results = onnxruntime.InferenceSession("policy.onnx"), []
    state = np.zeros((1, session.get_inputs()[1].shape[1]), np.float32)
    for obs, previous in zip(seen, np.float32([1.5, np.nan, np.nan, np.nan]), strict=True):
        action, state, *more = session.run(None, dict(obs=obs[None], state=state, previous_action=[[previous]]))
        results.append((action[0, 0], *(x[0] for x in more)))
    np.testing.assert_allclose(results, expected, atol=1e-5)
    metadata = session.get_modelmeta().custom_metadata_map
    assert json.loads(metadata["action_space"]) == dict(type="Box", low=[-2], high=[2], shape=[1], dtype="float32")
    assert json.loads(metadata["observation_names"]) == ["obs[0]", "obs[1]", "obs[2]"]
    assert metadata["sb3_neuroflow_version"] == version("sb3_neuroflow")

    if shutil.which("gcc") is None:
        pytest.skip("the C half needs gcc")
    export_c(ensemble, "policy.c")
    Path("main.c").write_text(RUN_FAULTS)
    subprocess.run(["gcc", "-std=c99", "-Wall", "-Werror", "-O2", "main.c", "policy.c", "-lm"], check=True)
    np.testing.assert_allclose(
        np.loadtxt(subprocess.check_output(["./a.out"], text=True).splitlines()), expected, atol=1e-5
    )
    assert (
        b"remove the check for NaN"
        in subprocess.run(["gcc", "-ffast-math", "-c", "policy.c"], capture_output=True).stderr
    )


def test_a_symbol_outside_its_space_is_a_fault():
    step = ExportedStep(model(Noise(OFFSET, OFFSET)), hand_over=True)
    state = step.example_inputs(2)["state"]
    action, after, fault = step(th.tensor([2, 1]), state, th.tensor([1, 1]))
    assert (action[0], fault.tolist()) == (1, [True, False]) and after[0].count_nonzero() == 1
