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
        if seed is None:
            seed = int(th.randint(2**62, ()))
        # Hashed, because the global generator has this seed too, and the noise would repeat the initial weights.
        self.generator = th.Generator(device).manual_seed(int(np.random.SeedSequence(seed).generate_state(1)[0]))
        self.noise: th.Tensor | None = None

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
        self.noise = chain.advance(self.noise, beta, th.as_tensor(restart, device=features.device), self.generator)
        return chain.action_noise(features, self.noise, weight_std, action_std, self.generator)


class PredictionChain:
    """One step of a chain whose state the caller of ``predict`` keeps, as for a recurrent policy."""

    def __init__(
        self,
        weight_log_std: th.Tensor,
        action_log_std: th.Tensor,
        beta: float,
        state: tuple[np.ndarray, ...] | None,
        episode_start: np.ndarray | None,
    ) -> None:
        self.weight_log_std, self.action_log_std, self.beta = weight_log_std, action_log_std, beta
        self.state, self.episode_start = state, episode_start

    def act(self, features: th.Tensor, mean: th.Tensor) -> th.Tensor:
        """Advance ``state``, and return the Gaussian actions."""
        shape = (len(features), *self.weight_log_std.shape)
        restart = np.zeros(len(features), bool) if self.episode_start is None else np.ravel(self.episode_start)
        if len(restart) != len(features):
            raise ValueError(f"`episode_start` has {len(restart)} entries for {len(features)} observations.")
        if self.state is None:
            noise = th.randn(shape, dtype=features.dtype, device=features.device)
        elif [np.shape(part) for part in self.state] == [shape]:
            noise = th.as_tensor(self.state[0], dtype=features.dtype, device=features.device)
            noise = chain.advance(noise, self.beta, th.as_tensor(restart, dtype=th.bool, device=features.device))
        else:
            raise ValueError(f"`state` must be None or what `predict` last returned: a tuple of one array of shape {shape}.")
        self.state = (noise.cpu().numpy(),)
        return mean + chain.action_noise(features, noise, self.weight_log_std.exp(), self.action_log_std.exp())
