"""The analysis against literal versions of its mathematics, and on tables whose true gains are known."""

import dataclasses

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from examples.shop import shop_table
from sb3_coherent_lktd import PosteriorWarning, evaluate_offline, read_log
from sb3_coherent_lktd.tables.analysis import crossfit, decisions, estimate, significance
from sb3_coherent_lktd.tables.analysis.decisions import Decisions
from sb3_coherent_lktd.tables.analysis.effects import Adjustments, Effects
from sb3_coherent_lktd.tables.analysis.equation import Equation
from sb3_coherent_lktd.tables.analysis.specification import specify
from studies import table_kinds
from studies.table_kinds import GAMMA, ROLES


def made(kind, real, shape):
    known = getattr(table_kinds, kind)(np.random.default_rng(0), real, shape)
    return known, read_log(known.table, **known.roles, last_row="continues")


def analysed(kind, real, shape):
    """Return the analysis, and the true gain of its policy."""
    known, log = made(kind, real, shape)
    result = crossfit.analyse(log, GAMMA, 0)
    actions = log.schema.decode_actions(result.rule(result.specification.equation.decisions.states))["action"].to_numpy()
    return result, known.gain(log.table.iloc[log.rows], actions)


def failed(checks):
    return [check.name for check in checks if not check.passed]


def always(action):
    return lambda rows: np.full(len(rows), action)


def test_the_effects_are_those_of_a_regression_on_dummies_after_whitening():
    rows = Decisions.of(made("trend", 0, (4, 13))[1], GAMMA, 0)
    effects = Effects(rows, Adjustments(True, knots=2, seasons=(3,), autoregression=(0.5, 0.2)))
    values = np.random.default_rng(0).normal(size=(48, 2))

    def whitened(columns):
        by_store = columns.reshape(4, 12, -1)
        return (by_store[:, 2:] - 0.5 * by_store[:, 1:-1] - 0.2 * by_store[:, :-2]).reshape(40, -1)

    design = whitened(np.column_stack([np.eye(4)[rows.episodes], rows.ticks, np.eye(3)[rows.ticks % 3]]))
    residual_maker = np.eye(40) - design @ np.linalg.pinv(design)
    np.testing.assert_allclose(effects.remove(effects.whitening @ values), residual_maker @ whitened(values), atol=1e-5)

    # In each store of ten rows, `backward` subtracts the mean so far and `forward` the mean of what is still to come.
    backward, forward = np.eye(10), np.zeros((10, 10))
    for t in range(10):
        backward[t, :t] = -1 / (t + 1)
    for t in range(9):
        forward[t, t:] = np.append(1, np.full(9 - t, -1 / (9 - t))) * (9 - t) / (10 - t)
    expected = residual_maker @ np.kron(np.eye(4), forward.T @ backward) @ (values[:40] - values[:40].mean(0))
    np.testing.assert_allclose(effects.instruments(values[:40]), expected, atol=1e-5)


def test_with_few_states_the_values_are_those_of_the_counted_process():
    rng, state, rows = np.random.default_rng(0), 0, []
    for _ in range(3000):
        action = rng.integers(2)
        rows.append(("abc"[state], action, rng.normal(3 * state - action)))
        state = (state + action) % 3 if rng.random() < 0.7 else rng.integers(3)
    log = read_log(pd.DataFrame(rows, columns=[*"sar"]), observations="s", actions="a", rewards="r")
    visited, taken = log.observations().argmax(1), log.actions()[:, 0]
    counts, sums = np.zeros((3, 2, 3)), np.zeros((3, 2))
    np.add.at(counts, (visited[:-1], taken, visited[1:]), 1)
    np.add.at(sums, (visited[:-1], taken), log.rewards)
    moves, rewards, policy = counts / counts.sum(2, keepdims=True), sums / counts.sum(2), np.array([1, 1, 0])
    values = np.linalg.solve(np.eye(3) - 0.9 * moves[range(3), policy], rewards[range(3), policy])
    logged = np.linalg.solve(np.eye(3) - 0.9 * counts.sum(1) / counts.sum((1, 2))[:, None], sums.sum(1) / counts.sum((1, 2)))
    q = rewards + 0.9 * moves @ values

    equation = Equation(Decisions.of(log, 0.9, 0), Adjustments(False, knots=1))
    fit = estimate.fit_policy(equation, policy[visited[1:], None][None])
    found = estimate.advantages(fit, policy[visited[:-1], None][None]) @ fit.coefficients
    np.testing.assert_allclose(
        found, values[visited[:-1]] - q[visited[:-1], taken], rtol=0.01, atol=1e-9
    )  # The prior shrinks a little.
    result = evaluate_offline(
        lambda rows: 1 * (rows["s"] != "c"), log, gamma=0.9, baseline="log", start_observations={"s": "b"}
    )
    assert result.baseline.mean == pytest.approx(logged[1], abs=0.01) and result.horizon == pytest.approx(10, abs=0.01)
    assert result.mean == pytest.approx(values[1], abs=0.3) and result.gain.mean == pytest.approx(
        values[1] - logged[1], abs=0.3
    )


