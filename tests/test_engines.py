"""Whole updates on the fast path compute what plain torch does, and whatever cannot run there still trains."""

import copy
import shutil
import warnings
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from benchmarks.tasks import Errand
from sb3_neuroflow import acceleration
from sb3_neuroflow._accel import lowering
from sb3_neuroflow.learning import extraction, rule
from sb3_neuroflow.learning.optimizer import OptimizerStep
from sb3_neuroflow.learning.update import Step
from sb3_neuroflow.networks.placement import extraction_flops
from sb3_neuroflow.networks.scan import torch_scan
from tests.helpers import IMAGE, LOPSIDED, VECTOR, Noise, assert_equals_plain_torch, on_tape, run_in, small, trained

MIXED = spaces.Dict(a=spaces.Box(-1, 1, (2, 2)), b=spaces.MultiDiscrete([3, 2], start=[-1, 4]), c=spaces.MultiBinary(2))
EVERYTHING = dict(cost_limit=1, elapsed_time=-1, prioritized_replay=True)
CASES = {
    "box": (Noise, {}),
    "default sizes": (Noise, dict(batch_size=256, policy_kwargs=dict(actor_neurons=80, critic_neurons=80))),
    "lopsided": (lambda: Noise(MIXED, LOPSIDED, cost=True), dict(n_steps=3, burn_in=2, cost_limit=1)),
    "discrete": (lambda: Noise(spaces.Discrete(40), spaces.Discrete(19, start=-1)), dict(ent_coef=0.1)),
    "ragged": (lambda: Noise(action_space=spaces.MultiDiscrete([2, 5, 3])), dict(policy_kwargs=dict(cell="cfc"))),
    "binary": (lambda: Noise(action_space=spaces.MultiBinary(3)), dict(policy_kwargs=dict(net_arch=[], n_critics=1))),
    "everything": (Errand, EVERYTHING),
    "one step": (Noise, dict(sequence_length=1, batch_size=1, max_grad_norm=None, policy_kwargs=dict(net_arch=[17]))),
} | {
    name: (Noise, dict(policy_kwargs=dict(activation_fn=activation, net_arch=[8, 8])))
    for name, activation in {
        "tanh": th.nn.Tanh,
        "softplus": th.nn.Softplus,
        "gelu": th.nn.GELU,
        "in-place relu": partial(th.nn.ReLU, inplace=True),
        "in-place leaky relu": partial(th.nn.LeakyReLU, inplace=True),
    }.items()
}


@pytest.mark.parametrize("case", CASES)
def test_the_tape_agrees_with_plain_torch(case):
    taped = trained(*CASES[case], compile=True)
    assert on_tape(taped)
    assert_equals_plain_torch(taped, *CASES[case])


@pytest.mark.parametrize(("kind", "decay"), [(th.optim.Adam, 0), (th.optim.Adam, 0.1), (th.optim.AdamW, 0.1)])
def test_our_adam_step_is_torchs(kind, decay):
    ours, theirs = (th.nn.Parameter(th.linspace(-1, 1, 9)) for _ in range(2))
    options = dict(lr=0.01, weight_decay=decay, betas=(0.8, 0.99))
    step, reference = OptimizerStep(kind([ours], **options)), kind([theirs], **options)
    assert step.obstacle is None
    for gradient in th.randn(30, 9):
        ours.grad, theirs.grad = gradient.clone(), gradient.clone()
        reference.step()
        with th.no_grad():
            step.apply(th.tensor(1e30), th.tensor(step.begin()))
    th.testing.assert_close(ours, theirs)


def add_to_the_loss(monkeypatch, extra):
    stock = rule.critic_loss
    monkeypatch.setattr(
        rule, "critic_loss", lambda errors, w: stock(errors, w) + extra(errors[0, 0] * 9).square().mean()
    )


