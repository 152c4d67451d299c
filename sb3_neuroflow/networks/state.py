"""What a model carries from one step to the next, and how that lies in flat arrays."""

from dataclasses import dataclass
from typing import Generic, NamedTuple

import numpy as np

from sb3_neuroflow.arrays import Array, ops


@dataclass(slots=True)
class State(Generic[Array]):
    """Each field is (..., width), and all zeros at the start of an episode."""

    actor: Array  # its command neurons
    previous_action: Array  # as features
    trail: Array  # of the last observation, from which the next one's change is worked out
    critic: Array  # the command neurons that it reads; of width 0 where they need not be kept apart

    def flat(self) -> Array:
        """The form that ``predict``, controllers and exports hand on."""
        return ops(self.actor).cat((self.actor, self.previous_action, self.trail, self.critic))


class StateLayout(NamedTuple):
    """The width of each field of a ``State``."""

    actor: int
    previous_action: int
    trail: int
    critic: int

    @property
    def memory_widths(self) -> tuple[int, int]:
        return self.actor, self.critic

    def zeros(self, rows: int) -> State[np.ndarray]:
        return self.split(np.zeros((rows, sum(self)), np.float32))

    def split(self, flat: Array) -> State[Array]:
        first = self.actor
        second = first + self.previous_action
        third = second + self.trail
        return State(flat[..., :first], flat[..., first:second], flat[..., second:third], flat[..., third:])

    def from_memories(self, memories: Array, previous_action: Array, trail: Array) -> State[Array]:
        """The replay buffer stores only the two memories, side by side. It knows the rest from the step before."""
        return State(memories[..., : self.actor], previous_action, trail, memories[..., self.actor :])