def test_a_folds_estimate_takes_nothing_from_the_other_folds_luck():
    """Both actions are equally common in each fold, so the fold's estimate is its own difference of means."""
    table = pd.DataFrame({"x": 0, "a": [0, 1] * 100, "r": np.random.default_rng(0).normal(size=200), "end": True})
    table.loc[(table.index >= 40) & (table["a"] == 1), "r"] += 5
    log = read_log(table, observations="x", actions="a", rewards="r", terminations="end")
    fit = estimate.fit_policy(
        Equation(Decisions.of(log, 0.9, 0), Adjustments(False, knots=1)), ones := np.ones((1, 200, 1), int)
    )
    share = estimate.estimate(fit, estimate.advantages(fit, ones).mean(0), np.arange(200) < 40)
    assert 5 * share.mean == pytest.approx(table[:40].groupby("a")["r"].mean().diff()[1] / 2, abs=0.02)


def test_with_equal_clusters_the_interval_is_students():
    rng = np.random.default_rng(0)
    values, labels = (rng.normal(size=(6, 1)) + rng.uniform(-1, 1, (6, 20))).ravel(), np.arange(120) // 20
    errors, means = values - values.mean(), values.reshape(6, 20).mean(1)
    found = estimate.interval(
        estimate.Estimate(values.mean(), np.full(120, 1 / 120), errors / 120, np.zeros(1)), errors, labels, 0.9
    )
    assert found[2:] == pytest.approx(stats.t.interval(0.9, 5, means.mean(), stats.sem(means)))


def test_the_tests_reject_at_their_level_when_errors_differ_in_size():
    rng, labels = np.random.default_rng(0), np.arange(300) % 10
    p_values = []
    for regressors in rng.normal(size=(400, 300, 3)):
        errors = rng.normal(size=300) * (0.5 + np.abs(regressors[:, 0])) * (1 + labels % 2)
        one, together = significance.of_slopes(regressors, errors)[0], significance.of_all_slopes(regressors, errors)
        p_values.append([one, together, significance.of_groups(labels, errors)])
    assert np.mean(np.less(p_values, 0.1), 0) == pytest.approx([0.1] * 3, abs=0.04)


@pytest.mark.parametrize(
    ("kind", "shape"),
    [
        ("wander", (8, 80)),
        ("paid_later", (10, 80)),
        ("big_stores", (100, 8)),
        ("trend", (1, 600)),
        ("season", (3, 80)),
        ("long_jobs", (1, 400)),
        ("rare_loss", (40, 80)),
        ("wear", (15, 80)),
        ("price", (10, 80)),
    ],
)
@pytest.mark.parametrize("real", [0, 1])
def test_a_gain_is_shown_if_it_is_there(kind, shape, real):
    result, truth = analysed(kind, real, shape)
    assert result.is_sound and result.is_shown == real and result.gain.lower <= truth <= result.gain.upper
    assert bool(result.specification.log.schema.lags) == (kind == "paid_later")


