"""Small networks from 6 inputs to 3 outputs, each with something that could mislead a layer-wise Jacobian."""

import torch as th
from torch import nn


def mlp():
    return nn.Sequential(nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 4, bias=False), nn.ReLU(inplace=True), nn.Linear(4, 3))


def convolutional():
    convolution = nn.Conv2d(1, 2, 2, padding=1)
    return nn.Sequential(nn.Unflatten(1, (1, 2, 3)), convolution, nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(24, 3))


def strided():
    first, second = nn.Conv2d(1, 4, 2, padding=2, bias=False), nn.Conv2d(4, 2, 2, stride=2, dilation=2, groups=2)
    return nn.Sequential(nn.Unflatten(1, (1, 2, 3)), first, nn.Tanh(), second, nn.Flatten(), nn.Linear(8, 3))


def layer_norm():
    return nn.Sequential(nn.Linear(6, 5), nn.LayerNorm(5), nn.PReLU(), nn.Linear(5, 3))


def tokens():
    return nn.Sequential(nn.Unflatten(1, (3, 2)), nn.Linear(2, 4), nn.Tanh(), nn.Flatten(), nn.Linear(12, 3))


def shared_layer():
    layer = nn.Linear(6, 6)
    return nn.Sequential(layer, nn.Tanh(), layer, nn.Tanh(), nn.Linear(6, 3))


class Dueling(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.value, self.advantage = nn.Linear(6, 5), nn.Linear(5, 1), nn.Linear(5, 3)

    def forward(self, x):
        features = self.body(x).tanh()
        advantages = self.advantage(features)
        return 10 * (self.value(features) + advantages - advantages.mean(1, keepdim=True))


def batch_norm():
    return nn.Sequential(nn.Linear(6, 5), nn.BatchNorm1d(5), nn.Tanh(), nn.Linear(5, 3))


class Functional(nn.Module):
    """One weight is also used outside its layer, and one parameter has no layer."""

    def __init__(self):
        super().__init__()
        self.body, self.head, self.scale = nn.Linear(6, 5), nn.Linear(6, 3), nn.Parameter(th.ones(3))

    def forward(self, x):
        return self.head(self.body(x).tanh() @ self.body.weight) * self.scale


def folded_rows():
    return nn.Sequential(nn.Flatten(0), nn.Unflatten(0, (-1, 2)), nn.Linear(2, 1), nn.Flatten(0), nn.Unflatten(0, (-1, 3)))


FAST = [mlp, convolutional, strided, layer_norm, tokens, shared_layer, Dueling, lambda: nn.Linear(6, 3)]
SLOW = [batch_norm, Functional, folded_rows]
