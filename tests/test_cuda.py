"""What users do, on a GPU. SB3 takes one by default wherever it finds one.

CUDA_VISIBLE_DEVICES=0 pytest -k cuda
"""

import copy

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import DQN, HerReplayBuffer
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from sb3_coherent_lktd import (
    LKTD,
    LKTDDQN,
    LKTDSARSA,
    CoherentDDPG,
    CoherentDQN,
    QEnsembleCallback,
    evaluate_offline,
)
from sb3_coherent_lktd.zoo.registration import ALGORITHMS
from tests.agents.helpers import Masked
from tests.helpers import ToyEnv, make, saved, toy_envs, weights

pytestmark = pytest.mark.skipif(not th.cuda.is_available(), reason="needs CUDA")

DISCRETE = CoherentDQN, LKTDDQN, LKTDSARSA, DQN
VECTOR, IMAGE = spaces.Box(-1, 1, (3,)), spaces.Box(0, 255, (3, 36, 36), np.uint8)
OBSERVATIONS = {
    "MlpPolicy": VECTOR,
    "CnnPolicy": IMAGE,
    "MultiInputPolicy": spaces.Dict(vector=VECTOR, image=IMAGE, state=spaces.Discrete(4)),
}


@pytest.fixture
def full_precision(monkeypatch):
    """By default cuDNN rounds a convolution's inputs to ten bits, which would hide small differences from the CPU."""
    monkeypatch.setattr(th.backends.cudnn, "allow_tf32", False)


def envs(cls, policy="MlpPolicy"):
    return toy_envs(5, 9, observation_space=OBSERVATIONS[policy], action_space=spaces.Discrete(3) if cls in DISCRETE else None)


def build(cls, policy="MlpPolicy", env=None, device="cuda", **kwargs):
    env = env or envs(cls, policy)
    kwargs["policy_kwargs"] = {"net_arch": [8]} | kwargs.get("policy_kwargs", {})
    if not issubclass(cls, OffPolicyAlgorithm):
        return make(cls, env, policy, device=device, **kwargs)
    kwargs = {"buffer_size": 200, "learning_starts": 24, "batch_size": 16} | kwargs
    kwargs |= {"ensemble_interval": 1, "ensemble_size": 4} if cls in (LKTDDQN, LKTDSARSA) else {}
    return cls(policy, env, seed=0, device=device, **kwargs)


def assert_same_actions(model, other, observations):
    ours, theirs = (each.predict(observations, deterministic=True)[0] for each in (model, other))
    np.testing.assert_allclose(ours, theirs, atol=1e-4)


def assert_same_intervals(model, other, observations):
    ours, theirs = (each.predict_q(observations) for each in (model, other))
    assert (ours.lower < ours.upper).all()
    np.testing.assert_allclose(ours.samples, theirs.samples, atol=1e-3 * np.abs(ours.samples).max())


@pytest.mark.parametrize("policy", OBSERVATIONS)
@pytest.mark.parametrize("cls", ALGORITHMS.values())
@pytest.mark.usefixtures("full_precision")
def test_a_model_moves_to_a_machine_with_no_gpu_and_back(cls, policy, monkeypatch, tmp_path):
    model, observations = build(cls, policy), envs(cls, policy).reset()
    untrained = weights(model)
    file = saved(model.learn(64))
    assert untrained.is_cuda and not th.equal(weights(model), untrained)
    assert model.action_space.contains(model.predict(observations, deterministic=False)[0][0])
    assert_same_actions(model, model.to_plain(), observations)
    if has_buffer := isinstance(model, OffPolicyAlgorithm):
        model.save_replay_buffer(tmp_path / "buffer")

    with monkeypatch.context() as patch:
        patch.setattr(th.cuda, "is_available", lambda: False)  # torch then refuses to unpickle a tensor that was on a GPU.
        moved = cls.load(file, envs(cls, policy))
        assert moved.device.type == "cpu"
        assert_same_actions(model, moved, observations)
        if hasattr(model, "predict_q"):
            assert_same_intervals(model, moved, observations)
        if has_buffer:
            moved.load_replay_buffer(tmp_path / "buffer")
        file = saved(moved.learn(32, reset_num_timesteps=False))

    back = cls.load(file, envs(cls, policy), device="cuda")
    assert_same_actions(back, moved, observations)
    if hasattr(model, "predict_q"):
        assert_same_intervals(back, moved, observations)
    assert weights(back.learn(64)).isfinite().all() and not th.equal(weights(back).cpu(), weights(moved))


