"""gSDE's exploration (Raffin, Kober and Stulp, 2021): noise that is held over time and depends on the state."""

import numpy as np
import torch as th


class HeldNoise:
    """A random linear function of the memory. At any one step it is standard normal, like the noise that it replaces.

    So the learning rule needs no change, and the policy's own standard deviation still sets how far it explores.
    """

    def __init__(self, memory: int, size: int) -> None:
        self._shape, self._weights = (memory + 1, size), np.zeros((0, memory + 1, size), np.float32)
        self.std = np.full((1, size), np.nan, np.float32)  # that the noise was last scaled by, for SB3's log

    def draw(self, rows: int) -> None:
        self._weights = th.randn(rows, *self._shape, dtype=th.float32).numpy()

    def __call__(self, memories: np.ndarray) -> np.ndarray:
        if len(self._weights) != len(memories):
            self.draw(len(memories))
        own = memories[:, : self._shape[0] - 1]
        direction = own / (np.linalg.norm(own, axis=1, keepdims=True) + np.float32(1e-12))
        features = np.pad(direction, ((0, 0), (0, 1)), constant_values=1)
        return np.einsum("nf,nfa->na", features / np.linalg.norm(features, axis=1, keepdims=True), self._weights)
