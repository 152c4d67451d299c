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
    critic: Array  # its command neurons; of width 0 where only the actor is followed

    def flat(self) -> Array:
        """The form that ``predict``, controllers and exports hand on."""
        return ops(self.actor).cat((self.actor, self.previous_action, self.critic))

    def memories(self) -> Array:
        """The form that the replay buffer stores. It knows the previous action by itself."""
        return ops(self.actor).cat((self.actor, self.critic))


class StateLayout(NamedTuple):
    """The width of each field of a ``State``."""

    actor: int
    previous_action: int
    critic: int

    @property
    def acting_width(self) -> int:
        return self.actor + self.previous_action

    @property
    def memory_widths(self) -> tuple[int, int]:
        return self.actor, self.critic

    def zeros(self, rows: int) -> State[np.ndarray]:
        return self.split(np.zeros((rows, sum(self)), np.float32))

    def split(self, flat: Array) -> State[Array]:
        middle, end = self.actor, self.actor + self.previous_action
        return State(flat[..., :middle], flat[..., middle:end], flat[..., end:])

    def from_memories(self, memories: Array, previous_action: Array) -> State[Array]:
        return State(memories[..., : self.actor], previous_action, memories[..., self.actor :])
