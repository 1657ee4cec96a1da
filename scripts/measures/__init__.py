"""The single runs of ``scripts/chains.py``. Each takes a task, a size and a seed, and returns named figures."""
