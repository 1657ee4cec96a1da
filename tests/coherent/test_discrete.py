"""The chances of discrete actions, against the share of samples that take them."""

import pytest
import torch as th
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from sb3_coherent_lktd import CoherentPPO
from sb3_coherent_lktd.core.choice import chances
from tests.helpers import ToyEnv, make


@given(st.floats(-3, 3), st.floats(-5, 3), st.floats(-5, 3))
def test_two_choices_have_the_closed_form(gap, first, second):
    std = th.tensor([[first, second]]).exp()
    assert chances(th.tensor([[gap, 0]]), std)[0, 0] == pytest.approx(stats.norm.cdf(gap / std.norm().item()), abs=0.01)


@pytest.mark.parametrize(
    "space", [spaces.Discrete(4), spaces.Discrete(3, start=-1), spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2)], ids=str
)
def test_log_prob_and_entropy_are_those_of_the_actions_taken(space):
    policy, obs = make(CoherentPPO, ToyEnv(action_space=space)).policy.eval(), th.ones(1, 3)
    policy.action_net.bias.data.normal_(std=0.7)
    policy.log_std.data.normal_()
    actions, counts = policy.get_distribution(obs.expand(50_000, 3)).sample().unique(dim=0, return_counts=True)
    shares = counts / 50_000
    _, log_prob, entropy = policy.evaluate_actions(obs.expand(len(actions), 3), actions)
    th.testing.assert_close(log_prob.exp(), shares, atol=0.01, rtol=0)
    assert entropy[0].item() == pytest.approx(-(shares * shares.log()).sum().item(), abs=0.02)
    action, _, log_prob = policy(obs)
    th.testing.assert_close(log_prob, policy.get_distribution(obs).log_prob(action))

    torch_form = policy.get_distribution(obs).distribution
    if isinstance(space, spaces.Discrete):
        th.testing.assert_close(torch_form.probs[0], shares, atol=0.01, rtol=0)
    elif isinstance(space, spaces.MultiBinary):
        th.testing.assert_close(torch_form.probs[0], shares @ actions, atol=0.01, rtol=0)
    else:
        th.testing.assert_close(th.outer(*(group.probs[0] for group in torch_form)).flatten(), shares, atol=0.01, rtol=0)
    gaussian, point = th.distributions.Normal(torch_form.mean, torch_form.stddev), torch_form.sample()
    th.testing.assert_close(torch_form.log_prob(point), gaussian.log_prob(point))
