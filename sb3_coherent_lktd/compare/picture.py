"""A study's learning curves."""

import warnings
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from matplotlib import font_manager
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from sb3_coherent_lktd.compare.report import Curves
from sb3_coherent_lktd.compare.study import Study

TITLES = "Training", "Evaluation", "Best evaluation so far"


def draw(study: Study, curves: dict[tuple[str, str], Curves], path: Path) -> None:
    """Plot as in the LKTD paper's Figure 5: the median (solid), the mean (dashed) and the middle 98% of the seeds."""
    plt.switch_backend("agg")
    with plt.rc_context({"font.family": _fonts("".join(study.arms))}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # `_fonts` has already warned of missing glyphs.
        rows = len(study.environments)
        size = 12, 2.4 * rows + 1
        figure, axes = plt.subplots(rows, 3, figsize=size, sharey="row", squeeze=False, layout="constrained")
        for row, env in zip(axes, study.environments, strict=True):
            for index, arm in enumerate(study.arms):
                _draw_arm(row, curves[arm, env], f"C{index}")
            row[0].set_ylabel(env)
        for top, bottom, title in zip(axes[0], axes[-1], TITLES, strict=True):
            top.set_title(title)
            bottom.set_xlabel("Thousands of steps")
        arms = [Line2D([], [], color=f"C{index}") for index in range(len(study.arms))]
        figure.legend(arms, [" " + arm.replace("$", r"\$") for arm in study.arms], loc="outside upper center", ncols=4)
        key = [Line2D([], [], color="grey"), Line2D([], [], color="grey", linestyle="--"), Patch(color="grey", alpha=0.2)]
        figure.legend(key, ["Median", "Mean", "Middle 98% of the seeds"], loc="outside lower center", ncols=3, frameon=False)
        figure.savefig(path, dpi=90)
        plt.close(figure)


def _draw_arm(row: np.ndarray, cell: Curves, colour: str) -> None:
    steps, best = cell.steps / 1000, np.maximum.accumulate(cell.evaluation, 1)
    for ax, rewards in zip(row, (cell.training, cell.evaluation, best), strict=True):
        low, median, high = np.quantile(rewards, [0.01, 0.5, 0.99], axis=0)
        ax.fill_between(steps, low, high, alpha=0.12, linewidth=0, color=colour)
        ax.plot(steps, rewards.mean(0), linestyle="--", linewidth=0.9, color=colour)
        ax.plot(steps, median, marker="o" if len(median) == 1 else "", color=colour)


def _fonts(text: str) -> list[str]:
    """Return the default font, and the installed ones that have the characters which it lacks."""
    default = font_manager.get_font(font_manager.findfont(font_manager.FontProperties()))
    names, missing = [default.family_name], {*map(ord, "".join(text.split()))} - default.get_charmap().keys()
    for font in font_manager.fontManager.ttflist:
        # Skip Matplotlib's Last Resort font, which covers every character but draws only a placeholder box.
        if missing and "Last Resort" not in font.name:
            found = missing & font_manager.get_font(font.fname).get_charmap().keys()
            names, missing = names + [font.name] * bool(found), missing - found
    if missing:
        characters = "".join(map(chr, sorted(missing)))
        warnings.warn(
            f"No font has {characters}, so the legend shows boxes. Install one, such as Noto Sans CJK.", stacklevel=3
        )
    return names
