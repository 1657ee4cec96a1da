"""The noise processes that perturb the last layer's weights: one kind for training, and one for ``predict``."""

from typing import Any

import numpy as np
import torch as th

from sb3_coherent_lktd.common.boldness import Boldness, bold_betas
from sb3_coherent_lktd.core import chain

#: The maximum number of consecutive bold episodes. While the rewards carry no signal, a calm episode's advantages are pure
#: noise. Its policy gradient is far larger than a bold episode's and would swamp the first rewards, so calm episodes are kept
#: rare until there is a signal.
MOST_BOLD_IN_A_ROW = 7


class TrainingChain:
    """The noise process (``chain`` in identifiers) of each training environment, with a private random generator.

    This is :mod:`..core.chain` in NumPy. The actions are converted to NumPy anyway, and on arrays this small NumPy is several
    times as fast as torch.

    :param seed: ``None`` draws a seed from torch's global generator.
    """

    def __init__(self, n_envs: int, seed: int | None) -> None:
        seed = int(th.randint(2**62, ())) if seed is None else seed
        # Mix a tag into the seed, because the environments' random generators start from the same seed.
        self.generator = np.random.Generator(np.random.SFC64([seed, *b"chain"]))
        self.boldness = Boldness(n_envs, MOST_BOLD_IN_A_ROW)
        self.noise: np.ndarray | None = None

    def step(
        self, features: np.ndarray, weight_std: np.ndarray, action_std: np.ndarray, beta: float, restart: np.ndarray
    ) -> np.ndarray:
        """Advance the noise processes (eq. 14), and sample each action's offset from its mean (eq. 4).

        :param features: (envs, features)
        :param weight_std: (actions, size) or (envs, actions, size)
        :param beta: The ``beta`` of calm episodes.
        :param restart: (envs,), true where the noise process restarts. It must be true everywhere at the first step.
        :return: (envs, actions)
        """
        n_actions, size = weight_std.shape[-2:]
        fresh = self.generator.standard_normal((len(features), n_actions, size + 1), dtype=np.float32)
        betas: Any = beta
        if np.count_nonzero(restart | self.boldness.bold):
            betas = np.where(restart, 1, bold_betas(self.boldness.bold, beta)).astype(np.float32)[:, None, None]
        self.noise = (betas * (2 - betas)) ** 0.5 * fresh[..., :-1] + (0 if self.noise is None else (1 - betas) * self.noise)
        weights = weight_std * self.noise
        return (weights[..., :-1] @ features[..., None])[..., 0] + weights[..., -1] + action_std * fresh[..., -1]


def weight_variance(features: np.ndarray, weight_std: np.ndarray) -> np.ndarray:
    """Return the variance that the weights give each action (eq. 8), with the shapes of :meth:`TrainingChain.step`."""
    return (weight_std[..., :-1] ** 2 @ features[..., None] ** 2)[..., 0] + weight_std[..., -1] ** 2


def advance_state(
    state: tuple[np.ndarray, ...] | None, episode_start: np.ndarray | None, beta: float, n_envs: int, weight_std: th.Tensor
) -> th.Tensor:
    """Advance the noise processes of ``predict``, whose state the caller keeps as it would for a recurrent policy.

    :return: (envs, actions, size), the weight noise for this step.
    """
    shape, device = (n_envs, *weight_std.shape[-2:]), weight_std.device
    restart = np.zeros(n_envs) if episode_start is None else np.ravel(episode_start)
    if len(restart) != n_envs:
        raise ValueError(f"`episode_start` has {len(restart)} entries for {n_envs} observations.")
    if state is None:
        return th.randn(shape, dtype=weight_std.dtype, device=device)
    if [np.shape(part) for part in state] != [shape]:
        raise ValueError(f"`state` must be None or what `predict` last returned: a tuple of one array of shape {shape}.")
    noise = th.as_tensor(state[0], dtype=weight_std.dtype, device=device)
    return chain.advance(noise, beta, th.as_tensor(restart, dtype=th.bool, device=device))
