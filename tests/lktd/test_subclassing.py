"""What users override in DQN, its policy and its Q-network holds in the LKTD classes and in the swap."""

import copy

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import DQN, PPO, SAC, TD3
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.dqn.policies import DQNPolicy, QNetwork
from torch.nn import functional as F

from sb3_coherent_lktd import LKTD, LKTDDQN, LKTDSARSA, LKTDPolicy
from tests.helpers import ToyEnv, saved, weights
from tests.lktd import oracle
from tests.lktd.helpers import Counter, discrete_env, make
from tests.lktd.test_sarsa import assert_next_actions_were_taken

GREEDY = {"learning_starts": 0, "exploration_initial_eps": 0, "exploration_final_eps": 0}
ALGORITHM_METHODS = [
    "_setup_model",
    "_setup_lr_schedule",
    "_create_aliases",
    "_setup_learn",
    "collect_rollouts",
    "_sample_action",
    "predict",
    "_store_transition",
    "_update_info_buffer",
    "_update_current_progress_remaining",
    "_on_step",
    "train",
    "_update_learning_rate",
    "dump_logs",
    "set_random_seed",
    "_excluded_save_params",
    "_get_torch_save_params",
    "get_parameters",
    "set_parameters",
]
POLICY_METHODS = [
    "_build",
    "make_q_net",
    "make_features_extractor",
    "predict",
    "obs_to_tensor",
    "_predict",
    "set_training_mode",
]
NETWORK_METHODS = ["forward", "extract_features", "_predict", "set_training_mode", "train"]


def watching(base, names, calls):
    """Return a subclass whose methods note that they were called."""

    def override(name):
        def method(self, *args, **kwargs):
            calls.append(name)
            return getattr(super(subclass, self), name)(*args, **kwargs)

        return method

    subclass = type("Watching", (base,), {name: override(name) for name in names})
    return subclass


def policy_with(network, base=LKTDPolicy):
    class Policy(base):
        def make_q_net(self):
            return network(**self._update_features_extractor(self.net_args))

    return Policy


def actions_of(model):
    return np.array(model.env.envs[0].unwrapped.actions)


def test_every_method_of_the_algorithm_is_called(algo):
    calls = []
    cls = watching(algo, ALGORITHM_METHODS, calls)
    cls.load(saved(make(cls).learn(48)))
    assert {*calls} == {*ALGORITHM_METHODS}


@pytest.mark.parametrize("inverse_temperature", [None, 1])
def test_every_method_of_the_policy_and_the_network_is_called_as_often_as_in_dqn(inverse_temperature):
    def calls_of(cls, **kwargs):
        calls = [], []
        policy = watching(policy_with(watching(QNetwork, NETWORK_METHODS, calls[1])), POLICY_METHODS, calls[0])
        make(cls, policy=policy, **GREEDY, **kwargs).learn(20)
        return [sorted(part) for part in calls]

    ours = calls_of(LKTDDQN, action_inverse_temperature=inverse_temperature)
    assert ours == calls_of(DQN) and [{*part} for part in ours] == [{*POLICY_METHODS}, {*NETWORK_METHODS}]


class Masked(QNetwork):
    def _predict(self, observation, deterministic=True):
        return self(observation)[:, 1:].argmax(1) + 1


@pytest.mark.parametrize("inverse_temperature", [None, 0])
def test_an_action_that_the_network_masks_is_never_taken(algo, inverse_temperature):
    model = make(algo, policy=policy_with(Masked), action_inverse_temperature=inverse_temperature, **GREEDY).learn(40)
    assert actions_of(model).min() > 0


def test_boltzmann_exploration_says_when_it_has_to_skip_an_override():
    class Direct(QNetwork):
        def _predict(self, observation, deterministic=True):
            return self.forward(observation).argmax(1)

    model = make(LKTDDQN, policy=policy_with(Direct), action_inverse_temperature=0)
    with pytest.warns(match="`_predict` .* skips it"):
        assert {*model.predict(np.zeros((99, 3)))[0]} == {0, 1, 2} and model.predict(np.zeros(3))[0].shape == ()


