"""The default intervals of every class, on tasks whose values are known."""

import io

import numpy as np
import pytest
from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import CheckpointCallback

from sb3_coherent_lktd import LKTDDQN, LKTDSARSA, CoherentDDPG, CoherentDQN, LKTDPolicy, QEnsembleCallback
from sb3_coherent_lktd.posterior import intervals
from studies.intervals import from_log, scores
from studies.known_tasks import Escape, Inventory, RareReward, Thermostat
from tests.helpers import Call, saved

STOCKS = np.arange(21.0)[:, None]


def trained(cls, env=None, steps=1500, seed=0, **kwargs):
    """The networks get so few updates that their own values are nowhere near."""
    callback = QEnsembleCallback() if cls is DQN else None
    env = env or Inventory(0.99)
    model = cls(LKTDPolicy if callback else "MlpPolicy", env, gamma=env.gamma, learning_starts=steps - 40, seed=seed, **kwargs)
    return model.learn(steps, callback), callback or model


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("cls", [CoherentDQN, LKTDDQN, LKTDSARSA, DQN])
def test_they_cover_and_are_of_use_before_the_networks_have_settled(cls):
    model, source = trained(cls, env := Inventory(0.99))
    found, size = scores(env, model, source), np.abs(source.predict_q(env.observe(env.starts)).mean).mean()
    assert found["coverage"] > 0.85 and found["width"] < 0.6 * size


@pytest.mark.filterwarnings("error")
def test_so_do_those_of_box_actions():
    """A run's intervals tend to miss together, so that its coverage varies from 0.85 to 1 with the seed."""
    env = Thermostat(0.9)
    models = [trained(CoherentDDPG, Thermostat(0.9), seed=seed)[0] for seed in range(3)]
    found = [scores(env, model, model) for model in models]
    assert np.mean([each["coverage"] for each in found]) > 0.9
    assert found[0]["width"] < 0.6 * np.abs(models[0].predict_q(env.observe(env.starts)).mean).mean()


@pytest.mark.parametrize("cls", [CoherentDQN, LKTDDQN, DQN])
def test_a_loaded_model_needs_no_buffer(cls, tmp_path):
    model, source = trained(cls, steps=200)
    loaded = cls.load(saved(model))
    if cls is DQN:
        source.save(tmp_path / "ensemble")
        loaded = QEnsembleCallback.load(tmp_path / "ensemble", loaded)
    np.testing.assert_array_equal(loaded.predict_q(STOCKS).samples, source.predict_q(STOCKS).samples)


def test_they_are_solved_for_once_and_again_after_new_data(monkeypatch):
    calls, solve = [], intervals._solve
    monkeypatch.setattr(intervals, "_solve", lambda *arguments: calls.append(1) or solve(*arguments))
    model = trained(CoherentDQN, steps=200)[0]
    model.save(io.BytesIO(), exclude=["intervals"])
    assert not calls
    first = model.predict_q(STOCKS).std.mean()
    assert model.predict_q(STOCKS).std.mean() == first and len(calls) == 1
    model.add_transitions(Inventory().log(20_000, 0))
    assert model.predict_q(STOCKS).std.mean() < first / 4


def test_no_bound_is_outside_what_the_rewards_allow():
    env = RareReward(0.99)
    q = from_log(env, env.log(300, 0), 0).predict_q(env.observe(env.starts))
    assert q.lower.min() == 0 and q.upper.max() <= 1


def test_a_log_with_no_reward_does_not_show_that_there_is_none():
    env = RareReward(0.9)
    q = from_log(env, env.log(100, 0) | {"rewards": np.zeros(100)}, 0).predict_q(env.observe(env.starts))
    assert (q.upper > 0).all()


def test_they_are_wider_and_cover_far_from_the_data():
    env = Escape(0.9)
    log, points = env.log(3000, 0), env.observe(env.starts)
    model = from_log(env, {key: column[log["observations"].max(1) >= 0.6] for key, column in log.items()}, 0)
    far, near = (scores(env, model, model, at) for at in (points.max(1) < 0.3, points.max(1) > 0.7))
    assert far["coverage"] >= 0.9 and far["width"] > 1.5 * near["width"]


@pytest.mark.parametrize(
    ("gamma", "rows", "width"), [(0.99, 300_000, 250), (0.9, 300, 6000)], ids=["sums that round", "policies in a cycle"]
)
def test_they_cover_where_policy_iteration_is_at_risk(gamma, rows, width):
    env = Inventory(gamma)
    model = from_log(env, env.log(rows, 802), 802)
    found = scores(env, model, model)
    assert found["coverage"] > 0.9 and found["width"] < width


@pytest.mark.filterwarnings("ignore::sb3_coherent_lktd.PosteriorWarning")
def test_a_temperature_of_the_users_own_gives_the_papers_samples():
    model = trained(LKTDDQN, steps=100, temperature=1e-3, ensemble_interval=1)[0]
    for each in model, LKTDDQN.load(saved(model)):
        newest = each.q_net(each.policy.obs_to_tensor(STOCKS)[0]).detach()
        np.testing.assert_allclose(each.predict_q(STOCKS).samples[-1], newest, rtol=1e-5)


@pytest.mark.parametrize("offline", [False, True])
def test_a_checkpoint_does_not_solve_and_its_model_asks_for_the_data(offline, monkeypatch, tmp_path):
    calls, solve = [], intervals._solve
    monkeypatch.setattr(intervals, "_solve", lambda *arguments: calls.append(1) or solve(*arguments))
    model = trained(CoherentDQN, steps=200)[0]
    learn = model.learn_offline if offline else model.learn
    learn(1, CheckpointCallback(1, tmp_path, save_replay_buffer=True))
    loaded = CoherentDQN.load(saved(CoherentDQN.load(next(tmp_path.glob("*.zip")))))
    with pytest.raises(ValueError, match="saved during training"):
        loaded.predict_q(STOCKS)
    assert not calls
    loaded.load_replay_buffer(next(tmp_path.glob("*.pkl")))
    assert loaded.predict_q(STOCKS).samples.shape[0] == intervals.DRAWS
    learn(1, Call(step=lambda it: it.model.save(tmp_path / "asked", include=["intervals"])))
    assert CoherentDQN.load(tmp_path / "asked").predict_q(STOCKS).samples.shape[0] == intervals.DRAWS
