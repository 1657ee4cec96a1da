"""Files of format 2 give what their models gave before they were saved, and go on training."""

import json
from pathlib import Path

import numpy as np
import pytest
from stable_baselines3 import DQN

import sb3_coherent_lktd
from sb3_coherent_lktd import QEnsembleCallback
from tests.helpers import ToyEnv, weights
from tests.lktd.helpers import discrete_env

DATA = Path(__file__).parents[1] / "data"
OBSERVATION = np.array([0.1, -0.2, 0.3], np.float32)
#: At that observation: each member's Q-values, or else the deterministic action
OUTPUTS = json.loads((DATA / "outputs-format-2.json").read_text())


@pytest.mark.parametrize("name", OUTPUTS)
@pytest.mark.filterwarnings("ignore::sb3_coherent_lktd.PosteriorWarning")
def test_it_opens_whole_and_trains(name):
    cls = DQN if name == "DQN" else getattr(sb3_coherent_lktd, name)
    model = cls.load(DATA / f"{name}-format-2.zip", discrete_env() if issubclass(cls, DQN) else ToyEnv(), device="cpu")
    if issubclass(cls, DQN):
        ensemble = QEnsembleCallback.load(DATA / "ensemble-format-2.pt", model) if cls is DQN else model
        found = ensemble.predict_q(OBSERVATION).samples
    else:
        found = model.predict(OBSERVATION, deterministic=True)[0]
    assert found.ravel() == pytest.approx(OUTPUTS[name], rel=1e-4, abs=1e-5)

    if name in ("CoherentDQN", "LKTDSARSA"):
        model.load_replay_buffer(DATA / f"{name}-buffer-format-2.pkl")
        assert model.replay_buffer.size() == 32
    before = weights(model)
    assert model.learn(32, reset_num_timesteps=False).num_timesteps >= 64
    assert not weights(model).equal(before)
