"""Files of format 2 give what their models gave before they were saved, and go on training."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from stable_baselines3 import DQN
from stable_baselines3.common.save_util import load_from_zip_file

import sb3_coherent_lktd
from sb3_coherent_lktd import CoherentDQN, CoherentDQNCnnPolicy, QEnsembleCallback
from sb3_coherent_lktd.agents.learner import Learner
from sb3_coherent_lktd.agents.q_network import EnsembleQNetwork
from sb3_coherent_lktd.agents.settings import MemberSettings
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


def test_coherent_dqn_keeps_what_it_had_learned_about_its_task():
    path = DATA / "CoherentDQN-format-2.zip"
    stored = load_from_zip_file(path)[1]["policy"]
    model = CoherentDQN.load(path)
    count, gain, error, *moments = stored["learner._extra_state"].tolist()
    learner, kept = model.policy.learner, model.q_net.returns.moments
    assert (kept.batches, learner.gain, learner.error) == (count, gain, error)
    assert [kept.reward, kept.discount, kept.end] == [moments[0], *moments[2:]]
    assert kept.size == stored["q_net.units.return_size"] and model._chooses_steps and model._members.shape == (1,)
    assert learner.moving.q_net.weight0.equal(stored["learner.moving.q_net.weight0"])
    assert model.q_net.behaviour.logits.weight0.equal(stored["q_net.habits.logits.weight0"])
    assert not CoherentDQN.load(path, n_steps=2)._chooses_steps
    model.q_net.load_state_dict({key[6:]: 2 * value for key, value in stored.items() if key.startswith("q_net.")})
    assert learner.moving.q_net.weight0.equal(2 * stored["q_net.q_net.weight0"])


@pytest.mark.parametrize(
    ("module", "name", "now"),
    [
        ("policies", "CoherentDQNCnnPolicy", CoherentDQNCnnPolicy),
        ("settings", "ChainSettings", MemberSettings),  # in a policy that was saved alone
        ("learner", "Learner", Learner),  # these two as the bases of a user's classes
        ("network", "ChainNetwork", EnsembleQNetwork),
    ],
)
def test_a_pickle_finds_a_class_that_has_moved(module, name, now):
    assert pickle.loads(f"csb3_coherent_lktd.chains.{module}\n{name}\n.".encode()) is now
