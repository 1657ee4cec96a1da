import pytest
import torch as th

from sb3_coherent_lktd.core import chain


@pytest.mark.parametrize("beta", [0.0, 0.05, 0.5, 1.0])
def test_chain_is_standard_normal_with_autocorrelation_one_minus_beta(beta):
    first = noise = th.randn(20_000, 2, 3)
    for lag in range(1, 6):
        noise = chain.advance(noise, beta, th.zeros(len(noise), dtype=th.bool))
        assert noise.mean().item() == pytest.approx(0, abs=0.015)
        assert noise.var().item() == pytest.approx(1, abs=0.02)
        assert (first * noise).mean().item() == pytest.approx((1 - beta) ** lag, abs=0.02)


def test_only_the_flagged_chain_restarts():
    noise = th.randn(2, 100, 100)
    moved = chain.advance(noise, 0.0, th.tensor([False, True]))
    assert th.equal(moved[0], noise[0])
    assert (moved[1] * noise[1]).mean().item() == pytest.approx(0, abs=0.04)
    assert moved[1].var().item() == pytest.approx(1, abs=0.05)


def test_action_noise_has_the_stationary_variance():
    features, weight_std = th.tensor([[3.0, -1.0]]), th.tensor([[0.1, 0.4, 0.5]])
    assert chain.coherent_variance(features, weight_std).item() == pytest.approx(0.09 + 0.16 + 0.25)
    noise = chain.action_noise(features.expand(50_000, 2), th.randn(50_000, 1, 3), weight_std, th.tensor([0.6]))
    assert noise.var().item() == pytest.approx(0.5 + 0.36, rel=0.02)
