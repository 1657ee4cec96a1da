import argparse
from pathlib import Path

import gymnasium as gym
import optuna
import pytest
import yaml
from rl_zoo3 import ALGOS, callbacks, exp_manager
from stable_baselines3.common.envs import BitFlippingEnv

from sb3_coherent_lktd import register
from sb3_coherent_lktd.zoo.registration import ALGORITHMS, hyperparams_path
from tests.coherent.off_policy.helpers import make
from tests.helpers import ToyEnv, saved, weights

register()
CONFIGS = {name: yaml.safe_load(hyperparams_path(name).read_text()) for name in ALGORITHMS}
ON_POLICY, OFF_POLICY = ["coherent_a2c", "coherent_ppo"], ["coherent_sac", "coherent_td3", "coherent_tqc"]


def manager(name, folder, env_id="CartPole-v1", **kwargs):
    return exp_manager.ExperimentManager(argparse.Namespace(), name, env_id, str(folder), verbose=0, device="cpu", **kwargs)


def toy_env(name, entry=None):
    observations = gym.spaces.Box(0, 255, (4, 36, 36), "uint8") if entry in ("atari", "CnnPolicy") else None
    return ToyEnv(observations, None if name in [*ON_POLICY, *OFF_POLICY, "coherent_ddpg"] else gym.spaces.Discrete(3))


def read(name):
    return yaml.safe_load(hyperparams_path(name).read_text())


@pytest.mark.parametrize("name", ON_POLICY + OFF_POLICY)
def test_every_task_has_a_marked_entry(name):
    families = ("classic_control", "lunar_lander", "mujoco")
    specs = [spec for spec in gym.registry.values() if any(family in str(spec.entry_point) for family in families)]
    latest = {spec.name: spec.id for spec in sorted(specs, key=lambda spec: spec.version)}
    discrete = {"atari", "CartPole-v1", "Acrobot-v1", "MountainCar-v0", "LunarLander-v3"}
    tasks = {"default", "atari", *latest.values()}
    assert CONFIGS[name].keys() == (tasks if name in ON_POLICY else tasks - discrete | {"BipedalWalker-v3"})
    lines = hyperparams_path(name).read_text().splitlines()
    marks = [lines[number - 1] for number, line in enumerate(lines) if line.split(":")[0] in CONFIGS[name]]
    assert len(marks) == len(CONFIGS[name]) and set(marks) <= {"# tuned", "# not tuned"}


FILES = {name: name for name in ALGORITHMS} | {"dqn_adam": "dqn", "lktd_dqn_tuned": "lktd_dqn"}


@pytest.mark.parametrize(("file", "entry"), [(file, entry) for file in FILES for entry in read(file)])
@pytest.mark.filterwarnings("error:.*no effect")
def test_every_entry_builds_a_model(file, entry, tmp_path):
    name = FILES[file]
    hyperparams = manager(name, tmp_path)._preprocess_hyperparams(read(file)[entry])[0]
    env = BitFlippingEnv(3, continuous=True) if "replay_buffer_class" in hyperparams else toy_env(name, entry)
    model = ALGOS[name](env=env, device="cpu", **hyperparams)
    numbers = {key: value for key, value in hyperparams.items() if isinstance(value, float) and "clip_range" not in key}
    assert {key: getattr(model, key) for key in numbers} == numbers and "default" in read(file)


def parents_entries():
    folder = Path(exp_manager.__file__).parent / "hyperparams"
    pairs = [(name, name.removeprefix("coherent_")) for name in [*ON_POLICY, *OFF_POLICY, "coherent_dqn"]]
    for name, parent in [*pairs, *(("coherent_ddpg", parent) for parent in ("ddpg", "td3", "sac"))]:
        for task, entry in yaml.safe_load((folder / f"{parent}.yml").read_text()).items():
            yield pytest.param(name, task, entry, id=f"{name}-{parent}-{task}")


