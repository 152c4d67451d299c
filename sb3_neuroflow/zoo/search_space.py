"""What ``train --optimize`` tries."""

from typing import Any

import optuna


def convert_params(sampled_params: dict[str, Any]) -> dict[str, Any]:
    """NeuroFlow's arguments from a trial's parameters."""
    params = dict(sampled_params)
    params["gamma"] = 1 - params.pop("one_minus_gamma")
    width, decay = params.pop("head_width"), params.pop("weight_decay")
    sizes = {name: params.pop(name) for name in ("actor_neurons", "sparsity")}
    sizes |= {"net_arch": {"pi": [width], "qf": [width, width]}, "optimizer_kwargs": {"weight_decay": decay}}
    return params | {"policy_kwargs": sizes}


def sample_params(trial: optuna.Trial, n_actions: int, n_envs: int, additional_args: dict[str, Any]) -> dict[str, Any]:
    trial.suggest_float("one_minus_gamma", 0.001, 0.05, log=True)
    trial.suggest_float("learning_rate", 3e-4, 4e-3, log=True)
    trial.suggest_float("tau", 0.005, 0.1, log=True)
    trial.suggest_float("weight_decay", 0.02, 0.4, log=True)
    trial.suggest_categorical("batch_size", [64, 128, 256])
    trial.suggest_categorical("n_steps", [1, 2, 3, 5])
    trial.suggest_categorical("actor_neurons", [40, 80, 160])
    trial.suggest_categorical("head_width", [64, 128, 256])
    trial.suggest_categorical("sparsity", [0.25, 0.5, 0.75])
    return convert_params(trial.params)
