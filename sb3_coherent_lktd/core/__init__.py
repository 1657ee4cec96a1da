"""The mathematics, as pure torch functions that know nothing of Stable-Baselines3."""
