"""The batched code against slow, dense versions of its equations."""

import copy

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from torch import nn
from torch.nn.functional import mse_loss

from sb3_coherent_lktd.agents import cloning
from sb3_coherent_lktd.agents.actions import OutputPerDimension
from sb3_coherent_lktd.agents.behaviour import BehaviourModel
from sb3_coherent_lktd.agents.config import DQNConfig
from sb3_coherent_lktd.agents.perceptrons import Perceptrons
from sb3_coherent_lktd.agents.prior import Prior
from sb3_coherent_lktd.agents.update import observe, update
from sb3_coherent_lktd.common.normalization import Normalizer
from sb3_coherent_lktd.common.replay import Batch, Outcome
from sb3_coherent_lktd.core.jacobian import Linearization
from sb3_coherent_lktd.core.langevin import relative_step
from tests.agents.helpers import make
from tests.helpers import ToyEnv

CONFIG = DQNConfig()


def one_member(layers, inputs, activation=th.relu):
    for index, (weight, bias) in enumerate(layers):
        if index:
            centred = inputs - inputs.mean(-1, keepdim=True)
            inputs = activation(centred / (centred.square().mean(-1, keepdim=True) + 1e-5).sqrt())
        inputs = inputs @ weight.T + bias
    return inputs


@th.enable_grad()
def dense_step(layers, inputs, directions, errors, shares, damping, size=None, activation=th.relu):
    """εJᵀ(εJJᵀ + R)⁻¹e for one member, as a vector for each layer. `size` counts padding too."""
    layers = [[part.detach().double().requires_grad_() for part in layer] for layer in layers]
    values = (one_member(layers, inputs.double(), activation) * directions).sum(1)
    blocks = [
        np.array([th.cat([*map(th.flatten, th.autograd.grad(value, layer, retain_graph=True))]).numpy() for value in values])
        for layer in layers
    ]
    sizes = [share * (size or len(values)) / np.square(block).sum() for share, block in zip(shares, blocks, strict=True)]
    gram = sum(each * block @ block.T for each, block in zip(sizes, blocks, strict=True))
    factors = np.linalg.solve(gram + damping * sum(shares) * np.eye(len(values)), errors)
    return [each * block.T @ factors for each, block in zip(sizes, blocks, strict=True)]


def change(old, new):
    return th.cat([(after - before).flatten() for before, after in zip(old, new, strict=True)]).detach()


@pytest.mark.parametrize(("count", "activation"), [(9, nn.ReLU), (9, nn.Tanh), (300, lambda: nn.ELU(inplace=True))])
def test_the_step_is_the_dense_one_or_the_mean_of_its_parts(count, activation):
    network, inputs = Perceptrons(2, [4, 6, 5, 3], activation), th.randn(2, count, 4)
    actions, errors, before = th.randint(3, (2, count)), th.randn(2, count), copy.deepcopy(network)
    with th.no_grad():
        linearization = Linearization(errors, network.trace(inputs).jacobian(th.eye(3)[actions]))
        relative_step(linearization, network.layers(), 2, 0.1, 0.5)
    parts = th.arange(count).chunk(2 if count > 256 else 1)
    for member in range(2):
        old, new = ([[part[member] for part in layer] for layer in each.layers()] for each in (before, network))
        cases = [(inputs[member, rows], th.eye(3)[actions[member, rows]], errors[member, rows].numpy()) for rows in parts]
        expected = [dense_step(old, *case, [2, 1, 1], 0.1, activation=activation()) for case in cases]
        for index in range(3):
            mean = np.mean([step[index] for step in expected], 0)
            np.testing.assert_allclose(change(old[index], new[index]), 0.5 * mean, atol=1e-3)


def test_the_behaviour_model_finds_the_chances_of_each_dimension():
    inputs, model = th.eye(2).repeat(1000, 1), BehaviourModel(2, OutputPerDimension([2, 3]), CONFIG)
    chances = th.tensor([[0.9, 0.1, 0.2, 0.2, 0.6], [0.3, 0.7, 0.8, 0.1, 0.1]])
    inputs = inputs[th.randperm(len(inputs))]
    model.learn(inputs, th.cat([part.multinomial(1) for part in (inputs @ chances).split([2, 3], 1)], 1), 200)
    found = th.cat([part.softmax(1) for part in model.logits(th.eye(2))[0].split([2, 3], 1)], 1)
    th.testing.assert_close(found, chances, atol=0.06, rtol=0)


