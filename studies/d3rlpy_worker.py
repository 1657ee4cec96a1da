"""Train one of d3rlpy's algorithms on a log. It runs in an environment of its own, since d3rlpy pins an older gymnasium.

    python d3rlpy_worker.py FOLDER SETTINGS

The folder has log.npz, and gets value.npy from FQE or policy.pt from another algorithm. The settings are JSON.
"""

import json
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import d3rlpy
import numpy as np
import torch as th


def dataset(log: Any) -> Any:
    """An episode that is cut short gets one more row, since d3rlpy takes each next observation from the row after."""
    ends, episodes = log["terminations"] | log["truncations"], []
    for rows in np.split(np.arange(len(ends)), ends[:-1].nonzero()[0] + 1):
        observations, ended = log["observations"][rows], bool(log["terminations"][rows[-1]])
        if not ended:
            observations, rows = np.concatenate([observations, log["next_observations"][rows[-1:]]]), [*rows, rows[-1]]
        rewards = log["rewards"][rows, None].astype(np.float32)
        episodes.append(d3rlpy.dataset.Episode(observations, log["actions"][rows].reshape(len(rows), -1), rewards, ended))
    return d3rlpy.dataset.create_infinite_replay_buffer(episodes)


def main(folder: Path, algo: str, seed: int, updates: int, reward_stds: float = 1, **settings: Any) -> None:
    """The unit of reward is ``reward_stds`` standard deviations. In a small unit the Huber loss would seek medians."""
    d3rlpy.seed(seed)
    th.set_num_threads(1)
    log = dict(np.load(folder / "log.npz"))
    log["observations"], log["next_observations"] = (
        log[key].astype(np.float32) for key in ("observations", "next_observations")
    )
    mean, std = log["observations"].mean(0), log["observations"].std(0) + 1e-3
    unit = reward_stds * float(log["rewards"].std()) or 1.0  # CartPole's rewards are all 1.
    settings["observation_scaler"] = d3rlpy.preprocessing.StandardObservationScaler(mean=mean, std=std, eps=0.0)
    settings["reward_scaler"] = d3rlpy.preprocessing.MultiplyRewardScaler(1 / unit)
    if algo == "FQE":
        states, draws = th.as_tensor((log["states"] - mean) / std), th.as_tensor(log["policy"])

        def act(batch: th.Tensor) -> th.Tensor:
            return draws[th.cdist(batch, states).argmin(1), th.randint(draws.shape[1], (len(batch),))]

        cls = d3rlpy.ope.FQE if draws.is_floating_point() else d3rlpy.ope.DiscreteFQE
        model = cls(SimpleNamespace(impl=SimpleNamespace(predict_best_action=act)), d3rlpy.ope.FQEConfig(**settings))
    else:
        model = getattr(d3rlpy.algos, f"{algo}Config")(**settings).create()
    model.fit(dataset(log), updates, updates, logger_adapter=d3rlpy.logging.NoopAdapterFactory(), show_progress=False)
    if algo == "FQE":
        np.save(folder / "value.npy", unit * model.predict_value(log["starts"], log["first_actions"]).mean())
    else:
        model.save_policy(str(folder / "policy.pt"))


if __name__ == "__main__":
    main(Path(sys.argv[1]), **json.loads(sys.argv[2]))
