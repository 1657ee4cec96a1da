"""CoherentDDPG's update against autograd and dense matrices."""

import copy

import numpy as np
import pytest
import torch as th

from sb3_coherent_lktd.agents.actor import action_slopes
from sb3_coherent_lktd.critic.calibration import observe
from sb3_coherent_lktd.critic.config import ActorCriticConfig
from sb3_coherent_lktd.critic.targets import ActorPolicy, td_targets
from tests.agents.helpers import make_ddpg
from tests.critic.test_equations import change, dense_step, one_member

CONFIG = ActorCriticConfig()


def member(perceptrons, index):
    return [[part[index] for part in layer] for layer in perceptrons.layers()]


def literal_values(critic, states, actions):
    """(members, n)"""
    inputs = th.cat([states, CONFIG.action_length * actions / 2**0.5], 1)
    features = th.cat([inputs, (inputs @ critic.prior.projection + critic.prior.thresholds).relu()], 1)
    priors = critic.settings.prior_scale / CONFIG.output_unit * features @ critic.prior.weights[..., 0]
    return th.stack([one_member(member(critic.q_net, index), inputs)[:, 0] for index in range(4)]) + priors.T


def literal_slopes(critic, states, actions, optimism):
    values = literal_values(critic, states, actions := actions.detach().requires_grad_())
    return th.autograd.grad((values.mean(0) + optimism * values.std(0, correction=0)).sum(), actions)[0]


@pytest.mark.parametrize("optimism", [-0.5, 0, 1])
def test_the_slopes_are_those_of_the_members_bound(optimism):
    critic, states, actions = make_ddpg().critic, th.randn(9, 3), th.rand(9, 2)
    with th.no_grad():
        found = action_slopes(critic, states, actions, optimism)
    th.testing.assert_close(found, literal_slopes(critic, states, actions, optimism), atol=1e-4, rtol=1e-3)


def test_the_actor_takes_the_kalman_step_towards_better_actions():
    model, states = make_ddpg().learn(40), th.randn(9, 3) / 2
    learner = model.policy.actor_learner
    old = member(copy.deepcopy(learner.moving), 0)
    sums = one_member(old, states).detach()
    slopes = literal_slopes(model.critic, states, sums.tanh(), -0.5)
    moves = slopes / slopes.square().mean(1, keepdim=True).sqrt() / sums.cosh().square() - CONFIG.centring * sums
    lengths, shares = moves.norm(dim=1), [CONFIG.first_layer_share, 1, 1]
    steps = dense_step(old, states, moves / lengths[:, None], lengths.numpy(), shares, CONFIG.actor_damping)
    learner.update(model.critic, states, -0.5, 0.1)
    for before, after, step in zip(old, member(learner.moving, 0), steps, strict=True):
        np.testing.assert_allclose(change(before, after), 0.1 * step, atol=1e-4, rtol=1e-2)


@th.no_grad()
def test_each_member_has_its_own_rows_and_targets():
    model = make_ddpg().learn(40)
    critic, learner, batch = model.critic, model.policy.learner, model._sample_batch(32)
    encoded, (outcome,), rows = (
        observe(critic, learner.moving, batch, 0.99),
        batch.outcomes,
        learner.deal(batch.identities).rows,
    )
    assert sorted(rows.flatten().tolist()) == [*range(32)] and outcome.discounts.min() == pytest.approx(0.99**CONFIG.steps)
    targets = td_targets(ActorPolicy(lambda states: states[:, :2].tanh(), 0.0), critic, encoded, rows)
    states = critic.inputs(outcome.observations)
    expected = (
        outcome.rewards / critic.unit().item()
        + outcome.discounts * literal_values(critic, states, states[:, :2].tanh()).numpy()
    )
    np.testing.assert_allclose(targets, np.take_along_axis(expected, rows.numpy(), 1), atol=1e-4)


@pytest.mark.parametrize("ends", [False, True])
def test_bootstrapped_errors_are_asymmetric_only_where_episodes_can_end(ends):
    model = make_ddpg(n_steps=1).learn(40)
    model.replay_buffer.dones[:40:3], model.replay_buffer.timeouts[:40:3] = 1, not ends
    critic, learner, batch = model.critic, model.policy.learner, model._sample_batch(32)
    encoded, rows = observe(critic, learner.moving, batch, 0.99), learner.deal(batch.identities).rows
    with th.no_grad():
        values = literal_values(learner.moving, encoded.states, th.as_tensor(batch.actions)).gather(1, rows)
        th.manual_seed(0)
        errors = td_targets(model._target_rule(batch), critic, encoded, rows) - values
    weights = th.where(errors < 0, 1 + CONFIG.asymmetry, 1 - CONFIG.asymmetry)
    th.manual_seed(0)
    expected = th.where((encoded.discounts[rows] > 0) & ends, weights * errors, errors)
    th.testing.assert_close(model._update(batch, encoded).errors, expected, atol=1e-4, rtol=1e-3)
