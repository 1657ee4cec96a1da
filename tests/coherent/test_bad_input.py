import gymnasium as gym
import numpy as np
import pytest
import torch as th
import yaml
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sb3_coherent_lktd import CoherentPPO
from tests.helpers import Call, ToyEnv, make, saved, toy_envs, weights


class StockBuffer(RolloutBuffer):
    pass


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("beta", 1.5),
        ("beta", "fast"),
        ("adaptive_noise", "often"),
        ("weight_std_init", 0),
        ("action_std_init", -1),
        ("learn_action_std", "sometimes"),
        ("learn_noise_features", 2),
        ("noise_lr_scale", float("nan")),
        ("restart_on_update", None),
        ("sequence_length", 2.5),
        ("max_storage_mb", -5),
        ("sde_sample_freq", 4),
        ("rollout_buffer_class", StockBuffer),
    ],
)
def test_a_wrong_value_is_refused_when_built_and_when_loaded(algo, name, value):
    file = saved(make(algo, "CartPole-v1"))
    for build in (lambda: make(algo, "CartPole-v1", **{name: value}), lambda: algo.load(file, **{name: value})):
        with pytest.raises(ValueError, match=f"`{name}` must be") as error:
            build()
        assert repr(value) in str(error.value)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"beta": 0.01, "policy_kwargs": {"beta": 0.5}}, "`beta` is 0.01 as an argument but 0.5 in `policy_kwargs`"),
        ({"action_std_init": 0.5, "policy_kwargs": {"log_std_init": 0}}, "`action_std_init`=0.5 and `log_std_init`=0"),
        ({"policy_kwargs": {"sequence_length": 8}}, "`sequence_length` is an argument of Coherent"),
        ({"policy_kwargs": {"squash_output": True}}, "`squash_output` must be False"),
        ({"policy_kwargs": {"full_std": False}}, "`full_std` must be True"),
        ({"policy": ActorCriticPolicy}, "`policy` must be .* got ActorCriticPolicy"),
    ],
)
def test_combinations_that_cannot_work(algo, settings, message):
    with pytest.raises(ValueError, match=message):
        make(algo, **settings)


def test_several_wrong_values_are_named_together(algo):
    with pytest.raises(ValueError, match=r"(?s)`beta` must be.*`noise_lr_scale` must be"):
        make(algo, beta=2, noise_lr_scale=-1)
    with pytest.raises(ValueError, match="`beta` must be"):
        make(algo).beta = 2


def test_one_value_given_twice_is_fine(algo):
    model = make(algo, beta="5e-1", action_std_init=1, policy_kwargs={"beta": 0.5, "log_std_init": 0})
    assert (model.policy.beta, model.policy.log_std.tolist()) == (0.5, [0, 0])


def test_yaml_as_users_type_it_gives_the_same_run(algo):
    typed = yaml.safe_load(
        """
        beta: 1e-1
        weight_std_init: None
        action_std_init: 5e-1
        learn_action_std: "false"
        noise_lr_scale: 2e0
        restart_on_update: yes
        sequence_length: 4e0
        max_storage_mb: 1e2
        """
    )
    clean = {"beta": 0.1, "action_std_init": 0.5, "learn_action_std": False, "noise_lr_scale": 2, "sequence_length": 4}
    assert th.equal(weights(make(algo, **typed).learn(32)), weights(make(algo, **clean, restart_on_update=True).learn(32)))
    assert make(algo, sequence_length="None").sequence_length is None


def test_too_much_storage_is_refused_beforehand(algo):
    # 4,096 blocks and the carried message, each of 2 x 513 x 514 float64 numbers
    with pytest.raises(ValueError, match=r"16,484\.1 MB, more than `max_storage_mb`=4096.*`sequence_length`"):
        make(algo, n_steps=4096, sequence_length=1, policy_kwargs={"net_arch": [512]})
    model = make(algo, max_storage_mb=0.002)
    for grow in (lambda env: algo.load(saved(model), env), model.set_env):
        with pytest.raises(ValueError, match="max_storage_mb"):
            grow(toy_envs(5, 5))
    assert model.learn(16).n_envs == 1


class Spoil(gym.Wrapper):
    """Put a value into the observation or the reward of one step."""

    def __init__(self, env, field, value, at):
        super().__init__(env)
        self.field, self.value, self.left = field, value, at

    def step(self, action):
        obs, reward, *rest = super().step(action)
        self.left -= 1
        if self.left == 0 and self.field == "reward":
            reward = self.value
        elif self.left == 0:
            (obs["position"] if isinstance(obs, dict) else obs)[0] = self.value
        return obs, reward, *rest


def assert_stops_with_good_weights(model, message):
    good = []
    with pytest.raises(ValueError, match=message):
        model.learn(100, callback=Call(start=lambda _: good.append(weights(model))))
    assert len(good) == 2
    assert th.equal(weights(type(model).load(saved(model), device="cpu")), good[-1])


@pytest.mark.parametrize("value", [np.nan, -np.inf])
@pytest.mark.parametrize("at", [20, 22], ids=["mid-episode", "last-step"])
@pytest.mark.parametrize("field", ["observation", "reward"])
def test_a_non_finite_step_stops_the_run(algo, field, at, value):
    assert_stops_with_good_weights(make(algo, Spoil(ToyEnv(), field, value, at)), f"Non-finite {field}")


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_normalization_survives_a_non_finite_step(algo):
    env = VecNormalize(DummyVecEnv([lambda: Spoil(ToyEnv(), "observation", np.nan, 20)]))
    model = make(algo, env)
    with pytest.raises(ValueError, match="Non-finite observation"):
        model.learn(100)
    assert np.isfinite(env.obs_rms.mean).all()
    assert weights(model.learn(32, reset_num_timesteps=False)).isfinite().all()


def test_a_non_finite_dict_observation_names_its_key(algo):
    env = Spoil(ToyEnv(spaces.Dict(position=spaces.Box(-1, 1, (2,)))), "observation", np.nan, 20)
    assert_stops_with_good_weights(make(algo, env, "MultiInputPolicy"), r"observation \(key 'position'\)")


def test_a_non_finite_first_observation_stops_the_run(algo):
    env = gym.wrappers.TransformObservation(ToyEnv(), lambda obs: obs * np.nan, None)
    with pytest.raises(ValueError, match="Non-finite observation"):
        make(algo, env).learn(16)
    assert not env.unwrapped.actions


def test_a_value_loss_that_overflows_stops_the_run(algo):
    assert_stops_with_good_weights(make(algo, Spoil(ToyEnv(), "reward", 1e25, 20)), "Non-finite value loss")


def test_a_non_finite_loss_is_never_applied(algo):
    model = make(algo).learn(16)
    good, model.vf_coef = weights(model), np.inf
    with pytest.raises(ValueError, match="Non-finite loss"):
        model.learn(16)
    assert th.equal(weights(model), good)


def test_a_diverging_run_is_a_value_error_with_finite_weights():
    model = make(CoherentPPO, learning_rate=1e3)
    with pytest.raises(ValueError, match="finite"):
        model.learn(500)
    assert weights(model).isfinite().all()
