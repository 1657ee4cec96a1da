"""The comparison command, with real runs."""

import importlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from sb3_coherent_lktd.compare import running, worker
from sb3_coherent_lktd.compare.stamp import code_stamp

COMMAND = [sys.executable, Path(__file__).parents[2] / "scripts/compare.py", "study.yml"]
STUDY = """\
environments: {Pendulum-v1: {steps: 400}}
seeds: [SEEDS]
eval_freq: 200
eval_episodes: 1
arms:
  ours:
    algo: coherent_a2c
    entry: default
    params: {n_steps: 100, callback: mine.Gate}
"""
# It notes each start, waits while a file says so, and fails seed 3. It keeps the continuity cost that the class logs.
CALLBACK = """\
import os, pathlib, time
from stable_baselines3.common.callbacks import BaseCallback

class Gate(BaseCallback):
    def _on_training_start(self):
        self.folder = pathlib.Path(__file__).parent
        (self.folder / f"started-{self.model.seed}-{os.getpid()}").touch()
        while (self.folder / f"hold-{self.model.seed}").exists():
            time.sleep(0.1)

    def _on_step(self):
        if self.model.seed == 3:
            raise ValueError("seed 3 is unlucky")
        return True

    def _on_training_end(self):
        (self.folder / f"cost-{self.model.seed}").write_text(str(self.logger.name_to_value["rollout/continuity_cost"]))
"""


def prepare(folder, seeds, held):
    (folder / "study.yml").write_text(STUDY.replace("SEEDS", seeds))
    (folder / "mine.py").write_text(CALLBACK)
    for seed in held:
        (folder / f"hold-{seed}").touch()
    return os.environ | {"OMP_NUM_THREADS": "1"}


def wait_for(condition):
    deadline = time.monotonic() + 240
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def starts(folder):
    return sorted(int(path.name.split("-")[1]) for path in folder.glob("started-*"))


def stored(folder):
    return [json.loads(line) for line in (folder / "results/studies/study.jsonl").read_text().splitlines()]


