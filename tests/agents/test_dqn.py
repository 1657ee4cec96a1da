import copy
import inspect
import io

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch as th
from gymnasium import spaces
from scipy import stats
from stable_baselines3 import DQN, HerReplayBuffer
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.vec_env import VecNormalize
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_coherent_lktd import LKTDDQN, LKTDSARSA, CoherentDQN, CoherentDQNPolicy, envs
from sb3_coherent_lktd.posterior import plots
from studies.known_tasks import RareReward
from tests.agents.helpers import Masked, make
from tests.helpers import Call, Extractor, ToyEnv, passing_on, saved, toy_envs, weights

IMAGE = spaces.Box(0, 255, (36, 36, 1), np.uint8)
CASES = {
    "vector": (None, {}),
    "discrete": (spaces.Discrete(5), {}),
    "image": (
        IMAGE,
        {"policy": "CnnPolicy", "policy_kwargs": {"net_arch": [], "features_extractor_kwargs": {"features_dim": 8}}},
    ),
    "dict": (spaces.Dict(a=spaces.Discrete(3), b=spaces.Box(-1, 1, (2,))), {"policy": "MultiInputPolicy"}),
    "extractor": (None, {"policy_kwargs": {"features_extractor_class": Extractor, "activation_fn": th.nn.Tanh}}),
    "n_steps": (None, {"n_steps": 3}),
    "memory": (
        None,
        {"optimize_memory_usage": True, "replay_buffer_kwargs": {"handle_timeout_termination": False}, "buffer_size": 30},
    ),
}
OBSERVATIONS = np.random.default_rng(0).uniform(-1, 1, (50, 3)).astype(np.float32)
pytestmark = pytest.mark.filterwarnings("ignore::sb3_coherent_lktd.PosteriorWarning", "ignore:The last trajectory")


@pytest.mark.parametrize("case", CASES)
def test_it_trains_saves_resumes_and_converts(case):
    space, kwargs = CASES[case]
    model = make(toy_envs(11, 7, observation_space=space, action_space=spaces.Discrete(3)), **copy.deepcopy(kwargs))
    learned = [*model.q_net.q_net.parameters(), *model.q_net.features_extractor.parameters()]
    before = [parameter.clone() for parameter in learned]
    observations = model.learn(80).get_env().reset()
    assert not any(old.equal(new) for old, new in zip(before, learned, strict=True))
    q, loaded = model.predict_q(observations), CoherentDQN.load(saved(model), model.get_env())
    np.testing.assert_array_equal(loaded.predict_q(observations).samples, q.samples)
    assert q.samples.shape == (64, 2, 3) and loaded.policy.learner.updates == model.policy.learner.updates
    mean = model._q_samples(observations).mean(0)
    np.testing.assert_array_equal(model.predict(observations, deterministic=True)[0], mean.argmax(1))
    plain = DQN.load(saved(model.to_plain()))
    plain.policy.eval()
    np.testing.assert_allclose(plain.q_net(plain.policy.obs_to_tensor(observations)[0]).detach(), mean, atol=1e-2, rtol=1e-3)
    assert loaded.learn(40)._n_updates > model._n_updates


def test_it_takes_dqns_arguments_in_their_order():
    assert [*inspect.signature(CoherentDQN).parameters][:-5] == [*inspect.signature(DQN).parameters]


def test_her_and_vec_normalize():
    env = VecNormalize(make_vec_env(lambda: BitFlippingEnv(4, max_steps=4), 2), norm_obs=False)
    model = make(env, "MultiInputPolicy", replay_buffer_class=HerReplayBuffer).learn(100)
    assert np.isfinite(model.predict_q(env.reset(), raw=True).samples).all()
    assert model._n_updates == 22


def test_batches_are_in_the_units_of_vec_normalize():
    env = VecNormalize(toy_envs(11, action_space=spaces.Discrete(3), scale=100))
    model = make(env, n_steps=1).learn(60)
    batch, buffer = model._sample_batch(20), model.replay_buffer
    np.testing.assert_allclose(batch.observations, env.normalize_obs(buffer.observations[batch.identities, 0]))
    np.testing.assert_allclose(batch.outcomes[0].rewards, env.normalize_reward(buffer.rewards[batch.identities, 0]))


def test_it_solves_a_deep_sea_that_random_actions_would_not():
    model = CoherentDQN("MlpPolicy", gym.make(envs.DEEP_SEA_ID, size=10), train_freq=1, seed=0)
    model.learn(6000, lambda *_: sum(list(model.ep_success_buffer)[-20:]) < 16)
    assert model.num_timesteps < 6000  # Random actions find the goal once in 10,000 steps.


