"""The ensemble critic, with the interface of DDPG's critic."""

from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import ContinuousCritic
from stable_baselines3.common.preprocessing import get_action_dim
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import Tensor, nn

from sb3_coherent_lktd.agents.actions import AsInput
from sb3_coherent_lktd.agents.config import DDPGConfig
from sb3_coherent_lktd.agents.members import Members
from sb3_coherent_lktd.agents.perceptrons import load_plain
from sb3_coherent_lktd.agents.settings import MemberSettings


class EnsembleCritic(Members):
    """Called like SB3's ``ContinuousCritic``, with actions in [-1, 1]. It returns Q-values in the units of the rewards."""

    encoding: AsInput

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Box,
        net_arch: list[int],
        features_extractor: BaseFeaturesExtractor,
        activation_fn: type[nn.Module],
        normalize_images: bool,
        settings: MemberSettings,
        config: DDPGConfig,
        **_: Any,
    ) -> None:
        super().__init__(
            observation_space, action_space, features_extractor=features_extractor, normalize_images=normalize_images
        )
        self._build_members(
            AsInput(get_action_dim(action_space), config.action_scale), net_arch, activation_fn, settings, config
        )

    def member_values(self, obs: PyTorchObs, actions: Tensor) -> Tensor:
        """Return each member's Q-values, (members, n, 1)."""
        return self.as_values(self.outputs(self.encoding.encode(self.inputs(obs), actions)[0]))

    def forward(self, obs: PyTorchObs, actions: Tensor) -> tuple[Tensor, ...]:
        return self.member_values(obs, actions).unbind()

    def q1_forward(self, obs: PyTorchObs, actions: Tensor) -> Tensor:
        return self(obs, actions)[0]

    @th.no_grad()
    def copy_into(self, plain: ContinuousCritic) -> None:
        """Copy each member's MLP into one network of a stock critic. The prior functions, 0 on the data, are left out."""
        plain.features_extractor.load_state_dict(self.features_extractor.state_dict())
        layers = self.q_net.layers()
        weight, bias = self.normalizer.folded(*layers[0])
        weight[..., -self.encoding.extra_inputs :] *= self.encoding.scale
        layers[0] = weight, bias
        layers[-1] = layers[-1][0] * self.value_scale, self.as_values(layers[-1][1])
        for member, network in enumerate(plain.q_networks):
            load_plain(network, [(weight[member], bias[member]) for weight, bias in layers])
