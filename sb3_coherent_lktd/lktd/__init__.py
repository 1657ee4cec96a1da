"""LKTD: the optimizer, and the DQN and SARSA classes that use it."""
