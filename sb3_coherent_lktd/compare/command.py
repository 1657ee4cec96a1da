"""Train each configuration ("arm") of a study on its environments and seeds through the Zoo, and write a report.

python -m sb3_coherent_lktd.compare --env Hopper-v5 --algo ppo    # the stock class against ours, with no study file
python -m sb3_coherent_lktd.compare study.yml                     # run what is missing, then report
python -m sb3_coherent_lktd.compare study.yml --ray-address auto  # on a Ray cluster
python -m sb3_coherent_lktd.compare study.yml --report            # from the stored curves, with no training
"""

import argparse
import importlib.util
import sys
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote

from tqdm import tqdm

from sb3_coherent_lktd.common import checks

if TYPE_CHECKING:
    from sb3_coherent_lktd.compare.study import Study


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m sb3_coherent_lktd.compare", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("study", type=Path, nargs="?")
    pair = parser.add_argument_group("with no study file")
    pair.add_argument("--env")
    pair.add_argument("--algo", help="the stock algorithm: a2c, ddpg, dqn, ppo, sac, td3 or tqc, or else lktd_dqn")
    pair.add_argument("--steps", type=float, help="of each run. By default those of the Zoo's entry, up to 100,000")
    pair.add_argument("--seeds", help="1-5 by default")
    where, only = parser.add_mutually_exclusive_group(), parser.add_mutually_exclusive_group()
    where.add_argument("--jobs", type=int, default=-1, help="runs at a time. By default one for each core")
    where.add_argument("--ray-address", help="of a running cluster")
    only.add_argument("--check", action="store_true", help="only check the study, and say what is left to run")
    only.add_argument("--report", action="store_true", help="only write the report")
    parser.add_argument("--arms", nargs="+", help="run and report only these")
    parser.add_argument("--retry-failed", action="store_true", help="run the failed runs again")
    parser.add_argument("--results", type=Path, default=Path("results/studies"), help="the folder for curves and reports")
    parser.add_argument("--logs", type=Path, default=Path("logs"), help="the folder for the Zoo's logs")
    args = parser.parse_args()
    given = [each for each in (args.env, args.algo, args.steps, args.seeds) if each is not None]
    if (args.study and given) or not (args.study or (args.env and args.algo)):
        parser.error("give either a study file, or --env and --algo")
    if args.jobs == 0:
        parser.error("--jobs must not be 0")
    for module, extra in [("joblib", "bench"), ("rliable", "bench"), *([("ray", "ray")] if args.ray_address else [])]:
        if importlib.util.find_spec(module) is None:
            parser.error(f"{module} is missing. Install the extra: pip install 'sb3-coherent-lktd[{extra}]'")
    return args


def train(args: argparse.Namespace, study: "Study", curves: Path) -> None:
    from sb3_coherent_lktd.compare import records, running

    pairs = records.read(curves, study)
    left = [run for run, record in pairs if record is None or (args.retry_failed and record["status"] == "failed")]
    print(f"{len(left)} of {len(pairs)} runs are left.", file=sys.stderr)
    if args.check or not left:
        return
    for folder in (args.results, args.logs):  # Fail now, and not after a run, if a folder cannot be created.
        folder.mkdir(parents=True, exist_ok=True)
    outcomes = running.on_ray(left, args.ray_address) if args.ray_address else running.locally(left, args.jobs)
    with tqdm(total=sum(run.hyperparams["n_timesteps"] for run in left), unit=" steps", unit_scale=True, smoothing=0) as bar:
        for done, (run, result, files) in enumerate(outcomes, start=1):
            records.write(curves, args.logs / study.name, run, result, files)
            if result["status"] == "failed":
                bar.write(f"Failed: {run.arm} on {run.env}, seed {run.seed}: {result['error']}", file=sys.stderr)
            bar.set_description(f"{done} of {len(left)} runs", refresh=False)
            bar.update(run.hyperparams["n_timesteps"])


def write_report(study: "Study", curves: Path, with_verdict: bool = False) -> int:
    """Write the Markdown and the picture beside the curves, and return how many runs have failed."""
    from sb3_coherent_lktd.compare import pair, picture, records, report

    pairs = records.read(curves, study)
    seeds, cells = report.gather(study, pairs)
    if not seeds:
        raise ValueError(f"{curves} has no seed that has ended in every arm and environment, under today's settings.")
    parts = [f"# {report.text(study.name)}", f"{len(seeds)} of {len(study.seeds)} seeds: {', '.join(map(str, seeds))}."]
    parts += [report.summary(study, cells), report.tables(study, cells), f"![Learning curves]({quote(study.name)}.png)"]
    parts += filter(None, ["\n".join(report.notes(study, pairs))])
    picture.draw(study, cells, curves.with_suffix(".png"))
    curves.with_suffix(".md").write_text("\n\n".join(parts) + "\n", encoding="utf-8")
    print(*parts, f"The picture is {curves.with_suffix('.png')}.", sep="\n\n")
    failed = sum(record["status"] == "failed" for _, record in pairs if record)
    if with_verdict and not failed and len(study.arms) == 2:
        (env,) = study.environments
        print(pair.verdict(env, {arm: cells[arm, env].evaluation.mean(1) for arm in study.arms}))
    return failed


def main() -> None:
    args = parse_arguments()
    # Import these after parsing the arguments, because the parser says what to install if a dependency is missing.
    from sb3_coherent_lktd.compare import pair
    from sb3_coherent_lktd.compare.study import load

    try:
        steps = checks.optional(checks.count)("--steps", args.steps)
        path = args.study or pair.write_study(args.results, args.env, args.algo, steps, args.seeds or "1-5")
        study = load(path, build_models=not args.report)
        study = study.only(args.arms or study.arms)
        curves = args.results / f"{study.name}.jsonl"
        if not args.report:
            train(args, study, curves)
        if not args.check and (failed := write_report(study, curves, with_verdict=not args.study)):
            sys.exit(f"Failed runs: {failed}. Those that ran here left their output in {args.logs / study.name / '.failed'}.")
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        print("Stopped. The same command goes on from here.", file=sys.stderr)
        sys.exit(130)
