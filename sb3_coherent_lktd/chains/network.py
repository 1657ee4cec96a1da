"""A Q-network that is several."""

import contextlib
import contextvars
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch as th
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.dqn.policies import QNetwork
from torch import Tensor, nn

from sb3_coherent_lktd.chains.habits import Habits
from sb3_coherent_lktd.chains.perceptrons import Perceptrons
from sb3_coherent_lktd.chains.prior import RANDOM_FEATURES, Prior
from sb3_coherent_lktd.chains.settings import ChainSettings
from sb3_coherent_lktd.chains.units import Units
from sb3_coherent_lktd.common import checks

#: The perceptrons' unit, as a share of the size of the returns
OUTPUT_UNIT = 0.25
#: The number of different ways to halve the chains. A prime, so that no period of the data meets it.
HALVINGS = 4093
#: The share of the doubt about a rarely logged action that is added to the chains' spread
WIDENING = 0.25


class Following(NamedTuple):
    """The chain that each row of a batch follows, and the size of the Gumbel noise on its values."""

    chains: Tensor
    dither: float = 0.0


#: It reaches the network past ``predict`` and ``_predict``, so that users' overrides of those keep SB3's signatures.
followed: contextvars.ContextVar[Following | None] = contextvars.ContextVar("followed", default=None)


@contextlib.contextmanager
def following(choice: Following | None) -> Iterator[None]:
    token = followed.set(choice)
    try:
        yield
    finally:
        followed.reset(token)


class ChainNetwork(QNetwork):
    """The chains share an extractor and their units, and each has a perceptron and a prior.

    A call gives their mean Q-values, in the units of the rewards.
    """

    q_net: Perceptrons  # type: ignore[assignment]

    def __init__(self, *args: Any, settings: ChainSettings, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.settings, chains, actions = settings, settings.n_chains, int(self.action_space.n)
        weights = 2 * sum(map(th.numel, self.q_net.parameters())) + (self.features_dim + RANDOM_FEATURES) * actions
        weights += 4 * HALVINGS  # Drawing the halves takes a float and an index for each.
        remedy = "Lower `n_chains` or `net_arch`"
        checks.check_storage(f"The {chains:,} chains", 4 * chains * weights, settings.max_storage_mb, remedy)
        self.q_net = Perceptrons(chains, [self.features_dim, *self.net_arch, actions], self.activation_fn)
        self.units, self.prior = Units(self.features_dim), Prior(self.features_dim, chains, actions)
        self.habits = Habits(self.features_dim, actions)

    def inputs(self, obs: PyTorchObs) -> Tensor:
        return self.units(self.extract_features(obs, self.features_extractor))

    def prior_values(self, inputs: Tensor) -> Tensor:
        """Return (chains, n, actions), in the perceptrons' unit."""
        return self.prior(inputs) * (self.settings.prior_scale / OUTPUT_UNIT)

    def unit(self) -> Tensor:
        return self.units.return_size * OUTPUT_UNIT

    def chain_values(self, obs: PyTorchObs) -> Tensor:
        """Return (chains, n, actions), in the units of the rewards."""
        return self._values(self.inputs(obs))

    def _values(self, inputs: Tensor) -> Tensor:
        return (self.q_net(inputs) + self.prior_values(inputs)) * self.unit()

    def samples(self, obs: PyTorchObs) -> Tensor:
        """Return :meth:`chain_values`, spread further where a log seldom has the action."""
        inputs = self.inputs(obs)
        values = self._values(inputs)
        spread, mean = th.std_mean(values, 0)
        return values + (values - mean) * (WIDENING * self.habits.doubt(inputs, values) / spread).nan_to_num(0.0, 0.0)

    def forward(self, obs: PyTorchObs) -> Tensor:
        if (choice := followed.get()) is None:
            return self.q_net(self.inputs(obs)).mean(0) * self.unit()  # The priors cancel.
        values = self.chain_values(obs)
        values = values.gather(0, choice.chains.view(1, -1, 1).expand(1, *values.shape[1:]))[0]
        return values.sub(th.empty_like(values).exponential_().log_(), alpha=choice.dither) if choice.dither else values

    def plain_arguments(self) -> dict[str, Any]:
        """Return the ``policy_kwargs`` of the one stock MLP that is the mean of the chains. Only torch's classes are named."""
        chains = self.settings.n_chains
        activation = functools.partial(nn.Sequential, nn.GroupNorm(chains, chains, affine=False), self.activation_fn())
        return {"net_arch": [chains * width for width in self.net_arch], "activation_fn": activation}

    @th.no_grad()
    def copy_into(self, plain: QNetwork) -> None:
        """Set the weights of a stock network with :meth:`plain_arguments`."""
        plain.features_extractor.load_state_dict(self.features_extractor.state_dict())
        for index, (linear, (weight, bias)) in enumerate(
            zip([*plain.q_net.children()][::2], self.q_net.layers(), strict=True)
        ):
            if index == 0:
                weight = weight * self.units.factor
                bias = bias - weight @ self.units.shift
            matrix, chains = th.block_diag(*weight) if index else weight.flatten(0, 1), len(weight)
            if index == self.q_net.depth - 1:
                matrix, bias = matrix.unflatten(0, (chains, -1)).mean(0) * self.unit(), bias.mean(0) * self.unit()
            linear.load_state_dict({"weight": matrix, "bias": bias.flatten()})

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | {"settings": self.settings}
