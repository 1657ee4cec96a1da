"""``python -m sb3_coherent_lktd.compare``: many arms, environments and seeds through the Zoo, and a report on them."""
