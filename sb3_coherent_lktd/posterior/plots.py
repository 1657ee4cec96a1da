"""Pictures of an ensemble. Each function takes a model with ``predict_q``, or a ``QEnsembleCallback``, and returns a figure.

The maps cover two coordinates of a Box observation, and hold the others at those of ``observation``. Of a Box action they
vary the entry ``action_dimension``, and hold the others at the policy's own.
"""

from collections.abc import Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import seaborn as sns
from gymnasium import spaces
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle
from numpy.typing import ArrayLike
from stable_baselines3 import DDPG

from sb3_coherent_lktd.common import checks
from sb3_coherent_lktd.posterior.continuous import ActionSweep
from sb3_coherent_lktd.posterior.predictor import Observation
from sb3_coherent_lktd.posterior.summary import QPosterior

Bounds = tuple[tuple[float, float], tuple[float, float]]
Predictor = Any  # a model or a callback with `predict_q`, or an `ActionSweep`

#: How many values of a Box action are plotted: side by side like discrete actions, and along a curve
_FEW, _MANY = 5, 101


def plot_q_curve(
    model: DDPG,
    observation: Observation,
    action_dimension: int = 0,
    *,
    level: float = 0.95,
    raw: bool = False,
    ax: Axes | None = None,
) -> Figure:
    """Plot the Q-value and its interval along one entry of a Box action, at one observation."""
    sweep = ActionSweep(model, action_dimension, _MANY)
    q = _at_one(sweep, observation, level=level, raw=raw)
    ax = ax or plt.subplots(figsize=(5, 3.2), layout="constrained")[1]
    ax.plot(sweep.values, q.mean.ravel(), label="Mean")
    ax.fill_between(sweep.values, q.lower.ravel(), q.upper.ravel(), alpha=0.25, label=f"{100 * q.level:g}% interval")
    ax.axvline(
        sweep.own_actions(observation, raw)[0, action_dimension], color="C1", linestyle="--", label="The policy's action"
    )
    ax.set(xlabel=f"action[{action_dimension}]", ylabel="Q-value")
    ax.legend()
    return _figure(ax)


def plot_q_densities(
    model: Predictor,
    observation: Observation,
    action_names: Sequence[str] | None = None,
    *,
    action_dimension: int = 0,
    raw: bool = False,
    ax: Axes | None = None,
) -> Figure:
    """Plot the density of each action's Q-value at one observation. The legend has the vote shares."""
    model, action_names = _discrete(model, action_names, action_dimension)
    q = _at_one(model, observation, raw=raw)
    ax = ax or plt.subplots(figsize=(5, 3.2), layout="constrained")[1]
    columns = q.samples.reshape(len(q.samples), -1).T
    for index, (name, values, share) in enumerate(
        zip(_names(action_names, len(columns)), columns, q.votes.ravel(), strict=True)
    ):
        style: dict[str, Any] = {"label": f"{name}: {share:.0%}", "color": f"C{index}"}
        if np.ptp(values) > 0:
            sns.kdeplot(x=values, fill=True, ax=ax, **style)
        else:
            ax.axvline(values[0], **style)
    ax.set(xlabel="Q-value", ylabel="Density")
    ax.legend(title="Votes")
    return _figure(ax)


def plot_vote_map(
    model: Predictor, action_names: Sequence[str] | None = None, *, cells: int = 10, action_dimension: int = 0, **grid: Any
) -> Figure:
    """Plot each action's share of the votes (eq. 22), and hatch the cells in which the replay buffer has no data.

    :param grid: The other arguments of :func:`predict_grid`.
    """
    model, action_names = _discrete(model, action_names, action_dimension)
    (q, bounds), coordinates = predict_grid(model, cells, **grid), grid.get("coordinates", (0, 1))
    figure = plt.figure(figsize=(2.5 * q.votes.shape[1] + 1, 2.9), layout="constrained")
    panels = draw_shares(figure, q.votes.reshape(cells, cells, -1), bounds, action_names, coordinates)
    buffer, normalizer = model._owner.replay_buffer, model._owner.get_vec_normalize_env()
    if buffer is None or buffer.size() == 0:  # A loaded model has none of its data.
        return figure
    visits = buffer.observations[: buffer.size()].reshape(buffer.size() * buffer.n_envs, -1)
    if normalizer and grid.get("raw") is False:
        visits = normalizer.normalize_obs(visits)
    counts, xs, ys = np.histogram2d(visits[:, coordinates[0]], visits[:, coordinates[1]], cells, np.sort(bounds))
    style: dict[str, Any] = {"fill": False, "hatch": "////", "edgecolor": "darkgrey", "linewidth": 0}
    for ax in panels:
        for column, row in np.argwhere(counts == 0):
            ax.add_patch(Rectangle((xs[column], ys[row]), xs[1] - xs[0], ys[1] - ys[0], **style))
    if not counts.all():
        figure.legend([Patch(**style)], ["No data in the replay buffer"], loc="outside lower center", frameon=False)
    return figure


