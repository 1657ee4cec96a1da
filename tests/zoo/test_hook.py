import shutil
import subprocess

import pytest
import torch as th
from stable_baselines3.common.save_util import load_from_zip_file

from tests.zoo.conftest import ROOT, Install

OFF = {"SB3_COHERENT_LKTD_NO_HOOK": "1"}
SHOW = """
import rl_zoo3.exp_manager
from sb3_coherent_lktd.zoo.registration import hyperparams_path
assert "coherent_ppo" in rl_zoo3.ALGOS and "coherent_ppo" in rl_zoo3.exp_manager.HYPERPARAMS_SAMPLER
print(hyperparams_path("coherent_ppo").resolve(strict=True))
"""


def test_the_wheel_holds_the_configs(installed):
    assert installed.run("-c", SHOW).stdout.startswith(str(installed.executable.parents[1].resolve()))


@pytest.mark.parametrize("how", ["editable", "git"])
def test_other_kinds_of_install(how, tmp_path):
    source = tmp_path / "source"
    for name in ("sb3_coherent_lktd", "hyperparams"):
        shutil.copytree(ROOT / name, source / name)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, source)
    for command in ("init", "add .", "-c user.name=test -c user.email=test@example.org commit --no-gpg-sign -m test"):
        subprocess.run(["git", *command.split()], cwd=source, check=True, capture_output=True)
    install = Install(tmp_path, *(["-e", source] if how == "editable" else [f"git+{source.as_uri()}"]))
    assert install.run("-c", SHOW).stdout.startswith(str(source / "hyperparams" if how == "editable" else tmp_path / "venv"))
    if how == "git":
        install.zoo("train --algo lktd_dqn --env MountainCar-v0 -n 10 --conf-file hyperparams/lktd_dqn_tuned.yml")


def test_a_conf_file_may_name_one_of_ours_and_the_users_own_comes_first(installed):
    program = """
import argparse, pathlib
from rl_zoo3.exp_manager import ExperimentManager
pathlib.Path("dqn_adam.yml").touch()
for name in ("hyperparams/lktd_dqn_tuned.yml", "lktd_dqn_tuned.yml", "dqn_adam.yml", "other/lktd_dqn.yml"):
    print(ExperimentManager(argparse.Namespace(), "dqn", "CartPole-v1", "logs", config=name).config)
"""
    first, second, *others = installed.run("-c", program).stdout.splitlines()
    assert first == second and first.endswith("sb3_coherent_lktd/hyperparams/lktd_dqn_tuned.yml")
    assert others == ["dqn_adam.yml", "other/lktd_dqn.yml"]


def test_the_comparison_with_no_file_runs_from_the_wheel(installed):
    words = "-m sb3_coherent_lktd.compare --env Pendulum-v1 --algo a2c --steps 160 --seeds 1 --jobs 2"
    printed = installed.run(*words.split()).stdout.splitlines()
    assert printed[-1].startswith("On Pendulum-v1, CoherentA2C and A2C are too close to tell with 1 seed")
    assert any("CoherentA2C on Pendulum-v1 warns: Coherent exploration takes the place of gSDE" in line for line in printed)
    assert (installed.folder / "results/studies/a2c-Pendulum-v1.png").stat().st_size > 10_000


def test_nothing_is_imported_before_it_is_needed(installed):
    program = """
import sys
assert "_sb3_coherent_lktd_hook" in sys.modules and not {"torch", "sb3_coherent_lktd"} & set(sys.modules)
import sb3_coherent_lktd
assert "rl_zoo3" not in sys.modules
import rl_zoo3
print("coherent_a2c" in rl_zoo3.ALGOS, "rl_zoo3.exp_manager" in sys.modules, type(rl_zoo3.__loader__).__name__)
"""
    assert installed.run("-c", program).stdout.split() == ["True", "False", "SourceFileLoader"]


def test_with_the_hook_off_register_does_the_job_once(installed):
    program = """
import rl_zoo3.exp_manager, sb3_coherent_lktd
print("coherent_ppo" in rl_zoo3.ALGOS)
sb3_coherent_lktd.register()
patched = rl_zoo3.exp_manager.ExperimentManager.__init__
sb3_coherent_lktd.register()
print("coherent_ppo" in rl_zoo3.ALGOS, patched is rl_zoo3.exp_manager.ExperimentManager.__init__)
"""
    assert installed.run("-c", program, **OFF).stdout.split() == ["False", "True", "True"]


def test_two_hooks_and_a_broken_package_leave_the_zoo_working(installed):
    program = """
import sys, _sb3_coherent_lktd_hook as hook
sys.meta_path.insert(0, hook._Finder())
sys.modules["sb3_coherent_lktd"] = None
import rl_zoo3.train
print("ppo" in rl_zoo3.ALGOS, "coherent_ppo" in rl_zoo3.ALGOS)
"""
    result = installed.run("-c", program)
    assert result.stdout.split() == ["True", "False"]
    assert result.stderr.count("could not register with RL Zoo") == 2  # one line for each hook


def test_a_stock_run_is_the_same_with_and_without_the_hook(installed):
    policies = []
    for folder, variables in (("with", {}), ("without", OFF)):
        installed.run("-m", "rl_zoo3.train", "--algo", "ppo", "-n", 512, "--seed", 1, "-f", folder, **variables)
        policies.append(load_from_zip_file(installed.folder / folder / "ppo/CartPole-v1_1/CartPole-v1.zip")[1]["policy"])
    th.testing.assert_close(*policies, atol=0, rtol=0)
