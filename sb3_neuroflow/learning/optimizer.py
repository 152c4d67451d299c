"""Applying gradients, in a form that torch's compiler can trace."""

import math
from collections.abc import Sequence
from typing import Any

import torch as th
from torch import Tensor


def clip_gradients(gradients: Sequence[Tensor], max_norm: float | None) -> tuple[list[Tensor], Tensor]:
    """The gradients scaled down to ``max_norm``, and their norm. Non-finite ones become zero and do no harm."""
    norms = [th.linalg.vector_norm(gradient) for gradient in gradients]
    norm = norms[0] if len(norms) == 1 else th.linalg.vector_norm(th.stack(norms))
    factor = ((max_norm or 1e30) / norm).clamp(max=1)
    return [th.where(factor > 0, gradient * factor, 0.0) for gradient in gradients], norm


class Descent:
    """Steps one optimiser.

    Adam and AdamW are written out here, on the optimiser's own state: ``Adam.step`` takes longer to call
    than to compute for networks this small, and it cannot be traced. Any other optimiser is simply called.
    """

    def __init__(self, optimizer: th.optim.Optimizer) -> None:
        self.optimizer = optimizer
        self.parameters: list[Tensor] = optimizer.param_groups[0]["params"]
        extras = any(optimizer.defaults.get(name) for name in ("amsgrad", "maximize"))
        self.traceable = type(optimizer) in (th.optim.Adam, th.optim.AdamW) and not extras and len(self.parameters) == 1
        self._moments: list[Tensor] = []
        if self.traceable:
            state = optimizer.state[self.parameters[0]]
            if not state:
                zeros = th.zeros_like(self.parameters[0])
                state.update(step=th.tensor(0.0), exp_avg=zeros, exp_avg_sq=zeros.clone())
            state["step"] = state["step"].cpu()
            self._moments, self._step = [state["exp_avg"], state["exp_avg_sq"]], state["step"].numpy()

    def trainable(self) -> list[Tensor]:
        return [parameter for parameter in self.parameters if parameter.requires_grad]

    def tensors(self) -> list[Tensor]:
        """What a traced ``apply`` changes, besides the parameters."""
        return self._moments

    def begin(self, learning_rate: float) -> tuple[float, float, float]:
        """Count a step. Returns its size and epsilon, with Adam's bias corrections folded in, and the rate."""
        group = self.optimizer.param_groups[0]
        group["lr"] = learning_rate
        if not self.traceable:
            return 0.0, 0.0, 0.0
        self._step[()] = step = self._step.item() + 1
        beta1, beta2 = group["betas"]
        correction = math.sqrt(1 - beta2**step)
        return learning_rate * correction / (1 - beta1**step), group["eps"] * correction, learning_rate

    def apply(self, gradients: Sequence[Tensor], step_size: Tensor, epsilon: Tensor, learning_rate: Tensor) -> None:
        if not self.traceable:
            self.optimizer.zero_grad()
            for parameter, gradient in zip(self.trainable(), gradients, strict=True):
                parameter.grad = gradient
            self.optimizer.step()
            return
        (gradient,), (mean, square) = gradients, self.tensors()
        group = self.optimizer.param_groups[0]
        (beta1, beta2), decay = group["betas"], group["weight_decay"]
        if decay and group["decoupled_weight_decay"]:
            self.parameters[0].mul_(1 - learning_rate * decay)
        elif decay:
            gradient = gradient.add(self.parameters[0], alpha=decay)
        mean.lerp_(gradient, 1 - beta1)
        square.lerp_(gradient * gradient, 1 - beta2)
        self.parameters[0].addcdiv_(mean * step_size, square.sqrt().add_(epsilon), value=-1)


def follow(follower: th.nn.Module, leader: th.nn.Module, rate: Tensor) -> None:
    """Move a copy's weights a share ``rate`` of the way to the original's."""
    follower.flat.lerp_(leader.flat, rate)  # type: ignore[operator, arg-type]
    copy: Any = follower.features_extractor
    if copy is not None:
        extractor: Any = leader.features_extractor
        for ours, theirs in zip(copy.parameters(), extractor.parameters(), strict=True):
            ours.lerp_(theirs, rate)
        for ours, theirs in zip(copy.buffers(), extractor.buffers(), strict=True):
            ours.copy_(theirs)  # batch norm's statistics are averages already
