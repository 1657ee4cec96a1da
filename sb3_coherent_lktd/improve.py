"""From a table of past decisions to a policy, and a report on what it gains.

python -m sb3_coherent_lktd.improve plant.csv --actions valve --rewards profit --observations load --episode batch --out advice
"""

import argparse
import inspect
import sys
from collections.abc import Sequence
from pathlib import Path

from gymnasium import spaces

from sb3_coherent_lktd import CoherentDDPG, CoherentDQN, read_log
from sb3_coherent_lktd.common import checks, saving
from sb3_coherent_lktd.offline.improvement import improve
from sb3_coherent_lktd.offline.report import Report, figure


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
    parser.add_argument("--gamma", default="0.95", help="the discount for each step (default: 0.95, about 20 steps ahead)")
    parser.add_argument("--seed", default="0")
    parser.add_argument("--out", type=Path, required=True, metavar="FOLDER", help="for policy.zip and report.html")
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
    cls = CoherentDDPG if isinstance(log.schema.action_space, spaces.Box) else CoherentDQN
    result = improve(cls, log, gamma, seed, lambda stage: print(stage, flush=True))
    earned, spent = (" plus ".join(names or ()) for names in (args.rewards, args.costs))
    page = Report(result).html(args.table.name, f"{earned} less {spent}" if earned and spent else earned or f"{spent} saved")
    result.model.save(args.out / "policy.zip")
    with saving.replacing(args.out / "report.html", "html") as file:
        file.write(page.encode())
    gain = result.value.gain
    assert gain is not None
    mean, lower, upper = (figure(number / gain.horizon, "+") for number in (gain.mean, gain.lower, gain.upper))
    print(
        f"{'A gain' if gain.lower > 0 else 'No gain'} is shown: {mean} for each decision ({lower} to {upper})".replace(
            "−", "-"
        )
    )
    print(f"Wrote {args.out / 'report.html'} and {args.out / 'policy.zip'}, which {cls.__name__}.load opens")


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        _run(_parser().parse_args(arguments))
    except (ValueError, OSError, ImportError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
