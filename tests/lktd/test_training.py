"""The TD rules, exploration and logs of both classes."""

import inspect

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from gymnasium.wrappers import TransformReward
from stable_baselines3 import DQN, HerReplayBuffer
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sb3_coherent_lktd import LKTDDQN, LKTDSARSA
from tests.helpers import Call, Extractor, weights
from tests.lktd import oracle
from tests.lktd.helpers import Counter, discrete_env, discrete_envs, make


def one_step(algo, semi_gradient, **kwargs):
    """Take one step on a known batch. Returns the weights before and after, and the literal errors and Jacobian."""
    env = DummyVecEnv([lambda: Counter(0, 3), lambda: Counter(1, 4, terminates=True)])
    model = make(algo, env, semi_gradient=semi_gradient, gamma=0.9, learning_starts=99, **kwargs).learn(8)
    for parameter in model.q_net_target.parameters():
        parameter.data += 0.1
    np.random.seed(1)
    batch, next_actions = model._sample_batch(16)
    assert 0 < batch.dones.sum() < 16

    def h():
        values = model.q_net(batch.observations)[range(16), batch.actions[:, 0]]
        following = (
            model.q_net_target(batch.next_observations).detach() if semi_gradient else model.q_net(batch.next_observations)
        )
        following = following[range(16), next_actions] if algo is LKTDSARSA else following.amax(1)
        return values - 0.9 * (1 - batch.dones[:, 0]) * following

    parameters = list(model.q_net.parameters())
    values, jacobian = oracle.linearize(h, parameters)
    before = oracle.flat(parameters)
    np.random.seed(1)
    model.train(1, 16)
    return model, before, oracle.flat(parameters), batch.rewards[:, 0].numpy() - values, jacobian


@pytest.mark.parametrize("semi_gradient", [True, False])
@pytest.mark.parametrize(("population", "sigma"), [(None, 2), (64, 1), ("Replay", 2 * np.sqrt(2))])
def test_an_update_is_algorithm_1_on_eq_6_or_23(algo, semi_gradient, population, sigma, draws):
    settings = {"learning_rate": 0.1, "td_error_std": 2, "prior_std": 3, "temperature": 0.5, "population": population}
    model, before, after, errors, phi = one_step(algo, semi_gradient, **settings)
    expected = oracle.algorithm_1(before, phi, errors + phi @ before, 0.1, sigma, 3, 0.5, draws.take())
    np.testing.assert_allclose(after, expected, atol=1e-5)
    logs = model.logger.name_to_value
    assert logs["train/td_error"] == pytest.approx(np.abs(errors).mean(), rel=1e-5)
    assert logs["train/td_error_std"] ** 2 == pytest.approx(np.square(errors).mean(), rel=1e-5)
    assert logs["train/loss"] == pytest.approx(np.square(errors).mean(), rel=1e-5)
    assert logs["train/drift_to_noise"] == logs["train/drift"] / logs["train/noise"]


@pytest.mark.parametrize("semi_gradient", [True, False])
@pytest.mark.parametrize("limit", [None, 0.5])
def test_another_optimizer_descends_eq_43(algo, semi_gradient, limit):
    _, before, after, errors, phi = one_step(
        algo, semi_gradient, optimizer_class="SGD", learning_rate=0.1, max_grad_norm=limit
    )
    gradient = -2 * phi.T @ errors / 16
    np.testing.assert_allclose(after, before - 0.1 * gradient * (limit / np.linalg.norm(gradient) if limit else 1), atol=1e-5)


def test_clipping_on_request_scales_the_errors(algo, draws):
    settings = {"learning_rate": 0.1, "td_error_std": 2, "prior_std": 3, "temperature": 0.5, "max_grad_norm": 0.5}
    _, before, after, errors, phi = one_step(algo, True, **settings)
    clipped = errors * 0.5 / np.linalg.norm(2 * phi.T @ errors / 16)
    np.testing.assert_allclose(
        after, oracle.algorithm_1(before, phi, clipped + phi @ before, 0.1, 2, 3, 0.5, draws.take()), atol=1e-5
    )


def test_the_target_changes_only_at_its_own_updates(algo):
    targets = []
    record = Call(step=lambda callback: targets.append(oracle.flat(callback.model.q_net_target.parameters())))
    make(algo, temperature=1, target_update_interval=20).learn(50, record)
    assert np.flatnonzero(np.diff(targets, axis=0).any(axis=1)).tolist() == [19, 39]


@pytest.mark.parametrize("inverse_temperature", [None, 0, 2.0])
def test_each_observation_draws_from_eq_40(algo, inverse_temperature):
    model = make(algo, action_inverse_temperature=inverse_temperature, policy_kwargs={"net_arch": []})
    model.q_net.q_net[0].bias.data = th.tensor([0.0, 1.0, 0.5])
    model.exploration_rate = 0.3
    odds = np.array([0, 1, 0]) if inverse_temperature is None else np.exp(inverse_temperature * np.array([0, 1, 0.5]))
    actions, _ = model.predict(np.zeros((20_000, 3)))
    np.testing.assert_allclose(np.bincount(actions) / 20_000, 0.3 / 3 + 0.7 * odds / odds.sum(), atol=0.012)
    assert (
        model.predict(np.zeros(3))[0].shape == ()
        and model.predict(np.zeros((9, 3)), deterministic=True)[0].tolist() == [1] * 9
    )


