import numpy as np
import pytest
import torch as th
from scipy import stats

from sb3_coherent_lktd.core.noise import MIN_FAST_SIZE, POOL_SIZE, NoisePool, standard_normal


@pytest.mark.parametrize(("size", "dtype"), [(5000, th.float32), (200_001, th.float32), (MIN_FAST_SIZE, th.float64)])
def test_the_draws_are_independent_standard_normals_that_follow_the_seed(size, dtype):
    like = th.ones(1, dtype=dtype)
    th.manual_seed(0)
    first, second = standard_normal(size, like), standard_normal(size, like)
    assert first.shape == (size,) and first.dtype == dtype
    assert stats.kstest(first, "norm").pvalue > 0.01
    assert first.pow(4).mean().item() == pytest.approx(3, abs=40 / np.sqrt(size))
    for one, other in [(first, second), (first[1:], first[:-1]), (first[1:].abs(), first[:-1].abs())]:
        assert abs(np.corrcoef(one, other)[0, 1]) < 4 / np.sqrt(size)
    th.manual_seed(0)
    assert standard_normal(size, like).equal(first)


def test_the_extreme_bits_give_finite_draws(monkeypatch):
    class Extremes:
        def __init__(self, seed):
            pass

        def random_raw(self, count):
            return np.tile(np.array([-(2**31), 2**31 - 1], dtype=np.int32), count).view(np.uint64)

    monkeypatch.setattr(np.random, "SFC64", Extremes)
    assert standard_normal(MIN_FAST_SIZE, th.ones(1))[:2].tolist() == pytest.approx([-5.42, 5.42], abs=0.01)


def test_a_pool_hands_out_each_draw_once():
    pool, size = NoisePool(), POOL_SIZE // 3
    draws = th.stack([pool.draw(size, th.ones(1)) for _ in range(7)])
    np.testing.assert_allclose(np.cov(draws), np.eye(7), atol=0.02)
