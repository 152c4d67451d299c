"""Fitting weights of format 1 into today's networks, which have more inputs and outputs.

Each old matrix is the top left corner of a new one. The rest of it starts at zero, so the networks act as they did.
Matrices that had no forerunner, such as the predictor's, keep the values that the new policy drew.
"""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch as th
from torch import Tensor

from sb3_neuroflow.networks.network import LiquidNetwork
from sb3_neuroflow.networks.options import Sizes
from sb3_neuroflow.networks.units import BELIEVED_AFTER

if TYPE_CHECKING:
    from sb3_neuroflow.networks.policy import MlpLiquidPolicy

_USUAL_SIZES = Sizes(80, 80, 48, False, False, [], [64, 64])
_NEW_STATISTICS = {"normalizer.pace", "normalizer.change_moments", "usual_errors"}
_NEW_BLOCKS = ("onset", "predictor", "predictor_bias", "prediction", "prediction_bias", "outlook")


class NarrowWeights(dict[str, Tensor]):
    """A policy's ``state_dict`` as format 1 held it."""


def _old_shapes(policy: MlpLiquidPolicy, network: LiquidNetwork) -> dict[str, tuple[int, ...]]:
    shapes = {name: shape for name, shape in network.shapes.items() if name not in _NEW_BLOCKS}
    rows = {"inter": policy.n_features + policy.actions.n_features, "motor": network.n_inter + network.n_command}
    shapes |= {name: (*shapes[name][:-2], rows[name], shapes[name][-1]) for name in rows.keys() & shapes.keys()}
    if "features" in shapes and "action" not in shapes:  # a discrete critic, which had no joint terms
        depth = len(policy.sizes.critic_head)
        for name in (f"dense{depth}", f"dense{depth}_bias", *([] if depth else ["features"])):
            shapes[name] = (*shapes[name][:-1], 1 + policy.actions.n_features)
    return shapes


def _widen(policy: MlpLiquidPolicy, network: LiquidNetwork, old: Tensor, fresh: Tensor, zeros: bool) -> Tensor:
    """:param zeros: whether what is added to an old matrix is zero, and not taken from ``fresh``"""
    shapes, flat = _old_shapes(policy, network), fresh.detach().cpu().clone()
    sizes, blocks = [math.prod(shape) for shape in shapes.values()], network.unpack(flat)
    if old.shape != (sum(sizes),):
        raise ValueError("its networks have other sizes than this model's. Load it as a model of its own.")
    for (name, shape), values in zip(shapes.items(), old.split(sizes), strict=True):
        (blocks[name].zero_() if zeros else blocks[name])[tuple(map(slice, shape))] = values.view(shape)
    return flat


def weights(policy: MlpLiquidPolicy, old: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    """``old`` for this policy, which is built again if it needs other sizes. Today's weights pass unchanged."""
    if not isinstance(old, NarrowWeights):
        return old
    policy.rebuild_for(old.get("key_order"), _USUAL_SIZES)
    fresh = policy.state_dict()
    new = {name: th.zeros_like(fresh[name]) for name in fresh.keys() & _NEW_STATISTICS} | old
    owners = dict(actor=policy.actor, averaged_actor=policy.actor, critic=policy.critic, critic_target=policy.critic)
    for name in old:
        owner, _, kind = name.partition(".")
        if owner in owners and kind in ("flat", "mask", "offset"):
            new[name] = _widen(policy, owners[owner], old[name], fresh[name], zeros=kind != "mask")
            if kind != "mask" and "onset" in owners[owner].shapes:
                owners[owner].unpack(new[name])["onset"].zero_()
    typical = (old["units.square_sum"] / old["units.count"].clamp(min=BELIEVED_AFTER)).sqrt()
    return new | {
        "usual_sizes": _USUAL_SIZES.as_tensor(),
        "units.largest": typical.repeat(BELIEVED_AFTER, 1),
        "units.square_sum": (old["units.square_sum"] - BELIEVED_AFTER * typical**2).clamp(min=0),
        "units.limit": th.full_like(old["units.scale"], th.finfo(th.float32).max),
        "units.pessimism": th.ones(1),  # its Box critics were always pooled by their minimum
        "units.centres": th.zeros_like(fresh["units.centres"]),
        "units.centring": th.zeros(1),  # its heads hold whole values
        "units.total": th.zeros_like(old["units.count"]),
        "units.terminals": th.zeros_like(old["units.count"]),
        "units.events": old["units.count"],
    }


def parameters(policy: MlpLiquidPolicy, old: Mapping[str, Any]) -> Mapping[str, Any]:
    """The same for what ``get_parameters`` returns, with the optimisers' averages."""
    if not isinstance(old.get("policy"), NarrowWeights):
        return old
    new = {**old, "policy": weights(policy, old["policy"])}
    for name, network in (("actor.optimizer", policy.actor), ("critic.optimizer", policy.critic)):
        state = new[name]["state"].get(0, {})  # the flat weights are each optimiser's first parameter
        for key, value in state.items():
            if isinstance(value, Tensor) and value.ndim == 1:
                # New weights start with the mean of the squared gradients, or their first steps would be far too long.
                fill = value.mean().item() if value.min() >= 0 else 0.0
                state[key] = _widen(policy, network, value, th.full_like(network.flat, fill), zeros=False)
    return new
