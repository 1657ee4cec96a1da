import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from sb3_coherent_lktd.envs import DEEP_SEA_ID

#: Recorded from bsuite 0.3.6. A step is the action, the observation's cells that are set, the reward, and whether it ends.
EPISODES = [json.loads(line) for line in Path(__file__).with_name("bsuite_deep_sea.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("episode", EPISODES)
def test_it_is_bsuites(episode):
    env = gym.make(DEEP_SEA_ID, size=episode["size"], mapping_seed=episode["mapping_seed"])
    env.reset()
    for action, cells, reward, ends in episode["steps"]:
        observation, *rest, _ = env.step(action)
        assert (np.flatnonzero(observation).tolist(), *rest) == (cells, pytest.approx(reward), ends, False)


def test_it_passes_gymnasiums_checks_and_names_a_bad_size():
    check_env(gym.make(DEEP_SEA_ID).unwrapped)
    with pytest.raises(ValueError, match="`size`"):
        gym.make(DEEP_SEA_ID, size=0)
