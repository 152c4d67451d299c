"""Building blocks for Numba kernels."""
