"""Stepping liquid members of one shape together, with a leading axis of members."""

from collections.abc import Hashable, Sequence

import numpy as np

from sb3_neuroflow.networks.policy import MlpLiquidPolicy
from sb3_neuroflow.networks.state import State
from sb3_neuroflow.spaces.observations import Parts


def stacking_key(policy: MlpLiquidPolicy) -> Hashable:
    """Policies with equal keys can share a ``Stack``. The device plays no part, so states outlive a move."""
    actor, layout, bounds = policy.actor, policy.layout, getattr(policy.distribution, "log_std_bounds", None)
    keys = tuple(layout.parts), tuple(policy.normalizer.changing), policy.normalizer.relative_goal
    return actor.cell, tuple(actor.shapes.items()), keys, layout.clock, policy.normalize_images, bounds


class Stack:
    """Members that NumPy can run share each product, on copies of their weights. Any others take turns."""

    def __init__(self, policies: Sequence[MlpLiquidPolicy]) -> None:
        self._policies, self.size = policies, len(policies)
        self.distribution, states = policies[0].distribution, policies[0].state_layout
        self._neurons, self.width = states.actor, states.actor + states.trail
        steppers = [policy.actor_stepper() for policy in policies]
        self._together = self.size > 1 and all(stepper.is_plain_numpy for stepper in steppers)
        if self._together:
            self._first = steppers[0]
            arrays = [stepper.numpy_arrays() for stepper in steppers]
            self._w, self._statistics = (
                {name: np.stack([a[i][name] for a in arrays]) for name in arrays[0][i]} for i in (0, 1)
            )

    def state_of(self, member: int, previous: np.ndarray, memory: np.ndarray) -> State[np.ndarray]:
        own = memory[member]
        return State(own[:, : self._neurons], previous, own[:, self._neurons :], own[:, :0])

    def step(self, parts: Parts, previous: np.ndarray, memory: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The actors' outputs and next memory, (members, rows, n). A memory is the command neurons and the trail."""
        commands, trails = memory[..., : self._neurons], memory[..., self._neurons :]
        if self._together:
            parts = {key: rows[None].repeat(self.size, 0) for key, rows in parts.items()}
            state = commands, previous[None].repeat(self.size, 0), trails
            outputs, *after = self._first.step(self._w, self._statistics, parts, state)
        else:
            steps = (p.actor_stepper()(parts, (commands[i], previous, trails[i])) for i, p in enumerate(self._policies))
            outputs, *after = map(np.array, zip(*steps, strict=True))
        return outputs, np.concatenate(after, -1)
