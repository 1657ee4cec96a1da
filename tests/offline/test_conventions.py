"""Logs in the forms that other libraries give them."""

import gymnasium as gym
import minari
import numpy as np
import pytest
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer
from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_coherent_lktd import CoherentDQN, QEnsembleCallback
from sb3_coherent_lktd.offline import dataset, queries, sources
from tests.agents.helpers import make
from tests.helpers import ToyEnv, toy_envs

KEYS = "observations", "actions", "next_observations", "rewards", "terminations", "truncations"


def read(data):
    return dataset.read(sources.read(data, 100), None, None, 100)


def discrete(*lengths, **kwargs):
    return toy_envs(*lengths, action_space=spaces.Discrete(3), **kwargs)


@pytest.mark.parametrize("wrappers", [[], [gym.wrappers.FlattenObservation]])
@pytest.mark.parametrize(("task", "limit"), [("CartPole-v1", 500), ("FrozenLake-v1", 100), ("MountainCar-v0", 40)])
def test_the_reset_steps_of_gymnasiums_vector_environments_are_dropped(task, limit, wrappers):
    envs, rows = gym.make_vec(task, 1, "sync", wrappers=wrappers, max_episode_steps=limit), []
    observations, _ = envs.reset(seed=0)
    for actions in np.random.default_rng(0).integers(envs.single_action_space.n, size=(400, 1)):
        rows.append([observations, actions, *envs.step(actions)[:4]])
        observations = rows[-1][2]
    log = dict(zip(KEYS, map(np.concatenate, zip(*rows, strict=True)), strict=True))
    resets = np.flatnonzero((log["terminations"] | log["truncations"])[:-1]) + 1
    with pytest.warns(UserWarning, match=f"{len(resets)} rows are"):
        found = read(log)
    assert len(found) == 400 - len(resets)
    np.testing.assert_array_equal(found.observations[found.starts[1:]].ravel(), log["next_observations"][resets].ravel())


def test_a_first_step_that_pays_nothing_is_kept():
    states = np.tile(np.arange(5), 20)  # An end's own row leads to the next start.
    columns = states, 0 * states, np.roll(states, -1), states == 4, states == 4
    assert len(read(dict(zip(KEYS, columns, strict=False)))) == 100


@pytest.mark.parametrize("seed", range(5))
def test_a_process_that_is_cut_into_pieces_keeps_its_rows(seed):
    states, steps = np.random.default_rng(seed).normal(size=(1001, 2)).cumsum(0), np.arange(1000)
    assert (
        len(
            read(
                dict(zip(KEYS, (states[:-1], 0 * steps, states[1:], steps % 97 == 5, 0 * steps, steps % 10 == 9), strict=True))
            )
        )
        == 1000
    )


def test_a_buffer_that_hides_its_time_limits_is_refused():
    buffer = make(replay_buffer_kwargs={"handle_timeout_termination": False}).learn(16).replay_buffer
    with pytest.raises(ValueError, match="`handle_timeout_termination`"):
        CoherentDQN.from_transitions(buffer)


def test_a_buffer_that_has_gone_round_exactly_has_no_false_start():
    buffer = make(discrete(11), buffer_size=20, learning_starts=100).learn(40).replay_buffer
    assert buffer.pos == 0 and read(buffer).starts.tolist() == [2, 13]


def test_a_callbacks_policy_gets_normalized_observations():
    env, callback = VecNormalize(discrete(11, scale=100)), QEnsembleCallback(5, 1)
    model = DQN("MlpPolicy", env, buffer_size=100, learning_starts=20, seed=0).learn(60, callback)
    log, policy = read(model.replay_buffer), callback.ensemble_policy()
    expected = policy.predict(env.normalize_obs(log.observations))[0]
    assert (expected != policy.predict(log.observations)[0]).any()
    np.testing.assert_array_equal(queries.policy_actions(policy, log, log.observations, None)[:, 0], expected)


def test_evaluations_get_the_statistics_of_several_environments():
    model = make(env := VecNormalize(discrete(11, 7, scale=100))).learn(40)
    other = VecNormalize(make_vec_env(lambda: ToyEnv(action_space=spaces.Discrete(3), scale=100)), training=False)
    model.learn_offline(2, EvalCallback(other, eval_freq=1, n_eval_episodes=1, verbose=0))
    np.testing.assert_array_equal(other.obs_rms.var, env.obs_rms.var)


@pytest.mark.filterwarnings("ignore::UserWarning:minari")
def test_minaris_masks_are_read_and_its_text_can_be_left_out(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    masks, numbers = np.int8([[1, 0, 0], [1, 1, 0], [1, 0, 1]]), {"place": spaces.Discrete(3)}
    episode = EpisodeBuffer(
        observations={"place": [0, 1, 2], "mission": ["go"] * 3},
        **dict(actions=[0, 1], rewards=[0.0, 1.0], terminations=[False, False], truncations=[False, True]),
        infos={"action_mask": masks},
    )
    whole = {"observation_space": spaces.Dict(numbers | {"mission": spaces.Text(5)}), "action_space": spaces.Discrete(3)}
    data = minari.create_dataset_from_buffers("masked/test-v0", [episode], **whole)
    model = CoherentDQN.from_transitions(data, observation_space=spaces.Dict(numbers))
    np.testing.assert_array_equal(model.replay_buffer.next_action_masks[:2, 0], masks[1:])