@pytest.mark.skipif(os.name == "nt", reason="sends a POSIX signal")
def test_it_resumes_after_ctrl_c_and_reports_a_failure(tmp_path):
    options = {"cwd": tmp_path, "env": prepare(tmp_path, "1, 2, 3", held=[2]), "text": True}
    options["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # A shell's background jobs ignore it.
    with subprocess.Popen([*COMMAND, "--jobs", "2"], stderr=subprocess.PIPE, start_new_session=True, **options) as first:
        try:
            wait_for(
                lambda: (
                    2 in starts(tmp_path)
                    and (tmp_path / "results/studies/study.jsonl").exists()
                    and len(stored(tmp_path)) == 2
                )
            )
            os.killpg(first.pid, signal.SIGINT)
            assert "goes on from here" in first.communicate(timeout=60)[1] and first.returncode == 130
        finally:
            first.kill()
    (tmp_path / "hold-2").unlink()
    second = subprocess.run(COMMAND, capture_output=True, **options)

    assert starts(tmp_path) == [1, 2, 2, 3]
    assert [(run["seed"], run["status"]) for run in stored(tmp_path)] == [(1, "finished"), (3, "failed"), (2, "finished")]
    assert second.returncode == 1 and "seed 3 is unlucky" in second.stdout and "3 of 3 seeds" in second.stdout
    logs, run = tmp_path / "logs/study/ours/coherent_a2c", stored(tmp_path)[0]
    assert sorted(path.name for path in logs.iterdir()) == ["Pendulum-v1_1", "Pendulum-v1_2"] and not list(logs.rglob("*.zip"))
    assert run["evaluation"] == pytest.approx(np.load(logs / "Pendulum-v1_1/evaluations.npz")["results"][:, 0], rel=1e-3)
    assert run["training"] == pytest.approx(
        np.loadtxt(logs / "Pendulum-v1_1/0.monitor.csv", delimiter=",", skiprows=2)[:, 0], rel=1e-3
    )
    assert run["code"] == code_stamp()
    assert run["continuity_cost"] == pytest.approx(float((tmp_path / "cost-1").read_text()), rel=1e-3)


def test_evaluations_have_the_entrys_env_kwargs_and_text_stays_text(tmp_path, monkeypatch):
    (tmp_path / "paid.py").write_text(
        "import gymnasium as gym\n"
        "def make(pay='', **_): return gym.wrappers.TransformReward(gym.make('Pendulum-v1'), lambda _: len(pay))\n"
        "gym.register('Paid-v0', make)\n"
    )
    monkeypatch.chdir(tmp_path)
    pay = "-x: 'a' \"b\" + exit()"
    hyperparams = {"policy": "MlpPolicy", "n_timesteps": 10, "env_kwargs": {"max_episode_steps": 3, "pay": pay}}
    run = {"algo": "a2c", "env": "Paid-v0", "seed": 1, "eval_freq": 10, "eval_episodes": 1, "hyperparams": hyperparams}
    result, _ = worker.execute(run | {"gym_packages": ["paid"]}, running.CHILD)
    assert result["evaluation"] == result["training"] == [3 * len(pay)]


def test_a_run_finds_relative_paths_and_sent_modules_and_tells_its_own_error(tmp_path):
    (tmp_path / "message.txt").write_text("first line\nsecond line")
    source = (
        "from stable_baselines3.common.callbacks import BaseCallback\n"
        "class Fail(BaseCallback):\n"
        "    def _on_step(self): raise KeyError(open('message.txt').read())\n"
        "class Stop(BaseCallback):\n"
        "    def _on_step(self): return False\n"
    )
    run = {"algo": "a2c", "env": "CartPole-v1", "seed": 1, "eval_freq": 10, "eval_episodes": 1, "directory": str(tmp_path)}
    for name, error in [("Fail", "KeyError: 'first line"), ("Stop", "RuntimeError: Training stopped at step 1, before")]:
        run["hyperparams"] = {"policy": "MlpPolicy", "n_timesteps": 10, "callback": f"sent.mine.{name}"}
        assert worker.execute(run, running.CHILD, {"sent/mine.py": source.encode()})[0]["error"].startswith(error)
    assert [path.name for path in tmp_path.iterdir()] == ["message.txt"]


def test_the_modules_of_the_working_directory_are_sent(tmp_path, monkeypatch):
    (tmp_path / "own_task.py").write_text("SIZE = 1")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "own_task", importlib.import_module("own_task"))
    assert running._own_modules() == {"own_task.py": b"SIZE = 1"}


@pytest.mark.skipif(sys.platform != "linux", reason="watches processes in /proc")
def test_on_two_ray_nodes_a_run_outlives_its_node(tmp_path):
    # With reporting off, Ray's head still asks cloud metadata servers who its provider is, unless this file names one.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    loopback_only = {"HOME": str(tmp_path), "RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    options = {"env": prepare(tmp_path, "1, 2", held=[1, 2]) | loopback_only, "text": True, "stdout": subprocess.PIPE}
    (tmp_path / "nodes").mkdir()
    launcher = [sys.executable, Path(__file__).with_name("ray_cluster.py")]
    with subprocess.Popen(launcher, stdin=subprocess.PIPE, cwd=tmp_path / "nodes", **options) as cluster:
        address = next(line.split()[1] for line in cluster.stdout if line.startswith("address"))
        assert address.startswith("127.0.0.1:")
        with subprocess.Popen([*COMMAND, "--ray-address", address], cwd=tmp_path, **options) as driver:
            try:
                wait_for(lambda: starts(tmp_path) == [1, 2])
                processes = [Path("/proc", path.name.split("-")[2]) for path in tmp_path.glob("started-*")]
                print("remove", file=cluster.stdin, flush=True)
                wait_for(lambda: not all((path / "cwd").exists() for path in processes))
                for hold in tmp_path.glob("hold-*"):
                    hold.unlink()
                assert "2 of 2 seeds" in driver.communicate(timeout=240)[0] and driver.returncode == 0
            finally:
                driver.kill()
                cluster.stdin.close()
                cluster.stdout.read()
    assert len(starts(tmp_path)) == 3 and [run["status"] for run in stored(tmp_path)] == ["finished"] * 2
    assert len(list(tmp_path.glob("logs/study/ours/coherent_a2c/*/evaluations.npz"))) == 2