@pytest.mark.parametrize(("name", "task", "entry"), list(parents_entries()))
@pytest.mark.filterwarnings("ignore:Coherent exploration takes the place", "ignore:.*no effect")
def test_every_entry_of_the_parent_builds_a_model(name, task, entry, tmp_path):
    """A toy stands in for the task, so that those which are not installed count too."""
    wrappers = ("env_wrapper", "vec_env_wrapper", "callback", "normalize")
    entry = {key: value for key, value in entry.items() if key not in wrappers} | {"n_envs": 1}
    if name not in ON_POLICY:
        entry["buffer_size"] = 10
    zoo = manager(name, tmp_path)
    hyperparams = zoo._preprocess_hyperparams(entry)[0]
    env = (
        BitFlippingEnv(3, continuous=name != "coherent_dqn")
        if entry["policy"] == "MultiInputPolicy"
        else toy_env(name, entry["policy"])
    )
    model = ALGOS[name](env=env, device="cpu", **zoo._preprocess_action_noise(hyperparams, {}, env))
    assert model.predict(env.reset()[0], deterministic=False)[1] is not None


@pytest.mark.parametrize("name", ["coherent_sac", "coherent_tqc"])
@pytest.mark.filterwarnings("error::UserWarning")
def test_the_zoos_parallel_training_uses_our_class_and_settings(name):
    model, callback = make(ALGORITHMS[name], beta=0.2, train_freq=5), callbacks.ParallelTrainCallback(gradient_steps=2)
    before = weights(model)
    loaded = ALGORITHMS[name].load(saved(model.learn(20, callback)))
    assert type(callback._model) is type(model) and loaded.beta == 0.2 and not weights(loaded).equal(before)


TABLE_6 = {  # CartPole, MountainCar, LunarLander, Acrobot
    "gamma": [0.99, 0.98, 0.99, 0.99],
    "n_timesteps": [5e4, 2e5, 1.2e5, 1e5],
    "batch_size": [64] * 4,
    "learning_starts": [1e3, 1e3, 0, 0],
    "train_freq": [256, 16, 4, 4],
    "gradient_steps": [128, 8, -1, -1],
    "exploration_fraction": [0.16, 0.2, 0.12, 0.12],
    "policy_kwargs": ["dict(net_arch=[256, 256])"] * 4,
}
LKTD_COLUMNS = {
    "learning_rate": [2.5e-5, 1e-4, 5e-6, 5e-5],
    "temperature": [0.01] * 4,
    "prior_std": [5, 5, 20, 5],
    "td_error_std": [1] * 4,
    "target_update_interval": [1] * 4,
    "exploration_final_eps": [0.04, 0.07, 0.25, 0.1],
    "method": ["augmented"] * 4,
    "population": [None] * 4,
}
ADAM_COLUMNS = {
    "learning_rate": [2.3e-3, 4e-3, 6.3e-4, 6.3e-4],
    "target_update_interval": [1000, 600, 250, 250],
    "exploration_final_eps": [0.04, 0.07, 0.1, 0.1],
}


@pytest.mark.parametrize(("file", "columns"), [("lktd_dqn", LKTD_COLUMNS), ("dqn_adam", ADAM_COLUMNS)])
def test_the_table_6_files_hold_the_papers_values(file, columns):
    entries = [read(file)[task] for task in ("CartPole-v1", "MountainCar-v0", "LunarLander-v3", "Acrobot-v1")]
    assert {key: [entry.get(key) for entry in entries] for key in TABLE_6 | columns} == TABLE_6 | columns


@pytest.mark.parametrize("name", ALGORITHMS)
def test_the_search_space_proposes_what_the_class_accepts(name):
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed=0))
    own = "beta" if "coherent" in name else "temperature"
    for _ in range(15):
        trial = study.ask()
        hyperparams = exp_manager.HYPERPARAMS_SAMPLER[name](trial, 2, 1, {"using_her_replay_buffer": False})
        assert exp_manager.HYPERPARAMS_CONVERTER[name](trial.params) == hyperparams
        assert getattr(ALGORITHMS[name]("MlpPolicy", toy_env(name), **hyperparams), own) == trial.params[own]


@pytest.mark.parametrize("name", ON_POLICY)
def test_a_trial_that_needs_too_much_memory_is_pruned(name, tmp_path):
    tuner = manager(name, tmp_path, optimize_hyperparameters=True, hyperparams={"max_storage_mb": 1e-3})
    tuner.setup_experiment()
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed=0))
    study.optimize(tuner.objective, n_trials=2)
    assert [trial.state.name for trial in study.trials] == ["PRUNED", "PRUNED"]
