"""The ensemble critic as DQN's Q-network."""

import contextvars
from typing import Any, NamedTuple

import torch as th
from gymnasium import spaces
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.dqn.policies import QNetwork
from torch import Tensor

from sb3_coherent_lktd.common import migrations
from sb3_coherent_lktd.common.choices import choice_sizes
from sb3_coherent_lktd.critic.actions import OneOutput, for_choices
from sb3_coherent_lktd.critic.behaviour import HIDDEN, BehaviourModel, spread
from sb3_coherent_lktd.critic.config import CriticConfig
from sb3_coherent_lktd.critic.network import Members
from sb3_coherent_lktd.critic.perceptrons import Perceptrons, load_plain
from sb3_coherent_lktd.critic.settings import MemberSettings


class Following(NamedTuple):
    """The member that each row of a batch follows, and the size of the Gumbel noise on its values."""

    members: Tensor
    dither: float = 0.0


#: It reaches the network past ``predict`` and ``_predict``, so that users' overrides of those keep SB3's signatures.
followed: contextvars.ContextVar[Following | None] = contextvars.ContextVar("followed", default=None)


class EnsembleQNetwork(Members, QNetwork):
    """A call gives the members' mean output for each option, in the units of the rewards."""

    q_net: Perceptrons  # type: ignore[assignment]
    encoding: OneOutput

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        *args: Any,
        settings: MemberSettings,
        config: CriticConfig | None = None,
        **kwargs: Any,
    ) -> None:
        encoding, config = for_choices(choice_sizes(action_space)), config or CriticConfig()
        super().__init__(observation_space, spaces.Discrete(encoding.outputs), *args, **kwargs)
        self.action_space: Any = action_space
        self._build_members(encoding, self.net_arch, self.activation_fn, settings, config)
        self.behaviour = BehaviourModel(self.features_dim, encoding, config)
        self.register_load_state_dict_pre_hook(migrations.update_q_network_state)

    def member_values(self, obs: PyTorchObs) -> Tensor:
        """Return (members, n, options), in the units of the rewards."""
        return self.outputs(self.inputs(obs)) * self.unit()

    def samples(self, obs: PyTorchObs, masks: Tensor | None = None) -> Tensor:
        """Return the members' Q-values, spread further where a log seldom has the action.

        That of an option is for the best action that has it, among those that (n, options) masks allow.
        """
        inputs = self.inputs(obs)
        values = self.outputs(inputs) * self.unit()
        scores, doubt = values.mean(0), self.behaviour.doubt(inputs, values) / self.encoding.dimensions
        values = self.encoding.alternatives(values, scores if masks is None else scores.masked_fill(~masks, -th.inf))
        return values + (values - values.mean(0)) * (self.config.widening * doubt / spread(values)).nan_to_num(0.0, 0.0)

    def forward(self, obs: PyTorchObs, as_advice: bool = False) -> Tensor:
        """:param as_advice: Whether to return the safe policy's scores. They pass through here so that masks hold."""
        if as_advice:
            return self.behaviour.advice(self.learned_inputs(obs))[0]
        if (choice := followed.get()) is None:
            return self.q_net(self.learned_inputs(obs)).mean(0) * self.unit()  # The priors cancel.
        values = self.member_values(obs)
        values = values.gather(0, choice.members.view(1, -1, 1).expand(1, *values.shape[1:]))[0]
        return values.sub(th.empty_like(values).exponential_().log_(), alpha=choice.dither) if choice.dither else values

    def _predict(self, observation: PyTorchObs, deterministic: bool = True) -> Tensor:
        return self.encoding.best(self(observation, self.behaviour.is_advising)).reshape(-1, *self.action_space.shape)

    def plain_arguments(self) -> dict[str, Any]:
        """Return the ``policy_kwargs`` of the one stock MLP that is the mean of the members, or else the safe policy."""
        if self.behaviour.is_advising:
            return {"net_arch": [*HIDDEN], "activation_fn": self.behaviour.advice.plain_activation()}
        members = self.settings.n_chains
        return {
            "net_arch": [members * width for width in self.net_arch],
            "activation_fn": self.q_net.plain_activation(members),
        }

    @th.no_grad()
    def copy_into(self, plain: QNetwork) -> None:
        """Set the weights of a stock network with :meth:`plain_arguments`."""
        plain.features_extractor.load_state_dict(self.features_extractor.state_dict())
        if self.behaviour.is_advising:
            first, *others = self.behaviour.advice.layers()
            load_plain(plain.q_net, [(weight[0], bias[0]) for weight, bias in (self.units.folded(*first), *others)])
            return
        first, *others = self.q_net.layers()
        weight, bias = self.units.folded(*first)
        layers = [
            (weight.flatten(0, 1), bias.flatten()),
            *((th.block_diag(*weight), bias.flatten()) for weight, bias in others),
        ]
        weight, bias = (part.unflatten(0, (self.settings.n_chains, -1)).mean(0) * self.unit() for part in layers.pop())
        load_plain(plain.q_net, [*layers, (weight, bias)])

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | {"settings": self.settings}