@pytest.mark.parametrize(
    "extra",
    [
        lambda x: x * x.long(),
        lambda x: x * (x.relu().bool() + 0.5),
        lambda x: x.gather(1, (x[:, :1] > 0).long()),
        lambda x: th.nn.functional.layer_norm(x, x.shape[1:])[:, 0],
        lambda x: x.softmax(1)[:, 0],
        th.nn.functional.silu,
    ],
)
def test_a_loss_with_common_operations_stays_on_the_tape(extra, monkeypatch):
    add_to_the_loss(monkeypatch, extra)
    assert_equals_plain_torch(trained(Noise, {}, compile=True), Noise, {})


@pytest.mark.parametrize(
    ("extra", "named"),
    [
        (lambda x: x[..., (x[0] > 0).long()], "indexing by values that are computed"),
        (lambda x: x * x[0, 0].item(), "item"),
        (lambda x: x * x.tolist()[0][0], "tolist"),
        (lambda x: x * float(x.detach().numpy().max()), "numpy"),
        (lambda x: x * (x.long() + 1), "add on torch.int64"),
        (lambda x: x.double().exp2().float(), "float64"),
        (th.sin, "the operation sin"),
    ],
)
def test_any_other_loss_goes_to_torch_with_one_warning_that_names_the_operation(extra, named, monkeypatch):
    add_to_the_loss(monkeypatch, extra)
    with pytest.warns(UserWarning, match=named) as caught:
        model = trained(Noise, {})
    assert_equals_plain_torch(model, Noise, {})
    with warnings.catch_warnings(action="error"):
        model.train(1, batch_size=16)
    assert len(caught) == 1
    with pytest.raises(ValueError, match=f"compile=True.*{named}"):
        trained(Noise, {}, compile=True)


@pytest.mark.parametrize("observed", [VECTOR, spaces.Discrete(5)])
@pytest.mark.parametrize("acted", [VECTOR, spaces.MultiDiscrete([2, 3, 2])])
@pytest.mark.parametrize("critic_neurons", [None, 10])
def test_mixed_windows_on_the_tape_equal_plain_torch(observed, acted, critic_neurons):
    options = dict(sequence_length=None, policy_kwargs=dict(critic_neurons=critic_neurons))
    make = partial(Noise, observed, acted)
    assert_equals_plain_torch(trained(make, options, compile=True), make, options)


def test_a_few_weights_that_adam_moved_on_rounding_noise_do_not_drop_a_recording():
    start, moved = np.zeros(1000), np.full(1000, 1e-3)
    few, many = (moved * np.where(np.arange(1000) < flipped, -1, 1) for flipped in (5, 50))
    assert acceleration._agree([few], [moved], [start])
    assert not acceleration._agree([many], [moved], [start])
    assert not acceleration._agree([few], [moved], [0.0])  # as for a gradient


def test_a_recording_that_differs_from_torch_is_dropped(monkeypatch):
    monkeypatch.setitem(lowering.RULES, "tanh_backward", lowering.RULES["sigmoid_backward"])
    options = dict(policy_kwargs=dict(activation_fn=th.nn.Tanh))
    with pytest.warns(UserWarning, match="differ from torch's"):
        model = trained(Noise, options)
    assert_equals_plain_torch(model, Noise, options)


@pytest.mark.parametrize("shared", [True, False])
def test_behind_an_extractor_the_liquid_networks_stay_on_the_tape(shared):
    space = spaces.Dict(picture=IMAGE, time=spaces.Box(0, 2, (1,)), secret=VECTOR)
    options = dict(elapsed_time="time", critic_only=["secret"], burn_in=1, prioritized_replay=True)
    make, options = partial(Noise, space), options | dict(policy_kwargs=dict(share_features_extractor=shared))
    model, untrained = trained(make, options, compile=True), small(make(), **options)
    (runner,) = model._learner.engine._runners.values()
    assert type(runner._job.runner._engine._built[0]).__name__ == "Tape"
    for name in ("actor", "critic"):
        before, after = (next(getattr(x, name).features_extractor.parameters()) for x in (untrained, model))
        assert (after - before).abs().max() > 2e-4  # more than weight decay does
    th.testing.assert_close(model.critic.flat, trained(make, options, compile=False).critic.flat, atol=2e-4, rtol=0)


