from types import SimpleNamespace

import numpy as np
import pytest

from sb3_coherent_lktd import CoherentDQN, PosteriorWarning, evaluate_offline
from studies.known_tasks import Inventory, random_log, record

ENV = Inventory()
ENV.gamma = 0.6  # A short horizon needs few updates.
STATES = np.arange(ENV.states)
QUICK = {"gamma": ENV.gamma, "n_updates": 600, "seed": 0}


def rule(actions):
    return SimpleNamespace(predict=lambda observations, **_: (actions[observations.astype(int).ravel()], None))


def test_an_action_that_was_never_logged_is_unsure_and_avoided():
    log = random_log(ENV, 2000, seed=0, actions=3)
    model = CoherentDQN.from_transitions(log, gamma=ENV.gamma, action_space=ENV.action_space, seed=0).learn_offline(800)
    q = model.predict_q(ENV.observe(STATES))
    widths = (q.upper - q.lower).mean(0)
    assert widths[3] > 3 * widths[:3].max() and model.ensemble_policy("lower").predict(ENV.observe(STATES))[0].max() < 3
    np.testing.assert_allclose(q.mean[:, :3], ENV.q_values()[:, :3], rtol=0.25)


def test_a_rare_action_has_a_wider_interval_until_the_model_goes_online():
    rng, observations = np.random.default_rng(0), ENV.observe(STATES[[0, 1, 9, 10]])
    log = record(ENV, lambda stock: rng.integers(4) if rng.random() < 0.2 else 2 * int(stock[0] < 5), 3000, seed=0)
    model = CoherentDQN.from_transitions(log, gamma=ENV.gamma, seed=0).learn_offline(600)
    offline = model.predict_q(observations)
    model.set_env(Inventory())
    online = model.learn(0).predict_q(observations)
    np.testing.assert_allclose(offline.mean, online.mean, rtol=1e-5)
    is_usual = np.eye(4, dtype=bool)[[2, 2, 0, 0]]
    np.testing.assert_allclose(offline.std[is_usual], online.std[is_usual], rtol=1e-4)
    assert (offline.std[~is_usual] > 1.1 * online.std[~is_usual]).all()


@pytest.mark.filterwarnings("error")
def test_the_value_is_the_given_policys_and_not_the_best_ones():
    actions = np.full(ENV.states, 2)
    value = evaluate_offline(rule(actions), random_log(ENV, 2000, seed=0), start_observations=[10], **QUICK)
    assert value.lower < ENV.q_values(actions)[10, 2] < value.upper < ENV.q_values()[10].max()


@pytest.mark.parametrize("everywhere", [True, False])
def test_what_the_log_has_not_seen_widens_the_interval_and_warns(everywhere):
    log, actions = random_log(ENV, 3000, seed=0), np.full(ENV.states, 3)
    kept = (log["actions"] < 3) | (log["observations"][:, 0] < (0 if everywhere else 12))
    with pytest.warns(PosteriorWarning, match="has not seen"):
        value = evaluate_offline(rule(actions), {key: log[key][kept] for key in log}, start_observations=[[0], [5]], **QUICK)
    assert value.lower < ENV.q_values(actions)[[0, 5], 3].mean() < value.upper


def test_the_walks_make_up_for_a_poor_fit():
    """After one update the chains know nothing, and yet the value is that of the log's own table of transitions."""
    log, actions = random_log(ENV, 20_000, seed=0), STATES % 2
    with pytest.warns(PosteriorWarning, match="too few"):
        value = evaluate_offline(rule(actions), log, start_observations=[3], **QUICK | {"n_updates": 1})
    states, following = (log[key].astype(int).ravel() for key in ("observations", "next_observations"))
    taken, table = log["actions"] == actions[states], np.zeros(ENV.states)
    for _ in range(50):
        targets = log["rewards"] + ENV.gamma * table[following]
        table = np.array([targets[taken & (states == state)].mean() for state in STATES])
    assert value.mean == pytest.approx(table[3], rel=0.04)


def test_a_shuffled_log_needs_its_starts():
    order = np.random.permutation(300)
    log = {key: value[order] for key, value in random_log(ENV, 300, seed=0).items()}
    with pytest.raises(ValueError, match="`start_observations`"):
        evaluate_offline(rule(0 * STATES), log, **QUICK)


def test_too_few_updates_get_a_warning():
    with pytest.warns(PosteriorWarning, match="`n_updates`=5 is too few"):
        evaluate_offline(rule(STATES % 2), random_log(ENV, 300, seed=0), **QUICK | {"n_updates": 5})
