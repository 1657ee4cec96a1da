"""Peers that colour a Gaussian policy's noise in time, with the processes of the package pink-noise-rl.

Both keep the stock likelihood, as their papers do: "Colored Noise in PPO" and "Pink Noise Is All You Need".
"""

from typing import Any

import numpy as np
import torch as th
from pink import ColoredNoiseProcess
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.sac.policies import SACPolicy


class _Processes:
    """One process for each environment and action, seeded from numpy's generator, which SB3 seeds."""

    def __init__(self, exponent: float, length: int = 1000) -> None:
        self.exponent, self.length = exponent, length
        self.process: ColoredNoiseProcess | None = None

    def draw_like(self, mean: th.Tensor) -> th.Tensor:
        if self.process is None:
            rng = np.random.default_rng(np.random.randint(2**31))
            self.process = ColoredNoiseProcess(self.exponent, (*mean.shape, self.length), rng=rng)
        return th.as_tensor(self.process.sample()).to(mean)


class ColouredPolicy(ActorCriticPolicy):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.noise = _Processes(exponent=0.5)

    def forward(self, obs: th.Tensor, deterministic: bool = False) -> tuple[th.Tensor, th.Tensor, th.Tensor]:
        actions, values, _ = super().forward(obs, deterministic=True)
        if not deterministic:
            actions = actions + self.log_std.exp() * self.noise.draw_like(actions)
        return actions, values, self.action_dist.log_prob(actions)


class PinkPolicy(SACPolicy):
    """Only acting is pink. Updates call the actor directly, and so keep their independent draws."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.noise = _Processes(exponent=1.0)

    def _predict(self, observation: Any, deterministic: bool = False) -> th.Tensor:
        mean, log_std, _ = self.actor.get_action_dist_params(observation)
        return th.tanh(mean if deterministic else mean + log_std.exp() * self.noise.draw_like(mean))
