import copy
import io
import pickle
import zipfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch as th

from sb3_coherent_lktd import CoherentA2C, CoherentActorCriticPolicy, CoherentPPO
from sb3_coherent_lktd.common.saving import FORMAT_VERSION
from tests.helpers import Call, Rollouts, ToyEnv, make, saved, toy_envs, weights

SETTINGS = {
    "beta": 0.2,
    "weight_std_init": 0.3,
    "action_std_init": 0.4,
    "learn_action_std": False,
    "learn_noise_features": True,
    "noise_lr_scale": 3,
    "restart_on_update": True,
    "sequence_length": None,
    "max_storage_mb": 7,
}


def test_settings_weights_and_optimizer_survive(algo, tmp_path):
    model = make(algo, **SETTINGS).learn(32)
    model.save(tmp_path / "model")
    loaded = algo.load(tmp_path / "model", device="cpu")
    assert {name: getattr(loaded, name) for name in SETTINGS} == SETTINGS
    assert (loaded.policy.beta, loaded.policy.log_std.requires_grad) == (0.2, False)
    assert th.equal(weights(loaded), weights(model))
    th.testing.assert_close(loaded.policy.optimizer.state_dict()["state"], model.policy.optimizer.state_dict()["state"])


def test_load_overrides_take_effect(algo):
    file = saved(make(algo, learn_action_std=False, noise_lr_scale=3, policy_kwargs={"beta": 0.2}).learn(16))
    overrides = {"beta": "5e-1", "learn_action_std": True, "noise_lr_scale": 2, "sequence_length": 4, "learning_rate": 0.01}
    model = algo.load(file, ToyEnv(), device="cpu", **overrides)
    log_std = model.policy.log_std.clone()
    model.learn(16, reset_num_timesteps=False)
    assert (model.policy.beta, model.num_timesteps, len(model.rollout_buffer.messages.mean)) == (0.5, 32, 4)
    assert [group["lr"] for group in model.policy.optimizer.param_groups] == [0.01, 0.02]
    assert not th.equal(model.policy.log_std, log_std)


@pytest.mark.parametrize("n_envs", [1, 8])
@pytest.mark.parametrize("how", ["load", "set_env"])
def test_learning_goes_on_in_other_environments(algo, how, n_envs):
    model = make(algo, toy_envs(*[50] * 8)).learn(128)
    assert all(8 not in tensor.shape for tensor in model.policy.state_dict().values())
    before, env, record = weights(model), toy_envs(*[50] * n_envs), Rollouts()
    if how == "load":
        model = algo.load(saved(model), env, device="cpu")
    else:
        model.set_env(env)
    model.learn(16 * n_envs, callback=record, reset_num_timesteps=False)
    assert record["restarts"][0].tolist() == [True] * n_envs
    assert not th.equal(weights(model), before)


def test_two_calls_of_learn_equal_one(algo):
    in_two = weights(make(algo).learn(32).learn(32, reset_num_timesteps=False))
    assert th.equal(in_two, weights(make(algo).learn(64)))


def test_a_checkpoint_from_the_middle_of_a_rollout_resumes(algo):
    env, files, record = toy_envs(100), [], Rollouts()
    make(algo, env).learn(32, callback=Call(step=lambda call: call.n_calls != 20 or files.append(saved(call.model))))
    algo.load(files[0], env, device="cpu", force_reset=False).learn(16, callback=record, reset_num_timesteps=False)
    assert record["restarts"][0].all() and not record["episode_starts"].any()
    assert record["log_probs"].isfinite().all()


def test_numpy_scalars_stay_out_of_the_tensors(algo):
    model = make(algo, learning_rate=lambda left: np.float64(1e-3), noise_lr_scale=np.float64(2), beta=np.float32(0.5))
    with zipfile.ZipFile(saved(model.learn(32))) as archive:
        optimizer = th.load(io.BytesIO(archive.read("policy.optimizer.pth")), weights_only=True)
    assert [group["lr"] for group in optimizer["coherent"]["param_groups"]] == [1e-3, 2e-3]
    assert algo.load(saved(model)).beta == 0.5


def test_the_policy_saves_and_copies_alone(algo, tmp_path):
    policy = make(algo, **SETTINGS, policy_kwargs={"share_features_extractor": False}).learn(16).policy
    policy.save(tmp_path / "policy")
    for other in (CoherentActorCriticPolicy.load(tmp_path / "policy", "cpu"), copy.deepcopy(policy)):
        assert (other.beta, other.learn_noise_features, other.share_features_extractor) == (0.2, True, False)
        th.testing.assert_close(other.state_dict(), policy.state_dict())


