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
    log, actions = random_log(ENV, 10_000, seed=0), STATES % 2
    with pytest.warns(PosteriorWarning, match="too few"):
        value = evaluate_offline(rule(actions), log, start_observations=[3], **QUICK | {"n_updates": 1})
    states, following = (log[key].astype(int).ravel() for key in ("observations", "next_observations"))
    taken, table = log["actions"] == actions[states], np.zeros(ENV.states)
    for _ in range(50):
        targets = log["rewards"] + ENV.gamma * table[following]
        table = np.array([targets[taken & (states == state)].mean() for state in STATES])
    assert value.mean == pytest.approx(table[3], rel=0.04)


@pytest.mark.filterwarnings("ignore:.*too few")
def test_a_rare_reward_counts_where_no_two_observations_are_alike():
    observations, rewards = np.random.default_rng(0).normal(size=(5000, 6)), 100.0 * (np.arange(5000) % 100 == 0)
    log = {"observations": observations, "next_observations": observations, "rewards": rewards}
    log |= {"actions": np.zeros(5000), "terminations": np.ones(5000)}
    policy = SimpleNamespace(predict=lambda batch, **_: (np.zeros(len(batch)), None))
    for seed in range(2):
        value = evaluate_offline(policy, log, gamma=1, n_updates=100, seed=seed)
        assert 0.3 < value.lower < 1 < value.upper < 1.7


@pytest.mark.filterwarnings("ignore::sb3_coherent_lktd.PosteriorWarning")
@pytest.mark.parametrize("dtype", [float, bool, np.uint16])
def test_the_type_of_the_actions_does_not_matter(dtype):
    log, policy, settings = random_log(ENV, 200, seed=0, actions=2), rule(STATES % 2), QUICK | {"n_updates": 30}
    value = evaluate_offline(policy, log | {"actions": log["actions"].astype(dtype)}, **settings)
    np.testing.assert_array_equal(value.samples, evaluate_offline(policy, log, **settings).samples)


@pytest.mark.filterwarnings("error")
def test_an_unknown_mask_at_a_time_limit_is_not_taken_for_something_unseen():
    states = np.random.default_rng(0).integers(5, size=(100, 5))
    log = {"observations": states[:, :-1].ravel(), "next_observations": states[:, 1:].ravel(), "rewards": np.ones(400)}
    log |= {"actions": np.random.default_rng(1).integers(2, size=400), "action_masks": np.tile([1, 1, 0], (400, 1))}
    log |= {"terminations": np.zeros(400), "truncations": np.arange(400) % 4 == 3}
    last_allowed = SimpleNamespace(predict=lambda _, deterministic, action_masks: (action_masks.sum(1) - 1, None))
    value = evaluate_offline(last_allowed, log, **QUICK)
    assert (value.lower, value.upper) == pytest.approx([1 / (1 - ENV.gamma)] * 2, rel=0.02)


def test_a_shuffled_log_needs_its_starts():
    order = np.random.permutation(300)
    log = {key: value[order] for key, value in random_log(ENV, 300, seed=0).items()}
    with pytest.raises(ValueError, match="`start_observations`"):
        evaluate_offline(rule(0 * STATES), log, **QUICK)


def test_too_few_updates_get_a_warning():
    with pytest.warns(PosteriorWarning, match="`n_updates`=5 is too few"):
        evaluate_offline(rule(STATES % 2), random_log(ENV, 300, seed=0), **QUICK | {"n_updates": 5})
