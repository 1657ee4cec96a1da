"""A study's tables and notes, from the records alone."""

import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from rliable import library, metrics

from sb3_coherent_lktd.compare.records import Record
from sb3_coherent_lktd.compare.study import Run, Study

RESAMPLES = 2000
#: With fewer seeds than this, a bootstrap interval is unreliable and is not shown.
FEWEST_SEEDS = 5


class Curves(NamedTuple):
    """One arm on one environment. The rewards are (seeds, evaluations)."""

    steps: np.ndarray
    training: np.ndarray
    evaluation: np.ndarray
    continuity_costs: list[float]
    failed: int


def gather(study: Study, pairs: list[tuple[Run, Record | None]]) -> tuple[list[int], dict[tuple[str, str], Curves]]:
    """Return the seeds that have ended in every arm and environment, and their curves by (arm, environment).

    A failed run is included, and scored at every step with the environment's lowest evaluation.
    """
    unfinished = {run.seed for run, record in pairs if record is None}
    cells, lowest = defaultdict(list), {env: scale[0] if scale else np.inf for env, scale in study.environments.items()}
    for run, record in pairs:
        if record and run.seed not in unfinished:
            cells[run.arm, run.env].append((run, record))
            lowest[run.env] = min([lowest[run.env], *record.get("evaluation", [])])
    curves = {}
    for (arm, env), runs in cells.items():
        if lowest[env] == np.inf:
            raise ValueError(f"Every run on {env} has failed, so there is nothing to report. The first: {runs[0][1]['error']}")
        good, first = [record for _, record in runs if record["status"] == "finished"], runs[0][0]
        planned = np.arange(first.eval_freq, first.hyperparams["n_timesteps"] + 1, first.eval_freq)
        # On-policy runs continue to the end of a rollout. Drop evaluations past the planned steps, which would favour them.
        steps = [*max((record["steps"] for record in good), key=len, default=[])][: len(planned)]
        steps += [*planned[len(steps) :]]
        training, evaluation = (
            np.array([_held(record.get(name, [lowest[env]]), len(steps)) for _, record in runs], dtype=float)
            for name in ("training", "evaluation")
        )
        costs = [record["continuity_cost"] for record in good if record["continuity_cost"] is not None]
        curves[arm, env] = Curves(np.array(steps), training, evaluation, costs, len(runs) - len(good))
    return [seed for seed in study.seeds if seed not in unfinished], curves


def _held(curve: list, length: int) -> list:
    """Cut or pad a curve to ``length``. A run that stopped early is padded with its last value."""
    return (curve + curve[-1:] * length)[:length]


def summary(study: Study, curves: dict[tuple[str, str], Curves]) -> str:
    """Return one Markdown table. A run's score is its mean evaluation, and intervals are rliable's 95% bootstrap ones."""
    others = [arm for arm in study.arms if study.baseline not in (None, arm)]
    rows = [["Task", *study.arms, *(f"{arm}'s gain over {study.baseline}'s" for arm in others)]]
    for env, scale in study.environments.items():
        scores = {arm: curves[arm, env].evaluation.mean(1, keepdims=True) for arm in study.arms}
        rows.append([env, *(_interval(scores[arm], metrics.aggregate_mean, number) for arm in study.arms)])
        if scale and study.baseline:
            gains = [(scores[arm] - scale[0], scores[study.baseline] - scale[0]) for arm in others]
            rows[-1] += [_interval(pair, lambda own, base: own.mean() / base.mean()) for pair in gains]
    if len(study.environments) > 1:
        means = [_interval(each, metrics.aggregate_iqm) for each in normalized_scores(study, curves).values()]
        rows.append(["Interquartile mean", *means, *[""] * len(others)])
    is_wide = len(study.arms) > 2 and not others
    return _table([[*row] for row in zip(["Arm", *rows[0][1:]], *rows[1:], strict=True)] if is_wide else rows)


