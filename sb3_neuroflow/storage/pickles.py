"""Reading a pickle without running it.

The unpickler imports and calls nothing: every class or function that the pickle names becomes a ``Record`` of how it
was used. ``resolve`` then builds real values from the records that are on an allow-list, with code of our own.
"""

import functools
import io
import pathlib
import pickle
import zipfile
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Mapping
from typing import IO, Any, ClassVar, Self

import numpy as np
import torch as th
from stable_baselines3.common.type_aliases import TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.utils import LinearSchedule

from sb3_neuroflow.storage import bytecode, names, values

_STORAGES = {"Float": th.float32, "Double": th.float64, "Long": th.int64, "Bool": th.bool, "Half": th.float16}


class Record:
    """What a pickle did with one class or function. The subclass stands for that class or function itself."""

    reference: ClassVar[str]  # module:name
    args: tuple[Any, ...]
    state: Any
    items: list[Any]

    def __new__(cls, *args: object) -> Self:
        record = super().__new__(cls)
        record.args, record.state, record.items = args, None, []
        return record

    def __setstate__(self, state: object) -> None:
        self.state = state

    def __setitem__(self, key: object, value: object) -> None:
        self.items.append((key, value))

    def extend(self, items: Iterable[object]) -> None:
        self.items += items

    def append(self, item: object) -> None:
        self.items.append(item)


class _Unpickler(bytecode.Unpickler):
    """:param is_real: says which names may be imported after all"""

    def __init__(
        self,
        file: IO[bytes],
        is_real: Callable[[str], bool],
        moved: Mapping[str, str],
        storages: Callable[[str], bytes] | None,
    ) -> None:
        super().__init__(file)
        self._is_real, self._moved, self._storages = is_real, moved, storages

    def find_class(self, module: str, name: str) -> Any:
        reference = self._moved.get(f"{module}:{name}", f"{module}:{name}")
        if self._is_real(reference) and not (module == "torch" and name.endswith("Storage")):
            return names.find_class(reference, True) if reference in names.OURS else super().find_class(module, name)
        if module.startswith("cloudpickle"):
            raise names.UntrustedError("a function or class that was pickled with its code")
        return type("Record", (Record,), {"reference": reference.replace("numpy.core", "numpy._core")})

    def persistent_load(self, identity: Any) -> th.Tensor:
        """How ``torch.save`` refers to a tensor's memory."""
        _, kind, key, *_ = identity
        if self._storages is None:
            raise pickle.UnpicklingError("it refers to data that lies elsewhere")
        dtype, content = _STORAGES[kind.reference.removeprefix("torch:").removesuffix("Storage")], self._storages(key)
        return th.frombuffer(bytearray(content), dtype=dtype) if content else th.empty(0, dtype=dtype)


def _dtype(code: str, *_: object, state: tuple[Any, ...]) -> np.dtype:
    dtype = np.dtype(code).newbyteorder(state[1])
    if dtype.kind not in "biufU":
        raise names.UntrustedError(f"an array of {dtype}")
    return dtype


def _array(
    content: bytes, dtype: np.dtype, shape: tuple[int, ...], order: Any = "C", axes: Any = None, **_: object
) -> np.ndarray:
    array = np.frombuffer(content if isinstance(content, bytearray) else bytearray(content), dtype)
    return array.reshape(shape, order=order) if axes is None else array.reshape(shape).transpose(axes)


def _bit_generator(*_: object, state: Any) -> dict[str, Any]:
    return state[0] if isinstance(state, tuple) else state


def _space(kind: type) -> Callable[..., object]:
    return lambda state, **_: values.make_space(kind, {"shape": state.get("_shape"), "start": 0} | state)


def _by_arguments(build: Callable[..., object]) -> Callable[..., object]:
    return lambda *args, **_: build(*args)


