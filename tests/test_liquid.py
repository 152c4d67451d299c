import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from ncps.torch import CfCCell

from sb3_neuroflow import NeuroFlow, inspection
from sb3_neuroflow._accel.scan import kernel_scan
from sb3_neuroflow.networks.actor import Actor
from sb3_neuroflow.networks.cells import CELLS
from sb3_neuroflow.networks.critic import Critic
from sb3_neuroflow.networks.network import Core
from sb3_neuroflow.networks.scan import torch_scan
from sb3_neuroflow.networks.wiring import encoder_wiring
from sb3_neuroflow.spaces import action_type


@pytest.fixture(autouse=True)
def seeded():
    th.manual_seed(0)


def core(neurons, cell):
    return Core(4, 3, neurons, 0.5, cell, None, normalized=True, actions=1, foreseen=5, outcomes=2)


def later_steps(rows):
    """Inputs whose last entry says that no episode starts."""
    return th.randn(rows, 4) * th.tensor([1, 1, 1, 0])


def an_actor(cell):
    return Actor(core(20, cell), 12, [], 2)


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("timed", [False, True])
@pytest.mark.parametrize(("steps", "windows", "neurons"), [(1, 1, 1), (2, 3, 4), (9, 5, 7), (16, 16, 32), (3, 2, 150)])
def test_kernel_and_torch_cell_agree_in_values_and_gradients(cell, timed, steps, windows, neurons):
    width = len(CELLS[cell].gates) * neurons
    given = 3 * th.randn(steps, windows, width), th.randn(neurons, width) / neurons**0.5, th.randn(windows, neurons)
    given = [x.requires_grad_() for x in given]
    keep, weights = (th.rand(steps, windows) > 0.2).float(), th.randn(steps, windows, neurons)
    elapsed = th.tensor([0.0, 0.3, 1.0, 4.0])[th.randint(4, keep.shape)] if timed else None
    results = []
    for run in (kernel_scan, torch_scan):
        states = run(CELLS[cell].step, *given, keep, elapsed)
        assert ("KernelScan" in type(states.grad_fn).__name__) == (run is kernel_scan)
        with th.no_grad():
            th.testing.assert_close(run(CELLS[cell].step, *given, keep, elapsed), states)
        results.append((states, *th.autograd.grad((states * weights).sum(), given)))
    th.testing.assert_close(*results, atol=3e-5, rtol=1e-4)


@pytest.mark.parametrize("elapsed", [1.0, 2.5])
def test_plain_cell_agrees_with_ncps(elapsed):
    actor = an_actor("cfc")
    actor.flat.data += 0.3 * th.randn_like(actor.flat)
    w, reference = actor.weights(), CfCCell(actor.n_inter, actor.n_command, backbone_layers=0)
    layers = reference.time_a, reference.time_b, reference.ff1, reference.ff2
    matrices, biases = th.cat((w["command"], w["recurrent"])).chunk(4, 1), w["command_bias"][0].chunk(4)
    for layer, matrix, bias in zip(layers, matrices, biases, strict=True):
        layer.load_state_dict({"weight": matrix.T, "bias": bias})
    state, times = th.randn(3, actor.n_command), th.full((3, 1), elapsed)
    inputs = later_steps(3)
    th.testing.assert_close(
        actor.act(w, inputs, state, times)[1], reference(actor.drive(w, inputs)[0], state, times)[0]
    )


def test_the_gru_agrees_with_torch():
    actor = an_actor("gru")
    actor.flat.data += 0.3 * th.randn_like(actor.flat)
    w, reference = actor.weights(), th.nn.GRUCell(actor.n_inter, actor.n_command)
    (update, reset, drive, deaf), heard = w["command"].T.chunk(4), w["recurrent"].T.chunk(4)
    biases = w["command_bias"][0].chunk(4)
    assert not deaf.any() and not heard[2].any()
    reference.load_state_dict(
        dict(
            weight_ih=th.cat((reset, update, drive)),
            weight_hh=th.cat((heard[1], heard[0], heard[3])),
            bias_ih=th.cat((biases[1], biases[0], biases[2])),
            bias_hh=th.cat((th.zeros(2 * actor.n_command), biases[3])),
        )
    )
    inputs, state = later_steps(3), th.randn(3, actor.n_command)
    th.testing.assert_close(actor.act(w, inputs, state, None)[1], reference(actor.drive(w, inputs)[0], state))


