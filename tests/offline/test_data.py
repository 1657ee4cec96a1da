from types import SimpleNamespace

import gymnasium as gym
import minari
import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import CheckpointCallback, EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecNormalize

from sb3_coherent_lktd import LKTDDQN, LKTDSARSA, CoherentDDPG, CoherentDQN
from sb3_coherent_lktd.common.checks import StorageLimitError
from studies.known_tasks import random_log
from tests.agents.helpers import make
from tests.agents.test_dqn import CASES
from tests.helpers import ToyEnv, saved, toy_envs, weights

LOG = random_log(gym.make("CartPole-v1", max_episode_steps=15), 100, seed=0)
ARRAYS = "observations", "next_observations", "actions", "rewards", "dones", "timeouts"


def build(data=LOG, **kwargs):
    return CoherentDQN.from_transitions(data, **{"n_chains": 4, "seed": 0, "buffer_size": 200} | kwargs)


def assert_holds_the_log(model):
    for name in ARRAYS:
        np.testing.assert_array_equal(getattr(model.replay_buffer, name)[:100], getattr(build().replay_buffer, name)[:100])


def test_the_buffer_holds_the_log_and_its_last_row_is_cut_short():
    buffer = build().replay_buffer
    np.testing.assert_array_equal(buffer.next_observations[:100, 0], LOG["next_observations"])
    np.testing.assert_array_equal(buffer.dones[:99, 0], (LOG["terminations"] | LOG["truncations"])[:99])
    np.testing.assert_array_equal(buffer.dones[:100, 0] - buffer.timeouts[:100, 0], LOG["terminations"])
    assert buffer.size() == 100 and buffer.dones[99, 0] == 1


