"""A study's tables and its picture, from the records alone."""

import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import matplotlib.pyplot as plt
import numpy as np
from rliable import library, metrics

from comparison.records import Record
from comparison.study import Run, Study

RESAMPLES = 2000


class Curves(NamedTuple):
    """One arm on one environment. The rewards are (seeds, evaluations)."""

    steps: np.ndarray
    training: np.ndarray
    evaluation: np.ndarray
    continuity_costs: list[float]
    failed: int


def gather(study: Study, pairs: list[tuple[Run, Record | None]]) -> tuple[list[int], dict[tuple[str, str], Curves]]:
    """Return the seeds that have ended in every arm and environment, and their curves by (arm, environment).

    A failed run stays in, with the environment's lowest evaluation throughout.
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
        # On-policy runs go on to the end of a rollout. Evaluations beyond the planned steps would favour them.
        steps = min((record["steps"] for record in good), key=len, default=planned)[: len(planned)]
        training, evaluation = (
            np.array([record.get(name, [lowest[env]] * len(steps))[: len(steps)] for _, record in runs], dtype=float)
            for name in ("training", "evaluation")
        )
        costs = [record["continuity_cost"] for record in good if record["continuity_cost"] is not None]
        curves[arm, env] = Curves(np.array(steps), training, evaluation, costs, len(runs) - len(good))
    return [seed for seed in study.seeds if seed not in unfinished], curves


def draw(study: Study, curves: dict[tuple[str, str], Curves], path: Path) -> None:
    """The LKTD paper's Figure 5: the median (solid), the mean (dashed) and the middle 98% of the seeds."""
    plt.switch_backend("agg")
    rows = len(study.environments)
    figure, axes = plt.subplots(rows, 3, figsize=(12, 2.7 * rows + 0.6), sharey="row", squeeze=False, layout="constrained")
    for row, env in zip(axes, study.environments, strict=True):
        lines = []
        for index, arm in enumerate(study.arms):
            cell, style = curves[arm, env], {"color": f"C{index}"}
            for ax, rewards in zip(
                row, (cell.training, cell.evaluation, np.maximum.accumulate(cell.evaluation, 1)), strict=True
            ):
                low, median, high = np.quantile(rewards, [0.01, 0.5, 0.99], axis=0)
                ax.fill_between(cell.steps, low, high, alpha=0.12, linewidth=0, **style)
                ax.plot(cell.steps, rewards.mean(0), linestyle="--", linewidth=0.9, **style)
                (line,) = ax.plot(cell.steps, median, marker="o" if len(median) == 1 else "", **style)
                ax.ticklabel_format(axis="x", scilimits=(0, 4))
            lines.append(line)
        row[0].set_ylabel(env)
    for top, bottom, title in zip(axes[0], axes[-1], ("Training", "Evaluation", "Best evaluation so far"), strict=True):
        top.set_title(title)
        bottom.set_xlabel("Steps")
    figure.legend(lines, [" " + arm.replace("$", r"\$") for arm in study.arms], loc="outside upper center", ncols=4)
    figure.savefig(path, dpi=90)
    plt.close(figure)


def tables(study: Study, curves: dict[tuple[str, str], Curves]) -> str:
    """Return Markdown. A run's score is its mean evaluation, and intervals are rliable's 95% bootstrap ones."""
    np.random.seed(0)  # rliable draws from NumPy's global generator.
    rows = []
    for env, scale in study.environments.items():
        for arm in study.arms:
            cell = curves[arm, env]
            scores, best, last = cell.evaluation.mean(1), cell.evaluation.max(1), cell.evaluation[:, -1]
            figures = [f"{value:.4g}" for value in (scores.min(), np.median(best), np.median(last))]
            cost = f"{np.mean(cell.continuity_costs):.3g}" if cell.continuity_costs else ""
            mean, share = _interval(scores[:, None], metrics.aggregate_mean, ".4g"), ""
            if scale and study.baseline not in (None, arm):
                gains = tuple(curves[name, env].evaluation.mean(1, keepdims=True) - scale[0] for name in (arm, study.baseline))
                share = _interval(gains, lambda own, base: own.mean() / base.mean(), ".2f")
            rows.append([env, arm, mean, *figures, share, cost, cell.failed])
    header = ["Task", "Arm", "Mean over the run", "Worst seed", "Median best", "Median last"]
    header += [f"Share of {study.baseline}'s gain", "Continuity cost", "Failed"]
    columns = [index for index in range(len(header)) if index < 6 or any(row[index] for row in rows)]
    each = _table([[row[index] for index in columns] for row in (header, *rows)])

    normalized, rows = normalized_scores(study, curves), []
    for arm, scores in normalized.items():
        pair = normalized[study.focus], scores
        improvement = _interval(pair, _improvement, ".2f") if arm != study.focus else ""
        rows.append([arm, _interval(scores, metrics.aggregate_iqm, ".2f"), improvement])
    return f"{each}\n\n" + _table([["Arm", "Interquartile mean", f"Probability that {study.focus} is better"], *rows])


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


def _interval(scores: object, statistic: object, style: str) -> str:
    points, intervals = library.get_interval_estimates(
        {"": scores}, lambda *parts: np.array([statistic(*parts)]), reps=RESAMPLES
    )
    return f"{points[''][0]:{style}} ({intervals[''][0, 0]:{style}} to {intervals[''][1, 0]:{style}})"


def _table(rows: list[list[object]]) -> str:
    header, *body = ([text(cell) for cell in row] for row in rows)
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *body))


def text(value: object) -> str:
    """Escape what Markdown would read as markup."""
    return re.sub(r"[\\`*<>\[\]|&$~]|(?<!\w)_|_(?!\w)", r"\\\g<0>", " ".join(str(value).split()))
