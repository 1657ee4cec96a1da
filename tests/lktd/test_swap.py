"""LKTD as the optimizer of stock algorithms."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from sb3_contrib import QRDQN
from stable_baselines3 import DQN, PPO
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_coherent_lktd import LKTD, LKTDDQN, LKTDCnnPolicy, LKTDLogCallback, LKTDMultiInputPolicy, LKTDPolicy
from tests.helpers import Extractor, saved, weights
from tests.lktd import oracle
from tests.lktd.helpers import discrete_env, make

SWAP = {"optimizer_class": LKTD}


def test_the_swap_learns_the_values_of_a_bandit():
    model = make(DQN, policy_kwargs=SWAP | {"net_arch": [16]}, gamma=0, learning_rate=1e-3, train_freq=1).learn(300)
    assert model.q_net(th.rand(50, 3) * 2 - 1).mean(0).tolist() == pytest.approx([0, 1, 2], abs=0.15)


def test_both_ways_to_swap_are_one_and_clipping_plays_no_part():
    by_argument = weights(make(DQN, policy_kwargs=SWAP).learn(40))
    assert weights(make(DQN, policy=LKTDPolicy, max_grad_norm=1e-3).learn(40)).equal(by_argument)


def test_the_swap_takes_the_step_of_lktddqn_while_errors_are_below_1():
    swap = SWAP | {"optimizer_kwargs": {"temperature": 0.01, "td_error_std": 0.3}}
    first, second = (make(cls, policy_kwargs=swap, learning_rate=0.01, learning_starts=99).learn(20) for cls in (DQN, LKTDDQN))
    first.replay_buffer.rewards *= 0.01
    second.replay_buffer = first.replay_buffer
    for model in (first, second):
        model.set_random_seed(1)
        model.train(3, 8)
    th.testing.assert_close(weights(first), weights(second))


@pytest.mark.parametrize(
    ("policy", "space"),
    [
        (LKTDCnnPolicy, spaces.Box(0, 255, (1, 36, 36), np.uint8)),
        (LKTDMultiInputPolicy, spaces.Dict(a=spaces.Box(0, 255, (1, 36, 36), np.uint8), b=spaces.Discrete(4))),
    ],
)
@pytest.mark.filterwarnings("error:LKTD")
def test_every_weight_of_a_cnn_follows_the_data(policy, space):
    noiseless = {"optimizer_kwargs": {"temperature": 0, "prior_std": 1e9}}
    model = make(DQN, discrete_env(observation_space=space), policy, policy_kwargs=noiseless).learn(16)
    assert not any(a.equal(b) for a, b in zip(model.q_net.parameters(), model.q_net_target.parameters(), strict=True))


@pytest.mark.parametrize("arguments", [{"policy": LKTDPolicy, "policy_kwargs": {}}, {"policy_kwargs": SWAP}])
def test_it_survives_save_load_and_resume(arguments):
    arguments = arguments | {"policy_kwargs": arguments["policy_kwargs"] | {"optimizer_kwargs": {"temperature": "1e-3"}}}
    model = make(DQN, **arguments, learning_rate=lambda progress: np.float64(1e-3)).learn(20)
    loaded = DQN.load(saved(model), discrete_env())
    assert weights(loaded).equal(weights(model)) and loaded.policy.optimizer.param_groups[0]["temperature"] == 1e-3
    assert not weights(loaded.learn(20, reset_num_timesteps=False)).equal(weights(model))
    DQN.load(saved(model), custom_objects={"learning_rate": 0.0})  # as the Zoo's enjoy does


@pytest.mark.parametrize("method", ["kalman", "augmented"])
def test_an_optimizer_of_the_whole_policy_leaves_the_target_alone(method):
    class WholePolicy(DQNPolicy):
        def _build(self, lr_schedule):
            super()._build(lr_schedule)
            self.optimizer = LKTD(self.parameters(), temperature=1, method=method)

    model = make(DQN, policy=WholePolicy)
    start = oracle.flat(model.q_net.parameters())
    model.learn(40)
    assert (oracle.flat(model.q_net_target.parameters()) == start).all()
    assert (oracle.flat(model.q_net.parameters()) != start).all()


def test_qr_dqn_and_ppo_are_refused_with_the_reason():
    with pytest.raises(ValueError, match="quantile regression"):
        make(QRDQN, policy_kwargs=SWAP).learn(20)
    with pytest.raises(ValueError, match="policy gradient"):
        PPO("MlpPolicy", discrete_env(), n_steps=8, batch_size=8, policy_kwargs=SWAP, device="cpu").learn(8)


def test_the_callback_logs_what_the_optimizer_measured():
    model = make(DQN, policy=LKTDPolicy).learn(20, LKTDLogCallback())
    logs, means = model.logger.name_to_value, model.policy.optimizer.measurements.means
    assert logs["train/drift_to_noise"] ** 2 == pytest.approx(means["squared_drift"] / means["squared_noise"])
    assert 0 < logs["train/td_error"] <= logs["train/td_error_std"] <= 1
    with pytest.raises(ValueError, match="got Adam"):
        make(DQN).learn(1, LKTDLogCallback())


@pytest.mark.parametrize("cls", [DQN, LKTDDQN])
def test_a_linear_schedule_that_overshoots_ends_at_0(cls):
    model = make(cls, policy_kwargs=SWAP, learning_rate=lambda left: 1e-3 * left).learn(18)
    assert cls.load(saved(model)).policy.optimizer.param_groups[0]["lr"] == 0


def test_lktddqn_takes_over_a_swaps_settings():
    file = saved(make(DQN, policy_kwargs=SWAP | {"optimizer_kwargs": {"temperature": 0.5, "population": 99}}))
    group = LKTDDQN.load(file, population=7).policy.optimizer.param_groups[0]
    assert (group["temperature"], group["population"]) == (0.5, 7)


def test_a_part_of_the_network_may_be_called_first():
    def run(part_first):
        model = make(DQN, policy_kwargs=SWAP | {"features_extractor_class": LinearExtractor})
        if part_first:
            model.q_net.features_extractor(th.ones(2, 3))
        return weights(model.learn(20))

    class LinearExtractor(Extractor):
        def __init__(self, observation_space):
            super().__init__(observation_space)
            del self.layers[-1]

    assert run(part_first=True).equal(run(part_first=False))
