import numpy as np
import onnxruntime
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import PPO

from sb3_coherent_lktd import CoherentActorCriticPolicy, CoherentPPO
from tests.helpers import ToyEnv, make, saved

OBS = np.zeros((4000, 3), np.float32)  # the features are 0, so the bias carries all the coherent noise


@pytest.fixture
def model(algo):
    env = ToyEnv(action_space=spaces.Box(-100, 100, (1,)))
    return algo.load(saved(make(algo, env, beta=0.2, weight_std_init=2, action_std_init=1)), device="cpu")


def covariance(first, second):
    return np.mean(first * second)


def test_without_state_each_call_draws_afresh(model):
    first, second = model.predict(OBS)[0], model.predict(OBS)[0]
    assert first.var() == pytest.approx(5, rel=0.07)
    assert covariance(first, second) == pytest.approx(0, abs=0.25)


def test_with_state_the_noise_is_coherent_until_an_episode_starts(model):
    first, state = model.predict(OBS)
    kept = state[0].copy()
    starts = np.arange(len(OBS)) % 2 == 0
    second, next_state = model.predict(OBS, state, starts)
    third, _ = model.predict(OBS, next_state)
    np.testing.assert_array_equal(state[0], kept)
    assert third.var() == pytest.approx(5, rel=0.07)
    assert covariance(first[~starts], second[~starts]) == pytest.approx(4 * 0.8, abs=0.4)
    assert covariance(first[~starts], third[~starts]) == pytest.approx(4 * 0.8**2, abs=0.4)
    assert covariance(first[starts], second[starts]) == pytest.approx(0, abs=0.4)


def test_one_observation_at_a_time(model):
    action, state = model.predict(OBS[0])
    next_action, _ = model.predict(OBS[0], state, episode_start=False)
    assert action.shape == next_action.shape == (1,)
    assert action != next_action


def test_deterministic_prediction_draws_nothing(model):
    before = th.get_rng_state()
    actions, state = model.predict(OBS, deterministic=True)
    assert not actions.any() and state is None
    assert th.equal(before, th.get_rng_state())


def test_a_state_for_other_environments_is_refused(model):
    _, state = model.predict(OBS[:2])
    with pytest.raises(ValueError, match=r"`state` must be .* shape \(3, 1, 6\)"):
        model.predict(OBS[:3], state)
    with pytest.raises(ValueError, match="`episode_start` has 3 entries for 2"):
        model.predict(OBS[:2], state, np.ones(3))


def test_the_pair_that_reset_returns_gets_sb3s_explanation(model):
    with pytest.raises(ValueError, match="mixing Gym API"):
        model.predict(ToyEnv().reset())


def test_a_direct_call_gets_the_distribution_with_no_history(model):
    obs = th.as_tensor(OBS)
    model.policy.set_training_mode(False)
    actions, _, log_prob = model.policy(obs)
    assert actions.var().item() == pytest.approx(5, rel=0.07)
    th.testing.assert_close(log_prob, th.distributions.Normal(0, 5**0.5).log_prob(actions[:, 0]))
    th.testing.assert_close(model.policy.evaluate_actions(obs, actions)[1], log_prob)


def test_a_stock_algorithm_says_that_it_cannot_be_coherent():
    with pytest.warns(UserWarning, match="needs CoherentPPO"):
        make(PPO, policy=CoherentActorCriticPolicy).learn(16)
    with pytest.raises(ValueError, match="Train it with CoherentPPO"):
        make(PPO, "CartPole-v1", CoherentActorCriticPolicy).learn(16)


class Deterministic(th.nn.Module):
    def __init__(self, policy):
        super().__init__()
        self.policy = policy

    def forward(self, observation):
        return self.policy(observation, deterministic=True)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "space", [spaces.Box(-9, 9, (2,)), spaces.Discrete(3), spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(3)], ids=str
)
@pytest.mark.parametrize("exporter", ["torchscript", "onnx"])
def test_export(space, exporter, tmp_path):
    model = make(CoherentPPO, ToyEnv(action_space=space)).learn(16)
    module, example, obs = Deterministic(model.policy).eval(), th.randn(8, 3), th.randn(8, 3)
    path = str(tmp_path / "policy")
    if exporter == "onnx":
        th.onnx.export(module, (example,), path, input_names=["input"])
        actions = onnxruntime.InferenceSession(path).run(None, {"input": obs.numpy()})[0]
    else:
        th.jit.save(th.jit.freeze(th.jit.trace(module, example)), path)
        actions = th.jit.load(path)(obs)[0].detach().numpy()
    np.testing.assert_allclose(actions, model.predict(obs.numpy(), deterministic=True)[0], atol=1e-6)
