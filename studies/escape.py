"""Regenerate Tables 1 to 5 and Figures 3, 4 and 6 of the LKTD paper, on the indoor escape task.

python -m studies.escape                          # every run that the results lack, then the tables and the figures
python -m studies.escape --arms tuned --seeds 1 2 --no-figures --out mine.jsonl
python -m studies.escape --quick --out quick.jsonl --figures quick     # a few steps of everything
"""

import argparse
import itertools
import json
import zlib
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from tqdm import tqdm

from sb3_coherent_lktd.compare.stamp import code_stamp
from sb3_coherent_lktd.envs import ESCAPE_ID
from sb3_coherent_lktd.zoo.registration import hyperparams_path
from studies.escape_figures import draw_figures
from studies.escape_runs import ARMS, QUICK, scores, train
from studies.measuring import print_table

TABLES = {
    "mse": "Table 2: MSE of Q",
    "vote_mse": "Tables 1 and 3: MSE of the vote shares",
    "soar": "Tables 1 and 4: sub-optimal action rate",
    "coverage": "Table 5: coverage of the 95% intervals",
    "width": "Width of the 95% intervals",
    "interval_score": "Interval score",
}
#: The order of the paper's columns: north, east, south, west
COLUMNS = [0, 2, 1, 3]
#: The paper's figures for those columns, and their average. The rows are those of ARMS.
PAPER = {
    "mse": [".119 .120 .100 .101 .110", ".113 .113 .096 .096 .105", ".130 .139 .354 .355 .245", ".120 .119 .396 .392 .257"],
    "vote_mse": [".044 .044 .002 .002 .023", ".044 .044 0 0 .022", ".047 .047 0 0 .0235", ".058 .058 0 0 .029"],
    "soar": [".098 .102 .026 .026 .063", ".134 .135 .005 .005 .070", ".493 .495 0 0 .247", ".502 .495 0 0 .248"],
    "coverage": [
        ".935 .928 .972 .968 .951",
        ".883 .883 .887 .884 .884",
        ".635 .634 .314 .316 .475",
        ".263 .263 .109 .108 .186",
    ],
}


def fingerprint(arm: str, quick: bool) -> int:
    """Tells whether a stored run had today's settings."""
    entry = yaml.safe_load(hyperparams_path(ARMS[arm].config).read_text())[ESCAPE_ID]
    return zlib.crc32(json.dumps([entry, ARMS[arm].changes, quick], sort_keys=True).encode())


def stored(path: Path, quick: bool, seeds: Sequence[int]) -> dict[str, list[dict[str, Any]]]:
    groups = grouped(path, "arm", "settings") if path.exists() else {}
    return {arm: [run for run in groups.get((arm, fingerprint(arm, quick)), []) if run["seed"] in seeds] for arm in ARMS}


def summarise(runs: dict[str, list[dict[str, Any]]]) -> None:
    """Print each measure's mean over the actions and the runs, and in brackets the paper's figure."""
    rows = []
    for index, (arm, results) in enumerate(runs.items()):
        if results:
            cells = [f"{np.mean([result[metric] for result in results]):.3f}" for metric in TABLES]
            for column, metric in enumerate(TABLES):
                for figures in PAPER.get(metric, [])[index : index + 1]:
                    cells[column] += f" ({float(figures.split()[-1]):g})"
            rows.append([ARMS[arm].title, *cells, f"{np.median([result['effective_size'] for result in results]):.0f}"])
    names = ["MSE of Q", "MSE of the votes", "Sub-optimal actions", "Coverage", "Width", "Interval score", "Effective size"]
    print_table(["Sampler", *names], rows)


def append(path: Path, result: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        file.write(json.dumps(result) + "\n")


def grouped(path: Path, *keys: str) -> dict[tuple[Any, ...], list[dict[str, Any]]]:
    """Group the runs by ``keys``, in order of seed. A seed that was run again counts once, with its latest result."""
    groups: dict[tuple[Any, ...], dict[int, dict[str, Any]]] = defaultdict(dict)
    for result in map(json.loads, path.read_text().splitlines()):
        groups[tuple(result[key] for key in keys)][result["seed"]] = result
    return {key: [runs[seed] for seed in sorted(runs)] for key, runs in sorted(groups.items())}


def report(runs: dict[str, list[dict[str, Any]]]) -> None:
    """Print each table, with the mean over the runs, its standard error, and in brackets the paper's figure."""
    for metric, title in TABLES.items():
        rows = []
        for (arm, results), paper in itertools.zip_longest(runs.items(), PAPER.get(metric, [])):
            if results:
                values = np.array([result[metric] for result in results])[:, COLUMNS]
                values = np.column_stack([values, values.mean(1)])
                errors = values.std(0, ddof=1) / np.sqrt(len(values)) if len(values) > 1 else np.full(5, np.nan)
                theirs = [f" ({float(figure):g})" for figure in paper.split()] if paper else [""] * 5
                cells = [
                    f"{mean:.3f} ± {error:.3f}{text}" for mean, error, text in zip(values.mean(0), errors, theirs, strict=True)
                ]
                rows.append([ARMS[arm].title, len(results), *cells])
        print(f"\n{title}\n")
        print_table(["Sampler", "Runs", "North", "East", "South", "West", "Average"], rows)
    print("\nAll together\n")
    summarise(runs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--arms", nargs="*", choices=ARMS, default=list(ARMS))
    parser.add_argument("--seeds", nargs="+", type=int, default=range(101, 121))
    parser.add_argument("--out", type=Path, default=Path("results/escape.jsonl"))
    parser.add_argument("--figures", type=Path, default=Path("docs/images"), help="the folder for them")
    parser.add_argument("--no-figures", action="store_true")
    parser.add_argument("--quick", action="store_true", help="train for a few steps, on one seed")
    args = parser.parse_args()
    if args.quick and (
        args.out == parser.get_default("out") or not (args.no_figures or args.figures != parser.get_default("figures"))
    ):
        parser.error("--quick needs its own --out and --figures, so that it overwrites no real result")

    changes, seeds = (QUICK, args.seeds[:1]) if args.quick else ({}, args.seeds)
    done = {(arm, result["seed"]) for arm, results in stored(args.out, args.quick, seeds).items() for result in results}
    for arm, seed in tqdm([(arm, seed) for seed in seeds for arm in args.arms if (arm, seed) not in done], desc="Runs"):
        append(
            args.out,
            {
                "arm": arm,
                "seed": seed,
                "code": code_stamp(),
                "settings": fingerprint(arm, args.quick),
                **scores(train(ARMS[arm], seed, changes)),
            },
        )
    report(stored(args.out, args.quick, seeds))
    if not args.no_figures:
        draw_figures(args.figures, seeds[0], changes)


if __name__ == "__main__":
    main()
