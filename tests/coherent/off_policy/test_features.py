"""What the parents offer, and what bad input gets."""

import inspect

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.vec_env import VecNormalize

from tests.coherent.off_policy.helpers import make
from tests.helpers import Extractor, ToyEnv, saved, toy_envs, weights

IMAGE = spaces.Box(0, 255, (36, 36, 1), np.uint8)
SMALL_CNN = {"features_extractor_kwargs": {"features_dim": 8}}


@pytest.mark.parametrize(
    "arguments",
    [
        lambda: {"env": ToyEnv(IMAGE), "policy": "CnnPolicy", "policy_kwargs": SMALL_CNN | {"share_features_extractor": True}},
        lambda: {"env": ToyEnv(spaces.Dict(a=IMAGE, b=spaces.Discrete(3))), "policy": "MultiInputPolicy"},
        lambda: {"env": ToyEnv(action_space=spaces.Box(-2, 1, (1,))), "policy_kwargs": {"net_arch": []}},
        lambda: {
            "env": VecNormalize(toy_envs(3, 4, 5)),
            "n_steps": 3,
            "action_noise": NormalActionNoise(np.zeros(2), np.ones(2)),
        },
        lambda: {"policy_kwargs": {"features_extractor_class": Extractor, "net_arch": {"pi": [4], "qf": [6]}}},
        lambda: {"train_freq": (1, "episode"), "ent_coef": 0.1, "learning_rate": lambda left: np.float64(1e-3)},
        lambda: {
            "env": BitFlippingEnv(3, continuous=True, max_steps=3),
            "policy": "MultiInputPolicy",
            "replay_buffer_class": HerReplayBuffer,
            "learning_starts": 6,
        },
    ],
)
def test_it_trains_saves_and_converts(algo, arguments):
    model = make(algo, **{"buffer_size": 60} | arguments())
    start = model.actor.weight_log_std.clone()
    model.learn(12)
    assert (model.actor.weight_log_std != start).any()
    observation, plain = model.observation_space.sample(), model.to_plain()
    expected = model.predict(observation, deterministic=True)[0]
    for other in (algo.load(saved(model), model.env), plain.learn(0), algo.from_plain(plain)):
        np.testing.assert_array_equal(other.predict(observation, deterministic=True)[0], expected)
        assert type(other.replay_buffer) is type(model.replay_buffer)
        assert other.learn(12)._n_updates > model._n_updates


def test_it_learns_a_bandit(algo):
    model = make(algo, gamma=0, ent_coef=0.01, learning_rate=0.02, batch_size=32, policy_kwargs={"net_arch": [16]}, beta=0.5)
    assert (model.learn(100).predict(np.zeros(3), deterministic=True)[0] > 0.8).all()


def test_the_parents_arguments_come_first_with_their_defaults(algo):
    ours, stock = (list(inspect.signature(cls).parameters.values()) for cls in (algo, algo.plain_class))
    assert [(each.name, each.default) for each in ours[: len(stock)]] == [(each.name, each.default) for each in stock]
    assert all(each.kind is each.KEYWORD_ONLY for each in ours[len(stock) :])


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("beta", 1.5),
        ("weight_std_init", 0),
        ("action_std_init", "small"),
        ("learn_action_std", "maybe"),
        ("noise_lr_scale", -1),
        ("restart_on_update", 2),
        ("use_sde_at_warmup", True),
        ("sde_sample_freq", 4),
    ],
)
def test_a_wrong_value_is_refused_when_built_or_loaded(algo, name, value):
    with pytest.raises(ValueError, match=f"`{name}` must be .*{value!r}"):
        make(algo, **{name: value})
    with pytest.raises(ValueError, match=f"`{name}` must be"):
        algo.load(saved(make(algo)), **{name: value})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"policy_kwargs": {"log_std_init": -2}}, "`log_std_init`"),
        ({"policy_kwargs": {"use_expln": True}}, "`use_expln`"),
        ({"policy_kwargs": {"noise_lr_scale": 2}}, "Move it out"),
        ({"policy_kwargs": {"beta": 0.1}, "beta": 0.2}, "Give it once"),
        ({"env": "CartPole-v1"}, "`action_space` must be a Box"),
    ],
)
def test_what_cannot_work_is_refused_by_name(algo, arguments, message):
    with pytest.raises(ValueError, match=message):
        make(algo, **arguments)


@pytest.mark.parametrize(
    ("wrap", "cause"),
    [
        (lambda env: gym.wrappers.TransformReward(env, lambda reward: np.nan), "reward"),
        (lambda env: gym.wrappers.TransformReward(env, lambda reward: 1e30), "loss"),
        (lambda env: gym.wrappers.TransformObservation(env, lambda value: value * np.inf, None), "observation"),
    ],
)
def test_a_non_finite_value_stops_the_run_with_the_weights_unharmed(algo, wrap, cause):
    model = make(algo, wrap(ToyEnv()))
    before = weights(model)
    if cause == "loss":  # TQC's Huber loss has bounded gradients.
        model.critic_target.qf0[0].bias.data[0] = model.critic.qf0[0].bias.data[0] = th.nan
        before = weights(model)
    with pytest.raises(ValueError, match=f"Non-finite {cause}"):
        model.learn(5)
    th.testing.assert_close(weights(algo.load(saved(model))), before, equal_nan=True)
