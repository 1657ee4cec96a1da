"""LKTD as a torch optimizer: its protocol, its hooks, and what it refuses."""

import copy
import gc
import io
import pickle
import weakref

import numpy as np
import pytest
import torch as th
from torch import nn
from torch.nn import functional as F
from torch.nn.modules.module import _global_forward_pre_hooks

from sb3_coherent_lktd import LKTD
from tests.lktd import networks, oracle

X, Y = th.linspace(-1, 1, 48).view(8, 6).cos(), th.linspace(-1, 1, 8)
METHODS = ["kalman", "augmented"]
#: With a temperature each step has a forecast, which moves even the weights that the loss does not depend on.
EVERY_WEIGHT_MOVES = {"temperature": 1e-4}


def loss_of(network, x=X):
    return F.mse_loss(network(x)[:, 0], Y) / 2


def train(network, optimizer, steps=1):
    for _ in range(steps):
        optimizer.zero_grad()
        loss_of(network).backward()
        optimizer.step()
    return oracle.flat(network.parameters())


@pytest.mark.parametrize("method", METHODS)
def test_step_returns_what_the_closure_first_returned(method):
    network, losses = networks.mlp(), []
    optimizer = LKTD(network.parameters(), method=method, inner_steps=1 + 2 * (method == "augmented"))

    def closure():
        losses.append(loss_of(network))
        losses[-1].backward()
        return losses[-1]

    assert optimizer.step(closure) is losses[0]
    assert len(losses) == optimizer.defaults["inner_steps"]


@pytest.mark.parametrize("method", METHODS)
def test_a_scheduler_sets_the_step_size_and_zero_changes_nothing(method):
    network = networks.mlp()
    optimizer = LKTD(network.parameters(), lr=0.01, method=method, **EVERY_WEIGHT_MOVES)
    scheduler = th.optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: np.float64(epoch == 0))
    start, moved = oracle.flat(network.parameters()), train(network, optimizer)
    scheduler.step()
    assert (start != moved).all() and (train(network, optimizer) == moved).all()


def test_the_state_dict_loads_with_weights_only_and_gives_the_same_steps():
    first, second, file = networks.mlp(), networks.mlp(), io.BytesIO()
    optimizer = LKTD(first.parameters(), temperature=np.float32(0.5), population="1e2")
    train(first, optimizer)
    optimizer.param_groups[0]["lr"] = np.float64(0.02)
    th.save(optimizer.state_dict(), file)
    second.load_state_dict(first.state_dict())
    other = LKTD(second.parameters())
    other.load_state_dict(th.load(io.BytesIO(file.getvalue()), weights_only=True))
    th.manual_seed(1)
    expected = train(first, optimizer)
    th.manual_seed(1)
    assert (train(second, other) == expected).all()


def test_it_takes_over_from_adams_state():
    network = networks.mlp()
    train(network, adam := th.optim.Adam(network.parameters(), lr=0.02))
    optimizer = LKTD(network.parameters(), temperature=0.5)
    optimizer.load_state_dict(adam.state_dict())
    train(network, optimizer)
    assert (optimizer.param_groups[0]["lr"], optimizer.param_groups[0]["temperature"], optimizer.state) == (0.02, 0.5, {})


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda pair: pickle.loads(pickle.dumps(pair))])
def test_a_copy_of_network_and_optimizer_trains_on_its_own(duplicate):
    network = networks.mlp()
    before = train(network, optimizer := LKTD(network.parameters(), temperature=0))
    after = train(*duplicate((network, optimizer)))
    assert (oracle.flat(network.parameters()) == before).all()
    assert (train(network, optimizer) == after).all()


def test_hooks_go_when_they_are_done_and_keep_nothing_alive():
    gc.collect()
    nn.Identity()(X)  # A hook that earlier tests have left goes at the next call of any module.
    others, network = len(_global_forward_pre_hooks), networks.mlp()
    optimizer = LKTD([*network.parameters()])
    assert len(_global_forward_pre_hooks) == others + 1
    with th.no_grad():
        network(X)
    assert len(_global_forward_pre_hooks) == others
    unused_output = weakref.ref(network(X))
    assert unused_output() is None
    LKTD([*networks.mlp().parameters()])
    del optimizer
    gc.collect()
    network(X)
    assert len(_global_forward_pre_hooks) == others
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in network.modules())


def test_grad_is_what_it_would_be_without_the_optimizer():
    network = networks.convolutional()
    expected = th.autograd.grad(loss_of(network), network.parameters())
    train(network, LKTD(network.parameters()))
    np.testing.assert_array_equal(oracle.flat(p.grad for p in network.parameters()), oracle.flat(expected))


@pytest.mark.parametrize("frozen", ["", "1.weight", "3.weight", "3.bias"])
def test_convolutions_share_the_backward_pass_and_keep_their_gradients(frozen):
    network = networks.strided()
    for name, parameter in network.named_parameters():
        parameter.requires_grad_(name != frozen)
    trained = [parameter for parameter in network.parameters() if parameter.requires_grad]
    optimizer = LKTD(trained)
    train(network, optimizer, steps=5)  # The sixth step makes no checks.
    twin = copy.deepcopy(network)
    expected = th.autograd.grad(loss_of(twin), [parameter for parameter in twin.parameters() if parameter.requires_grad])
    train(network, optimizer)
    np.testing.assert_allclose(oracle.flat(p.grad for p in trained), oracle.flat(expected), atol=1e-6)


