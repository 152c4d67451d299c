"""The step that ``predict`` takes, as one torch module."""

import copy
import functools
import operator

import torch as th
from torch import Tensor, nn

from sb3_neuroflow.ensemble import Ensemble, combining
from sb3_neuroflow.ensemble.members import LiquidMember
from sb3_neuroflow.networks.names import names_of
from sb3_neuroflow.networks.policy import MlpLiquidPolicy
from sb3_neuroflow.neuroflow import NeuroFlow
from sb3_neuroflow.spaces.continuous import ContinuousActions
from sb3_neuroflow.spaces.discrete import DiscreteActions, OneHot
from sb3_neuroflow.spaces.observations import ObservationLayout, Part


def _input_dtype(part: Part) -> th.dtype:
    if part.categories is not None:
        return th.int64
    return th.uint8 if part.is_image else th.float32


def example_observation(layout: ObservationLayout, batch: int) -> dict[str, Tensor]:
    return {
        f"obs.{key}" if layout.is_dict else "obs": th.zeros(batch, *part.shape, dtype=_input_dtype(part))
        for key, part in layout.parts.items()
    }


def _all(flags: Tensor) -> Tensor:
    """Over the last axis, which is kept. Not every ONNX runtime reduces booleans."""
    return (~flags).float().sum(-1, keepdim=True) == 0


def _is_finite(x: Tensor) -> Tensor:
    return x.abs() <= th.finfo(th.float32).max


class _Member(nn.Module):
    def __init__(self, policy: MlpLiquidPolicy) -> None:
        super().__init__()
        stepper = policy.actor_stepper()
        self.normalizer, self.extractor, self.activation = policy.normalizer, stepper.extractor, policy.actor.activation
        self.w = nn.ParameterDict({name: weight.clone() for name, weight in stepper.weights().items()})
        self._step = stepper.step

    def forward(self, parts: dict[str, Tensor], state: tuple[Tensor, Tensor, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        return self._step(dict(self.w), self.normalizer.statistics, parts, state)


class ExportedStep(nn.Module):
    """(observation parts..., state, [action_masks], [previous_action]) -> (action, next_state, fault, [disagreement]).

    The state holds each member's command neurons, then the previous action's features, then each member's trail.
    Where an input is faulty, the previous action is repeated and the state stays as it was.

    :param hand_over: whether there is a ``previous_action``, which counts wherever it is a number within the space
    """

    weights: Tensor

    def __init__(self, agent: NeuroFlow | Ensemble, hand_over: bool) -> None:
        super().__init__()
        ensemble = agent if isinstance(agent, Ensemble) else Ensemble([agent])
        for member in ensemble.members:
            if not isinstance(member, LiquidMember):
                raise ValueError(f"Only NeuroFlow models can be exported, and {member.name} is not one. Leave it out.")
        self.members = nn.ModuleList(_Member(copy.deepcopy(member.policy).cpu()) for member in ensemble.members)
        self.actions, self.distribution = ensemble.actions, ensemble.members[0].policy.distribution
        self.layout, self.method, self.uses_masks = ensemble.layout, ensemble.method, ensemble.uses_action_masks
        self.register_buffer("weights", th.tensor(ensemble.weights, dtype=th.float32).view(-1, 1, 1))
        layouts = [member.policy.state_layout for member in ensemble.members]
        self._categories = {key: OneHot(*x.categories) for key, x in self.layout.parts.items() if x.categories}
        self.widths = [*(x.actor for x in layouts), ensemble.actions.n_features, *(x.trail for x in layouts)]
        self.hand_over, self.names = hand_over, names_of(ensemble.members[0].policy)
        self.labels, self.spaces = ensemble.members[0].policy.labels, (self.layout.space, self.actions.space)
        self.output_names = ["action", "next_state", "fault", "disagreement"][: 3 + (len(ensemble) > 1)]
        self.requires_grad_(False).eval()

    def example_inputs(self, batch: int) -> dict[str, Tensor]:
        """The graph's inputs, by name."""
        inputs = example_observation(self.layout, batch)
        inputs["state"] = th.zeros(batch, sum(self.widths), dtype=th.float32)
        if self.uses_masks:
            inputs["action_masks"] = th.ones(batch, self.actions.n_features, dtype=th.bool)
        if self.hand_over:
            dtype = th.int64 if isinstance(self.actions, DiscreteActions) else th.float32
            inputs["previous_action"] = th.zeros(batch, *self.actions.shape, dtype=dtype)
        return inputs

    def _is_readable(self, parts: dict[str, Tensor], masks: Tensor | None) -> list[Tensor]:
        """What ``predict`` would raise an error for, as flags, each (rows, 1)."""
        flags = [_all(_is_finite(x)) for x in parts.values() if x.is_floating_point()]
        flags += [
            read(parts[key]).sum(-1, keepdim=True) == parts[key].shape[1] for key, read in self._categories.items()
        ]
        if self.layout.clock is not None:
            key, index = self.layout.clock
            flags.append(parts[key][:, index : index + 1] >= 0)
        if masks is not None and isinstance(self.actions, DiscreteActions):
            flags.append(_all(self.actions.by_branch(masks.float(), 0.0).sum(-1) > 0))
        return flags

    def _handed_over(self, action: Tensor, own: Tensor) -> Tensor:
        """The features of ``action`` where it is one, and our ``own`` elsewhere."""
        actions, rows = self.actions, action.reshape(-1, self.actions.size)
        if isinstance(actions, ContinuousActions):
            return th.where(_all(_is_finite(rows)), actions.features(actions.scaled(rows).clamp(-1, 1)), own)
        features = actions.features(rows)
        return th.where(features.sum(-1, keepdim=True) == actions.size, features, own)

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        parts = {
            key: x.reshape(-1, part.size) for (key, part), x in zip(self.layout.parts.items(), inputs, strict=False)
        }
        n, actions, state = len(self.members), self.actions, list(inputs[len(parts)].split(self.widths, 1))
        masks = inputs[len(parts) + 1] if self.uses_masks else None
        if self.hand_over:
            state[n] = self._handed_over(inputs[-1], state[n])
        steps = [member(parts, (state[i], state[n], state[n + 1 + i])) for i, member in enumerate(self.members)]
        outputs, memories, trails = zip(*steps, strict=True)
        stored = [self.distribution.choose(output, None, masks) for output in outputs]
        chosen, more = stored[0], []
        sound = functools.reduce(operator.and_, self._is_readable(parts, masks), _all(_is_finite(th.cat(outputs, 1))))
        if n > 1:
            each = th.stack(stored)
            chosen = combining.combine(actions, self.method, each, th.stack(outputs), self.weights, None, masks)
            more = [th.where(sound[:, 0], combining.disagreement(actions, each, chosen, self.weights), 1.0)]
        repeated = actions.best(state[n], masks) if isinstance(actions, DiscreteActions) else state[n]
        next_state = th.where(sound, th.cat((*memories, actions.features(chosen), *trails), 1), th.cat(state, 1))
        action = actions.to_env(th.where(sound, chosen, repeated))
        return action.float() if action.is_floating_point() else action, next_state, ~sound[:, 0], *more
