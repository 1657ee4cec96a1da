"""A deterministic actor that the Kalman step trains."""

import contextvars
import copy
from collections.abc import Callable
from typing import Any

import torch as th
from stable_baselines3.common.preprocessing import get_action_dim
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.td3.policies import Actor
from torch import Tensor, nn

from sb3_coherent_lktd.core.jacobian import Linearization
from sb3_coherent_lktd.core.langevin import relative_step
from sb3_coherent_lktd.critic.actions import AsInput
from sb3_coherent_lktd.critic.config import ActorCriticConfig
from sb3_coherent_lktd.critic.network import Members
from sb3_coherent_lktd.critic.perceptrons import Perceptrons, load_plain
from sb3_coherent_lktd.critic.units import Units

#: From an actor's inputs to the actions that explore. It reaches the actor past ``predict`` and ``_predict``, so that
#: users' overrides of those keep SB3's signatures.
exploring: contextvars.ContextVar[Callable[[Tensor], Tensor] | None] = contextvars.ContextVar("exploring", default=None)

#: A new actor's actions are near the middle of their range.
_OUTPUT_SIZE = 0.1
_TINY = 1e-12


class AveragedActor(Actor):
    """TD3's actor with layer normalization. In a policy it has the critic's extractor and units."""

    mu: Perceptrons  # type: ignore[assignment]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        sizes = [self.features_dim, *self.net_arch, get_action_dim(self.action_space)]
        self.mu, self.units = Perceptrons(1, sizes, self.activation_fn, _OUTPUT_SIZE), Units(self.features_dim)

    def forward(self, obs: PyTorchObs) -> Tensor:
        inputs = self.units(self.extract_features(obs, self.features_extractor))
        return self.mu(inputs)[0].tanh() if (explore := exploring.get()) is None else explore(inputs)

    @th.no_grad()
    def copy_into(self, plain: Actor) -> None:
        """Set the weights of a stock actor that has this one's ``plain_activation``."""
        plain.features_extractor.load_state_dict(self.features_extractor.state_dict())
        first, *others = self.mu.layers()
        load_plain(plain.mu, [(weight[0], bias[0]) for weight, bias in (self.units.folded(*first), *others)])


class ActorLearner(nn.Module):
    """Holds the actor's moving weights, which explore, and a quick average for the targets. The policy has a slow one."""

    def __init__(self, moving: Perceptrons, averaged: AveragedActor, config: ActorCriticConfig) -> None:
        super().__init__()
        self.moving, self.target, self.config = moving, copy.deepcopy(moving), config
        self.restart(averaged)

    def restart(self, averaged: AveragedActor, *_: object) -> None:
        """Go on from the weights that the average has, as after a warm start."""
        for network in self.moving, self.target:
            network.load_state_dict(averaged.mu.state_dict())

    def target_actions(self, states: Tensor) -> Tensor:
        return self.target(states)[0].tanh_()

    @th.no_grad()
    def update(self, critic: Members, states: Tensor, optimism: float, gain: float) -> None:
        """Move the actions at (n, features) states up the critic's slope, by a distance that has no unit of the rewards'.

        :param optimism: How many of the members' standard deviations are added to their mean.
        """
        trace = self.moving.trace(states)
        actions = trace.outputs[0].tanh()
        slopes = action_slopes(critic, states, actions, optimism)
        # Every state moves as far, or the few with steep values would take up the whole step.
        moves = slopes.div_(slopes.square().mean(1, keepdim=True).sqrt_().add_(_TINY)).mul_(1 - actions.square())
        moves = moves.sub_(trace.outputs[0], alpha=self.config.centring).unsqueeze(0)
        # Each row is one observation for the Kalman step: the length of its move, along the direction of its move.
        lengths = th.linalg.vector_norm(moves, dim=2).add_(_TINY)
        self.step(Linearization(lengths, trace.jacobian(moves.div_(lengths.unsqueeze(2)))), gain)

    def step(self, linearization: Linearization, gain: float) -> None:
        """Move the actor by the Kalman analysis."""
        config = self.config
        relative_step(linearization, self.moving.layers(), config.first_layer_share, config.actor_damping, gain)

    @th.no_grad()
    def average(self, averaged: AveragedActor, rate: float) -> None:
        th._foreach_lerp_(self.target.weights(), self.moving.weights(), self.config.actor_target_rate)
        th._foreach_lerp_(averaged.mu.weights(), self.moving.weights(), rate)


def action_slopes(critic: Members, states: Tensor, actions: Tensor, optimism: float) -> Tensor:
    """Return the (n, dimensions) gradient of the members' mean plus ``optimism`` times their standard deviation."""
    assert isinstance(critic.encoding, AsInput)
    inputs = critic.encoding.encode(states, actions)[0]
    trace, members = critic.q_net.trace(inputs), critic.settings.n_chains
    values = trace.outputs + critic.prior_values(inputs)
    deviations = values - values.mean(0)
    mixture = deviations.mul_(optimism / (deviations.square().mean(0).sqrt_() + _TINY)).add_(1).div_(members)
    first = trace.layers[0][0][..., states.shape[1] :]
    slopes = th.bmm(trace.sensitivities(mixture)[0], first).sum(0)
    slopes.add_(critic.prior.gradient(inputs, mixture[..., 0])[:, states.shape[1] :], alpha=critic.prior_size)
    return slopes.mul_(critic.encoding.scale)
