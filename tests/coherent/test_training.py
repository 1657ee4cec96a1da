import gc
import inspect
import math
import weakref

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from sb3_coherent_lktd import CoherentActorCriticPolicy, CoherentPPO
from tests.helpers import Call, Rollouts, ToyEnv, make, saved, toy_envs, weights


def test_the_signature_extends_the_parents(algo):
    ours, theirs = (list(inspect.signature(cls).parameters.values()) for cls in (algo, algo.plain_class))
    assert [(p.name, p.kind, p.default) for p in ours[: len(theirs)]] == [(p.name, p.kind, p.default) for p in theirs]
    assert all(p.kind == p.KEYWORD_ONLY for p in ours[len(theirs) :])


def test_every_argument_of_the_parent_reaches_it(algo):
    parameters = inspect.signature(algo.plain_class).parameters
    changed = {name: p.default * 2 + 1 for name, p in parameters.items() if type(p.default) in (int, float)}
    changed |= {"sde_sample_freq": -1, "seed": 3, "normalize_advantage": algo is not CoherentPPO, "tensorboard_log": "folder"}
    changed |= {"target_kl": 0.1, "clip_range_vf": 0.3} if algo is CoherentPPO else {}
    ours, theirs = (vars(cls("MlpPolicy", ToyEnv(), **changed)) for cls in (algo, algo.plain_class))
    for name in theirs.keys() - {"env", "policy", "policy_class", "rollout_buffer", "rollout_buffer_class"}:
        assert repr(ours[name]) == repr(theirs[name]), name


def test_defaults(algo):
    model = algo("MlpPolicy", "Pendulum-v1")
    assert (model.beta, model.sequence_length, model.noise_lr_scale, model.max_storage_mb) == (0.7, 32, 1, 4096)
    assert (model.learn_action_std, model.learn_noise_features, model.restart_on_update) == (True, False, False)
    plain = algo.plain_class("MlpPolicy", "Pendulum-v1")
    assert model.policy.state_dict().keys() == plain.policy.state_dict().keys() | {"weight_log_std"}


@pytest.mark.parametrize("space", [spaces.Box(-1, 1, (1,)), spaces.Discrete(2)], ids=str)
def test_it_learns_to_take_the_rewarded_action(algo, space):
    model = make(algo, toy_envs(*[4] * 8, action_space=space), learning_rate=0.02, gamma=0.5, n_steps=8)
    model.learn(1600)
    assert model.predict(np.random.uniform(-1, 1, (50, 3)), deterministic=True)[0].mean() > 0.9


def test_seeded_runs_repeat(algo):
    first, second, other = (weights(make(algo, seed=seed).learn(48)) for seed in (1, 1, 2))
    assert th.equal(first, second)
    assert not th.equal(first, other)


def test_seeding_a_model_again_repeats_its_noise(algo):
    model, runs = make(algo, learning_rate=0.0), []
    for _ in range(2):
        model.set_random_seed(3)
        model.learn(32, record := Rollouts())
        runs.append(record["gaussian_actions"])
    assert th.equal(*runs)


def test_unseeded_models_have_their_own_noise(algo):
    first, second = (make(algo, seed=None)._chain.generator.random() for _ in range(2))
    assert first != second


@pytest.mark.parametrize("deterministic", [True, False])
def test_callbacks_that_use_the_policy_leave_the_run_unchanged(algo, deterministic):
    def use(callback):
        evaluate_policy(callback.model, Monitor(ToyEnv(length=2)), 1, deterministic)
        assert callback.model.policy(th.zeros(1, 3), deterministic=deterministic)[2].isfinite().all()

    assert th.equal(weights(make(algo).learn(48)), weights(make(algo).learn(48, callback=Call(use, use, use))))


def test_an_environment_that_uses_the_policy_leaves_the_run_unchanged(algo):
    def reward(value):
        model.policy(th.zeros(1, 3))
        return value

    expected = weights(make(algo).learn(32))
    model = make(algo, gym.wrappers.TransformReward(ToyEnv(), reward))
    assert th.equal(weights(model.learn(32)), expected)


