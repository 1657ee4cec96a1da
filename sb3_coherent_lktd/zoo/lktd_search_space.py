"""The Optuna search space of the LKTD classes: DQN's hyperparameters, the method, and ranges that suit that method."""

import math
from typing import Any

from optuna import Trial
from rl_zoo3 import hyperparams_opt


def sample_lktd(trial: Trial, n_actions: int, n_envs: int, additional_args: dict[str, Any]) -> dict[str, Any]:
    """Sample LKTD's hyperparameters. The Zoo does not pass the config's ``method`` to a sampler, so it is sampled too."""
    hyperparams = hyperparams_opt.sample_dqn_params(trial, n_actions, n_envs, additional_args)
    own: dict[str, Any] = {
        "method": trial.suggest_categorical("method", ["kalman", "augmented"]),
        "prior_std": trial.suggest_float("prior_std", 1, 50, log=True),
    }
    if own["method"] == "kalman":
        own["temperature"] = trial.suggest_float("temperature", 1e-6, 0.1, log=True)
        own["td_error_std"] = trial.suggest_float("td_error_std", 0.03, 10, log=True)
    else:  # Algorithm 2 has no Kalman gain on the weights to bound its steps, so it diverges where SGD does.
        own["temperature"] = trial.suggest_float("temperature", 1e-6, 1e-3, log=True)
        own["sgd_rate"] = trial.suggest_float("sgd_rate", 2e-5, 1e-3, log=True)
    hyperparams = _completed(hyperparams | own)
    trial.set_user_attr("batch_size", hyperparams["batch_size"])
    trial.set_user_attr("td_error_std", hyperparams["td_error_std"])
    return hyperparams


def convert_lktd(sampled: dict[str, Any]) -> dict[str, Any]:
    return _completed(hyperparams_opt.convert_offpolicy_params(sampled))


def _completed(hyperparams: dict[str, Any]) -> dict[str, Any]:
    # The Zoo tries batches of up to 2,048, which would take most of a study's time.
    hyperparams["batch_size"] = min(hyperparams["batch_size"], 256)
    if hyperparams.get("method") == "kalman":  # Clear any of Algorithm 2's arguments that the config has set.
        hyperparams |= {"alpha": None, "inner_steps": None, "inner_decay": None}
    elif "sgd_rate" in hyperparams:  # It is εn / 2ασ², the equivalent SGD learning rate on the mean of half squared errors.
        variance = hyperparams["learning_rate"] * hyperparams["batch_size"] / hyperparams.pop("sgd_rate")
        hyperparams |= {"alpha": 0.5, "td_error_std": math.sqrt(variance)}
    return hyperparams
