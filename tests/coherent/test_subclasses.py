"""Users' own policies and algorithms. Each result shows that the override ran, and that the chain still acted."""

import copy
import pickle
import threading

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from sb3_contrib import TRPO
from stable_baselines3.common.distributions import (
    DiagGaussianDistribution,
    SquashedDiagGaussianDistribution,
    StateDependentNoiseDistribution,
    kl_divergence,
)
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import MlpExtractor
from torch import nn

from sb3_coherent_lktd import CoherentActorCriticPolicy as Policy
from sb3_coherent_lktd import CoherentPPO
from sb3_coherent_lktd.coherent.buffers import CoherentRolloutBuffer
from tests import oracle
from tests.helpers import Call, Rollouts, ToyEnv, make, passing_on, saved, toy_envs, weights

WIDE = spaces.Box(-100, 100, (2,))
SLOW = {"beta": 0.02, "weight_std_init": 0.3, "action_std_init": 0.05}


def assert_coherent_and_consistent(model):
    """The noise lasts, and training finds the log-probabilities that acting stored."""
    model.lr_schedule, record = lambda _: 0.0, Rollouts()
    model.learn(96, record, log_interval=None)
    assert record.logs[-1]["rollout/noise_autocorrelation"] > 0.2  # about 0.35: the features are random
    for batch in model.rollout_buffer.get(8):
        actions = batch.actions.long().flatten() if isinstance(model.action_space, spaces.Discrete) else batch.actions
        log_prob = model.policy.evaluate_actions(batch.observations, actions)[1]
        th.testing.assert_close(log_prob, batch.old_log_prob, atol=2e-2, rtol=0)
    return record


class Shifted(Policy):
    def _get_action_dist_from_latent(self, latent_pi):
        return self.action_dist.proba_distribution(1.5 + 0.1 * th.tanh(self.action_net(latent_pi)), self.log_std)


def test_acting_the_likelihood_and_predict_use_the_policys_own_mean(algo):
    model = algo.load(saved(make(algo, ToyEnv(action_space=WIDE), Shifted, **SLOW)), ToyEnv(action_space=WIDE), device="cpu")
    record, policy = assert_coherent_and_consistent(model), model.policy
    observations, actions = record["observations"][:, 0], record["gaussian_actions"][:, 0]
    features = policy.mlp_extractor.policy_net(observations)
    residuals = actions - 1.5 - 0.1 * policy.action_net(features).tanh()
    stds = policy.weight_log_std.exp(), policy.log_std.exp()
    expected = oracle.log_probs(features, residuals, record["episode_starts"][:, 0], th.zeros(2, 6), *stds, 0.02)
    th.testing.assert_close(record["log_probs"][:, 0].double(), expected, atol=1e-3, rtol=0)
    for deterministic in (True, False):
        assert model.predict(np.zeros((500, 3)), deterministic=deterministic)[0].mean() == pytest.approx(1.5, abs=0.05)


def masked(logits, value=-1e8):
    return logits + th.tensor([0, value, 0])


class MaskedLatent(Policy):
    def _get_action_dist_from_latent(self, latent_pi):
        return self.action_dist.proba_distribution(action_logits=masked(self.action_net(latent_pi)))


class MaskedInPlace(Policy):
    def _get_action_dist_from_latent(self, latent_pi):
        distribution = super()._get_action_dist_from_latent(latent_pi)
        distribution.distribution.logits = masked(distribution.distribution.logits, -th.inf)
        return distribution


class MaskedByTorch(Policy):
    def _get_action_dist_from_latent(self, latent_pi):
        self.action_dist.distribution = th.distributions.Categorical(logits=masked(self.action_net(latent_pi)))
        return self.action_dist


class MaskedEverywhere(Policy):
    """It calls neither its parent's methods nor `_get_action_dist_from_latent`."""

    def get_distribution(self, obs):
        return self.action_dist.proba_distribution(masked(self.action_net(self.mlp_extractor.forward_actor(obs.float()))))

    def forward(self, obs, deterministic=False):
        distribution = self.get_distribution(obs)
        actions = distribution.get_actions(deterministic)
        return actions, self.predict_values(obs), distribution.log_prob(actions)

    def evaluate_actions(self, obs, actions):
        distribution = self.get_distribution(obs)
        return self.predict_values(obs), distribution.log_prob(actions), distribution.entropy()


