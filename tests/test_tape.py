"""Each operation of the tape against torch, alone and joined with others."""

import functools
import random

import numpy as np
import pytest
import torch as th
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from sb3_neuroflow._accel import fusion, machine
from sb3_neuroflow._accel.lowering import DECOMPOSED, RULES
from sb3_neuroflow._accel.program import NotRecordableError
from sb3_neuroflow._accel.scan import kernel_scan
from sb3_neuroflow._accel.tape import Tape
from sb3_neuroflow.networks.cells import CELLS

aten = th.ops.aten
DRAWS = 12
ANY = th.float32, th.int64, th.int32, th.bool


class Draw:
    """Makes an operation's arguments. With one seed it makes the same shapes, strides and types from any values."""

    def __init__(self, seed, pool):
        self.random, self.pool, self.used = random.Random(seed), pool, 0
        self.shape = tuple(self.size() for _ in range(self.random.randint(1, 3)))
        self.dim = self.random.randrange(-len(self.shape), len(self.shape))
        self.dtype = self.pick(*ANY)

    def size(self):
        return self.pick(1, 2, 3, 5, 16, 19, 33)

    def pick(self, *choices):
        return self.random.choice(choices)

    def __call__(self, *shape, dtype=th.float32, positive=False):
        """A tensor that may be permuted, strided and offset."""
        shape = shape or self.shape
        steps, order = [self.pick(1, 1, 1, 2) for _ in shape], self.random.sample(range(len(shape)), len(shape))
        order = self.pick(order, range(len(shape)))
        sizes = [shape[d] * steps[d] for d in order]
        self.used += 1 + (count := int(np.prod(sizes)))
        pool = self.pool[{th.float32: int(positive), th.int64: 2, th.int32: 3, th.bool: 4}[dtype]]
        x = pool[self.used - count : self.used].view(sizes).permute(np.argsort(order).tolist())
        return x[tuple(slice(None, None, step) for step in steps)]

    def other(self, **options):
        """One that broadcasts to the shape."""
        return self(*[self.pick(n, n, 1) for n in self.shape[self.random.randrange(len(self.shape)) :]], **options)

    def value(self, **options):
        return self.pick(self.other(**options), self.other(**options), 1.5, 2)

    def typed(self):
        return self(dtype=self.dtype)

    def flags(self):
        return self(dtype=th.bool)

    def dims(self):
        return self.pick([self.dim], [0, -1][: len(self.shape)], list(range(len(self.shape))))

    def index(self):
        shape = list(self.shape)
        shape[self.dim] = self.pick(1, 3)
        return self(*shape, dtype=th.int64).clamp(0, self.shape[self.dim] - 1)

    def columns(self):
        return th.tensor(self.random.sample(range(self.shape[-1]), self.random.randint(1, self.shape[-1])))

    def matrices(self, *batch):
        rows, depth, columns = self.size(), self.pick(1, 7, 16, 130), self.size()
        return self(*batch, self.pick(rows, 1), columns), self(*batch, rows, depth), self(*batch, depth, columns)


def make_pool(seed):
    normal = th.randn(700_000, generator=th.Generator().manual_seed(seed))
    return [normal * 2, normal.abs() + 0.1, (normal * 2).long(), (normal * 2).int(), normal > 0]


def with_gradient(function, *make):
    def case(d):
        inputs = [x.detach().requires_grad_() for x in ([m(d) for m in make] or [d()])]
        result = function(*inputs)
        return [result, *th.autograd.grad(result, inputs, d(*result.shape))]

    return case


def index_put(put):
    def case(d):
        columns = d.columns()
        where = [None] * (len(d.shape) - 1) + [columns]
        return put(d().clone(), where, d(*d.shape[:-1], len(columns)), d.pick(True, False))

    return case


def scan(d):
    cell, steps, windows, neurons = CELLS[d.pick(*CELLS)], d.pick(1, 4), d.size(), d.size()
    width, keep = len(cell.gates) * neurons, d(steps, windows, dtype=th.bool).float()
    given = [
        x.detach().requires_grad_() for x in (d(steps, windows, width), d(neurons, width) / 9, d(windows, neurons))
    ]
    states = kernel_scan(cell.step, *given, keep, d.pick(None, d(steps, windows, positive=True)))
    return [states, *th.autograd.grad(states, given, d(*states.shape))]


