import subprocess
import sys

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import A2C, PPO
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import VecNormalize

from sb3_coherent_lktd import CoherentA2C, CoherentActorCriticPolicy, CoherentPPO
from sb3_coherent_lktd.coherent.buffers import CoherentRolloutBuffer
from tests.helpers import Call, ToyEnv, make, saved, toy_envs, weights

IMAGE = spaces.Box(0, 255, (36, 36, 3), np.uint8)


def assert_same_actions_and_values(first, second):
    for _ in range(10):
        obs = first.observation_space.sample()
        np.testing.assert_array_equal(first.predict(obs, deterministic=True)[0], second.predict(obs, deterministic=True)[0])
        tensor = first.policy.obs_to_tensor(obs)[0]
        assert th.equal(first.policy.predict_values(tensor), second.policy.predict_values(tensor))


@pytest.mark.parametrize(
    ("policy", "observations", "actions"),
    [
        ("MlpPolicy", None, spaces.Box(-1, 1, (2, 2))),
        ("MlpPolicy", None, spaces.MultiDiscrete([2, 3])),
        ("MultiInputPolicy", spaces.Dict(position=spaces.Box(-1, 1, (2,))), spaces.MultiBinary(3)),
        ("CnnPolicy", IMAGE, spaces.Discrete(3)),
    ],
)
def test_there_and_back(algo, policy, observations, actions):
    plain = make(algo.plain_class, ToyEnv(observations, actions), policy, gamma=0.8, learning_rate=0.002).learn(32)
    before = weights(plain)
    model = algo.from_plain(plain, toy_envs(5, 7, observation_space=observations, action_space=actions), beta=0.3)
    assert (type(model), model.gamma, model.n_envs, model.policy.beta, model.num_timesteps) == (algo, 0.8, 2, 0.3, 32)
    assert_same_actions_and_values(plain, model)
    assert th.equal(weights(model.to_plain()), before)

    back = model.learn(32).to_plain()
    assert (type(back), type(back.policy), back.gamma) == (algo.plain_class, type(plain.policy), 0.8)
    assert_same_actions_and_values(model, back)
    trained = weights(model)
    back.learn(32)
    assert th.equal(weights(model), trained) and th.equal(weights(plain), before)


def test_the_plain_model_loads_without_this_package(algo, tmp_path):
    model = make(algo, "Pendulum-v1", policy_kwargs={"beta": 0.5}).learn(16)
    algo.load(saved(model)).to_plain().save(tmp_path / "plain")
    name = algo.plain_class.__name__
    program = f"""
import sys, gymnasium
sys.modules["sb3_coherent_lktd"] = None
from stable_baselines3 import {name}
model = {name}.load("plain", gymnasium.make("Pendulum-v1"), device="cpu")
print(model.predict([1.0, 0.0, 0.5], deterministic=True)[0].item())
model.learn(16)
"""
    result = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert float(result.stdout) == pytest.approx(model.predict([1.0, 0.0, 0.5], deterministic=True)[0].item())


def test_the_coherent_noise_follows_the_trained_action_noise(algo):
    plain = make(algo.plain_class, policy_kwargs={"log_std_init": 1})
    plain.policy.log_std.data = th.tensor([-3.0, -1.0])
    policy = algo.from_plain(plain).policy
    assert policy.log_std.tolist() == [-3, -1]
    th.testing.assert_close(policy.weight_log_std[0] + 2, policy.weight_log_std[1])
    policy = algo.from_plain(plain, action_std_init=0.5, weight_std_init=0.1).policy
    assert (policy.log_std.exp().mean().item(), policy.weight_log_std.exp().mean().item()) == pytest.approx((0.5, 0.1))


@pytest.mark.parametrize("noise", [{"action_std_init": np.exp(-2)}, {"log_std_init": -2 - np.log(0.8)}])
def test_changes_are_merged_with_the_models_own_settings(algo, noise):
    plain = make(algo.plain_class, stats_window_size=7, policy_kwargs={"activation_fn": th.nn.ReLU, "log_std_init": 1})
    model = algo.from_plain(plain, policy_kwargs={"beta": 0.1, **noise})
    assert (model.beta, model._stats_window_size, model.policy.log_std.tolist()) == (0.1, 7, [-2, -2])
    assert_same_actions_and_values(plain, model)
    assert model.to_plain(policy_kwargs={"log_std_init": -1}).policy.log_std.tolist() == [-1, -1]


@pytest.mark.parametrize(
    ("before", "changes", "optimizer", "eps"),
    [
        ({"use_rms_prop": False}, {}, th.optim.Adam, 1e-5),
        ({"rms_prop_eps": 0.2}, {}, th.optim.RMSprop, 0.2),
        ({}, {"use_rms_prop": False}, th.optim.Adam, 1e-5),
        ({}, {"rms_prop_eps": 0.1}, th.optim.RMSprop, 0.1),
    ],
)
def test_a2c_keeps_its_optimizer_unless_told_otherwise(before, changes, optimizer, eps):
    result = CoherentA2C.from_plain(make(A2C, **before), **changes).policy.optimizer
    assert (type(result), result.defaults["eps"]) == (optimizer, eps)


def test_losing_the_normalization_gets_a_warning(algo):
    with pytest.warns(UserWarning, match="VecNormalize"):
        algo.from_plain(make(algo.plain_class, VecNormalize(toy_envs(5))), ToyEnv())


def test_a_custom_coherent_buffer_stays_behind(algo):
    custom = type("Custom", (CoherentRolloutBuffer,), {})
    assert not isinstance(make(algo, rollout_buffer_class=custom).to_plain().learn(16).rollout_buffer, CoherentRolloutBuffer)


def test_a_gsde_model_converts(algo):
    plain = make(algo.plain_class, use_sde=True, sde_sample_freq=4, policy_kwargs={"log_std_init": -9, "use_expln": True})
    model = algo.from_plain(plain.learn(16))
    assert_same_actions_and_values(plain, model)
    assert th.equal(model.policy.log_std, make(algo).policy.log_std)


def test_exporting_from_a_callback_leaves_the_run_unchanged(algo):
    exported = make(algo).learn(48, callback=Call(end=lambda callback: callback.model.to_plain()))
    assert th.equal(weights(exported), weights(make(algo).learn(48)))


def test_a_custom_policy_needs_its_other_form():
    class Custom(CoherentActorCriticPolicy):
        pass

    model = make(CoherentPPO, policy=Custom)
    with pytest.raises(ValueError, match=r"Custom is a custom policy.*`policy`"):
        model.to_plain()
    assert_same_actions_and_values(model, model.to_plain(policy=ActorCriticPolicy))


@pytest.mark.parametrize(
    ("plain", "env", "message"),
    [
        (lambda: make(A2C), None, "must be a stock PPO, but got a A2C"),
        (lambda: make(CoherentPPO), None, "must be a stock PPO"),
        (lambda: make(PPO), "Pendulum-v1", "Observation spaces do not match"),
        (lambda: make(PPO, use_sde=True, policy_kwargs={"squash_output": True}), None, "squash_output"),
        (lambda: make(PPO, ToyEnv(action_space=spaces.Discrete(2, start=1))), None, "`start`"),
    ],
)
def test_what_cannot_be_converted_is_refused(plain, env, message):
    with pytest.raises(ValueError, match=message):
        CoherentPPO.from_plain(plain(), env)
