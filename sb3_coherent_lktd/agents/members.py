"""An ensemble of critics: the members' networks and prior functions, and the normalization that they share."""

import itertools
from collections.abc import Callable, Sequence

import torch as th
from stable_baselines3.common.policies import BaseModel
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import Tensor, nn

from sb3_coherent_lktd.agents.actions import Encoding
from sb3_coherent_lktd.agents.config import AgentConfig
from sb3_coherent_lktd.agents.frozen import FrozenFeatures
from sb3_coherent_lktd.agents.perceptrons import Perceptrons
from sb3_coherent_lktd.agents.prior import Prior
from sb3_coherent_lktd.agents.settings import MemberSettings
from sb3_coherent_lktd.common import checks, migrations
from sb3_coherent_lktd.common.normalization import Normalizer
from sb3_coherent_lktd.common.returns import ReturnStatistics

#: How many random halves of the ensemble are drawn for the bootstrap. A transition's identity modulo this number selects its
#: half. The number is prime, so that periodic data does not line up with it.
HALVINGS = 4093


class Members(BaseModel):
    """The members share an extractor and the normalization, and each has its own MLP and prior function.

    Their *outputs* are normalized, and their *values* are in the units of the rewards. A subclass gives them the interface
    of one of SB3's critics, and calls ``_build_members`` in its constructor.
    """

    features_extractor: BaseFeaturesExtractor
    q_net: Perceptrons
    encoding: Encoding

    def _build_members(
        self,
        encoding: Encoding,
        net_arch: Sequence[int],
        activation_fn: Callable[[], nn.Module],
        settings: MemberSettings,
        config: AgentConfig,
        frozen: FrozenFeatures | None = None,
    ) -> None:
        """:param frozen: The features that the prior functions read in place of the extractor's."""
        self.encoding, self.settings, self.config, self.frozen = encoding, settings, config, frozen
        members, features = settings.n_chains, self.features_extractor.features_dim
        sizes = [features + encoding.extra_inputs, *net_arch, encoding.outputs]
        prior_inputs = frozen.size if frozen else sizes[0]
        numbers = 2 * sum((inputs + 1) * outputs for inputs, outputs in itertools.pairwise(sizes))
        numbers += (prior_inputs + config.random_features) * encoding.outputs
        numbers += 4 * HALVINGS  # Drawing the bootstrap halves takes a float and an index for each entry.
        remedy = "Lower `n_chains` or `net_arch`"
        checks.check_storage(f"The {members:,} members", 4 * members * numbers, settings.max_storage_mb, remedy)
        self.q_net, self.widest = Perceptrons(members, sizes, activation_fn), max(*sizes, prior_inputs)
        self.normalizer, self.returns = Normalizer(features, config.state_scale), ReturnStatistics()
        self.prior = Prior(prior_inputs, members, encoding.outputs, config.random_features)
        self.register_load_state_dict_pre_hook(migrations.update_members_state)

    def learned_inputs(self, obs: PyTorchObs) -> Tensor:
        return self.normalizer(self.extract_features(obs, self.features_extractor))

    def inputs(self, obs: PyTorchObs) -> Tensor:
        """Return the learned features, followed by any frozen ones.

        The MLPs read the learned ones. The prior functions read the frozen ones if there are any, and otherwise the learned
        ones.
        """
        learned = self.learned_inputs(obs)
        return th.cat([learned, self.frozen.normalizer(self.frozen(obs))], 1) if self.frozen else learned

    @property
    def value_offset(self) -> float:
        return self.returns.moments.mean

    @property
    def value_scale(self) -> float:
        return self.returns.moments.size * self.config.output_scale

    def as_values(self, outputs: Tensor) -> Tensor:
        return outputs * self.value_scale + self.value_offset

    @property
    def prior_size(self) -> float:
        """The factor that converts the prior functions' values to the scale of the outputs"""
        return self.settings.prior_scale / self.config.output_scale

    def outputs(self, inputs: Tensor) -> Tensor:
        """Map (n, inputs) to (members, n, outputs): each member's MLP plus its prior function."""
        outputs = self.q_net(inputs)
        return outputs.add(self.prior(inputs), alpha=self.prior_size) if self.prior_size else outputs

    def with_priors(self, outputs: Tensor, inputs: Tensor, rows: Tensor) -> Tensor:
        """Add the prior functions to (members, m, outputs), each at its member's own (members, m) rows of (n, inputs)."""
        return own(self.prior(inputs), rows).mul_(self.prior_size).add_(outputs) if self.prior_size else outputs

    def weights(self) -> list[Tensor]:
        """Return the trained weights. This is faster than ``parameters()``, which also visits the modules that have none."""
        return [*self.q_net.weights(), *self.features_extractor.parameters()]

    def trains_extractor(self) -> bool:
        return any(parameter.requires_grad for parameter in self.features_extractor.parameters())


def own(values: Tensor, rows: Tensor) -> Tensor:
    """Select each member's own (members, m) rows from (members, n, outputs), and return (members, m, outputs)."""
    return values.gather(1, rows.unsqueeze(2).expand(-1, -1, values.shape[2]))


def at(table: Tensor, rows: Tensor) -> Tensor:
    """Return ``table[rows]`` for (members, m) rows, at a third of the cost."""
    return table.index_select(0, rows.flatten()).view(*rows.shape, *table.shape[1:])


def spread(values: Tensor) -> Tensor:
    """Return the standard deviation over the members, the first axis. ``th.std`` is several times slower on that axis."""
    return (values - values.mean(0)).square().sum(0).div(len(values) - 1).sqrt()
