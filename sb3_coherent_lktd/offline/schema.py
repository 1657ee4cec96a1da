"""What a table's columns mean, so that a model takes rows, and gives actions, in its user's own words and units."""

import difflib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from gymnasium import spaces

from sb3_coherent_lktd.common import checks
from sb3_coherent_lktd.offline import cells


class Column(NamedTuple):
    name: str
    #: The texts or numbers that it may hold. With none it holds any number.
    values: Sequence[Any] | None = None
    #: The least and the greatest, for an action that is any number
    bounds: Sequence[float] | None = None

    def read(self, table: pd.DataFrame) -> np.ndarray:
        """Return each row's number, or else the place of its value."""
        column = table[self.name]
        if self.values is None:
            return cells.numbers(column).to_numpy(float)
        found = cells.texts(column) if isinstance(self.values[0], str) else cells.numbers(column)
        places = pd.Index(self.values).get_indexer(found)
        cells.require(column, places >= 0, f"one that the model has seen, such as {nearest(found[places < 0], self.values)!r}")
        return places


def nearest(given: Iterable[Any], known: Sequence[Any]) -> Any:
    """Return the known value that is spelled most like the first of some."""
    spelled = {str(item).casefold(): item for item in known}
    return spelled[difflib.get_close_matches(str(next(iter(given), "")).casefold(), spelled, 1, 0)[0]]


def require_columns(table: pd.DataFrame, names: Iterable[str]) -> None:
    for name in names:
        if name not in table:
            hint = f"The nearest is `{nearest([name], [*table])}`" if table.shape[1] else "It has no columns"
            raise ValueError(f"The table has no column `{name}`. {hint}.")


@dataclass
class Schema:
    """The columns of the observations, in the order of their features, and those of the actions, if they have names."""

    observations: list[Column]
    actions: list[Column]

    def __post_init__(self) -> None:
        self.observations, self.actions = ([Column(*item) for item in part] for part in (self.observations, self.actions))

    @property
    def observation_space(self) -> spaces.Box:
        """A text column has a flag for each of its values."""
        return spaces.Box(-np.inf, np.inf, (sum(len(column.values or [0]) for column in self.observations),), np.float32)

    @property
    def action_space(self) -> spaces.Space:
        if self.actions[0].values is None:
            return spaces.Box(*np.array([column.bounds for column in self.actions], np.float32).T)
        sizes = [len(column.values or ()) for column in self.actions]
        return spaces.Discrete(sizes[0]) if len(sizes) == 1 else spaces.MultiDiscrete(sizes)

    def with_ranges(self) -> "Schema":
        """Return the schema with each action a range, from its least number to its greatest."""
        for name, values, _ in self.actions:
            if values and isinstance(values[0], str):
                raise ValueError(f"The action `{name}` holds words, and a Box has numbers. CoherentDQN takes words.")
        return Schema(
            self.observations,
            [Column(name, None, bounds or [min(values or ()), max(values or ())]) for name, values, bounds in self.actions],
        )

    def encode_observations(self, table: pd.DataFrame) -> np.ndarray:
        require_columns(table, [column.name for column in self.observations])
        features, start = np.zeros((len(table), *self.observation_space.shape), np.float32), 0
        for column in self.observations:
            if column.values is None:
                features[:, start] = column.read(table)
            else:
                features[np.arange(len(table)), start + column.read(table)] = 1
            start += len(column.values or [0])
        return features

    def decode_observations(self, features: np.ndarray) -> pd.DataFrame:
        parts = np.split(features, np.cumsum([len(column.values or [0]) for column in self.observations[:-1]], dtype=int), 1)
        pairs = zip(self.observations, parts, strict=True)
        return pd.DataFrame(
            {name: np.take(values, part.argmax(1)) if values else part[:, 0] for (name, values, _), part in pairs}
        )

    def encode_actions(self, table: pd.DataFrame) -> np.ndarray:
        require_columns(table, [column.name for column in self.actions])
        return np.column_stack([column.read(table) for column in self.actions])

    def decode_actions(self, actions: np.ndarray) -> pd.DataFrame:
        pairs = zip(self.actions, actions.reshape(-1, len(self.actions)).T, strict=True)
        return pd.DataFrame({name: np.take(values, part) if values else part for (name, values, _), part in pairs})

    def by_name(self, observation: Any) -> Any:
        """Encode a DataFrame, or one row of it. Anything else is taken to be encoded already."""
        if isinstance(observation, pd.Series | dict):
            return self.by_name(pd.DataFrame([observation]))[0]
        if isinstance(observation, pd.DataFrame):
            return self.encode_observations(cells.tidied(observation))
        return observation

    def actions_by_name(self, actions: Any) -> np.ndarray:
        """Encode what a user's function returns. Where an action is a word, its place among the sorted words serves too."""
        names = [column.name for column in self.actions]
        if not isinstance(actions, pd.DataFrame | dict):
            array = np.asarray(actions)
            if array.dtype.kind in "iu" and all(isinstance((column.values or [0])[0], str) for column in self.actions):
                return array
            if array.size % len(names):
                checks.refuse("the policy's actions", array.shape, f"one for each of {checks.listed(names)}")
            actions = dict(zip(names, array.reshape(-1, len(names)).T, strict=True))
        return self.encode_actions(cells.tidied(pd.DataFrame(actions)))
