"""The solve against literal versions of its equations, and against counting where a task is finite."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from scipy.spatial.distance import cdist

from sb3_coherent_lktd.posterior.lstd import encoding, errors, kernel, solver
from sb3_coherent_lktd.posterior.lstd.basis import Basis
from sb3_coherent_lktd.posterior.lstd.regression import Regression
from sb3_coherent_lktd.posterior.lstd.steps import identify
from sb3_coherent_lktd.posterior.lstd.support import Support
from studies.known_tasks import Machine, NoisyRing, Thermostat

NAMES = "observations", "actions", "rewards", "next_observations", "terminations"


def steps_of(env, size):
    log = env.log(size, 0)
    rows = encoding.Rows(*(log[name].reshape(size, -1) if name in NAMES[:2] + NAMES[3:4] else log[name] for name in NAMES))
    return encoding.distinct_steps(rows, env.gamma, env.observation_space, env.action_space, None)[0], log


def literal_matern(first, second):
    distances = np.sqrt(3) * cdist(first, second)
    return (1 + distances) * np.exp(-distances)


def test_the_weights_are_those_of_the_equations():
    steps, _ = steps_of(Thermostat(), 60)
    scales = kernel.Scales(th.tensor([2.0]).double(), th.tensor([1.0]).double())
    basis = Basis.around(steps.states[steps.origins], steps.actions[:, 0], steps.counts(), scales, 12, False)

    def features(states):
        parts = (2 * states, basis.state_centres), (steps.actions[:, 0], basis.action_centres)
        return np.column_stack([np.prod([literal_matern(*part) for part in parts], 0), np.ones(60)])

    here, following = features(steps.states[steps.origins]), features(steps.states[steps.successors])
    prior = np.zeros((13, 13))
    prior[:12, :12] = literal_matern(*[basis.state_centres] * 2) * literal_matern(*[basis.action_centres] * 2)
    prior[:12, :12] += 1e-5 * np.eye(12)
    system, inverse_gram = here.T @ (here - 0.9 * following), np.linalg.inv(here.T @ here + 0.3 * prior)
    covariance = np.linalg.inv(system.T @ inverse_gram @ system + 0.3 * prior)
    gain, regression, sums = covariance @ system.T @ inverse_gram, Regression(basis, steps), here.T @ steps.rewards.numpy()
    for found, literal in zip(regression.solve(0.3), (gain @ sums, gain, inverse_gram, covariance), strict=True):
        np.testing.assert_allclose(found, literal, rtol=1e-4, atol=1e-6)
    np.testing.assert_allclose(regression.fit(regression.moments, 0.3), inverse_gram @ sums, rtol=1e-4, atol=1e-6)


def test_on_a_finite_task_it_is_value_iteration_on_the_counts_with_the_delta_methods_error():
    env = NoisyRing()
    steps, log = steps_of(env, 20_000)
    steps.allowed = th.ones(len(steps), 3, dtype=th.bool)
    solution = solver.solve(*solver.fit_basis(steps))
    pairs = 3 * log["observations"] + log["actions"]
    counts, first = np.bincount(pairs), np.unique(pairs, return_index=True)[1]
    following, q = log["next_observations"][first], np.zeros(24)
    for _ in range(300):
        q = np.bincount(pairs, log["rewards"]) / counts + 0.9 * q.reshape(8, 3).max(1)[following]
    moves = np.eye(24)[3 * following + q.reshape(8, 3).argmax(1)[following]]
    stds = np.sqrt(np.linalg.inv(np.eye(24) - 0.9 * moves) ** 2 @ (env.reward_std**2 / counts))
    points = steps.here(steps.step_of[first])
    np.testing.assert_allclose(solution.values[steps.step_of[first]], q, atol=0.1 * stds.min())
    _, features, probes = errors.draw_errors(solution, 4000)
    draws = solution.basis.features(points) @ features + solution.basis.probes(points) @ probes
    np.testing.assert_allclose(draws.std(1), stds, rtol=0.15)


def test_the_best_policy_of_a_table_may_not_take_a_pair_next_to_a_logged_one():
    steps, _ = steps_of(Machine(), 300)
    steps.allowed = th.ones(len(steps), 3, dtype=th.bool)
    tried = th.zeros(len(steps.states), 3).index_add_(0, steps.origins, steps.actions[:, 0]) > 0
    assert not tried.all() and (Support(steps, th.ones(1)).unseen_options(steps.states) == ~tried).all()


def test_the_probes_have_the_kernels_covariance():
    points, generator = th.randn(6, 3), th.Generator().manual_seed(0)
    frequencies, phases, sizes = kernel.fourier_features(3, 200_000, generator)
    waves = sizes * (points @ frequencies + phases).cos()
    np.testing.assert_allclose(waves @ waves.T, literal_matern(points, points), atol=0.02)


def test_a_coordinate_that_does_not_matter_gets_a_small_scale():
    states, actions = th.randn(150, 2).double(), th.rand(150, 1).double()
    scales = kernel.fit_scales(states, actions, (2 * states[:, 0]).sin() + 0.1 * th.randn(150), th.ones(150))
    assert scales.states[0] > 5 * scales.states[1]


def test_rows_are_one_step_only_if_all_of_their_columns_agree():
    numbers, first = identify({"a": np.array([[1.0, 2], [1, 2], [2, 1], [1, 2]])}, np.array([0, 0, 0, 1]))
    assert numbers.tolist() == [0, 0, 1, 2] and first.tolist() == [0, 2, 3]


def test_a_sample_keeps_a_rare_large_reward_and_the_mean():
    steps, _ = steps_of(Thermostat(), 20_000)
    steps.rewards[::5000] = -1e5
    few = steps.sample(1000)
    assert len(few) < 1200 and (few.rewards == -1e5).sum() == 4
    assert (few.rewards * few.weights).mean().item() == pytest.approx(steps.rewards.mean().item(), rel=0.1)


def test_options_of_several_dimensions_have_length_1():
    actions = encoding.embedded(np.array([[1, 0], [0, 2]]), spaces.MultiDiscrete([2, 3]))[:, 0]
    np.testing.assert_allclose(actions * np.sqrt(2), [[0, 1, 1, 0, 0], [1, 0, 0, 0, 1]], rtol=1e-6)
