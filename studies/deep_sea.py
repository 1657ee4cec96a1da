"""Count the episodes that CoherentDQN needs on DeepSea.

python -m studies.deep_sea      # runs what results/deep_sea.jsonl lacks, and writes deep_sea.md
"""

import gymnasium as gym

from sb3_coherent_lktd import CoherentDQN, envs
from studies.measuring import Measurement, table


def search(size: int, seed: int) -> dict[str, float]:
    """It gives up after 100 episodes for each row."""
    model = CoherentDQN("MlpPolicy", gym.make(envs.DEEP_SEA_ID, size=size, mapping_seed=seed), train_freq=1, seed=seed)
    model.learn(100 * size**2, lambda *_: sum(list(model.ep_success_buffer)[-20:]) < 16)
    return {"Episodes": model.num_timesteps // size}


def report(study: Measurement) -> str:
    episodes = study.frame(search).groupby("size")["Episodes"].agg(seeds="count", mean="mean", least="min", most="max")
    return (
        "# DeepSea\n\nFrom `python -m studies.deep_sea`: the episodes until 16 of the last 20 find the goal, "
        f"with `train_freq=1`. A run gives up at 100 times the size.\n\n{table(episodes)}\n"
    )


SEEDS = {20: range(631, 636), 30: range(631, 634)}
STUDY = Measurement("deep_sea", [(search, {"size": size, "seed": seed}) for size in SEEDS for seed in SEEDS[size]], report)

if __name__ == "__main__":
    STUDY.main(__doc__)