# Each gets the record's arguments, and its state and items by keyword.
_BUILDERS: dict[str, Callable[..., object]] = {
    "collections:OrderedDict": lambda pairs=(), *, state, items: OrderedDict([*pairs, *items]),
    "collections:deque": lambda first=(), maxlen=None, *, state, items: deque([*first, *items], maxlen),
    "_codecs:encode": _by_arguments(lambda text, _: text.encode("latin1")),
    **dict.fromkeys(("builtins:set", "__builtin__:set"), _by_arguments(set)),
    **dict.fromkeys(("builtins:bytes", "__builtin__:bytes"), _by_arguments(lambda: b"")),
    **{
        f"{module}:{kind}Path": _by_arguments(pathlib.Path)
        for module in ("pathlib", "pathlib._local")
        for kind in ("Posix", "Windows")
    },
    "numpy:dtype": lambda *args, state, items: _dtype(*args, state=state),
    "numpy._core.numeric:_frombuffer": _array,
    "numpy._core.multiarray:_reconstruct": lambda *_, state, items: _array(
        state[4], state[2], state[1], "CF"[state[3]]
    ),
    "numpy._core.multiarray:scalar": _by_arguments(lambda dtype, content: _array(content, dtype, ())[()]),
    "numpy.random._pickle:__generator_ctor": lambda bits, *_, state, items: values.make_generator(state or bits),
    "numpy.random._pickle:__bit_generator_ctor": lambda *_, state, items: _bit_generator(state=state),
    "numpy.random.bit_generator:__pyx_unpickle_SeedSequence": lambda *_, **__: None,  # only spawning needs it
    "torch:device": _by_arguments(th.device),
    "torch._utils:_rebuild_tensor_v2": _by_arguments(
        lambda memory, at, size, stride, *_: memory.as_strided(size, stride, at)
    ),
    "stable_baselines3.common.type_aliases:TrainFreq": _by_arguments(TrainFreq),
    "stable_baselines3.common.type_aliases:TrainFrequencyUnit": _by_arguments(TrainFrequencyUnit),
    "rl_zoo3.utils:SimpleLinearSchedule": lambda state, items: LinearSchedule(state["initial_value"], 0.0, 1.0),
    **{f"{kind.__module__}:{kind.__name__}": _space(kind) for kind in values.SPACES},
}
# Names that only appear as an argument which the builders above ignore.
_IGNORED = ("numpy:ndarray", "numpy.random._pickle:__bit_generator_ctor", "numpy.random.bit_generator:SeedSequence")


class Reader:
    """Reads pickles by the allow-list, and a trusted one that needs more by really unpickling it.

    :param moved: the present reference of each class that has moved
    :param gone: builders for classes that no longer exist, or not in that form
    """

    def __init__(self, trusted: bool, moved: Mapping[str, str], gone: Mapping[str, Callable[..., object]]) -> None:
        self._trusted, self._moved, self._gone = trusted, moved, gone

    def read(
        self, file: IO[bytes], pick: Callable[[Any], Any] = lambda x: x, storages: Callable[[str], bytes] | None = None
    ) -> Any:
        """:param pick: chooses the part to resolve, from a value that may hold records"""
        start = file.tell()
        try:
            return self._resolve(pick(_Unpickler(file, lambda _: False, self._moved, storages).load()), {})
        except names.UntrustedError:
            if not self._trusted:
                raise
        file.seek(start)
        kept = {*self._gone, "torch._utils:_rebuild_tensor_v2"}
        return self._resolve(pick(_Unpickler(file, lambda name: name not in kept, self._moved, storages).load()), {})

    def read_torch(self, archive: zipfile.ZipFile, pick: Callable[[Any], Any]) -> Any:
        """What ``torch.save`` wrote."""
        folder = archive.namelist()[0].partition("/")[0]
        return self.read(
            io.BytesIO(archive.read(f"{folder}/data.pkl")), pick, lambda key: archive.read(f"{folder}/data/{key}")
        )

    def _resolve(self, node: Any, done: dict[int, tuple[object, object]]) -> Any:
        if id(node) not in done:  # a pickle may refer to one object any number of times
            done[id(node)] = node, self._build(node, lambda child: self._resolve(child, done))
        return done[id(node)][1]

    def _build(self, node: Any, resolve: Callable[[Any], Any]) -> object:
        if type(node) in (list, tuple, set):
            return type(node)(map(resolve, node))
        if type(node) in (dict, OrderedDict):
            return type(node)((resolve(key), resolve(value)) for key, value in node.items())
        if isinstance(node, type) and issubclass(node, Record):
            return _named(node.reference)
        if not isinstance(node, Record):
            return node
        build = self._gone.get(node.reference) or _BUILDERS.get(node.reference)
        if build is not None:
            return build(*resolve(node.args), state=resolve(node.state), items=resolve(node.items))
        if node.reference == "functools:partial":
            return _partial(*resolve(node.state)[:3])
        return names.rebuild(names.find_class(node.reference, False, names.PLAIN_OBJECTS), resolve(node.state) or {})


def _named(reference: str) -> object:
    """A class or function that is a value in itself."""
    module, _, name = reference.partition(":")
    if reference in _IGNORED or module.startswith("numpy.random._"):
        return None
    if module == "numpy" and name in np.sctypeDict:
        return np.sctypeDict[name]
    return names.FUNCTIONS.get(f"{module}.{name}") or names.find_class(reference, False)


def _partial(maker: type, args: tuple[object, ...], keywords: dict[str, object]) -> object:
    if not names.is_allowed(maker, (th.nn.Module,)):
        raise names.UntrustedError(f"a partial of {maker}")
    return functools.partial(maker, *args, **keywords)
