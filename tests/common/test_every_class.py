"""What holds for all of the algorithms."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from sb3_contrib import QRDQN
from stable_baselines3.common.callbacks import CallbackList, EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import SubprocVecEnv, VecNormalize

from sb3_coherent_lktd import LKTDDQN, LKTDSARSA, CoherentDQN, LKTDPolicy
from sb3_coherent_lktd.zoo.registration import ALGORITHMS, register
from tests.agents.helpers import Masked, make
from tests.helpers import Call, ToyEnv

DISCRETE = CoherentDQN, LKTDDQN, LKTDSARSA
OFF_POLICY = [cls for cls in ALGORITHMS.values() if issubclass(cls, OffPolicyAlgorithm)]


def build(cls, **kwargs):
    env = ToyEnv(action_space=spaces.Discrete(3) if cls in DISCRETE else None, length=50)
    kwargs |= {"buffer_size": 100, "learning_starts": 100} if cls in OFF_POLICY else {}
    return cls("MlpPolicy", env, seed=0, policy_kwargs={"net_arch": [4]}, **kwargs)


@pytest.mark.parametrize("cls", ALGORITHMS.values())
def test_predict_refuses_what_is_not_finite(cls):
    model = build(cls)
    for observation in np.array([0, np.nan, 0]), np.array([[0, 0, 0], [np.inf, 0, 0]]):
        with pytest.raises(ValueError, match="NaN or an infinity"):
            model.predict(observation, deterministic=True)


@pytest.mark.parametrize("cls", OFF_POLICY)
def test_no_return_crosses_the_reset_of_a_second_learn(cls):
    buffer = build(cls, n_steps=3).learn(8).learn(8).learn(8, reset_num_timesteps=False).replay_buffer
    assert buffer.dones.nonzero()[0].tolist() == buffer.timeouts.nonzero()[0].tolist() == [7]


@pytest.mark.parametrize("context", [th.no_grad, th.inference_mode])
@pytest.mark.parametrize("offline", [False, True])
def test_ctrl_c_leaves_autograd_as_it_was(offline, context):
    def interrupt(_):
        entered.append(context())
        entered[0].__enter__()  # as if it struck before the `with` block had begun
        raise KeyboardInterrupt

    model, entered = make().learn(24), []
    with pytest.raises(KeyboardInterrupt):
        (model.learn_offline if offline else model.learn)(5, Call(step=interrupt))
    assert th.is_grad_enabled() and not th.is_inference_mode_enabled()
    entered[0].__exit__(None, None, None)


@pytest.mark.parametrize("cls", DISCRETE)
def test_an_eval_callback_obeys_the_masks(cls, tmp_path):
    def envs(count):
        return VecNormalize(make_vec_env(lambda: gym.wrappers.FlattenObservation(Masked()), count), norm_obs=False)

    evaluation = EvalCallback(envs(2), eval_freq=4, best_model_save_path=tmp_path, verbose=0)
    model = make(envs(1), cls=cls)
    model.q_net.register_forward_hook(lambda *call: call[2] + th.tensor([0, 0, 1e6]))  # It would always take action 2.
    model.learn(8, CallbackList([evaluation]))
    assert evaluation.best_mean_reward == 43 and (tmp_path / "best_model.zip").exists()


def test_the_zoos_environment_for_playing_offers_its_masks(monkeypatch):
    register()
    from rl_zoo3 import create_test_env

    monkeypatch.setitem(gym.registry, "Masked-v0", gym.envs.registration.EnvSpec("Masked-v0", lambda **_: Masked()))
    env, model = create_test_env("Masked-v0", hyperparams={}, should_render=False), make(Masked())
    model.q_net.register_forward_hook(lambda *call: call[2] + th.tensor([0, 0, 1e6]))
    env.reset()
    observations = env.step([2])[0]
    assert model.predict(observations, deterministic=True)[0] < 2 == model.predict(observations + 0, deterministic=True)[0]


def test_masks_may_have_the_shape_of_a_board():
    model, board = make(ToyEnv(action_space=spaces.Discrete(6))), np.arange(6).reshape(2, 3)
    assert model.predict(np.zeros(3), action_masks=board == 4)[0] == 4
    assert model.predict(np.zeros((2, 3)), action_masks=[board == 1, board == 5])[0].tolist() == [1, 5]


class WithAttribute(ToyEnv):
    action_masks = np.zeros(3)


@pytest.mark.parametrize("env", [Masked, lambda: WithAttribute(action_space=spaces.Discrete(3))])
def test_other_processes_tell_a_method_from_an_attribute(env):
    envs = make_vec_env(env, 2, vec_env_cls=SubprocVecEnv, vec_env_kwargs={"start_method": "fork"})
    assert make(envs).learn(16)._has_masks == (env is Masked)
    envs.close()


def test_qr_dqn_is_refused_with_what_works():
    with pytest.raises(ValueError, match=r"QRDQN.*LKTDDQN"):
        QRDQN(LKTDPolicy, "CartPole-v1")
