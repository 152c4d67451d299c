"""Python values as JSON and a list of arrays. What JSON lacks is a dict whose ``$`` says what it is.

A value that has no such form is pickled, and is marked as code, which only a trusted load will touch.
"""

import io
import math
import os
import pathlib
from collections import OrderedDict, deque
from collections.abc import Callable
from typing import Any

import cloudpickle
import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.type_aliases import TrainFreq, TrainFrequencyUnit

from sb3_neuroflow.learning.rate import FallingRate
from sb3_neuroflow.storage import bytecode, names
from sb3_neuroflow.storage.stand_ins import Prototype, ScheduleTable

Json = Any

SPACES: dict[type[spaces.Space], tuple[str, ...]] = {  # with the attributes that are their constructors' arguments
    spaces.Box: ("low", "high", "shape", "dtype"),
    spaces.Discrete: ("n", "start", "dtype"),
    spaces.MultiDiscrete: ("nvec", "start", "dtype"),
    spaces.MultiBinary: ("n",),
    spaces.Tuple: ("spaces",),
    spaces.Dict: ("spaces",),
}


def make_space(kind: type[spaces.Space], arguments: dict[str, Any]) -> spaces.Space:
    if kind is spaces.Dict:
        return spaces.Dict(list(arguments["spaces"].items()))  # a list keeps its order, where a dict would be sorted
    return kind(**{name: arguments[name] for name in SPACES[kind]})


def make_generator(state: Any) -> np.random.Generator:
    kinds = (np.random.PCG64, np.random.PCG64DXSM, np.random.MT19937, np.random.Philox, np.random.SFC64)
    bits = {kind.__name__: kind for kind in kinds}[state["bit_generator"]]()
    bits.state = state
    return np.random.Generator(bits)


def _is_bare_module(value: object) -> bool:
    """One with no tensors, submodules or hooks, such as an activation."""
    if not isinstance(value, th.nn.Module):
        return False
    return not any(x for name, x in vars(value).items() if name in names.MODULE_INTERNALS and isinstance(x, dict))


class Encoder:
    def __init__(self) -> None:
        self.arrays: list[np.ndarray] = []

    def __call__(self, value: object) -> Json:
        if value is None or type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value)):
            return value
        if type(value) is list:
            return [self(x) for x in value]
        if isinstance(value, dict) and type(value) in (dict, OrderedDict):
            maker = value.get("activation_fn")
            if callable(maker) and not isinstance(maker, type | Prototype) and _is_bare_module(module := maker()):
                value = value | {"activation_fn": Prototype(module)}
            if all(type(key) is str and key != "$" for key in value):
                return {key: self(x) for key, x in value.items()}
        kind, *fields = self._describe(value) or ("code", *self._pickled(value))
        return {"$": kind, "of": fields}

    def _array(self, array: np.ndarray) -> int:
        self.arrays.append(array)
        return len(self.arrays) - 1

    def _pickled(self, value: object) -> tuple[str, int]:
        label = getattr(value, "__qualname__", None) or f"an object of type {type(value).__qualname__}"
        return label, self._array(np.frombuffer(cloudpickle.dumps(value), np.uint8))

    def _describe(self, value: Any) -> tuple[Json, ...] | None:
        """The name of a reader in ``Decoder``, then its arguments."""
        kind = type(value)
        if kind in (float, FallingRate):
            return "float", repr(value)
        if kind in (tuple, set, th.Size):
            return "set" if kind is set else "tuple", self(list(value))
        if kind in (dict, OrderedDict):
            return "dict", self([list(item) for item in value.items()])
        if kind is deque:
            return "deque", self(list(value)), value.maxlen
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return "array", self._array(value)
        if isinstance(value, np.bool_ | np.integer | np.floating):
            return "scalar", value.dtype.name, self(value.item())
        if isinstance(value, th.Tensor) and value.dtype != th.bfloat16:
            return "tensor", self._array(value.numpy(force=True))
        if isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.number | np.bool_)):
            return "dtype", np.dtype(value).name, isinstance(value, type)
        if isinstance(value, th.device | os.PathLike):
            return "device" if kind is th.device else "path", str(value)
        if kind is np.random.Generator:
            return "generator", self(value.bit_generator.state)
        if kind is TrainFreq:
            return "train_freq", value.frequency, value.unit.value
        if kind is ScheduleTable:
            return "schedule", self(value.progress), self(value.values)
        if kind is Prototype:
            return "prototype", self(value.module)
        return self._describe_named(value)

    def _describe_named(self, value: Any) -> tuple[Json, ...] | None:
        for kind, arguments in SPACES.items():
            if isinstance(value, kind):
                return "space", kind.__name__, {name: self(getattr(value, name)) for name in arguments}
        for name, function in names.FUNCTIONS.items():
            if value is function:
                return "function", name
        if names.is_allowed(value) and (reference := names.name_of(value)):
            # Another script will not have the classes that this one defines, so a trusted load gets their code.
            return "class", reference, self._pickled(value)[1] if value.__module__ == "__main__" else None
        if names.is_allowed(type(value)) and (isinstance(value, names.PLAIN_OBJECTS) or _is_bare_module(value)):
            return "object", self(type(value)), self(names.attributes_of(value))
        return None


class Decoder:
    def __init__(self, array: Callable[[int], np.ndarray], trusted: bool) -> None:
        self._array, self._trusted = array, trusted

    def __call__(self, node: Json) -> Any:
        if isinstance(node, list):
            return [self(x) for x in node]
        if not isinstance(node, dict):
            return node
        if "$" not in node:
            return {key: self(x) for key, x in node.items()}
        kind, fields = node["$"], self(node["of"])
        if kind in ("array", "tensor"):
            return self._array(*fields) if kind == "array" else th.from_numpy(self._array(*fields))
        if kind in ("class", "code"):
            return self._class(*fields) if kind == "class" else self._code(*fields)
        return _READERS[kind](*fields)

    def _code(self, label: str, index: int) -> object:
        if not self._trusted:
            raise names.UntrustedError(f"pickled code for {label}")
        return bytecode.Unpickler(io.BytesIO(self._array(index).tobytes())).load()

    def _class(self, reference: str, code: int | None) -> object:
        try:
            return names.find_class(reference, self._trusted)
        except ValueError:
            if code is None or not self._trusted:
                raise
            return self._code(reference, code)


_READERS: dict[str, Callable[..., object]] = {
    "float": float,
    "tuple": tuple,
    "set": set,
    "dict": dict,
    "deque": deque,
    "scalar": lambda dtype, value: np.dtype(dtype).type(value),
    "dtype": lambda name, as_class: np.dtype(name).type if as_class else np.dtype(name),
    "device": th.device,
    "path": pathlib.Path,
    "generator": make_generator,
    "train_freq": lambda frequency, unit: TrainFreq(frequency, TrainFrequencyUnit(unit)),
    "schedule": ScheduleTable,
    "prototype": Prototype,
    "object": names.rebuild,
    "function": names.FUNCTIONS.__getitem__,
    "space": lambda name, arguments: make_space({kind.__name__: kind for kind in SPACES}[name], arguments),
}
