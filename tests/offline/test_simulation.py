"""The second estimate of `evaluate_offline`, from a learned model of the task."""

import gymnasium as gym
import numpy as np
import pytest

from sb3_coherent_lktd import PosteriorWarning, evaluate_offline
from sb3_coherent_lktd.offline import evaluation
from sb3_coherent_lktd.offline.policy_value import Normal, combine
from sb3_coherent_lktd.offline.simulation import Rollouts
from studies.known_tasks import record
from studies.real_tasks import controller, returns


def test_a_policy_that_drifts_out_of_the_data_by_small_steps_shows_no_gain():
    """It pushes along the motion, as the log often does, and so spins the pendulum ever faster."""
    env, endless = gym.make("Pendulum-v1"), gym.make("Pendulum-v1", max_episode_steps=400)
    log = record(env, controller("Pendulum-v1", env.action_space, noise=0.3), 4000, 0)

    def spin(states):
        return 0.6 * np.sign(states[..., 2:])

    with pytest.warns(PosteriorWarning, match="has not seen"):
        value = evaluate_offline(spin, log, gamma=0.99, baseline="log", action_space=env.action_space)
    assert value.lower < returns(endless, spin, 20, 0.99).mean() < value.upper and value.gain.mean < 0
    assert value.gain.mean == pytest.approx(value.mean - value.baseline.mean)


@pytest.mark.filterwarnings("ignore::sb3_coherent_lktd.PosteriorWarning")
def test_an_impossible_estimate_of_the_datasets_return_is_not_held_against_the_simulation(monkeypatch):
    """No return on CartPole exceeds 100, so an estimate of 1,000 says no more against the simulation than one of 100."""
    env, controls = gym.make("CartPole-v1"), []
    monkeypatch.setattr(evaluation, "_normal", lambda *_: Normal(1000.0, 1e4))
    monkeypatch.setattr(evaluation, "combine", lambda *given: controls.append(given[3]) or combine(*given))
    log, act = (
        record(env, controller("CartPole-v1", env.action_space, 0.4, 0.1), 600, 0),
        controller("CartPole-v1", env.action_space, 2),
    )
    evaluate_offline(lambda states: np.array([*map(act, states)]), log, gamma=0.99, baseline="log")
    assert controls == [pytest.approx(100)]


def test_two_estimates_that_agree_narrow_the_interval_and_two_that_do_not_widen_it():
    members = np.array([-2, -1, 0, 1, 2])[:, None] * np.ones(64) / 1.5 / np.sqrt(2.5)
    clone = Rollouts(np.full((5, 64), 10.0), 0.0)

    def found(simulated):
        return combine([Normal(20, 1)], [Rollouts(simulated + members, 0.0)], clone, 10.0, 64)[0][0]

    assert found(20) == pytest.approx((20, 0.5**0.5))
    mean, std = found(10)
    assert mean == pytest.approx(15) and mean - 1.96 * std < 10
