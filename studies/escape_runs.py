"""The settings of the runs on the indoor escape task, and how one is trained and scored."""

import argparse
import contextlib
import io
import tempfile
import warnings
from typing import Any, NamedTuple

import torch as th
from rl_zoo3.exp_manager import ExperimentManager

from sb3_coherent_lktd import PosteriorWarning, register
from sb3_coherent_lktd.envs import ESCAPE_ID
from sb3_coherent_lktd.envs.escape_solution import grid_centres, optimal_q, score_escape
from sb3_coherent_lktd.zoo.registration import hyperparams_path


class Arm(NamedTuple):
    """The task's entry in ``hyperparams/<config>.yml``, with some changes."""

    title: str
    algo: str
    config: str
    changes: dict[str, Any]


def with_adam(learning_rate: str) -> Arm:
    unused = dict.fromkeys(["method", "temperature", "prior_std", "td_error_std", "alpha", "inner_steps"])
    network = "dict(net_arch=[16, 16, 16], optimizer_kwargs=dict(fused=True))"  # the same steps, sooner
    changes = {"optimizer_class": "Adam", "learning_rate": float(learning_rate), "policy_kwargs": network}
    return Arm(f"Adam {learning_rate}", "lktd_sarsa", "lktd_sarsa", unused | changes)


def linear(title: str, extractor: str, arguments: str) -> Arm:
    """Section B.2, with Algorithm 1. The step size and the features' shapes are our own choice."""
    features = f"features_extractor_class=sb3_coherent_lktd.{extractor}, features_extractor_kwargs=dict({arguments})"
    network = f"dict(net_arch=[], {features})"
    schedule = {"n_timesteps": 450_000, "train_freq": 6, "gradient_steps": 1, "batch_size": 20, "learning_rate": 0.02}
    sampler = {"method": "kalman", "alpha": None, "inner_steps": None}
    return Arm(title, "lktd_sarsa", "lktd_sarsa", schedule | sampler | {"policy_kwargs": network})


ARMS = {
    "paper": Arm("LKTD, the paper's recipe", "lktd_sarsa", "lktd_sarsa", {}),
    **{f"adam{rate}": with_adam(rate) for rate in ("1e-2", "1e-3", "1e-4")},
    "tuned": Arm("LKTD, tuned", "lktd_dqn", "lktd_dqn_tuned", {}),
}
LINEAR = [
    linear("Linear basis", "PolynomialExtractor", "degree=1"),
    linear("Gaussian kernels", "GaussianKernelExtractor", "grid_size=2"),
]
QUICK = {"n_timesteps": 600, "learning_starts": 100, "ensemble_interval": 1}


def train(arm: Arm, seed: int, changes: dict[str, Any]) -> Any:
    """Train as the Zoo does, with no evaluation."""
    register()
    th.set_num_threads(1)
    arguments = {
        "hyperparams": arm.changes | changes,
        "seed": seed,
        "eval_freq": 0,
        "save_freq": 0,
        "verbose": 0,
        "device": "cpu",
    }
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        config = str(hyperparams_path(arm.config))
        manager = ExperimentManager(argparse.Namespace(), arm.algo, ESCAPE_ID, folder, config=config, **arguments)
        model, _ = manager.setup_experiment()
        return model.learn(manager.n_timesteps, log_interval=None)


def scores(model: Any) -> dict[str, Any]:
    """Return each metric for each action, and the diagnostics that would otherwise be warnings."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", PosteriorWarning)
        metrics, q = score_escape(model), model.predict_q(grid_centres())
    diagnostics = {
        "effective_size": round(q.effective_size, 1),
        "split_rhat": round(q.split_rhat, 3),
        "bias": round(float((q.mean - optimal_q(grid_centres())).mean()), 3),
        "drift_to_noise": model.logger.name_to_value.get("train/drift_to_noise"),
    }
    return {name: values.astype(float).round(5).tolist() for name, values in metrics.items()} | diagnostics
