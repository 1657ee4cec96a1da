import argparse

import gymnasium as gym
import optuna
import pytest
import yaml
from rl_zoo3 import exp_manager

from sb3_coherent_lktd import register
from sb3_coherent_lktd.zoo.registration import ALGORITHMS, hyperparams_path
from tests.helpers import ToyEnv

register()
CONFIGS = {name: yaml.safe_load(hyperparams_path(name).read_text()) for name in ALGORITHMS}


def manager(name, folder, env_id="CartPole-v1", **kwargs):
    return exp_manager.ExperimentManager(argparse.Namespace(), name, env_id, str(folder), verbose=0, device="cpu", **kwargs)


@pytest.mark.parametrize("name", ALGORITHMS)
def test_every_task_has_a_marked_entry(name):
    families = ("classic_control", "lunar_lander", "mujoco")
    specs = [spec for spec in gym.registry.values() if any(family in str(spec.entry_point) for family in families)]
    latest = {spec.name: spec.id for spec in sorted(specs, key=lambda spec: spec.version)}
    assert CONFIGS[name].keys() == {"default", "atari", *latest.values()}
    lines = hyperparams_path(name).read_text().splitlines()
    marks = [lines[number - 1] for number, line in enumerate(lines) if line.split(":")[0] in CONFIGS[name]]
    assert set(marks) == {"# tuned", "# not tuned"}


@pytest.mark.parametrize(("name", "entry"), [(name, entry) for name, config in CONFIGS.items() for entry in config])
def test_every_entry_builds_a_model(name, entry, tmp_path):
    hyperparams = manager(name, tmp_path)._preprocess_hyperparams(dict(CONFIGS[name][entry]))[0]
    env = ToyEnv(gym.spaces.Box(0, 255, (4, 36, 36), "uint8") if entry == "atari" else None)
    assert ALGORITHMS[name](env=env, **hyperparams).n_steps == hyperparams.get("n_steps", 2048 if "ppo" in name else 5)


@pytest.mark.parametrize("name", ALGORITHMS)
def test_the_search_space_proposes_what_the_class_accepts(name):
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed=0))
    for _ in range(25):
        trial = study.ask()
        hyperparams = exp_manager.HYPERPARAMS_SAMPLER[name](trial, 2, 1, {})
        assert exp_manager.HYPERPARAMS_CONVERTER[name](trial.params) == hyperparams
        assert ALGORITHMS[name]("MlpPolicy", ToyEnv(), **hyperparams).beta == trial.params["beta"]


@pytest.mark.parametrize("name", ALGORITHMS)
def test_a_trial_that_needs_too_much_memory_is_pruned(name, tmp_path):
    tuner = manager(name, tmp_path, optimize_hyperparameters=True, hyperparams={"max_storage_mb": 1e-3})
    tuner.setup_experiment()
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed=0))
    study.optimize(tuner.objective, n_trials=2)
    assert [trial.state.name for trial in study.trials] == ["PRUNED", "PRUNED"]
