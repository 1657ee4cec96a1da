"""Starting from a controller, or from a log."""

import importlib
import sys
import threading
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import DQN, PPO, HerReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv, IdentityEnv
from stable_baselines3.common.vec_env import VecNormalize

from sb3_coherent_lktd import CoherentDDPG, CoherentDQN
from sb3_coherent_lktd.agents.config import DQNConfig
from sb3_coherent_lktd.agents.trust import Trust
from studies.known_tasks import Thermostat, record
from tests.agents.helpers import Masked
from tests.agents.test_structured_actions import OBSERVATIONS, SPACES, Strict, WithMasks, columns
from tests.helpers import ToyEnv, saved

QUICK = {"learning_starts": 30, "batch_size": 32, "seed": 0, "policy_kwargs": {"net_arch": [16]}}
RULES = {
    "box": (CoherentDDPG, spaces.Box(0, 4, (2,)), lambda state: np.float32([4 * (state[0] > 0), 2 + state[1]])),
    "integers": (CoherentDDPG, SPACES["integers"], lambda state: np.array([[70, 3 * (state[0] > 0)]])),
    "dict": (CoherentDDPG, SPACES["dict"], lambda state: {"burner": 2 + (state[0] > 0), "level": [20 + 9 * state[1]]}),
    "discrete": (CoherentDQN, spaces.Discrete(3), lambda state: 2 * int(state[0] > 0)),
    "choices": (CoherentDQN, SPACES["choices"], lambda state: {"a": 1, "b": state[:2] > 0}),
}


@pytest.mark.parametrize(("cls", "space", "rule"), RULES.values(), ids=RULES)
def test_it_acts_as_the_controller_from_the_first_step_and_after_loading(cls, space, rule):
    model = cls.from_controller(rule, env := Strict(action_space=space), **QUICK)
    expected = columns(space, [*map(rule, OBSERVATIONS)])
    assert space.contains(model.predict(OBSERVATIONS[0], deterministic=True)[0])
    np.testing.assert_allclose(columns(space, model.predict(OBSERVATIONS, deterministic=True)[0]), expected, atol=1e-4)
    taken, seen = columns(space, model.learn(100) and env.actions), model.replay_buffer.observations[:100, 0]
    misses = np.abs(taken - columns(space, [*map(rule, seen)])) / np.ptp(
        columns(space, [space.sample() for _ in range(99)]), 0
    )
    assert misses.mean() < 0.08
    for each in model, cls.load(saved(model)):
        np.testing.assert_allclose(columns(space, each.predict(OBSERVATIONS, deterministic=True)[0]), expected, atol=0.05)


def test_a_model_is_a_controller_and_keeps_its_own_normalization():
    teacher = PPO("MlpPolicy", normalized := VecNormalize(make_vec_env("Pendulum-v1", seed=0)), n_steps=64, seed=0).learn(64)
    model = CoherentDDPG.from_controller(teacher, "Pendulum-v1", **QUICK).learn(20)
    expected = teacher.predict(normalized.normalize_obs(OBSERVATIONS), deterministic=True)[0]
    for each in model, CoherentDDPG.load(saved(model)):
        np.testing.assert_allclose(each.predict(OBSERVATIONS)[0], expected, atol=1e-5)


def test_the_controller_sees_observations_as_the_environment_gives_them():
    seen, env = [], VecNormalize(make_vec_env(lambda: ToyEnv(spaces.Box(100, 101, (3,))), 2))
    CoherentDDPG.from_controller(lambda state: seen.append(state) or [9, -9], env, **QUICK).learn(40)
    assert 99.9 < np.min(seen) < np.max(seen) < 101.1
    images = ToyEnv(spaces.Box(0, 255, (36, 40, 3), np.uint8), spaces.Discrete(2))
    CoherentDQN.from_controller(lambda image: seen.append(image) or 1, images, buffer_size=10).learn(2)
    assert seen[-1].shape == (36, 40, 3)


