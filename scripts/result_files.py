"""Read and write the JSON-lines files in ``results/``, which hold one run a line."""

import json
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

Result = dict[str, Any]


def append(path: Path, result: Result) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        file.write(json.dumps(result) + "\n")


def grouped(path: Path, *keys: str) -> dict[tuple[Any, ...], list[Result]]:
    """Group the runs by ``keys``, in order of seed. A seed that was run again counts once, with its latest result."""
    groups: dict[tuple[Any, ...], dict[int, Result]] = defaultdict(dict)
    for result in map(json.loads, path.read_text().splitlines()):
        groups[tuple(result[key] for key in keys)][result["seed"]] = result
    return {key: [runs[seed] for seed in sorted(runs)] for key, runs in sorted(groups.items())}


def print_table(header: list[str], rows: Iterable[Iterable[Any]]) -> None:
    """Print a Markdown table."""
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(map(str, row)), "|")