def test_the_work_that_decides_on_a_gpu_is_that_of_one_picture():
    # NatureCNN on 36 x 36 x 1, as (outputs, inputs of each): three convolutions and a linear layer.
    layers = (8 * 8 * 32, 8 * 8), (3 * 3 * 64, 4 * 4 * 32), (64, 3 * 3 * 64), (512, 64)
    assert extraction_flops(small(Noise(IMAGE), "CnnPolicy").policy) == sum(2 * a * b for a, b in layers)


def test_an_extractor_gets_the_gradient_that_one_pass_of_autograd_gives():
    model, seen = small(Noise(IMAGE), "CnnPolicy", learning_starts=100, max_grad_norm=None).learn(60), []
    model.train(1)
    stock, policy = extraction.ExtractingUpdate.__call__, copy.deepcopy(model.policy)
    with mock.patch.object(extraction.ExtractingUpdate, "__call__", lambda *x: seen.append(x) or stock(*x)):
        model.train(1)
    ((job, _, inputs),) = seen
    step, core = Step.split(inputs)[0], job._core
    losses, *_ = rule.evaluate(
        policy, core.windows(inputs[3:]), core.span, step.knobs, core.terms, step.normal, None, torch_scan
    )
    expected = th.autograd.grad(losses.critic + losses.actor, list(policy.critic.features_extractor.parameters()))
    for parameter, gradient in zip(model.critic.features_extractor.parameters(), expected, strict=True):
        th.testing.assert_close(parameter.grad, gradient, atol=1e-4 * gradient.abs().max(), rtol=1e-3)


def test_demanding_the_fast_path_fails_before_the_first_step():
    model = small(Noise(), compile=True, policy_kwargs=dict(optimizer_class=th.optim.SGD))
    with pytest.raises(ValueError, match="the optimiser SGD"):
        model.learn(100)
    assert model.num_timesteps == 0


TRAIN = """
from tests.helpers import VECTOR, Noise, small
model = small(Noise(), prioritized_replay=True).learn(25)
print(model._n_updates, model.predict([0, 0, 0])[0].shape, model.ask([[0, 0, 0]], []).value().shape)
"""


@pytest.mark.parametrize("cause", ["missing accelerator", "NUMBA_DISABLE_JIT"])
def test_without_the_accelerator_a_model_trains_and_predicts(package, cause):
    if cause == "missing accelerator":
        shutil.rmtree(package / "_accel")
    done = run_in(package, TRAIN, NUMBA_DISABLE_JIT=str(int(cause == "NUMBA_DISABLE_JIT")))
    assert done.stdout.strip() == "5 (1,) (1,)"
    assert done.stderr.count("plain torch") == 1 and cause in done.stderr


def test_a_read_only_install_with_no_compiler_trains(package):
    for folder in {path.parent for path in package.rglob("*.py")}:
        (folder / "__pycache__").touch()  # unlike file modes, this stops root as well
    nowhere = str(package / "py.typed" / "cache")
    done = run_in(package, TRAIN, PATH="", HOME=nowhere, XDG_CACHE_HOME=nowhere, NUMBA_CACHE_DIR="")
    assert (done.stdout.strip(), done.stderr) == ("5 (1,) (1,)", "")


def test_the_kernel_cache_follows_its_helpers_and_survives_damage(package):
    accel = package / "_accel"
    (accel / "trial.py").write_text(
        "from .helper import value\nfrom .jit import kernel\n@kernel\ndef run():\n    return value()\n"
    )

    def result_and_hits(value):
        (accel / "helper.py").write_text(f"from .jit import jit\n@jit\ndef value():\n    return {value}\n")
        code = "from sb3_neuroflow._accel.trial import run; print(run(), len(run.stats.cache_hits))"
        return run_in(package, code, NUMBA_CACHE_DIR="cache").stdout.split()

    assert [result_and_hits(value) for value in (1, 1, 22)] == [["1", "0"], ["1", "1"], ["22", "0"]]
    for pattern in ("*.nbc", "*.nbi"):
        for path in Path("cache").rglob(pattern):
            path.write_bytes(b"")
        assert result_and_hits(22) == ["22", "0"]
    assert result_and_hits(22) == ["22", "1"]
