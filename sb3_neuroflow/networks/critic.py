"""The critic: one memory under several value heads."""

import math
from collections.abc import Sequence

import torch as th
from torch import Tensor
from torch.autograd.function import FunctionCtx

from sb3_neuroflow.networks.network import Block, Core, LiquidNetwork, Weights, dense_blocks, synapses
from sb3_neuroflow.spaces.actions import Actions
from sb3_neuroflow.spaces.discrete import DiscreteActions


class _RootMeanSquareNorm(th.autograd.Function):
    """``rms_norm`` without weights, in half the passes over memory that autograd would make."""

    @staticmethod
    def forward(ctx: FunctionCtx, x: Tensor) -> Tensor:
        length = th.linalg.vector_norm(x, dim=-1, keepdim=True)
        scale = th.rsqrt(length * length / x.shape[-1] + 1e-5)
        y = x * scale
        ctx.save_for_backward(y, scale)
        return y

    @staticmethod
    def backward(ctx: FunctionCtx, d_y: Tensor) -> Tensor:
        y, scale = ctx.saved_tensors  # type: ignore[attr-defined]
        return th.addcmul(d_y, y, (d_y * y).sum(-1, keepdim=True) / -y.shape[-1]) * scale


class Critic(LiquidNetwork):
    """Several dense heads, run as one batch, read the command neurons and the observation's features.

    A continuous action is one more input of the heads. For discrete actions they give a state value and one centred
    advantage for each choice. That is linear in the one-hot features, so its exact mean under the policy is the value
    of the probabilities, with no sum over joint actions.
    """

    def __init__(self, core: Core, features: int, actions: Actions, heads: int, hidden: Sequence[int]) -> None:
        super().__init__(core)
        self.n_heads, self._depth = heads, len(hidden)
        self._choices = actions if isinstance(actions, DiscreteActions) else None
        widths = [self.n_command + features, *hidden, 1 + actions.n_features if self._choices else 1]
        blocks = self._core_blocks(core) | dense_blocks(widths, heads)
        # Two matrices, so that no gradient is computed for features that do not need one.
        first = [x.tensor_split([self.n_command], 1) for x in blocks["dense0"]]
        blocks["dense0"], blocks["features"] = (Block(*halves) for halves in zip(*first, strict=True))
        if not self._choices:
            gain = 0.6 * math.sqrt(actions.n_features / (actions.n_features + features))
            blocks["action"] = synapses(th.ones(heads, actions.n_features, widths[1]), gain)
        self._pack(blocks)

    def assess(self, w: Weights[Tensor], command: Tensor, features: Tensor) -> Tensor:
        """As much of the heads as can be computed without knowing the action, (heads, rows, width)."""
        sums = th.baddbmm(w["dense0_bias"], command.expand(self.n_heads, -1, -1), w["dense0"])
        sums = th.baddbmm(sums, features.expand(self.n_heads, -1, -1), w["features"])
        return self.later_layers(w, sums) if self._choices else sums

    def q_values(self, w: Weights[Tensor], assessed: Tensor, action_features: Tensor) -> Tensor:
        """Each head's value, (heads, rows)."""
        if self._choices:
            centred = self._choices.centred(action_features)
            return (assessed * th.cat((centred, th.ones_like(centred[:, :1])), 1)).sum(-1)
        sums = th.baddbmm(assessed, action_features.expand(self.n_heads, -1, -1), w["action"])
        return self.later_layers(w, sums).squeeze(-1)

    def later_layers(self, w: Weights[Tensor], x: Tensor) -> Tensor:
        """(heads, rows, outputs), from the first layer's sums."""
        for i in range(1, self._depth + 1):
            if i == 1:  # bounds the values of actions and states unlike any seen
                x = _RootMeanSquareNorm.apply(x)
            x = th.baddbmm(w[f"dense{i}_bias"], self._activate(x), w[f"dense{i}"])
        return x

    @th.no_grad()
    def scale_outputs(self, factors: Tensor) -> None:
        """Multiply each head's values by its factor."""
        w = self.unpack(self.flat.detach())
        last = {f"dense{self._depth}", f"dense{self._depth}_bias"} | (set() if self._depth else {"features", "action"})
        for name in last & w.keys():
            w[name].mul_(factors.view(-1, 1, 1))
