"""Saving, loading, export, and conversion from and to stock models."""

import zipfile
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch as th
from stable_baselines3.common.noise import NormalActionNoise

from tests.coherent.off_policy.helpers import make
from tests.helpers import ToyEnv, saved, toy_envs, weights

SETTINGS = {
    "beta": 0.2,
    "weight_std_init": 0.3,
    "action_std_init": 0.4,
    "learn_action_std": True,
    "learn_noise_features": False,
    "noise_lr_scale": 3,
    "restart_on_update": True,
}


def test_settings_weights_optimizer_and_buffer_survive(algo, tmp_path):
    model = make(algo, **SETTINGS).learn(8)
    model.save_replay_buffer(tmp_path / "buffer")
    loaded = algo.load(saved(model), ToyEnv(), device="cpu")
    loaded.load_replay_buffer(tmp_path / "buffer")
    assert {name: getattr(loaded, name) for name in SETTINGS} == SETTINGS
    assert loaded.actor.settings() == {"beta": 0.2, "learn_action_std": True, "learn_noise_features": False}
    assert weights(loaded).equal(weights(model))
    th.testing.assert_close(loaded.actor.optimizer.state_dict()["state"], model.actor.optimizer.state_dict()["state"])
    assert loaded.learn(2, reset_num_timesteps=False).replay_buffer.size() == 10


def test_load_overrides_take_effect(algo):
    model = algo.load(saved(make(algo).learn(2)), ToyEnv(), beta="5e-1", noise_lr_scale=2, learning_rate=0.01).learn(2)
    assert model.actor.beta == 0.5 and [group["lr"] for group in model.actor.optimizer.param_groups] == [0.01, 0.02]


def test_two_calls_of_learn_equal_one(algo):
    assert weights(make(algo).learn(5).learn(5, reset_num_timesteps=False)).equal(weights(make(algo).learn(10)))


@pytest.mark.parametrize("how", ["load", "set_env"])
def test_learning_goes_on_in_other_environments(algo, how):
    model = make(algo, toy_envs(*[50] * 8), action_noise=NormalActionNoise(np.zeros(2), np.ones(2))).learn(16)
    if how == "load":
        model = algo.load(saved(model), toy_envs(50), device="cpu")
    else:
        model.set_env(toy_envs(50))
    assert model.learn(3, reset_num_timesteps=False).replay_buffer.size() == (3 if how == "load" else 19)
    assert model._n_updates == 5


def test_models_saved_in_format_1_open_whole(algo):
    model = algo.load(Path(__file__).parents[2] / f"data/{algo.__name__}-format-1.zip", ToyEnv(), device="cpu")
    mean, log_std, _ = model.actor.get_action_dist_params(th.ones(1, 3))
    assert th.cat([mean, log_std]).flatten().tolist() == pytest.approx(model.outputs_when_saved, abs=1e-6)
    assert {name: getattr(model, name) for name in SETTINGS} == SETTINGS and len(model.actor.optimizer.state) == 6
    assert model.learn(2, reset_num_timesteps=False)._n_updates == 10


def test_the_policy_and_the_actor_save_alone_and_export(algo, tmp_path):
    class Deterministic(th.nn.Module):
        def __init__(self, actor):
            super().__init__()
            self.actor = actor

        def forward(self, observation):
            return self.actor(observation, deterministic=True)

    model, observations = make(algo, **SETTINGS).learn(3), th.randn(4, 3)
    expected = model.predict(observations.numpy(), deterministic=True)[0]
    for part in (model.policy, model.actor):
        part.save(tmp_path / "part")
        loaded = type(part).load(tmp_path / "part", "cpu")
        assert getattr(loaded, "actor", loaded).settings() == model.actor.settings()
        th.testing.assert_close(loaded.state_dict(), part.state_dict())
    module = Deterministic(model.actor).eval()
    np.testing.assert_allclose(th.jit.trace(module, observations[:1])(observations).detach(), expected, atol=1e-6)
    th.onnx.export(module, (observations,), tmp_path / "actor.onnx", input_names=["input"], verbose=False)
    session = onnxruntime.InferenceSession(tmp_path / "actor.onnx")
    np.testing.assert_allclose(session.run(None, {"input": observations.numpy()})[0], expected, atol=1e-6)


@pytest.mark.parametrize(
    "stock", [{}, {"use_sde": True, "policy_kwargs": {"log_std_init": -1}}, {"policy_kwargs": {"clip_mean": 1}}]
)
@pytest.mark.filterwarnings("ignore:`n_steps=2` is ignored")  # SB3 says so of any n-step model that it loads
def test_conversions_keep_the_critics_the_actions_and_the_settings(algo, stock):
    plain, observations = make(algo.plain_class, gamma=0.8, n_steps=2, **stock).learn(6), 30 * np.random.randn(9, 3)
    model = algo.from_plain(plain, beta=0.3)
    file = saved(model.to_plain())
    assert b"sb3_coherent_lktd" not in zipfile.ZipFile(file).read("data")
    for other in (model, algo.plain_class.load(file, device="cpu")):
        np.testing.assert_array_equal(*(each.predict(observations, deterministic=True)[0] for each in (plain, other)))
        for name in ("critic", "critic_target"):
            th.testing.assert_close(getattr(other, name).state_dict(), getattr(plain, name).state_dict())
        assert (other.gamma, other.replay_buffer.n_steps, other.log_ent_coef) == (0.8, 2, plain.log_ent_coef)
    assert model.actor.beta == 0.3 and plain.log_ent_coef != 0


def test_a_stock_actors_noise_starts_from_the_part_that_no_state_changes(algo):
    actor = make(algo, weight_std_init=0.3, action_std_init=0.4).to_plain().actor
    th.testing.assert_close(actor.get_action_dist_params(th.randn(3, 3))[1].exp(), th.full((3, 2), 0.5))


def test_loading_a_stock_model_points_to_from_plain(algo):
    with pytest.raises(ValueError, match=f"{algo.__name__}.from_plain"):
        algo.load(saved(make(algo.plain_class)))


def test_the_stock_class_says_that_it_does_not_explore_coherently(algo):
    with pytest.warns(match="`beta` has no effect"):
        algo.plain_class.load(saved(make(algo)), ToyEnv()).learn(2)


def test_from_plain_copies_the_buffer_and_a_frozen_actor_lets_the_critic_warm_up(algo):
    plain = make(algo.plain_class, use_sde=True).learn(6)
    model = algo.from_plain(plain)
    before = model.actor.requires_grad_(False).weight_log_std.clone()
    assert model.learn(2, reset_num_timesteps=False).actor.weight_log_std.equal(before)
    assert (plain.replay_buffer.size(), model.replay_buffer.size()) == (6, 8)
    assert model.to_plain(use_sde=False).actor.mu.weight.equal(plain.actor.mu[0].weight)
