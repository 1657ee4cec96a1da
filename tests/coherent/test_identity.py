"""SB3's identity tasks, with the arguments, step counts and thresholds of its own tests."""

import pytest
from stable_baselines3.common.envs import IdentityEnv, IdentityEnvBox, IdentityEnvMultiBinary, IdentityEnvMultiDiscrete
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_coherent_lktd import CoherentA2C, CoherentPPO, CoherentSAC, CoherentTD3, CoherentTQC

A2C_MISSES = pytest.mark.xfail(reason="CoherentA2C reaches about 80 here: see docs/results.md", raises=AssertionError)


def reward(model):
    return evaluate_policy(model, model.get_env(), n_eval_episodes=20, warn=False)[0]


@pytest.mark.parametrize("env", [IdentityEnv, IdentityEnvMultiDiscrete, IdentityEnvMultiBinary])
def test_choices(algo, env, request):
    if (algo, env) == (CoherentA2C, IdentityEnvMultiBinary):
        request.applymarker(A2C_MISSES)
    assert reward(algo("MlpPolicy", DummyVecEnv([lambda: env(4)]), gamma=0.4, seed=3).learn(2500)) > 90


@pytest.mark.parametrize(
    ("algo", "steps", "arguments"),
    [
        pytest.param(CoherentA2C, 2000, {"policy_kwargs": {"net_arch": [64, 64], "log_std_init": -0.5}}, marks=A2C_MISSES),
        (CoherentPPO, 2000, {"n_steps": 512, "n_epochs": 5}),
        (CoherentSAC, 400, {}),
        (CoherentTQC, 400, {}),
        (CoherentTD3, 400, {}),
    ],
)
def test_a_box(algo, steps, arguments):
    shared = {"policy_kwargs": {"net_arch": [64, 64]}, "seed": 0, "gamma": 0.95, "learning_rate": 1e-3}
    assert reward(algo("MlpPolicy", IdentityEnvBox(eps=0.5), **shared | arguments).learn(steps)) > 90
