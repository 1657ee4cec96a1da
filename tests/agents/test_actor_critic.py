"""CoherentDDPG's update against autograd and dense matrices."""

import copy

import numpy as np
import pytest
import torch as th

from sb3_coherent_lktd.agents.actor import values_and_slopes
from sb3_coherent_lktd.agents.config import DDPGConfig
from sb3_coherent_lktd.agents.update import update
from tests.agents.helpers import make_ddpg
from tests.agents.test_equations import change, dense_step, one_member

CONFIG = DDPGConfig()
#: The dense step has no limit on a layer's ε.
UNLIMITED = {"min_trace": 1e-9}


def member(perceptrons, index):
    return [[part[index] for part in layer] for layer in perceptrons.layers()]


def literal_inputs(states, actions):
    return th.cat([states, CONFIG.action_scale * actions / 2**0.5], 1)


def literal_values(critic, perceptrons, states, actions):
    """(members, n), in the units of the rewards"""
    inputs, moments = literal_inputs(states, actions), critic.returns.moments
    features = th.cat([inputs, (inputs @ critic.prior.projection + critic.prior.thresholds).relu()], 1)
    outputs = th.stack([one_member(member(perceptrons, index), inputs)[:, 0] for index in range(4)])
    priors = (features @ critic.prior.weights[..., 0]).T
    return moments.mean + moments.size * (CONFIG.output_scale * outputs + critic.settings.prior_scale * priors)


def literal_slopes(critic, states, actions):
    values = literal_values(critic, critic.q_net, states, actions := actions.detach().requires_grad_())
    return th.autograd.grad(values.mean(0).sum(), actions)[0]


def test_the_slopes_are_those_of_the_members_mean():
    critic, states, actions = make_ddpg(prior_scale=1).critic, th.randn(9, 3), th.rand(9, 2)
    with th.no_grad():
        found = values_and_slopes(critic, states, actions)[1].sum(0) * critic.value_scale
    th.testing.assert_close(found, literal_slopes(critic, states, actions), atol=1e-4, rtol=1e-3)


def test_the_actor_takes_the_kalman_step_towards_better_actions():
    model, states = make_ddpg(config=UNLIMITED).learn(40), th.randn(9, 3) / 2
    learner = model.policy.actor_learner
    learner.moving.layers()[-1][1].data += th.tensor([1.0, -1.0])
    old = member(copy.deepcopy(learner.moving), 0)
    sums = one_member(old, states).detach()
    slopes = literal_slopes(model.critic, states, sums.tanh())
    moves = slopes / slopes.square().mean(1, keepdim=True).sqrt() / sums.cosh().square() - CONFIG.centring * sums
    lengths, shares = moves.norm(dim=1), [CONFIG.first_layer_share, 1, 1]
    steps = dense_step(old, states, moves / lengths[:, None], lengths.numpy(), shares, CONFIG.actor_damping)
    learner.update(model.critic, states, updates=3 * CONFIG.gain_decay)
    for before, after, step in zip(old, member(learner.moving, 0), steps, strict=True):
        np.testing.assert_allclose(change(before, after), CONFIG.actor_gain / 2 * step, atol=1e-4, rtol=1e-2)


@pytest.mark.parametrize("prior_scale", [0, 0.3])
@th.no_grad()
def test_an_update_steps_each_member_on_its_own_rows_and_targets(prior_scale):
    model = make_ddpg(config=UNLIMITED | {"target_noise": 0}, prior_scale=prior_scale).learn(40)
    critic, learner, batch = model.critic, model.policy.learner, model._sample_batch(32)
    averaged, moving, actor = copy.deepcopy([critic.q_net, learner.moving.q_net, model.policy.actor_learner.target])
    (outcome,), actions, gain = batch.outcomes, th.as_tensor(batch.actions), learner.gain
    assert outcome.discounts.min() == pytest.approx(0.99**CONFIG.target_steps)
    update(model._trainer(), batch, 10)

    states, following = critic.inputs(batch.observations), critic.inputs(outcome.observations)
    next_values = literal_values(critic, averaged, following, one_member(member(actor, 0), following).tanh()).numpy()
    errors = outcome.rewards + outcome.discounts * next_values - literal_values(critic, moving, states, actions).numpy()
    for index in range(4):
        inputs, own = literal_inputs(states, actions)[index::4], errors[index, index::4] / critic.value_scale
        steps = dense_step(member(moving, index), inputs, th.ones(8, 1), own, [2, 1, 1], CONFIG.critic_damping)
        for old, new, step in zip(member(moving, index), member(learner.moving.q_net, index), steps, strict=True):
            np.testing.assert_allclose(change(old, new), gain * step, atol=1e-4, rtol=1e-2)
    for old, new, target in zip(averaged.weights(), critic.q_net.weights(), learner.moving.q_net.weights(), strict=True):
        th.testing.assert_close(new, old + CONFIG.target_rate * (target - old))


def test_no_target_leaves_the_range_of_the_possible_returns():
    model = make_ddpg(gamma=0.5, n_steps=1).learn(40)
    critic, batch = model.critic, model._sample_batch(32)
    moving = copy.deepcopy(model.policy.learner.moving.q_net)
    critic.q_net.layers()[-1][1].data += 1e4
    errors = update(model._trainer(), batch, 10).errors
    with th.no_grad():
        values = literal_values(critic, moving, critic.inputs(batch.observations), th.as_tensor(batch.actions))
    targets = errors[0] * critic.value_scale + values[0, ::4]
    np.testing.assert_allclose(targets, model.replay_buffer.rewards[:40].max() / (1 - 0.5), rtol=1e-4)
