"""The Zoo's own commands, in a subprocess, from an installed wheel."""

import re

import numpy as np
import pytest
import torch as th
from stable_baselines3.common.save_util import load_from_zip_file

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


def test_enjoy(installed, name):
    assert "Mean reward" in installed.zoo(f"enjoy --algo {name} -f logs -n 600 --no-render --stochastic")


def test_record_video(installed, name):
    installed.zoo(f"record_video --algo {name} -f logs -n 10 -o videos/{name} --no-render")
    assert next(installed.folder.glob(f"videos/{name}/*.mp4")).stat().st_size > 1000


def test_plots(installed, name):
    installed.zoo(f"train --algo {name} {SHORT} --seed 2")  # plot_from_file needs two runs
    installed.zoo(f"cli plot_train -a {name} -e CartPole-v1 -f logs -w 2")
    table = installed.zoo(f"cli all_plots -a {name} -e CartPole-v1 -f logs -o {name} --no-display")
    assert re.search(r"CartPole-v1\s*\|\d+ \+/-", table)
    installed.zoo(f"cli plot_from_file -i {name}.pkl -o {name}.svg")
    assert (installed.folder / f"{name}.svg").exists()


def test_trained_agent_with_params(installed, name):
    agent = f"logs/{name}/CartPole-v1_1/CartPole-v1.zip"
    installed.zoo(f"train --algo {name} {SHORT} -f resumed -i {agent} -params beta:0.5 sequence_length:None n_envs:2")
    data = saved_data(installed, f"resumed/{name}/CartPole-v1_1/CartPole-v1.zip")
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


def test_optimize_then_train_a_trial(installed, name):
    common = f"train --algo {name} -n 32 --seed 3 --eval-episodes 1 -f tuned --storage {name}.log --study-name study"
    report = installed.zoo(f"{common} -optimize --n-trials 2 --sampler random --pruner none --no-optim-plots -params n_envs:1")
    assert re.search(r"Number of finished trials:\s+2", report) and re.search(r" beta: 0\.\d+", report)
    installed.zoo(f"{common} --trial-id 1 -params n_envs:1")
    (model,) = installed.folder.glob(f"tuned/{name}/*/CartPole-v1.zip")
    assert saved_data(installed, model)["weight_std_init"] > 0


def test_coherent_dqn_trains_plays_and_resumes(installed):
    installed.zoo(f"train --algo coherent_dqn {SHORT} -params learning_starts:400")
    assert "Mean reward" in installed.zoo("enjoy --algo coherent_dqn -f logs -n 600 --no-render --stochastic")
    agent = "logs/coherent_dqn/CartPole-v1_1/CartPole-v1.zip"
    installed.zoo(f"train --algo coherent_dqn {SHORT} -f resumed -i {agent} -params beta:0.5")
    data = saved_data(installed, "resumed/coherent_dqn/CartPole-v1_1/CartPole-v1.zip")
    assert data["beta"] == 0.5 and data["_n_updates"] > saved_data(installed, agent)["_n_updates"] > 0


def test_coherent_ddpg_trains_plays_and_resumes(installed):
    train = "train --algo coherent_ddpg --env Pendulum-v1 -n 300 --eval-freq 300 --eval-episodes 1"
    installed.zoo(f"{train} -params learning_starts:200")
    assert "Mean reward" in installed.zoo("enjoy --algo coherent_ddpg --env Pendulum-v1 -f logs -n 250 --no-render")
    agent = "logs/coherent_ddpg/Pendulum-v1_1/Pendulum-v1.zip"
    installed.zoo(f"{train} -f resumed -i {agent} -params beta:0.5")
    data = saved_data(installed, "resumed/coherent_ddpg/Pendulum-v1_1/Pendulum-v1.zip")
    assert data["beta"] == 0.5 and data["_n_updates"] > saved_data(installed, agent)["_n_updates"] > 0
