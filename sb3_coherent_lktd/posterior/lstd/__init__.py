"""Q-values and their errors in closed form: least-squares temporal differences (LSTD) with a Gaussian process prior."""