def test_random_actions_come_from_the_action_space(algo):
    class WithoutZero(spaces.Discrete):
        def sample(self, *args, **kwargs):
            return self.np_random.integers(1, self.n)

    model = make(algo, ToyEnv(action_space=WithoutZero(3)), exploration_final_eps=1).learn(60)
    assert {*actions_of(model).tolist()} == {1, 2}


class Doubled(QNetwork):
    def forward(self, obs):
        return 2 * super().forward(obs)


class DoubledPolicy(policy_with(Doubled, DQNPolicy)):
    pass


class Mixed(LKTDPolicy, DoubledPolicy):
    pass


@pytest.mark.parametrize("way", ["network hook", "layer hook", "mixin"])
def test_what_changes_the_q_values_changes_their_jacobian(algo, way):
    model, expected = make(algo, policy=Mixed if way == "mixin" else "MlpPolicy"), make(algo, policy=DoubledPolicy)
    for network in () if way == "mixin" else (model.q_net, model.q_net_target):
        (network if way == "network hook" else network.q_net[-1]).register_forward_hook(lambda *args: 2 * args[-1])
    for each in (model, expected):
        each.set_random_seed(1)
        each.learn(32)
    th.testing.assert_close(weights(model), weights(expected))


def test_a_hook_that_only_watches_sees_every_update(algo):
    model, sizes = make(algo), []
    model.q_net.q_net[0].register_forward_hook(lambda layer, inputs, output: sizes.append(len(output)))
    model.learn(60)
    sizes.clear()
    model.train(3, 8)  # between two checks of the closed form
    assert sizes == [8] * 3


def test_a_train_of_ones_own_fills_the_ensemble_and_moves_the_target(algo):
    class Double(algo):
        def train(self, gradient_steps, batch_size=100):
            batch = self.replay_buffer.sample(batch_size)
            with th.no_grad():
                best = self.q_net(batch.next_observations).argmax(1, keepdim=True)
                following = self.q_net_target(batch.next_observations).gather(1, best)
            targets = batch.rewards + (1 - batch.dones) * self.gamma * following
            self.policy.optimizer.zero_grad()
            F.smooth_l1_loss(self.q_net(batch.observations).gather(1, batch.actions), targets).backward()
            self.policy.optimizer.step()
            flat.append(oracle.flat(self.q_net.parameters()))
            populations.append(self.policy.optimizer.param_groups[0]["population"])

    flat, populations = [], []
    # With a temperature every step has a forecast, which moves the weights of dead ReLUs too.
    model = make(Double, ensemble_interval=1, target_update_interval=1, population="replay", temperature=1e-3).learn(24)
    np.testing.assert_array_equal(th.stack([*model.ensemble.members]), flat)
    np.testing.assert_array_equal(oracle.flat(model.q_net_target.parameters()), flat[-2])
    assert (np.diff(flat, axis=0) != 0).all() and populations == [12, 16, 20, 24]


