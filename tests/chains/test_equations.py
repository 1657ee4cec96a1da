"""The batched code against slow, dense versions of its equations."""

import copy

import numpy as np
import pytest
import torch as th
from torch import nn

from sb3_coherent_lktd.chains import learner as constants
from sb3_coherent_lktd.chains.perceptrons import Perceptrons
from sb3_coherent_lktd.chains.prior import Prior
from sb3_coherent_lktd.chains.units import Units
from sb3_coherent_lktd.common.replay import Batch, Outcome
from sb3_coherent_lktd.core.jacobian import Linearization
from sb3_coherent_lktd.core.langevin import relative_analysis
from tests.chains.helpers import make


def one_chain(layers, inputs, activation=th.relu):
    for index, (weight, bias) in enumerate(layers):
        if index:
            centred = inputs - inputs.mean(-1, keepdim=True)
            inputs = activation(centred / (centred.square().mean(-1, keepdim=True) + 1e-5).sqrt())
        inputs = inputs @ weight.T + bias
    return inputs


def dense_step(layers, inputs, actions, errors, shares, damping, size=None, activation=th.relu):
    """εJᵀ(εJJᵀ + R)⁻¹e for one chain, as a vector for each layer. `size` counts padding too."""
    layers = [[part.detach().double().requires_grad_() for part in layer] for layer in layers]
    values = one_chain(layers, inputs.double(), activation)[range(len(actions)), actions]
    blocks = [
        np.array([th.cat([*map(th.flatten, th.autograd.grad(value, layer, retain_graph=True))]).numpy() for value in values])
        for layer in layers
    ]
    sizes = [share * (size or len(values)) / np.square(block).sum() for share, block in zip(shares, blocks, strict=True)]
    gram = sum(each * block @ block.T for each, block in zip(sizes, blocks, strict=True))
    factors = np.linalg.solve(gram + damping * sum(shares) * np.eye(len(values)), errors)
    return [each * block.T @ factors for each, block in zip(sizes, blocks, strict=True)]


@pytest.mark.parametrize(("count", "activation"), [(9, nn.ReLU), (9, nn.Tanh), (300, nn.ELU)])
def test_the_analysis_is_the_dense_one_or_the_mean_of_its_parts(count, activation):
    network, inputs = Perceptrons(2, [4, 6, 5, 3], activation), th.randn(2, count, 4)
    actions, errors, layers = th.randint(3, (2, count)), th.randn(2, count), network.layers()
    jacobian = network.linearize(inputs)[1](th.eye(3)[actions])
    analysis = relative_analysis(Linearization(errors, jacobian), layers, [2, 1, 1], 0.1)
    parts = th.arange(count).chunk(2 if count > 256 else 1)
    for chain in range(2):
        own = [[part[chain] for part in layer] for layer in layers]
        cases = [(inputs[chain, rows], actions[chain, rows], errors[chain, rows].numpy()) for rows in parts]
        expected = [dense_step(own, *case, [2, 1, 1], 0.1, activation=activation()) for case in cases]
        for index, layer in enumerate(layers):
            found = th.cat([jacobian.transposed_times(analysis[index])[part][chain].flatten() for part in layer])
            np.testing.assert_allclose(found, np.mean([step[index] for step in expected], 0), atol=1e-3)


