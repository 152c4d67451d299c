"""A binary tree of sums in one array: the root is at 1, and the leaves fill the second half.

``assign`` and ``find`` are plain loops, which the accelerator can compile.
"""

import numpy as np
from numpy import ndarray


def assign(tree: ndarray, leaves: ndarray, values: ndarray) -> None:
    for i in range(len(leaves)):
        node = leaves[i] + len(tree) // 2
        tree[node] = values[i]
        while node > 1:
            node //= 2
            tree[node] = tree[2 * node] + tree[2 * node + 1]  # summed afresh, so no error builds up


def find(tree: ndarray, shares: ndarray) -> ndarray:
    """The leaves at which the running sum passes each share of the total."""
    leaves = np.empty(len(shares), np.int64)
    for i in range(len(shares)):
        node, rest = 1, shares[i] * tree[1]
        while node < len(tree) // 2:
            node *= 2
            if rest >= tree[node] and tree[node + 1] > 0:
                rest -= tree[node]
                node += 1
        leaves[i] = node - len(tree) // 2
    return leaves


def build(values: ndarray, room: int) -> ndarray:
    half = 1 << max(room - 1, 1).bit_length()
    tree = np.zeros(2 * half)
    tree[half : half + len(values)] = values
    while half > 1:
        tree[half // 2 : half] = tree[half : 2 * half : 2] + tree[half + 1 : 2 * half : 2]
        half //= 2
    return tree