def test_rare_rewards_do_not_blow_the_weights_up():
    model = CoherentDQN("MlpPolicy", RareReward(), gamma=0.9, seed=601).learn(1500)
    assert weights(model).abs().max() < 1e4


def test_the_units_of_rewards_and_observations_do_not_matter():
    def train(factor, scale, shift):
        env = gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda reward: factor * reward)
        env = gym.wrappers.TransformObservation(env, lambda item: scale * item + shift, spaces.Box(-np.inf, np.inf, (4,)))
        model = make(env, learning_starts=100).learn(100)
        model.train(5, 16)
        return model.predict_q(model.replay_buffer.observations[:50, 0]).samples / factor

    expected = train(1, 1, 0)
    for units in (1000, np.float32([1, 100, 0.01, 8]), np.float32([3, -50, 0, 9])), (0.001, 1, 0):
        np.testing.assert_allclose(train(*units), expected, atol=0.02 * np.abs(expected).max())


def test_state_carries_the_member():
    model = make().learn(40)
    samples, (actions, state) = model._q_samples(OBSERVATIONS), model.predict(OBSERVATIONS)
    np.testing.assert_array_equal(actions, samples[state[0], range(50)].argmax(1))
    starts = np.arange(50) < 25
    changed = model.predict(OBSERVATIONS, state, starts)[1][0] != state[0]
    assert changed[:25].any() and not changed[25:].any() and len({*state[0]}) == 4
    model.beta = 1
    assert (model.predict(OBSERVATIONS, state)[1][0] != state[0]).all()


def test_an_environment_keeps_its_member_for_an_episode():
    seen = []
    make(toy_envs(5, 5, action_space=spaces.Discrete(3))).learn(120, Call(step=lambda it: seen.append(it.model._members)))
    episodes = np.reshape(seen, (12, 5, 2))
    assert (episodes == episodes[:, :1]).all() and len({*episodes[:, 0, 0]}) > 2


def test_the_interval_is_students():
    q = make().learn(40).predict_q(OBSERVATIONS, level=0.9)
    np.testing.assert_allclose(
        q.mean - q.lower, stats.t.ppf(0.95, 63) * q.samples.std(0, ddof=1) * (65 / 64) ** 0.5, rtol=1e-3
    )
    np.testing.assert_allclose(q.regret, q.samples.max(2).mean(0)[:, None] - q.mean, atol=1e-4)


def test_a_config_for_dqn_keeps_its_epsilon_and_gets_one_warning():
    with pytest.warns(UserWarning, match="`learning_rate`, `target_update_interval`: no effect") as caught:
        model = make(learning_rate=1e-3, target_update_interval=10, exploration_final_eps=0.2)
    assert len(caught) == 1 and [model.exploration_schedule(progress) for progress in (1, 0)] == [1, 0.2]
    assert make().learn(30).exploration_rate == 0


@pytest.mark.parametrize(("n_steps", "discounts"), [(None, [0.99, 0.99**5]), (1, [0.99]), (3, [0.99**3])])
def test_n_steps(n_steps, discounts):
    model = make(ToyEnv(action_space=spaces.Discrete(3), length=500), n_steps=n_steps).learn(100)
    assert CoherentDQN.load(saved(make()), n_steps=n_steps)._chooses_steps == (n_steps is None)
    assert [np.median(item.discounts) for item in model._sample_batch(99).outcomes] == pytest.approx(discounts)


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"n_chains": 1, "beta": 2}, "(?s)`n_chains`.*`beta`"),
        ({"n_chains": 10**6}, "max_storage_mb"),
        ({"gamma": 1.5}, "`gamma`"),
        ({"policy": DQNPolicy}, "`policy`"),
        ({"policy_kwargs": {"n_chains": 3}}, "`n_chains`"),
        ({"policy_kwargs": {"activation_fn": th.nn.PReLU}}, "`activation_fn`"),
        ({"env": ToyEnv()}, "`action_space`"),
    ],
)
def test_bad_arguments_are_named(kwargs, message):
    with pytest.raises(ValueError, match=message):
        make(**kwargs)


def test_a_seed_repeats_and_the_logs_show_the_members():
    first, second = (make(n_chains="4").learn(40) for _ in range(2))
    assert weights(first).equal(weights(second))
    assert min(first.logger.name_to_value[f"train/{name}"] for name in ("gain", "chain_std", "loss", "return_size")) > 0