@pytest.mark.parametrize("offline", [False, True])
def test_an_update_steps_each_chain_on_its_own_rows_and_targets(offline):
    model = make().learn(100)
    learner, network = model.policy.learner, model.q_net
    before, masks = copy.deepcopy(learner.moving.q_net), np.random.rand(2, 10, 3) < 0.5
    masks[..., 0] = True
    outcomes = [Outcome(np.random.randn(10), np.random.rand(10), th.randn(10, 3), allowed) for allowed in masks]
    batch = Batch(th.randn(10, 3), np.random.randint(3, size=10), np.arange(10) * 7, np.zeros(10, bool), outcomes)
    network.habits.logits.layers()[-1][0].data.normal_()
    learner.progress.updates, learner.rewards.discount, learner.rewards.end = 1000, 0.99, 1.0  # as in a shuffled log
    learner.update(network, batch, 1.0, offline)
    with th.no_grad():
        unit, inputs = network.unit().item(), network.inputs(batch.observations)
        following = [network.chain_values(item.observations).numpy() / unit for item in outcomes]
        without_prior = [network.q_net(network.inputs(item.observations)).numpy() for item in outcomes]
        chances = [network.habits.logits(network.inputs(item.observations))[0].softmax(1).numpy() for item in outcomes]
        values = (before(inputs) + network.prior_values(inputs)).numpy()
    for chain in range(4):
        rows = [row for row in range(10) if learner.halves[7 * row, chain]][:5]
        outcome, every, errors = outcomes[chain % 2], following[chain % 2], []
        scores = every[chain]
        if offline:
            scores = (every.mean(0) if chain % 2 else without_prior[0][chain]) - every.std(0, ddof=1)
            chance, caution = chances[chain % 2], constants.CAUTION * (1 / (1 - learner.rewards.discount) - 15)
            rarity = np.minimum(np.log(chance.max(1, keepdims=True) / chance), 5)
            scores = scores - caution * rarity * (every - (chance * every).sum(2, keepdims=True)).std(0, ddof=1)
        for row in rows:
            best = max(np.flatnonzero(outcome.masks[row]), key=lambda action: scores[row, action])
            target = outcome.rewards[row] / unit + outcome.discounts[row] * every[chain, row, best]
            errors.append(target - values[chain, row, batch.actions[row]])
        own = [[part[chain] for part in layer] for layer in before.layers()]
        steps = dense_step(own, inputs[rows], batch.actions[rows], errors, [2, 1, 1], constants.DAMPING, size=5)
        for old, new, step in zip(own, learner.moving.q_net.layers(), steps, strict=True):
            found = th.cat([(after[chain] - first).flatten() for first, after in zip(old, new, strict=True)])
            np.testing.assert_allclose(found.detach(), learner.progress.gain * step, atol=2e-3, rtol=1e-2)


def test_the_prior_is_conditioned_as_a_gaussian_is():
    prior, inputs, actions = Prior(5, 4, 3), th.randn(6, 5), th.tensor([0, 0, 1, 0, 1, 1])
    before, features = prior.weights.double().numpy(), prior.features(inputs).double().numpy()
    prior.condition(inputs, th.eye(3)[actions], 0.01)
    for action in range(3):
        seen, noise = features[(actions == action).numpy()], 0.01 * np.square(features).sum(1).mean()
        expected = np.linalg.solve(np.eye(len(before)) + seen.T @ seen / noise, before[..., action])
        np.testing.assert_allclose(prior.weights[..., action], expected, atol=1e-4)
    assert prior(inputs).mean(0).abs().max() < 1e-4


def test_the_priors_pass_from_chain_to_chain_online_only():
    model = make().learn(40)
    learner, network, far = model.policy.learner, model.q_net, 30 * th.randn(5, 3)
    for offline in False, True:
        learner.progress.updates, before = constants.PRIOR_TURN - 1, network.prior(far)
        learner.observe(network, model._sample_batch(16), 0.9, offline)
        distances = [(network.prior(far) - before.roll(turns, 0)).norm() for turns in range(4)]
        assert np.argmin(distances) == (not offline)


def test_rare_flags_keep_their_size_and_other_features_are_standardized():
    features = th.stack([1e3 + 5 * th.randn(1000), 1e-3 * th.randn(1000), th.arange(1000) == 7, th.full((1000,), 9.0)], 1)
    units = Units(4)
    units.follow(features[:500], 1.0, pooled=False)
    units.follow(features[500:], 0.5, pooled=False)
    inputs = units(features)
    assert inputs.square().sum(1).mean() == pytest.approx(1, rel=1e-3) and inputs.mean(0).abs().max() < 1e-3
    np.testing.assert_allclose([*inputs.std(0)[:2], inputs[7, 2]], 0.5**0.5, rtol=1e-2)
    assert not inputs[:, 3].any()


def test_every_transition_belongs_to_half_of_the_chains():
    halves = make(n_chains=10).policy.learner.halves.float()
    assert (halves.sum(1) == 5).all() and (halves.mean(0) - 0.5).abs().max() < 0.04


def test_the_gain_rises_while_errors_agree_with_the_lead_and_falls_otherwise():
    learner, lead = make().policy.learner, th.randn(4, 8)
    for sign, end in (1, constants.MAX_GAIN), (-1, constants.MIN_GAIN):
        for _ in range(50):
            learner._set_gain(lead, sign * lead)
        assert learner.progress.gain == end