def test_whitening_keeps_a_clones_function_and_helps_it_learn_a_small_difference_of_features(monkeypatch):
    inputs, start = (th.randn(2000, 4).repeat(1, 2) + 0.05 * th.randn(2000, 8)) / 3, Perceptrons(1, [8, 32, 1], nn.ReLU, 0.1)
    targets = 20 * (inputs[:, :1] - inputs[:, 4:5])

    def fitted(steps, config):
        cloning.fit(network := copy.deepcopy(start), inputs, targets, mse_loss, steps, config)
        return network(inputs)[0]

    th.testing.assert_close(fitted(1, DQNConfig(cloning_step_size=1e-9)), start(inputs)[0], atol=1e-4, rtol=0)
    error = mse_loss(fitted(300, CONFIG), targets)
    monkeypatch.setattr(cloning, "_MAX_WHITENED", 0)
    assert error < mse_loss(fitted(300, CONFIG), targets) / 3


@pytest.mark.parametrize("offline", [False, True])
def test_an_update_steps_each_member_on_its_own_rows_and_targets(offline):
    model = make().learn(100)
    learner, network = model.policy.learner, model.q_net
    before, masks = copy.deepcopy(learner.moving.q_net), np.random.rand(2, 10, 3) < 0.5
    masks[..., 0] = True
    outcomes = [Outcome(np.random.randn(10), np.random.rand(10), th.randn(10, 3), allowed) for allowed in masks]
    batch = Batch(th.randn(10, 3), np.random.randint(3, size=(10, 1)), np.arange(10) * 7, np.zeros(10, bool), outcomes)
    network.ensure_behaviour().logits.layers()[-1][0].data.normal_()
    moments = network.returns.moments
    moments.batches, moments.discount, moments.end, moments.low, moments.high = 1000, 0.99, 1.0, -np.inf, np.inf
    model._is_offline, averaged = offline, copy.deepcopy(network.state_dict())
    update(model._trainer(), batch, 10)
    for name, parameter in network.named_parameters():  # The targets came from the average before the update.
        parameter.data = averaged[name]
    with th.no_grad():
        unit, offset, inputs = network.value_scale, network.value_offset, network.inputs(batch.observations)
        following = [network.member_values(item.observations).numpy() / unit for item in outcomes]
        without_prior = [network.q_net(network.inputs(item.observations)).numpy() for item in outcomes]
        chances = [network.behaviour.logits(network.inputs(item.observations))[0].softmax(1).numpy() for item in outcomes]
        values = (before(inputs) + network.prior_size * network.prior(inputs)).numpy() + offset / unit
    optimism = []

    def own_rows(member):
        if offline:
            return [row for row in range(10) if learner.halves[7 * row, member]][:5]
        places = learner.even_share(10, 2).rows.tolist()
        assert sorted(places[0] + places[1]) == [*range(10)]
        return places[member]

    for member in range(4):
        allowed, learned = np.where(outcomes[member % 2].masks, 0, -np.inf), without_prior[member % 2]
        plain = learned[member, range(10), (learned[(member + 1) % 4] + allowed).argmax(1)] + offset / unit
        excess = (following[member % 2][member] + allowed).max(1) - plain
        optimism += [*excess[own_rows(member)]]
    centring = round((0.01 / (1 - moments.discount)) ** 8, 2) * (not offline)
    assert offline or 0.1 < centring < 1
    for member in range(4):
        rows = own_rows(member)
        outcome, every, errors = outcomes[member % 2], following[member % 2], []
        scores = every[member]
        if offline:
            scores = (every.mean(0) if member % 2 else without_prior[0][member]) - every.std(0, ddof=1)
            chance, caution = chances[member % 2], CONFIG.caution * (1 / (1 - moments.discount) - 15)
            rarity = np.minimum(np.log(chance.max(1, keepdims=True) / chance), 5)
            scores = scores - caution * rarity * (every - (chance * every).sum(2, keepdims=True)).std(0, ddof=1)
        for row in rows:
            best = max(np.flatnonzero(outcome.masks[row]), key=lambda action: scores[row, action])
            target = outcome.rewards[row] / unit + outcome.discounts[row] * (
                every[member, row, best] - centring * np.mean(optimism)
            )
            errors.append(target - values[member, row, batch.actions[row, 0]])
        own = [[part[member] for part in layer] for layer in before.layers()]
        steps = dense_step(
            own, inputs[rows], th.eye(3)[batch.actions[rows, 0]], errors, [2, 1, 1], CONFIG.critic_damping, size=5
        )
        for old, new, step in zip(own, learner.moving.q_net.layers(), steps, strict=True):
            found = th.cat([(after[member] - first).flatten() for first, after in zip(old, new, strict=True)])
            np.testing.assert_allclose(found.detach(), learner.gain * step, atol=2e-3, rtol=1e-2)


