"""Show that LKTD trains convolutions: a task that a CnnPolicy solves, and fails when its convolutions are frozen.

python scripts/try_images.py --seeds 101 102 103
"""

import argparse
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces
from result_files import print_table
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from sb3_coherent_lktd import LKTDDQN

SIZE = 12
#: Strokes of five pixels: across, down, and the two diagonals
STROKES = [(0, 1), (1, 0), (1, 1), (1, -1)]


class Strokes(gym.Env):
    """One stroke lies anywhere in a speckled image, and the reward is 1 for naming its direction. Chance is 0.25."""

    def __init__(self) -> None:
        self.observation_space = spaces.Box(0, 255, (1, SIZE, SIZE), np.uint8)
        self.action_space = spaces.Discrete(len(STROKES))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.answer, centre = self.np_random.integers(len(STROKES)), self.np_random.integers(2, SIZE - 2, 2)
        self.image = self.np_random.integers(0, 200, (1, SIZE, SIZE), dtype=np.uint8)
        rows, columns = (centre + np.outer(range(-2, 3), STROKES[self.answer])).T
        self.image[0, rows, columns] = 255
        return self.image, {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        return self.image, float(action == self.answer), True, False, {}


class PooledConvolutions(BaseFeaturesExtractor):
    """Only each channel's maximum goes on, so the later layers can use nothing but what the filters detect."""

    def __init__(self, observation_space: spaces.Box, frozen: bool) -> None:
        super().__init__(observation_space, features_dim=8)
        self.layers = nn.Sequential(nn.Conv2d(1, 8, 5), nn.AdaptiveMaxPool2d(1), nn.Flatten()).requires_grad_(not frozen)

    def forward(self, observations: th.Tensor) -> th.Tensor:
        return self.layers(observations)


def accuracy(frozen: bool, seed: int, steps: int) -> float:
    network = {"features_extractor_class": PooledConvolutions, "features_extractor_kwargs": {"frozen": frozen}}
    model = LKTDDQN("CnnPolicy", Strokes(), td_error_std=0.2, policy_kwargs=network, seed=seed, device="cpu").learn(steps)
    return float(evaluate_policy(model, make_vec_env(Strokes, n_envs=10, seed=10_000 + seed), 1000)[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", nargs="+", type=int, default=[101, 102, 103])
    parser.add_argument("--steps", type=int, default=20_000)
    args = parser.parse_args()

    th.set_num_threads(1)
    arms = {"Trained": False, "Frozen": True}
    rows = [
        [name, ", ".join(f"{accuracy(frozen, seed, args.steps):.2f}" for seed in args.seeds)] for name, frozen in arms.items()
    ]
    print_table(["Convolutions", "Share of 1,000 images named correctly"], rows)


if __name__ == "__main__":
    main()
