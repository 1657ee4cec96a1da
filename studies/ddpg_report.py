"""Set the stored runs of studies/coherent_ddpg.yml beside SAC's published returns, and write results/ddpg.md and ddpg.png.

python -m studies.ddpg_report   # in a clone
"""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from scipy import stats

from sb3_coherent_lktd.compare import records, report
from sb3_coherent_lktd.compare.study import load

ROOT = Path(__file__).parents[1]
#: Mean returns at 50,000 and 100,000 steps, from the result files that the authors of SimbaV2 and of XQC publish
SAC = {"Hopper-v5": (530, 1103), "HalfCheetah-v5": (4212, 6156), "Walker2d-v5": (384, 690), "Ant-v5": (448, 747)}
#: The same at 50,000 steps, with 20 updates for each step
REDQ = {"Hopper-v5": 2485, "HalfCheetah-v5": 6477, "Walker2d-v5": 1341, "Ant-v5": 1921}
#: A run is steady if its last evaluation is this share of its best, or more.
STEADY = 0.7


def curves() -> dict[str, report.Curves]:
    study = load(ROOT / "studies/coherent_ddpg.yml", build_models=False)
    _, found = report.gather(study, records.read(ROOT / "results/studies/coherent_ddpg.jsonl", study))
    return {task: found["CoherentDDPG", task] for task in SAC}


def table() -> str:
    names = "Task", "Ours", "SAC, published", "REDQ, published", "Ours over SAC", "Steady runs", "Steps to SAC's 100,000"
    rows, ratios = [[*names], ["---"] * len(names)], []
    for task, cell in curves().items():
        last, (early, late) = cell.evaluation[:, -1], SAC[task]
        ratios.append((REDQ[task] / early, last.mean() / early))
        steady = np.count_nonzero(last >= STEADY * cell.evaluation.max(1))
        reached = cell.steps[cell.evaluation.mean(0) >= late]
        ours = f"{last.mean():,.0f} ({last.min():,.0f} to {last.max():,.0f})"
        steps = f"{reached[0]:,}" if len(reached) else f"over {cell.steps[-1]:,}"
        rows.append([task, ours, f"{early:,}", f"{REDQ[task]:,}", f"{ratios[-1][1]:.2f}", f"{steady} of {len(last)}", steps])
    redq, ours = stats.gmean(ratios)
    rows.append(["Geometric mean over SAC", f"{ours:.2f}", "1", f"{redq:.2f}", "", "", ""])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def text() -> str:
    method = (
        "From `python -m studies.ddpg_report`. "
        "Ours is the last evaluation at 50,000 steps: the mean of the seeds, and their range. "
        f"A run is steady if that is {STEADY} of its best or more. "
        "The last column is where our mean first reaches SAC's published return at 100,000 steps."
    )
    return f"# CoherentDDPG beside published returns\n\n{method}\n\n{table()}\n"


def picture() -> Figure:
    figure = Figure((11, 2.9), layout="constrained")
    for ax, (task, cell) in zip(figure.subplots(1, len(SAC)), curves().items(), strict=True):
        steps, runs = cell.steps / 1000, cell.evaluation
        ax.fill_between(steps, runs.min(0), runs.max(0), alpha=0.2, linewidth=0)
        ax.plot(steps, runs.mean(0), label=f"CoherentDDPG: mean and range of {len(runs)} seeds")
        ax.plot(steps[-1], SAC[task][0], "o", color="C1", label="SAC at 50,000 steps, published")
        ax.axhline(SAC[task][1], color="C1", linestyle="--", linewidth=1, label="SAC at 100,000 steps, published")
        ax.set(title=task, xlabel="Thousands of steps", xlim=(0, None), ylim=(min(runs.min(), 0), None))
    figure.axes[0].set_ylabel("Return")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    return figure


if __name__ == "__main__":
    (ROOT / "results/ddpg.md").write_text(text(), encoding="utf-8")
    picture().savefig(ROOT / "results/ddpg.png", dpi=90)
    print(text())
