import importlib
import os
import sys

import numpy as np
import pytest
import torch as th
from hypothesis import settings

from sb3_coherent_lktd import CoherentA2C, CoherentPPO

# SB3 would take a GPU by default, and most tests feed their models tensors on the CPU.
os.environ.setdefault("CUDA_VISIBLE_DEVICES", "")
th.set_num_threads(1)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seed():
    th.manual_seed(0)
    np.random.seed(0)


@pytest.fixture(params=[CoherentPPO, CoherentA2C], ids=["ppo", "a2c"])
def algo(request):
    return request.param


@pytest.fixture
def script(monkeypatch, tmp_path, capsys):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        importlib.import_module(name).main()
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    return run
