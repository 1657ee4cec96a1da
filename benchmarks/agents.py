"""CoherentDQN's time for an update, and its time and memory as the members or a dataset grow.

python -m benchmarks.agents --jobs 1      # runs what results/agents.jsonl lacks, and writes agents.md
"""

import time
import tracemalloc

import gymnasium as gym
import numpy as np
import psutil
import torch as th
from joblib.externals.loky import ProcessPoolExecutor
from stable_baselines3 import DQN

from sb3_coherent_lktd import CoherentDQN
from studies.known_tasks import random_log
from studies.measuring import Measurement, table

WARM_UP, SEED = 1280, 621
Figures = dict[str, float]


def update_time(model: CoherentDQN, count: int = 100) -> float:
    model.learn_offline(5)
    started = time.process_time()
    model.learn_offline(count)
    return 1000 * (time.process_time() - started) / count


def beside_dqn(task: str, members: int, seed: int) -> Figures:
    """Time ``train`` in turns with that of a stock DQN, whose one network and batch have the same sizes."""
    models = CoherentDQN("MlpPolicy", task, n_chains=members, seed=seed), DQN("MlpPolicy", task, seed=seed)
    times = np.zeros((2, 20))
    for model in models:
        model.learn(WARM_UP)
    for index, turn in sorted(np.ndindex(times.shape), key=lambda place: place[1]):
        started = time.process_time()
        for _ in range(20):
            models[index].train(1, batch_size=64)
        times[index, turn] = 1000 * (time.process_time() - started) / 20
    return dict(zip(("ms for an update", "ms for DQN's"), np.median(times, 1), strict=True))


def growth(task: str, members: int, seed: int) -> Figures:
    with ProcessPoolExecutor(1) as pool:  # A fresh process has no memory left from other runs.
        return pool.submit(_growth, task, members, seed).result()


def _growth(task: str, members: int, seed: int) -> Figures:
    th.set_num_threads(1)
    log = random_log(gym.make(task), 1000, seed)
    model = CoherentDQN.from_transitions(log, n_chains=members, seed=seed)
    tensors = [*model.policy.parameters(), *model.policy.buffers()]
    return {
        "ms for an update": update_time(model),
        "MB in the members": sum(tensor.nbytes for tensor in tensors) / 2**20,
        "MB in the process": psutil.Process().memory_info().rss / 2**20,
    }


def loading(task: str, size: int, seed: int) -> Figures:
    log = {key: np.concatenate([array] * (size // 1000)) for key, array in random_log(gym.make(task), 1000, seed).items()}
    CoherentDQN("MlpPolicy", task)  # torch imports much when its first optimizer is made.
    tracemalloc.start()
    started, model = time.process_time(), CoherentDQN.from_transitions(log, seed=seed)
    seconds, peak = time.process_time() - started, tracemalloc.get_traced_memory()[1] / 2**20
    tracemalloc.stop()
    arrays = sum(array.nbytes for array in log.values()) / 2**20
    return {"Seconds to load": seconds, "MB of arrays": arrays, "Peak MB more": peak, "ms for an update": update_time(model)}


SECTIONS = {
    beside_dqn: "## Update\n\nAn update in ordinary training, beside one of stock DQN.",
    growth: "## Growth\n\nTime and memory in learning from a log.",
    loading: "## Loading\n\n`from_transitions` on logs of `size` transitions, with the peak that it allocates.",
}


def summary(study: Measurement) -> str:
    tables = [
        f"{text}\n\n{table(study.frame(each).drop(columns='seed').set_index('task'))}" for each, text in SECTIONS.items()
    ]
    return "# CoherentDQN's costs\n\nFrom `python -m benchmarks.agents`.\n\n" + "\n\n".join(tables) + "\n"


STUDY = Measurement(
    "agents",
    [
        (beside_dqn, {"task": "CartPole-v1", "members": 10, "seed": SEED}),
        *((growth, {"task": "CartPole-v1", "members": members, "seed": SEED}) for members in (10, 100)),
        *((loading, {"task": "CartPole-v1", "size": 10**power, "seed": SEED}) for power in (4, 6, 7)),
    ],
    summary,
)

if __name__ == "__main__":
    STUDY.main(__doc__)
