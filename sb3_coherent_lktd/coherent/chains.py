"""The weight chains that act: one kind for training, and one for ``predict``."""

from typing import Any

import numpy as np
import torch as th

from sb3_coherent_lktd.common.boldness import Boldness, bold_betas
from sb3_coherent_lktd.core import chain

#: With no signal in the rewards, a calm episode's advantages are only noise. Its policy gradient is far larger than a bold
#: episode's, and would drown the first rewards, so calm episodes are rare until then.
MOST_BOLD_IN_A_ROW = 7


class TrainingChain:
    """One chain for each environment, with a random stream that nothing else draws from.

    It is :mod:`..core.chain` in NumPy. The actions go there anyway, and on arrays this small it is several times as fast.

    :param seed: ``None`` takes one from torch's global generator.
    """

    def __init__(self, n_envs: int, seed: int | None) -> None:
        seed = int(th.randint(2**62, ())) if seed is None else seed
        # Hashed with a tag, because the environments' streams start from this seed too.
        self.generator = np.random.Generator(np.random.SFC64([seed, *b"chain"]))
        self.boldness = Boldness(n_envs, MOST_BOLD_IN_A_ROW)
        self.noise: np.ndarray | None = None

    def step(
        self, features: np.ndarray, weight_std: np.ndarray, action_std: np.ndarray, beta: float, restart: np.ndarray
    ) -> np.ndarray:
        """Advance the chains (eq. 14), and draw each action's distance from its mean (eq. 4).

        :param features: (envs, features)
        :param weight_std: (actions, size) or (envs, actions, size)
        :param beta: That of the calm episodes.
        :param restart: (envs,), true where a new chain starts. At the first step they all must.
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
    """Advance the chains whose state the caller of ``predict`` keeps, as for a recurrent policy.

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
