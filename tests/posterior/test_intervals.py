"""The default intervals of every class, on tasks whose values are known."""

import io
from types import SimpleNamespace

import numpy as np
import pytest
from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import CheckpointCallback

from sb3_coherent_lktd import (
    LKTD,
    LKTDDQN,
    LKTDSARSA,
    CoherentDDPG,
    CoherentDQN,
    LKTDPolicy,
    PosteriorWarning,
    QEnsembleCallback,
)
from sb3_coherent_lktd.posterior import estimation
from sb3_coherent_lktd.posterior.summary import Draws
from sb3_coherent_lktd.posterior.transitions import sample_rows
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
    calls, solve = [], estimation.estimate
    monkeypatch.setattr(estimation, "estimate", lambda *arguments: calls.append(1) or solve(*arguments))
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


def test_a_policy_that_is_stuck_does_not_make_q_star_look_as_low_as_its_own_returns():
    env, callback = Escape(0.99), QEnsembleCallback()
    model = DQN(LKTDPolicy, env, gamma=0.99, exploration_fraction=0.2, seed=833).learn(3000, callback)
    assert model.replay_buffer.dones[2000:3000].sum() < 20  # A good policy would end a hundred episodes.
    assert scores(env, model, callback)["coverage"] > 0.85


@pytest.mark.parametrize(
    ("lower", "upper", "wins"),
    [(-400, 830, False), (-150, 400, True), (-60, 20, True), (-190, 80, False), (-400, -300, False)],
    ids=["vague", "higher", "narrower", "alike", "refuted"],
)
def test_for_q_star_the_lstd_estimate_must_be_narrower_or_higher_at_both_ends(lower, upper, wins):
    def with_interval(low, high):
        sides = np.reshape([(low + high) / 2, *[(high - low) / 3.92] * 2], (3, 1, 1))
        return SimpleNamespace(draw=lambda *_: Draws(np.zeros((2, 1, 1)), sides=sides))

    model = CoherentDQN("MlpPolicy", Inventory(0.9), seed=0).learn(20)
    rows = sample_rows(model.replay_buffer, None, 20)
    assert estimation._wins(with_interval(lower, upper), with_interval(-200, 90), model._critic(), rows) == wins


def test_the_estimator_can_be_named_whatever_the_temperature(monkeypatch):
    monkeypatch.setattr(LKTD, "_draw_forecasts", lambda _: 1)  # The two models then take the same steps.
    own, default = (trained(LKTDDQN, steps=300, ensemble_interval=1, **given)[0] for given in ({"temperature": 1e-3}, {}))
    np.testing.assert_array_equal(own.predict_q(STOCKS, estimator="checked").upper, default.predict_q(STOCKS).upper)
    with pytest.warns(PosteriorWarning):
        np.testing.assert_array_equal(own.predict_q(STOCKS).upper, default.predict_q(STOCKS, estimator="ensemble").upper)
    with pytest.raises(ValueError, match="estimator"):
        default.predict_q(STOCKS, estimator="solve")


@pytest.mark.parametrize("offline", [False, True])
def test_a_checkpoint_does_not_solve_and_its_intervals_are_wider_and_true(offline, monkeypatch, tmp_path):
    calls, fit = [], estimation.SolvedValues.fit
    monkeypatch.setattr(estimation.SolvedValues, "fit", lambda *arguments: calls.append(1) or fit(*arguments))
    model = trained(CoherentDQN, env := Inventory(0.9))[0]
    learn = model.learn_offline if offline else model.learn
    learn(1, CheckpointCallback(1, tmp_path, save_replay_buffer=True))
    loaded = CoherentDQN.load(saved(CoherentDQN.load(next(tmp_path.glob("*.zip")))))
    first = scores(env, loaded, loaded)
    assert first["coverage"] > 0.9 and not calls
    loaded.load_replay_buffer(next(tmp_path.glob("*.pkl")))
    assert scores(env, loaded, loaded)["width"] < first["width"] / 2
    learn(1, Call(step=lambda it: it.model.save(tmp_path / "asked", include=["intervals"])))
    assert scores(env, asked := CoherentDQN.load(tmp_path / "asked"), asked)["width"] < first["width"] / 2


@pytest.mark.parametrize(("cls", "task"), [(CoherentDDPG, Thermostat), (LKTDDQN, Inventory)])
def test_a_few_steps_after_loading_do_not_lose_what_was_known(cls, task):
    model = trained(cls, env := task(0.9))[0]
    observations, before = env.observe(env.starts), model.predict_q(env.observe(env.starts))
    loaded = cls.load(saved(model), task(0.9), learning_starts=100 if cls is LKTDDQN else 1000)
    loaded.learn(200, reset_num_timesteps=False)
    for each in loaded, cls.load(saved(loaded)):
        np.testing.assert_allclose(each.predict_q(observations).upper, before.upper, rtol=1e-5)


def test_new_weights_with_little_data_give_wide_intervals():
    model = trained(CoherentDDPG, env := Thermostat(0.99))[0]
    loaded = CoherentDDPG.load(saved(model), Thermostat(0.99), learning_starts=50).learn(100, reset_num_timesteps=False)
    assert scores(env, loaded, loaded)["coverage"] > 0.9


@pytest.mark.parametrize(("cls", "task"), [(CoherentDDPG, Thermostat), (CoherentDQN, Inventory), (LKTDDQN, Inventory)])
def test_with_no_data_and_no_saved_intervals_nothing_is_claimed(cls, task, tmp_path):
    trained(cls, env := task(0.9), steps=150)[0].save(tmp_path / "bare", exclude=["intervals"])
    with pytest.warns(PosteriorWarning, match="neither data nor saved intervals"):
        q = cls.load(tmp_path / "bare").predict_q(env.observe(env.starts))
    assert np.isfinite(q.mean).all() and (q.lower == -np.inf).all() and (q.upper == np.inf).all()


@pytest.mark.parametrize("column", ["rewards", "observations", "next_observations", "actions"])
def test_a_nan_in_the_buffer_is_refused_and_the_weights_are_still_saved(column):
    model = trained(CoherentDDPG, env := Thermostat(0.9), steps=100)[0]
    getattr(model.replay_buffer, column)[7] = np.nan
    with pytest.raises(ValueError, match="replay buffer holds a non-finite"):
        model.predict_q(env.observe(env.starts))
    with pytest.warns(UserWarning, match="without its intervals"):
        loaded = CoherentDDPG.load(saved(model))
    np.testing.assert_array_equal(loaded.predict([0.5])[0], model.predict([0.5])[0])
