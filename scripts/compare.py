"""The same as ``python -m sb3_coherent_lktd.compare``."""

from sb3_coherent_lktd.compare.command import main

if __name__ == "__main__":
    main()
