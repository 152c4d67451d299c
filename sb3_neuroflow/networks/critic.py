"""The critic: several value heads, which read the actor's memory or one of their own."""

import math
from collections.abc import Sequence

import torch as th
from torch import Tensor

from sb3_neuroflow.arrays import ops
from sb3_neuroflow.networks.network import Block, Core, LiquidNetwork, Weights, dense_blocks, synapses
from sb3_neuroflow.spaces.actions import Actions
from sb3_neuroflow.spaces.discrete import DiscreteActions

JOINT_TERMS = 4
# A few action entries would be lost among the many other inputs, and the actor learns from their effect.
ACTION_GAIN = 3.0
_FACTOR_GAIN = 3.0


def _product(x: Tensor) -> Tensor:
    """Over the last axis, by halves, which the tape can record in few steps."""
    while (n := x.shape[-1]) > 1:
        halved = x[..., : n // 2] * x[..., n // 2 : n // 2 * 2]
        x = th.cat((halved, x[..., -1:]), -1) if n % 2 else halved
    return x[..., 0]


class Critic(LiquidNetwork):
    """Several dense heads, run as one batch, read command neurons and the observation's features.

    A continuous action is one more input of the heads. For discrete actions they give a state value, one centred
    advantage for each choice and, with several branches, a few joint terms. A joint term is a weight times one factor
    for each branch's choice. All that is linear in each branch's one-hot features, so its exact mean under the policy
    is the value of the probabilities, with no sum over joint actions.

    :param memory: how many command neurons the heads read
    """

    def __init__(self, core: Core, memory: int, actions: Actions, heads: int, hidden: Sequence[int]) -> None:
        super().__init__(core)
        self.n_heads, self._depth = heads, len(hidden)
        self._choices = actions if isinstance(actions, DiscreteActions) else None
        self._joint = JOINT_TERMS if self._choices and actions.size > 1 else 0
        self._action_gain = ACTION_GAIN if core.normalized else 1.0
        widths = [memory + core.features, *hidden, (1 + self._joint) * (1 + actions.n_features) if self._choices else 1]
        blocks = self._core_blocks(core) | dense_blocks(widths, heads)
        # Two matrices, so that no gradient is computed for features that do not need one.
        first = [x.tensor_split([memory], 1) for x in blocks["dense0"]]
        blocks["dense0"], blocks["features"] = (Block(*halves) for halves in zip(*first, strict=True))
        if not self._choices:
            gain = 0.6 * math.sqrt(actions.n_features / (actions.n_features + core.features))
            blocks["action"] = synapses(th.ones(heads, actions.n_features, widths[1]), gain)
            if core.foreseen and hidden:
                blocks["outlook"] = synapses(th.ones(heads, hidden[-1], core.foreseen), 0.1)
        self._pack(blocks)

    def assess(self, w: Weights[Tensor], command: Tensor, features: Tensor) -> Tensor:
        """As much of the heads as can be computed without knowing the action, (heads, rows, width)."""
        sums = th.baddbmm(w["dense0_bias"], command.expand(self.n_heads, -1, -1), w["dense0"])
        sums = th.baddbmm(sums, features.expand(self.n_heads, -1, -1), w["features"])
        return self._later_layers(w, sums)[0] if self._choices else sums

    def q_values(self, w: Weights[Tensor], assessed: Tensor, action_features: Tensor) -> tuple[Tensor, Tensor]:
        """Each head's value, (heads, rows). For Box actions, also the layer that it was read from."""
        if self._choices:
            return self._of_choices(self._choices, assessed, action_features), assessed
        sums = th.baddbmm(assessed, (action_features * self._action_gain).expand(self.n_heads, -1, -1), w["action"])
        values, hidden = self._later_layers(w, sums)
        return values.squeeze(-1), hidden

    def _of_choices(self, choices: DiscreteActions, outputs: Tensor, features: Tensor) -> Tensor:
        n, centred = choices.n_features, choices.centred(features)
        values = (outputs[..., : n + 1] * th.cat((centred, th.ones_like(centred[:, :1])), 1)).sum(-1)
        if not self._joint:
            return values
        weights, factors = outputs[..., n + 1 :].split([self._joint, self._joint * n], -1)
        # The shift starts the factors nearer to 1 the more branches there are, or their product would vanish.
        factors = th.tanh(factors.unflatten(-1, (self._joint, n)) * _FACTOR_GAIN + 0.5 * math.log(choices.size - 1))
        return values + (weights * _product(choices.by_branch(factors * features[:, None], 0.0).sum(-1))).sum(-1)

    def _later_layers(self, w: Weights[Tensor], x: Tensor) -> tuple[Tensor, Tensor]:
        """The outputs, (heads, rows, outputs), and the layer before them, from the first layer's sums."""
        hidden = x
        for i in range(1, self._depth + 1):
            if i == 1 or self._normalized:  # bounds the values of actions and states unlike any seen
                x = ops(x).rms_norm(x)
            hidden = self._activate(x)
            x = th.baddbmm(w[f"dense{i}_bias"], hidden, w[f"dense{i}"])
        return x, hidden

    @th.no_grad()
    def scale_outputs(self, factors: Tensor) -> None:
        """Multiply each head's values by its factor."""
        w = self.unpack(self.flat.detach())
        last = {f"dense{self._depth}", f"dense{self._depth}_bias"} | (set() if self._depth else {"features", "action"})
        linear = 1 + self._joint + (self._choices.n_features if self._choices else 0)  # the joint factors have no units
        for name in last & w.keys():
            w[name][..., :linear].mul_(factors.view(-1, 1, 1))
