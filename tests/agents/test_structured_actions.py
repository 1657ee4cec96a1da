"""Integer Boxes, and Dicts and Tuples of choices and numbers."""

import gymnasium as gym
import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.noise import NormalActionNoise

from sb3_coherent_lktd import LKTDDQN, CoherentDDPG, CoherentDQN, check_intervals, evaluate_offline, improve, read_log
from sb3_coherent_lktd.common.action_codec import ActionCodec, option_counts
from sb3_coherent_lktd.posterior.plots import plot_q_curve
from studies.mixed_tasks import Gearbox
from tests.agents.helpers import make, make_ddpg
from tests.helpers import ToyEnv, saved

LEVEL = spaces.Box(0, 40, (1,))
SPACES = {
    "integers": spaces.Box(np.array([[0, -5]]), np.array([[100, 5]]), dtype=np.int64),
    "dict": spaces.Dict(burner=spaces.Discrete(3, start=1), level=LEVEL),
    "scalar box": spaces.Dict(burner=spaces.Discrete(3), level=spaces.Box(0, 40, ())),
    "nested": spaces.Tuple(
        [spaces.MultiDiscrete([2, 3]), spaces.Dict(a=spaces.Box(0, 9, (2,), np.int32), b=spaces.MultiBinary(2)), LEVEL]
    ),
    "boxes": spaces.Tuple([LEVEL, spaces.Box(-1, 1, (2, 2), np.float64)]),
    "choices": spaces.Dict(a=spaces.Discrete(3, start=-1), b=spaces.MultiBinary(2)),
    "one choice": spaces.Tuple([spaces.Discrete(4)]),
}
OBSERVATIONS = np.random.default_rng(0).uniform(-1, 1, (6, 3)).astype(np.float32)


class Strict(ToyEnv):
    def step(self, action):
        assert self.action_space.contains(action), action
        self.actions.append(action)
        self.age += 1
        return self.observation_space.sample(), spaces.flatten(self.action_space, action)[0], False, self.age >= 11, {}


class WithMasks(Strict):
    """The first option is always forbidden, and the second on every other step."""

    def action_masks(self):
        return np.arange(sum(option_counts(self.action_space))) > self.age % 2

    def step(self, action):
        assert self.action_masks()[(codec := ActionCodec(self.action_space)).chosen(codec.encode(action))[0, 0]]
        return super().step(action)


def build(space, env=None, **kwargs):
    return (make_ddpg if ActionCodec(space).has_numbers else make)(env or Strict(action_space=space), **kwargs)


def columns(space, actions):
    return ActionCodec(space).read(actions)[0]


@pytest.mark.parametrize("space", SPACES.values(), ids=SPACES)
def test_an_action_comes_back_from_its_flat_form(space):
    space.seed(0)
    codec, actions = ActionCodec(space), [space.sample() for _ in range(20)]
    flat = codec.encode(actions)
    assert all(codec.flat_space.contains(row.reshape(codec.flat_space.shape)) for row in flat)
    for found, action in zip(codec.decode(flat), actions, strict=True):
        assert space.contains(found)
        np.testing.assert_allclose(spaces.flatten(space, found), spaces.flatten(space, action), atol=1e-4)


@pytest.mark.parametrize("space", SPACES.values(), ids=SPACES)
def test_every_way_to_act_gives_the_tasks_own_actions(space, tmp_path):
    envs = make_vec_env(Strict, 2, env_kwargs={"action_space": space})
    model = build(space, envs).learn(60)
    one, batch = model.predict(OBSERVATIONS[0], deterministic=True)[0], model.predict(OBSERVATIONS, deterministic=True)[0]
    assert model.action_space == space and space.contains(one) and all(map(space.contains, batch))
    assert space.contains(model.predict(OBSERVATIONS[0], deterministic=False)[0])
    evaluate_policy(model, envs, 2)
    assert check_intervals(model, envs, 2).width > 0
    model.policy.save(tmp_path / "policy")
    policy = type(model.policy).load(tmp_path / "policy")
    for other in type(model).load(saved(model), Strict(action_space=space)), policy:
        np.testing.assert_array_equal(
            columns(space, other.predict(OBSERVATIONS, deterministic=True)[0]), columns(space, batch)
        )


@pytest.mark.filterwarnings("ignore::sb3_coherent_lktd.PosteriorWarning")
@pytest.mark.parametrize("name", ["integers", "nested", "choices"])
def test_a_log_holds_what_the_environment_got_in_any_form(name):
    model = build(space := SPACES[name], env := Strict(action_space=space)).learn(44)
    buffer, cls = model.replay_buffer, type(model)
    names = "observations", "next_observations", "rewards"
    log = {name: getattr(buffer, name)[:44, 0] for name in names} | {"terminations": np.zeros(44), "actions": env.actions}
    for other in cls.from_transitions(buffer), cls.from_transitions(log, action_space=space):
        assert other.action_space == space
        np.testing.assert_allclose(other.replay_buffer.actions[:44], buffer.actions[:44], atol=1e-5)
    assert space.contains(other.learn_offline(3).predict(OBSERVATIONS[0])[0])
    assert np.isfinite(evaluate_offline(other, buffer, gamma=0.5, baseline="log").gain.mean)


