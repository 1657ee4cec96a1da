"""Temporally correlated noise on the actor's last layer (*Deep Coherent Exploration for Continuous Control*).

It uses NumPy, because the actions end up there anyway, and on arrays this small NumPy is several times as fast as torch.
"""

import math

import numpy as np
import torch as th
from torch import Tensor

from sb3_coherent_lktd.agents.config import NoiseConfig
from sb3_coherent_lktd.agents.heads import Head
from sb3_coherent_lktd.agents.perceptrons import Perceptrons
from sb3_coherent_lktd.common.boldness import bold_betas


def next_noise(noise: np.ndarray, beta: float, restarts: np.ndarray, bold: np.ndarray) -> np.ndarray:
    """Advance the noise process by one step (eq. 14). ``noise`` is (envs, dimensions, features + 1), and standard normal."""
    betas = np.where(restarts, 1.0, bold_betas(bold, beta))[:, None, None]
    return (1 - betas) * noise + np.sqrt(betas * (2 - betas)) * np.random.standard_normal(noise.shape)


def noisy_actions(
    actor: Perceptrons,
    head: Head,
    noise: np.ndarray,
    bold: np.ndarray,
    std: float,
    config: NoiseConfig,
    inputs: Tensor,
    masks: Tensor | None,
) -> Tensor:
    """Return (envs, dimensions) actions in [-1, 1], with exploration noise.

    The last layer's features are scaled to norm 1, so that the size of the noise does not depend on them. The noise is added
    after the tanh, which would suppress it wherever the actor saturates. For a discrete component of the action, it is added
    to the options' scores.

    :param std: The standard deviation of the noise in a calm episode.
    """
    features, outputs = (part.numpy(force=True)[0] for part in actor.last_layer(inputs))
    lengths = np.sqrt(np.square(features).sum(1, keepdims=True) + 1)
    lasting = ((noise[..., :-1] @ features[..., None])[..., 0] + noise[..., -1]) / lengths
    independent = np.random.standard_normal(lasting.shape)
    calm = std * math.sqrt(config.lasting_share) * lasting + std * math.sqrt(1 - config.lasting_share) * independent
    offsets = np.where(bold[:, None], config.bold_noise * lasting, calm)
    if not head.sizes:
        return th.as_tensor((np.tanh(outputs) + offsets).clip(-1, 1), dtype=inputs.dtype, device=inputs.device)
    raw, added = (th.as_tensor(part, dtype=inputs.dtype, device=inputs.device) for part in (outputs, offsets))
    chosen = head.best(head.scores(raw) + head.scores(added), masks)
    return head.join((head.before_tanh(raw, chosen).tanh() + added[:, : head.numbers]).clamp(-1, 1), chosen)
