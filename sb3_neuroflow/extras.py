"""Importing optional dependencies."""

from importlib import import_module
from types import ModuleType


def require(module: str, extra: str) -> ModuleType:
    """Import ``module``, or say which extra brings it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise ImportError(
            f"This needs {module}, which comes with the '{extra}' extra, sb3_neuroflow[{extra}]. "
            f'In a clone of the project, run: pip install ".[{extra}]"'
        ) from error
