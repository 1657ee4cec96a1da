"""The uncertainty of Q-values: ensembles of weight samples, calibrated and LSTD estimates, and their summaries and plots."""
