"""Train on the indoor escape task from a Zoo entry, and score the ensemble."""

import argparse
import contextlib
import io
import tempfile
import warnings
from typing import Any

import torch as th
from rl_zoo3.exp_manager import ExperimentManager

from sb3_coherent_lktd import PosteriorWarning, register
from sb3_coherent_lktd.envs import ESCAPE_ID
from sb3_coherent_lktd.envs.escape_solution import grid_centres, score_escape
from sb3_coherent_lktd.zoo.registration import hyperparams_path


def train(algo: str, config: str, changes: dict[str, Any], seed: int) -> Any:
    """Train as the Zoo does, from ``hyperparams/<config>.yml`` with some changes, and with no evaluation."""
    register()
    th.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        arguments = {"hyperparams": changes, "seed": seed, "eval_freq": 0, "save_freq": 0, "verbose": 0, "device": "cpu"}
        manager = ExperimentManager(
            argparse.Namespace(), algo, ESCAPE_ID, folder, config=str(hyperparams_path(config)), **arguments
        )
        model, _ = manager.setup_experiment()
        return model.learn(manager.n_timesteps, log_interval=None)


def scores(model: Any) -> dict[str, Any]:
    """Return each metric for each action, and the diagnostics that would otherwise be warnings."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", PosteriorWarning)
        metrics, q = score_escape(model), model.predict_q(grid_centres())
    diagnostics = {"effective_size": round(q.effective_size, 1), "split_rhat": round(q.split_rhat, 3)}
    return {name: values.astype(float).round(5).tolist() for name, values in metrics.items()} | diagnostics