def last_axis(d):
    return d(d.shape[-1])


UNARY = "neg reciprocal exp expm1 erf tanh sigmoid relu abs sgn"
CASES = {
    **{name: lambda d, name=name: getattr(th, name)(d()) for name in UNARY.split()},
    **{name: lambda d, name=name: getattr(th, name)(d(positive=True)) for name in ("sqrt", "rsqrt", "log", "log1p")},
    **{
        name: lambda d, name=name: getattr(th, name)(d(), d.value(), alpha=d.pick(1, -2.5))
        for name in ("add", "sub", "rsub")
    },
    **{
        name: lambda d, name=name: getattr(th, name)(d.typed(), d.value(dtype=d.dtype))
        for name in ("eq", "ne", "lt", "gt", "le", "ge")
    },
    **{
        name: lambda d, name=name: getattr(th, name)(d.typed(), d.other(dtype=d.dtype))
        for name in ("maximum", "minimum")
    },
    **{
        name: lambda d, name=name: getattr(th, name)(d.typed(), d.dims(), d.pick(True, False))
        for name in ("sum", "amax", "amin")
    },
    **{
        name: lambda d, name=name: getattr(th, name)(d(), d.other(), d.other(positive=True), value=d.pick(1, -3))
        for name in ("addcmul", "addcdiv")
    },
    **{
        f"{kind}_{op}": lambda d, name=f"{kind}_{op}": getattr(th, name)(d.flags(), d.other(dtype=th.bool))
        for kind in ("logical", "bitwise")
        for op in ("and", "or")
    },
    **{name: lambda d, name=name: getattr(th, name)(d.flags()) for name in ("logical_not", "bitwise_not")},
    **{name: lambda d, name=name: getattr(th, name)(d.shape, dtype=d.dtype) for name in ("zeros", "ones")},
    **{name: lambda d, name=name: getattr(th, name)(d.typed()) for name in ("zeros_like", "ones_like", "clone")},
    **{name: lambda d, name=name: getattr(th, name)([d.typed(), d.typed()], d.dim) for name in ("cat", "stack")},
    **dict.fromkeys(("scan", "scan_backward"), scan),
    "mul": lambda d: d() * d.value(dtype=d.dtype),
    "div": lambda d: d.typed() / d.value(positive=True),
    "lerp": lambda d: th.lerp(d(), d.other(), d.value()),
    "pow": lambda d: d(positive=True) ** d.pick(2, 3, -0.5, d.other()),
    "tanh_backward": lambda d: aten.tanh_backward(d(), d()),
    "sigmoid_backward": lambda d: aten.sigmoid_backward(d(), d()),
    "threshold_backward": lambda d: aten.threshold_backward(d(), d(), d.pick(0, 0.5)),
    "softplus": lambda d: functional.softplus(d() * 30, d.pick(1, 0.3), d.pick(20, 2)),
    "_log_softmax": lambda d: d().log_softmax(d.dim),
    "_log_softmax_backward_data": lambda d: aten._log_softmax_backward_data(d(), -d(positive=True), d.dim, th.float32),
    "mean": lambda d: d().mean(d.dims(), d.pick(True, False)),
    "var_mean": lambda d: th.var_mean(d(), d.dims(), correction=0, keepdim=d.pick(True, False)),
    "linalg_vector_norm": lambda d: th.linalg.vector_norm(d(), dim=d.pick(None, d.dim)),
    "mm": lambda d: th.mm(*d.matrices()[1:]),
    "bmm": lambda d: th.bmm(*d.matrices(2)[1:]),
    "addmm": lambda d: th.addmm(*d.matrices()),
    "baddbmm": lambda d: th.baddbmm(*d.matrices(3)),
    "index": lambda d: d.typed()[..., d.columns()],
    "index_put": index_put(aten.index_put),
    "_index_put_impl": index_put(aten._index_put_impl_),
    "gather": lambda d: d.typed().gather(d.dim, d.index()),
    "scatter_add": lambda d: d().scatter_add(d.dim, index := d.index(), d(*index.shape)),
    "clamp": lambda d: d().clamp(*d.pick((-1, 0.5), (None, 1), (d.other(), None))),
    "clamp_min": lambda d: d().clamp_min(0.3),
    "where": lambda d: th.where(d.flags(), d.other(dtype=d.dtype), d.value()),
    "masked_fill": lambda d: d().masked_fill(d.other(dtype=th.bool), -1e9),
    "any": lambda d: d.flags().any(d.dim),
    "_to_copy": lambda d: d.typed().to(d.pick(*ANY), copy=True),
    "copy": lambda d: d.typed().clone().copy_(d.other(dtype=d.pick(*ANY))),
    "constant_pad_nd": lambda d: functional.pad(d(), (d.pick(0, 2), d.pick(0, 1)), value=0.5),
    "slice_backward": lambda d: aten.slice_backward(d(2, 3), (2, 7), 1, d.pick(0, 1), 6, 2),
    "select_backward": lambda d: aten.select_backward(d(), (3, *d.shape), 0, d.pick(0, -1)),
    "new_zeros": lambda d: d.typed().new_zeros(d.shape),
    "zero": lambda d: d.typed().clone().zero_(),
    "fill": lambda d: d.typed().clone().fill_(2.5),
    "full": lambda d: th.full(d.shape, -2.5, dtype=d.dtype),
    "scalar_tensor": lambda d: th.scalar_tensor(2.5, dtype=d.dtype),
    "new_full": lambda d: d().new_full(d.shape, 2.5),
    "empty_like": lambda d: th.empty_like(d()).copy_(d()),
    "new_empty": lambda d: d().new_empty(d.shape).copy_(d()),
    "new_empty_strided": lambda d: d().new_empty_strided((2, 3), (1, 2)).copy_(d(2, 3)),
    **dict.fromkeys(("_softmax", "_softmax_backward_data"), with_gradient(lambda x: x.softmax(-1))),
    "softplus_backward": with_gradient(functional.softplus),
    **dict.fromkeys(
        ("native_layer_norm", "native_layer_norm_backward"),
        with_gradient(
            lambda x, w, b: functional.layer_norm(x, w.shape, w, b, 0.1), Draw.__call__, last_axis, last_axis
        ),
    ),
    **{
        name + half: with_gradient(getattr(functional, name))
        for name in ("silu", "gelu", "elu", "leaky_relu", "hardtanh", "mish")
        for half in ("", "_backward")
    },
    # An in-place operation shares the rule of its plain form.
    "add_": lambda d: d().clone().add_(d.other(), alpha=2),
    "lerp_": lambda d: d().clone().lerp_(d.other(), d.value()),
    "addcmul_": lambda d: (x := d().clone()).addcmul_(x, d.other()),
    "abs_": lambda d: d().clone().abs_(),
    "ge_": lambda d: d().clone().ge_(d.value()),
    "sgn_": lambda d: d().clone().sgn_(),
    "silu_": lambda d: functional.silu(d().clone(), inplace=True),
}


