"""What a table's columns mean, so that a model can take rows and return actions in the user's own labels and units."""

import dataclasses
import difflib
import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from gymnasium import spaces

from sb3_coherent_lktd.common import checks
from sb3_coherent_lktd.tables import cells, numbers, timeline

#: The length of a category's hash code, in a column that has too many categories for one-hot encoding
CODE_SIZE = 32


class Column(NamedTuple):
    """How one column is encoded. Saved models hold these fields as a list, so a new field must go last and have a default."""

    name: str
    #: The words or numbers that it may hold, or ``None`` if it is continuous
    values: Sequence[Any] | None = None
    #: The least and the greatest value, for a continuous action
    bounds: Sequence[float] | None = None
    #: The number that stands in for an empty cell. With none, such a cell is refused.
    fill: float | None = None
    #: Whether a further feature says that the number is missing
    marks_missing: bool = False
    #: Whether each word is encoded as a hash code of ``CODE_SIZE`` entries of ±1, instead of one-hot
    is_hashed: bool = False
    #: How many rows back in the episode the cell is taken from
    lag: int = 0

    @property
    def has_words(self) -> bool:
        return isinstance((self.values or [0])[0], str)

    @property
    def width(self) -> int:
        """The number of its features."""
        return CODE_SIZE if self.is_hashed else len(self.values) if self.values else 1 + self.marks_missing

    def read(self, table: pd.DataFrame) -> np.ndarray:
        """Return each row's number, or its index in ``values``. An empty cell gives NaN, unless it is one of the values."""
        column = table[self.name]
        if self.values is None:
            return numbers.read(column)
        if self.has_words:
            places, is_empty = cells.places_among(column, self.values), cells.is_empty(column)
        else:
            found = numbers.read(column)
            places, is_empty = pd.Index(self.values).get_indexer(found), np.isnan(found)
        if not (is_known := (places >= 0) | is_empty).all():
            cells.require(
                column, is_known, f"one that the model has seen, such as {nearest(column[~is_known], self.values)!r}"
            )
        return np.where(places >= 0, places, np.nan)

    def encode(self, found: np.ndarray) -> np.ndarray:
        """Return (n, width) features for what :meth:`read` gives."""
        is_missing = np.isnan(found)
        if self.values is None:
            return np.column_stack([np.where(is_missing, self.fill or 0, found), is_missing])[:, : self.width]
        return self._patterns()[np.where(is_missing, -1, found).astype(int)]

    def decode(self, features: np.ndarray) -> np.ndarray:
        if self.values is None:
            return np.where(features[:, -1] > 0, np.nan, features[:, 0]) if self.marks_missing else features[:, 0]
        words = self.named((features @ self._patterns().T).argmax(1)).astype(object)
        words[~features.any(1)] = None
        return words

    def named(self, places: np.ndarray) -> np.ndarray:
        """Return the values at the given indices. "True" and "False" become booleans, since the text "False" is truthy."""
        values = list(self.values or ())
        if self.has_words and {word.casefold() for word in values} <= {"true", "false"}:
            values = [word.casefold() == "true" for word in values]
        return np.take(values, places.astype(int))

    def _patterns(self) -> np.ndarray:
        """Return the features of each value, and then zeros for a missing one."""
        if not self.is_hashed:
            return np.eye(self.width + 1, self.width, dtype=np.float32)
        digests = b"".join(hashlib.blake2b(word.encode(), digest_size=CODE_SIZE // 8).digest() for word in self.values or ())
        signs = 2.0 * np.unpackbits(np.frombuffer(digests, np.uint8)).reshape(-1, CODE_SIZE) - 1
        return np.vstack([signs, np.zeros(CODE_SIZE)]).astype(np.float32)


def nearest(given: Iterable[Any], known: Sequence[Any]) -> Any:
    """Return the known value that is spelled most like the first of the given ones."""
    spelled = {str(item).casefold(): item for item in known}
    return spelled[difflib.get_close_matches(str(next(iter(given), "")).casefold(), spelled, 1, 0)[0]]


def require_columns(table: pd.DataFrame, names: Iterable[str], reason: str = "") -> None:
    for name in names:
        if name not in table:
            hint = f"The nearest is `{nearest([name], [*table])}`" if table.shape[1] else "It has no columns"
            raise ValueError(f"The table has no column `{name}`. {hint}.{reason}")


def shifted(values: np.ndarray, positions: np.ndarray, lag: int, fill: float = np.nan) -> np.ndarray:
    """Return each row's value from ``lag`` rows earlier in its episode, or ``fill`` if its position there is below ``lag``."""
    return np.where((positions >= lag).reshape(-1, *[1] * (values.ndim - 1)), np.roll(values, lag, 0), fill)


def positions_after(starts: np.ndarray) -> np.ndarray:
    """Return how many rows precede each in its episode, given which rows start one."""
    places = np.arange(len(starts))
    return places - np.maximum.accumulate(places * starts)


@dataclass
class Schema:
    """The columns of the observations, in the order of their features, and those of the actions, if they have names."""

    observations: list[Column]
    actions: list[Column]
    #: The columns that say which rows precede a row. They are needed only if an observation has a lag.
    episode: list[str] = field(default_factory=list)
    time: str | None = None
    terminations: str | None = None
    #: What the user said that an empty cell means, by column
    blank: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.observations, self.actions = ([Column(*item) for item in part] for part in (self.observations, self.actions))

    @property
    def observation_space(self) -> spaces.Box:
        return spaces.Box(-np.inf, np.inf, (sum(column.width for column in self.observations),), np.float32)

    @property
    def action_space(self) -> spaces.Space:
        if self.has_ranges and not all(column.values is None for column in self.actions):
            return spaces.Dict([(name, _space_of(values, bounds)) for name, values, bounds, *_ in self.actions])
        if self.has_ranges:
            return spaces.Box(*np.array([column.bounds for column in self.actions], np.float32).T)
        sizes = [len(column.values or ()) for column in self.actions]
        return spaces.Discrete(sizes[0]) if len(sizes) == 1 else spaces.MultiDiscrete(sizes)

    @property
    def has_ranges(self) -> bool:
        return any(column.values is None for column in self.actions)

    @property
    def lags(self) -> dict[str, int]:
        """The greatest lag of each column whose earlier values are part of the observation."""
        return {column.name: column.lag for column in self.observations if column.lag}

    @property
    def labels(self) -> list[str]:
        return [*self.episode, *filter(None, [self.time])]

    def with_lags(self, lags: Mapping[str, int]) -> "Schema":
        """Return a schema whose observations include the given number of lags of each named observation or action."""
        observations = [column for column in self.observations if not column.lag]
        for column in [*observations, *self.actions]:
            fill = float(np.mean(column.bounds)) if column.bounds else column.fill
            earlier = column._replace(fill=fill, marks_missing=True)
            observations += [earlier._replace(lag=lag + 1) for lag in range(lags.get(column.name, 0))]
        return dataclasses.replace(self, observations=observations)

    def with_ranges(self) -> "Schema":
        """Return a schema with a continuous action. If it has none, each numeric action becomes one, over its logged range."""
        if self.has_ranges:
            return self
        if all(column.has_words for column in self.actions):
            raise ValueError(
                f"The action `{self.actions[0].name}` holds words, and a Box has numbers. CoherentDQN takes words."
            )
        ranges = [
            column if column.has_words else Column(column.name, None, [min(column.values or ()), max(column.values or ())])
            for column in self.actions
        ]
        return dataclasses.replace(self, actions=ranges)

    def encode_observations(self, table: pd.DataFrame, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the features of ordered rows, and whether each row has every cell that the training table always had.

        :param positions: How many rows precede each in its episode.
        """
        require_columns(table, [column.name for column in self.observations])
        features, start = np.zeros((len(table), *self.observation_space.shape), np.float32), 0
        is_whole, found = np.ones(len(table), bool), {}
        for column in self.observations:
            if column.name not in found:
                found[column.name] = column.read(table)
            values = shifted(found[column.name], positions, column.lag)
            if column.values is None and column.fill is None:
                cells.require(table[column.name], ~np.isnan(values), "filled in")
            is_whole &= ~np.isnan(values) | (column.marks_missing and not column.lag)
            features[:, start : start + column.width] = column.encode(values)
            start += column.width
        return features, is_whole

    def encode_rows(self, table: pd.DataFrame, marks: numbers.Marks = numbers.USUAL_MARKS) -> tuple[np.ndarray, np.ndarray]:
        """Like :meth:`encode_observations`, but for rows in any order, as a user gives them. The results keep that order."""
        require_columns(table, [column.name for column in self.observations if not column.lag])
        order, starts = np.arange(len(table)), np.ones(len(table), bool)
        if self.lags:
            reason = f" This model looks {max(self.lags.values())} rows back, so give it each episode's recent rows."
            require_columns(table, [*self.lags, *self.episode], reason)
            order, episodes, *_ = timeline.read(table, self.episode, self.time if self.time in table else None, marks)
            starts[1:] = np.diff(episodes) != 0
            if self.terminations in table:
                starts[1:] |= cells.flags(table[self.terminations])[order[:-1]]
        table = with_blanks(table, self.blank)
        amounts = {column.name for column in self.observations if not column.has_words}
        table = replaced(table, {name: numbers.read(table[name], marks) for name in amounts})
        features, is_whole = self.encode_observations(table.iloc[order], positions_after(starts))
        return features[np.argsort(order)], is_whole[np.argsort(order)]

    def without_history(self, features: np.ndarray) -> np.ndarray:
        """Return the features with all lagged columns set to missing, as at the start of an episode.

        :param features: They must begin with the features of the columns that have no lag.
        """
        own = features[:, : sum(column.width for column in self.observations if not column.lag)]
        return np.hstack([own, *(column.encode(np.full(len(own), np.nan)) for column in self.observations if column.lag)])

    def decode_observations(self, features: np.ndarray) -> pd.DataFrame:
        """Decode features into a table of the observation columns, without the lagged ones."""
        parts = np.split(features, np.cumsum([column.width for column in self.observations[:-1]], dtype=int), 1)
        pairs = zip(self.observations, parts, strict=True)
        return pd.DataFrame({column.name: column.decode(part) for column, part in pairs if not column.lag}).infer_objects()

    def encode_actions(self, table: pd.DataFrame) -> np.ndarray:
        require_columns(table, [column.name for column in self.actions])
        found = np.column_stack([column.read(table) for column in self.actions])
        for column, values in zip(self.actions, found.T, strict=True):
            cells.require(table[column.name], ~np.isnan(values), "filled in")
        return found if self.has_ranges else found.astype(int)

    def decode_actions(self, actions: np.ndarray) -> pd.DataFrame:
        pairs = zip(self.actions, actions.reshape(-1, len(self.actions)).T, strict=True)
        return pd.DataFrame({column.name: column.named(part) if column.values else part for column, part in pairs})

    def by_name(self, observation: Any) -> Any:
        """Encode a DataFrame, or one row of it. Anything else is taken to be encoded already."""
        if isinstance(observation, pd.Series | dict):
            return self.by_name(pd.DataFrame([observation]))[0]
        if isinstance(observation, pd.DataFrame):
            return self.encode_rows(cells.tidied(observation))[0]
        return observation

    def actions_by_name(self, actions: Any) -> np.ndarray:
        """Encode the actions that a user's function returns. A word may also be given as its index among the sorted words."""
        names = [column.name for column in self.actions]
        if not isinstance(actions, pd.DataFrame | dict):
            array = np.asarray(actions)
            is_wordy = all(column.has_words and not any(map(str.isdigit, column.values or ())) for column in self.actions)
            if array.dtype.kind in "iu" and is_wordy:
                return array
            if array.size % len(names):
                checks.refuse("the policy's actions", array.shape, f"one for each of {checks.listed(names)}")
            actions = dict(zip(names, array.reshape(-1, len(names)).T, strict=True))
        return self.encode_actions(cells.tidied(pd.DataFrame(actions)))


def _space_of(values: Sequence[Any] | None, bounds: Any) -> spaces.Space:
    return spaces.Discrete(len(values)) if values else spaces.Box(bounds[0], bounds[1], (1,), np.float32)


def replaced(table: pd.DataFrame, columns: Mapping[str, Any]) -> pd.DataFrame:
    """Return a copy of the table with some columns replaced. ``assign`` would fail on a column named `self`."""
    table = table.copy(deep=False)
    for name, column in columns.items():
        table[name] = column
    return table


def with_blanks(table: pd.DataFrame, meanings: Mapping[str, Any]) -> pd.DataFrame:
    """Fill in the empty cells whose meaning the user has given."""
    known = {name: value for name, value in meanings.items() if name in table and value is not None}
    filled = {
        name: np.where(numbers.is_blank(table[name]), value, table[name].to_numpy(object)) for name, value in known.items()
    }
    return replaced(table, filled)
