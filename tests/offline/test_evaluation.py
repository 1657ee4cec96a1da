from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3 import PPO

from sb3_coherent_lktd import CoherentDQN, PosteriorWarning, evaluate_offline
from sb3_coherent_lktd.posterior.lstd import value
from studies import evaluation
from studies.known_tasks import Inventory, NoisyRing, Thermostat, random_log, record
from tests.agents.helpers import make
from tests.helpers import ToyEnv

pytestmark = pytest.mark.filterwarnings("error")
ENV = Inventory(0.9)
STATES = np.arange(ENV.states)


def rule(actions):
    return lambda observations: actions[observations.astype(int).ravel()]


def truth(env, chances):
    return (env.q_values(chances) * chances).sum(1)


def one_step(observations, actions, rewards):
    log = {"observations": observations, "next_observations": observations, "actions": actions, "rewards": rewards}
    return log | {"terminations": np.ones(len(actions))}


def test_on_a_finite_task_it_is_the_doubly_robust_estimate_of_the_logs_own_table():
    env, actions = NoisyRing(), np.arange(8) % 3
    log = env.log(1900, 0)
    used = log["actions"] == actions[log["observations"]]
    states, following, rewards = (log[key][used] for key in ("observations", "next_observations", "rewards"))
    here, there = np.eye(8)[states], np.eye(8)[following]
    inverse = np.linalg.inv(here.T @ (here - 0.9 * there))
    values = inverse @ here.T @ rewards
    errors = (here @ inverse[3]) * (rewards + 0.9 * values[following] - values[states])
    found = evaluate_offline(rule(actions), log, gamma=0.9, start_observations=3)
    assert found.mean == pytest.approx(values[3], rel=1e-6) and found.std == pytest.approx(np.linalg.norm(errors), rel=0.02)
    assert found.horizon == pytest.approx(10) and found.samples.std() == pytest.approx(found.std, rel=0.02)


@pytest.mark.parametrize("task", ["Inventory", "NoisyRing"])
def test_values_and_gains_are_covered_and_near_the_efficiency_bound(task):
    runs = evaluation.coverage(task, 1, 20)
    means = {name: np.mean([run[name] for run in runs]) for name in runs[0]}
    assert min(means["value's coverage"], means["gain's coverage"]) >= 0.85 and 0.9 < means["width over the bound"] < 1.3


def test_box_actions():
    env = Thermostat(0.8)
    log, states = env.log(2000, 0), np.array([[1.0]])
    found = evaluate_offline(lambda at: -0.4 * at, log, gamma=0.8, start_observations=states)
    assert found.lower < env.q_values(states, -0.4 * states, [-0.4 * env.grid])[0] < found.upper < found.lower + 1


def test_a_gains_interval_is_paired():
    log, ours, theirs = ENV.log(5000, 0), 2 * (STATES < 6), 2 * (STATES < 7)
    found = evaluate_offline(rule(ours), log, gamma=0.9, baseline=rule(theirs))
    gain = np.mean(truth(ENV, np.eye(4)[ours]) - truth(ENV, np.eye(4)[theirs]))
    assert found.gain.lower < gain < found.gain.upper and found.gain.std < np.hypot(found.std, found.baseline.std)
    same = evaluate_offline(rule(ours), log, gamma=0.9, baseline=rule(ours)).gain
    assert (same.mean, same.std) == (0, 0)


def test_a_models_random_actions_are_valued_if_asked():
    env = NoisyRing()
    model, log = PPO("MlpPolicy", env, seed=0, device="cpu"), env.log(5000, 0)
    best = np.eye(3)[model.predict(np.arange(8), deterministic=True)[0]]
    for deterministic, chances in (True, best), (False, np.full((8, 3), 1 / 3)):
        found, again = (evaluate_offline(model, log, gamma=0.9, deterministic=deterministic, seed=0) for _ in range(2))
        assert found.lower < truth(env, chances).mean() < found.upper and found.mean == again.mean


def test_the_logs_own_rule_gets_no_warning_and_the_logs_own_width():
    env = gym.make("CartPole-v1")

    def control(observations):
        return (observations[..., 2] + 0.01 * observations[..., 3] > 0).astype(int)

    found = evaluate_offline(control, record(env, control, 3000, 0), gamma=0.95, baseline="log")
    assert found.gain.lower < 0 < found.gain.upper and found.std < 2 * found.baseline.std


@pytest.mark.parametrize("everywhere", [True, False])
def test_what_the_log_has_not_seen_widens_the_interval_and_warns(everywhere):
    log, actions = ENV.log(3000, 0), np.full(ENV.states, 3)
    kept = (log["actions"] < 3) | (log["observations"][:, 0] < (0 if everywhere else 10))
    with pytest.warns(PosteriorWarning, match="has not seen") as caught:
        found = evaluate_offline(rule(actions), {key: log[key][kept] for key in log}, gamma=0.9, start_observations=[[0], [5]])
    assert found.lower < truth(ENV, np.eye(4)[actions])[[0, 5]].mean() < found.upper and caught[0].filename == __file__


def test_a_recommenders_rare_clicks_are_no_wider_than_counting():
    rng = np.random.default_rng(0)
    contexts, actions, clicks = rng.normal(size=(10_000, 3)), rng.integers(34, size=10_000), rng.random(10_000) < 0.02
    found = evaluate_offline(lambda batch: np.full(len(batch), 7), one_step(contexts, actions, clicks), gamma=1)
    assert 0 <= found.lower < 0.02 < found.upper and found.std <= np.sqrt(0.02 * 0.98 / (actions == 7).sum())


