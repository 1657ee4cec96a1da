import io
import zipfile
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import DQN, HerReplayBuffer
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_coherent_lktd import LKTD, LKTDDQN, LKTDSARSA
from tests.helpers import saved, weights
from tests.lktd.helpers import discrete_env, discrete_envs, make

DATA = Path(__file__).parents[1] / "data"


def test_a_model_comes_back_whole_and_goes_on(algo):
    settings = {"method": "augmented", "inner_steps": 2, "population": "replay", "semi_gradient": False, "td_error_std": 9}
    model = make(algo, **settings, learning_rate=lambda progress: np.float64(1e-3)).learn(20)
    file = saved(model)
    with zipfile.ZipFile(file) as archive:
        assert (
            th.load(io.BytesIO(archive.read("policy.optimizer.pth")), weights_only=True)["param_groups"][0]["population"] == 20
        )
    loaded = algo.load(file, discrete_env(), policy_kwargs={"net_arch": [5]})
    assert weights(loaded).equal(weights(model)) and {name: getattr(loaded, name) for name in settings} == settings
    assert loaded.learn(20, reset_num_timesteps=False)._n_updates == model._n_updates + 5


def test_arguments_to_load_win_over_the_saved_optimizer(algo):
    model = make(algo, policy_kwargs={"optimizer_kwargs": {"temperature": 0.5, "prior_std": 2}}, n_steps=2).learn(20)
    loaded = algo.load(saved(model), discrete_env(), temperature="1e-2", n_steps=4, gamma=0.5)
    group = loaded.policy.optimizer.param_groups[0]
    assert (group["temperature"], group["prior_std"]) == (0.01, 2)
    assert (loaded.replay_buffer.n_steps, loaded.replay_buffer.gamma) == (4, 0.5)


@pytest.mark.filterwarnings("ignore:.*no effect unless `optimizer_class`")
@pytest.mark.parametrize(("first", "second"), [(LKTD, th.optim.Adam), (th.optim.Adam, LKTD)])
def test_a_model_can_go_on_with_the_other_optimizer(algo, first, second):
    model = make(algo, optimizer_class=first).learn(20)
    loaded = algo.load(saved(model), discrete_env(), optimizer_class=second)
    assert type(loaded.policy.optimizer) is second and not weights(loaded.learn(20)).equal(weights(model))


def test_a_stock_model_loads(algo):
    stock = make(DQN).learn(20)
    loaded = algo.load(saved(stock), discrete_env())
    assert weights(loaded).equal(weights(stock)) and isinstance(loaded.learn(20).policy.optimizer, LKTD)


def test_loading_to_play_makes_no_replay_buffer(algo):
    loaded = algo.load(saved(make(algo)), buffer_size=10**13, custom_objects={"learning_rate": 0.0})
    assert loaded.predict(np.zeros(3))[0] in range(3) and "replay_buffer" not in vars(loaded)


@pytest.mark.parametrize("space", [spaces.Box(-1, 1, (3,)), spaces.Dict(a=spaces.Box(-1, 1, (3,)))])
@pytest.mark.parametrize("way", ["set_env", "load"])
def test_eight_environments_go_on_as_one_with_all_their_transitions(algo, space, way, tmp_path):
    def transitions(buffer):
        observations = buffer.observations["a"] if isinstance(space, spaces.Dict) else buffer.observations
        columns = observations, buffer.actions, (buffer.dones * (1 - buffer.timeouts))[..., None]
        return sorted(np.concatenate(columns, axis=2)[: buffer.size()].reshape(-1, 5).tolist())

    policy = "MultiInputPolicy" if isinstance(space, spaces.Dict) else "MlpPolicy"
    model = make(algo, discrete_envs(*range(3, 11), observation_space=space), policy).learn(64)
    before, kept, env = weights(model), transitions(model.replay_buffer), discrete_env(observation_space=space)
    if way == "set_env":
        model.set_env(env)
    else:
        model.save_replay_buffer(tmp_path / "buffer")
        model = algo.load(saved(model), env)
        model.load_replay_buffer(tmp_path / "buffer")
    assert transitions(model.replay_buffer) == kept
    assert not weights(model.learn(20, reset_num_timesteps=False)).equal(before) and model.replay_buffer.size() == 84


def test_a_her_buffer_is_not_dropped_to_change_the_number_of_environments():
    model = make(LKTDDQN, BitFlippingEnv(3), "MultiInputPolicy", replay_buffer_class=HerReplayBuffer).learn(20)
    with pytest.raises(ValueError, match="from 1 environments to 2"):
        model.set_env(DummyVecEnv([lambda: BitFlippingEnv(3)] * 2))
    assert model.learn(4).replay_buffer.size() == 24


def test_a_newer_format_is_refused(algo):
    model = make(algo)
    model.format_version = 99
    with pytest.raises(ValueError, match="format 99"):
        algo.load(saved(model))


