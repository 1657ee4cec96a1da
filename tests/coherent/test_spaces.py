import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import SubprocVecEnv, VecNormalize
from torch import nn

from sb3_coherent_lktd.coherent.actions import to_env_action
from tests.helpers import Extractor, Rollouts, ToyEnv, make, saved, toy_envs

IMAGE = spaces.Box(0, 255, (36, 36, 3), np.uint8)


def assert_trains_and_predicts(model):
    before = {name: value.clone() for name, value in model.policy.named_parameters()}
    model.learn(2 * model.n_steps * model.n_envs)
    for name, value in model.policy.named_parameters():
        assert value.isfinite().all() and not th.equal(value, before[name]), name
    loaded = type(model).load(saved(model), device=model.device)
    obs = model.observation_space.sample()
    assert model.action_space.contains(loaded.predict(obs)[0])
    np.testing.assert_array_equal(loaded.predict(obs, deterministic=True)[0], model.predict(obs, deterministic=True)[0])


@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(np.float32([0, -3]), np.float32([1, 10])),
        spaces.Box(-1, 1, (2, 3)),
        spaces.Box(-1, 1, (1,), np.float64),
        spaces.Discrete(3),
        spaces.Discrete(3, start=-1),
        spaces.MultiDiscrete([2, 4]),
        spaces.MultiDiscrete([2, 4], start=[5, -2]),
        spaces.MultiBinary(3),
    ],
    ids=str,
)
def test_action_spaces(algo, space):
    assert_trains_and_predicts(make(algo, toy_envs(5, 9, action_space=space)))


@pytest.mark.parametrize(
    ("space", "action"),
    [
        (spaces.Discrete(5), 3),
        (spaces.MultiDiscrete([2, 3]), [0, 1]),
        (spaces.MultiDiscrete([3, 2], start=[10, -1]), [10, -1]),
        (spaces.MultiBinary(5), [1, 0, 0, 1, 1]),
    ],
)
def test_a_choice_is_the_gaussians_argmax_or_sign(space, action):
    assert to_env_action(th.tensor([[0.5, -1.0, -0.1, 2.0, 0.3]]), space).tolist() == [action]


def test_the_environment_gets_the_argmax_of_the_stored_gaussian(algo):
    env, record = ToyEnv(action_space=spaces.Discrete(4)), Rollouts()
    make(algo, env).learn(32, callback=record)
    assert record["gaussian_actions"][:, 0].argmax(1).tolist() == env.actions


@pytest.mark.parametrize(
    ("policy", "space"),
    [
        ("MlpPolicy", spaces.Discrete(4)),
        ("MlpPolicy", spaces.MultiDiscrete([2, 3])),
        ("MlpPolicy", spaces.MultiBinary(3)),
        ("MlpPolicy", spaces.Box(-1, 1, (2, 2), np.float64)),
        ("CnnPolicy", IMAGE),
        ("MultiInputPolicy", spaces.Dict(image=IMAGE, vector=spaces.Box(-1, 1, (2,)), choice=spaces.Discrete(3))),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_observation_spaces(algo, policy, space):
    model = make(algo, toy_envs(5, 9, observation_space=space), policy)
    assert any(isinstance(layer, nn.Conv2d) for layer in model.policy.modules()) == (policy != "MlpPolicy")
    assert_trains_and_predicts(model)


@pytest.mark.parametrize(
    ("policy_kwargs", "features"),
    [
        ({"net_arch": []}, 3),
        ({"net_arch": {"pi": [6], "vf": [9, 9]}}, 6),
        ({"net_arch": [], "features_extractor_class": Extractor}, 7),
        ({"features_extractor_class": Extractor, "share_features_extractor": False}, 5),
    ],
)
def test_networks(algo, policy_kwargs, features):
    model = make(algo, policy_kwargs=policy_kwargs)
    assert model.policy.weight_log_std.shape == (2, features + 1)
    assert_trains_and_predicts(model)


def test_subprocesses_and_normalization(algo):
    env = VecNormalize(make_vec_env("Pendulum-v1", 2, vec_env_cls=SubprocVecEnv))
    try:
        assert_trains_and_predicts(make(algo, env))
    finally:
        env.close()


@pytest.mark.parametrize("beta", [0.0, 0.01])
def test_huge_observations_through_relu(algo, beta):
    model = make(
        algo, ToyEnv(scale=1e4, length=100), beta=beta, policy_kwargs={"net_arch": [64, 64], "activation_fn": nn.ReLU}
    )
    record = Rollouts()
    model.learn(96, callback=record)
    assert record["log_probs"].isfinite().all()
    assert all(np.isfinite(value) for value in record.logs[-1].values())
    assert model.policy.weight_log_std.isfinite().all()


@pytest.mark.skipif(not th.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("space", [spaces.Box(-1, 1, (2,)), spaces.MultiDiscrete([2, 3])], ids=str)
def test_cuda(algo, space):
    assert_trains_and_predicts(
        make(algo, toy_envs(5, 9, observation_space=IMAGE, action_space=space), "CnnPolicy", device="cuda")
    )
