"""CoherentTD3: noise of a set size on the actor's last layer."""

import inspect

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3 import TD3, HerReplayBuffer
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.noise import NormalActionNoise, OrnsteinUhlenbeckActionNoise
from stable_baselines3.td3.policies import Actor
from torch import nn

from sb3_coherent_lktd import CoherentTD3, CoherentTD3Policy
from tests.coherent.off_policy.helpers import before_tanh, make, still_envs
from tests.helpers import ToyEnv, saved, toy_envs, weights


def still_model(env, **kwargs):
    return make(CoherentTD3, env, gradient_steps=0, buffer_size=50_000, **kwargs)


@pytest.mark.parametrize(("target", "start", "bias"), [(0.1, 1e-2, 0), (0.1, 1, 0), (0.3, 0.1, 0), (0.1, 0.1, 1.5)])
def test_the_actions_move_by_the_target_from_any_start(target, start, bias):
    model = still_model(env := still_envs(*[50] * 20), beta=0.5, action_noise_std=target, weight_std_init=start)
    model.actor.mu[-2].bias.data += bias
    model.learn(20 * 600, log_interval=None)
    moved = np.tanh(before_tanh(env)[400:]) - model.predict(np.ones(3))[0]
    assert np.sqrt(np.square(moved).mean()) == pytest.approx(target, rel=0.15)


@pytest.mark.parametrize("beta", [0.05, 0.5, 1])
def test_the_noise_has_the_chains_autocorrelation(beta):
    model = still_model(env := still_envs(*[1000] * 100), beta=beta).learn(100 * 40, log_interval=None)
    noise = before_tanh(env) - np.arctanh(model.predict(np.ones(3))[0])
    assert np.corrcoef(noise[2:].ravel(), noise[:-2].ravel())[0, 1] == pytest.approx((1 - beta) ** 2, abs=0.05)


def test_an_update_is_td3s_own():
    def run(train):
        model = make(CoherentTD3, learning_starts=99).learn(10)
        train(model, 5, 8)
        return weights(model)

    assert run(CoherentTD3.train).equal(run(TD3.train))


class OwnLoop(CoherentTD3):
    def train(self, *args, **kwargs):
        super().train(*args, **kwargs)


def constant_cost(**kwargs):
    return gym.wrappers.TransformReward(ToyEnv(length=100, **kwargs), lambda _: -1.0)


def targets(model, monkeypatch):
    """Return the rewards and the discounts that SB3's loop is given."""
    seen = []
    monkeypatch.setattr(TD3, "train", lambda self, *_: seen.append(self.replay_buffer.sample(500, env=None)))
    model.train(1)
    (samples,) = seen
    return samples.rewards.numpy(), np.full((500, 1), model.gamma) if samples.discounts is None else samples.discounts.numpy()


@pytest.mark.parametrize(
    ("algo", "env", "arguments", "steps"),
    [
        (CoherentTD3, constant_cost, {}, 5),
        (CoherentTD3, ToyEnv, {}, 1),
        (CoherentTD3, constant_cost, {"adaptive_noise": False}, 1),
        (CoherentTD3, constant_cost, {"n_steps": 2}, 2),
        (CoherentTD3, constant_cost, {"replay_buffer_class": ReplayBuffer}, 1),
        (OwnLoop, constant_cost, {}, 1),
    ],
)
def test_targets_span_five_steps_after_a_search_unless_the_user_chose_them(algo, env, arguments, steps, monkeypatch):
    model = make(algo, env(), gamma=0.5, gradient_steps=0, **arguments).learn(250)
    buffer, (rewards, discounts) = model.replay_buffer, targets(model, monkeypatch)
    assert np.median(discounts) == 0.5**steps and model.replay_buffer is buffer
    if env is constant_cost:  # Near an episode's end the return is shorter, and so is its discount.
        np.testing.assert_allclose(rewards, -2 * (1 - discounts))