class Names(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen |= {func.overloadpacket.__name__, func.overloadpacket.__name__.removesuffix("_")}
        return func(*args, **kwargs or {})


@pytest.fixture(scope="module")
def pools():
    return make_pool(0), make_pool(1)


def test_every_operation_has_a_case():
    assert RULES.keys() | DECOMPOSED <= CASES.keys()


@pytest.mark.parametrize("name", CASES)
def test_an_operation_replays_as_torch_computes_it(name, pools):
    """It is recorded on some values and replayed on others."""
    names = Names()
    for seed in range(DRAWS):

        def function(*pool, seed=seed):
            results = CASES[name](Draw(f"{name}{seed}", pool))
            return [x.float() for x in (results if isinstance(results, tuple | list) else [results])]

        with names:
            expected = function(*pools[1])
        for ours, theirs in zip(Tape(function, pools[0])(*[x.numpy() for x in pools[1]]), expected, strict=True):
            theirs = theirs.detach().numpy()
            np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5 * max(1, np.abs(theirs).max()), strict=True)
    assert name in names.seen


def drawn_program(seed):
    """Element-wise passes, sums, views and edits in place, in any order, over arrays that share their memory."""

    def program(x, y, row, column):
        draw, values = random.Random(seed), [x.clone(), y.clone()]
        for _ in range(14):
            a, b, other = *draw.choices(values, k=2), draw.choice([*values, row, column, 0.5])
            steps = [
                lambda a, b, other: a * other - b,
                lambda a, b, other: (a + other).tanh(),
                lambda a, b, other: th.where(a > 0.123, b, other),
                lambda a, b, other: a - b.mean(-1, keepdim=True),
                lambda a, b, other: a - b.mean((0, 1)),
                lambda a, b, other: a / (1 + b.square().mean()),
                lambda a, b, other: a.lerp_(b.sigmoid(), 0.25),
                lambda a, b, other: th.cat((a[..., 3:].relu(), b[..., :3]), -1),
                lambda a, b, other: th.cat((b[:, 1:] * 2, a[:, :1]), 1),
                lambda a, b, other: (a[:, 2:].add_(b.tanh()[:, :-2]), a)[1],
                lambda a, b, other: (a.flatten(1) * b.mT.flatten(1).tanh()).view(a.shape),
            ]
            values.append(draw.choice(steps)(a, b, other))
        return [values[-1], draw.choice(values).sum(-1), draw.choice(values).amax(1)]

    return program