def test_a_replay_buffer_of_ones_own_gives_each_batch_and_keeps_its_state(algo):
    class Recent(ReplayBuffer):
        sizes = ()

        def sample(self, batch_size, env=None):
            self.sizes += (batch_size,)
            return self._get_samples(np.random.randint(self.pos // 2, self.pos, batch_size), env)

    model = make(algo, env := Counter(0, 5), replay_buffer_class=Recent, gradient_steps=3).learn(40)
    assert model.replay_buffer.sizes == (8,) * 24 and isinstance(model.replay_buffer, Recent)
    if algo is LKTDSARSA:
        assert_next_actions_were_taken(model, [env])


@pytest.mark.parametrize("cls", [DQN, LKTDDQN, LKTDSARSA])
@pytest.mark.parametrize("part", ["policy", "q_net"])
def test_a_replaced_optimizer_trains_and_the_model_loads(cls, part):
    model = make(cls, policy=LKTDPolicy, **{} if cls is DQN else {"ensemble_interval": 1})
    model.policy.optimizer = th.optim.Adam(getattr(model, part).parameters())
    loaded = cls.load(saved(model.learn(20)), discrete_env())
    assert len(model.policy.optimizer.state) == 4 and (cls is DQN or len(loaded.ensemble) == 3)
    assert weights(loaded).equal(weights(model)) and not weights(loaded.learn(20)).equal(weights(model))


def test_a_new_sampler_brings_its_settings(algo):
    model = make(algo)
    model.policy.optimizer = LKTD(model.q_net.parameters(), temperature=0.5)
    assert algo.load(saved(model.learn(12))).temperature == 0.5


BUILDS = {
    "stock": lambda **kwargs: make(DQN, **kwargs),
    "swap": lambda **kwargs: make(DQN, policy=LKTDPolicy, **kwargs),
    "class": lambda **kwargs: make(LKTDDQN, **kwargs),
    "class with RMSprop": lambda **kwargs: make(LKTDDQN, optimizer_class="RMSprop", **kwargs),
}


@pytest.mark.parametrize(
    ("source", "target"),
    [(a, b) for a in BUILDS for b in BUILDS if a != b and (a, b) != ("class with RMSprop", "stock")],  # as in torch
)
def test_weights_go_from_one_kind_of_model_to_another(source, target):
    first, second = BUILDS[source](seed=1).learn(20), BUILDS[target]().learn(20)
    second.set_parameters(saved(first), exact_match=False)
    assert weights(second).equal(weights(first)) and not weights(second.learn(20)).equal(weights(first))


def test_a_copy_of_the_model_trains_on_its_own(algo):
    model = make(algo, population="replay", ensemble_interval=1).learn(20)
    twin, before = copy.deepcopy(model), weights(model)
    twin.temperature = 0.5
    twin.learn(20, reset_num_timesteps=False)
    groups = [each.policy.optimizer.param_groups[0] for each in (model, twin)]
    assert [(group["population"], group["temperature"]) for group in groups] == [(20, 1e-3), (40, 0.5)]
    assert weights(model).equal(before) and (len(model.ensemble), len(twin.ensemble)) == (3, 8)


def test_a_policy_with_several_groups_follows_the_models_settings(algo):
    class Grouped(LKTDPolicy):
        def _build(self, lr_schedule):
            super()._build(lr_schedule)
            first, _, last = self.q_net.q_net
            groups = [{"params": first.parameters(), "prior_std": 2}, {"params": last.parameters()}]
            self.optimizer = self.optimizer_class(groups, **self.optimizer_kwargs)

    model = algo.load(saved(make(algo, policy=Grouped).learn(20)), temperature=0.5)
    assert [(group["temperature"], group["prior_std"]) for group in model.policy.optimizer.param_groups] == [
        (0.5, 2),
        (0.5, 5),
    ]


def test_an_optimizers_hooks_run_in_the_users_own_mode(algo):
    model, modes = make(algo), []
    for register in (model.policy.optimizer.register_step_pre_hook, model.policy.optimizer.register_step_post_hook):
        register(lambda *_: modes.append((th.is_inference_mode_enabled(), th.is_grad_enabled())))
    model.learn(16)
    assert modes == [(False, True)] * 4


@pytest.mark.parametrize(("cls", "env"), [(PPO, discrete_env), (SAC, ToyEnv), (TD3, ToyEnv)])
@pytest.mark.parametrize(("policy", "policy_kwargs"), [("MlpPolicy", {"optimizer_class": LKTD}), (LKTDPolicy, {})])
def test_an_actor_critic_is_refused_with_what_does_work(cls, env, policy, policy_kwargs):
    with pytest.raises(ValueError, match=r"policy gradient.*use it with DQN, LKTDDQN or LKTDSARSA"):
        cls(policy, env(), policy_kwargs=dict(policy_kwargs), device="cpu").learn(200)


def test_a_part_of_an_actor_critic_may_be_fitted_by_hand():
    policy, observations = PPO("MlpPolicy", discrete_env(), policy_kwargs={"net_arch": []}, device="cpu").policy, th.eye(3)
    optimizer = LKTD(policy.parameters(), lr=100, temperature=0, prior_std=1e3)
    optimizer.follow(policy)
    optimizer.step(residuals=lambda: 2 - policy.predict_values(observations))
    th.testing.assert_close(policy.predict_values(observations), th.full((3, 1), 2.0), atol=0.01, rtol=0)
