import copy

import gymnasium as gym
import numpy as np
import pytest
import torch as th
import yaml
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_coherent_lktd import LKTDSARSA
from tests.helpers import Call, ToyEnv, saved, weights
from tests.lktd.helpers import discrete_env, make

WRONG = {
    "learning_rate": -1,
    "max_grad_norm": 0,
    "temperature": -1,
    "prior_std": 0,
    "td_error_std": np.nan,
    "method": "adam",
    "alpha": 0,
    "inner_steps": 0,
    "inner_decay": "fast",
    "population": "all",
    "semi_gradient": "maybe",
    "action_inverse_temperature": -2,
    "init_from_prior": 3,
    "optimizer_class": "Adamant",
}


@pytest.mark.parametrize(("name", "value"), WRONG.items())
def test_a_wrong_value_is_refused_when_built_or_loaded(algo, name, value):
    with pytest.raises(ValueError, match=f"`{name}` must be .*{value}"):
        make(algo, **{name: value})
    with pytest.raises(ValueError, match=f"`{name}` must be .*{value}"):
        algo.load(saved(make(algo)), **{name: value})


def test_yaml_as_users_type_it_gives_the_same_run(algo):
    typed = "{temperature: 1e-3, method: Augmented, inner_steps: 2e0, population: None, action_inverse_temperature: None}"
    clean = {"temperature": 0.001, "method": "augmented", "inner_steps": 2}
    assert weights(make(algo, **yaml.safe_load(typed)).learn(20)).equal(weights(make(algo, **clean).learn(20)))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"temperature": 1, "policy_kwargs": {"optimizer_kwargs": {"temperature": 2}}}, "`temperature` is 1.0 .* but 2.0"),
        ({"optimizer_class": "LKTD", "policy_kwargs": {"optimizer_class": th.optim.Adam}}, "`optimizer_class` is .* once"),
        ({"policy_kwargs": {"temperature": 1}}, "`temperature` .* out of `policy_kwargs`"),
        ({"policy_kwargs": {"optimizer_kwargs": {"semi_gradient": False}}}, "`semi_gradient` .* out of `policy_kwargs`"),
        ({"policy_kwargs": {"optimizer_kwargs": {"loss_scale": 2}}}, "`loss_scale` must be left out"),
        ({"policy": ActorCriticPolicy}, "`policy` must be"),
        ({"env": ToyEnv()}, "`action_space` must be Discrete.*Box"),
        ({"env": ToyEnv(action_space=spaces.Discrete(2, start=1))}, "start at 0"),
    ],
)
def test_what_cannot_work_is_refused_by_name(algo, arguments, message):
    with pytest.raises(ValueError, match=message):
        make(algo, **arguments)


def test_sarsa_refuses_her():
    with pytest.raises(ValueError, match=r"`replay_buffer_class` .* old goal"):
        make(LKTDSARSA, BitFlippingEnv(3), "MultiInputPolicy", replay_buffer_class=HerReplayBuffer)


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ({"optimizer_class": "adam", "temperature": 1}, "temperature"),
        ({"inner_steps": 3}, "inner_steps"),
        ({"semi_gradient": False, "target_update_interval": 77}, "target_update_interval"),
    ],
)
def test_an_argument_with_no_effect_is_named(algo, arguments, name):
    with pytest.warns(match=f"`{name}`: no effect"):
        make(algo, **arguments)


def test_one_value_may_be_given_twice_and_the_callers_dict_is_left_alone(algo):
    given = {"net_arch": [], "optimizer_kwargs": {"temperature": "1e-2"}}
    original = copy.deepcopy(given)
    assert algo("MlpPolicy", discrete_env(), temperature=0.01, policy_kwargs=given).temperature == 0.01 and given == original


class Faulty(gym.Wrapper):
    def __init__(self, at, observation=0.0, reward=0.0):
        super().__init__(discrete_env(length=11))
        self.at, self.observation, self.reward = at, observation, reward

    def step(self, action):
        observation, reward, *rest = super().step(action)
        faulty = len(self.env.actions) == self.at
        return (observation + self.observation, reward + self.reward, *rest) if faulty else (observation, reward, *rest)


@pytest.mark.parametrize("optimizer", ["LKTD", "Adam"])
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"at": 20, "observation": np.nan}, "observation"),
        ({"at": 22, "observation": np.inf}, "observation"),  # the last of an episode
        ({"at": 20, "reward": -np.inf}, "reward"),
        ({"at": 20, "reward": 1e38}, "loss"),
    ],
)
def test_a_non_finite_value_stops_the_run_at_the_last_good_step(algo, optimizer, fault, cause):
    model, seen = make(algo, Faulty(**fault), optimizer_class=optimizer, batch_size=128), []
    with pytest.raises(ValueError, match=f"Non-finite {cause}"):
        model.learn(40, Call(step=lambda callback: seen.append(weights(callback.model))))
    assert len(seen) == fault["at"] and weights(algo.load(saved(model))).equal(seen[-1])