def test_rare_large_costs_count_in_full(monkeypatch):
    monkeypatch.setattr(value, "SOLVED_STEPS", 1000)
    monkeypatch.setattr(value, "SOLVED_PER_ROOT", 1)
    rng = np.random.default_rng(0)
    rewards = np.where(np.arange(20_000) % 4000 == 7, -1e4, 1.0)
    found = evaluate_offline("log", one_step(rng.normal(size=(20_000, 2)), np.zeros(20_000), rewards), gamma=1)
    assert found.mean == pytest.approx(rewards.mean(), abs=0.3) and found.std == pytest.approx(
        rewards.std() / 20_000**0.5, rel=0.5
    )


@pytest.mark.filterwarnings("ignore::sb3_coherent_lktd.PosteriorWarning")
def test_a_policy_that_outlives_the_logs_episodes():
    def balance(observations):
        return (observations @ [0.1, 0.5, 10, 2] > 0).astype(int)

    env, rng = gym.make("CartPole-v1"), np.random.default_rng(0)
    log = record(env, lambda state: rng.integers(2) if rng.random() < 0.7 else balance(state), 4000, 0)
    assert evaluate_offline(balance, log, gamma=0.999).upper == pytest.approx(1000)


def test_images_go_through_the_policys_own_extractor():
    env, seen = ToyEnv(spaces.Box(0, 255, (36, 36, 1), np.uint8), spaces.Discrete(2)), []
    model = make(env, "CnnPolicy", policy_kwargs={"features_extractor_kwargs": {"features_dim": 4}})
    model.q_net.features_extractor.register_forward_hook(lambda *call: seen.append(len(call[2])))
    log = random_log(env, 150, 0) | {"rewards": np.ones(150)}
    assert evaluate_offline("log", log, gamma=0.5, baseline=model).baseline.mean == pytest.approx(2, rel=0.01)
    assert sum(seen) > 4 * 150


@pytest.mark.parametrize("dtype", [float, bool, np.uint16])
def test_the_type_of_the_actions_does_not_matter(dtype):
    log, policy = random_log(ENV, 2000, seed=0, actions=2), rule(1 * (STATES < 5))
    found = evaluate_offline(policy, log | {"actions": log["actions"].astype(dtype)}, gamma=0.9)
    assert found.mean == evaluate_offline(policy, log, gamma=0.9).mean


def test_an_unknown_mask_at_a_time_limit_is_not_taken_for_something_unseen():
    states = np.random.default_rng(0).integers(5, size=(100, 5))
    log = {"observations": states[:, :-1].ravel(), "next_observations": states[:, 1:].ravel(), "rewards": np.ones(400)}
    log |= {"actions": np.random.default_rng(1).integers(2, size=400), "action_masks": np.tile([1, 1, 0], (400, 1))}
    log |= {"terminations": np.zeros(400), "truncations": np.arange(400) % 4 == 3}
    last_allowed = SimpleNamespace(predict=lambda _, deterministic, action_masks: (action_masks.sum(1) - 1, None))
    found = evaluate_offline(last_allowed, log, gamma=0.6)
    assert (found.lower, found.upper) == pytest.approx([2.5, 2.5], rel=0.02)


@pytest.mark.parametrize("order", [np.random.default_rng(0).permutation(5000), np.arange(5000)[::-1]])
def test_a_log_that_is_out_of_order_needs_its_starts_even_if_one_state_is_common(order):
    states = np.tile(np.r_[3, 2, 1, np.zeros(48, int)], (100, 1))
    log = {"observations": states[:, :-1].ravel(), "next_observations": states[:, 1:].ravel()}
    log |= {"rewards": -1.0 * log["observations"], "truncations": np.arange(5000) % 50 == 49}
    log = {key: column[order] for key, column in log.items()} | dict.fromkeys(("actions", "terminations"), np.zeros(5000))
    with pytest.raises(ValueError, match="`start_observations`"):
        evaluate_offline("log", log, gamma=0.5)
    assert evaluate_offline("log", log, gamma=0.5, start_observations=3).mean == pytest.approx(-4.25)


def test_next_observations_that_were_shifted_across_time_limits_are_not_believed():
    states = np.tile([0, 1, 2, 2, 2, 2], 50)
    log = {"observations": states, "next_observations": np.roll(states, -1), "rewards": 1.0 * (states == 2)}
    log |= {"actions": np.zeros(300), "terminals": np.zeros(300), "timeouts": np.arange(300) % 6 == 5}
    with pytest.warns(UserWarning, match="50 truncated rows"):
        assert evaluate_offline("log", log, gamma=0.9).mean == pytest.approx(8.1)


def test_large_whole_numbers_are_not_guessed_to_be_states():
    with pytest.raises(ValueError, match="amounts or the names of states"):
        CoherentDQN.from_transitions(one_step(np.array([3, 49_252]), np.arange(2), np.ones(2)))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"gamma": 1}, "no episode in the data really ends"),
        ({"baseline": "logs"}, "`baseline` must be"),
        ({"baseline": lambda batch: [0]}, "shape"),
        ({"baseline": lambda batch: np.full(len(batch), 4), "action_space": ENV.action_space}, "from 0 to 3"),
    ],
)
def test_bad_input_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        evaluate_offline("log", ENV.log(200, 0), **{"gamma": 0.9} | arguments)


def test_a_loop_of_one_row_is_not_taken_for_an_episode_without_end():
    log = one_step(np.r_[np.zeros(400, int), 1], np.zeros(401, int), np.r_[np.ones(399), 0, 0])
    log["next_observations"], log["terminations"][-2:] = np.r_[np.zeros(399, int), 1, 1], 0
    found = evaluate_offline(rule(np.zeros(2, int)), log, gamma=1, start_observations=0)
    assert 0.95 < found.lower < found.mean and found.horizon < 1.1