def test_overrides_run():
    class Policy(CoherentDQNPolicy):
        def _predict(self, obs, deterministic=True):
            return self.q_net(obs)[:, :2].argmax(1)

    class Model(CoherentDQN):
        def predict(self, observation, state=None, episode_start=None, deterministic=False):
            actions, state = super().predict(observation, state, episode_start, deterministic)
            return actions + 1, state

    env, calls = ToyEnv(action_space=spaces.Discrete(3)), []
    make(env, Policy, Model, replay_buffer_class=passing_on(ReplayBuffer, "sample", calls)).learn(100)
    assert {*map(int, env.actions[20:])} == {1, 2} and len(calls) == 40


def test_overrides_that_cannot_work_are_refused():
    class Policy(CoherentDQNPolicy):
        make_q_net = DQNPolicy.make_q_net

    class Model(CoherentDQN):
        train = DQN.train

    with pytest.raises(ValueError, match="`make_q_net`"):
        make(policy=Policy)
    with pytest.raises(ValueError, match="`train`"):
        make(cls=Model).learn(40)


def test_a_policy_saves_alone(tmp_path):
    model = make().learn(40)
    model.policy.save(tmp_path / "policy")
    assert CoherentDQNPolicy.load(tmp_path / "policy").q_net(th.ones(1, 3)).equal(model.q_net(th.ones(1, 3)))


@pytest.mark.parametrize("cls", [CoherentDQN, LKTDDQN, LKTDSARSA])
class TestEveryClass:
    def test_to_plain_exports(self, cls):
        model, file = make(cls=cls).learn(60), io.BytesIO()
        plain = model.to_plain()
        assert type(plain) is DQN and type(plain.policy) is DQNPolicy
        th.onnx.export(plain.q_net, (th.as_tensor(OBSERVATIONS),), file, input_names=["obs"], dynamo=False)
        (values,) = onnxruntime.InferenceSession(file.getvalue()).run(None, {"obs": OBSERVATIONS})
        np.testing.assert_array_equal(values.argmax(1), model.predict(OBSERVATIONS, deterministic=True)[0])

    def test_masks_hold_in_predictions(self, cls):
        model = make(cls=cls, exploration_final_eps=0.5).learn(80)
        masks = np.arange(3) != model.predict(OBSERVATIONS, deterministic=True)[0][:, None]
        for actor in model, *map(model.ensemble_policy, ("mean", "vote", "lower")):
            for deterministic in False, True:
                assert masks[range(50), actor.predict(OBSERVATIONS, deterministic=deterministic, action_masks=masks)[0]].all()
        q = model.predict_q(OBSERVATIONS, action_masks=masks)
        assert np.isneginf(q.upper[~masks]).all() and not q.votes[~masks].any() and np.isfinite(q.regret[masks]).all()
        with pytest.raises(ValueError, match="allows no action"):
            model.predict(OBSERVATIONS[0], action_masks=[0, 0, 0])

    @pytest.mark.filterwarnings("ignore:The TD errors have a size")
    def test_masks_hold_in_training(self, cls):
        extra = (
            {} if cls is CoherentDQN else {"target_update_interval": 20, "learning_rate": 1e-2, "exploration_final_eps": 0.02}
        )
        model = make(Masked(), cls=cls, gamma=0.5, train_freq=1, buffer_size=200, **extra).learn(600)
        # Action 2 in state 1 would be worth 10 or more, and raise this.
        assert model.q_net(th.tensor([0]))[0, 2].item() == pytest.approx(10.5 / 0.75, abs=1)


def test_an_attribute_named_action_masks_is_no_method():
    env = ToyEnv(action_space=spaces.Discrete(3))
    env.action_masks = np.zeros(3)
    assert make(env, cls=LKTDDQN).learn(8).num_timesteps == 8


def test_the_plots_show_the_members():
    model = make().learn(40)
    shares = plots.plot_vote_map(model, cells=4).axes[0].images[0].get_array()
    np.testing.assert_array_equal(shares.ravel(), plots.predict_grid(model, 4)[0].votes[:, 0])


def test_a_warm_start_through_the_q_network_lasts():
    trained, fresh = (make(RareReward(), gamma=0.5, train_freq=1, seed=seed) for seed in range(2))
    observations = trained.learn(200).replay_buffer.observations[:50, 0]
    trained.q_net.q_net.layers()[-1][1].data += 50  # Nothing but the warm start could give such values.
    fresh.q_net.load_state_dict(trained.q_net.state_dict())
    assert fresh.learn(21)._n_updates == 1
    np.testing.assert_allclose(*(model._q_samples(observations).mean(0) for model in (fresh, trained)), rtol=0.2)


def test_optimism_is_not_centred_where_episodes_end():
    """As a cost for each step it would teach the agent to end them."""
    endless, ending = make().learn(60), make(gym.make("CartPole-v1")).learn(200)
    assert [model._trainer().rule(model._sample_batch(8)).centring for model in (endless, ending)] == [1, 0]
