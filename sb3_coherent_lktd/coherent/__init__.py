"""Coherent exploration for Stable-Baselines3."""