@pytest.mark.parametrize("policy", ["MlpPolicy", "CnnPolicy"])
@pytest.mark.usefixtures("full_precision")
def test_the_ensembles_updates_are_those_of_the_cpu(policy):
    model = build(CoherentDQN, policy, device="cpu").learn(64)
    twin, before = CoherentDQN.load(saved(model), envs(CoherentDQN, policy), device="cuda"), weights(model)
    twin.replay_buffer = copy.deepcopy(model.replay_buffer)
    twin.replay_buffer.device = twin.device
    twin.set_logger(model.logger)
    for each in model, twin:
        np.random.seed(1)
        each.train(2, 16)
    ours, theirs = weights(twin).cpu() - before, weights(model) - before
    assert (ours - theirs).norm() < 0.02 * theirs.norm()


@pytest.mark.parametrize("policy", OBSERVATIONS)
@pytest.mark.parametrize("settings", [{}, {"temperature": 1e-3}, {"method": "augmented"}], ids=str)
@pytest.mark.filterwarnings("ignore::sb3_coherent_lktd.PosteriorWarning")
@pytest.mark.filterwarnings("error:LKTD needs one backward pass")  # That rounding must not pass for a wrong Jacobian.
def test_the_swap(policy, settings):
    model = build(DQN, policy, policy_kwargs={"optimizer_class": LKTD, "optimizer_kwargs": settings})
    callback, observations = QEnsembleCallback(4, 1), envs(DQN, policy).reset()
    model.learn(96, callback)
    q = callback.predict_q(observations)
    assert q.mean.shape == (2, 3) and (q.lower < q.upper).all()
    assert_same_actions(model, DQN.load(saved(model), device="cpu"), observations)


@pytest.mark.parametrize("cls", [CoherentDQN, CoherentDDPG])
def test_a_log(cls):
    log, observations = build(cls, learning_starts=200).learn(200).replay_buffer, envs(cls).reset()
    model = cls.from_transitions(log, gamma=0.9, seed=0, device="cuda", policy_kwargs={"net_arch": [8]}).learn_offline(30)
    moved = cls.load(saved(model), device="cpu")
    assert_same_actions(model, moved, observations)
    assert_same_actions(model, model.to_plain(), observations)
    assert_same_intervals(model, moved, observations)
    ours, theirs = (evaluate_offline(each, log, gamma=0.9, baseline="log") for each in (model, moved))
    assert ours.gain.mean == pytest.approx(theirs.gain.mean, abs=0.05 * ours.std)


@pytest.mark.parametrize("cls", [CoherentDQN, CoherentDDPG, LKTDDQN])
def test_her(cls):
    env = BitFlippingEnv(4, continuous=cls is CoherentDDPG, max_steps=4)
    model = build(cls, "MultiInputPolicy", env, replay_buffer_class=HerReplayBuffer).learn(64)
    assert_same_intervals(model, cls.load(saved(model), env, device="cpu"), env.reset(seed=0)[0])


@pytest.mark.parametrize("cls", [CoherentDQN, LKTDDQN, LKTDSARSA])
def test_masks(cls):
    q = build(cls, env=Masked()).learn(64).predict_q(1, action_masks=[True, True, False])
    assert np.isneginf(q.mean).tolist() == [False, False, True]


def test_actions_of_several_dimensions():
    model = build(CoherentDQN, env=ToyEnv(action_space=spaces.MultiDiscrete([2, 3]))).learn(64)
    assert_same_intervals(model, CoherentDQN.load(saved(model), device="cpu"), np.zeros(3))