def test_old_messages_are_freed_at_once(algo):
    model, messages = make(algo), []
    gc.disable()
    try:
        for _ in range(3):
            messages.append(weakref.ref(model.learn(16)._message.excess))
        assert [message() is None for message in messages] == [True, True, False]
    finally:
        gc.enable()


@pytest.mark.filterwarnings("ignore")
def test_a_compiled_policy_trains(algo):
    expected, model = weights(make(algo).learn(32)), make(algo)
    model.policy = th.compile(model.policy, backend="eager")
    th.testing.assert_close(weights(model.learn(32)), expected)


def test_a_policy_class_can_fix_its_own_settings(algo):
    class Custom(CoherentActorCriticPolicy):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs, beta=0.2, action_std_init=1)

    model = algo.load(saved(make(algo, policy=Custom)))
    assert (model.beta, model.policy.beta, model.policy.log_std.tolist()) == (0.2, 0.2, [0, 0])


def test_beta_can_change_between_rollouts(algo):
    model = make(algo)
    model.beta = 0.5
    assert th.equal(weights(model.learn(32)), weights(make(algo, beta=0.5).learn(32)))


def test_noise_lr_scale_needs_its_parameter_group(algo):
    model = make(algo, noise_lr_scale=2)
    model.policy.optimizer = th.optim.Adam(model.policy.parameters())
    with pytest.raises(ValueError, match="`noise_lr_scale` needs"):
        model.learn(16)


def test_callbacks_see_the_loops_locals_and_can_stop_it(algo):
    env, seen = ToyEnv(), []

    def step(callback):
        assert callback.locals["callback"] is callback
        seen.append(callback.locals["clipped_actions"][0])
        return callback.num_timesteps < 20

    assert make(algo, env).learn(100, callback=Call(step=step)).num_timesteps == 20
    np.testing.assert_array_equal(seen, env.actions)


def test_starting_noise(algo):
    policy = make(algo, weight_std_init=0.2, action_std_init=0.3).policy
    th.testing.assert_close(policy.weight_log_std.exp(), th.full((2, 6), 0.2))
    th.testing.assert_close(policy.log_std.exp(), th.full((2,), 0.3))


@pytest.mark.parametrize("log_std", [-2, 0])
def test_log_std_init_gives_the_stock_classs_noise_in_all(algo, log_std):
    policy = make(algo, policy_kwargs={"log_std_init": log_std}).policy
    total = policy.get_distribution(th.zeros(1, 3)).distribution.scale
    assert total.flatten().tolist() == pytest.approx([math.exp(log_std)] * 2, rel=0.05)
    th.testing.assert_close(policy.weight_log_std - log_std, make(algo).policy.weight_log_std)


def test_a_saved_policy_keeps_its_starting_noise(algo, tmp_path):
    policy = make(algo).policy
    policy.save(tmp_path / "policy")
    assert type(policy).load(tmp_path / "policy").log_std_init == pytest.approx(policy.log_std_init)


def test_beside_a_weight_noise_log_std_init_is_the_action_noise(algo):
    assert make(algo, weight_std_init=0.1, policy_kwargs={"log_std_init": -2}).policy.log_std.tolist() == [-2, -2]


@pytest.mark.parametrize(
    ("settings", "moved"),
    [({}, (True, True)), ({"learn_action_std": False}, (False, True)), ({"noise_lr_scale": 0}, (False, False))],
)
def test_which_noise_is_trained(algo, settings, moved):
    before, after = make(algo, **settings).policy, make(algo, **settings).learn(32).policy
    assert tuple(not th.equal(getattr(before, name), getattr(after, name)) for name in ("log_std", "weight_log_std")) == moved
    assert not th.equal(before.action_net.weight, after.action_net.weight)


def test_noise_lr_scale_follows_the_schedule(algo):
    model = make(algo, learning_rate=lambda left: 1e-3 * (1 + left), noise_lr_scale=5).learn(48)
    assert [group["lr"] for group in model.policy.optimizer.param_groups] == pytest.approx([1e-3, 5e-3])


