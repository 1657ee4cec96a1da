import copy
import inspect

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import DDPG, SAC, TD3, HerReplayBuffer
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.vec_env import VecNormalize
from stable_baselines3.td3.policies import TD3Policy

from sb3_coherent_lktd import CoherentDDPG, CoherentDDPGPolicy
from sb3_coherent_lktd.agents import ddpg
from sb3_coherent_lktd.agents.config import DDPGConfig
from sb3_coherent_lktd.posterior import plots
from studies.rescaled import in_other_units
from tests.agents.helpers import make_ddpg as make
from tests.agents.test_dqn import CASES, OBSERVATIONS
from tests.helpers import Call, Extractor, ToyEnv, passing_on, saved, toy_envs, weights

CONFIG = DDPGConfig()
WIDE = spaces.Box(np.float32([0, -3]), np.float32([500, 1]))
pytestmark = pytest.mark.filterwarnings("ignore:The last trajectory")


class Aim(gym.Env):
    """A step costs the squared distance of the action from the observation."""

    observation_space, action_space = spaces.Box(-0.7, 0.7, (2,)), spaces.Box(-1, 1, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.np_random.uniform(-0.7, 0.7, 2).astype(np.float32)
        return self.state, {}

    def step(self, action):
        reward = 1 - float(np.square(action - self.state).sum())
        return self.reset()[0], reward, False, False, {}


class Cart(gym.Env):
    """The action pushes a cart, and a step costs its distance from 0. So an action pays only through the states after it."""

    observation_space, action_space = spaces.Box(-3, 3, (2,)), spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.age = np.float32([self.np_random.choice([-1, 1]), 0]), 0
        return self.state, {}

    def step(self, action):
        position, speed = self.state
        self.state, self.age = np.float32([position + 0.3 * speed, 0.9 * speed + 0.3 * action[0]]).clip(-3, 3), self.age + 1
        return self.state, -abs(float(position)), False, self.age == 20, {}


class Still(ToyEnv):
    """One observation for ever, and rewards that rise through an episode or are only noise."""

    def step(self, action):
        _, _, *rest = super().step(action)
        return np.zeros(3, np.float32), self.has_signal * self.age + self.reward_noise * self.np_random.normal(), *rest


def added_noise(has_signal, updates=10**6, reward_noise=0.0, **kwargs):
    """Return the (episodes, steps, dimensions) training actions of an actor that rests at 0."""
    env = Still(length=100)
    env.has_signal, env.reward_noise = has_signal, reward_noise
    model = make(env, learning_starts=0, gradient_steps=0, **kwargs)
    model.policy.actor_learner.moving.layers()[-1][0].data.zero_()
    model.policy.learner.updates = updates
    model.learn(2000)
    return np.reshape(env.actions, (20, 100, 2))[:, 1:]


def lag_one(actions):
    return (actions[:, 1:] * actions[:, :-1]).mean() / np.square(actions).mean()


@pytest.mark.parametrize("case", CASES)
def test_it_trains_saves_resumes_and_converts(case):
    space, kwargs = CASES[case]
    model = make(toy_envs(11, 7, observation_space=space, action_space=WIDE), **copy.deepcopy(kwargs))
    learned = [*model.actor.parameters(), *model.critic.parameters()]
    before = [parameter.clone() for parameter in learned]
    observations = model.learn(60).get_env().reset()
    assert not any(old.equal(new) for old, new in zip(before, learned, strict=True))
    q, loaded = model.predict_q(observations), CoherentDDPG.load(saved(model), model.get_env())
    assert q.samples.shape == (64, 2) and weights(loaded).equal(weights(model))
    np.testing.assert_array_equal(loaded.predict_q(observations).samples, q.samples)

    plain = TD3.load(saved(model.to_plain()))
    np.testing.assert_allclose(plain.predict(observations)[0], model.predict(observations)[0], rtol=1e-3, atol=1e-2)
    tensor, actions, model.prior_scale = model.policy.obs_to_tensor(observations)[0], th.rand(2, 2), 0
    th.testing.assert_close(plain.critic_target(tensor, actions), model.critic(tensor, actions), rtol=1e-3, atol=1)
    assert loaded.learn(40)._n_updates > model._n_updates


def test_it_learns_the_best_actions_and_their_values():
    model, states = (
        CoherentDDPG("MlpPolicy", Aim(), gamma=0.5, learning_starts=300, n_steps=1, train_freq=1, seed=0),
        OBSERVATIONS[:, :2] / 2,
    )
    assert np.abs(model.learn(900).predict(states)[0] - states).mean() < 0.07
    value = 1 - 2 * CONFIG.target_noise**2  # of what follows, which has the targets' noise
    for actions in states, states + 0.3:
        expected = 1 - np.square(actions - states).sum(1) + value
        assert np.abs(model.predict_q(states, actions).mean - expected).mean() < 0.12
        networks = model._action_values(th.as_tensor(states), th.as_tensor(actions)).mean(0)
        assert np.abs(networks - expected).mean() < 0.12


def test_it_learns_actions_that_pay_only_later():
    model = CoherentDDPG("MlpPolicy", Cart(), gamma=0.9, learning_starts=300, seed=0)
    assert evaluate_policy(model, model.get_env())[0] < -15
    assert evaluate_policy(model.learn(1300), model.get_env())[0] > -6  # The best return is about -4.5.


def test_the_units_of_rewards_observations_and_actions_do_not_matter():
    def train(reward, **units):
        model = make(in_other_units(gym.make("Pendulum-v1"), reward, **units), learning_starts=100).learn(100)
        model.train(6, 32)
        observations = model.replay_buffer.observations[:50, 0]
        return model.predict_q(observations).samples / reward, model.policy.scale_action(model.predict(observations)[0])

    expected = train(1)
    for found in train(1000, observations=(990, 1010), actions=(0, 500)), train(0.001):
        for ours, theirs in zip(found, expected, strict=True):
            np.testing.assert_allclose(ours, theirs, atol=0.03 * np.abs(theirs).max())


@pytest.mark.parametrize("beta", [0.1, 1])
def test_calm_noise_has_its_size_and_lasts_as_beta_says(beta):
    noise = added_noise(1, beta=beta)
    assert noise.std() == pytest.approx(CONFIG.calm_noise, rel=0.1)
    assert lag_one(noise) == pytest.approx(CONFIG.lasting_share * (1 - beta), abs=0.08)


def test_calm_noise_starts_large():
    expected = np.random.normal(0, (1 + CONFIG.calm_noise) / 2, 10**5).clip(-1, 1).std()
    assert added_noise(1, updates=CONFIG.noise_half_life).std() == pytest.approx(expected, rel=0.1)


@pytest.mark.parametrize("reward_noise", [0, 1])
def test_a_bold_episode_follows_one_with_no_signal(reward_noise):
    noise = added_noise(0, reward_noise=reward_noise)
    assert noise[::2].std() == pytest.approx(CONFIG.calm_noise, rel=0.15)
    assert noise[1::2].std() > 0.6 and lag_one(noise[1::2]) > 0.9


def test_a_users_action_noise_is_added():
    assert added_noise(1, action_noise=NormalActionNoise(np.full(2, 0.3), np.zeros(2))).mean() == pytest.approx(0.3, abs=0.03)


def test_predict_has_noise_only_on_request_and_state_carries_it():
    model = make(beta=0.0)
    actions, state = model.predict(OBSERVATIONS)
    assert state is None and (actions == model.predict(OBSERVATIONS, deterministic=True)[0]).all()
    noisy, state = model.predict(OBSERVATIONS, deterministic=False)
    assert (noisy - actions).std() == pytest.approx(CONFIG.calm_noise, rel=0.3)
    starts = np.arange(50) < 25
    changed = (model.predict(OBSERVATIONS, state, starts, deterministic=False)[1][0] != state[0]).any((1, 2))
    assert (changed == starts).all()
    with pytest.raises(ValueError, match="`state`"):
        model.predict(OBSERVATIONS[:3], state, deterministic=False)


def test_predict_q_takes_actions_in_the_environments_units():
    model = make(ToyEnv(action_space=WIDE), learning_starts=40).learn(44)
    own, actions = model.predict_q(OBSERVATIONS), model.predict(OBSERVATIONS)[0]
    assert all(getattr(own, name).shape == (50,) for name in ("mean", "std", "lower", "upper", "votes", "regret"))
    np.testing.assert_allclose(model.predict_q(OBSERVATIONS, actions).samples, own.samples, rtol=1e-3, atol=0.1)
    q = model.predict_q(OBSERVATIONS, [500, -3])
    np.testing.assert_allclose(q.mean - own.mean, np.mean([500, -3]) - actions.mean(1), rtol=0.4)  # The reward is their mean.
    np.testing.assert_array_equal(q.votes, (q.samples >= own.samples).mean(0))
    assert model.predict_q(OBSERVATIONS[0], actions).mean.shape == (50,) and model.predict_q(OBSERVATIONS[0]).mean.shape == ()
    for wrong in [501, 0], [np.nan, 0], actions[:3], [1, 0, 0]:
        with pytest.raises(ValueError, match="`actions`"):
            model.predict_q(OBSERVATIONS, wrong)


def test_the_members_disagree_where_there_is_no_data():
    model = make(prior_scale=6).learn(100)
    far, near = (model._action_values(th.as_tensor(size * OBSERVATIONS), th.zeros(50, 2)).std(0).mean() for size in (30, 1))
    assert far > 5 * near


def test_the_plots_take_one_dimension_of_the_action():
    model, observation = make(ToyEnv(action_space=WIDE)).learn(40), OBSERVATIONS[0]
    mean, own = plots.plot_q_curve(model, observation, 1).axes[0].lines
    action = model.predict(observation)[0]
    actions = np.stack(np.broadcast_arrays(action[0], mean.get_xdata()), 1)
    np.testing.assert_allclose(mean.get_ydata(), model.predict_q(observation, actions).mean, rtol=1e-4)
    assert own.get_xdata()[0] == pytest.approx(action[1]) and [*mean.get_xdata()[[0, -1]]] == [-3, 1]
    panels = plots.plot_vote_map(model, cells=3, action_dimension=1).axes[:5]
    assert panels[-1].get_title() == "action[1] = 1" and (sum(ax.images[0].get_array() for ax in panels) == 1).all()
    assert plots.plot_q_densities(model, observation).axes[0].get_legend().texts[1].get_text().startswith("action[0] = 125")
    values, (low, high) = plots.predict_grid(model, 4)[0].mean, plots.plot_value_surface(model, cells=4).axes[0].get_zlim()
    assert low < values.min() < values.max() < high < low + 1.5 * np.ptp(values)
    with pytest.raises(ValueError, match="`action_dimension`"):
        plots.plot_q_curve(model, observation, 2)


def test_her_vec_normalize_and_callbacks():
    def envs():
        return VecNormalize(make_vec_env(lambda: BitFlippingEnv(3, continuous=True, max_steps=4), 2), norm_obs=False)

    model = make(env := envs(), "MultiInputPolicy", replay_buffer_class=HerReplayBuffer)
    model.learn(60, evaluation := EvalCallback(envs(), eval_freq=10, n_eval_episodes=2, verbose=0))
    assert np.isfinite(evaluation.best_mean_reward) and np.isfinite(model.predict_q(env.reset()).samples).all()
    model = make(env := VecNormalize(toy_envs(11, scale=100))).learn(40)
    normalized = env.normalize_obs(OBSERVATIONS)
    np.testing.assert_array_equal(model.predict_q(OBSERVATIONS, raw=True).samples, model.predict_q(normalized).samples)


def test_the_number_of_environments_may_change():
    model = make(toy_envs(11, 7), action_noise=NormalActionNoise(np.zeros(2), np.ones(2))).learn(40)
    model.set_env(toy_envs(5, 6, 7))
    assert model.learn(30, reset_num_timesteps=False).num_timesteps == 70
    assert CoherentDDPG.load(saved(model), ToyEnv()).learn(30).n_envs == 1


def test_an_action_may_have_several_axes():
    model = make(ToyEnv(action_space=spaces.Box(0, 2, (2, 3)))).learn(40)
    assert model.predict_q(OBSERVATIONS, model.predict(OBSERVATIONS, deterministic=False)[0]).mean.shape == (50,)


@pytest.mark.parametrize(("plain", "dynamo"), [(False, False), (False, True), (True, False)])
def test_the_actor_exports_to_onnx(plain, dynamo, tmp_path):
    model, file = make().learn(40), str(tmp_path / "actor.onnx")
    actor = (model.to_plain() if plain else model).actor
    th.onnx.export(actor, (th.as_tensor(OBSERVATIONS),), file, input_names=["obs"], dynamo=dynamo)
    (actions,) = onnxruntime.InferenceSession(file).run(None, {"obs": OBSERVATIONS})
    np.testing.assert_allclose(actions, model.predict(OBSERVATIONS)[0], atol=1e-4)


def test_it_takes_ddpgs_arguments_in_their_order():
    assert [*inspect.signature(CoherentDDPG).parameters][:-6] == [*inspect.signature(DDPG).parameters]


def test_a_config_for_another_class_gets_one_warning():
    policy_kwargs = {"log_std_init": -3, "n_critics": 2}
    with pytest.warns(UserWarning, match="`learning_rate`, `tau`, `ent_coef`, `policy_delay`, `log_std_init`") as caught:
        model = make(learning_rate=1e-3, tau=0.02, ent_coef="auto", policy_delay=2, policy_kwargs=policy_kwargs)
    assert len(caught) == 1 and weights(model.learn(30)).equal(weights(make().learn(30)))
    with pytest.raises(TypeError, match="`n_chain`"):
        make(n_chain=3)


@pytest.mark.filterwarnings("error")
def test_a_saved_model_does_not_depend_on_the_default_sizes(monkeypatch):
    model = CoherentDDPG("MlpPolicy", ToyEnv())
    file = saved(model)
    monkeypatch.setitem(ddpg.NET_ARCH, "qf", (3,))
    assert weights(CoherentDDPG.load(file)).equal(weights(model))


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"n_chains": 1, "beta": 2}, "(?s)`n_chains`.*`beta`"),
        ({"n_chains": 10**6}, "max_storage_mb"),
        ({"learning_starts": -1}, "`learning_starts`"),
        ({"policy": TD3Policy}, "`policy`"),
        ({"env": ToyEnv(action_space=spaces.Discrete(2))}, "`action_space`"),
        ({"env": ToyEnv(action_space=spaces.Box(-np.inf, 1, (2,)))}, "`action_space`"),
    ],
)
def test_bad_arguments_are_named(kwargs, message):
    with pytest.raises(ValueError, match=message):
        make(**kwargs)


