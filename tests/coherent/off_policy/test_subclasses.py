"""Users' own actors, policies and algorithms, off policy."""

import warnings

import numpy as np
import pytest
import torch as th
from sb3_contrib import CrossQ
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.sac.policies import SACPolicy

from sb3_coherent_lktd import CoherentSAC, CoherentSACPolicy, CoherentTD3, CoherentTQC
from sb3_coherent_lktd.coherent.actor import CoherentActor
from tests.coherent.off_policy.helpers import before_tanh, make, still_envs
from tests.helpers import ToyEnv, passing_on, saved, toy_envs, weights

every_class = pytest.mark.parametrize("algo", [CoherentSAC, CoherentTQC, CoherentTD3])


def with_actor(algo, actor):
    class Policy(algo.policy_aliases["MlpPolicy"]):
        def make_actor(self, features_extractor=None):
            return actor(**self._update_features_extractor(self.actor_kwargs, features_extractor))

    return Policy


def acted(algo, policy="MlpPolicy"):
    """Return the mean, the spread and the autocorrelation of the actions before tanh."""
    make(algo, env := still_envs(*[100] * 50), policy, beta=0.05, gradient_steps=0).learn(1000, log_interval=None)
    actions = before_tanh(env)[..., 0]
    return actions.mean(), actions.std(), np.corrcoef(actions[1:].ravel(), actions[:-1].ravel())[0, 1]


def test_an_actors_own_mean_and_spread_are_acted_with_coherently(algo):
    class Shifted(CoherentActor):
        def get_action_dist_params(self, obs):
            mean, log_std, more = super().get_action_dist_params(obs)
            return 1.5 + 0.01 * mean, log_std.clamp(max=-2), more

    assert acted(algo, with_actor(algo, Shifted)) == pytest.approx((1.5, np.exp(-2), 0.95), abs=0.05)


class CallsLogStd(CoherentActor):
    def get_action_dist_params(self, obs):
        latent = self.latent_pi(obs)
        return self.mu(latent), self.log_std(latent), {}


class OwnSample(CoherentActor):
    def forward(self, obs, deterministic=False):
        mean, log_std, _ = self.get_action_dist_params(obs)
        return th.normal(mean, log_std.exp()).tanh()


@pytest.mark.parametrize(("actor", "name"), [(CallsLogStd, "get_action_dist_params"), (OwnSample, "forward")])
def test_what_cannot_be_honoured_is_refused_by_name_when_built(algo, actor, name):
    with pytest.raises(ValueError, match=f"`{actor.__name__}.{name}`"):
        make(algo, policy=with_actor(algo, actor))


def test_a_stock_actor_is_refused():
    class Policy(CoherentSACPolicy):
        make_actor = SACPolicy.make_actor

    with pytest.raises(ValueError, match=r"`make_actor`.*CoherentActor"):
        make(CoherentSAC, policy=Policy)


def test_crossq_is_told_what_works():
    with warnings.catch_warnings(), pytest.raises(UserWarning, match="CoherentSAC or CoherentTQC"):
        warnings.simplefilter("error", UserWarning)
        CrossQ(CoherentSACPolicy, ToyEnv(), learning_starts=0).learn(2)


def assert_called_and_harmless(calls, model, algo):
    trained = weights(model.learn(8))
    assert calls and trained.equal(weights(make(algo, toy_envs(3, 5)).learn(8)))


@pytest.mark.parametrize("name", ["forward", "action_log_prob", "get_action_dist_params", "extract_features"])
def test_an_actors_override_changes_nothing_else(algo, name):
    policy = with_actor(algo, passing_on(CoherentActor, name, calls := []))
    assert_called_and_harmless(calls, make(algo, toy_envs(3, 5), policy), algo)


@every_class
@pytest.mark.parametrize("name", ["predict", "_predict", "obs_to_tensor", "make_actor", "make_critic", "_build"])
def test_a_policys_override_changes_nothing_else(algo, name):
    policy = passing_on(algo.policy_aliases["MlpPolicy"], name, calls := [])
    assert_called_and_harmless(calls, make(algo, toy_envs(3, 5), policy), algo)


@every_class
@pytest.mark.parametrize("name", ["_sample_action", "_store_transition", "collect_rollouts", "train", "predict", "_on_step"])
def test_an_algorithms_override_changes_nothing_else(algo, name):
    assert_called_and_harmless(calls := [], make(passing_on(algo, name, calls), toy_envs(3, 5)), algo)


@every_class
def test_an_algorithm_that_chooses_its_own_actions_still_gets_the_chain(algo):
    class Own(algo):
        _sample_action = OffPolicyAlgorithm._sample_action

    assert acted(Own) == acted(algo) and acted(algo)[2] > 0.9


@every_class
def test_weights_go_to_and_from_the_stock_class(algo):
    for source, target in [(algo.plain_class, algo), (algo, algo.plain_class)]:
        trained, model = make(source, seed=1).learn(6), make(target)
        model.set_parameters(saved(trained), exact_match=False)
        assert model.predict(np.ones(3), deterministic=True)[0] == pytest.approx(
            trained.predict(np.ones(3), deterministic=True)[0]
        )
        assert not weights(model).equal(weights(model.learn(4))) and weights(model).isfinite().all()


@every_class
def test_a_users_optimizer_is_saved_and_loaded(algo):
    model = make(algo)
    model.actor.optimizer = th.optim.Adam(model.actor.parameters())
    loaded = algo.load(saved(model.learn(4)), ToyEnv(), device="cpu")
    assert weights(loaded).equal(weights(model)) and not weights(loaded.learn(4)).equal(weights(model))


@every_class
def test_an_algorithm_that_stores_its_own_steps_still_gets_the_chain(algo):
    class Own(algo):
        _store_transition = OffPolicyAlgorithm._store_transition

    assert acted(Own) == acted(algo)


@every_class
def test_a_users_buffer_is_built_at_its_full_size_only(algo):
    class Preloaded(ReplayBuffer):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.rewards[:20, 0], self.pos = np.arange(20), 20

    assert make(algo, replay_buffer_class=Preloaded).learn(3).replay_buffer.size() == 23


def test_the_settings_outlast_a_network_that_is_built_again(algo):
    model = make(algo, beta=0.05)
    model.policy._build(model.lr_schedule)
    model._create_aliases()
    assert model.learn(2).actor.beta == 0.05
