"""The weight chains that act: one kind for training, and one for ``predict``."""

import numpy as np
import torch as th

from sb3_coherent_lktd.core import chain


class TrainingChain:
    """One chain for each environment, with a random stream that nothing else draws from.

    :param device: Where the noise lives.
    :param seed: ``None`` takes one from torch's global generator.
    """

    def __init__(self, device: th.device, seed: int | None) -> None:
        self.generator = th.Generator(device)
        self.noise: th.Tensor | None = None
        self.seed(int(th.randint(2**62, ())) if seed is None else seed)

    def seed(self, seed: int) -> None:
        # Hashed, because the global generator has this seed too, and the noise would repeat the initial weights.
        self.generator.manual_seed(int(np.random.SeedSequence(seed).generate_state(1)[0]))

    @th.inference_mode()
    def step(
        self, features: th.Tensor, weight_std: th.Tensor, action_std: th.Tensor, beta: float, restart: np.ndarray
    ) -> th.Tensor:
        """Advance the chains, and draw each action's distance from its mean.

        :param features: (envs, features)
        :param restart: (envs,), true where a new chain starts. At the first step they all must.
        :return: (envs, actions)
        """
        if self.noise is None or len(self.noise) != len(features):
            self.noise = features.new_zeros(len(features), *weight_std.shape)
        restarts = th.as_tensor(restart, device=features.device) if restart.any() else None
        self.noise = chain.advance(self.noise, beta, restarts, self.generator)
        return chain.action_noise(features, self.noise, weight_std, action_std, self.generator)


def advance_state(
    state: tuple[np.ndarray, ...] | None, episode_start: np.ndarray | None, beta: float, n_envs: int, weight_std: th.Tensor
) -> th.Tensor:
    """Advance the chains whose state the caller of ``predict`` keeps, as for a recurrent policy.

    :return: (envs, actions, size), the weight noise for this step.
    """
    shape, device = (n_envs, *weight_std.shape), weight_std.device
    restart = np.zeros(n_envs) if episode_start is None else np.ravel(episode_start)
    if len(restart) != n_envs:
        raise ValueError(f"`episode_start` has {len(restart)} entries for {n_envs} observations.")
    if state is None:
        return th.randn(shape, dtype=weight_std.dtype, device=device)
    if [np.shape(part) for part in state] != [shape]:
        raise ValueError(f"`state` must be None or what `predict` last returned: a tuple of one array of shape {shape}.")
    noise = th.as_tensor(state[0], dtype=weight_std.dtype, device=device)
    return chain.advance(noise, beta, th.as_tensor(restart, dtype=th.bool, device=device))
