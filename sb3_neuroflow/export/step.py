"""The step that ``predict`` takes, as one torch module."""

import copy

import numpy as np
import torch as th
from torch import Tensor, nn

from sb3_neuroflow.ensemble import Ensemble, combining
from sb3_neuroflow.ensemble.members import LiquidMember
from sb3_neuroflow.networks.policy import MlpLiquidPolicy
from sb3_neuroflow.neuroflow import NeuroFlow
from sb3_neuroflow.spaces.observations import Part


def _input_dtype(part: Part) -> th.dtype:
    if part.categories is not None:
        return th.int64
    return th.uint8 if part.is_image else th.float32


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
    """(observation parts..., state, [action_masks]) -> (action, next_state).

    The state holds each member's command neurons, then the previous action's features, then each member's trail.
    """

    weights: Tensor

    def __init__(self, agent: NeuroFlow | Ensemble) -> None:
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
        self.widths = [*(x.actor for x in layouts), ensemble.actions.n_features, *(x.trail for x in layouts)]
        self.requires_grad_(False).eval()

    def example_inputs(self, batch: int) -> dict[str, Tensor]:
        """The graph's inputs, by name."""
        inputs = {}
        for key, part in self.layout.parts.items():
            name = f"obs.{key}" if self.layout.is_dict else "obs"
            inputs[name] = th.tensor(np.zeros((batch, *part.shape))).to(_input_dtype(part))
        inputs["state"] = th.zeros(batch, sum(self.widths), dtype=th.float32)
        if self.uses_masks:
            inputs["action_masks"] = th.ones(batch, self.actions.n_features, dtype=th.bool)
        return inputs

    def forward(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        parts = {
            key: x.reshape(-1, part.size) for (key, part), x in zip(self.layout.parts.items(), inputs, strict=False)
        }
        n, state = len(self.members), inputs[len(parts)].split(self.widths, 1)
        masks = inputs[-1] if self.uses_masks else None
        steps = [member(parts, (state[i], state[n], state[n + 1 + i])) for i, member in enumerate(self.members)]
        outputs, memories, trails = zip(*steps, strict=True)
        actions = self.actions
        stored = [self.distribution.choose(output, None, masks) for output in outputs]
        chosen = stored[0]
        if len(stored) > 1:
            chosen = combining.combine(
                actions, self.method, th.stack(stored), th.stack(outputs), self.weights, None, masks
            )
        action, next_state = actions.to_env(chosen), th.cat((*memories, actions.features(chosen), *trails), 1)
        return action.float() if action.is_floating_point() else action, next_state
