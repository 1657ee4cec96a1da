"""The actions that are taken, against the marginal that is trained."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from scipy import stats
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.logger import KVWriter, Logger

from sb3_coherent_lktd import CoherentSAC
from tests.coherent.off_policy.helpers import before_tanh, make, still_envs
from tests.helpers import Call, Extractor, ToyEnv, toy_envs, weights


def literal_marginal(actor, observations):
    """Eq. 8 with dense matrices: the mean and the standard deviation of each action."""
    features = actor.latent_pi(observations).double()
    x = th.cat([features, th.ones(len(features), 1)], dim=1)
    design = th.stack([th.kron(th.eye(2, dtype=th.float64), row[None]) for row in x])
    mean = design @ th.cat([actor.mu.weight, actor.mu.bias[:, None]], dim=1).flatten().double()
    weight_covariance, action_covariance = (
        th.diag((2 * p.double()).exp().flatten()) for p in (actor.weight_log_std, actor.log_std)
    )
    return mean, (design @ weight_covariance @ design.mT + action_covariance).diagonal(dim1=1, dim2=2).sqrt()


def standardized_run(algo, env, steps, **kwargs):
    """Each action's distance from the marginal of its own moment, in that marginal's standard deviations."""
    marginals, settings = [], {"weight_std_init": 0.2, "action_std_init": 0.15, "learning_rate": 1e-3} | kwargs
    record = Call(start=lambda call: marginals.append(th.stack(literal_marginal(call.model.actor, th.ones(1, 3))).detach()))
    model = make(algo, env, **settings).learn(steps * env.num_envs, record, log_interval=None)
    mean, std = th.stack(marginals, dim=1).numpy()
    return model, (before_tanh(env) - mean) / std, (1 - 0.15**2 / std**2).mean()


@pytest.mark.parametrize(("beta", "restart"), [(0.3, False), (0.05, False), (1, False), (0.05, True)])
def test_with_an_update_after_every_step_actions_have_the_marginal_and_the_autocorrelation(algo, beta, restart):
    model, noise, share = standardized_run(algo, still_envs(*[1000] * 200), 30, beta=beta, restart_on_update=restart)
    assert model._n_updates == 30 and share > 0.6
    for step in (0, 29):
        assert stats.kstest(noise[step].ravel(), "norm").pvalue > 0.002
    assert noise.std() == pytest.approx(1, abs=0.07)
    for lag in (1, 4):
        correlation = np.corrcoef(noise[lag:].ravel(), noise[:-lag].ravel())[0, 1]
        assert correlation == pytest.approx(0 if restart else share * (1 - beta) ** lag, abs=0.05)
    assert abs(np.corrcoef(noise[:, 1:].ravel(), noise[:, :-1].ravel())[0, 1]) < 0.1  # between environments


@pytest.mark.parametrize(("restart", "changes"), [(False, [[3, 6, 9], [5, 10]]), (True, [[3, 4, 6, 8, 9], [4, 5, 8, 10]])])
def test_a_chain_restarts_with_its_own_episode_and_on_request_after_an_update(algo, restart, changes):
    env = still_envs(3, 5)
    make(algo, env, beta=0, action_std_init=1e-6, learning_rate=0, train_freq=4, restart_on_update=restart).learn(24)
    moved = np.abs(np.diff(before_tanh(env), axis=0)).max(2) > 1e-3
    assert [(np.flatnonzero(column) + 1).tolist() for column in moved.T] == changes


def test_a_reset_restarts_the_chain_and_a_resume_does_not():
    env = still_envs(100)
    model = make(CoherentSAC, env, beta=0, action_std_init=1e-6, learning_rate=0)
    model.learn(2).learn(2, reset_num_timesteps=False).learn(2)
    assert (np.abs(np.diff(before_tanh(env), axis=0)).max((1, 2)) > 1e-3).tolist() == [False, False, False, True, False]


@pytest.mark.parametrize("learn_noise_features", [True, False])
def test_the_log_probability_and_its_gradient_are_those_of_the_squashed_marginal(algo, learn_noise_features):
    actor = make(algo, weight_std_init=0.2, learn_noise_features=learn_noise_features).actor
    actor.weight_log_std.data += 0.3 * th.randn(2, 6)
    observations, trained = th.randn(7, 3), [parameter for parameter in actor.parameters() if parameter.requires_grad]
    th.manual_seed(1)
    actions, log_prob = actor.action_log_prob(observations)
    th.manual_seed(1)
    mean, std = literal_marginal(actor, observations)
    gaussian = mean + std * th.randn(7, 2)
    expected = (th.distributions.Normal(mean, std).log_prob(gaussian) - (1 - gaussian.tanh() ** 2).log()).sum(1)
    th.testing.assert_close((actions, log_prob), (gaussian.tanh().float(), expected.float()), atol=1e-4, rtol=0)
    ours, literal = (th.autograd.grad(value.sum(), trained) for value in (log_prob, expected))
    agree = [th.allclose(one, other, atol=1e-3) and bool(one.any()) for one, other in zip(ours, literal, strict=True)]
    assert agree == [True, learn_noise_features, learn_noise_features, True, True]  # weight noise, features, mean


@pytest.mark.parametrize(
    ("arguments", "moved"),
    [({}, [True, False]), ({"learn_action_std": True}, [True, True]), ({"noise_lr_scale": 0}, [False, False])],
)
def test_which_noise_is_trained(algo, arguments, moved):
    start, end = make(algo, **arguments).actor, make(algo, **arguments).learn(5).actor
    assert [not getattr(start, name).equal(getattr(end, name)) for name in ("weight_log_std", "log_std")] == moved
    assert not start.mu.weight.equal(end.mu.weight) and not start.latent_pi[0].weight.equal(end.latent_pi[0].weight)


def test_huge_observations_meet_sb3s_cap_in_training_and_in_acting(algo):
    model = make(algo, ToyEnv(scale=1e4), policy_kwargs={"net_arch": [32]}).learn(20)
    observations = th.full((4000, 3), 1e4)
    assert weights(model).isfinite().all() and model.actor.action_log_prob(observations)[1].isfinite().all()
    assert (model.actor.get_action_dist_params(observations)[1] == 2).all()
    model.actor.mu.weight.data[:] = model.actor.mu.bias.data[:] = 0
    inside = np.abs(model.predict(observations.numpy())[0]) < np.tanh(2)
    assert inside.mean() == pytest.approx(2 * stats.norm.cdf(2 / np.e**2) - 1, abs=0.02)


def test_actions_fill_an_uneven_box_and_the_buffer_holds_them_scaled(algo):
    env = ToyEnv(action_space=spaces.Box(np.float32([0, -3]), np.float32([1, 10])))
    model = make(algo, env, beta=1, weight_std_init=1, train_freq=100).learn(100)
    np.testing.assert_allclose([0.5, 3.5] + model.replay_buffer.actions[:100, 0] * [0.5, 6.5], env.actions, atol=1e-5)
    assert (np.ptp(env.actions, axis=0) > [0.9, 12]).all()


def test_a_seeded_run_repeats_with_and_without_evaluation(algo):
    alone = weights(make(algo, toy_envs(5, 7)).learn(20))
    evaluation = EvalCallback(toy_envs(4), eval_freq=3, n_eval_episodes=1, verbose=0, warn=False)
    assert weights(make(algo, toy_envs(5, 7)).learn(20, evaluation)).equal(alone)
    assert not weights(make(algo, toy_envs(5, 7), seed=1).learn(20)).equal(alone)


def test_updates_and_predictions_draw_nothing_from_the_training_chain(algo):
    def actions(callback, **kwargs):
        make(algo, env := still_envs(7), learning_rate=0, **kwargs).learn(12, callback)
        return before_tanh(env)

    busy = actions(Call(step=lambda call: call.model.predict(np.ones(3)) and None), gradient_steps=2)
    np.testing.assert_array_equal(busy, actions(None, gradient_steps=0))


def test_predict_is_coherent_when_its_state_is_passed_back(algo):
    model, observations = make(algo, beta=0.2, action_std_init=1e-4), np.ones((3000, 3))
    first, state = model.predict(observations)
    second, _ = model.predict(observations, state, np.arange(3000) >= 1500)
    fresh, _ = model.predict(observations)

    def correlation(actions, rows):
        return np.corrcoef(np.arctanh(first[rows, 0]), np.arctanh(actions[rows, 0]))[0, 1]

    found = correlation(second, slice(1500)), correlation(second, slice(1500, None)), correlation(fresh, slice(None))
    assert found == pytest.approx((0.8, 0, 0), abs=0.07)
    assert model.predict(np.ones(3))[0].shape == (2,) and model.predict(np.ones(3), state, deterministic=True)[1] is state


def test_the_logs_describe_the_actions_taken(algo):
    class Keep(KVWriter):
        def write(self, values, *args):
            dumps.append(dict(values))

    dumps, env = [], still_envs(100)
    model = make(algo, env, learning_starts=100, train_freq=200, action_std_init=0.2, weight_std_init=0.1)
    mean, std = (part.detach().numpy() for part in literal_marginal(model.actor, th.ones(1, 3)))
    model.set_logger(Logger(None, [Keep()]))
    model.learn(200, log_interval=1)
    noise = ((before_tanh(env) - mean) / std)[100:]
    assert "rollout/coherent_share" not in dumps[0]  # the warm-up
    expected = {
        "weight_std": 0.1,
        "action_std": 0.2,
        "coherent_share": (1 - 0.04 / std**2).mean(),
        "noise_autocorrelation": (noise[1:] * noise[:-1]).mean() / np.mean([noise[1:] ** 2, noise[:-1] ** 2]),
        "continuity_cost": np.square(np.diff(env.envs[0].actions[100:], axis=0) / 2).mean(),
    }
    assert {name: dumps[1][f"rollout/{name}"] for name in expected} == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("shared", [False, True])
def test_an_update_equals_the_parents_own(algo, shared):
    def run(train):
        network = {"features_extractor_class": Extractor, "share_features_extractor": shared}
        model = make(algo, learning_starts=99, policy_kwargs=network).learn(10)
        train(model, 3, 8)
        assert all(parameter.requires_grad for parameter in model.critic.parameters())
        return weights(model)

    assert run(algo.train).equal(run(algo.plain_class.train))