def test_the_users_policy_kwargs_are_left_alone(algo):
    policy_kwargs = {"beta": 0.3}
    assert algo("MlpPolicy", ToyEnv(), policy_kwargs=policy_kwargs).policy.beta == 0.3
    assert policy_kwargs == {"beta": 0.3}


@pytest.mark.parametrize("policy_kwargs", [{}, {"net_arch": [256, 256], "activation_fn": th.nn.ReLU}, {"net_arch": []}])
@pytest.mark.parametrize("env", ["MountainCarContinuous-v0", "Pendulum-v1", "CartPole-v1"])
def test_the_default_noise_starts_coherent_on_any_network(env, policy_kwargs):
    record = Rollouts()
    CoherentPPO("MlpPolicy", env, n_steps=64, n_epochs=1, seed=0, policy_kwargs=policy_kwargs).learn(64, callback=record)
    assert 0.2 < record.logs[0]["rollout/coherent_share"] < 0.8


@pytest.mark.parametrize("n_steps", [1, 50])
def test_exploration_logs(algo, n_steps):
    low, high = np.float32([-1, -30]), np.float32([2, 30])
    env = toy_envs(*[25] * 20, observation_space=spaces.Box(0, 0, (1,)), action_space=spaces.Box(low, high))
    model = make(algo, env, n_steps=n_steps, beta=0.25, weight_std_init=2, action_std_init=1, learning_rate=0.0)
    record = Rollouts()
    model.learn(3000, callback=record, log_interval=None)
    logs = record.logs[-1]
    assert (logs["rollout/weight_std"], logs["rollout/action_std"]) == pytest.approx((2, 1))
    assert logs["rollout/coherent_share"] == pytest.approx(0.8)
    assert logs["rollout/noise_autocorrelation"] == pytest.approx(0.8 * 0.75, abs=0.04)
    episodes = np.reshape([toy.actions for toy in env.envs], (-1, 25, 2))
    assert logs["rollout/continuity_cost"] == pytest.approx(np.mean((np.diff(episodes, axis=1) / (high - low)) ** 2), rel=1e-4)


def test_logs_cover_the_steps_since_the_last_dump(algo):
    model = make(algo, ToyEnv(spaces.Box(0, 0, (1,))), weight_std_init=1, action_std_init=1, learning_rate=0.0)
    record = Rollouts()
    widen = Call(start=lambda callback: model.policy.log_std.data.fill_(math.log(3) if callback.n_calls else 0))
    model.learn(32, callback=[widen, record], log_interval=1)
    assert [logs["rollout/coherent_share"] for logs in record.logs] == pytest.approx([0.5, 0.1])


def test_tensorboard_and_the_progress_bar(algo, tmp_path):
    make(algo, "CartPole-v1", tensorboard_log=str(tmp_path)).learn(32, log_interval=1, progress_bar=True)
    tags = set(EventAccumulator(str(tmp_path / f"{algo.__name__}_1")).Reload().Tags()["scalars"])
    assert {"rollout/coherent_share", "rollout/noise_autocorrelation", "rollout/weight_std", "train/value_loss"} <= tags
    assert "rollout/continuity_cost" not in tags


def test_freezing_the_action_noise_on_the_policy_holds(algo):
    model = make(algo)
    model.policy.log_std.requires_grad, before = False, model.policy.log_std.clone()
    assert model.learn(16).policy.log_std.equal(before) and model.learn_action_std is False


def test_the_noise_has_no_weight_decay(algo):
    optimizer = make(algo, policy_kwargs={"optimizer_class": th.optim.AdamW}).policy.optimizer
    assert [group["weight_decay"] for group in optimizer.param_groups] == [0.01, 0]


def test_a_nan_observation_gives_no_action(algo):
    with pytest.raises(ValueError, match="not finite"):
        make(algo).policy.predict(np.full(3, np.nan))
