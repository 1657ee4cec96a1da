"""CoherentDQN's search."""

import gymnasium as gym

from sb3_coherent_lktd import CoherentDQN, envs

Figures = dict[str, float]


def deep_sea(task: str, size: int, seed: int) -> Figures:
    """Count the episodes until 16 of the last 20 find the goal, up to 100 for each row."""
    model = CoherentDQN("MlpPolicy", gym.make(envs.DEEP_SEA_ID, size=size, mapping_seed=seed), train_freq=1, seed=seed)
    model.learn(100 * size**2, lambda *_: sum(list(model.ep_success_buffer)[-20:]) < 16)
    return {"Episodes": model.num_timesteps // size}
