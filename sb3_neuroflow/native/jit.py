"""Numba's compiler, with the settings that all our kernels share."""

from collections.abc import Callable
from typing import Any

import numba

# Every fast-math flag except those that assume away NaN and infinity.
_FAST_MATH = {"contract", "reassoc", "arcp", "nsz"}


def jit(function: Callable[..., Any]) -> Callable[..., Any]:
    compiled = numba.njit(fastmath=_FAST_MATH, error_model="numpy", nogil=True)(function)
    try:
        compiled.enable_caching()
    except RuntimeError:
        pass  # no folder is writable, so each process compiles for itself
    return compiled
