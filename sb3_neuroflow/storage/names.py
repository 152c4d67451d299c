"""Which classes and functions a file may name, and how they are found without running anything from it."""

import ast
import importlib
import importlib.machinery
import importlib.util
import sys
from collections.abc import Callable

import torch as th
from stable_baselines3.common.buffers import BaseBuffer
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.utils import ConstantSchedule, FloatSchedule, LinearSchedule
from stable_baselines3.common.vec_env import VecNormalize

# Files name our own classes by these names alone, so that modules may move. The values are their public homes.
OURS = dict.fromkeys(("MlpLiquidPolicy", "CnnLiquidPolicy", "MultiInputLiquidPolicy"), "sb3_neuroflow")
OURS |= dict.fromkeys(("SequenceReplayBuffer", "HindsightBuffer"), "sb3_neuroflow.replay")
# Objects that are no more than their attributes. They are rebuilt from those, and no code of theirs is called.
PLAIN_OBJECTS = (ActionNoise, ConstantSchedule, FloatSchedule, LinearSchedule, RunningMeanStd, VecNormalize)
# Policies, extractors and activations are all modules.
ALLOWED = (th.nn.Module, th.optim.Optimizer, BaseBuffer, *PLAIN_OBJECTS)
FUNCTIONS: dict[str, Callable[..., object]] = {
    name: getattr(home, name.rpartition(".")[2])
    for home, members in (
        (th, "relu tanh sigmoid"),
        (th.nn.functional, "relu tanh sigmoid elu gelu silu mish leaky_relu softplus"),
    )
    for name in (f"{home.__name__}.{member}" for member in members.split())
}
MODULE_INTERNALS = vars(th.nn.Module()).keys()
_NOT_STATISTICS = ("venv", "class_attributes", "returns")  # what VecNormalize leaves out of its own pickle
_TORCH_HOMES = ("torch.nn.modules.", "torch.optim.")  # elsewhere torch has modules that load or compile code


class UntrustedError(ValueError):
    def __init__(self, what: str) -> None:
        super().__init__(
            f"it holds {what}, and loading that could run any code. If you trust the file's source, "
            "pass trusted=True (--trusted on the command line)."
        )
        self.what = what


def is_allowed(candidate: object, bases: tuple[type, ...] = ALLOWED) -> bool:
    if not (isinstance(candidate, type) and issubclass(candidate, bases)):
        return False
    return candidate.__module__.partition(".")[0] != "torch" or candidate.__module__.startswith(_TORCH_HOMES)


def look_up(module: str, name: str) -> object:
    found: object = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, part, None)
    return found


def name_of(kind: type) -> str | None:
    """How a file refers to a class, or None if no name would find it."""
    if kind.__name__ in OURS and kind.__module__.startswith("sb3_neuroflow."):
        return kind.__name__
    return f"{kind.__module__}:{kind.__qualname__}" if look_up(kind.__module__, kind.__qualname__) is kind else None


def _defines_subclass(module: str, name: str) -> bool:
    """Reads an installed module's source, and imports neither it nor its parents."""
    top, *rest = module.split(".")
    if top in sys.stdlib_module_names or not all(part.isidentifier() and part != "__main__" for part in (top, *rest)):
        return False
    spec = importlib.util.find_spec(top)
    for part in rest:
        folders = spec and spec.submodule_search_locations
        spec = importlib.machinery.PathFinder.find_spec(part, list(folders)) if folders else None
    source = spec and getattr(spec.loader, "get_source", lambda _: None)(spec.name)
    return any(isinstance(x, ast.ClassDef) and x.name == name and x.bases for x in ast.walk(ast.parse(source or "")))


def find_class(reference: str, trusted: bool, bases: tuple[type, ...] = ALLOWED) -> type:
    """The class that ``name_of`` gave this name. A module is imported only if its source shows the class."""
    module, _, name = (f"{OURS[reference]}:{reference}" if reference in OURS else reference).partition(":")
    if module not in sys.modules and (
        trusted or reference in OURS or _defines_subclass(module, name.rpartition(".")[2])
    ):
        importlib.import_module(module)
    found = look_up(module, name)
    if isinstance(found, type) and (trusted or is_allowed(found, bases)):
        return found
    if trusted:
        raise ValueError(f"it needs the class {module}.{name}, which is not defined here. Define or install it first.")
    raise UntrustedError(f"{module}.{name}" + " (not a class that is defined or installed here)" * (found is None))


def attributes_of(instance: object) -> dict[str, object]:
    """What ``rebuild`` needs."""
    skipped = MODULE_INTERNALS if isinstance(instance, th.nn.Module) else _NOT_STATISTICS
    return {name: value for name, value in vars(instance).items() if name not in skipped}


def rebuild[T](kind: type[T], attributes: dict[str, object]) -> T:
    """An object with these attributes, for which no constructor runs."""
    instance = object.__new__(kind)
    if isinstance(instance, th.nn.Module):
        th.nn.Module.__init__(instance)
    vars(instance).update(attributes)
    if isinstance(instance, VecNormalize):
        instance.venv = None  # type: ignore[assignment]
    return instance