def plot_value_surface(model: Predictor, *, cells: int = 20, ax: Axes | None = None, **grid: Any) -> Figure:
    """Plot the mean over the members of max Q, or of Q at an actor's action, coloured by its standard deviation.

    :param ax: With ``projection="3d"``.
    :param grid: The other arguments of :func:`predict_grid`.
    """
    q, bounds = predict_grid(model, cells, **grid)
    values = q.samples.reshape(len(q.samples), cells, cells, -1).max(-1)
    axes: Any = ax or plt.figure(figsize=(5.5, 4), layout="constrained").add_subplot(projection="3d")
    colours = plt.cm.ScalarMappable(plt.Normalize(0, values.std(0).max() or 1), "viridis")
    axes.plot_surface(*_centres(bounds, cells), values.mean(0), facecolors=colours.to_rgba(values.std(0)), shade=False)
    first, second = grid.get("coordinates", (0, 1))
    axes.set(xlabel=f"obs[{first}]", ylabel=f"obs[{second}]", zlabel="Value")
    axes.yaxis.labelpad, axes.zaxis.labelpad = 16, 10  # Their tick labels stick out sideways.
    axes.locator_params(nbins=3, prune="lower")  # The two lowest ticks would meet in the near corner.
    axes.view_init(elev=25, azim=-115)
    axes.set_box_aspect(None, zoom=0.85)  # Layout engines leave no room for the labels of a 3D plot.
    axes.figure.colorbar(colours, ax=axes, shrink=0.6, label="Standard deviation")
    return _figure(axes)


def predict_grid(
    model: Predictor,
    cells: int,
    *,
    coordinates: tuple[int, int] = (0, 1),
    bounds: Bounds | None = None,
    observation: ArrayLike | None = None,
    raw: bool | None = None,
) -> tuple[QPosterior, Bounds]:
    """Call ``predict_q`` at the centres of a square grid, row by row, and return the result with the grid's bounds.

    :param coordinates: The two entries of the observation that vary.
    :param bounds: (low, high) for each of the two. By default those of the space.
    :param observation: The values of the other entries. By default 0.
    :param raw: Whether these values are unnormalized, so that the model's ``VecNormalize`` is applied to them. That is the
        default if it has one.
    """
    space, cells = model._owner.observation_space, checks.count("cells", cells)
    if not isinstance(space, spaces.Box) or len(space.shape) != 1 or space.shape[0] < 2:
        checks.refuse("observation_space", space, "a Box of vectors with two entries or more, for a map")
    if len(coordinates) != 2 or len({*coordinates} & {*range(space.shape[0])}) != 2:
        checks.refuse("coordinates", coordinates, f"two different indices below {space.shape[0]}")
    limits = np.array([(space.low[index], space.high[index]) for index in coordinates] if bounds is None else bounds, float)
    if limits.shape != (2, 2) or not (np.abs(limits) < 1e30).all():
        checks.refuse("bounds", limits.tolist(), "two finite (low, high) pairs. Pass them if the space has none")
    bounds = (limits[0, 0], limits[0, 1]), (limits[1, 0], limits[1, 1])
    points = np.zeros((cells**2, *space.shape)) + (0 if observation is None else np.asarray(observation))
    points[:, list(coordinates)] = np.stack(_centres(bounds, cells), axis=-1).reshape(-1, 2)
    return model.predict_q(points, raw=model._owner.get_vec_normalize_env() is not None if raw is None else raw), bounds


def draw_shares(
    figure: Any,
    shares: np.ndarray,
    bounds: Bounds,
    action_names: Sequence[str] | None = None,
    coordinates: tuple[int, int] = (0, 1),
) -> Sequence[Axes]:
    """Draw shares of shape (rows, columns, actions) into a figure or a subfigure, and return each action's panel."""
    panels = figure.subplots(1, shares.shape[-1], sharey=True, squeeze=False)[0]
    for ax, name, share in zip(panels, _names(action_names, len(panels)), np.moveaxis(shares, -1, 0), strict=True):
        image = ax.imshow(share, origin="lower", extent=(*bounds[0], *bounds[1]), vmin=0, vmax=1, aspect="auto")
        ax.set(title=name, xlabel=f"obs[{coordinates[0]}]")
        ax.locator_params(nbins=3)
    panels[0].set_ylabel(f"obs[{coordinates[1]}]")
    figure.colorbar(image, ax=panels, label="Share of the votes")
    return panels


def _discrete(model: Predictor, names: Sequence[str] | None, dimension: int) -> tuple[Predictor, Sequence[str] | None]:
    if not isinstance(model, DDPG):
        return model, names
    sweep = ActionSweep(model, dimension, len(names) if names else _FEW)
    return sweep, names or [f"action[{dimension}] = {value:g}" for value in sweep.values]


def _at_one(model: Predictor, observation: Observation, **kwargs: Any) -> QPosterior:
    q = model.predict_q(observation, **kwargs)
    if q.mean.size != q.mean.shape[-1]:
        raise ValueError(f"`observation` must be a single one, but got a batch of {len(q.mean)}.")
    return q


def _centres(bounds: Bounds, cells: int) -> Sequence[np.ndarray]:
    return np.meshgrid(*(low + (high - low) * (np.arange(cells) + 0.5) / cells for low, high in bounds))


def _names(names: Sequence[str] | None, count: int) -> list[str]:
    if names is not None and len(names) != count:
        checks.refuse("action_names", names, f"{count} names")
    # Matplotlib reads text between dollar signs as a formula, and leaves a label that starts with "_" out of a legend.
    texts = [str(name).replace("$", r"\$") for name in names or (f"Action {index}" for index in range(count))]
    return [f" {text}" if text.startswith("_") else text for text in texts]


def _figure(ax: Axes) -> Figure:
    figure = ax.get_figure(root=True)
    assert figure is not None
    return figure
