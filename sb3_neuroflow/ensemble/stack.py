"""Stepping liquid members of one shape together, with a leading axis of members."""

from collections.abc import Hashable, Sequence

import numpy as np

from sb3_neuroflow.networks.inputs import build_inputs
from sb3_neuroflow.networks.policy import MlpLiquidPolicy
from sb3_neuroflow.spaces.observations import Parts


def stacking_key(policy: MlpLiquidPolicy) -> Hashable:
    """Policies with equal keys can share a ``Stack``. The device plays no part, so states outlive a move."""
    actor, layout, bounds = policy.actor, policy.layout, getattr(policy.distribution, "log_std_bounds", None)
    return actor.cell, tuple(actor.shapes.items()), tuple(layout.parts), layout.clock, policy.normalize_images, bounds


class Stack:
    """Members that NumPy can run share each product, on copies of their weights. Any others take turns."""

    def __init__(self, policies: Sequence[MlpLiquidPolicy]) -> None:
        self._policies, self.size = policies, len(policies)
        self.distribution, self.neurons = policies[0].distribution, policies[0].state_layout.actor
        steppers = [policy.actor_stepper() for policy in policies]
        self._together = self.size > 1 and all(stepper.is_plain_numpy for stepper in steppers)
        if self._together:
            arrays = [stepper.numpy_arrays() for stepper in steppers]
            self._w, self._statistics = (
                {name: np.stack([a[i][name] for a in arrays]) for name in arrays[0][i]} for i in (0, 1)
            )

    def step(self, parts: Parts, previous: np.ndarray, memory: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The actors' outputs and next memory; ``memory`` and both results are (members, rows, n)."""
        if not self._together:
            steps = [p.actor_stepper()(parts, previous, own) for p, own in zip(self._policies, memory, strict=True)]
            return np.array([outputs for outputs, _ in steps]), np.array([command for _, command in steps])
        first, parts = self._policies[0], {key: rows[None].repeat(self.size, 0) for key, rows in parts.items()}
        inputs = build_inputs(first.normalizer, self._statistics, None, parts, previous[None].repeat(self.size, 0))
        return first.actor.act(self._w, inputs, memory)
