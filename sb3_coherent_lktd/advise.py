"""Write a policy's advice beside each row of a table.

python -m sb3_coherent_lktd.advise policy.zip today.xlsx --out advice.csv
"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from sb3_coherent_lktd import CoherentDDPG, CoherentDQN
from sb3_coherent_lktd.common import checks, saving
from sb3_coherent_lktd.tables import advice, writing
from sb3_coherent_lktd.tables.model import TableModel
from sb3_coherent_lktd.tables.schema import Schema


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m sb3_coherent_lktd.advise", description=__doc__.partition("\n")[0])
    parser.add_argument("policy", type=Path, help="the policy.zip of `improve`, or any model that learned from a table")
    parser.add_argument("table", type=Path, help="a CSV, an Excel or a Parquet file, with the observations' columns")
    parser.add_argument("--level", default="0.95", help="the probability in each value's interval (default: 0.95)")
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help="a .csv or an .xlsx file")
    return parser


def _load(path: Path) -> TableModel:
    saved = saving.read_header(path).get("schema")
    if not saved or not saved["actions"]:
        raise ValueError(f"{path} is not a model that learned from a table. `python -m sb3_coherent_lktd.improve` makes one.")
    has_ranges = any(column.values is None for column in Schema(**saved).actions)
    return CoherentDDPG.load(path) if has_ranges else CoherentDQN.load(path)


def _run(args: argparse.Namespace) -> None:
    level = checks.between(0, 1)("--level", args.level)
    if args.out.suffix.lower() not in writing.SUFFIXES:
        checks.refuse("--out", str(args.out), "the name of a .csv or an .xlsx file")
    if args.out.exists() and args.out.samefile(args.table):
        checks.refuse("--out", str(args.out), "another file than the table, which it would replace")
    sheet, advised = advice.read_and_advise(_load(args.policy), args.table, level)
    table = sheet.frame.reset_index(drop=True)
    for name, column in advised.items():
        while name in table:
            name = f"advised_{name}"
        # Going through the text keeps a float32's 0.3 from becoming 0.30000001192092896.
        table[name] = column.astype(str).astype(float) if column.dtype == "float32" else column
    args.out.parent.mkdir(parents=True, exist_ok=True)
    writing.write_table(table, args.out)
    print(
        f"Wrote {args.out}, with advice for {len(table):,} rows. The log has rows like {advised.iloc[:, -2].sum():,} of them."
    )


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        _run(_parser().parse_args(arguments))
    except (ValueError, OSError, ImportError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
