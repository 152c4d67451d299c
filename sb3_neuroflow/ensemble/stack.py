"""Stepping liquid members of one shape together, with a leading axis of members."""

from collections.abc import Hashable, Sequence

import numpy as np

from sb3_neuroflow.observations import Parts
from sb3_neuroflow.policies import MlpLiquidPolicy


def stacking_key(policy: MlpLiquidPolicy) -> Hashable:
    """Policies with equal keys can share a ``Stack``."""
    if not policy.stepper.on_numpy:
        return id(policy)
    actor, bounds = policy.averaged_actor, getattr(policy.actions, "log_std_bounds", None)
    return actor.cell, tuple(actor.shapes.items()), policy.layout.clock, policy.normalize_images, bounds


class Stack:
    def __init__(self, policies: Sequence[MlpLiquidPolicy]) -> None:
        self.actions, self._stepper, self.size = policies[0].actions, policies[0].stepper, len(policies)
        self.neurons = self._stepper.network.n_command
        if self.size > 1:
            arrays = [policy.stepper.arrays() for policy in policies]
            self._w, self._statistics = (
                {name: np.stack([a[i][name] for a in arrays]) for name in arrays[0][i]} for i in (0, 1)
            )

    def step(self, parts: Parts, previous: np.ndarray, memory: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The actors' outputs and next memory; ``memory`` and both results are (members, rows, n)."""
        if self.size == 1:
            outputs, command = self._stepper(parts, previous, memory[0])
            return outputs[None], command[None]
        parts = {key: rows[None].repeat(self.size, 0) for key, rows in parts.items()}
        inter, command = self._stepper.advance(
            self._w, self._statistics, parts, previous[None].repeat(self.size, 0), memory
        )
        return self._stepper.network.read_out(self._w, inter, command), command
