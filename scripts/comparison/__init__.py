"""Studies: many Zoo runs over arms, environments and seeds. ``scripts/compare.py`` is the command."""
