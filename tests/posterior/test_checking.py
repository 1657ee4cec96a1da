"""`check_intervals` on stand-ins whose errors are known, and the estimate that checks itself on tasks of a real size."""

from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_coherent_lktd import CoherentDDPG, CoherentDQN, check_intervals
from sb3_coherent_lktd.common.returns import discounted_sums
from sb3_coherent_lktd.posterior import checking
from sb3_coherent_lktd.posterior.calibrated import return_errors
from studies.known_tasks import NoisyRing, SlipperyLake


class Oracle:
    """It acts as the best policy does, and its intervals lie around the true values plus an error."""

    def __init__(self, env, error, half_width):
        self.model = CoherentDQN("MlpPolicy", env, gamma=env.gamma)
        self.q, self.error, self.half_width = env.q_values(), np.reshape(error, (-1, 1)), half_width

    def __getattr__(self, name):
        return self if name == "_owner" else getattr(self.model, name)

    def predict(self, states, deterministic):
        return self.q.argmax(1)[states], None

    def predict_q(self, states, level):
        mean = (self.q + self.error)[states]
        return SimpleNamespace(mean=mean, lower=mean - self.half_width, upper=mean + self.half_width)


@pytest.mark.parametrize(("error", "coverage"), [(0, 1), (1.5, 0), (-1.5, 0)])
def test_a_single_returns_noise_neither_fails_true_intervals_nor_hides_false_ones(error, coverage):
    env = NoisyRing(0.9)
    check = check_intervals(Oracle(env, error, 0.1), make_vec_env(NoisyRing, 3, seed=0), n_episodes=40)
    assert check.coverage == pytest.approx(coverage, abs=0.05) and check.error == pytest.approx(abs(error), abs=0.6)
    assert check.width == pytest.approx(0.2) and check.noise == pytest.approx((1 - 0.9**2) ** -0.5, rel=0.15)


def test_errors_that_differ_between_states_show_though_their_mean_is_0():
    errors = np.where(np.arange(16) % 2, 1.0, -1.0)
    check = check_intervals(Oracle(SlipperyLake(0.9), errors, 0.3), make_vec_env(SlipperyLake, seed=0), n_episodes=60)
    assert check.coverage < 0.1 and check.error == pytest.approx(1, abs=0.15)


class Drift(gym.Env):
    """25 features that drift, and rewards that no action changes. The value is 75, though an episode earns only 30."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (25,)), spaces.Discrete(5)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.steps = self.np_random.normal(size=25), 0
        return self.state.astype(np.float32), {}

    def step(self, action):
        self.state, self.steps = self.state + 0.1 * self.np_random.normal(size=25), self.steps + 1
        return self.state.astype(np.float32), self.np_random.uniform(0.5, 1), False, self.steps >= 40, {}


def test_values_that_no_action_changes_are_not_inflated_and_time_limits_do_not_count():
    model = CoherentDQN("MlpPolicy", Drift(), seed=0).learn(3000)
    starts = np.stack([Drift().reset(seed=seed)[0] for seed in range(20)])
    assert model.q_net(th.tensor(starts)).mean().item() == pytest.approx(75, abs=4)
    assert model.predict_q(starts).mean.mean() == pytest.approx(75, abs=4)
    check = check_intervals(model, make_vec_env(Drift, 2, seed=1))
    assert check.size == pytest.approx(75, abs=2) and check.coverage > 0.9 and check.error < 4


def test_an_interval_that_ends_at_the_only_return_covers_it():
    rng, count = np.random.default_rng(0), 400
    visits = checking.Visits(
        rng.normal(size=(count, 2)), np.zeros((count, 1)), None, np.full(count, 100.0), np.arange(count) % 4
    )
    mean = rng.uniform(96, 100, count)
    space = spaces.Box(-9, 9, (2,))
    assert checking.compare(visits, space, mean, mean - 5, np.full(count, 100.0), 0.95).coverage == 1
    assert checking.compare(visits, space, mean, mean - 5, mean + 0.1, 0.95).coverage < 0.2


def test_on_cart_pole_the_estimate_is_no_worse_than_the_networks():
    model = CoherentDQN("MlpPolicy", "CartPole-v1", seed=0).learn(3000)
    networks = SimpleNamespace(_owner=model, predict_q=lambda states, level: model.predict_q(states, estimator="ensemble"))
    ours, theirs = (check_intervals(each, make_vec_env("CartPole-v1", 4, seed=1), 4) for each in (model, networks))
    assert ours.coverage > 0.85 and ours.error <= 1.1 * theirs.error


def test_the_models_normalization_applies_once_and_stays_as_it_was():
    env = VecNormalize(make_vec_env("Pendulum-v1", seed=0))
    model = CoherentDDPG("MlpPolicy", env, learning_starts=380, seed=0).learn(400)
    before = env.obs_rms.count
    env.seed(5)
    wrapped, bare = (check_intervals(model, each, 2) for each in (env, make_vec_env("Pendulum-v1", seed=5)))
    assert wrapped == bare and env.obs_rms.count == before and env.training


def test_bad_arguments_are_refused():
    with pytest.raises(ValueError, match="predict_q"):
        check_intervals(PPO("MlpPolicy", "CartPole-v1"), gym.make("CartPole-v1"))
    with pytest.raises(ValueError, match="n_episodes"):
        check_intervals(CoherentDQN("MlpPolicy", "CartPole-v1"), gym.make("CartPole-v1"), 1)


@given(st.lists(st.tuples(st.floats(-9, 9), st.sampled_from([0, 0.5, 0.99, 1])), min_size=1, max_size=40))
def test_discounted_sums_are_those_of_the_recursion(steps):
    expected = [0.0]
    for term, discount in reversed(steps):
        expected.append(term + discount * expected[-1])
    np.testing.assert_allclose(discounted_sums(*np.array(steps).T), expected[:0:-1], atol=1e-9)


def test_the_two_errors_are_those_of_the_return_and_of_q_lambda():
    rewards, values, taken, last = np.array([1.0, 2, 3]), np.array([5.0, 6, 7]), np.array([4.0, 6, 5]), 8
    found = return_errors(rewards, np.full(3, 0.5), np.array([1, 1, 0]), values, taken, np.array([6.0, 7, last]))
    plain, costs = 1 + 2 / 2 + 3 / 4 + last / 8 - 5, (5 - 4) + (6 - 6) / 2 + (7 - 5) / 4
    np.testing.assert_allclose([part[0] for part in found], [plain / (7 / 8), (plain + costs) / (7 / 8), 7 / 8])
