"""What ``train --optimize`` tries."""

from typing import Any

import optuna


def convert_params(sampled_params: dict[str, Any]) -> dict[str, Any]:
    """NeuroFlow's arguments from a trial's parameters."""
    params = dict(sampled_params)
    params["gamma"] = 1 - params.pop("one_minus_gamma")
    width = params.pop("critic_width")
    sizes = {name: params.pop(name) for name in ("actor_neurons", "critic_neurons", "sparsity")}
    return params | {"policy_kwargs": sizes | {"net_arch": {"pi": [], "qf": [width, width]}}}


def sample_params(trial: optuna.Trial, n_actions: int, n_envs: int, additional_args: dict[str, Any]) -> dict[str, Any]:
    trial.suggest_float("one_minus_gamma", 0.001, 0.05, log=True)
    trial.suggest_float("learning_rate", 1e-4, 4e-3, log=True)
    trial.suggest_float("tau", 0.002, 0.05, log=True)
    trial.suggest_categorical("batch_size", [128, 256, 512])
    trial.suggest_categorical("sequence_length", [4, 8, 16, 32, 64])
    trial.suggest_categorical("n_steps", [1, 2, 4, 8])
    trial.suggest_categorical("actor_neurons", [40, 80, 160])
    trial.suggest_categorical("critic_neurons", [40, 80, 160])
    trial.suggest_categorical("critic_width", [64, 128, 256])
    trial.suggest_categorical("sparsity", [0.25, 0.5, 0.75])
    return convert_params(trial.params)
