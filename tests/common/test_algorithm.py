import json
import os
import pickle
import threading
import zipfile

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3 import A2C, DQN
from stable_baselines3.common.buffers import NStepReplayBuffer
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sb3_coherent_lktd import LKTDDQN, QEnsembleCallback
from sb3_coherent_lktd.common import saving
from sb3_coherent_lktd.common.algorithm import CheckedAlgorithm
from sb3_coherent_lktd.common.settings import View
from tests.common.test_settings import Noise
from tests.helpers import Call, ToyEnv, saved

DATA = os.path.join(os.path.dirname(__file__), "..", "data")


class NoisyA2C(CheckedAlgorithm, A2C):
    beta, steps = View(), View()

    def __init__(self, *args, beta=0.1, _init_setup_model=True, **kwargs):
        self.settings = Noise(beta=beta)
        super().__init__(*args, _init_setup_model=_init_setup_model, **kwargs)


def dqn(algo=LKTDDQN, env=None, policy="MlpPolicy", **kwargs):
    env = env or ToyEnv(action_space=spaces.Discrete(2))
    return algo(policy, env, learning_starts=5, buffer_size=100, seed=0, policy_kwargs={"net_arch": [4]}, **kwargs)


def test_settings_are_saved_as_plain_values_and_read_on_load():
    model = NoisyA2C("MlpPolicy", ToyEnv(), beta=0.3)
    header = json.loads(zipfile.ZipFile(file := saved(model)).read("data"))
    assert (header["beta"], header["steps"], header["format_version"]) == (0.3, None, 4)
    assert "settings" not in header and "beta" not in vars(model)
    assert NoisyA2C.load(file).settings == Noise(0.3)
    assert NoisyA2C.load(file, steps="4", custom_objects={"beta": 0.5}).settings == Noise(0.5, 4)
    with pytest.raises(ValueError, match=r"(?s)`beta`.*`steps`"):
        NoisyA2C.load(file, beta=2, steps=0)


def test_a_model_knows_the_format_that_it_came_from():
    released = LKTDDQN.load(f"{DATA}/LKTDDQN-format-1.zip")
    models = dqn(), LKTDDQN.load(saved(dqn(DQN))), released, LKTDDQN.load(saved(released))
    assert [model._loaded_format for model in models] == [None, 0, 1, 4]


@pytest.mark.parametrize("what", ["on-policy model", "model", "buffer", "ensemble"])
def test_a_failed_save_keeps_the_earlier_file(what, tmp_path):
    callback = QEnsembleCallback(3, 1)
    model = NoisyA2C("MlpPolicy", ToyEnv()) if what == "on-policy model" else dqn().learn(20, callback)
    save = {"buffer": lambda path: model.save_replay_buffer(path), "ensemble": callback.save}.get(what, model.save)
    save(tmp_path / "saved")
    (path,) = tmp_path.iterdir()
    before, model.lock = path.read_bytes(), threading.Lock()
    if what != "on-policy model":
        model.replay_buffer.lock = callback.ensemble.updates = model.lock
    with pytest.raises(TypeError, match="pickle"):
        save(tmp_path / "saved")
    assert [*tmp_path.iterdir()] == [path] and path.read_bytes() == before


def test_saving_follows_links_keeps_permissions_and_makes_folders(tmp_path):
    with pytest.warns(UserWarning, match="does not exist"), saving.replacing(tmp_path / "new" / "a", "zip") as file:
        file.write(b"first")
    (real := tmp_path / "new" / "a.zip").chmod(0o640)
    (link := tmp_path / "latest.zip").symlink_to(real)
    with saving.replacing(str(link), "zip") as file:
        file.write(b"second")
    assert link.is_symlink() and real.read_bytes() == b"second" and real.stat().st_mode & 0o777 == 0o640


class OneNaN(gym.Wrapper):
    def __init__(self, env, what):
        super().__init__(env)
        self.what, self.steps = what, 0

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        self.steps += 1
        if self.steps == 15 and self.what == "observation":
            (observation["x"] if isinstance(observation, dict) else observation)[0] = np.nan
        return observation, np.nan if self.steps == 15 and self.what == "reward" else reward, *rest


@pytest.mark.parametrize("what", ["observation", "reward"])
@pytest.mark.parametrize("policy", ["MlpPolicy", "MultiInputPolicy"])
def test_one_nan_leaves_the_statistics_of_the_last_good_step(what, policy):
    space = spaces.Dict(x=spaces.Box(-1, 1, (3,))) if policy == "MultiInputPolicy" else None
    env = VecNormalize(DummyVecEnv([lambda: OneNaN(ToyEnv(space, spaces.Discrete(2)), what)]))
    model, history = dqn(env=env, policy=policy), []
    with pytest.raises(ValueError, match=f"Non-finite {what}"):
        model.learn(30, Call(step=lambda _: history.append(pickle.dumps((env.obs_rms, env.ret_rms)))))
    assert pickle.dumps((env.obs_rms, env.ret_rms)) == history[13]
    model.learn(20, reset_num_timesteps=False)
    assert np.isfinite(env.ret_rms.var) and model.replay_buffer.size() == 34


def test_gamma_and_n_steps_reach_the_buffer_of_a_stock_file():
    file = saved(dqn(DQN, n_steps=3))
    buffer = LKTDDQN.load(file, gamma=0.5).replay_buffer
    assert (buffer.gamma, buffer.n_steps) == (0.5, 3)
    assert not isinstance(LKTDDQN.load(file, n_steps=1).replay_buffer, NStepReplayBuffer)
    assert LKTDDQN.load(saved(dqn(DQN)), n_steps=2).replay_buffer.n_steps == 2
    own = dqn(DQN, replay_buffer_class=NStepReplayBuffer, replay_buffer_kwargs={"n_steps": 4, "gamma": 0.7})
    assert LKTDDQN.load(saved(own)).replay_buffer.gamma == 0.7
