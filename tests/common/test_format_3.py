"""Files of format 3 give what their models gave before they were saved, and go on training."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch as th
from stable_baselines3 import DQN

import sb3_coherent_lktd
from sb3_coherent_lktd import CoherentDDPG, CoherentDQN, QEnsembleCallback
from sb3_coherent_lktd.agents.actor import AveragedActor
from sb3_coherent_lktd.agents.q_network import EnsembleQNetwork
from tests.helpers import ToyEnv, weights
from tests.lktd.helpers import discrete_env

DATA = Path(__file__).parents[1] / "data"
OBSERVATION = np.array([0.1, -0.2, 0.3], np.float32)
#: At that observation: the deterministic action, what `predict_q` gave, and the values of the agents' members
OUTPUTS = json.loads((DATA / "outputs-format-3.json").read_text())
#: What `predict_table` gave for three rows
ADVICE = json.loads((DATA / "advice-format-3.json").read_text())


def close(expected):
    return pytest.approx(expected, rel=1e-4, abs=1e-4)


@th.no_grad()
def member_values(policy):
    observation = th.tensor(OBSERVATION)[None]
    if hasattr(policy, "critic"):
        return policy.critic.member_values(observation, th.tensor([[0.5, -0.5]])).flatten().tolist()
    return policy.q_net.member_values(observation).flatten().tolist()


@pytest.mark.parametrize("name", OUTPUTS)
@pytest.mark.filterwarnings("ignore::sb3_coherent_lktd.PosteriorWarning")
def test_it_opens_whole_and_trains(name):
    cls, expected = DQN if name == "DQN" else getattr(sb3_coherent_lktd, name.split("-")[0]), OUTPUTS[name]
    model = cls.load(DATA / f"{name}-format-3.zip", discrete_env() if issubclass(cls, DQN) else ToyEnv(), device="cpu")
    assert model.predict(OBSERVATION, deterministic=True)[0].ravel() == close(expected["action"])
    if "mean" in expected:
        q = (QEnsembleCallback.load(DATA / "ensemble-format-3.pt", model) if cls is DQN else model).predict_q(OBSERVATION)
        for field in "mean", "lower", "upper":
            assert np.ravel(getattr(q, field)) == close(expected[field])
    if "members" in expected:
        assert member_values(model.policy) == close(expected["members"])

    if name in ("CoherentDQN", "CoherentDDPG"):
        model.load_replay_buffer(DATA / f"{name}-buffer-format-3.pkl")
        assert model.replay_buffer.size() == 32
    before = weights(model)
    assert model.learn(32, reset_num_timesteps=False).num_timesteps >= 64
    assert not weights(model).equal(before)


@pytest.mark.parametrize("cls", [CoherentDQN, CoherentDDPG])
def test_a_policy_that_was_saved_alone_opens(cls):
    policy = cls.policy_aliases["MlpPolicy"].load(DATA / f"{cls.__name__}-policy-format-3.pt", device="cpu")
    assert policy.predict(OBSERVATION, deterministic=True)[0].ravel() == close(OUTPUTS[cls.__name__]["action"])
    assert member_values(policy) == close(OUTPUTS[cls.__name__]["members"])


@th.no_grad()
def test_a_network_that_was_saved_alone_opens():
    observation = th.tensor(OBSERVATION)[None]
    network = EnsembleQNetwork.load(DATA / "CoherentDQN-network-format-3.pt", device="cpu")
    assert network.member_values(observation).flatten().tolist() == close(OUTPUTS["CoherentDQN"]["members"])
    actor = AveragedActor.load(DATA / "CoherentDDPG-actor-format-3.pt", device="cpu")
    assert actor(observation)[0].tolist() == close(OUTPUTS["CoherentDDPG"]["action"])


@pytest.mark.parametrize("name", ADVICE)
def test_a_model_from_a_table_gives_the_same_advice(name):
    model = getattr(sb3_coherent_lktd, name).load(DATA / f"{name}-table-format-3.zip", device="cpu")
    advice = model.predict_table(pd.DataFrame({"place": ["town", "village", "town"], "stock": [2, 11, 7]}))
    pd.testing.assert_frame_equal(advice, pd.DataFrame(ADVICE[name]), check_dtype=False, rtol=1e-4)
