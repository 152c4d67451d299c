"""A new cell is one file."""

import json

import numpy as np
import pytest
import torch as th

from sb3_neuroflow.networks.cells import CELLS
from tests.helpers import Noise, assert_equals_plain_torch, run_in, trained

TRIAL_CELL = '''
"""h' = (h + sigmoid(rate) tanh(value)) / 2"""
import torch as th
from sb3_neuroflow.arrays import ops
from sb3_neuroflow.networks.cells import Cell

def step(gates, state, elapsed):
    xp, n = ops(gates), state.shape[-1]
    return (state + xp.sigmoid(gates[..., :n]) * xp.tanh(gates[..., n:])) / 2

CELL = Cell(step, ("rate", "value"), (1.0, 1.0), lambda n: th.ones(2 * n), th.ones_like)
'''
USE_IT = """
import json, numpy as np, onnxruntime, torch as th
from sb3_neuroflow import NeuroFlow
from sb3_neuroflow.export import export_onnx
from tests.helpers import Noise, assert_same_parameters, small

fast, plain = (small(Noise(), compile=mode, policy_kwargs=dict(cell="trial")).learn(30) for mode in (True, False))
assert_same_parameters(fast, plain, atol=1e-4, rtol=1e-2)
fast.actor.flat.data.zero_()  # so that each gate is its bias of 1
fast.save("model")
model, obs = NeuroFlow.load("model"), np.zeros((1, 3), np.float32)
state = np.full_like(model.predict(obs)[1][0], 0.5)
export_onnx(model, "policy.onnx")
exported = onnxruntime.InferenceSession("policy.onnx").run(["next_state"], dict(obs=obs, state=state))[0]
asked = model.ask(np.zeros((2, 3)), [[0.0]]).command
print(json.dumps([float(x) for x in (model.predict(obs, (state,))[1][0][0, 0], exported[0, 0], asked[1, 0])]))
"""


def test_a_cell_in_one_file_trains_and_exports_with_its_own_equations(package):
    (package / "networks" / "cells" / "trial.py").write_text(TRIAL_CELL)
    drive = np.tanh(1) / (1 + np.exp(-1))
    printed = json.loads(run_in(package, USE_IT).stdout.splitlines()[-1])
    assert printed == pytest.approx([(0.5 + drive) / 2, (0.5 + drive) / 2, 0.75 * drive], abs=1e-6)


def mixing_step(gates, state, elapsed):
    """Each neuron hears the mean of all, so no formula for one neuron describes it."""
    return CELLS["liquid"].step(gates, state, elapsed) - 0.5 * state.mean(-1)[..., None]


def test_a_cell_that_mixes_its_neurons_is_computed_by_its_own_equations_too(monkeypatch):
    monkeypatch.setitem(CELLS, "mixing", CELLS["liquid"]._replace(step=mixing_step))
    options = dict(policy_kwargs=dict(cell="mixing"))
    model = trained(Noise, options, compile=True)
    assert_equals_plain_torch(model, Noise, options)
    assert not th.allclose(model.critic.flat, trained(Noise, {}).critic.flat, atol=1e-5)