def test_the_policy_alone_saves_and_exports(tmp_path):
    model, observations = make(LKTDDQN).learn(20), th.randn(30, 3) * 5
    model.policy.save(tmp_path / "policy")
    th.onnx.export(model.policy.eval(), (observations,), tmp_path / "policy.onnx", input_names=["input"], verbose=False)
    expected = model.predict(observations.numpy(), deterministic=True)[0].tolist()
    assert type(model.policy).load(tmp_path / "policy")(observations).tolist() == expected
    assert th.jit.trace(model.policy.eval(), observations[:1])(observations).tolist() == expected
    assert (
        onnxruntime.InferenceSession(tmp_path / "policy.onnx").run(None, {"input": observations.numpy()})[0].tolist()
        == expected
    )


@pytest.mark.parametrize("cls", [DQN, LKTDDQN, LKTDSARSA])
def test_files_of_format_1_open_and_train(cls):
    model = cls.load(DATA / f"{cls.__name__}-format-1.zip", discrete_env(), device="cpu")
    model.load_replay_buffer(DATA / "replay-buffer-format-1.pkl")
    assert (model.num_timesteps, model.replay_buffer.size()) == (20, 20)
    assert model.policy.optimizer.param_groups[0]["temperature"] == 0.125
    before = weights(model)
    assert not weights(model.learn(8, reset_num_timesteps=False)).equal(before)


def test_another_optimizer_starts_afresh_and_refuses_the_saved_ones_arguments():
    file = saved(make(LKTDDQN, optimizer_class="Adam").learn(20))
    model = LKTDDQN.load(file, discrete_env(), optimizer_class="RMSprop").learn(12)
    assert [state["step"] for state in model.policy.optimizer.state.values()] == [1] * 4
    with pytest.raises(ValueError, match=r"has `eps`.*custom_objects"):
        LKTDDQN.load(saved(make(DQN, policy_kwargs={"optimizer_kwargs": {"eps": 1e-5}})))


def test_a_loaded_buffer_takes_the_models_returns(tmp_path):
    model = make(LKTDDQN, n_steps=3, gamma=np.float64(0.9)).learn(20)
    model.save_replay_buffer(tmp_path / "buffer")
    model = LKTDDQN.load(saved(model), n_steps=5, gamma=0.5)
    model.load_replay_buffer(tmp_path / "buffer")
    assert (model.replay_buffer.n_steps, model.replay_buffer.gamma) == (5, 0.5)
    with pytest.raises(TypeError, match="n_steps"):
        make(LKTDDQN, replay_buffer_kwargs={"n_steps": 3})


def test_the_settings_live_in_one_place():
    model = make(LKTDDQN)
    group = model.policy.optimizer.param_groups[0]
    group["td_error_std"], model.temperature = "3", "0.5"
    assert (model.td_error_std, group["temperature"]) == (3, 0.5)
    with pytest.raises(ValueError, match="`prior_std` must be"):
        group["prior_std"] = -1
    with pytest.raises(ValueError, match="`temperature` must be"):
        model.temperature = None
    for cls in (LKTDDQN, DQN):
        assert cls.load(saved(model)).policy.optimizer.param_groups[0]["td_error_std"] == 3
    assert DQN.load(saved(make(LKTDDQN))).policy.optimizer.param_groups[0]["temperature"] == 1e-3


@pytest.mark.parametrize("cls", [DQN, LKTDDQN, LKTDSARSA])
def test_policy_kwargs_in_custom_objects_reach_the_optimizer(cls):
    def policy_kwargs(**settings):
        return {"net_arch": [5], "optimizer_class": LKTD, "optimizer_kwargs": settings}

    model = make(cls, policy_kwargs=policy_kwargs(temperature=0.5)).learn(12)
    model.policy.optimizer.param_groups[0]["prior_std"] = 7
    for custom_objects, temperature in [({"policy_kwargs": policy_kwargs(temperature=0.25)}, 0.25), (None, 0.5)]:
        group = cls.load(saved(model), custom_objects=custom_objects).policy.optimizer.param_groups[0]
        assert (group["temperature"], group["prior_std"]) == (temperature, 7)


def test_a_models_policy_kwargs_serve_to_load_it_and_to_build_another(algo):
    model = make(algo, optimizer_class="Adam")
    assert isinstance(algo.load(saved(model), policy_kwargs=model.policy_kwargs).policy.optimizer, th.optim.Adam)
    assert algo("MlpPolicy", discrete_env(), policy_kwargs=model.policy_kwargs, temperature=1).temperature == 1


def test_a_change_to_the_model_or_to_the_optimizers_group_holds():
    model = make(LKTDDQN)
    model.policy.optimizer.param_groups[0]["temperature"], model.prior_std = 0, 7
    assert [model.learn(20).policy.optimizer.param_groups[0][name] for name in ("temperature", "prior_std")] == [0, 7]
