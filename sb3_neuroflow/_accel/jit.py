"""Numba's compiler with the settings that all our kernels share, and a cache that can neither mislead nor fail."""

import contextlib
import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache

# Every fast-math flag except those that assume away NaN and infinity.
_FAST_MATH = {"contract", "reassoc", "arcp", "nsz"}
_compile: Any = functools.partial(numba.njit, fastmath=_FAST_MATH, error_model="numpy")
_SOURCES = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))).digest()


class _Cache(FunctionCache):
    """Numba's own only looks at a kernel's file, and not at those of the helpers that the kernel inlines."""

    def __init__(self, function: Callable[..., object]) -> None:
        super().__init__(function)
        self._cache_file._source_stamp = self._cache_file._source_stamp, _SOURCES

    def load_overload(self, signature: object, context: object) -> object:
        try:
            return super().load_overload(signature, context)
        except Exception:  # an empty or damaged file, on which unpickling may raise anything
            with contextlib.suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: object, compiled: object) -> None:
        with contextlib.suppress(Exception):  # a full disk, or a damaged index that could not be replaced
            super().save_overload(signature, compiled)


def jit[Function: Callable[..., object]](function: Function) -> Function:
    """For helpers, which are compiled into the kernels that call them."""
    return _compile(no_cpython_wrapper=True, no_cfunc_wrapper=True)(function)


def kernel[Function: Callable[..., object]](function: Function, check_bounds: bool = False) -> Function:
    """For a function that Python calls. Its machine code is cached on disk."""
    compiled = _compile(nogil=True, boundscheck=check_bounds)(function)
    with contextlib.suppress(RuntimeError):  # no folder is writable, so each process compiles for itself
        compiled._cache = _Cache(function)
    return compiled
