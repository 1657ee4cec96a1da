"""d3rlpy's algorithms as peers. D3RLPY_PYTHON is the Python of an environment that has d3rlpy."""

import contextlib
import json
import os
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces

#: FQE's and CQL's are the best of four settings each, on seeds 1 and 2. TD3+BC has its paper's, which serve all of D4RL.
SETTINGS: dict[str, dict[str, Any]] = {
    "FQE": {"updates": 5000, "learning_rate": 1e-4, "reward_stds": 10},
    "DiscreteCQL": {"updates": 10_000, "learning_rate": 3e-4, "target_update_interval": 100, "alpha": 0.3},
    "TD3PlusBC": {"updates": 10_000},
}
#: FQE renews its target at least so many times for each step of the horizon.
_ROUNDS_PER_STEP = 10


@contextlib.contextmanager
def _trained(algo: str, arrays: dict[str, np.ndarray], **settings: Any) -> Iterator[Path]:
    """Yield the folder in which a peer has left its result."""
    with tempfile.TemporaryDirectory() as folder:
        np.savez(Path(folder, "log.npz"), **arrays)
        script, order = Path(__file__).with_name("d3rlpy_worker.py"), json.dumps({"algo": algo} | SETTINGS[algo] | settings)
        subprocess.run([os.environ["D3RLPY_PYTHON"], "-I", script, folder, order], check=True, stdout=subprocess.DEVNULL)
        yield Path(folder)


def fqe(env: Any, log: dict[str, np.ndarray], act: Callable[[np.ndarray], np.ndarray], seed: int) -> float:
    """Return a policy's value at the log's starts. The worker gets a table of 64 draws of its action in each state."""

    def vectors(observations: np.ndarray) -> np.ndarray:
        is_discrete = isinstance(env.observation_space, spaces.Discrete)
        return np.eye(env.states, dtype=np.float32)[observations] if is_discrete else observations

    states = np.unique(np.concatenate([log["observations"], log["next_observations"]]), axis=0)
    starts = log["observations"][np.r_[True, (log["terminations"] | log["truncations"])[:-1]]].repeat(64, 0)
    arrays = log | {key: vectors(log[key]) for key in ("observations", "next_observations")}
    arrays |= {"states": vectors(states), "policy": np.stack([act(states) for _ in range(64)], 1)}
    arrays |= {"starts": vectors(starts), "first_actions": act(starts)}
    interval = min(25, round(SETTINGS["FQE"]["updates"] * (1 - env.gamma) / _ROUNDS_PER_STEP))
    with _trained("FQE", arrays, gamma=env.gamma, seed=seed, target_update_interval=interval) as folder:
        return float(np.load(folder / "value.npy"))


def policy(env: Any, log: dict[str, np.ndarray], seed: int) -> Callable[[np.ndarray], Any]:
    """Return TD3+BC's policy for a Box that is centred on 0, and otherwise CQL's."""
    is_box = isinstance(env.action_space, spaces.Box)
    scaled = log | {"actions": log["actions"] / env.action_space.high} if is_box else log
    with _trained("TD3PlusBC" if is_box else "DiscreteCQL", scaled, seed=seed) as folder:
        network = th.jit.load(folder / "policy.pt")

    def act(state: np.ndarray) -> Any:
        action = network(th.as_tensor(state, dtype=th.float32)[None]).detach().numpy()[0]
        return action * env.action_space.high if is_box else int(action)

    return act
