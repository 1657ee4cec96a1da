"""Noise that lasts on the actor's last layer (*Deep Coherent Exploration for Continuous Control*)."""

import math

import numpy as np
import torch as th
from torch import Tensor

from sb3_coherent_lktd.common.boldness import BOLD_BETA
from sb3_coherent_lktd.core import chain
from sb3_coherent_lktd.critic.config import ActorCriticConfig
from sb3_coherent_lktd.critic.perceptrons import Perceptrons


def next_noise(noise: Tensor, beta: float, restarts: np.ndarray, bold: np.ndarray) -> Tensor:
    """Move (envs, dimensions, features + 1) weight noise one step along its chain."""
    restart = th.as_tensor(restarts, device=noise.device) if restarts.any() else None
    moved = chain.advance(noise, beta, restart)
    if bold.any():
        slow = chain.advance(noise, min(beta, BOLD_BETA), restart)
        moved = th.where(th.as_tensor(bold, device=noise.device)[:, None, None], slow, moved)
    return moved


def noisy_actions(
    actor: Perceptrons, noise: Tensor, bold: np.ndarray, std: float, config: ActorCriticConfig, inputs: Tensor
) -> Tensor:
    """Return (envs, dimensions) actions in [-1, 1].

    The last layer's features are brought to length 1, so that the noise has a set size whatever they are. It is added after
    the tanh, which would hide it wherever the actor is at a bound.

    :param std: That of the noise in a calm episode.
    """
    hidden, outputs = actor.last_layer(inputs)
    features = th.nn.functional.normalize(chain.with_bias(hidden[0]))
    lasting = th.bmm(noise, features.unsqueeze(2)).squeeze(2)
    added = th.randn_like(lasting).mul_(std * math.sqrt(1 - config.lasting_share))
    added.add_(lasting, alpha=std * math.sqrt(config.lasting_share))
    if bold.any():
        added = th.where(th.as_tensor(bold, device=noise.device)[:, None], config.bold_noise * lasting, added)
    return added.add_(outputs[0].tanh()).clamp_(-1, 1)
