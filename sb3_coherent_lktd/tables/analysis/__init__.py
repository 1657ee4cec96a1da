"""What a policy gains on a table, by regression for panel data. It is NumPy and SciPy, and knows nothing of the agents."""