@pytest.mark.parametrize(
    ("cls", "env", "action"),
    [(CoherentDQN, Masked(), 2), (CoherentDDPG, WithMasks(action_space=SPACES["dict"]), {"burner": 2, "level": [9]})],
)
def test_a_forbidden_choice_of_the_controllers_is_not_taken(cls, env, action):
    assert cls.from_controller(lambda _: action, env, **QUICK).learn(80).num_timesteps == 80  # The environments assert it.


@pytest.mark.parametrize("from_log", [False, True])
def test_it_holds_a_weak_controllers_return_and_then_improves(from_log):
    env, states, config = Thermostat(), np.linspace(-1, 1, 9)[:, None], {"settling_updates": 200, "radius_steps": 300}
    arguments = {"gamma": 0.8, "seed": 0, "config": config}
    if from_log:
        log = env.log(1000, 0, lambda rng, x: rng.normal(-0.2 * x, 0.05).clip(-1, 1))
        model = CoherentDDPG.from_transitions(log, action_space=env.action_space, **arguments).learn_offline(300)
        model.set_env(env)
    else:
        model = CoherentDDPG.from_controller(lambda x: -0.2 * x, env, learning_starts=300, **arguments)
    buffer = model.learn(400).replay_buffer
    last = slice(buffer.pos - 400, buffer.pos)
    assert np.std(buffer.actions[last] + 0.2 * buffer.observations[last]) < 0.1
    slope = np.polyfit(states[:, 0], model.learn(2400, reset_num_timesteps=False).predict(states)[0][:, 0], 1)[0]
    assert slope < -0.4


@pytest.mark.parametrize("distance", [0, 0.1, 0.4])
def test_training_tries_the_whole_departure_and_predict_only_as_much_as_the_critics_agree_on(distance):
    model = CoherentDDPG.from_controller(lambda _: [0.2, -0.1], ToyEnv(), **QUICK).learn(200)
    model.config.update({"least_noise": 1e-9, "calm_noise": 0, "convincing_lead": 0})
    model.actor.network.layers()[-1][0].data.normal_(0, 0.1)
    model.policy.actor_learner.anchor.distance = distance
    states = model.replay_buffer.observations[:200, 0]
    taught, tried, latest = np.tile([0.2, -0.1], (200, 1)), model.predict(states)[0], model.predict(model._last_obs)[0]
    ours, theirs = (model._action_values(th.tensor(states), th.tensor(each).float()) for each in (tried, taught))
    scores = (ours - theirs).mean(0) / (ours - theirs).std(0, ddof=1)
    model.config.convincing_lead = lead = float(scores.max() / 2)
    assert scores.min() < 0 < lead
    shares = 1 - (1 - distance / 0.4) * (1 - np.clip(scores / lead, 0, 1))
    np.testing.assert_allclose(model.predict(states)[0], taught + shares[:, None] * (tried - taught), atol=1e-3)
    model.config.convincing_lead = 1e6
    np.testing.assert_allclose(model._sample_action(0)[0], latest, atol=1e-5)


def test_a_choice_is_left_where_another_is_clearly_better():
    config = {"settling_updates": 100, "first_trials": 0.3}
    model = CoherentDQN.from_controller(lambda _: 0, Masked(), gamma=0.5, learning_starts=100, config=config, seed=0)
    assert model.learn(400).predict(0, deterministic=True)[0] == 0
    assert model.learn(800, reset_num_timesteps=False).predict(0, deterministic=True)[0] == 2


@pytest.mark.parametrize(("later", "factor"), [(9.0, np.exp(0.15)), (8.0, np.exp(0.15 - 0.5**0.5)), (30.0, np.exp(1.5))])
def test_an_episodes_return_beside_the_teachers_scales_the_radius(later, factor):
    config, trust = DQNConfig(radius_steps=2), Trust(0.2)
    for total, trust.updates in (8.0, 0), (10.0, 500), (later, 501):
        for is_last in False, True:
            trust.record(np.array([not is_last]), np.array([total / 2]), np.array([is_last]), config)
    assert trust.radius == pytest.approx(0.2 * factor, rel=3e-3)
    assert trust.trial_chance(config) == pytest.approx(0.02 * factor, rel=3e-3)
    assert trust.required_lead(config) == pytest.approx((0.2 * factor) ** -0.5, rel=3e-3)