@pytest.mark.parametrize("policy", [MaskedLatent, MaskedInPlace, MaskedByTorch, MaskedEverywhere])
def test_a_masked_choice_is_never_taken(algo, policy):
    env = ToyEnv(action_space=spaces.Discrete(3))
    model = make(algo, env, policy, **SLOW, n_steps=32, ent_coef=0.01).learn(64)
    assert_coherent_and_consistent(model)
    assert {*map(int, env.actions)} == {*model.predict(np.zeros((200, 3)))[0]} == {0, 2}
    assert (model.policy.get_distribution(th.zeros(1, 3)).distribution.probs[:, 1] < 1e-20).all()


class OwnHead(Policy):
    def _build(self, lr_schedule):
        self._build_mlp_extractor()
        self.head, self.value_net, self.log_std = nn.Linear(5, 2), nn.Linear(5, 1), nn.Parameter(th.zeros(2))
        self.optimizer = th.optim.Adam(self.parameters())

    def _get_action_dist_from_latent(self, latent_pi):
        return self.action_dist.proba_distribution(self.head(latent_pi), self.log_std)


class StateDependentStd(Policy):
    def _build_mlp_extractor(self):
        super()._build_mlp_extractor()
        self.head = nn.Linear(5, 2)

    def _get_action_dist_from_latent(self, latent_pi):
        return self.action_dist.proba_distribution(self.action_net(latent_pi), self.head(latent_pi) - 3)


class DeeperHead(Policy):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.head = nn.Linear(5, 2)
        self.action_net = nn.Sequential(self.head, nn.Tanh())
        self.optimizer = th.optim.Adam(self.parameters())


@pytest.mark.parametrize("policy", [OwnHead, StateDependentStd, DeeperHead])
def test_a_policys_own_layers_are_trained_beside_the_noise(algo, policy):
    model = make(algo, ToyEnv(action_space=WIDE), policy, **SLOW)
    before = copy.deepcopy(model.policy)
    trained = algo.load(saved(model.learn(32)), ToyEnv(action_space=WIDE), device="cpu")
    assert not trained.policy.head.weight.equal(before.head.weight)
    assert not trained.policy.weight_log_std.equal(before.weight_log_std)
    assert_coherent_and_consistent(trained)


class Halved(DiagGaussianDistribution):
    def proba_distribution(self, mean_actions, log_std):
        self.distribution = th.distributions.Normal(mean_actions / 2 + 0.3, log_std.exp())
        return self


@pytest.mark.parametrize(("distribution", "mode"), [(Halved, 0.3), (SquashedDiagGaussianDistribution, 0)])
def test_a_policys_own_distribution(algo, distribution, mode):
    class Custom(Policy):
        def _build(self, lr_schedule):
            self.action_dist = distribution(2)
            super()._build(lr_schedule)

    model = make(algo, ToyEnv(action_space=WIDE), Custom, **SLOW)
    record = assert_coherent_and_consistent(model)
    assert model.predict(np.zeros(3), deterministic=True)[0] == pytest.approx(mode)
    taken = th.as_tensor(model.rollout_buffer.actions)
    gaussians = record.rollouts[-1]["gaussian_actions"]
    th.testing.assert_close(taken, gaussians if distribution is Halved else gaussians.tanh())


METHODS = [
    "forward",
    "evaluate_actions",
    "extract_features",
    "predict_values",
    "get_distribution",
    "_get_action_dist_from_latent",
    "_predict",
    "predict",
    "obs_to_tensor",
    "set_training_mode",
    "make_features_extractor",
    "_build_mlp_extractor",
    "_build",
]


@pytest.mark.parametrize("name", METHODS)
def test_an_override_is_called_where_stock_calls_it_and_changes_nothing_else(algo, name):
    def run(cls, policy):
        calls = []
        model = make(cls, toy_envs(5, 9), passing_on(policy, name, calls))
        built = len(calls)
        model.learn(64)
        trained = len(calls)
        model.predict(np.zeros(3))
        return model, [built > 0, trained > built, len(calls) > trained]

    (model, ours), (_, stock) = run(algo, Policy), run(algo.plain_class, ActorCriticPolicy)
    assert any(stock) and all(np.greater_equal(ours, stock))
    th.testing.assert_close(weights(model), weights(make(algo, toy_envs(5, 9)).learn(64)))


@pytest.mark.parametrize("name", ["collect_rollouts", "train", "_setup_model", "_update_learning_rate", "_setup_learn"])
def test_an_algorithms_override_changes_nothing_else(algo, name):
    calls = []
    model = make(passing_on(algo, name, calls), toy_envs(5, 9)).learn(64)
    assert calls and weights(model).equal(weights(make(algo, toy_envs(5, 9)).learn(64)))
    assert weights(algo.load(saved(model), device="cpu")).equal(weights(model))