FORMS = {
    "lists": lambda log: {key: value.tolist() for key, value in log.items()},
    "float columns": lambda log: {key: value.reshape(100, -1).astype(float) for key, value in log.items()},
    "D4RL": lambda log: {{"terminations": "terminals", "truncations": "timeouts"}.get(key, key): log[key] for key in log},
    "no truncations": lambda log: {key: log[key] for key in log if key != "truncations"},
    "buffer": lambda log: build(log).replay_buffer,
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_buffer(form):
    assert_holds_the_log(build(FORMS[form](LOG)))


def test_files(tmp_path):
    np.savez(tmp_path / "log.npz", **LOG)
    build().save_replay_buffer(tmp_path / "buffer")
    with np.load(tmp_path / "log.npz") as opened:
        for data in opened, tmp_path / "log.npz", str(tmp_path / "buffer"), tmp_path / "buffer.pkl":
            assert_holds_the_log(build(data))


@pytest.mark.filterwarnings("ignore::UserWarning:minari")
def test_a_minari_dataset(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    episodes = [
        EpisodeBuffer(
            observations=[*LOG["observations"][rows], LOG["next_observations"][rows[-1]]],
            **{key: [*LOG[key][rows]] for key in ("actions", "rewards", "terminations", "truncations")},
        )
        for rows in np.split(np.arange(100), np.flatnonzero((LOG["terminations"] | LOG["truncations"])[:-1]) + 1)
    ]
    minari.create_dataset_from_buffers("cartpole/test-v0", episodes, env="CartPole-v1")
    assert_holds_the_log(build(minari.load_dataset("cartpole/test-v0")))


@pytest.mark.parametrize("is_before", [True, False])
def test_minari_masks_with_one_row_for_each_step(is_before):
    masks = np.array([[1, 0], [0, 1], [1, 1], [1, 0]], bool)
    episode = SimpleNamespace(observations=np.eye(4, dtype="f"), actions=np.array([0, 1, 0]), rewards=np.ones(3))
    vars(episode).update(terminations=np.array([0, 0, 1], bool), truncations=np.zeros(3, bool))
    episode.infos = {"action_mask": masks[:3] if is_before else masks[1:]}
    data = SimpleNamespace(observation_space=spaces.Box(0, 1, (4,)), action_space=spaces.Discrete(2), total_steps=3)
    data.iterate_episodes = lambda: [episode]
    np.testing.assert_array_equal(build(data).replay_buffer.next_action_masks[:2, 0], masks[1:3])


@pytest.mark.parametrize(("name", "content"), [("log.hdf5", b"\x89HDF\r\n"), ("log.txt", b"a,b\n1,2\n"), ("log.pkl", b"")])
def test_a_file_of_another_kind_is_refused_with_what_is_taken(name, content, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=r"is no saved replay buffer.*mapping of arrays"):
        build(tmp_path / name)


@pytest.mark.parametrize("high", [1, 40])
def test_a_buffer_whose_actions_may_be_in_the_tasks_units_is_refused_until_that_is_said(high):
    buffer = ReplayBuffer(50, spaces.Box(0, 1, (1,)), spaces.Box(0, high, (1,)))
    for action in np.linspace(0, high, 40):
        buffer.add(np.zeros(1), np.ones(1), np.array([action]), np.ones(1), np.ones(1), [{}])
    with pytest.raises(ValueError, match="actions_are_scaled"):
        CoherentDDPG.from_transitions(buffer)
    buffer.actions[:40] = 2 * buffer.actions[:40] / high - 1
    np.testing.assert_allclose(
        CoherentDDPG.from_transitions(buffer).replay_buffer.actions[:40], buffer.actions[:40], atol=1e-6
    )


def test_no_return_joins_shuffled_rows_even_where_they_happen_to_match():
    states = np.random.randint(3, size=(2, 500))
    log = {"observations": states[0], "next_observations": states[1], "rewards": np.ones(500)}
    model = build(log | dict.fromkeys(("actions", "terminations"), np.zeros(500)), n_steps=3)
    assert model.observation_space == spaces.Discrete(3) and (model._sample_batch(500).outcomes[0].rewards == 1).all()


def with_row(key, value, row=7):
    column = LOG[key].tolist()
    column[row] = value
    return LOG | {key: column}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (with_row("rewards", np.nan), "`rewards`.*row 7"),
        (with_row("rewards", None), "`rewards`.*row 7"),
        (with_row("rewards", "n/a"), "`rewards`.*row 7"),
        (with_row("next_observations", [0, 1e300, 0, 0]), "`next_observations`.*row 7"),
        (with_row("observations", [0, 0]), "`observations`.*row 7"),
        (with_row("actions", 2), "`actions`.*row 7"),
        (with_row("actions", 0.5), "`actions`.*row 7"),
        (with_row("terminations", 2), "`terminations`.*row 7"),
        (LOG | {"rewards": LOG["rewards"][:90]}, "`rewards` has 90 rows.*row 90"),
        (LOG | {"terminals": LOG["terminations"]}, "both"),
        (LOG | {"action_masks": np.eye(2)[1 - LOG["actions"]]}, "`action_masks`.*row 0"),
        ({key: value[:0] for key, value in LOG.items()}, "no transitions"),
        ({"actions": [0]}, "lacks `observations`, `rewards`"),
        ([1, 2], "`data`"),
    ],
)
def test_bad_data_is_named_and_changes_nothing(data, message):
    model = build()
    with pytest.raises(ValueError, match=message):
        model.add_transitions(data)
    assert model.replay_buffer.size() == 100


def test_too_much_data_is_refused_before_it_is_read():
    huge = {key: np.broadcast_to(value[0], (10**9, *value.shape[1:])) for key, value in LOG.items()}
    with pytest.raises(StorageLimitError):
        build(huge)


@pytest.mark.parametrize("space", [spaces.Discrete(5, start=3), spaces.MultiDiscrete([5], start=[3])])
def test_states_that_do_not_count_from_0_are_refused(space):
    with pytest.raises(ValueError, match=r"`observation_space` must be a space that starts at 0"):
        build(LOG | {"observations": np.full(100, 4), "next_observations": np.full(100, 4)}, observation_space=space)


def test_an_unused_key_is_named():
    with pytest.warns(UserWarning, match="`truncated`: not used"):
        build(LOG | {"truncated": LOG["truncations"]})


def test_the_next_masks_follow_from_the_rows_after():
    masks = np.eye(2, dtype=bool)[LOG["actions"]]
    stored, ended = build(LOG | {"action_masks": masks}).replay_buffer.next_action_masks[:99, 0], LOG["terminations"][:99]
    goes_on = ~ended & ~LOG["truncations"][:99]
    assert (stored[goes_on] == masks[1:][goes_on]).all() and stored[ended].all() and not stored[~goes_on & ~ended].any()


