"""Finding out whether something that was derived from a model is stale.

Users may replace, move or edit any tensor, module or optimiser between two steps, and torch tells nobody. So whatever
holds addresses or copies (a tape, NumPy views, the averaged actor) asks one of these classes before each use.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import chain
from operator import attrgetter, is_, is_not

import torch as th
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_END = object()
_requires_grad = attrgetter("requires_grad")


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def same_objects(first: Sequence[object], second: Sequence[object]) -> bool:
    return len(first) == len(second) and all(map(is_, first, second, strict=True))


def members_of(*modules: nn.Module) -> list[Collection[object]]:
    """Live views of the modules' own tensors and submodules."""
    return [table.values() for m in modules for table in (m._parameters, m._buffers, m._modules)]


def everything_in(root: nn.Module) -> list[Collection[object]]:
    """Live views of the tensors, submodules and plain attributes of a whole tree of modules, and of their hooks."""
    modules = list(root.modules())
    return [*members_of(*modules), *(vars(module).values() for module in modules), *hooks_of(*modules)]


def hooks_of(*modules: nn.Module) -> list[Collection[object]]:
    """Live views of the hooks that fire when the modules are called."""
    owners = [(torch_module, "_global"), *((module, "") for module in modules)]
    return [getattr(owner, prefix + kind) for owner, prefix in owners for kind in _HOOKS]


class Watch:
    """Notices when an object in the given places is replaced, or a tensor there is moved.

    :param places: collections that stay up to date, such as lists and the ``values()`` of dicts
    :param gradients: also notice when a parameter is frozen or hooked
    """

    def __init__(self, places: Iterable[Collection[object]], gradients: bool = False) -> None:
        self._places = list(places)
        self._objects = [*chain.from_iterable(self._places)]
        self._tensors = [x for x in self._objects if isinstance(x, Tensor)]
        self._addresses = [*map(Tensor.data_ptr, self._tensors)]
        self._parameters = [x for x in self._tensors if gradients and isinstance(x, nn.Parameter)]
        self._marks = self._read_marks()
        # Most places are empty, and quicker to check apart. A marker after the others shows a change in length.
        self._empty = [place for place in self._places if not place]
        self._places = [*filter(None, self._places), [_END]]
        self._objects.append(_END)

    def _read_marks(self) -> list[bool]:
        return [*map(_requires_grad, self._parameters), *map(has_gradient_hooks, self._parameters)]

    def changed(self) -> bool:
        return (
            any(map(is_not, chain.from_iterable(self._places), self._objects, strict=False))
            or any(self._empty)
            or [*map(Tensor.data_ptr, self._tensors)] != self._addresses
            or (bool(self._parameters) and self._read_marks() != self._marks)
        )


class Derived[Source, T]:
    """A value that is built on first use, and again whenever what it was built from has changed.

    :param build: returns the value and the ``Watch`` over its ingredients
    """

    def __init__(self, build: Callable[[Source], tuple[T, Watch]]) -> None:
        self._build = build
        self._built: tuple[T, Watch] | None = None

    def of(self, source: Source) -> T:
        if self._built is None or self._built[1].changed():
            self._built = None  # if the build fails, the old value must not be used again
            self._built = self._build(source)
        return self._built[0]

    def __reduce__(self) -> tuple[object, ...]:
        return Derived, (self._build,)  # a copy of the source has other memory


class Snapshot:
    """A copy of some tensors' values. It sees any edit, through ``.data`` or NumPy too, by comparing them."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._copies: list[bytearray | Tensor] = []
        self.follow(tensors)
        self.take()

    def follow(self, tensors: Iterable[Tensor]) -> None:
        """Look at these tensors from now on. Call it whenever a ``Watch`` says that they have changed."""
        self._values = [x.detach().numpy().data if x.is_cpu and x.is_contiguous() else x.detach() for x in tensors]

    def take(self) -> None:
        self._copies = [x.clone() if isinstance(x, Tensor) else bytearray(x) for x in self._values]

    def differs(self) -> bool:
        if len(self._copies) != len(self._values):
            return True
        for copy, values in zip(self._copies, self._values, strict=True):
            if type(copy) is bytearray and type(values) is memoryview:
                if copy != values:  # a memcmp, several times quicker than NumPy's or torch's comparison
                    return True
            elif not _equal(copy, values):
                return True
        return False


def _equal(copy: bytearray | Tensor, values: memoryview | Tensor) -> bool:
    if isinstance(copy, Tensor) and isinstance(values, Tensor):
        return th.equal(copy.to(values.device), values)
    first, second = (x.numpy(force=True).tobytes() if isinstance(x, Tensor) else bytes(x) for x in (copy, values))
    return first == second
