"""Stepping liquid members of one shape together, with a leading axis of members."""

from collections.abc import Hashable, Sequence

import numpy as np

from sb3_neuroflow.observations import Parts
from sb3_neuroflow.policies import MlpLiquidPolicy


def stacking_key(policy: MlpLiquidPolicy) -> Hashable:
    """Policies with equal keys can share a ``Stack``. The device plays no part, so states outlive a move."""
    actor, bounds = policy.averaged_actor, getattr(policy.actions, "log_std_bounds", None)
    return actor.cell, tuple(actor.shapes.items()), policy.layout.clock, policy.normalize_images, bounds


class Stack:
    """Members that NumPy can run share each product. Any others take turns."""

    def __init__(self, policies: Sequence[MlpLiquidPolicy]) -> None:
        self._steppers = [policy.stepper for policy in policies]
        self.actions, self.size = policies[0].actions, len(policies)
        self.neurons = policies[0].averaged_actor.n_command
        self._together = self.size > 1 and all(stepper.on_numpy for stepper in self._steppers)
        if self._together:
            arrays = [stepper.arrays() for stepper in self._steppers]
            self._w, self._statistics = (
                {name: np.stack([a[i][name] for a in arrays]) for name in arrays[0][i]} for i in (0, 1)
            )

    def step(self, parts: Parts, previous: np.ndarray, memory: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The actors' outputs and next memory; ``memory`` and both results are (members, rows, n)."""
        if not self._together:
            steps = [stepper(parts, previous, own) for stepper, own in zip(self._steppers, memory, strict=True)]
            return np.array([outputs for outputs, _ in steps]), np.array([command for _, command in steps])
        first, parts = self._steppers[0], {key: rows[None].repeat(self.size, 0) for key, rows in parts.items()}
        inter, command = first.advance(self._w, self._statistics, parts, previous[None].repeat(self.size, 0), memory)
        return first.network.read_out(self._w, inter, command), command