def tables(study: Study, curves: dict[tuple[str, str], Curves]) -> str:
    """Return the Markdown tables for each task and arm, and for each arm."""
    rows = [["Task", "Arm", "Mean over the run", "Worst seed", "Median best", "Median last", "Continuity cost", "Failed"]]
    any_failed = any(cell.failed for cell in curves.values())
    for env in study.environments:
        for arm in study.arms:
            cell = curves[arm, env]
            scores, best, last = cell.evaluation.mean(1), cell.evaluation.max(1), cell.evaluation[:, -1]
            figures = [_interval(scores[:, None], metrics.aggregate_mean, number)]
            figures += map(number, (scores.min(), np.median(best), np.median(last)))
            cost = f"{np.mean(cell.continuity_costs):.3g}" if cell.continuity_costs else ""
            rows.append([env, arm, *figures, cost, str(cell.failed) if any_failed else ""])

    normalized = normalized_scores(study, curves)
    overall = [["Arm", "Interquartile mean", f"Probability that {study.focus} is better"]]
    for arm, scores in normalized.items():
        improvement = _interval((normalized[study.focus], scores), _improvement) if arm != study.focus else ""
        overall.append([arm, _interval(scores, metrics.aggregate_iqm), improvement])
    return f"{_table(rows)}\n\n{_table(overall)}"


def notes(study: Study, pairs: list[tuple[Run, Record | None]]) -> list[str]:
    """Return a Markdown line for each fallback on a ``default`` entry, each warning and each failure."""
    lines = [
        f"{file} has no entry for {env}, so {arm} has its default one."
        for (arm, env), file in study.fallbacks.items()
        if arm in study.arms
    ]
    for run, record in pairs:
        lines += [f"{run.arm} on {run.env} warns: {warning}" for warning in (record or {}).get("warnings", [])]
        if record and 0 < len(record.get("steps", [])) < run.hyperparams["n_timesteps"] // run.eval_freq:
            lines.append(f"{run.arm} on {run.env} stopped early on seed {run.seed}, and keeps its last evaluation.")
        if record and record["status"] == "failed":
            failed = f"{run.arm} on {run.env} failed on seed {run.seed}, which counts as the task's lowest evaluation"
            lines.append(f"{failed}: {record['error']}")
    return [f"- {text(line)}" for line in dict.fromkeys(lines)]


def normalized_scores(study: Study, curves: dict[tuple[str, str], Curves]) -> dict[str, np.ndarray]:
    """Return (seeds, environments) for each arm. With no scale given, 0 and 1 are the study's extreme evaluations."""
    columns = defaultdict(list)
    for env, scale in study.environments.items():
        everything = np.concatenate([curves[arm, env].evaluation.ravel() for arm in study.arms])
        low, high = scale or (everything.min(), everything.max())
        if study.baseline:
            high = curves[study.baseline, env].evaluation.mean()
            if high <= low:
                raise ValueError(
                    f"The baseline gains nothing on {env}: it scores {high:.4g}, and the scale starts at {low:g}."
                )
        for arm in study.arms:
            columns[arm].append((curves[arm, env].evaluation.mean(1) - low) / (high - low or 1))
    return {arm: np.stack(scores, axis=1) for arm, scores in columns.items()}


def _improvement(first: np.ndarray, second: np.ndarray) -> float:
    """rliable's ``probability_of_improvement``, without the significance test that it runs for every resample."""
    return float((np.sign(first[:, None] - second[None]).mean() + 1) / 2)


def number(value: float) -> str:
    """Format a number with four significant digits, or its whole integer part if that is longer, and no exponent."""
    if abs(value) >= 1000:
        return f"{value:,.0f}"
    return np.format_float_positional(value + 0.0, precision=4, fractional=False, trim="-")


def _interval(scores: Any, statistic: Callable[..., Any], style: Callable[[float], str] = "{:.2f}".format) -> str:
    """Return a statistic of (seeds, environments) scores, or of a pair of them, and its interval."""
    parts = scores if isinstance(scores, tuple) else (scores,)
    if len(parts[0]) < FEWEST_SEEDS:
        return style(statistic(*parts))
    np.random.seed(0)  # rliable uses NumPy's global generator. Seed it so that a statistic has one interval in all tables.
    _, intervals = library.get_interval_estimates({"": scores}, lambda *each: np.array([statistic(*each)]), reps=RESAMPLES)
    return f"{style(statistic(*parts))} ({style(intervals[''][0, 0])} to {style(intervals[''][1, 0])})"


def _table(rows: list[list[str]]) -> str:
    """Return a Markdown table whose header is the first row. Empty columns are left out."""
    columns = [[*map(text, column)] for column in zip(*rows, strict=True) if any(column[1:])]
    header, *body = zip(*columns, strict=True)
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *body))


def text(value: object) -> str:
    """Escape what Markdown would read as markup."""
    return re.sub(r"[\\`*<>\[\]|&$~]|(?<!\w)_|_(?!\w)", r"\\\g<0>", " ".join(str(value).split()))