def test_overrides_run_or_are_refused():
    class Policy(CoherentDDPGPolicy):
        def _predict(self, observation, deterministic=False):
            return super()._predict(observation, deterministic).abs()

    class Stock(CoherentDDPGPolicy):
        make_actor = TD3Policy.make_actor

    class Model(CoherentDDPG):
        train = TD3.train

    env, calls = ToyEnv(), []
    make(env, Policy, replay_buffer_class=passing_on(ReplayBuffer, "sample", calls)).learn(40)
    assert np.min(env.actions[20:]) >= 0 and len(calls) > CONFIG.first_batches
    with pytest.raises(ValueError, match="`make_actor`"):
        make(policy=Stock)
    with pytest.raises(ValueError, match="`train`"):
        make(cls=Model).learn(40)


def test_a_warm_start_and_a_policy_saved_alone(tmp_path):
    trained, fresh = make().learn(60), make(seed=1)
    for name in "actor", "critic":
        getattr(fresh, name).load_state_dict(getattr(trained, name).state_dict())
    th.testing.assert_close(fresh.policy.actor_learner.moving.weights(), trained.actor.network.weights())
    th.testing.assert_close(fresh.policy.learner.moving.weights(), trained.critic.weights())
    trained.policy.save(tmp_path / "policy")
    loaded = CoherentDDPGPolicy.load(tmp_path / "policy")
    np.testing.assert_array_equal(loaded.predict(OBSERVATIONS)[0], trained.predict(OBSERVATIONS)[0])