def test_an_algorithms_own_loops(algo):
    class Own(algo):
        def collect_rollouts(self, *args, **kwargs):
            return OnPolicyAlgorithm.collect_rollouts(self, *args, **kwargs)

        def train(self):
            for batch in self.rollout_buffer.get(8):
                th.testing.assert_close(self.policy.predict_values(batch.observations).flatten(), batch.old_values)
            algo.plain_class.train(self)

    model = make(Own, ToyEnv(action_space=WIDE), **SLOW)
    assert not weights(model).equal(weights(model.learn(32)))
    assert_coherent_and_consistent(model)


def test_evaluate_actions_sees_the_observations_of_the_values_that_it_returns():
    class Offset(Policy):
        def evaluate_actions(self, obs, actions):
            values, *rest = super().evaluate_actions(obs, actions)
            return values + obs[:, :1], *rest

    model = make(CoherentPPO, policy=Offset, n_steps=64, learning_rate=0.0).learn(64)
    buffer = model.rollout_buffer
    buffer.returns = buffer.values + buffer.observations[..., 0]
    model.train()
    assert model.logger.name_to_value["train/value_loss"] < 1e-10


class OwnSample(Policy):
    def _get_action_dist_from_latent(self, latent_pi):
        return DiagGaussianDistribution(2).proba_distribution(self.action_net(latent_pi), self.log_std)


class OwnLikelihood(Policy):
    def evaluate_actions(self, obs, actions):
        normal = th.distributions.Normal(self.action_net(self.mlp_extractor.forward_actor(obs)), 1)
        return self.predict_values(obs), normal.log_prob(actions).sum(1), None


class OwnScale(Policy):
    def _get_action_dist_from_latent(self, latent_pi):
        distribution = super()._get_action_dist_from_latent(latent_pi)
        distribution.distribution.scale = th.ones(2)
        return distribution


class OwnFamily(Policy):
    def _build(self, lr_schedule):
        self.action_dist = StateDependentNoiseDistribution(2)