@pytest.mark.parametrize("name", ["dict", "choices"])
def test_masks_hold_for_the_choices(name):
    env, other = (Monitor(WithMasks(action_space=SPACES[name])) for _ in range(2))
    noise = {"action_noise": NormalActionNoise(np.zeros(1), np.ones(1))} if name == "dict" else {"exploration_final_eps": 0.5}
    model = build(SPACES[name], env, **noise).learn(90, EvalCallback(other, eval_freq=45, n_eval_episodes=1, verbose=0))
    assert not model.replay_buffer.next_action_masks[:10, 0, 0].any()
    assert check_intervals(model, other, 2).width > 0


def test_each_gear_learns_its_own_throttle():
    model = CoherentDDPG("MlpPolicy", Gearbox(), gamma=0.5, learning_starts=400, seed=0).learn(1800)
    assert evaluate_policy(model, make_vec_env(Gearbox, seed=1), 8)[0] > 0.85 * Gearbox.best_return
    for gear, throttle in enumerate(Gearbox.throttles):
        action = model.predict(np.zeros(2), action_masks=np.arange(3) == gear)[0]
        assert action["gear"] == gear and action["throttle"][0] == pytest.approx(throttle, abs=1)
    good, bad = model.predict_q(np.zeros(2), [{"gear": 1, "throttle": [2]}, {"gear": 1, "throttle": [8]}]).mean
    assert good - bad == pytest.approx(1, abs=0.4)
    assert model.predict_q(np.zeros(2), pd.DataFrame({"gear": 1, "throttle": [2, 8]})).mean.tolist() == [good, bad]
    throttles, values = plot_q_curve(model, np.zeros(2)).axes[0].lines[0].get_data()
    assert throttles[values.argmax()] == pytest.approx(2, abs=1.5)


@pytest.mark.parametrize("dynamo", [False, True])
def test_the_actor_exports_to_onnx(dynamo, tmp_path):
    model, file = build(SPACES["nested"]).learn(40), str(tmp_path / "actor.onnx")
    th.onnx.export(model.actor, (th.as_tensor(OBSERVATIONS),), file, input_names=["obs"], dynamo=dynamo)
    (flat,) = onnxruntime.InferenceSession(file).run(None, {"obs": OBSERVATIONS})
    np.testing.assert_allclose(
        model.policy.codec.columns(flat), columns(SPACES["nested"], model.predict(OBSERVATIONS)[0]), atol=1e-3
    )


@pytest.mark.filterwarnings("ignore::sb3_coherent_lktd.PosteriorWarning")
def test_a_table_with_a_code_beside_a_price(tmp_path):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"day": np.arange(1500), "load": rng.uniform(-1, 1, 1500), "code": rng.choice([101, 205, 309], 1500)})
    table["price"] = rng.uniform(0, 10, 1500).round(2)
    best = table["code"].map({101: 7, 205: 3, 309: 5})
    table["profit"] = 5 * (table["code"] == 205) - (table["price"] - best) ** 2 / 4 + rng.normal(size=1500)
    table.to_csv(tmp_path / "log.csv", index=False)
    roles = ["--observations", "load", "--actions", "code", "price", "--rewards", "profit", "--gamma", "0.3"]
    improve.main([str(tmp_path / "log.csv"), *roles, "--out", str(tmp_path)])
    advice = (model := CoherentDDPG.load(tmp_path / "policy.zip")).predict_table(table.head(50))
    assert (advice["code"] == 205).all() and advice["price"].between(1.5, 4.5).all()
    log = read_log(table, observations="load", actions=["code", "price"], rewards="profit")
    gain = evaluate_offline(model, log, gamma=0.3, baseline="log").gain
    assert gain.lower > 0 and gain.mean / gain.horizon == pytest.approx(5 - table["profit"].mean(), abs=0.8)


@pytest.mark.parametrize(
    ("cls", "space", "message"),
    [
        (CoherentDQN, SPACES["dict"], "CoherentDDPG takes"),
        (CoherentDDPG, SPACES["choices"], "CoherentDQN takes"),
        (CoherentDDPG, spaces.Dict(level=LEVEL, word=spaces.Text(3)), "Text"),
        (CoherentDDPG, spaces.Dict(level=spaces.Box(0, np.inf, (1,))), "finite bounds"),
    ],
)
def test_another_space_is_refused(cls, space, message):
    with pytest.raises(ValueError, match=message):
        cls("MlpPolicy", Strict(action_space=space))


@pytest.mark.parametrize(
    "action", [{"burner": 0, "level": [3]}, {"burner": 1.5, "level": [3]}, {"burner": 1}, {"burner": 1, "level": [41]}]
)
def test_an_action_outside_the_space_is_refused(action):
    with pytest.raises(ValueError, match="`actions` must"):
        build(SPACES["dict"]).predict_q(OBSERVATIONS[0], action)


@pytest.mark.parametrize("cls", [CoherentDQN, CoherentDDPG, LKTDDQN])
def test_a_tuple_observation_is_refused_as_in_sb3(cls):
    with pytest.raises(NotImplementedError, match="FlattenObservation"):
        cls("MlpPolicy", gym.make("Blackjack-v1"))