@pytest.mark.parametrize("case", ["vector", "discrete", "image", "dict"])
def test_it_learns_from_any_space_and_goes_on_online(case):
    space, kwargs = CASES[case]
    env = ToyEnv(space, spaces.Discrete(3))
    model = build(random_log(env, 60, seed=0), **kwargs)
    before = weights(model)
    assert model.learn_offline(5)._n_updates == 5 and not weights(model).equal(before)
    assert CoherentDQN.load(saved(model), env).get_env() is not None
    model.set_env(env)
    assert model.learn(8)._n_updates == 7 and model.replay_buffer.size() == 68


@pytest.mark.parametrize("cls", [CoherentDQN, LKTDDQN])
@pytest.mark.parametrize("n_envs", [1, 2])
def test_added_data_loses_nothing(cls, n_envs):
    model = make(toy_envs(*[11] * n_envs, action_space=spaces.Discrete(3)), cls=cls, buffer_size=30).learn(40)
    log, earlier = random_log(ToyEnv(action_space=spaces.Discrete(3)), 50, seed=5), model.replay_buffer.observations[..., 0]
    model.add_transitions(log)
    assert sorted(model.replay_buffer.observations[..., 0].flat) == sorted([*earlier.flat, *log["observations"][:, 0]])
    updates = model._n_updates
    assert model.learn_offline(3)._n_updates == updates + 3


def test_rows_that_do_not_divide_among_the_environments_are_all_kept():
    model, log = (
        make(toy_envs(5, 5, 5, 5, action_space=spaces.Discrete(3))),
        random_log(ToyEnv(None, spaces.Discrete(3)), 3, 0),
    )
    model.add_transitions(log)
    assert {*model.replay_buffer.observations[0, :, 0]} == {*log["observations"][:, 0]}


def test_columns_of_a_filtered_frame():
    series = {key: pd.Series([*value], index=range(10, 110)) for key, value in LOG.items()}
    assert_holds_the_log(build(series))


def test_the_spare_room_stays_within_the_limit():
    assert CoherentDQN.from_transitions(LOG, max_storage_mb=2).replay_buffer.buffer_size == 2 * 2**20 // 52


def test_a_vec_normalize_that_does_not_fit_the_log_is_named():
    env = VecNormalize(make_vec_env("CartPole-v1"))
    model, raw = make(env), build().learn_offline(1)
    model.add_transitions(LOG)
    with pytest.raises(ValueError, match="VecNormalize"):
        model.learn_offline(1)
    raw.set_env(env)
    with pytest.warns(UserWarning, match="VecNormalize"):
        raw.learn(1)


def test_an_environment_may_order_its_keys_otherwise():
    env = ToyEnv(spaces.Dict(x=spaces.Box(-1, 1, (2,)), goal=spaces.Box(-1, 1, (2,))), spaces.Discrete(2))
    model, observation = build(random_log(env, 30, 0)), env.reset()[0]
    before = model.predict_q(observation).mean
    model.set_env(env)
    np.testing.assert_array_equal(CoherentDQN.load(saved(model), env).predict_q(observation).mean, before)


def test_sarsa_refuses_logged_data():
    with pytest.raises(ValueError, match="next actions"):
        make(cls=LKTDSARSA).add_transitions(LOG)


@pytest.mark.filterwarnings("ignore:Training and eval env")
def test_callbacks_count_updates(tmp_path):
    evaluation = EvalCallback(Monitor(gym.make("CartPole-v1")), eval_freq=5, n_eval_episodes=1, log_path=tmp_path, verbose=0)
    model = build().learn_offline(10, [evaluation, CheckpointCallback(10, tmp_path)], progress_bar=True)
    assert evaluation.evaluations_timesteps == [5, 10] and model.get_env() is None
    assert weights(CoherentDQN.load(tmp_path / "rl_model_10_steps.zip")).equal(weights(model))
    assert build().learn_offline(10, lambda *_: False)._n_updates == 1
