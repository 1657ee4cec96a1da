"""Logged transitions: reading and checking them, and learning from them with no environment."""
