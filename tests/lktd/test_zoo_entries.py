"""The Zoo's own DQN entries, and its search, under the LKTD names."""

import argparse
from pathlib import Path

import gymnasium as gym
import optuna
import pytest
import rl_zoo3
import yaml
from rl_zoo3.exp_manager import ExperimentManager

from sb3_coherent_lktd import LKTD, LKTDDQN, register
from sb3_coherent_lktd.zoo.lktd_search_space import convert_lktd, sample_lktd
from tests.lktd.helpers import discrete_env

register()
STOCK = Path(rl_zoo3.__file__).parent / "hyperparams" / "dqn.yml"
ENTRIES = yaml.safe_load(STOCK.read_text())


@pytest.mark.parametrize("name", ["lktd_dqn", "lktd_sarsa"])
@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.filterwarnings("ignore:The default ensemble has room")
def test_every_entry_of_dqn_builds_a_model(name, entry, tmp_path):
    """Atari's games are not installed, so images stand in for them."""
    try:
        env = (
            discrete_env(observation_space=gym.spaces.Box(0, 255, (4, 36, 36), "uint8"))
            if entry == "atari"
            else gym.make(entry)
        )
    except gym.error.Error as error:
        pytest.skip(str(error))
    manager = ExperimentManager(argparse.Namespace(), name, "CartPole-v1", str(tmp_path), verbose=0, config=str(STOCK))
    hyperparams = manager._preprocess_hyperparams(dict(ENTRIES[entry]))[0]
    model = rl_zoo3.ALGOS[name](env=env, device="cpu", **hyperparams)
    numbers = {key: value for key, value in hyperparams.items() if isinstance(value, float | int)}
    assert isinstance(model.policy.optimizer, LKTD)
    assert {key: getattr(model, key) for key in numbers.keys() - {"train_freq"}}.items() <= numbers.items()


@pytest.mark.filterwarnings("error:.*no effect")
def test_the_search_gives_each_method_its_own_ranges():
    study, methods = optuna.create_study(sampler=optuna.samplers.RandomSampler(0)), set()
    for _ in range(12):
        hyperparams = sample_lktd(trial := study.ask(), 3, 1, {"using_her_replay_buffer": False})
        assert convert_lktd(trial.params) == hyperparams
        model = LKTDDQN("MlpPolicy", discrete_env(), **{"method": "augmented", "alpha": 0.5} | hyperparams)
        methods.add(model.method)
        if model.method == "augmented":
            assert model.learning_rate * model.batch_size / (2 * model.alpha * model.td_error_std**2) <= 1e-3
    assert methods == {"kalman", "augmented"}
