"""The Zoo's own commands, in a subprocess, from an installed wheel."""

import importlib.util
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch as th
from stable_baselines3.common.save_util import load_from_zip_file

ROOT = Path(__file__).parents[2]
SHORT = "-n 512 --seed 1 --eval-freq 256 --eval-episodes 2 --device cpu"


@pytest.fixture(scope="module", params=["coherent_ppo"])
def name(request, installed):
    """A Zoo name that has been trained once on the default task."""
    installed.zoo(f"train --algo {request.param} {SHORT}")
    return request.param


def saved_data(installed, path):
    return load_from_zip_file(installed.folder / path, device="cpu")[0]


def test_train_uses_the_shipped_config(installed, name):
    data = saved_data(installed, f"logs/{name}/CartPole-v1_1/CartPole-v1.zip")
    assert (data["policy_class"].__name__, data["n_envs"]) == ("CoherentActorCriticPolicy", 8)
    assert len(np.load(installed.folder / f"logs/{name}/CartPole-v1_1/evaluations.npz")["results"]) == 2


def test_a_task_of_deepmind_control_trains_with_a_config_or_names_its_extra(installed):
    command = f"-m rl_zoo3.train --algo coherent_ddpg --env dm_control/walker-walk-v0 {SHORT} --eval-freq -1".split()
    changes = "-params", "learning_starts:500", "config:dict(actor_gain=0.1)"
    result = installed.run(*command, *changes, check=False, MUJOCO_GL="disable")
    if not all(map(importlib.util.find_spec, ("dm_control", "shimmy"))):
        assert result.returncode and "sb3-coherent-lktd[dmc]" in result.stderr
        return
    assert result.returncode == 0, result.stderr
    data = saved_data(installed, next(installed.folder.glob("logs/coherent_ddpg/*/*walk-v0.zip")))
    assert data["observation_space"].shape == (24,) and data["_n_updates"] == 6 and data["config"]["actor_gain"] == 0.1
    assert data["_episode_num"] == 1  # An episode has 1,000 frames, and each action is held for two.


def test_enjoy(installed, name):
    assert "Mean reward" in installed.zoo(f"enjoy --algo {name} -f logs -n 600 --no-render --stochastic")


def test_trained_agent_with_params(installed, name):
    agent = f"logs/{name}/CartPole-v1_1/CartPole-v1.zip"
    installed.zoo(f"train --algo {name} {SHORT} -f again -i {agent} -params beta:0.5 sequence_length:None n_envs:2")
    data = saved_data(installed, f"again/{name}/CartPole-v1_1/CartPole-v1.zip")
    assert (data["beta"], data["sequence_length"], data["n_envs"]) == (0.5, None, 2)
    assert data["_n_updates"] > saved_data(installed, agent)["_n_updates"]


def test_conf_file(installed, name):
    (installed.folder / "mine.yml").write_text(
        """
        Pendulum-v1:
          n_timesteps: 64
          n_steps: 64
          normalize: true
          policy: sb3_coherent_lktd.CoherentActorCriticPolicy
          beta: 1e-1
          sequence_length: None
          policy_kwargs: "dict(net_arch=[len(sb3_coherent_lktd.__name__)], activation_fn=nn.ReLU)"
        """
    )
    policy = "policy:sb3_coherent_lktd.__name__+'.CoherentActorCriticPolicy'"
    installed.zoo(f"train --algo {name} --env Pendulum-v1 -f mine --conf-file mine.yml -params", policy)
    data = saved_data(installed, f"mine/{name}/Pendulum-v1_1/Pendulum-v1.zip")
    assert (data["beta"], data["sequence_length"]) == (0.1, None)
    assert data["policy_kwargs"] == {**data["policy_kwargs"], "net_arch": [17], "activation_fn": th.nn.ReLU}


def test_a_dict_action_trains_and_plays(installed):
    shutil.copy(ROOT / "studies/mixed_tasks.py", installed.folder)
    task = "--algo coherent_ddpg --env Gearbox-v0 --gym-packages mixed_tasks --device cpu"
    installed.zoo(f"train {task} -n 60 --eval-freq 50 --eval-episodes 1 -params learning_starts:50")
    assert "Episode Length 25" in installed.zoo(f"enjoy {task} -f logs -n 30 --no-render")
