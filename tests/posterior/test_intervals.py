"""The default intervals of every class, on tasks whose values are known."""

import io

import numpy as np
import pytest
from stable_baselines3 import DQN

from sb3_coherent_lktd import LKTDDQN, LKTDSARSA, CoherentDDPG, CoherentDQN, LKTDPolicy, QEnsembleCallback
from sb3_coherent_lktd.posterior import intervals
from studies.intervals import from_log, scores
from studies.known_tasks import Escape, Inventory, RareReward, Thermostat
from tests.helpers import saved

STOCKS = np.arange(21.0)[:, None]


def trained(cls, env=None, steps=1500, **kwargs):
    """The networks get so few updates that their own values are nowhere near."""
    callback = QEnsembleCallback() if cls is DQN else None
    env = env or Inventory(0.99)
    model = cls(LKTDPolicy if callback else "MlpPolicy", env, gamma=env.gamma, learning_starts=steps - 40, seed=0, **kwargs)
    return model.learn(steps, callback), callback or model


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("cls", [CoherentDQN, LKTDDQN, LKTDSARSA, DQN, CoherentDDPG])
def test_they_cover_and_are_of_use_before_the_networks_have_settled(cls):
    env = Thermostat(0.9) if cls is CoherentDDPG else Inventory(0.99)
    model, source = trained(cls, env)
    found, size = scores(env, model, source), np.abs(source.predict_q(env.observe(env.starts)).mean).mean()
    assert found["coverage"] > 0.85 and found["width"] < 0.6 * size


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


def test_a_save_solves_on_a_bounded_sample_unless_the_intervals_are_included(monkeypatch):
    sizes, solve = [], intervals._solve
    monkeypatch.setattr(
        intervals, "_solve", lambda critic, rows, *rest: sizes.append(len(rows.rewards)) or solve(critic, rows, *rest)
    )
    monkeypatch.setattr(intervals, "QUICK_STEPS", 200)
    rng = np.random.default_rng(0)
    states, actions = rng.uniform(-1, 1, (1000, 2)).astype(np.float32), rng.integers(2, size=1000)
    log = {"observations": states, "next_observations": states, "actions": actions, "terminations": np.ones(1000)}
    model = CoherentDQN.from_transitions(log | {"rewards": actions * states[:, 0] + rng.normal(0, 0.3, 1000)}, seed=0)
    q = CoherentDQN.load(saved(model)).predict_q(states)
    assert sizes[0] < 250 and ((q.lower[:, 1] < states[:, 0]) & (states[:, 0] < q.upper[:, 1])).mean() > 0.85
    model.save(file := io.BytesIO(), include=["intervals"])
    assert sizes[1:] == [1000] and CoherentDQN.load(file).predict_q(states).std.mean() < q.std.mean()
    assert CoherentDQN.load(saved(model)).predict_q(states).std.mean() < q.std.mean() and len(sizes) == 2
