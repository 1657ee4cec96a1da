"""Integration with RL Zoo. Importing this package does not import ``rl_zoo3``."""
