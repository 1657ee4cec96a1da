import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_coherent_lktd.common import replay


def filled(steps):
    """Step t of environment e is observed as (t, e) and pays t. Steps 4, 9 ... end episodes, odd ones by truncation."""
    buffer = ReplayBuffer(40, spaces.Box(0, 99, (2,)), spaces.Discrete(2), "cpu", n_envs=2)
    for t in range(steps):
        now, done = np.array([[t, 0], [t, 1]]), t % 5 == 4
        infos = [{"TimeLimit.truncated": done and t % 2 == 1}] * 2
        buffer.add(now, now + np.array([1, 0]), np.zeros(2), np.full(2, t), np.full(2, done), infos)
    return buffer


@pytest.mark.parametrize("steps", [13, 33])
def test_returns_stop_at_an_episodes_end_and_at_the_newest_step(steps):
    batch = replay.sample(filled(steps), 500, 0.5, [1, 3], None, recent=0.3)
    starts = batch.observations.int().tolist()
    assert {t for t, _ in starts} == {*range(max(steps - 20, 0), steps)}
    assert len({*zip(batch.identities, map(tuple, starts), strict=True)}) == len({*batch.identities}) == 2 * min(steps, 20)
    for most, outcome in zip([1, 3], batch.outcomes, strict=True):
        for row, (t, env) in enumerate(starts):
            last = min(t + most - 1, t // 5 * 5 + 4, steps - 1)
            assert outcome.rewards[row] == sum(0.5 ** (step - t) * step for step in range(t, last + 1))
            assert outcome.discounts[row] == (last % 10 != 4) * 0.5 ** (last - t + 1)
            assert outcome.observations[row].tolist() == [last + 1, env]


def test_no_target_rests_on_an_unknown_mask():
    buffer = filled(13)
    replay.next_masks(buffer, options=3)[9] = False
    assert {*replay.sample(buffer, 500, 0.5, [2], None).outcomes[0].observations[:, 0].tolist()} == {*range(2, 14)} - {
        6,
        10,
        11,
    }
