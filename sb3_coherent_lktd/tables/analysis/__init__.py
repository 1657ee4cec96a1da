"""Estimate a policy's gain on a table by panel-data regression. It uses NumPy and SciPy, and does not depend on the agents."""
