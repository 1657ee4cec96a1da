"""What both agents do around their update: the warm-up, the number of updates, `config`, and the normalization."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.envs import IdentityEnv, IdentityEnvBox, IdentityEnvMultiBinary, IdentityEnvMultiDiscrete
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_coherent_lktd import CoherentDDPG, CoherentDQN
from sb3_coherent_lktd.common.returns import ReturnStatistics, return_range
from tests.agents import helpers
from tests.agents.test_dqn import CASES, OBSERVATIONS
from tests.helpers import Call, ToyEnv, saved, toy_envs, weights

both = pytest.mark.parametrize("cls", [CoherentDQN, CoherentDDPG])


def actions(cls):
    return {"action_space": spaces.Discrete(3) if cls is CoherentDQN else None}


def make(cls, env=None, *args, **kwargs):
    return (helpers.make if cls is CoherentDQN else helpers.make_ddpg)(env, *args, **{"train_freq": 2} | kwargs)


@th.no_grad()
def network_values(model):
    observations = th.as_tensor(OBSERVATIONS)
    if isinstance(model, CoherentDQN):
        return model.q_net.member_values(observations).numpy()
    return model.critic.member_values(observations, th.zeros(50, 2)).numpy()


@pytest.mark.parametrize(
    ("cls", "env", "steps"),
    [
        (CoherentDQN, lambda: IdentityEnv(4), 1200),
        (CoherentDQN, lambda: IdentityEnvMultiDiscrete(4), 1200),
        (CoherentDQN, lambda: IdentityEnvMultiBinary(4), 1200),
        (CoherentDDPG, lambda: IdentityEnvBox(eps=0.5), 400),
    ],
)
def test_sb3s_identity_tasks(cls, env, steps):
    model = cls("MlpPolicy", env(), gamma=0.4 if cls is CoherentDQN else 0.95, learning_starts=100, seed=3)
    assert evaluate_policy(model, model.get_env(), 5)[0] < 70
    assert evaluate_policy(model.learn(steps), model.get_env(), 20)[0] > 90


@both
def test_short_calls_of_learn_add_up(cls):
    model = make(cls)
    assert [model.learn(16)._n_updates for _ in range(4)] == [0, 6, 14, 22] and model.learning_starts == 20


@both
def test_a_model_without_its_buffer_refills_it_with_its_own_actions(cls, monkeypatch):
    model = cls.load(saved(make(cls).learn(60)), ToyEnv(**actions(cls)))
    monkeypatch.setattr(model.action_space, "sample", None)
    before = weights(model)
    assert weights(model.learn(20, reset_num_timesteps=False)).equal(before)
    assert not weights(model.learn(2, reset_num_timesteps=False)).equal(before)


@both
def test_a_checkpoint_keeps_the_users_warm_up(cls):
    files, model = [], make(cls).learn(16)
    model.learn(2, Call(step=lambda it: files.append(saved(it.model))))
    assert cls.load(files[0]).learning_starts == 20


@both
@pytest.mark.parametrize(("given", "updates"), [({}, 30), ({"gradient_steps": 1}, 6)])
def test_the_updates_follow_the_number_of_environments_unless_they_are_set(cls, given, updates):
    model = make(cls, toy_envs(*[7] * 5, **actions(cls)), **given).learn(80)
    assert model._n_updates == updates
    loaded = cls.load(saved(model), toy_envs(7, 7, **actions(cls))).learn(4)
    assert loaded.gradient_steps == (1 if given else 2)
    assert cls.load(saved(model), toy_envs(7, 7, **actions(cls)), gradient_steps=5).learn(4).gradient_steps == 5
    model.gradient_steps = 1
    assert model.learn(10).gradient_steps == 1


@both
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("case", ["vector", "dict"])
def test_n_steps_holds_for_a_one_step_buffer_with_no_warning(cls, case, tmp_path):
    space, kwargs = CASES[case]
    make(cls, ToyEnv(space, **actions(cls)), **kwargs).learn(20).save_replay_buffer(tmp_path / "buffer")
    model = make(cls, ToyEnv(space, **actions(cls)), n_steps=4, **kwargs)
    model.load_replay_buffer(tmp_path / "buffer")
    assert model._sample_batch(50).outcomes[0].discounts.min() == pytest.approx(0.99**4)


@both
def test_config_changes_the_update_and_is_saved(cls, tmp_path):
    model = make(cls, config={"critic_damping": "1e1", "output_scale": 1}).learn(30)
    assert not weights(model).equal(weights(make(cls, config={"output_scale": 1}).learn(30)))
    loaded = cls.load(saved(model), config={"target_rate": 0.5})
    assert (loaded.config.critic_damping, loaded.policy.learner.config.target_rate) == (10, 0.5)
    np.testing.assert_array_equal(network_values(loaded), network_values(model))
    model.policy.save(tmp_path / "policy")
    assert type(model.policy).load(tmp_path / "policy").config == model.config
    with pytest.raises(ValueError, match=r"`output_scale` must be 1\.0"):
        cls.load(saved(model), config={"output_scale": 2})


@both
@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"critic_gian": 0.1}, "no `critic_gian`. Did you mean `critic_gain`"),
        ({"recent_share": 2}, "`recent_share` must be a number in"),
        ({"prior_scale": 1}, "`prior_scale` is an argument"),
        (["critic_gain"], "`config` must be a mapping"),
    ],
)
def test_a_wrong_config_is_refused_when_building_and_when_loading(cls, config, message):
    with pytest.raises(ValueError, match=message):
        make(cls, config=config)
    with pytest.raises(ValueError, match=message):
        cls.load(saved(make(cls)), config=config)


@both
def test_a_shift_of_the_rewards_only_shifts_the_values(cls):
    def train(shift):
        env = gym.wrappers.TransformReward(ToyEnv(**actions(cls)), lambda reward: reward + shift)
        return make(cls, env, gamma=0.9, learning_starts=60).learn(70)

    plain = train(0)
    for shift in 5, -20:
        values = network_values(plain)
        np.testing.assert_allclose(network_values(train(shift)) - shift / (1 - 0.9), values, atol=0.01 * values.std())


@both
def test_load_takes_a_changed_config_in_any_form(cls):
    model = make(cls)
    file, model.config.target_rate = saved(model), 0.5
    for arguments in {"config": model.config}, {"custom_objects": {"config": {"target_rate": 0.5}}}:
        assert cls.load(file, **arguments).config.target_rate == 0.5


def test_a_first_gain_outside_its_limits_is_refused():
    with pytest.raises(ValueError, match="`critic_gain` must be from `min_gain`"):
        make(CoherentDQN, config={"critic_gain": 1e-3})
    assert make(CoherentDQN, config={"critic_gain": 1e-3, "gain_rate": 0}).learn(30).policy.learner.gain == 1e-3


@both
@pytest.mark.parametrize("reward", [-1, 1])
def test_it_trains_with_no_discount_before_any_episode_has_ended(cls, reward):
    env = gym.wrappers.TransformReward(ToyEnv(**actions(cls)), lambda _: reward)
    assert (reward * network_values(make(cls, env, gamma=1.0).learn(30)).mean(0) > 0).all()


@both
@pytest.mark.parametrize("name", ["reward", "observation"])
def test_a_nan_in_the_buffer_leaves_the_model_as_it_was(cls, name):
    model = make(cls).learn(30)
    before = network_values(model)
    getattr(model.replay_buffer, f"{name}s")[:] = np.nan
    with pytest.raises(ValueError, match=f"Non-finite {name}"):
        model.train(1, 16)
    np.testing.assert_array_equal(network_values(model), before)


@both
def test_only_a_model_that_was_given_a_log_carries_a_model_of_the_behaviour(cls):
    online = make(cls).learn(30)
    logged = cls.load(saved(cls.from_transitions(online.replay_buffer)))
    assert [any("behaviour" in key for key in model.policy.state_dict()) for model in (online, logged)] == [False, True]


def test_coherent_dqn_scales_its_prior_functions_by_the_real_spread_of_noisy_returns():
    """With independent rewards of standard deviation 1, that spread is 7. Taking them as correlated would give 100."""
    rng = np.random.default_rng(0)
    env = gym.wrappers.TransformReward(gym.make("MountainCar-v0"), lambda _: rng.normal())
    assert 5 < CoherentDQN("MlpPolicy", env, seed=0).learn(600).q_net.returns.moments.size < 15


@pytest.mark.parametrize("correlated", [True, False])
def test_the_returns_statistics_are_those_of_a_constant_critic(correlated):
    rng, statistics = np.random.default_rng(0), ReturnStatistics()
    rewards, ends = rng.normal(3, 2, 500), rng.random(500) < 0.1
    statistics.follow(rewards, np.where(ends, 0, 0.9), ends, centre=True, correlated=correlated)
    steps = 1 / (1 - 0.9 * (1 - ends.mean()))
    errors = [
        reward + 0.9 * rewards.mean() * steps * (not end) - rewards.mean() * steps
        for reward, end in zip(rewards, ends, strict=True)
    ]
    variance = np.mean(
        [error**2 * (steps**2 if correlated and not end else steps) for error, end in zip(errors, ends, strict=True)]
    )
    assert np.mean(errors) == pytest.approx(0, abs=1e-9)
    assert (statistics.moments.mean, statistics.moments.size) == pytest.approx((rewards.mean() * steps, variance**0.5))


def test_the_range_of_the_returns():
    assert return_range(np.array([1.0, 2.0, -5.0]), np.array([0.5, 0.75, 0.0])) == (-5, 8)
    assert return_range(np.array([0.0, 1.0]), np.ones(2)) == (0, np.inf)