@pytest.mark.parametrize("seed", range(24))
def test_passes_that_are_joined_into_loops_give_what_torch_does(seed, monkeypatch):
    monkeypatch.setattr(fusion, "LEAST_SAVING", 0)
    lines, length = (64, 32, 16, 8)[seed % 4], (5, 16, 37, 64)[seed % 4]
    draw = functools.partial(th.randn, generator=th.Generator().manual_seed(seed))
    shapes = [(2, lines, length)] * 2 + [(length,), (lines, 1)]
    tape, inputs = Tape(drawn_program(seed), [*map(draw, shapes)]), [*map(draw, shapes)]
    assert machine.LOOP in tape._rows[:, 0]
    for _ in range(2):  # the second replay finds what the first left behind
        for ours, theirs in zip(tape(*(x.numpy() for x in inputs)), drawn_program(seed)(*inputs), strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("function", [th.relu, th.tanh, th.sigmoid, lambda x: x.amax(0), lambda x: x.amin(0)])
def test_nan_and_infinity_come_through_as_in_torch(function):
    x = th.tensor([[1.0, th.nan, th.inf, -th.inf] * 5, [th.nan, 1, 2, 3] * 5])
    np.testing.assert_allclose(Tape(lambda x: [function(x)], [th.zeros(2, 20)])(x.numpy())[0], function(x), atol=1e-6)


def test_tensors_from_outside_are_read_and_changed_where_they_lie():
    weights = th.ones(3)
    tape = Tape(lambda x: [weights.add_(x)], [th.zeros(3)])
    weights *= 2
    assert tape(np.float32([1, 2, 3]))[0].tolist() == weights.tolist() == [3, 4, 5]


COUNTER, LARGE = th.zeros(3, dtype=th.int64), th.full((3,), 2**24 + 1)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.div(2, rounding_mode="floor"),
        lambda x: th.addmm(x, x[None], th.eye(3), alpha=2),
        lambda x: x.to(th.uint8).float(),
        lambda x: (x.long() & 2).float(),
        lambda x: (x.long() == LARGE).float(),
        lambda x: COUNTER.copy_(x).float(),
        lambda x: x[x > 0],
        lambda x: x + th.rand(3),
        lambda x: x if x.sum() > 0 else -x,
        lambda x: x.long(),
    ],
)
def test_what_a_tape_would_get_wrong_is_refused(function):
    with pytest.raises(NotRecordableError):
        Tape(lambda x: [function(x)], [th.ones(3)])