@pytest.mark.parametrize(
    ("cls", "env_id", "obs", "outputs"),
    [
        (CoherentPPO, "Pendulum-v1", [1.0, 0.0, 0.5], [0.000333583, 1.141435, -0.630687]),
        (CoherentA2C, "CartPole-v1", [0.1, 0.0, 0.1, 0.0], [1, 0.0656368, -1.137294]),
    ],
)
def test_models_saved_in_format_1_open_whole(cls, env_id, obs, outputs):
    """``outputs`` are the action, value and Gaussian log-density that the model gave before it was saved."""
    model = cls.load(Path(__file__).parents[1] / f"data/{cls.__name__}-format-1.zip", gym.make(env_id), device="cpu")
    action, value, _ = model.policy(th.tensor([obs]), deterministic=True)
    distribution = model.policy.get_distribution(th.tensor([obs]))
    found = action, value, distribution.log_prob(distribution.distribution.mean)
    assert [x.item() for x in found] == pytest.approx(outputs, abs=1e-6)
    assert not model.adaptive_noise
    assert (model.beta, model.noise_lr_scale, len(model.policy.optimizer.state)) == (0.2, 2, 10)
    assert model.learn(64, reset_num_timesteps=False).num_timesteps == 192


def test_a_copy_from_the_middle_of_a_rollout_stands_alone(algo):
    copies = []
    make(algo).learn(32, Call(step=lambda call: copies.append(pickle.loads(pickle.dumps(call.model.policy)))))
    copies[-1].value_net.bias.data += 100
    assert copies[-1].predict_values(th.zeros(1, 3)) > 90 and copies[-1](th.zeros(1, 3))[2].isfinite()


def test_a_replaced_optimizer_is_loaded_with_its_state(algo):
    model = make(algo, policy_kwargs={"optimizer_class": th.optim.Adam})
    model.policy.optimizer = th.optim.Adam(model.policy.parameters(), betas=(0.5, 0.9))
    loaded = algo.load(saved(model.learn(16)), ToyEnv(), device="cpu")
    for old, new in zip(model.policy.parameters(), loaded.policy.parameters(), strict=True):
        th.testing.assert_close(loaded.policy.optimizer.state[new], model.policy.optimizer.state[old])
    assert loaded.policy.optimizer.param_groups[0]["betas"] == (0.5, 0.9)
    assert not weights(loaded.learn(16)).equal(weights(model))


@pytest.mark.parametrize("other", [th.optim.SGD, th.optim.Adagrad])
def test_an_optimizer_of_another_class_starts_afresh(algo, other):
    model = make(algo)
    model.policy.optimizer = other(model.policy.parameters())
    with pytest.warns(match="of another kind"):
        loaded = algo.load(saved(model.learn(16)), ToyEnv(), device="cpu")
    assert weights(loaded).equal(weights(model)) and not weights(loaded.learn(16)).equal(weights(model))


@pytest.mark.parametrize("env", ["Pendulum-v1", "CartPole-v1"])
@pytest.mark.parametrize("to_stock", [False, True])
def test_parameters_pass_between_stock_and_coherent_models(algo, env, to_stock):
    source, target = (
        make(cls, env, seed=seed).learn(16) for seed, cls in enumerate([algo.plain_class, algo][:: 1 - 2 * to_stock])
    )
    target.set_parameters(saved(source), exact_match=False)
    taken = source.policy.action_net.weight
    assert target.policy.action_net.weight.equal(taken) and not target.learn(16).policy.action_net.weight.equal(taken)


def test_load_takes_the_policy_kwargs_that_built_the_model(algo):
    policy_kwargs = {"net_arch": [4]}
    file = saved(algo("MlpPolicy", ToyEnv(), policy_kwargs=policy_kwargs))
    assert algo.load(file, policy_kwargs=policy_kwargs).policy.net_arch == [4]
    for other in ({"net_arch": [5]}, {}, policy_kwargs | {"log_std_init": -1}):
        with pytest.raises(ValueError, match="do not equal the stored"):
            algo.load(file, policy_kwargs=other)


def test_a_newer_format_is_refused(algo):
    model = make(algo)
    assert model.format_version == FORMAT_VERSION
    model.format_version += 1
    with pytest.raises(ValueError, match=f"format {FORMAT_VERSION + 1}.*Upgrade"):
        algo.load(saved(model))


def test_loading_a_stock_model_points_to_from_plain(algo):
    with pytest.raises(ValueError, match=f"{algo.__name__}.from_plain"):
        algo.load(saved(make(algo.plain_class)))


def test_a_file_that_is_no_model_gets_sb3s_error(algo):
    with pytest.raises(ValueError, match="wasn't a zip-file"):
        algo.load(io.BytesIO(b"text"))


def test_starting_noise_given_to_load_is_not_silently_ignored(algo):
    file = saved(make(algo, weight_std_init=0.1, policy_kwargs={"log_std_init": -2}))
    with pytest.warns(UserWarning) as caught:
        model = algo.load(file, device="cpu", action_std_init=0.3, weight_std_init="1e-1")
    assert [str(warning.message).split()[0] for warning in caught] == ["`action_std_init`"]
    assert model.policy.log_std.tolist() == [-2, -2]


def test_the_stock_class_says_that_it_cannot_train_a_coherent_model(algo):
    with pytest.raises(ValueError, match="trained by its own class"):
        algo.plain_class.load(saved(make(algo)), ToyEnv()).learn(16)
