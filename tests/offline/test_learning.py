"""What is learned from a log."""

import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces
from stable_baselines3 import DQN

from sb3_coherent_lktd import CoherentDDPG, CoherentDQN
from studies.known_tasks import Inventory, Thermostat, random_log
from tests.agents.helpers import make
from tests.helpers import ToyEnv, saved, toy_envs

ENV = Inventory(0.6)  # A short horizon needs few updates.
STATES = np.arange(ENV.states)


def test_an_action_that_was_never_logged_is_unsure_and_avoided():
    log = random_log(ENV, 2000, seed=0, actions=3)
    model = CoherentDQN.from_transitions(log, gamma=ENV.gamma, action_space=ENV.action_space, seed=0).learn_offline(800)
    q = model.predict_q(ENV.observe(STATES))
    widths = (q.upper - q.lower).mean(0)
    assert widths[3] > 1.3 * widths[:3].max() and model.ensemble_policy("lower").predict(ENV.observe(STATES))[0].max() < 3
    np.testing.assert_allclose(q.mean[:, :3], ENV.q_values()[:, :3], rtol=0.25)


@pytest.mark.parametrize("updates", [1, 600])
def test_with_costs_an_action_that_the_log_lacks_is_never_taken(updates):
    log = random_log(ENV, 500, seed=0, actions=3)
    model = CoherentDQN.from_transitions(log, action_space=ENV.action_space, seed=0).learn_offline(updates)
    assert model.predict(ENV.observe(STATES))[0].max() < 3


def test_a_noisy_rule_is_improved_and_every_way_to_act_gives_that_policy():
    usual, observations = (STATES < 8).astype(int), ENV.observe(STATES)
    log = ENV.log(4000, 0, lambda rng, at: np.where(rng.random(len(at)) < 0.4, rng.integers(4, size=len(at)), usual[at]))
    model = CoherentDQN.from_transitions(log, gamma=ENV.gamma, seed=0).learn_offline()
    actions = model.predict(observations)[0]
    ours, theirs = (ENV.q_values(np.eye(4)[policy])[STATES, policy].mean() for policy in (actions, usual))
    assert ours - theirs > 0.6 * (ENV.q_values().max(1).mean() - theirs) and 2000 <= model.num_timesteps < 6000
    for other in model, CoherentDQN.load(saved(model)), DQN.load(saved(model.to_plain())):
        np.testing.assert_array_equal(other.predict(observations)[0], actions)
    assert (model.predict(observations, action_masks=np.arange(4) != actions[:, None])[0] != actions).all()
    model.set_env(Inventory())
    online = model.learn(0).predict(observations, deterministic=True)[0]
    np.testing.assert_array_equal(online, actions)  # Online it starts as the safe policy.


def test_a_log_with_no_variety_gives_its_own_rule_back():
    log = ENV.log(2000, 0, lambda rng, at: (at < 8).astype(int))
    model = CoherentDQN.from_transitions(log, gamma=ENV.gamma, action_space=ENV.action_space, seed=0).learn_offline(600)
    assert (model.predict(log["observations"])[0] == log["actions"]).mean() > 0.98


@pytest.mark.parametrize("noise", [0, 0.5])
def test_box_actions_leave_the_logs_controller_only_where_it_has_varied(noise):
    env = Thermostat(0.8)
    log = env.log(2000, 0, lambda rng, at: rng.normal(-0.2 * at, noise).clip(-1, 1))
    log["actions"] = 250 * log["actions"] + 250
    model = CoherentDDPG.from_transitions(log, gamma=0.8, action_space=spaces.Box(0, 500, (1,)), seed=0).learn_offline(600)
    for other in model, CoherentDDPG.load(saved(model)), model.to_plain():
        gains = (other.predict([[-1.0], [1.0]], deterministic=True)[0][:, 0] / 250 - 1) * [1, -1]
        assert (gains > 0.6).all() if noise else gains == pytest.approx(0.2, abs=0.03)


@pytest.mark.parametrize("n_envs", [1, 2])
def test_steps_of_its_own_never_overwrite_a_log(n_envs):
    model = make(toy_envs(*[11] * n_envs, action_space=spaces.Discrete(3)), buffer_size=30, learning_starts=1000)
    log = random_log(ToyEnv(action_space=spaces.Discrete(3)), 50, seed=5)
    model.add_transitions(log)
    buffer = model.learn(200).replay_buffer
    assert buffer.size() * n_envs == 250 and {*log["observations"][:, 0]} <= {*buffer.observations[..., 0].flat}


def test_a_dataframes_columns_go_by_name():
    log = random_log(ToyEnv(action_space=spaces.Discrete(3)), 200, seed=0)
    frames = {key: pd.DataFrame(log[key], columns=[*"abc"]) for key in ("observations", "next_observations")}
    frames["next_observations"] = frames["next_observations"][[*"bca"]]
    model = CoherentDQN.load(saved(trained := CoherentDQN.from_transitions(log | frames, seed=0).learn_offline(20)))
    np.testing.assert_array_equal(trained.replay_buffer.next_observations[:200, 0], log["next_observations"])
    other = frames["observations"][[*"cab"]]
    np.testing.assert_array_equal(model.predict(other)[0], model.predict(log["observations"])[0])
    np.testing.assert_array_equal(model.predict_q(other).mean, model.predict_q(log["observations"]).mean)
    with pytest.raises(ValueError, match="no column `b`"):
        model.predict(other[[*"ca"]])
