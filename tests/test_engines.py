"""The tape and the compiler must compute what plain torch does."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.tasks import Errand
from sb3_neuroflow.algorithm import engines
from sb3_neuroflow.learning.optimizer import Descent
from sb3_neuroflow.tape.recorder import Tape
from tests.helpers import LOPSIDED, ROOT, Noise, assert_same_parameters, small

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
    "tanh": (Noise, dict(policy_kwargs=dict(activation_fn=th.nn.Tanh, net_arch=[8, 8]))),
}


def trained(make_env, options, **more):
    model = small(make_env(), learning_starts=60, learning_rate=1e-4, **options, **more)
    return model.learn(66)


@pytest.mark.parametrize("case", CASES)
def test_the_tape_agrees_with_plain_torch(case, monkeypatch):
    taped = trained(*CASES[case])
    runners = [*taped.trainer._runners.values(), taped._collector._step]
    assert all(isinstance(runner.engine, Tape) for runner in runners)
    monkeypatch.setattr(engines, "taped", lambda *arguments, **_: engines.plain(*arguments))
    plain = trained(*CASES[case])
    assert_same_parameters(taped, plain, atol=3e-5, rtol=2e-3)
    for name, value in plain.logger.name_to_value.items():
        assert taped.logger.name_to_value[name] == pytest.approx(value, rel=1e-3, abs=1e-5), name


@pytest.mark.skipif(not engines.has_compiler(), reason="needs a C++ compiler")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_compiled_update_agrees_and_schedules_do_not_recompile_it(capsys):
    schedules = EVERYTHING | dict(critic_learning_rate="lin_1e-3", importance_exponent=lambda left: 1 - left / 2)
    compiled, taped = (trained(Errand, schedules, compile=flag) for flag in (True, False))
    assert capsys.readouterr().err.count("compiling its update") == 1
    assert_same_parameters(compiled, taped, atol=3e-5, rtol=2e-3)


@given(*[st.sampled_from([1, 3, 16, 35, 130])] * 3, st.booleans(), st.booleans())
def test_the_tapes_matrix_product_for_any_shape_and_layout(rows, depth, columns, flip_left, flip_right):
    def product(left, right, bias):
        return [th.addmm(bias, left.T if flip_left else left, right.T if flip_right else right)]

    shapes = (rows, depth)[:: -1 if flip_left else 1], (depth, columns)[:: -1 if flip_right else 1], (columns,)
    tape, inputs = Tape(product, [th.zeros(shape) for shape in shapes]), [th.randn(shape) for shape in shapes]
    np.testing.assert_allclose(tape(*[x.numpy() for x in inputs])[0], product(*inputs)[0], atol=1e-4)


@pytest.mark.parametrize(("kind", "decay"), [(th.optim.Adam, 0), (th.optim.Adam, 0.1), (th.optim.AdamW, 0.1)])
def test_our_adam_step_is_torchs(kind, decay):
    ours, theirs = (th.nn.Parameter(th.linspace(-1, 1, 9)) for _ in range(2))
    descent, reference = Descent(kind([ours], weight_decay=decay)), kind([theirs], lr=0.01, weight_decay=decay)
    assert descent.traceable
    for gradient in th.randn(30, 9):
        theirs.grad = gradient.clone()
        reference.step()
        with th.no_grad():
            descent.apply([gradient], *th.tensor(descent.begin(0.01)))
    th.testing.assert_close(ours, theirs)


def test_an_activation_that_the_tape_lacks_runs_on_plain_torch():
    model = small(Noise(), policy_kwargs=dict(activation_fn=th.nn.GELU)).learn(25)
    assert model._n_updates == 5
    assert not isinstance(next(iter(model.trainer._runners.values())).engine, Tape)


@pytest.mark.parametrize(
    ("activation", "steps", "mode", "compiler", "compiles"),
    [
        (th.nn.GELU, 1e5, "auto", True, True),
        (th.nn.GELU, 1e4, "auto", True, False),
        (th.nn.GELU, 1e5, "auto", False, False),
        (th.nn.GELU, 1e5, False, True, False),
        (th.nn.ReLU, 1e5, "auto", True, False),
    ],
)
def test_auto_compiles_a_long_run_that_the_tape_cannot_take(activation, steps, mode, compiler, compiles, monkeypatch):
    calls = []
    monkeypatch.setattr(engines, "has_compiler", lambda: compiler)
    monkeypatch.setattr(engines, "compiled", lambda *arguments: calls.append(1) or engines.plain(*arguments))
    model = small(Noise(), compile=mode, policy_kwargs=dict(activation_fn=activation))
    model.learn(steps, lambda *_: model._n_updates < 2)
    assert calls == [1] * compiles


def test_replaced_or_frozen_parameters_are_respected():
    model = small(Noise()).learn(25)
    model.policy.load_from_vector(model.policy.parameters_to_vector())  # gives every parameter new storage
    model.actor.requires_grad_(False)
    actor, critic = model.actor.flat.clone(), model.critic.flat.clone()
    model.learn(5)
    assert th.equal(model.actor.flat, actor)
    assert not th.equal(model.critic.flat, critic)


def test_a_read_only_install_with_no_compiler_trains(tmp_path):
    package = shutil.copytree(
        ROOT / "sb3_neuroflow", tmp_path / "sb3_neuroflow", ignore=shutil.ignore_patterns("__pycache__")
    )
    for folder in {path.parent for path in package.rglob("*.py")}:
        (folder / "__pycache__").touch()  # unlike file modes, this stops root as well
    nowhere = str(package / "py.typed" / "cache")
    variables = dict(
        PATH="", CXX="missing", HOME=nowhere, XDG_CACHE_HOME=nowhere, NUMBA_CACHE_DIR="", PYTHONPATH=str(tmp_path)
    )
    code = (
        "import sb3_neuroflow as n; print(n.__file__, n.NeuroFlow('MlpPolicy', 'CartPole-v1').learn(1010)._n_updates)"
    )
    output = subprocess.check_output([sys.executable, "-c", code], env=os.environ | variables, text=True)
    assert output.split() == [str(package / "__init__.py"), "10"]


def test_forcing_compilation_without_a_compiler_is_an_early_error(monkeypatch):
    monkeypatch.setenv("CXX", "missing")
    with pytest.raises(ValueError, match=r"C\+\+ compiler"):
        small(Noise(), compile=True).learn(1)