def test_a_seeded_run_repeats_with_and_without_evaluation(algo):
    arguments = {"action_inverse_temperature": 1}
    alone = weights(make(algo, discrete_envs(5, 7), **arguments).learn(80))
    evaluation = EvalCallback(discrete_envs(4), eval_freq=3, n_eval_episodes=1, verbose=0, warn=False)
    assert weights(make(algo, discrete_envs(5, 7), **arguments).learn(80, evaluation)).equal(alone)
    assert not weights(make(algo, discrete_envs(5, 7), **arguments, seed=1).learn(80)).equal(alone)


@pytest.mark.parametrize(
    "arguments",
    [
        lambda: {},
        lambda: {"method": "augmented", "inner_steps": 2, "td_error_std": 1, "learning_rate": 0.01},
        lambda: {"optimizer_class": th.optim.Adam, "learning_rate": 0.02},
        lambda: {"env": discrete_env(observation_space=spaces.Discrete(2))},
        lambda: {
            "env": discrete_envs(3, 5, observation_space=spaces.Dict(a=spaces.Discrete(2))),
            "policy": "MultiInputPolicy",
        },
        lambda: {"env": VecNormalize(discrete_envs(3, 5), norm_reward=False)},
        lambda: {"optimize_memory_usage": True, "replay_buffer_kwargs": {"handle_timeout_termination": False}},
        lambda: {"n_steps": 3},
        lambda: {"policy_kwargs": {"features_extractor_class": Extractor}},
    ],
)
@pytest.mark.filterwarnings("ignore:LKTD needs one backward pass")
def test_it_learns_the_best_arm_of_a_bandit(algo, arguments):
    settings = {"gamma": 0, "train_freq": 1, "learning_rate": 0.02, "exploration_final_eps": 1} | arguments()
    model = make(algo, **settings)
    model.learn(120 * model.n_envs)
    observations = model.replay_buffer.sample(50, model.get_vec_normalize_env()).observations
    model.policy.set_training_mode(False)
    assert model.q_net(observations).mean(0).tolist() == pytest.approx([0, 1, 2], abs=0.35)


def test_observations_of_size_1e4_leave_everything_finite(algo):
    model = make(algo, discrete_env(scale=1e4), action_inverse_temperature=5, policy_kwargs={"net_arch": [64, 64]}).learn(100)
    assert weights(model).abs().max() < 10


@pytest.mark.parametrize(
    ("scale", "arguments", "low", "high"),
    [(1, {}, 0.5, 0.5), (300, {}, 10, 20), (300, {"td_error_std": 0.5}, 0.5, 0.5), (1e-3, {}, 0.003, 0.08)],
)
def test_the_default_td_error_std_follows_the_rewards_scale(scale, arguments, low, high):
    env = TransformReward(discrete_env(), lambda reward: scale * np.random.normal())
    model = make(LKTDDQN, env, gamma=0, train_freq=20, gradient_steps=2000 if scale < 1 else 100, **arguments)
    assert low <= model.learn(20 if scale < 1 else 40).td_error_std <= high


def test_q_learning_takes_her():
    env = BitFlippingEnv(3, max_steps=3)
    settings = {"gamma": 0.5, "train_freq": 1, "batch_size": 32, "target_update_interval": 20, "exploration_fraction": 1}
    model = make(
        LKTDDQN,
        env,
        "MultiInputPolicy",
        replay_buffer_class=HerReplayBuffer,
        policy_kwargs={"net_arch": [64]},
        learning_rate=0.02,
        **settings,
    )
    model.learn(500)
    states = np.array([[0, 1, 1], [1, 0, 1], [1, 1, 0]])
    observation = {"observation": states, "achieved_goal": states, "desired_goal": np.ones((3, 3))}
    assert model.predict(observation, deterministic=True)[0].tolist() == [0, 1, 2]


def test_the_parents_arguments_come_first_and_ours_are_keyword_only(algo):
    ours, stock = (list(inspect.signature(cls).parameters.values()) for cls in (algo, DQN))
    assert [parameter.name for parameter in ours[: len(stock)]] == [parameter.name for parameter in stock]
    assert all(parameter.kind is parameter.KEYWORD_ONLY for parameter in ours[len(stock) :])


def test_tensorboard_runs_are_named_after_the_class(algo, tmp_path):
    make(algo, tensorboard_log=str(tmp_path)).learn(50, progress_bar=True)
    assert [path.name for path in tmp_path.iterdir()] == [f"{algo.__name__}_1"]
