"""Learn a policy from a table of past decisions, and write a report on its gain.

python -m sb3_coherent_lktd.improve plant.csv --actions valve --rewards profit --observations load --episode batch --out advice
"""

import argparse
import functools
import inspect
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sb3_coherent_lktd import CoherentDDPG, CoherentDQN, read_log
from sb3_coherent_lktd.common import checks, saving
from sb3_coherent_lktd.tables.improvement import improve
from sb3_coherent_lktd.tables.report import Report, figure


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m sb3_coherent_lktd.improve", description=__doc__.partition("\n")[0])
    parser.add_argument("table", type=Path, help="a CSV, an Excel or a Parquet file, with a row for each decision")
    for name, meaning in [
        ("actions", "what was decided"),
        ("rewards", "what each decision earned"),
        ("costs", "what each decision cost"),
        ("observations", "what was known before it, and nothing that was filled in afterwards"),
        ("episode", "which rows belong together (default: all)"),
    ]:
        parser.add_argument(
            f"--{name}", nargs="+", action="extend", metavar="COLUMN", required=name == "actions", help=meaning
        )
    parser.add_argument("--time", metavar="COLUMN", help="the order of an episode's rows (default: the table's)")
    parser.add_argument("--terminations", metavar="COLUMN", help="whether the episode really ends with this row")
    parser.add_argument("--last-row", choices=["ends", "continues"], help="whether episodes really end with their last rows")
    parser.add_argument(
        "--blank", nargs="+", action="extend", metavar="COLUMN=VALUE", help="what an empty cell means (no value: not recorded)"
    )
    parser.add_argument(
        "--gamma", default="0.95", help="the discount for a step of mean length (default: 0.95, about 20 steps ahead)"
    )
    parser.add_argument("--seed", default="0")
    parser.add_argument(
        "--out", type=Path, required=True, metavar="FOLDER", help="for policy.zip, report.html and result.json"
    )
    return parser


def _meanings(pairs: Sequence[str]) -> dict[str, str | None]:
    for pair in pairs:
        if "=" not in pair:
            checks.refuse("--blank", pair, "a column and a value, as in dose=0")
    return {name: value or None for name, _, value in (pair.rpartition("=") for pair in pairs)}


def _run(args: argparse.Namespace) -> None:
    gamma, seed = checks.fraction("--gamma", args.gamma), checks.whole("--seed", args.seed)
    roles = {name: getattr(args, name) for name in inspect.signature(read_log).parameters}
    roles["blank"] = _meanings(args.blank or ())
    log = read_log(**roles)
    if gamma == 1 and not log.terminations.any():
        checks.refuse("--gamma", gamma, "below 1, as no episode in the table really ends")
    print(f"Read {len(log):,} decisions. The observations are {checks.listed(item.name for item in log.schema.observations)}")
    args.out.mkdir(parents=True, exist_ok=True)
    cls = CoherentDDPG if log.schema.has_ranges else CoherentDQN
    result = improve(
        functools.partial(cls.from_transitions, gamma=gamma, seed=seed),
        log,
        gamma,
        seed,
        lambda stage: print(stage, flush=True),
    )
    # The policy is saved first, so that it is kept even if the report fails.
    result.model.save(args.out / "policy.zip")
    figures = result.figures()
    _write(args.out / "result.json", json.dumps(figures, indent=2, ensure_ascii=False) + "\n")
    earned, spent = (" plus ".join(names or ()) for names in (args.rewards, args.costs))
    outcome = f"{earned} less {spent}" if earned and spent else earned or f"{spent} saved"
    _write(args.out / "report.html", Report(result).html(args.table.name, outcome))
    print(_verdict(figures))
    print(f"Wrote policy.zip, report.html and result.json to {args.out}. {cls.__name__}.load opens the policy.")


def _write(path: Path, text: str) -> None:
    with saving.replacing(path, path.suffix[1:]) as file:
        file.write(text.encode())


def _verdict(figures: dict[str, Any]) -> str:
    if figures["gain"] is None:
        return " ".join(["No gain is shown.", *(check["reason"] for check in figures["checks"] if not check["passed"])])
    mean, lower, upper = (figure(number, "+").replace("−", "-") for number in figures["gain"].values())
    return f"{'A' if figures['gain_is_shown'] else 'No'} gain is shown: {mean} for each {figures['per']} ({lower} to {upper})"


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        _run(_parser().parse_args(arguments))
    except (ValueError, OSError, ImportError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
