"""Every Zoo command for every name. They share an interpreter, since starting one takes most of a command's time."""

import itertools
import json
import re
import subprocess

import pytest
from stable_baselines3.common.save_util import load_from_zip_file

from sb3_coherent_lktd import LKTD
from tests.zoo.conftest import HEADLESS

#: It takes a list of commands on each line, and ends each answer with a line of its own.
DRIVER = """
import json, runpy, sys
for line in sys.stdin:
    for module, *words in json.loads(line):
        sys.argv = [module, *words]
        runpy.run_module(f"rl_zoo3.{module}", run_name="__main__")
    print("\\nanswered", flush=True)
"""
SHORT = "--seed 1 --eval-episodes 1 --device cpu"
QUICK = "learning_starts:0 train_freq:100 gradient_steps:1"
ESCAPE = "sb3_coherent_lktd/IndoorEscape-v0"


@pytest.fixture(scope="module")
def zoo(installed):
    def run(*commands):
        print(json.dumps([command.split() for command in commands]), file=driver.stdin, flush=True)
        printed = "".join(itertools.takewhile(lambda line: line != "answered\n", driver.stdout))
        assert driver.poll() is None and "Traceback" not in printed, printed
        return printed

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([installed.executable, "-c", DRIVER], cwd=installed.folder, env=HEADLESS, **pipes) as driver:
        yield run


def saved(installed, pattern):
    return load_from_zip_file(sorted(installed.folder.glob(pattern))[0], device="cpu")[:2]


@pytest.mark.parametrize(
    ("name", "task", "argument", "settings"),
    [
        ("coherent_ppo", "CartPole-v1", "beta", "n_envs:1 n_epochs:1"),
        ("coherent_dqn", "CartPole-v1", "beta", QUICK),
        ("coherent_ddpg", "Pendulum-v1", "beta", QUICK),
        ("coherent_a2c", "CartPole-v1", "beta", "n_envs:1"),
        ("coherent_sac", "Pendulum-v1", "beta", QUICK),
        ("coherent_td3", "Pendulum-v1", "beta", QUICK),
        ("coherent_tqc", "Pendulum-v1", "beta", QUICK),
        ("lktd_dqn", "CartPole-v1", "temperature", QUICK),
        ("lktd_sarsa", ESCAPE, "temperature", QUICK),
    ],
)
def test_every_command(installed, zoo, name, task, argument, settings):
    (installed.folder / "own.yml").write_text(f"default:\n  policy: MlpPolicy\n  n_timesteps: 10\n  {argument}: 2e-1\n")
    common, folder = f"--algo {name} --env {task}", task.replace("/", "-")
    agent = f"all/{name}/{folder}_1/{folder}.zip"
    train = f"train {common} {SHORT} -n 400 --eval-freq 200 --eval-episodes 2"
    study = f"train {common} {SHORT} -n 4 -f tuned --storage {name}.log --study-name study"
    study += " --seed 2" * (name == "coherent_ppo")  # Its trials have short rollouts.
    printed = zoo(
        f"{train} -f all -params {settings}",
        f"{train} -f all --seed 2 -params {settings}",
        f"{train} -f resumed -i {agent} -params {settings} {argument}:0.5",
        f"train {common} {SHORT} -f own --conf-file own.yml",
        f"enjoy {common} -f all -n 600 --no-render --stochastic",
        f"record_video {common} -f all -n 5 -o videos/{name} --no-render",
        f"cli plot_train -a {name} -e {folder} -f all -w 1",
        f"cli all_plots -a {name} -e {folder} -f all -o {name} --no-display",
        f"cli plot_from_file -i {name}.pkl -o {name}.svg",
        f"{study} -optimize --n-trials 2 --sampler random --pruner none --no-optim-plots -params n_envs:1",
        f"{study} --trial-id 1 -params n_envs:1",
    )
    first, resumed = saved(installed, agent)[0], saved(installed, f"resumed/{name}/*/{folder}.zip")[0]
    assert resumed[argument] == 0.5 and resumed["_n_updates"] > first["_n_updates"] > 0
    assert saved(installed, f"own/{name}/*/{folder}.zip")[0][argument] == 0.2
    assert saved(installed, f"tuned/{name}/*/{folder}.zip")[0][argument] != first[argument]
    assert "Mean reward" in printed and re.search(r"Number of finished trials:\s+2", printed)
    assert next(installed.folder.glob(f"videos/{name}/*.mp4")).stat().st_size > 1000
    assert (installed.folder / f"{name}.svg").exists()


def test_the_swap_from_yaml_lasts_through_a_resume_and_plays(installed, zoo):
    entry = (
        "CartPole-v1:\n  n_timesteps: 120\n  policy: {}\n  policy_kwargs: dict({}optimizer_kwargs=dict(temperature=0.01))\n"
    )
    ways = {
        "policy": ("sb3_coherent_lktd.LKTDPolicy", ""),
        "kwargs": ("MlpPolicy", "optimizer_class=sb3_coherent_lktd.LKTD, "),
    }
    commands = []
    for way, parts in ways.items():
        (installed.folder / f"{way}.yml").write_text(entry.format(*parts))
        train = f"train --algo dqn {SHORT} --conf-file {way}.yml -f {way}"
        commands += [
            train,
            f"{train} -i {way}/dqn/CartPole-v1_1/CartPole-v1.zip",
            f"enjoy --algo dqn -f {way} -n 600 --no-render",
        ]
    assert zoo(*commands).count("Mean reward") == 2
    for way in ways:
        data, states = saved(installed, f"{way}/dqn/CartPole-v1_2/CartPole-v1.zip")
        group = states["policy.optimizer"]["param_groups"][0]
        assert (data["_n_updates"], group["temperature"]) == (10, 0.01) and group.keys() >= LKTD(
            [{"params": []}]
        ).defaults.keys()