def test_a_callback_that_predicts_does_not_change_the_run():
    watched = make().learn(40, Call(step=lambda it: it.model.predict_q(OBSERVATIONS)))
    assert weights(watched).equal(weights(make().learn(40)))


@pytest.mark.filterwarnings("ignore:.*no effect")
def test_load_takes_the_config_that_the_model_was_made_with():
    config = {"use_sde": True, "policy_kwargs": {"log_std_init": -3}}
    file = saved(CoherentDDPG("MlpPolicy", ToyEnv(), **config))
    loaded = CoherentDDPG.load(file, ToyEnv(), custom_objects={"n_steps": 1}, **config).learn(40)
    assert loaded._sample_batch(20).outcomes[0].discounts.min() == pytest.approx(0.99)


def test_n_steps_works_with_dict_observations():
    model = make(ToyEnv(CASES["dict"][0]), "MultiInputPolicy", n_steps=2).learn(30)
    assert model._sample_batch(20).outcomes[0].discounts.min() == pytest.approx(0.99**2)


def test_a_pretrained_extractor_is_kept_and_can_be_frozen():
    model, pretrained = make(policy_kwargs={"features_extractor_class": Extractor}), Extractor(ToyEnv().observation_space)
    model.actor.features_extractor.load_state_dict(pretrained.state_dict())
    model.actor.features_extractor.requires_grad_(False)
    th.testing.assert_close([*model.learn(40).critic.features_extractor.parameters()], [*pretrained.parameters()])


def test_no_two_members_have_the_same_rows():
    assert len(make(n_chains=9).policy.learner.even_share(256, 4).rows.unique(dim=0)) == 9


def test_mu_gives_the_actions_that_predict_does():
    model = make(ToyEnv(scale=50)).learn(60)
    with th.no_grad():
        np.testing.assert_allclose(model.actor.mu(th.as_tensor(OBSERVATIONS)), model.predict(OBSERVATIONS)[0], atol=1e-6)


@pytest.mark.filterwarnings("ignore:.*no effect")
def test_it_takes_the_policy_kwargs_that_sac_has_used():
    SAC("MlpPolicy", ToyEnv(), policy_kwargs=(policy_kwargs := {"net_arch": [8]}), buffer_size=10)
    assert "use_sde" in policy_kwargs and make(policy_kwargs=policy_kwargs).learn(30)._n_updates == 5
