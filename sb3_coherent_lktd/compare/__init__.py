"""``python -m sb3_coherent_lktd.compare``: train several configurations ("arms") through the Zoo, and compare them."""
