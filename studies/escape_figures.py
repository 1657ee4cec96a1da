"""Figures 3, 4 and 6 of the LKTD paper, from one run of each arm."""

import warnings
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.figure import Figure
from tqdm import tqdm

from sb3_coherent_lktd import PosteriorWarning
from sb3_coherent_lktd.envs.escape import ACTION_NAMES
from sb3_coherent_lktd.envs.escape_solution import grid_centres, optimal_probabilities, optimal_q
from sb3_coherent_lktd.posterior.plots import draw_shares, plot_q_densities, plot_value_surface
from studies.escape_runs import ARMS, LINEAR, train

PAPER, ADAM, TUNED = (ARMS[name].title for name in ("paper", "adam1e-3", "tuned"))


def densities(models: dict[str, Any]) -> Figure:
    figure, panels = plt.subplots(2, 2, figsize=(12, 6), sharex="col", layout="constrained")
    for row, title in zip(panels, (PAPER, TUNED), strict=True):
        for ax, state in zip(row, [(0.45, 0.45), (0.45, 0.95)], strict=True):
            plot_q_densities(models[title], np.array(state), ACTION_NAMES, ax=ax)
            for action, value in enumerate(optimal_q(state)):
                ax.axvline(value, color=f"C{action}", linestyle=(3 * (action // 2), (3, 3)))
            ax.set_title(f"{title}, at {state}")
            ax.legend(title="Votes", loc="upper left", bbox_to_anchor=(1, 1))
    figure.legend([plt.Line2D([], [], color="grey", linestyle="--")], ["Q*"], loc="outside lower center", frameon=False)
    return figure


def votes(models: dict[str, Any]) -> Figure:
    centres = grid_centres()
    rows = {"Mean optimal policy": optimal_probabilities(centres)}
    rows |= {title: models[title].predict_q(centres).votes for title in (PAPER, ADAM, TUNED)}
    figure = plt.figure(figsize=(10.5, 10.5), layout="constrained")
    for row, (title, shares) in zip(figure.subfigures(len(rows), 1), rows.items(), strict=True):
        with_goal = np.vstack([shares, np.full(4, np.nan)]).reshape(10, 10, 4)
        draw_shares(row, with_goal, ((0, 1), (0, 1)), ACTION_NAMES)
        row.suptitle(title, fontweight="bold")
    return figure


def surfaces(models: dict[str, Any]) -> Figure:
    figure = plt.figure(figsize=(14, 8), layout="constrained")
    titles = ["Optimal", *(arm.title for arm in LINEAR), PAPER, TUNED]
    for index, title in enumerate(titles, start=1):
        ax = figure.add_subplot(2, 3, index, projection="3d")
        if title in models:
            plot_value_surface(models[title], cells=10, ax=ax)
        else:
            x, y = np.meshgrid(*[(np.arange(10) + 0.5) / 10] * 2)
            ax.plot_surface(x, y, optimal_q(np.stack([x, y], axis=-1)).max(-1), color="lightgrey")
            ax.locator_params(nbins=3, prune="lower")
            ax.view_init(elev=25, azim=-115)
            ax.set_box_aspect(None, zoom=0.85)
        ax.set(title=title, xlabel="x", ylabel="y", zlabel="", zlim=(-8, 0))
    figure.get_layout_engine().set(rect=(0, 0, 0.97, 1))
    return figure


def draw_figures(folder: Path, seed: int, changes: dict[str, Any]) -> None:
    arms = [ARMS["paper"], ARMS["adam1e-3"], ARMS["tuned"], *LINEAR]
    models = {arm.title: train(arm, seed, changes) for arm in tqdm(arms, desc="Runs for the figures")}
    plt.switch_backend("agg")
    folder.mkdir(parents=True, exist_ok=True)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", PosteriorWarning)  # The tables have the effective sizes.
        for draw in (densities, votes, surfaces):
            draw(models).savefig(folder / f"escape-{draw.__name__}.png", dpi=80)
