"""The ensemble critic as DQN's Q-network."""

import contextvars
from typing import Any, NamedTuple

import torch as th
from gymnasium import spaces
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.dqn.policies import QNetwork
from torch import Tensor

from sb3_coherent_lktd.agents.actions import OneOutput, for_choices
from sb3_coherent_lktd.agents.behaviour import HIDDEN, BehaviourModel
from sb3_coherent_lktd.agents.config import DQNConfig
from sb3_coherent_lktd.agents.frozen import FrozenFeatures
from sb3_coherent_lktd.agents.members import Members
from sb3_coherent_lktd.agents.perceptrons import Perceptrons, load_plain, scale_gaps
from sb3_coherent_lktd.agents.settings import MemberSettings
from sb3_coherent_lktd.common import migrations
from sb3_coherent_lktd.common.calls import keeping_rng
from sb3_coherent_lktd.common.choices import choice_sizes


class Following(NamedTuple):
    """The member that each row of a batch follows, and the scale of the Gumbel noise that is added to its Q-values."""

    members: Tensor
    dither: float = 0.0


#: The members that are acting. This is a context variable, and not an argument, so that users' overrides of ``predict`` and
#: ``_predict`` can keep SB3's signatures.
followed: contextvars.ContextVar[Following | None] = contextvars.ContextVar("followed", default=None)


class EnsembleQNetwork(Members, QNetwork):
    """An ensemble of Q-networks. A call returns the members' mean output for each option, in the units of the rewards."""

    q_net: Perceptrons  # type: ignore[assignment]
    encoding: OneOutput
    config: DQNConfig

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        *args: Any,
        settings: MemberSettings,
        config: DQNConfig | None = None,
        **kwargs: Any,
    ) -> None:
        encoding, config = for_choices(choice_sizes(action_space)), config or DQNConfig()
        super().__init__(observation_space, spaces.Discrete(encoding.outputs), *args, **kwargs)
        self.action_space: Any = action_space
        has_frozen = config.frozen_features and self.trains_extractor()
        frozen = FrozenFeatures(observation_space, config.frozen_features) if has_frozen else None
        self._build_members(encoding, self.net_arch, self.activation_fn, settings, config, frozen)
        if self.trains_extractor():  # The action gaps will get more weight in the gradient, so they start smaller.
            last = self.q_net.layers()[-1][0].detach()
            last.copy_(scale_gaps(last.mT, 1 / config.max_gap_factor).mT)
        #: A model of a dataset's behaviour policy. It is ``None`` until the model is given a dataset.
        self.behaviour: BehaviourModel | None = None
        self.register_load_state_dict_pre_hook(migrations.update_q_network_state)
        self.register_load_state_dict_pre_hook(_expect_behaviour)

    def ensure_behaviour(self) -> BehaviourModel:
        if self.behaviour is None:
            with keeping_rng(self.device), th.inference_mode(False):
                self.behaviour = BehaviourModel(self.features_dim, self.encoding, self.config).to(self.device)
        return self.behaviour

    @property
    def is_advising(self) -> bool:
        """Whether the safe policy from a dataset chooses the actions, in place of the Q-values."""
        return self.behaviour is not None and self.behaviour.is_advising

    def member_values(self, obs: PyTorchObs) -> Tensor:
        """Return each member's values, (members, n, options), in the units of the rewards."""
        return self.as_values(self.outputs(self.inputs(obs)))

    def samples(self, obs: PyTorchObs, masks: Tensor | None = None) -> Tensor:
        """Return, for each member and option, the Q-value of the best action that includes the option.

        The other dimensions of that action are chosen among those that the (n, options) masks allow.
        """
        values = self.member_values(obs)
        scores = values.mean(0)
        return self.encoding.alternatives(values, scores if masks is None else scores.masked_fill(~masks, -th.inf))

    def forward(self, obs: PyTorchObs, as_advice: bool = False) -> Tensor:
        """:param as_advice: Whether to return the safe policy's scores. They go through ``forward`` so that masks apply."""
        if as_advice:
            return self.ensure_behaviour().advice(self.learned_inputs(obs))[0]
        if (choice := followed.get()) is None:
            return self.as_values(self.q_net(self.learned_inputs(obs)).mean(0))  # The prior functions sum to 0.
        values = self.member_values(obs)
        values = values.gather(0, choice.members.view(1, -1, 1).expand(1, *values.shape[1:]))[0]
        return values.sub(th.empty_like(values).exponential_().log_(), alpha=choice.dither) if choice.dither else values

    def _predict(self, observation: PyTorchObs, deterministic: bool = True) -> Tensor:
        return self.encoding.best(self(observation, self.is_advising)).reshape(-1, *self.action_space.shape)

    def plain_arguments(self) -> dict[str, Any]:
        """Return the ``policy_kwargs`` of a stock MLP that can hold the members' mean, or the safe policy if that acts."""
        if self.is_advising:
            return {"net_arch": [*HIDDEN], "activation_fn": self.ensure_behaviour().advice.plain_activation()}
        members = self.settings.n_chains
        return {
            "net_arch": [members * width for width in self.net_arch],
            "activation_fn": self.q_net.plain_activation(members),
        }

    @th.no_grad()
    def copy_into(self, plain: QNetwork) -> None:
        """Copy the weights into a stock network that was built with :meth:`plain_arguments`."""
        plain.features_extractor.load_state_dict(self.features_extractor.state_dict())
        if self.is_advising:
            first, *others = self.ensure_behaviour().advice.layers()
            load_plain(plain.q_net, [(weight[0], bias[0]) for weight, bias in (self.normalizer.folded(*first), *others)])
            return
        first, *others = self.q_net.layers()
        weight, bias = self.normalizer.folded(*first)
        layers = [
            (weight.flatten(0, 1), bias.flatten()),
            *((th.block_diag(*weight), bias.flatten()) for weight, bias in others),
        ]
        weight, bias = (part.unflatten(0, (self.settings.n_chains, -1)).mean(0) for part in layers.pop())
        load_plain(plain.q_net, [*layers, (weight * self.value_scale, self.as_values(bias))])

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | {"settings": self.settings, "config": self.config}


def _expect_behaviour(network: EnsembleQNetwork, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Before a state dict is loaded, create or remove the network's behaviour model to match it."""
    network.behaviour = network.ensure_behaviour() if f"{prefix}behaviour.logits.weight0" in state else None