@pytest.mark.parametrize("method", METHODS)
def test_frozen_and_unused_parameters_stay_and_an_added_group_moves(method):
    network = networks.Dueling()
    network.spare = nn.Linear(2, 2)
    network.body.requires_grad_(False)
    optimizer = LKTD([p for name, p in network.named_parameters() if "body" not in name], method=method)
    start = copy.deepcopy(network.state_dict())

    def moved():
        train(network, optimizer)
        return {name.split(".")[0] for name, value in network.state_dict().items() if not value.equal(start[name])}

    assert moved() == {"value", "advantage"}
    optimizer.add_param_group({"params": network.body.requires_grad_().parameters()})
    assert moved() == {"value", "advantage", "body"}


def test_part_of_a_network_needs_the_whole_to_be_named():
    network = networks.mlp()
    optimizer = LKTD(network[0].parameters())
    with pytest.raises(ValueError, match=r"optimizer\.follow\(network\)"):
        train(network, optimizer)
    optimizer.follow(network)
    before = oracle.flat(network.parameters())
    assert np.flatnonzero(train(network, optimizer) != before).tolist() == list(range(35))


def accumulated(network):
    loss_of(network).backward()
    loss_of(network, X + 0.01).backward()


@pytest.mark.parametrize(
    ("backward", "reason"),
    [
        (lambda network: None, "no backward pass"),
        (lambda network: network(X).square().mean().backward(), "3 of the network's outputs"),
        (lambda network: network(X[0])[0].square().backward(), "no batch axis"),
        (lambda network: (loss_of(network) + network[0].weight.square().sum()).backward(), "penalties"),
        (accumulated, "cannot be accumulated"),
    ],
)
@pytest.mark.parametrize("method", METHODS)
def test_a_loss_that_it_cannot_follow_is_refused(backward, reason, method):
    network = networks.mlp()
    optimizer, before = LKTD(network.parameters(), method=method, **EVERY_WEIGHT_MOVES), oracle.flat(network.parameters())
    backward(network)
    with pytest.raises(ValueError, match=reason):
        optimizer.step()
    assert (oracle.flat(network.parameters()) == before).all()
    assert (train(network, optimizer) != before).all()


def test_inner_steps_need_a_closure():
    network = networks.mlp()
    with pytest.raises(ValueError, match=r"`inner_steps`=2 .*step\(closure\)"):
        train(network, LKTD(network.parameters(), method="augmented", inner_steps=2))


@pytest.mark.parametrize(
    ("settings", "inputs", "cause"),
    [
        ({}, X * np.nan, "loss"),
        ({"lr": 1e38, "temperature": 1e38, "method": "augmented"}, X, "weights"),
        ({"lr": 1e9, "method": "augmented", "inner_steps": 9}, X, "(loss|weights)"),  # after some good inner steps
    ],
)
def test_a_non_finite_step_is_not_applied(settings, inputs, cause):
    network = networks.shared_layer()
    optimizer, before = LKTD(network.parameters(), **settings), oracle.flat(network.parameters())
    with pytest.raises(ValueError, match=f"Non-finite {cause}"):
        optimizer.step(lambda: loss_of(network, inputs).backward())
    assert (oracle.flat(network.parameters()) == before).all()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("lr", -1),
        ("temperature", np.nan),
        ("prior_std", 0),
        ("td_error_std", "big"),
        ("method", "sgld"),
        ("alpha", 1),
        ("inner_steps", 1.5),
        ("inner_decay", -1),
        ("population", "replay"),
        ("loss_scale", 0),
    ],
)
def test_a_wrong_value_is_refused_by_name(name, value):
    with pytest.raises(ValueError, match=f"`{name}` must be .*{value}"):
        LKTD(networks.mlp().parameters(), **{name: value})
    with pytest.raises(ValueError, match=f"`{name}` must be"):
        LKTD([{"params": networks.mlp().parameters(), name: value}])


def test_groups_share_the_observation_model():
    network = networks.mlp()
    optimizer = LKTD(network[0].parameters())
    with pytest.raises(ValueError, match="`td_error_std` must be the same in all parameter groups"):
        optimizer.add_param_group({"params": network[2].parameters(), "td_error_std": 3})
    assert len(optimizer.param_groups) == 1


def test_algorithm_2s_arguments_are_not_silently_ignored():
    with pytest.warns(match="`alpha`, `inner_steps`: no effect"):
        LKTD(networks.mlp().parameters(), alpha=0.5, inner_steps=2)


@pytest.mark.skipif(not th.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("method", METHODS)
def test_cuda_takes_the_same_step(method):
    network = networks.convolutional()
    twin = copy.deepcopy(network).cuda()
    optimizer = LKTD(twin.parameters(), temperature=0, method=method)
    F.mse_loss(twin(X.cuda())[:, 0], Y.cuda()).div(2).backward()
    optimizer.step()
    expected = train(network, LKTD(network.parameters(), temperature=0, method=method))
    np.testing.assert_allclose(oracle.flat(twin.cpu().parameters()), expected, atol=1e-3)
