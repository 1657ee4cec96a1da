"""Optuna search spaces for the Zoo's ``-optimize``: the stock algorithm's own, and our arguments."""

from typing import Any

from optuna import Trial
from rl_zoo3 import hyperparams_opt

from sb3_coherent_lktd.zoo.lktd_search_space import convert_lktd, sample_lktd


def _sample_noise(trial: Trial, action_std: tuple[float, float] = (0.1, 1.0)) -> dict[str, Any]:
    return {
        "beta": trial.suggest_float("beta", 0.002, 0.5, log=True),
        "weight_std_init": trial.suggest_float("weight_std_init", 0.01, 0.5, log=True),
        "action_std_init": trial.suggest_float("action_std_init", *action_std, log=True),
    }


def sample_coherent_ppo(trial: Trial, n_actions: int, n_envs: int, additional_args: dict[str, Any]) -> dict[str, Any]:
    stock = hyperparams_opt.sample_ppo_params(trial, n_actions, n_envs, additional_args)
    hyperparams = _lengthen_blocks(stock) | _sample_noise(trial)
    trial.set_user_attr("batch_size", hyperparams["batch_size"])
    return hyperparams


def sample_coherent_a2c(trial: Trial, n_actions: int, n_envs: int, additional_args: dict[str, Any]) -> dict[str, Any]:
    return hyperparams_opt.sample_a2c_params(trial, n_actions, n_envs, additional_args) | _sample_noise(trial)


def sample_coherent_sac(trial: Trial, n_actions: int, n_envs: int, additional_args: dict[str, Any]) -> dict[str, Any]:
    return hyperparams_opt.sample_sac_params(trial, n_actions, n_envs, additional_args) | _sample_noise(trial, (0.01, 0.05))


def sample_coherent_tqc(trial: Trial, n_actions: int, n_envs: int, additional_args: dict[str, Any]) -> dict[str, Any]:
    return hyperparams_opt.sample_tqc_params(trial, n_actions, n_envs, additional_args) | _sample_noise(trial, (0.01, 0.05))


def sample_coherent_td3(trial: Trial, n_actions: int, n_envs: int, additional_args: dict[str, Any]) -> dict[str, Any]:
    # The Zoo's space for TD3 is SAC's plus `action_noise`. The coherent noise replaces that, so start from SAC's.
    return hyperparams_opt.sample_sac_params(trial, n_actions, n_envs, additional_args) | {
        "beta": trial.suggest_float("beta", 0.002, 0.5, log=True),
        "action_noise_std": trial.suggest_float("action_noise_std", 0.03, 0.5, log=True),
    }


def sample_coherent_dqn(trial: Trial, n_actions: int, n_envs: int, additional_args: dict[str, Any]) -> dict[str, Any]:
    # The Zoo's space for DQN is not used, because this class sets most of those hyperparameters automatically.
    return {
        "gamma": trial.suggest_categorical("gamma", [0.9, 0.95, 0.98, 0.99, 0.995]),
        "train_freq": trial.suggest_categorical("train_freq", [1, 2, 4, 8]),
        "n_steps": trial.suggest_categorical("n_steps", [None, 1]),
        "beta": trial.suggest_categorical("beta", [0.0, 0.01, 0.1]),
        "prior_scale": trial.suggest_float("prior_scale", 0.1, 20, log=True),
    }


def sample_coherent_ddpg(trial: Trial, n_actions: int, n_envs: int, additional_args: dict[str, Any]) -> dict[str, Any]:
    return {
        "gamma": trial.suggest_categorical("gamma", [0.9, 0.95, 0.98, 0.99, 0.995]),
        "train_freq": trial.suggest_categorical("train_freq", [1, 2, 4]),
        "n_steps": trial.suggest_categorical("n_steps", [None, 1]),
        "beta": trial.suggest_float("beta", 0.01, 1, log=True),
        "prior_scale": trial.suggest_float("prior_scale", 0.1, 10, log=True),
    }


def convert_coherent_ppo(sampled: dict[str, Any]) -> dict[str, Any]:
    return _lengthen_blocks(hyperparams_opt.convert_onpolicy_params(sampled))


def _lengthen_blocks(hyperparams: dict[str, Any]) -> dict[str, Any]:
    """Raise ``batch_size`` to at least 32. The Zoo tries as few as 4, which would store a forward message every 4 steps."""
    return hyperparams | {"batch_size": max(hyperparams["batch_size"], 32)}


SAMPLERS = {
    "coherent_a2c": sample_coherent_a2c,
    "coherent_ddpg": sample_coherent_ddpg,
    "coherent_dqn": sample_coherent_dqn,
    "coherent_ppo": sample_coherent_ppo,
    "coherent_sac": sample_coherent_sac,
    "coherent_td3": sample_coherent_td3,
    "coherent_tqc": sample_coherent_tqc,
    "lktd_dqn": sample_lktd,
    "lktd_sarsa": sample_lktd,
}
#: These turn a stored trial's parameters into hyperparameters, for ``--trial-id``.
CONVERTERS: dict[str, Any] = {
    "coherent_a2c": hyperparams_opt.convert_onpolicy_params,
    "coherent_ddpg": dict,
    "coherent_dqn": dict,
    "coherent_ppo": convert_coherent_ppo,
    "coherent_sac": hyperparams_opt.convert_offpolicy_params,
    "coherent_td3": hyperparams_opt.convert_offpolicy_params,
    "coherent_tqc": hyperparams_opt.convert_offpolicy_params,
    "lktd_dqn": convert_lktd,
    "lktd_sarsa": convert_lktd,
}