@pytest.mark.parametrize("does_lose", [False, True])
def test_trials_of_other_choices_grow_common_only_if_they_do_not_lose(does_lose):
    """The members learn nothing here, so their trials are arbitrary actions, and the policy stays the controller's."""
    config = {"settling_updates": 10, "radius_steps": 20, "critic_gain": 1e-9, "gain_rate": 0, "takeover_lead": 1e6}
    config |= {"prior_damping": 1e6, "shrink_interval": 0}
    env = gym.wrappers.TransformReward(IdentityEnv(4, ep_length=20), lambda reward: reward if does_lose else 1.0)
    model = CoherentDQN.from_controller(lambda state: state, env, config=config, **QUICK).learn(800)
    share = np.mean(model.replay_buffer.actions[500:800] != model.replay_buffer.observations[500:800])
    assert share < 0.04 if does_lose else share > 0.15
    assert CoherentDQN.load(saved(model))._trust == model._trust


def test_with_vec_normalize_whole_numbers_stay_whole_and_a_loaded_model_needs_no_environment():
    env = VecNormalize(make_vec_env(lambda: ToyEnv(spaces.Box(0, 50, (2,), np.int64), spaces.Box(0, 50, (2,))), seed=0))
    model = CoherentDDPG.from_controller(lambda state: state * (state % 2), env, **QUICK).learn(25)
    states = np.arange(20, 30).reshape(5, 2)
    for each in model, CoherentDDPG.load(saved(CoherentDDPG.load(saved(model)))):
        np.testing.assert_allclose(each.predict(env.normalize_obs(states))[0], states * (states % 2), atol=1e-4)


def test_predict_q_values_the_policy_that_acts():
    """The reward is the mean of the action, and the untrained actor's is about 0."""
    model = CoherentDDPG.from_controller(SimpleNamespace(predict=lambda _: [0.8, 0.8]), ToyEnv(), gamma=0.5, seed=0).learn(300)
    q = model.predict_q(OBSERVATIONS)
    assert (q.lower < 1.6).all() and (q.upper > 1.6).all() and (q.lower > 0.8).all()
    with pytest.warns(UserWarning, match="networks alone"):
        model.to_plain()


def test_a_controller_whose_module_is_gone_is_refused_and_not_lost(tmp_path, monkeypatch):
    (tmp_path / "my_rule.py").write_text("def rule(state):\n    return [0.5, 0]")
    monkeypatch.syspath_prepend(tmp_path)
    file = saved(CoherentDDPG.from_controller(importlib.import_module("my_rule").rule, ToyEnv(), **QUICK))
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "my_rule", None)
        loaded = CoherentDDPG.load(file)
        with pytest.raises(ValueError, match=r"my_rule.*model.teacher = None"):
            loaded.predict(OBSERVATIONS)
        file = saved(loaded)
    np.testing.assert_allclose(CoherentDDPG.load(file).predict(OBSERVATIONS[0])[0], [0.5, 0], atol=1e-6)


def test_new_weights_neither_begin_nor_end_a_takeover():
    taught, plain = (
        CoherentDDPG.from_controller(lambda _: [0.5, 0], ToyEnv(), **QUICK),
        CoherentDDPG("MlpPolicy", ToyEnv(), **QUICK),
    )
    first, second = saved(taught), saved(plain)
    taught.set_parameters(second)
    plain.set_parameters(first)
    assert (
        taught.predict(OBSERVATIONS[0])[0] == pytest.approx([0.5, 0], abs=1e-6) and plain.policy.actor_learner.anchor is None
    )


def test_weights_bring_their_takeovers_progress_and_others_start_it_again():
    def taught():
        config = {"settling_updates": 10, "radius_steps": 20, "distance_rate": 0.05}
        return CoherentDDPG.from_controller(lambda _: [-0.5, -0.5], ToyEnv(), gamma=0.5, config=config, **QUICK)

    trained, model = taught().learn(400), taught()
    model.set_parameters(saved(trained))
    assert model._trust == trained._trust
    assert model.learn(40).predict(OBSERVATIONS)[0].mean() > 0.3  # The reward is the mean of the action.
    model.policy.load_state_dict(CoherentDDPG("MlpPolicy", ToyEnv(), **QUICK).policy.state_dict())
    np.testing.assert_allclose(model.predict(OBSERVATIONS)[0], -0.5, atol=1e-6)
    assert model.learn(4).policy.predict(OBSERVATIONS)[0].mean() == pytest.approx(-0.5, abs=0.1)