def test_a_search_with_dict_observations_trains_and_goes_on_after_loading(monkeypatch):
    space = spaces.Dict({"a": spaces.Box(-1, 1, (2,)), "b": spaces.Discrete(3)})
    model = make(CoherentTD3, constant_cost(observation_space=space), "MultiInputPolicy", gamma=0.5)
    loaded = CoherentTD3.load(saved(model.learn(110)), constant_cost(observation_space=space), gradient_steps=0).learn(50)
    assert np.median(targets(loaded, monkeypatch)[1]) == 0.5**5


def test_predict_adds_noise_only_on_request():
    model = make(CoherentTD3)
    plain, state = model.predict(np.ones(3))
    assert state is None and (plain == model.predict(np.ones(3), deterministic=True)[0]).all()
    noisy, state = model.predict(np.ones(3), deterministic=False)
    assert state is not None and (plain != noisy).all()


@pytest.mark.parametrize("noise", [NormalActionNoise, OrnsteinUhlenbeckActionNoise, type("Own", (NormalActionNoise,), {})])
def test_any_other_action_noise_is_added_as_it_is(noise):
    mean = np.zeros(2) if noise.__name__ == "Own" else np.full(2, 1e5)
    model = make(CoherentTD3, env := ToyEnv(), action_noise=noise(mean, np.full(2, 1e3))).learn(9)
    assert (np.abs(env.actions) == 1).all() and model.action_noise_std == 0.1 and type(model.to_plain().action_noise) is noise


def test_gaussian_action_noise_gives_its_size_and_is_not_added():
    with pytest.warns(match="`action_noise_std`=0.3"):
        model = make(CoherentTD3, action_noise=NormalActionNoise(np.zeros(2), np.full(2, 0.3)))
    assert weights(model.learn(9)).equal(weights(make(CoherentTD3, action_noise_std=0.3).learn(9)))


@pytest.mark.parametrize(
    "arguments",
    [
        lambda: {"env": toy_envs(3, 4), "n_steps": 3},
        lambda: {"env": ToyEnv(spaces.Box(0, 255, (36, 36, 1), np.uint8)), "policy": "CnnPolicy"},
        lambda: {
            "env": BitFlippingEnv(3, continuous=True, max_steps=3),
            "policy": "MultiInputPolicy",
            "replay_buffer_class": HerReplayBuffer,
            "learning_starts": 6,
        },
    ],
)
@pytest.mark.filterwarnings("ignore:`n_steps=3` is ignored", "ignore:Coherent exploration takes the place of")
def test_it_trains_saves_and_converts(arguments):
    model = make(CoherentTD3, buffer_size=60, beta=0.2, action_noise_std=0.4, **arguments()).learn(12)
    loaded, plain = CoherentTD3.load(saved(model), model.env), model.to_plain()
    assert (loaded.beta, loaded.action_noise_std) == (0.2, 0.4) and type(plain) is TD3
    assert loaded.policy.weight_log_std.equal(model.policy.weight_log_std)
    observation = model.observation_space.sample()
    for other in (loaded, CoherentTD3.from_plain(plain.learn(0))):
        np.testing.assert_array_equal(other.predict(observation)[0], model.predict(observation)[0])
        assert not weights(other).equal(weights(other.learn(12)))


def test_a_users_actor_gets_the_noise_before_its_own_transform():
    class Narrow(Actor):
        def forward(self, obs):
            return 0.5 + 0.2 * super().forward(obs)

    class Policy(CoherentTD3Policy):
        def make_actor(self, features_extractor=None):
            return Narrow(**self._update_features_extractor(self.actor_kwargs, features_extractor))

    make(CoherentTD3, env := still_envs(50), Policy, learning_rate=0, beta=0.5).learn(50)
    actions = np.array(env.envs[0].actions)
    assert actions.min() >= 0.3 and actions.max() <= 0.7 and (actions.std(0) > 0.005).all()


def test_an_actor_with_no_last_layer_is_refused():
    class Policy(CoherentTD3Policy):
        def make_actor(self, features_extractor=None):
            actor = super().make_actor(features_extractor)
            actor.mu = nn.Sequential(nn.Linear(3, 4), nn.AdaptiveAvgPool1d(2))
            return actor

    with pytest.raises(ValueError, match="`make_actor`"):
        make(CoherentTD3, policy=Policy)


