"""Measure what a learning curve does not show of CoherentDQN: its intervals, its search, and its use of logs.

    python -m scripts.chains            # in a clone: runs what results/chains.jsonl lacks, and writes chains.md and chains.png
    python -m scripts.chains --only DeepSea

Every run has the class defaults, with the task's gamma. For the peers, install d3rlpy in an environment of its own, and set
D3RLPY_PYTHON to its Python. A change to the code is not noticed: delete the lines that it outdates.
"""

import argparse
import json
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import joblib
import pandas as pd
import torch as th

from scripts import result_files
from scripts.measures import costs, intervals

RESULTS = Path(__file__).parents[1] / "results/chains.jsonl"
SEEDS = range(621, 626)

#: For each measure: its function, and its tasks with their sizes and seeds. A measure "A/b" adds columns to the table of "A".
MEASURES: dict[str, tuple[Callable[[str, int, int], intervals.Figures], list[tuple[str, int, range]]]] = {
    "DeepSea": (intervals.deep_sea, [("DeepSea", size, SEEDS) for size in (20, 30)]),
    "Time": (costs.time_to_good, [(task, 4096, SEEDS[:1]) for task in costs.GOOD]),
    "Update": (costs.beside_dqn, [("CartPole-v1", 10, SEEDS[:1])]),
    "Growth": (costs.growth, [("CartPole-v1", chains, SEEDS[:1]) for chains in (10, 100)]),
    "Loading": (costs.loading, [("CartPole-v1", 10**power, SEEDS[:1]) for power in (4, 6, 7)]),
}
CAPTIONS = {
    "DeepSea": "The episodes until 16 of the last 20 find the goal, with `train_freq=1`.",
    "Time": "Median steps to a first evaluation of 475, -110, 200 or -90, priced from `Size` steps of each class in turns. "
    "Evaluations are 5,000 steps apart, so 5,000 is an upper bound.",
    "Update": "An update in ordinary training with `Size` members, beside one of stock DQN.",
    "Growth": "Time and memory with `Size` members, learning from a log.",
    "Loading": "`from_transitions` on logs of `Size` transitions, with the peak that it allocates.",
}


def run(measure: str, task: str, size: int, seed: int) -> dict[str, Any]:
    th.set_num_threads(1)
    started, figures = time.process_time(), MEASURES[measure][0](task, size, seed)
    figures = {name: float(f"{value:.4g}") for name, value in figures.items()}
    return {"key": [measure, task, size, seed], "figures": figures, "seconds": round(time.process_time() - started)}


def stored() -> list[dict[str, Any]]:
    return [json.loads(line) for line in RESULTS.read_text().splitlines()] if RESULTS.exists() else []


def _figure(value: float) -> str:
    return f"{float(f'{value:.3g}'):,g}"


def table(measure: str) -> str:
    """Return the means over the seeds, and the range of the first figure."""
    runs: dict[tuple[Any, ...], dict[str, Any]] = {}
    for record in sorted(stored(), key=lambda record: record["key"]):
        name, task, size, seed = record["key"]
        if name.split("/")[0] == measure:
            runs.setdefault((task, size, seed), {"Task": task, "Size": size}).update(record["figures"])
    rows = pd.DataFrame(runs.values())
    groups, names = rows.groupby(["Task", "Size"]), [*rows][2:]
    lines = [["Task", "Size", "Seeds", *names], ["---"] * (3 + len(names))]
    for (task, size), group in groups:
        cells, first = [_figure(group[name].mean()) for name in names], group[names[0]]
        if measure != "Evaluation" and len(group) > 1:
            cells[0] += f" ({_figure(first.min())} to {_figure(first.max())})"
        lines.append([task, f"{size:,}", str(len(group)), *cells])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def report() -> str:
    done = {record["key"][0] for record in stored()}
    parts = [
        "# CoherentDQN's measures",
        "From `python -m scripts.chains`, on the machines of docs/results.md.",
        "Cells are means over the seeds, with the range in brackets.",
    ]
    parts += [f"## {name}\n\n{caption}\n\n{table(name)}" for name, caption in CAPTIONS.items() if name in done]
    return "\n\n".join(parts) + "\n"


def planned() -> list[list[Any]]:
    return [[name, task, size, seed] for name, (_, cases) in MEASURES.items() for task, size, seeds in cases for seed in seeds]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default="", help="a pattern for 'measure task size seed'")
    parser.add_argument("--jobs", type=int, default=-1)
    args, done = parser.parse_args(), [record["key"] for record in stored()]
    left = [key for key in planned() if key not in done and re.search(args.only, " ".join(map(str, key)))]
    for record in joblib.Parallel(args.jobs, return_as="generator_unordered")(joblib.delayed(run)(*key) for key in left):
        result_files.append(RESULTS, record)
    text = report()
    print(text)
    RESULTS.with_suffix(".md").write_text(text, encoding="utf-8")