def test_a_dataset_alone_gives_no_safe_policy_to_follow():
    env = ToyEnv(action_space=spaces.Discrete(3))
    model = CoherentDQN.from_controller(lambda _: 2, env, **QUICK).learn(40)
    model.teacher = None
    model.add_transitions(record(env, lambda _: 0, 50, 0))
    states = np.random.default_rng(0).uniform(-1, 1, (100, 3))
    np.testing.assert_array_equal(model.predict(states)[0], model.policy.predict(states, deterministic=True)[0])


def test_a_controller_that_was_trained_with_her_loads_with_the_model():
    env = BitFlippingEnv(4, max_steps=4)
    teacher = DQN("MultiInputPolicy", env, replay_buffer_class=HerReplayBuffer, buffer_size=100, seed=0)
    loaded = CoherentDQN.load(saved(CoherentDQN.from_controller(teacher, env, buffer_size=100, **QUICK)))
    states = [env.reset(seed=seed)[0] for seed in range(8)]
    assert [loaded.predict(each)[0] for each in states] == [teacher.predict(each, deterministic=True)[0] for each in states]


def test_a_model_that_has_acted_without_ending_an_episode_keeps_its_own_policy():
    env = ToyEnv(length=10**6)
    model = CoherentDDPG.load(saved(CoherentDDPG("MlpPolicy", env, **QUICK).learn(40)), env)
    model.add_transitions(record(ToyEnv(), lambda _: np.float32([0, 0]), 50, 0))
    assert not model._log_trainer().is_safe and not model.learn(2).is_taking_over


def test_offline_updates_do_not_move_a_model_from_a_controller_whose_returns_are_unknown():
    model = CoherentDDPG.from_controller(lambda _: [0.1, 0.1], env := ToyEnv(), config={"settling_updates": 5}, **QUICK)
    model.add_transitions(record(env, lambda _: env.action_space.sample(), 50, 0))
    np.testing.assert_allclose(model.learn_offline(30).predict(OBSERVATIONS)[0], 0.1, atol=1e-5)


@pytest.mark.parametrize(("cls", "space", "rule"), [RULES["box"], RULES["discrete"]])
def test_a_call_of_learn_that_fails_begins_no_takeover(cls, space, rule):
    model = cls.from_transitions(record(ToyEnv(action_space=space), rule, 50, 0), action_space=space, **QUICK).learn_offline(2)
    with pytest.raises((AssertionError, ValueError)):
        model.learn(10)
    assert not model.is_taking_over and model._has_safe_policy()


def test_epsilon_is_off_in_a_takeover():
    with pytest.warns(UserWarning, match="exploration_"):
        model = CoherentDQN.from_controller(lambda _: 1, IdentityEnv(3), exploration_final_eps=1.0, **QUICK)
    assert (model.learn(10).predict(np.zeros(50, int))[0] == 1).all()


def test_a_controller_that_cannot_be_pickled_does_not_stop_a_save():
    lock = threading.Lock()
    model = CoherentDDPG.from_controller(lambda _: lock and [0.5, 0], ToyEnv(), **QUICK).learn(40)
    with pytest.warns(UserWarning, match="without its controller"):
        loaded = CoherentDDPG.load(saved(model))
    np.testing.assert_allclose(loaded.predict(OBSERVATIONS)[0], [[0.5, 0]] * 6, atol=0.15)


@pytest.mark.parametrize(
    ("controller", "message"), [(3, "`controller`"), (lambda _: [0, 0, 0], "controller's"), (lambda _: 7, "row 0")]
)
def test_a_wrong_controller_is_named(controller, message):
    with pytest.raises(ValueError, match=message):
        CoherentDQN.from_controller(controller, gym.make("CartPole-v1")).learn(1)