@pytest.mark.parametrize(
    "change",
    [
        lambda table: {"profit": table["profit"] + 1e8},
        lambda table: {"store": np.arange(len(table)) // 2},
        lambda table: {"day": table["day"] + 1000 * (table["day"] > 40)},
        lambda table: {"weather": table["weather"].where(table.index % 5 > 0)},
    ],
    ids=["a large offset", "one decision in each episode", "a long closure", "missed readings"],
)
def test_a_plain_gain_survives(change):
    table = made("filled_in_later", 1, (15, 80))[0].table
    assert crossfit.analyse(read_log(table.assign(**change(table)), **ROLES), 0.8, 0).gain.mean == pytest.approx(10, abs=2.5)


def test_noise_that_sales_share_with_the_next_stock_is_not_taken_for_history():
    table = shop_table(30, 60).rename(columns={"order": "action"})
    found = specify(read_log(table, **ROLES | {"observations": ["place", "stock"]}), 0.8)
    assert not found.log.schema.lags and not found.equation.adjustments.autoregression


def test_one_rare_loss_widens_the_interval_as_an_exact_poisson_bound_does():
    known, _ = made("trend", 0, (10, 80))
    table = known.table.assign(profit=lambda table: table["profit"] + 20 * table["action"])
    table.loc[table.index[table["action"] == 1][100], "profit"] -= 3000
    gain = evaluate_offline(always(1), read_log(table, **ROLES), gamma=0.5, baseline=always(0)).gain
    most_losses = stats.chi2.ppf(0.975, 4) / 2
    assert gain.lower / gain.horizon == pytest.approx(20 - most_losses * 3000 / table["action"].sum(), abs=12)
    assert gain.mean > 0 > gain.lower


def test_a_column_of_many_words_is_allowed_for():
    rng = np.random.default_rng(0)
    worth = rng.normal(size=100)[words := rng.integers(100, size=1500)]
    table = pd.DataFrame({"word": np.char.add("w", words.astype(str)), "a": 1 * (rng.normal(size=1500) < worth)})
    log = read_log(table.assign(r=worth + rng.normal(size=1500)), observations="word", actions="a", rewards="r")
    gain = crossfit.analyse(log, GAMMA, 0).gain
    assert -0.15 < gain.lower <= 0 <= gain.upper < 0.15  # Without the words' effects it would be 0.55.


def test_a_long_log_is_sampled_and_its_worst_loss_still_counts(monkeypatch):
    monkeypatch.setattr(decisions, "MAX_DECISIONS", 500)
    log = made("big_stores", 1, (20, 80))[1]
    used = decisions.sampled(log)
    assert crossfit.analyse(log, GAMMA, 0).is_shown and len(used) == 500
    rewards = np.where(log.rows == np.setdiff1d(log.rows, used.rows)[0], -5000, log.rewards)
    assert not crossfit.analyse(dataclasses.replace(log, rewards=rewards), GAMMA, 0).is_shown


def test_actions_that_predict_earlier_luck_fail_the_negative_control():
    result, _ = analysed("hunch", 0, (15, 80))
    assert failed(result.checks) == ["negative_control"]
    assert not dataclasses.replace(result, gain=result.gain.moved(100)).is_shown


def test_an_action_that_each_store_keeps_to_fails_for_variety():
    table = made("big_stores", 0, (10, 40))[0].table.assign(action=lambda table: table["store"] % 2)
    assert failed(crossfit.analyse(read_log(table, **ROLES), GAMMA, 0).checks) == ["variety"]


def test_an_effect_beyond_the_states_reach_fails_for_history():
    table = made("trend", 0, (10, 200))[0].table
    table["profit"] += 20 * table["action"] - 80 * table.groupby("store")["action"].shift(40, fill_value=0)
    result = crossfit.analyse(read_log(table, **ROLES), GAMMA, 0)
    assert "history" in failed(result.checks) and not result.is_shown


def test_a_policy_that_the_log_never_tried_gets_every_possible_gain():
    table = made("trend", 0, (10, 80))[0].table.assign(action=lambda table: 1 * (table["weather"] > 0))
    with pytest.warns(PosteriorWarning) as caught:
        value = evaluate_offline(always(1), read_log(table, **ROLES), gamma=0.9, baseline="log")
    assert failed(value.checks) == ["overlap"] and value.gain.lower < -1000 < 1000 < value.gain.upper
    assert "No gain can be shown" in str(caught[-1].message) and {warning.filename for warning in caught} == {__file__}


@pytest.mark.parametrize(
    ("kind", "real", "action", "truth"),
    [("big_stores", 0, 1, 0), ("trend", 0, 1, 0), ("paid_later", 1, 1, -10), ("wander", 1, 1, 10)],
)
@pytest.mark.filterwarnings("ignore::sb3_coherent_lktd.PosteriorWarning")
def test_evaluate_offline_takes_the_same_care(kind, real, action, truth):
    log = made(kind, real, (20, 80))[1]
    value = evaluate_offline(always(action), log, gamma=GAMMA, baseline=always(1 - action))
    lower, upper = np.array([value.gain.lower, value.gain.upper]) / value.horizon / 2
    assert truth - 5 < lower <= truth <= upper < truth + 5
    assert value.gain.mean == pytest.approx(value.mean - value.baseline.mean)


def test_pay_at_the_end_counts_with_no_discount_and_in_a_tiny_table():
    actions = np.random.default_rng(0).integers(2, size=(150, 3))
    columns = {"e": np.arange(450) // 3, "step": np.arange(450) % 3, "a": actions.ravel()}
    table = pd.DataFrame(columns | {"done": (actions.cumsum(1) - actions).ravel()})
    table["r"] = 10 * (table["step"] == 2) * (table["done"] + table["a"])
    roles = {"observations": ["step", "done"], "actions": "a", "rewards": "r", "episode": "e", "last_row": "ends"}
    value = evaluate_offline(always(1), read_log(table, **roles), gamma=1, baseline="log")
    assert value.mean == pytest.approx(30, abs=0.5) and value.baseline.mean == pytest.approx(
        10 * actions.sum(1).mean(), abs=0.1
    )
    tiny = evaluate_offline("log", read_log(table[:6], **roles), gamma=1)
    assert tiny.lower < table["r"][:6].sum() / 2 < tiny.upper
