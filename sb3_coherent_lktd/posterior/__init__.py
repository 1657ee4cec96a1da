"""Parameter samples, and what they say of the Q-values."""
