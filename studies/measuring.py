"""Run the cases of a study that is no learning curve, and keep their figures in a file that a later run goes on from."""

import argparse
import json
import re
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import joblib
import pandas as pd
import psutil
import torch as th

from sb3_coherent_lktd.compare.stamp import code_stamp

RESULTS = Path(__file__).parents[1] / "results"
#: One dict of figures, or one for each stage of a run
Figures = dict[str, Any] | list[dict[str, Any]]


@dataclass
class Measurement:
    """A case is a function and its keyword arguments. `results/NAME.jsonl` has their figures, and `NAME.md` the report."""

    name: str
    cases: list[tuple[Callable[..., Figures], dict[str, Any]]]
    report: Callable[["Measurement"], str]

    def stored(self) -> list[dict[str, Any]]:
        path = RESULTS / f"{self.name}.jsonl"
        return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []

    def missing(self) -> list[tuple[Callable[..., Figures], dict[str, Any]]]:
        done = [(record["measure"], record["case"]) for record in self.stored()]
        return [(function, case) for function, case in self.cases if (function.__name__, case) not in done]

    def frame(self, measure: Callable[..., Figures]) -> pd.DataFrame:
        """Return a row for each stored stage, in the order of the cases."""
        found = {json.dumps(item["case"]): item["figures"] for item in self.stored() if item["measure"] == measure.__name__}
        cases = [case for function, case in self.cases if function is measure]
        return pd.DataFrame([case | stage for case in cases for stage in found.get(json.dumps(case), [])])

    def main(self, description: str | None) -> None:
        parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
        parser.add_argument("--only", default="", help="a pattern for a measure's name and its arguments")
        parser.add_argument("--jobs", type=int, default=-1)
        args = parser.parse_args()
        left = [pair for pair in self.missing() if re.search(args.only, f"{pair[0].__name__} {pair[1]}")]
        for record in joblib.Parallel(args.jobs, return_as="generator_unordered")(
            joblib.delayed(_run)(*pair) for pair in left
        ):
            with (RESULTS / f"{self.name}.jsonl").open("a") as file:
                file.write(json.dumps(record) + "\n")
        if not self.missing():
            (RESULTS / f"{self.name}.md").write_text(text := self.report(self), encoding="utf-8")
            print(text)


def _run(function: Callable[..., Figures], case: dict[str, Any]) -> dict[str, Any]:
    th.set_num_threads(1)
    started, figures = time.process_time(), function(**case)
    stages = [
        {name: value if isinstance(value, str | int) else float(f"{value:.5g}") for name, value in stage.items()}
        for stage in (figures if isinstance(figures, list) else [figures])
    ]
    record = {"measure": function.__name__, "case": case, "figures": stages}
    return record | {"seconds": round(time.process_time() - started), "code": code_stamp()}


def peak_and_time(job: Callable[[], Any]) -> dict[str, float]:
    """Return a job's processor time, and by how much the process's memory grew at most. torch's is hidden from tracemalloc."""
    process, done = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.02):
            sizes.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    started = time.thread_time()
    job()
    done.set()
    return {"seconds": time.thread_time() - started, "peak MB": (max(sizes) - sizes[0]) / 2**20}


def figure(value: Any) -> str:
    return value if isinstance(value, str) else "" if pd.isna(value) else f"{float(f'{value:.3g}'):,g}"


def table(rows: pd.DataFrame) -> str:
    """Return Markdown, with the index as the first columns."""
    rows = rows.reset_index()
    header = [str(name)[:1].upper() + str(name)[1:] for name in rows]
    return _markdown(header, (map(figure, row) for row in rows.itertuples(index=False)))


def print_table(header: list[str], rows: Iterable[Iterable[Any]]) -> None:
    print(_markdown(header, rows))


def _markdown(header: list[str], rows: Iterable[Iterable[Any]]) -> str:
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (header, ["---"] * len(header), *rows))
