"""Convert between the actions of a Dict, a Tuple or an integer Box, and the one array that networks and buffers take.

An action has continuous components, which the code calls *numbers*, and discrete components, which it calls *choices*. The
values that a discrete component can take are its *options*. The entries of an integer Box count as numbers.

An action's *columns* are its components side by side, in the order of the space and in the task's own units. Its *flat* form
is what a replay buffer holds. If all components are discrete, that is the index of each one's option. Otherwise all of it is
in [-1, 1]: a continuous component is scaled, and a discrete one has an entry for each option, which is 1 for the chosen option
and -1 for the others.
"""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
from gymnasium import spaces

from sb3_coherent_lktd.common import checks, choices

_ALLOWED = "a Box with finite bounds that differ, a Discrete, MultiDiscrete or MultiBinary, or a Dict or a Tuple of those"
#: How far a continuous action may lie outside its bounds, as a share of its range, to allow for rounding
_ROUNDING = 1e-4


def codec_for(space: spaces.Space) -> "ActionCodec | None":
    """Return the codec of an action space, or ``None`` if the space is flat already."""
    is_whole = isinstance(space, spaces.Box) and np.dtype(space.dtype).kind != "f"
    return ActionCodec(space) if is_whole or isinstance(space, spaces.Dict | spaces.Tuple) else None


def flat_space(space: spaces.Space) -> spaces.Space:
    return codec.flat_space if (codec := codec_for(space)) else space


def option_counts(space: spaces.Space) -> list[int]:
    """Return the number of options of each discrete component of any action space. Action masks concatenate these options."""
    if codec := codec_for(space):
        return codec.sizes
    return [] if isinstance(space, spaces.Box) else choices.choice_sizes(space)