@pytest.mark.parametrize("arguments", [{"action_noise_std": 0}, {"beta": 2}, {"policy_kwargs": {"action_std_init": 0.1}}])
def test_a_wrong_value_is_refused_by_name(arguments):
    with pytest.raises(ValueError, match=f"`{next(iter(arguments.get('policy_kwargs', arguments)))}`"):
        make(CoherentTD3, **arguments)


def test_the_parents_arguments_come_first_with_their_defaults():
    ours, stock = (list(inspect.signature(cls).parameters.values()) for cls in (CoherentTD3, TD3))
    assert [(each.name, each.default) for each in ours[: len(stock)]] == [(each.name, each.default) for each in stock]
    assert all(each.kind is each.KEYWORD_ONLY for each in ours[len(stock) :])


def test_a_deterministic_look_ahead_takes_no_noise_and_further_samples_differ():
    class Peeking(CoherentTD3):
        def _sample_action(self, *args):
            looks.append(self.predict(self._last_obs, deterministic=True)[0])
            actions = super()._sample_action(*args)
            others.append(super()._sample_action(*args)[0])
            return actions

    looks, others = [], []
    make(Peeking, env := still_envs(9), learning_rate=0).learn(9)
    make(CoherentTD3, usual := still_envs(9), learning_rate=0).learn(9)
    np.testing.assert_array_equal(before_tanh(env), before_tanh(usual))
    assert np.std(looks, axis=0).max() < 1e-5 < 0.01 < np.std(others, axis=0).min()


def test_the_ways_to_deploy_add_no_noise():
    model = make(CoherentTD3)
    for each in (model.policy, TD3.load(saved(model), device="cpu")):
        np.testing.assert_array_equal(each.predict(np.ones(3))[0], model.predict(np.ones(3), deterministic=True)[0])


@pytest.mark.filterwarnings("ignore:Coherent exploration takes")
def test_the_size_follows_an_action_noise_that_is_annealed_or_replaced():
    model = make(CoherentTD3, action_noise=NormalActionNoise(np.zeros(2), np.full(2, 0.4)))
    model.action_noise._sigma /= 2
    loaded = CoherentTD3.load(saved(model), action_noise=NormalActionNoise(np.zeros(2), np.full(2, 0.5)))
    assert (model.action_noise_std, loaded.action_noise_std) == pytest.approx((0.2, 0.5))


def test_a_target_that_is_out_of_reach_leaves_the_noise_finite():
    model = still_model(still_envs(50), action_noise_std=5, weight_std_init=30).learn(400, log_interval=None)
    assert 30 < model.policy.weight_log_std.exp().max() < 110


@pytest.mark.parametrize("in_mu", [False, True])
def test_a_head_that_gives_no_action_gets_no_noise(in_mu):
    class Predicting(Actor):
        def forward(self, obs):
            self.prediction = (self.mu if in_mu else self).get_submodule("head")(obs)
            return self.mu[3](self.mu[2](self.mu[1](self.mu[0](obs))))

    class Policy(CoherentTD3Policy):
        def make_actor(self, features_extractor=None):
            actor = Predicting(**self._update_features_extractor(self.actor_kwargs, features_extractor))
            (actor.mu if in_mu else actor).head = nn.Linear(3, 2)
            return actor

    if in_mu:
        with pytest.raises(ValueError, match="does not get that layer's noise"):
            make(CoherentTD3, policy=Policy)
    else:
        make(CoherentTD3, env := still_envs(20), Policy, learning_rate=0).learn(20)
        assert before_tanh(env).std(0).min() > 0.02


def test_an_actor_at_full_throttle_recovers():
    env = gym.wrappers.TransformReward(ToyEnv(action_space=spaces.Box(-1, 1, (1,))), lambda action: -(action**2))
    model = make(CoherentTD3, env, gamma=0.0, learning_rate=0.03, learning_starts=100, batch_size=32, policy_delay=1)
    model.actor.mu[-2].bias.data += 15  # In float32 the tanh has a slope of exactly 0 there.
    observations = np.random.default_rng(0).uniform(-1, 1, (20, 3))
    assert (model.predict(observations)[0] == 1).all()
    assert np.abs(model.learn(400).predict(observations)[0]).max() < 0.5