@pytest.mark.parametrize(
    ("policy", "name"),
    [
        (OwnSample, "OwnSample._get_action_dist_from_latent"),
        (OwnLikelihood, "OwnLikelihood.evaluate_actions"),
        (OwnScale, "OwnScale._get_action_dist_from_latent"),
        (OwnFamily, "action_dist"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name_when_built(algo, policy, name):
    with pytest.raises(ValueError, match=f"`{name}`"):
        make(algo, policy=policy)


def test_a_policy_need_not_be_ready_when_it_is_built(algo):
    class Later(Policy):
        def _get_action_dist_from_latent(self, latent_pi):
            return self.action_dist.proba_distribution(self.action_net(latent_pi) + self.offset, self.log_std)

    model = make(algo, ToyEnv(action_space=WIDE), Later, **SLOW)
    model.policy.offset = 9
    assert assert_coherent_and_consistent(model)["gaussian_actions"].min() > 5


def test_another_algorithm_is_told_what_works():
    with pytest.warns(match="needs CoherentPPO or CoherentA2C"):
        TRPO(Policy, ToyEnv(), n_steps=8, batch_size=8, device="cpu").learn(8)
    with pytest.raises(ValueError, match="CoherentPPO or CoherentA2C"):
        TRPO(Policy, "CartPole-v1", n_steps=8, batch_size=8, device="cpu").learn(8)


@pytest.mark.parametrize("space", [WIDE, spaces.Discrete(3), spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2)], ids=str)
def test_the_shortcut_in_acting_gives_the_run_of_the_modules_and_yields_to_a_hook(algo, space):
    calls, fast, slow = [], *(make(algo, ToyEnv(action_space=space)) for _ in range(2))
    late_hook = Call(step=lambda call: call.n_calls > 1 or slow.policy.value_net.register_forward_hook(note))

    def note(*_):
        calls.append(slow.policy.training)

    for model, callback in (fast, None), (slow, late_hook):
        model.set_random_seed(0)
        model.learn(32, callback)
    assert weights(fast).equal(weights(slow)) and calls.count(False) >= 32


def test_a_head_that_a_callback_puts_in_is_the_one_that_trains(algo):
    def replace(callback):
        if not callback.n_calls:
            policy.value_net = head
            policy.optimizer = th.optim.Adam(policy.parameters())

    model = make(algo)
    policy, head = model.policy, copy.deepcopy(model.policy.value_net)
    before = head.weight.clone()
    model.learn(32, Call(start=replace))
    assert not head.weight.equal(before)


@pytest.mark.parametrize("way", ["patched method", "global hook"])
def test_the_shortcut_skips_no_code_of_the_users(algo, way):
    model, calls = make(algo), []
    if way == "patched method":
        extract = model.policy.extract_features
        model.policy.extract_features = lambda obs: calls.append(1) or extract(obs)
        model.learn(16)
    else:
        with nn.modules.module.register_module_forward_hook(
            lambda module, *_: calls.append(module is model.policy.action_net)
        ):
            model.learn(16)
    assert sum(calls) > 16


def test_another_thread_can_predict_in_the_middle_of_a_step(algo):
    def interrupt(*_):
        if threading.current_thread() is threading.main_thread():
            thread = threading.Thread(target=lambda: answers.append(model.predict(np.zeros((7, 3)), deterministic=True)))
            thread.start()
            thread.join()

    model, answers = make(algo), []
    model.policy.value_net.register_forward_hook(interrupt)
    assert weights(model.learn(32)).equal(weights(make(algo).learn(32))) and len(answers) > 32


@pytest.mark.parametrize("at", [1, 16, 17, 18])
def test_learning_goes_on_after_ctrl_c(algo, at):
    def interrupt(*_):
        if len(calls) == at:
            raise KeyboardInterrupt

    model, calls = make(algo), []
    model.policy.value_net.register_forward_hook(lambda *_: calls.append(1) or interrupt())
    with pytest.raises(KeyboardInterrupt):
        model.learn(64)
    assert model.policy(th.zeros(1, 3))[2].isfinite()
    for each in (model, algo.load(saved(model), ToyEnv())):
        assert weights(each.learn(32, reset_num_timesteps=False)).isfinite().all()


def test_a_callback_can_anneal_both_noises(algo):
    def anneal(call):
        call.model.policy.log_std.data -= 1
        call.model.policy.weight_log_std.data -= 1

    record = Rollouts()
    make(algo, ToyEnv(action_space=WIDE), learning_rate=0.0).learn(96, [Call(start=anneal), record])
    assert record["gaussian_actions"][:16].std() > 0.2 and record["gaussian_actions"][-16:].std() < 0.02


def test_a_buffers_own_get_reaches_the_critic():
    class Shifting(CoherentRolloutBuffer):
        def get(self, batch_size=None):
            return (batch._replace(observations=batch.observations + 100) for batch in super().get(batch_size))

    model, seen = make(CoherentPPO, rollout_buffer_class=Shifting, n_steps=64).learn(64), []
    model.policy.mlp_extractor.value_net.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    model.train()
    assert th.cat(seen).min() > 98


def test_the_network_can_be_replaced_by_a_wider_one_in_the_constructor(algo):
    class Wider(Policy):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.mlp_extractor = MlpExtractor(3, [9], nn.Tanh, "cpu")
            self.action_net, self.value_net = nn.Linear(9, 2), nn.Linear(9, 1)
            self.optimizer = th.optim.Adam(self.parameters())

    assert_coherent_and_consistent(make(algo, ToyEnv(action_space=WIDE), Wider, beta=0.02).learn(16))


@pytest.mark.parametrize("space", [spaces.Discrete(3), spaces.MultiBinary(1)], ids=str)
def test_the_divergence_is_that_of_the_choices(space):
    policies = [make(CoherentPPO, ToyEnv(action_space=space), seed=seed).policy for seed in (0, 1)]
    policies[1].action_net.bias.data[0] = 1
    first, second = (policy.get_distribution(th.ones(1, 3)) for policy in policies)
    p, q = first.distribution.probs, second.distribution.probs
    if p.numel() == 1:
        p, q = (th.cat([each, 1 - each]) for each in (p, q))
    assert kl_divergence(first, second).item() == pytest.approx((p * (p / q).log()).sum().item(), rel=1e-3)


def test_a_policy_with_a_users_distribution_can_be_pickled():
    policy = make(CoherentPPO).policy
    policy.action_dist = Halved(2)
    assert pickle.loads(pickle.dumps(policy)).predict(np.zeros(3), deterministic=True)[0] == pytest.approx(0.3)


def test_a_setting_is_saved_after_the_policy_was_copied(algo):
    model = make(algo)
    model.policy = copy.deepcopy(model.policy)
    model.beta = 0.3
    assert algo.load(saved(model)).beta == 0.3