def test_the_prior_is_conditioned_as_a_gaussian_is():
    prior, inputs, actions = Prior(5, 4, 3, 64), th.randn(6, 5), th.tensor([0, 0, 1, 0, 1, 1])
    before, features = prior.weights.double().numpy(), prior.features(inputs).double().numpy()
    prior.condition(inputs, th.eye(3)[actions], 0.01)
    for action in range(3):
        seen, noise = features[(actions == action).numpy()], 0.01 * np.square(features).sum(1).mean()
        expected = np.linalg.solve(np.eye(len(before)) + seen.T @ seen / noise, before[..., action])
        np.testing.assert_allclose(prior.weights[..., action], expected, atol=1e-4)
    assert prior(inputs).mean(0).abs().max() < 1e-4


@pytest.mark.parametrize(("features", "shrinks"), [(3, False), (600, True)])
def test_priors_shrink_only_where_the_conditioning_cannot_follow_the_data(features, shrinks):
    model = make(ToyEnv(spaces.Box(-1, 1, (features,)), spaces.Discrete(3)), learning_starts=3000, buffer_size=3000)
    model.learn(3000)
    network, sizes = model.q_net, []
    for _ in range(CONFIG.shrink_interval):
        batch = observe(model._trainer(), model._sample_batch(64))
        sizes.append(network.prior.weights.norm())
    left = (network.prior(batch.inputs) * batch.directions).sum(2).abs().median() * model.prior_scale
    assert left < 1.5 * CONFIG.prior_tolerance and (sizes[-1] < 0.9 * sizes[-2]) == shrinks


def test_rare_flags_keep_their_size_and_other_features_are_standardized():
    features = th.stack([1e3 + 5 * th.randn(1000), 1e-3 * th.randn(1000), th.arange(1000) == 7, th.full((1000,), 9.0)], 1)
    units = Normalizer(4)
    units.follow(features[:500], 1.0, pooled=False)
    units.follow(features[500:], 0.5, pooled=False)
    inputs = units(features)
    assert inputs.square().sum(1).mean() == pytest.approx(1, rel=1e-3) and inputs.mean(0).abs().max() < 1e-3
    np.testing.assert_allclose([*inputs.std(0)[:2], inputs[7, 2]], 0.5**0.5, rtol=1e-2)
    assert not inputs[:, 3].any()


def test_every_transition_belongs_to_half_of_the_members():
    halves = make(n_chains=10).policy.learner.halves.float()
    assert (halves.sum(1) == 5).all() and (halves.mean(0) - 0.5).abs().max() < 0.04


def test_the_gain_rises_while_errors_agree_with_the_lead_and_falls_otherwise():
    model, directions = make(), th.eye(3)[th.randint(3, (4, 8))]
    learner = model.policy.learner
    learner.moving.q_net.layers()[-1][1].data += th.randn(4, 3)
    trace = learner.moving.q_net.trace(th.randn(4, 8, 3))
    lead = ((trace.outputs - model.q_net.q_net(trace.inputs[0])) * directions).sum(2)
    for sign, end in (1, CONFIG.max_gain), (-1, CONFIG.min_gain):
        for _ in range(50):
            learner.base_gain = model._trainer().gain(trace, directions, sign * lead)
        assert learner.gain == end
