"""SB3's default actor and critic, called without their modules. With A2C's short rollouts those calls are much of the time."""

from typing import Any, NamedTuple

from stable_baselines3.common.torch_layers import MlpExtractor
from torch import Tensor, nn

from sb3_coherent_lktd.common.plain_mlp import PlainMLP


class PlainNetworks(NamedTuple):
    actor: PlainMLP
    critic: PlainMLP

    @classmethod
    def of(cls, policy: Any) -> "PlainNetworks | None":
        """View an actor-critic policy's networks, or return ``None`` unless both are plain MLPs."""
        body = policy.mlp_extractor
        if type(body) is not MlpExtractor:
            return None
        networks = []
        for extractor, stack, head in (
            (policy.pi_features_extractor, body.policy_net, policy.action_net),
            (policy.vf_features_extractor, body.value_net, policy.value_net),
        ):
            layers = [*stack, head] if type(stack) is nn.Sequential else []
            if (network := PlainMLP.of_modules(policy.observation_space, extractor, layers, [policy, body, stack])) is None:
                return None
            networks.append(network)
        return cls(*networks)

    def features_and_means(self, observations: Any) -> tuple[Tensor, Tensor]:
        *_, features, means = self.actor.trace(observations)
        return features, means

    def values(self, observations: Any) -> Tensor:
        return self.critic.trace(observations)[-1]
