"""SB3's identity tasks, with the arguments, step counts and thresholds of its own tests."""

import pytest
from stable_baselines3.common.envs import IdentityEnv, IdentityEnvBox, IdentityEnvMultiBinary, IdentityEnvMultiDiscrete
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_coherent_lktd import CoherentA2C, CoherentPPO, CoherentSAC, CoherentTD3, CoherentTQC

MISSES = pytest.mark.xfail(reason="see docs/results.md", raises=AssertionError)


def reward(model):
    return evaluate_policy(model, model.get_env(), n_eval_episodes=20, warn=False)[0]


@pytest.mark.parametrize("env", [IdentityEnv, IdentityEnvMultiDiscrete, IdentityEnvMultiBinary])
def test_choices(algo, env, request):
    if (algo, env) in [(CoherentA2C, IdentityEnvMultiBinary), (CoherentPPO, IdentityEnvMultiDiscrete)]:
        request.applymarker(MISSES)
    arguments = {"gamma": 0.4, "learning_rate": 0.002, "seed": 3} | (
        {"n_epochs": 4, "n_steps": 256} if algo is CoherentPPO else {}
    )
    assert reward(algo("MlpPolicy", DummyVecEnv([lambda: env(4)]), **arguments).learn(1200)) > 90


@pytest.mark.parametrize(
    ("algo", "steps", "arguments"),
    [
        pytest.param(CoherentA2C, 2000, {"policy_kwargs": {"net_arch": [64, 64], "log_std_init": -0.5}}, marks=MISSES),
        (CoherentPPO, 1000, {"n_steps": 256, "n_epochs": 4, "gamma": 0.99}),
        (CoherentSAC, 400, {}),
        (CoherentTQC, 400, {}),
        (CoherentTD3, 400, {}),
    ],
)
def test_a_box(algo, steps, arguments):
    shared = {"policy_kwargs": {"net_arch": [64, 64]}, "seed": 0, "gamma": 0.95, "learning_rate": 1e-3}
    assert reward(algo("MlpPolicy", IdentityEnvBox(eps=0.5), **shared | arguments).learn(steps)) > 90
