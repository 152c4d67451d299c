"""One agent of a team, exported alone: with its own observation and action, and none of the others'."""

import numpy as np
import torch as th
from gymnasium import spaces
from torch import Tensor

from sb3_neuroflow.ensemble import Ensemble
from sb3_neuroflow.export.step import ExportedStep, example_observation
from sb3_neuroflow.networks.names import Names
from sb3_neuroflow.neuroflow import NeuroFlow
from sb3_neuroflow.spaces.continuous import ContinuousActions
from sb3_neuroflow.spaces.discrete import DiscreteActions
from sb3_neuroflow.spaces.nested import flat_space
from sb3_neuroflow.spaces.observations import ObservationLayout
from sb3_neuroflow.spaces.team import AGENT, SEEN, Team


class AgentStep(ExportedStep):
    """Where the agents' observation spaces differ, ``obs`` is the agent's as ``gymnasium.spaces.flatten`` gives it."""

    def __init__(self, model: NeuroFlow | Ensemble, hand_over: bool, agent: str) -> None:
        super().__init__(model, hand_over)
        members = self.labels.get("agents", {})
        if agent not in members:
            known = f"Its agents are {list(members)}." if members else "It was not trained on a MultiAgentVecEnv."
            raise ValueError(f"The model has no agent {agent!r}. {known}")
        team = self._team = Team(members)
        self._index, seen = list(members).index(agent), members[agent][0]
        flat = spaces.Box(-np.inf, np.inf, (spaces.flatdim(seen),)) if team.pads_observations else flat_space(seen)
        ours = [part.space for key, part in self.layout.parts.items() if key != AGENT]
        if not team.pads_observations:  # as the model has them, with pictures channels-first
            flat = spaces.Dict(list(zip(flat, ours, strict=True))) if isinstance(flat, spaces.Dict) else ours[0]
        self._own_layout, self._own = ObservationLayout(flat), team.own_actions[self._index]
        self.spaces = flat, self._own.space
        entries = {
            key: [f"{key}[{i}]" for i in range(x.size)] for key, x in self._own_layout.parts.items() if not x.is_image
        }
        self.names = Names(entries, [f"action[{i}]" for i in range(self._own.size)])
        self._takes_masks = self.uses_masks and self.labels["agent_choices"] is None
        if self.uses_masks:
            own, spare = team.choices(self._index)
            self._places = th.eye(self.actions.n_features)[own]
            self._spare = th.eye(self.actions.n_features)[spare].sum(0, keepdim=True)

    def example_inputs(self, batch: int) -> dict[str, Tensor]:
        shared = super().example_inputs(batch)
        inputs = example_observation(self._own_layout, batch) | {"state": shared["state"]}
        if self._takes_masks:
            inputs["action_masks"] = th.ones(batch, self._own.n_features, dtype=th.bool)
        if self.hand_over:
            inputs["previous_action"] = th.zeros(batch, *self._own.shape, dtype=shared["previous_action"].dtype)
        return inputs

    def _shared_action(self, action: Tensor) -> Tensor:
        own, rows = self._own, action.reshape(-1, self._own.size)
        if isinstance(own, DiscreteActions):
            valid = own.features(rows).sum(-1, keepdim=True) == own.size
            rows = th.where(valid, rows - th.as_tensor(own.starts), -1)
        elif isinstance(own, ContinuousActions):
            rows = own.scaled(rows)
        return th.nn.functional.pad(rows, (0, self.actions.size - own.size))

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        team, own, count = self._team, self._own, len(self._own_layout.parts)
        seen, (state, *rest) = list(inputs[:count]), inputs[count:]
        if team.pads_observations:
            stretch = team.stretches[self._index]
            seen = [th.nn.functional.pad(seen[0], (stretch.start, self.layout.parts[SEEN].size - stretch.stop))]
        parts = dict(zip(team.parts, seen, strict=True)) | {AGENT: th.full_like(state[:, 0], self._index).long()}
        shared = [*(parts[key] for key in self.layout.parts), state]
        if self.uses_masks:
            legal = rest[0].float() if self._takes_masks else th.ones_like(state[:, :1]).expand(-1, own.n_features)
            shared.append(legal @ self._places + self._spare > 0)
        if self.hand_over:
            shared.append(self._shared_action(rest[-1]) if team.pads_actions else rest[-1])
        action, *others = super().forward(*shared)
        if team.pads_actions:
            stored = action.reshape(-1, self.actions.size)[:, : own.size]
            action = own.to_env(stored + th.as_tensor(own.starts) if isinstance(own, DiscreteActions) else stored)
        return action.float() if action.is_floating_point() else action, *others
