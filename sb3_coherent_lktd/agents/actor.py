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

from sb3_coherent_lktd.agents.actions import AsInput
from sb3_coherent_lktd.agents.config import DDPGConfig
from sb3_coherent_lktd.agents.members import Members
from sb3_coherent_lktd.agents.perceptrons import Perceptrons, load_plain
from sb3_coherent_lktd.common import migrations
from sb3_coherent_lktd.common.normalization import Normalizer
from sb3_coherent_lktd.core.jacobian import Linearization
from sb3_coherent_lktd.core.langevin import relative_step

#: From an actor's inputs to the actions that explore. It reaches the actor past ``predict`` and ``_predict``, so that
#: users' overrides of those keep SB3's signatures.
exploring: contextvars.ContextVar[Callable[[Tensor], Tensor] | None] = contextvars.ContextVar("exploring", default=None)

#: A new actor's actions are near the middle of their range.
_OUTPUT_SIZE = 0.1
_TINY = 1e-12


class AveragedActor(Actor):
    """TD3's actor with layer normalization. In a policy it shares the critic's extractor and normalizer."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        del self._modules["mu"]
        sizes = [self.features_dim, *self.net_arch, get_action_dim(self.action_space)]
        self.network, self.normalizer = Perceptrons(1, sizes, self.activation_fn, _OUTPUT_SIZE), Normalizer(self.features_dim)
        self.register_load_state_dict_pre_hook(migrations.update_actor_state)

    @property
    def mu(self) -> nn.Sequential:  # type: ignore[override]
        """As in SB3, the module that takes (n, features) to actions in [-1, 1]. It shares this actor's weights."""
        return nn.Sequential(self.normalizer, self.network, nn.Flatten(0, 1), nn.Tanh())

    def forward(self, obs: PyTorchObs) -> Tensor:
        inputs = self.normalizer(self.extract_features(obs, self.features_extractor))
        return self.network(inputs)[0].tanh() if (explore := exploring.get()) is None else explore(inputs)

    @th.no_grad()
    def copy_into(self, plain: Actor) -> None:
        """Set the weights of a stock actor that has this one's ``plain_activation``."""
        plain.features_extractor.load_state_dict(self.features_extractor.state_dict())
        first, *others = self.network.layers()
        load_plain(plain.mu, [(weight[0], bias[0]) for weight, bias in (self.normalizer.folded(*first), *others)])


class ActorLearner(nn.Module):
    """Holds the actor's moving weights, which explore, and a quick average for the targets. The policy has a slow one."""

    def __init__(self, moving: Perceptrons, averaged: AveragedActor, config: DDPGConfig) -> None:
        super().__init__()
        self.moving, self.target, self.config = moving, copy.deepcopy(moving), config
        self.restart(averaged)

    def restart(self, averaged: AveragedActor, *_: object) -> None:
        """Go on from the weights that the average has, as after a warm start."""
        for network in self.moving, self.target:
            network.load_state_dict(averaged.network.state_dict())

    def target_actions(self, states: Tensor) -> Tensor:
        return self.target(states)[0].tanh_()

    @th.no_grad()
    def update(self, critic: Members, states: Tensor, updates: int) -> None:
        """Move the actions at some of (n, features) states up the critic's slope, after so many earlier updates."""
        config = self.config
        states = states[:: max(len(states) // config.actor_rows, 1)]
        trace = self.moving.trace(states)
        actions = trace.outputs[0].tanh()
        slopes = action_slopes(critic, states, actions)
        # Every state moves as far, or the few with steep values would take up the whole step.
        moves = slopes.div_(slopes.square().mean(1, keepdim=True).sqrt_().add_(_TINY)).mul_(1 - actions.square())
        moves = moves.sub_(trace.outputs[0], alpha=config.centring).unsqueeze(0)
        # Each row is one observation for the Kalman step: the length of its move, along the direction of its move.
        lengths = th.linalg.vector_norm(moves, dim=2).add_(_TINY)
        linearization = Linearization(lengths, trace.jacobian(moves.div_(lengths.unsqueeze(2))))
        self.step(linearization, config.actor_gain * config.decay(updates))

    def step(self, linearization: Linearization, gain: float) -> None:
        """Move the actor by the Kalman analysis."""
        config = self.config
        relative_step(
            linearization, self.moving.layers(), config.first_layer_share, config.actor_damping, gain, config.min_trace
        )

    @th.no_grad()
    def average(self, averaged: AveragedActor, updates: int) -> None:
        config, weights = self.config, self.moving.weights()
        rate = min(max(config.first_averaging / updates, config.actor_averaging), 1.0)
        th._foreach_lerp_(self.target.weights(), weights, config.actor_target_rate)
        th._foreach_lerp_(averaged.network.weights(), weights, rate)


def action_slopes(critic: Members, states: Tensor, actions: Tensor) -> Tensor:
    """Return the (n, dimensions) gradient of the members' mean output. Their priors sum to 0, and so have no part in it."""
    assert isinstance(critic.encoding, AsInput)
    trace = critic.q_net.trace(critic.encoding.encode(states, actions)[0])
    first = trace.layers[0][0][..., states.shape[1] :]
    directions = th.full_like(trace.outputs, critic.encoding.scale / len(first))
    return th.bmm(trace.sensitivities(directions)[0], first).sum(0)
