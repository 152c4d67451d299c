"""One observation space and one action space for agents whose own spaces differ."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_neuroflow.spaces import action_type
from sb3_neuroflow.spaces.actions import Actions
from sb3_neuroflow.spaces.discrete import DiscreteActions
from sb3_neuroflow.spaces.nested import leaves

SEEN, AGENT, STATE = "observation", "agent", "state"  # the keys of a row's observation
IDLE = "agent_is_idle"  # in the info of a row whose agent took no part in the step


def _shared_actions(own: list[Actions]) -> spaces.Space:
    if all(actions.space == own[0].space for actions in own):
        return own[0].space
    size, discrete = max(actions.size for actions in own), [x for x in own if isinstance(x, DiscreteActions)]
    if not discrete:
        return spaces.Box(-1, 1, (size,))
    if len(discrete) < len(own):
        raise ValueError(
            "Some agents have Box actions and others discrete ones, which one policy cannot serve. Give them one "
            "kind, or train each kind in an env of its own."
        )
    counts = np.max([np.pad(actions.counts, (0, size - actions.size)) for actions in discrete], 0)
    return spaces.Discrete(counts[0]) if size == 1 else spaces.MultiDiscrete(counts)


class Team:
    """Unequal observations are flattened, and each kind gets a stretch of one vector. Unequal actions are padded.

    :param members: each agent's name, with its observation space and its action space
    """

    def __init__(self, members: Mapping[Any, tuple[spaces.Space, spaces.Space]]) -> None:
        self.seen, self.own_actions = [x[0] for x in members.values()], [action_type(x[1]) for x in members.values()]
        self.actions = action_type(_shared_actions(self.own_actions))
        self.pads_actions = any(actions.space != self.actions.space for actions in self.own_actions)
        kinds = [space for i, space in enumerate(self.seen) if self.seen.index(space) == i]
        self.pads_observations = len(kinds) > 1
        self.parts = leaves({SEEN: kinds[0]})
        if self.pads_observations:
            edges = np.cumsum([0, *map(spaces.flatdim, kinds)]).tolist()
            self.stretches = [slice(*edges[kinds.index(space) :][:2]) for space in self.seen]
            self.parts = {SEEN: spaces.Box(-np.inf, np.inf, (edges[-1],))}

    def observe(self, agent: int, observation: object) -> dict[str, Any]:
        if not self.pads_observations:
            return leaves({SEEN: observation})
        padded = np.zeros(self.parts[SEEN].shape, np.float32)
        padded[self.stretches[agent]] = spaces.flatten(self.seen[agent], observation)
        return {SEEN: padded}

    def choices(self, agent: int) -> tuple[np.ndarray, np.ndarray]:
        """Where an agent's own choices lie among the shared ones, and the one choice of each branch that it lacks."""
        own, shared = self.own_actions[agent], self.actions
        assert isinstance(own, DiscreteActions) and isinstance(shared, DiscreteActions)
        firsts = shared.counts.cumsum() - shared.counts
        places = [first + np.arange(count) for first, count in zip(firsts, own.counts, strict=False)]
        return np.concatenate(places), firsts[own.size :]

    def own_action(self, agent: int, action: np.ndarray) -> Any:
        """A choice that the agent lacks, which only a policy that ignores masks can make, wraps around."""
        own = self.own_actions[agent]
        if not self.pads_actions:
            return action
        stored = np.reshape(action, (1, -1))[:, : own.size]
        return own.to_env(stored % own.counts + own.starts if isinstance(own, DiscreteActions) else stored)[0]