def test_liquid_cell_by_hand():
    # k = sigmoid(log 3) = 0.75, and the target is sigmoid(0) * tanh(atanh 0.8) = 0.4.
    gates, state = np.float32([[np.log(3), 0, np.arctanh(0.8)]]), np.float32([[-0.4]])
    for elapsed, kept in ((None, 0.75), (np.float32([[2]]), 0.5625), (np.float32([[0]]), 1)):
        assert CELLS["liquid"].step(gates, state, elapsed) == pytest.approx(kept * -0.4 + (1 - kept) * 0.4, abs=1e-6)


@pytest.mark.parametrize("cell", CELLS)
def test_stepping_equals_the_pass_over_a_window(cell):
    actor = an_actor(cell)
    inputs, keep, state = th.randn(12, 3, 4), (th.rand(12, 3) > 0.2).float(), th.randn(3, actor.n_command)
    w = {name: weight.detach() for name, weight in actor.weights().items()}
    rows = inputs.flatten(0, 1)
    whole = actor.read_out(w, *actor.unroll(w, rows, state, keep, None, kernel_scan), rows).view(12, 3, 2)
    w, state = {name: weight.numpy() for name, weight in w.items()}, state.numpy()
    for t in range(12):
        outputs, state = actor.act(w, inputs[t].numpy(), state * keep[t, :, None].numpy(), None)
        np.testing.assert_allclose(outputs, whole[t], atol=1e-6)


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("rows", [1, 4, 8])  # 8 is the layer's width
def test_elapsed_times_per_row_equal_row_by_row_results(cell, rows):
    actor = an_actor(cell)
    w, inputs, state, elapsed = actor.weights(), th.randn(rows, 4), th.randn(rows, 8), 3 * th.rand(rows, 1)
    alone = th.cat([actor.act(w, inputs[[i]], state[[i]], elapsed[[i]])[1] for i in range(rows)])
    th.testing.assert_close(actor.act(w, inputs, state, elapsed)[1], alone)
    th.testing.assert_close(actor.unroll(w, inputs, state, th.ones(1, rows), elapsed.T, kernel_scan)[1], alone)


@pytest.mark.parametrize("cell", CELLS)
def test_an_unwired_synapse_has_no_effect_gates_included(cell):
    actor = an_actor(cell)
    inputs, state = later_steps(1), th.randn(1, 8)
    before = actor.act(actor.weights(), inputs, state, None)[0]
    actor.flat.data += 100 * (actor.mask == 0)
    w = actor.weights()
    assert th.equal(actor.act(w, inputs, state, None)[0], before)
    effect = th.autograd.functional.jacobian(lambda h: actor.act(w, inputs, h, None)[1], state)[0, :, 0].T
    wired, others = actor.unpack(actor.mask)["recurrent"][:, :8] == 1, ~th.eye(8, dtype=th.bool)
    assert th.equal((effect != 0)[others], wired[others])


@pytest.mark.parametrize("sparsity", [0, 0.25, 0.5, 0.8])
def test_sparsity_is_the_share_of_unwired_synapses(sparsity):
    for mask in encoder_wiring(20, 80, sparsity, seed=1):
        assert 1 - mask.mean() == pytest.approx(sparsity, abs=0.04)


def test_wiring_follows_the_seed_and_the_default_actor_is_small():
    first, same, other = (NeuroFlow("MlpLiquidPolicy", "Pendulum-v1", seed=seed) for seed in (1, 1, 2))
    assert th.equal(first.actor.mask, same.actor.mask)
    assert not th.equal(first.actor.mask, other.actor.mask)
    assert inspection.weight_counts(first)["actor"][0] <= 15_000


def test_even_the_slowest_neuron_takes_in_an_episodes_first_step():
    actor = an_actor("liquid")
    actor.flat.data.zero_()
    actor.unpack(actor.flat.data)["command_bias"][0, -8:] = 20  # so that each neuron's target is sigmoid(1)
    first, later = (
        actor.act(actor.weights(), th.eye(4)[[3, 0]], th.zeros(2, 8), None)[1][:, -1] / th.tensor(1.0).sigmoid()
    )
    assert (first.item(), later.item()) == pytest.approx((1 / (1 + 100 * np.exp(-6)), 1 / 101), rel=1e-4)


def test_the_heads_norm_is_torchs_rms_norm():
    critic = Critic(core(10, "liquid"), 4, action_type(spaces.Discrete(1)), heads=2, hidden=[6])
    w, x = critic.weights(), th.randn(2, 5, 6, requires_grad=True)
    ours = critic._later_layers(w, x)[0]
    theirs = th.nn.functional.rms_norm(x, (6,), eps=1e-5).relu() @ w["dense1"] + w["dense1_bias"]
    th.testing.assert_close(ours, theirs)
    th.testing.assert_close(*(th.autograd.grad(y.square().sum(), x) for y in (ours, theirs)))