def _leaves(space: spaces.Space, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from _leaves(part, (*path, key))
    else:
        yield path, space


def _limits(space: Any) -> np.ndarray:
    """Return (columns, 4): each column's minimum and maximum, whether it is discrete, and whether it holds integers."""
    parts: tuple[Any, ...]
    if isinstance(space, spaces.Box) and space.is_bounded() and (space.low < space.high).all():
        parts = space.low, space.high, False, np.dtype(space.dtype).kind != "f"
    elif isinstance(space, spaces.MultiBinary):
        parts = np.zeros(space.shape), 1, True, True
    elif isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        parts = space.start, space.start + (space.n if isinstance(space, spaces.Discrete) else space.nvec) - 1, True, True
    else:
        checks.refuse("action_space", space, _ALLOWED)
    return np.stack(np.broadcast_arrays(*parts), -1).reshape(-1, 4).astype(float)


class ActionCodec:
    def __init__(self, space: spaces.Space) -> None:
        self.space, self.leaves = space, [*_leaves(space)]
        if not self.leaves:
            checks.refuse("action_space", space, _ALLOWED)
        limits = [_limits(leaf) for _, leaf in self.leaves]
        self.spans = choices.spans([*map(len, limits)])
        self.low, self.high, is_choice, is_whole = np.concatenate(limits).T
        self.is_choice, self.is_whole = is_choice > 0, is_whole > 0
        widths = np.where(self.is_choice, self.high - self.low + 1, 1).astype(int)
        #: The number of options of each discrete component
        self.sizes: list[int] = widths[self.is_choice].tolist()
        self.has_numbers = not self.is_choice.all()
        #: The indices of the continuous components and of the options, in a flat action that has both
        self.number_places, self.option_places = (np.flatnonzero(np.repeat(self.is_choice == it, widths)) for it in (0, 1))
        self._starts = widths.cumsum() - widths

    @functools.cached_property
    def flat_space(self) -> spaces.Space:
        if self.has_numbers:
            return spaces.Box(-1, 1, (len(self.number_places) + len(self.option_places),), np.float32)
        return spaces.MultiDiscrete(self.sizes) if len(self.sizes) > 1 else spaces.Discrete(self.sizes[0])

    def encode(self, actions: Any, name: str = "actions") -> np.ndarray:
        """Convert actions, in any form that :meth:`read` takes, to (n, flat)."""
        columns = self.read(actions, name)[0]
        offsets = columns - self.low
        if not self.has_numbers:
            return offsets.astype(np.int64)
        flat = np.full((len(columns), len(self.number_places) + len(self.option_places)), -1, np.float32)
        shares = offsets[:, ~self.is_choice] / (self.high - self.low)[~self.is_choice]
        flat[:, self.number_places] = (2 * shares - 1).clip(-1, 1)
        np.put_along_axis(flat, (self._starts + offsets.astype(int))[:, self.is_choice], 1, 1)
        return flat

    def columns(self, flat: np.ndarray) -> np.ndarray:
        """Convert (n, flat) to (n, columns)."""
        flat = np.reshape(flat, (len(flat), -1))
        if not self.has_numbers:
            return flat + self.low
        columns = self.low + (flat[:, self._starts].astype(float) + 1) / 2 * (self.high - self.low)
        for column, size in zip(np.flatnonzero(self.is_choice), self.sizes, strict=True):
            columns[:, column] = self.low[column] + flat[:, self._starts[column] :][:, :size].argmax(1)
        return np.where(self.is_whole, columns.round(), columns).clip(self.low, self.high)

    def chosen(self, flat: np.ndarray) -> np.ndarray:
        """Return the index of each discrete component's chosen option, (n, choices), for (n, flat) actions."""
        return (self.columns(flat) - self.low)[:, self.is_choice].astype(np.int64)

    def decode(self, flat: np.ndarray, is_batch: bool = True) -> Any:
        """Convert flat actions to the task's own. A batch of Dicts or Tuples is an object array, which a ``VecEnv`` takes."""
        columns = self.columns(flat if is_batch else np.asarray(flat)[None])
        parts = [
            columns[:, span].reshape(-1, *leaf.shape).astype(leaf.dtype)
            for span, (_, leaf) in zip(self.spans, self.leaves, strict=True)
        ]
        if isinstance(self.space, spaces.Box):
            return parts[0] if is_batch else parts[0][0, ...]
        actions = np.empty(len(columns), object)
        for row in range(len(columns)):
            actions[row] = _assemble(self.space, iter([part[row, ...] for part in parts]))
        return actions if is_batch else actions[0]

    def read(self, actions: Any, name: str = "actions", clip: bool = False) -> tuple[np.ndarray, bool]:
        """Return (n, columns), and whether a batch was given. An action outside the space raises a ``ValueError``.

        :param actions: One action, a list of them, a dict or a tuple with an array for each part, or their columns.
        :param clip: Whether to clip continuous components to their bounds first.
        """
        try:
            columns, is_batch = self._read(actions)
        except (KeyError, IndexError, TypeError, ValueError) as error:
            raise ValueError(f"`{name}` must hold actions of {self.space}, but they do not fit it: {error!r}.") from None
        columns = np.where(self.is_choice, columns, columns.clip(self.low, self.high)) if clip else columns
        slack = np.where(self.is_choice, 0, _ROUNDING * (self.high - self.low))
        is_valid = (self.low - slack <= columns) & (columns <= self.high + slack) & ((columns % 1 == 0) | ~self.is_choice)
        if not (rows := is_valid.all(1)).all():
            row = int(rows.argmin())
            raise ValueError(f"`{name}` must be in {self.space}, but row {row} is {columns[row].tolist()}.")
        return columns, is_batch

    def _read(self, actions: Any) -> tuple[np.ndarray, bool]:
        is_numeric = isinstance(actions, np.ndarray) and actions.dtype != object
        if is_numeric or not isinstance(self.space, spaces.Dict | spaces.Tuple):
            array = np.asarray(actions, float)
            is_batch = array.size != len(self.low) or array.ndim > len((1,) if self.space.shape is None else self.space.shape)
            return array.reshape(len(array) if is_batch else 1, len(self.low)), is_batch
        is_rows, parts = not isinstance(actions, Mapping | pd.DataFrame | tuple), []
        for path, _ in self.leaves:
            parts.append(np.array([_at(row, path) for row in actions] if is_rows else _at(actions, path), float))
        size, shape = self.spans[0].stop, self.leaves[0][1].shape
        is_batch = is_rows or parts[0].size != size or parts[0].ndim > len(shape)
        count = len(parts[0]) if is_batch else 1
        pairs = zip(parts, self.spans, strict=True)
        return np.concatenate([part.reshape(count, span.stop - span.start) for part, span in pairs], 1), is_batch


def _at(action: Any, path: tuple[Any, ...]) -> Any:
    return functools.reduce(lambda part, key: part[key], path, action)


def _assemble(space: spaces.Space, parts: Iterator[np.ndarray]) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _assemble(item, parts) for key, item in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_assemble(item, parts) for item in space)
    return next(parts)[()] if isinstance(space, spaces.Discrete) else next(parts)
