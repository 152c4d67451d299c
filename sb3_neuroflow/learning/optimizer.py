"""Applying gradients, in a form that a tape can record."""

import math
from collections.abc import Collection, Iterable, Sequence

import torch as th
from torch import Tensor, nn
from torch.optim import optimizer as torch_optimizer

from sb3_neuroflow.networks.actor import AveragedActor
from sb3_neuroflow.networks.network import LiquidNetwork

N_NUMBERS = 6  # that `OptimizerStep.begin` returns


def gradient_norm(gradients: Sequence[Tensor]) -> Tensor:
    """On the device of the first."""
    return th.linalg.vector_norm(gradients[0]) if len(gradients) == 1 else nn.utils.get_total_norm(gradients)


def clipped(gradient: Tensor, norm: Tensor, max_norm: Tensor | float) -> Tensor:
    """Scaled down as far as takes ``norm`` to ``max_norm``. If the norm is not finite, it is zero and does no harm."""
    factor = (max_norm / norm).clamp(max=1)
    return th.where(factor > 0, gradient * factor, 0.0)


def parameters_of(optimizer: th.optim.Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def why_only_torch_can_step(optimizer: th.optim.Optimizer) -> str | None:
    """None for a plain Adam or AdamW on one parameter, whose step ``OptimizerStep`` writes out."""
    name, groups = type(optimizer).__name__, optimizer.param_groups
    if type(optimizer) not in (th.optim.Adam, th.optim.AdamW):
        return f"the optimiser {name}"
    if len(groups) != 1 or len(groups[0]["params"]) != 1 or groups[0]["amsgrad"] or groups[0]["maximize"]:
        return f"{name} with amsgrad, maximize or several parameters"
    hooks = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
    if any(hooks) or torch_optimizer._global_optimizer_pre_hooks or torch_optimizer._global_optimizer_post_hooks:
        return "a hook on an optimiser's step"
    return "an optimiser whose step has been wrapped, as by a torch scheduler" if "step" in vars(optimizer) else None


def reconnect(optimizer: th.optim.Optimizer, owner: nn.Module, elsewhere: Iterable[Tensor]) -> None:
    """Point an optimiser at parameters that have replaced its own, as after ``load_state_dict(assign=True)``.

    :param elsewhere: parameters of the owner that another optimiser trains
    """
    held, present = parameters_of(optimizer), list(owner.parameters())
    known, taken = set(map(id, present)), set(map(id, (*held, *elsewhere)))
    orphans, new = [p for p in held if id(p) not in known], [p for p in present if id(p) not in taken]
    if orphans and [p.shape for p in orphans] != [p.shape for p in new]:
        name = type(owner).__name__.lower()
        raise ValueError(
            f"The {name}'s optimiser holds parameters that are not the {name}'s. Give it a new one, such as "
            f"policy.{name}.optimizer = torch.optim.AdamW(policy.{name}.parameters())."
        )
    for old, successor in zip(orphans, new, strict=False):
        for group in optimizer.param_groups:
            group["params"][:] = [successor if p is old else p for p in group["params"]]
        optimizer.state[successor] = optimizer.state.pop(old, {})
    for parameter, state in optimizer.state.items():
        for key, value in state.items():
            if key != "step" and isinstance(value, Tensor) and value.is_floating_point():
                state[key] = value.to(parameter)


class OptimizerStep:
    """Steps one optimiser.

    Adam and AdamW are written out here, on the optimiser's own state: ``Adam.step`` takes longer to call
    than to compute for networks this small, and it cannot be recorded. Any other optimiser is simply called.
    """

    def __init__(self, optimizer: th.optim.Optimizer) -> None:
        self.optimizer, self.obstacle = optimizer, why_only_torch_can_step(optimizer)
        self.trainable = [parameter for parameter in parameters_of(optimizer) if parameter.requires_grad]
        self._state: dict[str, Tensor] = {}
        if self.obstacle is None and self.trainable:
            self._state, zeros = optimizer.state[self.trainable[0]], th.zeros_like(self.trainable[0])
            if not self._state:
                self._state.update(step=th.tensor(0.0, dtype=th.float32), exp_avg=zeros, exp_avg_sq=zeros.clone())
            self._state["step"] = self._state["step"].cpu()
            self._count = self._state["step"].numpy()

    def places(self) -> list[Collection[object]]:
        """Live views of what this object was built from. The groups' numbers are read afresh at each step."""
        optimizer = self.optimizer
        places = [vars(optimizer).values(), optimizer.param_groups, *(g["params"] for g in optimizer.param_groups)]
        return [*places, optimizer.state.values(), self._state.values()] if self._state else places

    def begin(self) -> tuple[float, ...]:
        """Count a step. Returns the numbers that ``apply`` needs, with Adam's bias corrections folded in."""
        if not self._state:
            return (0.0,) * N_NUMBERS
        self._count[()] = step = self._count.item() + 1
        group = self.optimizer.param_groups[0]
        (beta1, beta2), rate, decay = group["betas"], group["lr"], group["weight_decay"]
        correction = math.sqrt(1 - beta2**step)
        shrinking, penalty = (rate * decay, 0.0) if group["decoupled_weight_decay"] else (0.0, decay)
        return (
            rate * correction / (1 - beta1**step),
            group["eps"] * correction,
            1 - beta1,
            1 - beta2,
            shrinking,
            penalty,
        )

    def apply(self, max_norm: Tensor, numbers: Sequence[Tensor]) -> Tensor:
        """Use up the parameters' gradients. Returns their norm before clipping."""
        given = [th.zeros_like(p) if p.grad is None else p.grad for p in self.trainable]
        norm = gradient_norm(given)
        if self._state:
            (weights,), (step_size, epsilon, new1, new2, shrinking, penalty) = self.trainable, numbers
            gradient = clipped(given[0], norm, max_norm).addcmul_(weights, penalty)
            mean, square = self._state["exp_avg"], self._state["exp_avg_sq"]
            mean.lerp_(gradient, new1)
            square.lerp_(gradient * gradient, new2)
            weights.mul_(1 - shrinking).addcdiv_(mean * step_size, square.sqrt().add_(epsilon), value=-1)
            weights.grad = None  # a tape sets none, so one that was left would only grow old
        else:
            self.optimizer.zero_grad()
            within = bool(norm <= max_norm)
            for parameter, gradient in zip(self.trainable, given, strict=True):
                parameter.grad = gradient if within else clipped(gradient, norm, max_norm)
            self.optimizer.step()
        return norm


def follow(follower: LiquidNetwork | AveragedActor, leader: LiquidNetwork, rate: Tensor) -> None:
    """Move a copy's weights a share ``rate`` of the way to the original's."""
    follower.flat.lerp_(leader.flat, rate)
    copy, extractor = follower.features_extractor, leader.features_extractor
    if copy is not None and extractor is not None:
        for ours, theirs in zip(copy.parameters(), extractor.parameters(), strict=True):
            ours.lerp_(theirs, rate)
        for average, newest in zip(copy.buffers(), extractor.buffers(), strict=True):
            average.copy_(newest)  # batch norm's statistics are averages already
