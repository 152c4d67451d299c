"""What a model is made of."""

from typing import TYPE_CHECKING

from sb3_neuroflow import extras
from sb3_neuroflow.arrays import to_numpy
from sb3_neuroflow.learning.rule import default_n_steps
from sb3_neuroflow.networks.cells import CELLS
from sb3_neuroflow.networks.names import names_of
from sb3_neuroflow.networks.policy import MlpLiquidPolicy
from sb3_neuroflow.neuroflow import NeuroFlow
from sb3_neuroflow.settings import NAMES

if TYPE_CHECKING:
    from xarray import Dataset

_NOT_SHOWN = {"policy_kwargs", "optimize_memory_usage"}
_NETWORK_SETTINGS = ("sparsity", "cell", "n_critics")


def weight_counts(model: NeuroFlow) -> dict[str, tuple[int, int]]:
    """Each network's active and total weights, biases and feature extractor included."""
    counts = {}
    for name, network in dict(actor=model.actor, critic=model.critic).items():
        total = sum(parameter.numel() for parameter in network.parameters())
        counts[name] = total - int((network.mask == 0).sum()), total
    return counts


def summary(model: NeuroFlow) -> str:
    """Spaces, settings, steps trained and weights, as text."""
    policy_arguments = model.policy._get_constructor_parameters()
    settings = {name: vars(model)[name] for name in NAMES if name not in _NOT_SHOWN}
    settings["train_freq"] = settings["train_freq"].frequency, settings["train_freq"].unit.value
    settings["n_steps"] = model.n_steps or default_n_steps(model.policy.actions, model.policy.sight)
    sizes = model.policy.sizes
    settings |= dict(actor_neurons=sizes.actor_neurons, critic_neurons=sizes.critic_neurons or "none of its own")
    settings["net_arch"] = dict(pi=sizes.actor_head, qf=sizes.critic_head)
    settings |= {name: policy_arguments[name] for name in _NETWORK_SETTINGS} | model.policy_kwargs
    rows = {
        "policy": type(model.policy).__name__,
        "observation space": model.observation_space,
        "action space": model.action_space,
        "action masks": "yes" if model.uses_action_masks else "no",
        "steps trained": f"{model.num_timesteps:,}",
        "updates": f"{model._n_updates:,}",
    }
    rows |= {
        f"{name} weights": f"{active:,} active of {total:,}" for name, (active, total) in weight_counts(model).items()
    }
    return "\n\n".join("\n".join(f"{name:24}{value}" for name, value in table.items()) for table in (rows, settings))


def feature_names(policy: MlpLiquidPolicy) -> list[str]:
    """A label for each number that the actor reads of an observation."""
    if policy.actor.features_extractor is not None:
        return [f"feature[{i}]" for i in range(policy.n_features)]
    names, given = [], names_of(policy).by_part
    for key, part in policy.layout.parts.items():
        if part.categories is None:
            names += given[key]
        else:
            for name, count, start in zip(given[key], *part.categories, strict=True):
                names += [f"{name}={start + value}" for value in range(count)]
    return names


def wiring(model: NeuroFlow) -> Dataset:
    """The effective weights of the actor that predicts, as an xarray Dataset. An unwired synapse is 0."""
    xarray = extras.require("xarray", "plots")
    policy, actor = model.policy, model.policy.actor
    w = {name: to_numpy(weight) for name, weight in policy.actor_stepper().weights().items()}
    gates, neurons = CELLS[actor.cell].gates, actor.n_inter + actor.n_command
    arrays = {
        "input_to_inter": (("input", "inter"), w["inter"]),
        "inter_to_command": (("inter", "gate", "command"), w["command"].reshape(actor.n_inter, len(gates), -1)),
        "command_to_command": (
            ("from_command", "gate", "command"),
            w["recurrent"].reshape(actor.n_cells, len(gates), -1),
        ),
        "inter_to_motor": (("inter", "motor"), w["motor"][: actor.n_inter]),
        "command_to_motor": (("command", "motor"), w["motor"][actor.n_inter : actor.n_inter + actor.n_cells]),
        "feature_to_motor": (("feature", "motor"), w["motor"][neurons:]),
    }
    if actor.n_command > actor.n_cells:
        arrays["level_to_motor"] = ("level", "motor"), w["motor"][actor.n_inter + actor.n_cells : neurons]
    dense = [name for name in w if name.startswith("dense") and not name.endswith("bias")]
    layers = ["motor", *(f"hidden{i}" for i in range(len(dense) - 1)), "output"]
    for name, source, destination in zip(dense, layers, layers[1:], strict=False):
        arrays[f"{source}_to_{destination}"] = (source, destination), w[name]
    names, n_features = names_of(policy), policy.actions.n_features
    acted = names.actions if len(names.actions) == n_features else [f"action[{i}]" for i in range(n_features)]
    inputs = feature_names(policy) + [f"previous {name}" for name in acted]
    inputs += [f"change in {name}" for key in policy.normalizer.changing for name in names.by_part[key]]
    inputs.append("first step")
    return xarray.Dataset(arrays, coords={"input": inputs, "feature": feature_names(policy), "gate": list(gates)})
