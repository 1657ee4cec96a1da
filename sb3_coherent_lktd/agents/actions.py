"""How each kind of action enters the critic.

For each kind, Q(s, a) is the dot product of a member's outputs with a vector that depends on the action, its *direction*: for
a Discrete action, a one-hot vector. ``encode`` returns the network's inputs and that direction. An *option* is one of the
values that a dimension of a discrete action can take.
"""

import math

import numpy as np
import torch as th
from torch import Tensor, nn


class OneOutput(nn.Module):
    """One output for each Discrete action, as in DQN. Actions have the shape (..., 1), to match the subclass."""

    extra_inputs, dimensions = 0, 1

    def __init__(self, count: int) -> None:
        super().__init__()
        self.outputs = count

    def encode(self, inputs: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (..., features) inputs unchanged, and the (..., outputs) directions of (..., dimensions) actions."""
        return inputs, self.directions(actions, inputs)

    def directions(self, actions: Tensor, like: Tensor) -> Tensor:
        return like.new_zeros(*actions.shape[:-1], self.outputs).scatter_(-1, actions, 1.0)

    def grouped(self, values: Tensor) -> Tensor:
        """Reshape (..., outputs) to (..., dimensions, most options), padded with minus infinity."""
        return values.unsqueeze(-2)

    def ungrouped(self, values: Tensor) -> Tensor:
        return values.squeeze(-2)

    def best(self, scores: Tensor) -> Tensor:
        """Return the (..., dimensions) actions that maximize (..., outputs) scores."""
        return self.grouped(scores).argmax(-1)

    def value(self, values: Tensor, actions: Tensor) -> Tensor:
        """Return the (...) Q-values of (..., dimensions) actions, given (..., outputs) values."""
        return values.gather(-1, actions).squeeze(-1)

    def alternatives(self, values: Tensor, scores: Tensor) -> Tensor:
        """Return each option's Q-value, (members, n, outputs), when the other dimensions maximize the (n, outputs) scores."""
        return values


class OutputPerDimension(OneOutput):
    """Each option of each dimension has an output, and Q is the mean over the dimensions.

    So the cost grows with the sum of the dimensions' sizes, not their product (*Solving Continuous Control via Q-learning*).
    """

    offsets: Tensor
    dimension_of: Tensor
    places: Tensor

    def __init__(self, sizes: list[int]) -> None:
        super().__init__(sum(sizes))
        self.dimensions, self.padded = len(sizes), (len(sizes), max(sizes))
        offsets, dimension_of = np.cumsum(sizes) - sizes, np.repeat(np.arange(len(sizes)), sizes)
        places = dimension_of * max(sizes) + np.arange(self.outputs) - offsets[dimension_of]
        for name, indices in ("offsets", offsets), ("dimension_of", dimension_of), ("places", places):
            self.register_buffer(name, th.as_tensor(indices, dtype=th.long), persistent=False)

    def directions(self, actions: Tensor, like: Tensor) -> Tensor:
        return super().directions(actions + self.offsets, like) / self.dimensions

    def grouped(self, values: Tensor) -> Tensor:
        padded = values.new_full((*values.shape[:-1], math.prod(self.padded)), -th.inf)
        return padded.scatter(-1, self.places.expand_as(values), values).unflatten(-1, self.padded)

    def ungrouped(self, values: Tensor) -> Tensor:
        return values.flatten(-2)[..., self.places]

    def value(self, values: Tensor, actions: Tensor) -> Tensor:
        return values.gather(-1, actions + self.offsets).mean(-1)

    def alternatives(self, values: Tensor, scores: Tensor) -> Tensor:
        taken = values.gather(-1, (self.best(scores) + self.offsets).expand(len(values), -1, -1))
        return taken.mean(-1, keepdim=True) + (values - taken[..., self.dimension_of]) / self.dimensions


class AsInput(nn.Module):
    """A Box action, scaled to [-1, 1], is appended to the observation's features, and the network has one output.

    :param length: The norm of a corner of the box as an input, whatever the number of dimensions. For comparison, the
        observation's features have the norm ``state_scale``.
    """

    outputs = 1

    def __init__(self, dimensions: int, length: float) -> None:
        super().__init__()
        self.extra_inputs, self.scale = dimensions, length / math.sqrt(dimensions)

    def encode(self, inputs: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        return th.cat([inputs, actions * self.scale], -1), inputs.new_ones(*inputs.shape[:-1], 1)


Encoding = OneOutput | AsInput


def for_choices(sizes: list[int]) -> OneOutput:
    return OneOutput(sizes[0]) if len(sizes) == 1 else OutputPerDimension(sizes)
