"""How an extractor with weights learns."""

import copy

import pytest
import torch as th

from sb3_coherent_lktd.agents.members import at
from sb3_coherent_lktd.agents.perceptrons import Perceptrons
from sb3_coherent_lktd.agents.update import update
from tests.agents.helpers import make
from tests.agents.test_equations import one_member
from tests.agents.test_frozen import LEARNED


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


def test_the_features_get_the_gradient_of_the_advantages_through_their_centring(monkeypatch):
    model = make(**LEARNED).learn(60)
    trainer, batch, moving = model._trainer(), model._sample_batch(8), model.policy.learner.moving
    monkeypatch.setattr(type(trainer), "gap_factor", 3.0)
    before, inputs = copy.deepcopy(moving.q_net), th.randn(8, 7, requires_grad=True)
    monkeypatch.setattr(moving, "learned_inputs", lambda _: inputs)
    (encoded, errors), share = update(trainer, batch, 10), trainer.share(batch)
    rows, loss = at(inputs - inputs.mean(0) + inputs.mean(0).detach(), share.rows), 0
    for member, own in enumerate(rows):
        outputs = one_member([[part[member] for part in layer] for layer in before.layers()], own)
        loss -= (advantages(outputs, 3) * encoded.directions[share.rows[member]]).sum(1) @ errors[member] / errors.numel()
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
    model._is_offline, model.q_net.returns.moments.end = offline, 0.0
    assert model._trainer().gap_factor == pytest.approx(factor) and {*model._trainer().steps()} == steps
