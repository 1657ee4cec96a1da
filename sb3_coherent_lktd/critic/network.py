"""The members' networks, priors and units."""

import itertools
from collections.abc import Callable, Sequence

import torch as th
from stable_baselines3.common.policies import BaseModel
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import Tensor, nn

from sb3_coherent_lktd.common import checks
from sb3_coherent_lktd.critic.actions import Encoding
from sb3_coherent_lktd.critic.config import CriticConfig
from sb3_coherent_lktd.critic.frozen import FrozenFeatures
from sb3_coherent_lktd.critic.perceptrons import Perceptrons, scale_gaps
from sb3_coherent_lktd.critic.prior import Prior
from sb3_coherent_lktd.critic.settings import MemberSettings
from sb3_coherent_lktd.critic.units import Units, horizon


class Members(BaseModel):
    """The members share an extractor and their units, and each has a perceptron and a prior.

    A subclass gives it the interface of one of SB3's critics, and calls ``_build_members`` in its constructor.
    """

    features_extractor: BaseFeaturesExtractor
    q_net: Perceptrons
    encoding: Encoding
    #: An agent may raise it for a search. The members' mean does not depend on it.
    prior_factor = 1.0
    #: The longer the horizon, the smaller are the gaps between actions beside the state's value, and an extractor would
    #: learn features for the value alone. So the gaps count this much more for it, as in advantage learning, and this much
    #: less of the priors may be left in them.
    gap_factor = 1.0

    def _build_members(
        self,
        encoding: Encoding,
        net_arch: Sequence[int],
        activation_fn: Callable[[], nn.Module],
        settings: MemberSettings,
        config: CriticConfig,
    ) -> None:
        self.encoding, self.settings, self.config = encoding, settings, config
        members, features = settings.n_chains, self.features_extractor.features_dim
        sizes = [features + encoding.extra_inputs, *net_arch, encoding.outputs]
        has_frozen = config.frozen_features and self.trains_extractor()
        self.frozen = FrozenFeatures(self.observation_space, config.frozen_features) if has_frozen else None
        prior_inputs = self.frozen.size if self.frozen else sizes[0]
        numbers = 2 * sum((inputs + 1) * outputs for inputs, outputs in itertools.pairwise(sizes))
        numbers += (prior_inputs + config.random_features) * encoding.outputs
        numbers += 4 * config.halvings  # Drawing the halves takes a float and an index for each.
        remedy = "Lower `n_chains` or `net_arch`"
        checks.check_storage(f"The {members:,} members", 4 * members * numbers, settings.max_storage_mb, remedy)
        self.q_net, self.widest = Perceptrons(members, sizes, activation_fn), max(*sizes, prior_inputs)
        if self.trains_extractor():
            last = self.q_net.layers()[-1][0].detach()
            last.copy_(scale_gaps(last.mT, 1 / config.max_gap_factor).mT)
        self.units, self.prior = Units(features), Prior(prior_inputs, members, encoding.outputs, config.random_features)

    def learned_inputs(self, obs: PyTorchObs) -> Tensor:
        return self.units(self.extract_features(obs, self.features_extractor))

    def inputs(self, obs: PyTorchObs) -> Tensor:
        """Return the learned features and then any frozen ones. A perceptron reads the first, and a prior the last."""
        learned = self.learned_inputs(obs)
        return th.cat([learned, self.frozen.units(self.frozen(obs))], 1) if self.frozen else learned

    def unit(self) -> Tensor:
        """Return the perceptrons' unit, in that of the rewards."""
        return self.units.return_size * self.config.output_unit

    def stretches(self, gamma: float) -> float:
        """Return how many times ``horizon_per_step`` goes into the horizon, which episodes' ends shorten. It is at least 1."""
        return max(horizon(gamma * (1 - self.units.rewards.end)) / self.config.horizon_per_step, 1)

    @property
    def prior_size(self) -> float:
        return self.prior_factor * self.settings.prior_scale / self.config.output_unit

    def prior_values(self, inputs: Tensor) -> Tensor:
        """From (n, inputs) to (members, n, outputs), in the perceptrons' unit."""
        return self.prior(inputs) * self.prior_size

    def outputs(self, inputs: Tensor) -> Tensor:
        """The same for the perceptrons and the priors together."""
        return self.q_net(inputs) + self.prior_values(inputs)

    def weights(self) -> list[Tensor]:
        """Return what ``parameters`` does, with no walk through the modules that have none."""
        return [*self.q_net.weights(), *self.features_extractor.parameters()]

    def trains_extractor(self) -> bool:
        return any(parameter.requires_grad for parameter in self.features_extractor.parameters())


def own(values: Tensor, rows: Tensor) -> Tensor:
    """From (members, n, outputs) to each member's own (members, m) rows, (members, m, outputs)."""
    return values.gather(1, rows.unsqueeze(2).expand(-1, -1, values.shape[2]))


def at(table: Tensor, rows: Tensor) -> Tensor:
    """Return ``table[rows]`` for (members, m) rows, at a third of the cost."""
    return table.index_select(0, rows.flatten()).view(*rows.shape, *table.shape[1:])
