"""How an extractor with weights learns."""

import copy

import numpy as np
import pytest
import torch as th

from sb3_coherent_lktd.critic.calibration import observe
from sb3_coherent_lktd.critic.network import at
from sb3_coherent_lktd.critic.perceptrons import Perceptrons
from tests.agents.helpers import make
from tests.critic.test_equations import one_member
from tests.critic.test_frozen import LEARNED


def advantages(outputs, factor):
    value = outputs.sum(-1, keepdim=True) / outputs.shape[-1]
    return value + factor * (outputs - value)


def test_hidden_layers_see_wider_gaps_and_the_last_layer_narrower_ones():
    network, inputs, directions = Perceptrons(2, [4, 6, 5, 3], th.nn.ReLU), th.randn(2, 1, 4), th.eye(3)[:2].unsqueeze(1)
    terms = network.trace(inputs).jacobian(directions, 4.0).terms
    for (weight, _), factor in zip(network.layers(), [4, 4, 1 / 4], strict=True):
        (expected,) = th.autograd.grad((advantages(network(inputs), factor) * directions).sum(), weight)
        left, right = terms[weight][0]
        th.testing.assert_close(left.mT @ right, expected)


def test_the_features_get_the_gradient_of_the_advantages_through_their_centring():
    model = make(**LEARNED).learn(60)
    learner, network = model.policy.learner, model.q_net
    network.gap_factor, before = 3.0, copy.deepcopy(learner.moving.q_net)
    inputs, directions = th.randn(8, 7 + 3, requires_grad=True), th.eye(3)[th.randint(3, (8,))]
    share = learner.deal(np.arange(8))
    errors = learner.update(network, inputs, directions, th.randn(share.rows.shape), share).errors
    rows, loss = at(inputs - inputs.mean(0) + inputs.mean(0).detach(), share.rows)[..., :7], 0
    for member, own in enumerate(rows):
        outputs = one_member([[part[member] for part in layer] for layer in before.layers()], own)
        loss -= (advantages(outputs, 3) * directions[share.rows[member]]).sum(1) @ errors[member] / errors.numel()
    assert inputs.grad.any()
    th.testing.assert_close(inputs.grad, th.autograd.grad(loss, inputs)[0])


@pytest.mark.parametrize(
    ("kwargs", "gamma", "offline", "factor", "steps"),
    [
        (LEARNED, 0.9, False, 1, {1}),
        (LEARNED, 0.98, False, 50 / 15, {3}),
        (LEARNED, 1.0, False, 5, {5}),
        (LEARNED, 0.98, True, 1, {1}),
        ({}, 0.98, False, 1, {1, 3}),
    ],
)
def test_the_gaps_and_the_steps_grow_with_the_horizon(kwargs, gamma, offline, factor, steps):
    model = make(gamma=gamma, **kwargs).learn(60)
    batch, model._is_offline, model.q_net.units.rewards.end = model._sample_batch(8), offline, 0.0
    observe(model.q_net, model.policy.learner.moving, batch._replace(ends=np.zeros(8, bool)), gamma, offline)
    assert model.q_net.gap_factor == pytest.approx(factor) and model._default_steps() == steps
