"""Environments. Importing the package registers them with gymnasium."""

import gymnasium as gym

ESCAPE_ID = "sb3_coherent_lktd/IndoorEscape-v0"
DEEP_SEA_ID = "sb3_coherent_lktd/DeepSea-v0"

if DEEP_SEA_ID not in gym.registry:
    gym.register(DEEP_SEA_ID, entry_point="sb3_coherent_lktd.envs.deep_sea:DeepSea")
if ESCAPE_ID not in gym.registry:
    gym.register(ESCAPE_ID, entry_point="sb3_coherent_lktd.envs.escape:IndoorEscape", max_episode_steps=200)
