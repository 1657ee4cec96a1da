from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecNormalize

from sb3_coherent_lktd import evaluate_offline
from sb3_coherent_lktd.offline import dataset, queries, sources
from studies.known_tasks import random_log
from tests.agents.helpers import Masked, make
from tests.helpers import ToyEnv, toy_envs


def read(data):
    return dataset.read(sources.read(data, 100), None, None, 100)


def test_a_model_gets_normalized_observations():
    env = VecNormalize(toy_envs(11, action_space=spaces.Discrete(3), scale=100))
    model = make(env).learn(60)
    logged = read(model.replay_buffer)
    expected = model.predict(env.normalize_obs(logged.observations), deterministic=True)[0]
    np.testing.assert_array_equal(queries.policy_actions(model, logged, logged.observations, None)[:, 0], expected)


@pytest.mark.parametrize("space", [spaces.Box(0, 255, (8, 8, 3), np.uint8), spaces.MultiDiscrete([3, 4])])
def test_a_rule_gets_observations_as_they_were_logged(space):
    data, seen = random_log(ToyEnv(space, spaces.Discrete(2)), 9, 0), []
    rule, logged = SimpleNamespace(predict=lambda batch, **_: (seen.append(batch) or np.zeros(9), None)), read(data)
    queries.policy_actions(rule, logged, logged.observations, None)
    np.testing.assert_array_equal(seen[0], data["observations"], strict=True)


def test_a_starts_mask_comes_from_rows_with_its_observation():
    logged = read(make(Masked()).learn(20).replay_buffer)
    assert queries.masks_at(logged, np.array([[1], [0]])).tolist() == [[True, True, False], [True] * 3]


@pytest.mark.filterwarnings("ignore::sb3_coherent_lktd.PosteriorWarning")
def test_a_dropped_row_starts_no_episode():
    data = {
        key: np.delete(value, 2, 0) for key, value in random_log(gym.make("CartPole-v1", max_episode_steps=5), 20, 0).items()
    }
    assert read(data).starts.tolist() == [0, 4, 9, 14]
    del data["truncations"]
    with pytest.warns(UserWarning, match="4 gaps"):
        evaluate_offline(make(gym.make("CartPole-v1")), data, gamma=0.5, n_updates=1)
