"""A table of past decisions as transitions."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from sb3_coherent_lktd.common import checks
from sb3_coherent_lktd.offline import cells
from sb3_coherent_lktd.offline.schema import Column, Schema, require_columns
from sb3_coherent_lktd.offline.table_files import Table, read_table

#: Most values of an action that are choices, and not a range: of whole numbers, and of others
MAX_WHOLE_CHOICES, MAX_CHOICES = 50, 12
#: Most words in one column
MAX_CATEGORIES = 1000

Names = str | Sequence[str]


@dataclass
class Log:
    """What :func:`read_log` returns. It is taken wherever ``data`` is."""

    #: The rows in order. A transition leads from one of ``rows`` to the next, or is a real end.
    table: pd.DataFrame
    schema: Schema
    rows: np.ndarray
    #: One for each transition: its reward, whether it is a real end, and the number of its episode
    rewards: np.ndarray
    terminations: np.ndarray
    episodes: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    def at(self, index: np.ndarray) -> "Log":
        """Return some of the transitions."""
        names = "rows", "rewards", "terminations", "episodes"
        return dataclasses.replace(self, **{name: getattr(self, name)[index] for name in names})

    def arrays(self, schema: Schema | None = None) -> dict[str, np.ndarray]:
        """Return the transitions as numbers, by the log's own schema or by a model's."""
        schema = schema or self.schema
        observations = schema.encode_observations(self.table)
        goes_on = np.append((np.diff(self.episodes) == 0) & (np.diff(self.rows) == 1), False)
        return {
            "observations": observations[self.rows],
            "actions": (schema if schema.actions else self.schema).encode_actions(self.table.iloc[self.rows]),
            "rewards": self.rewards,
            "next_observations": observations[self.rows + ~self.terminations],
            "terminations": self.terminations,
            "truncations": ~goes_on & ~self.terminations,
        }


def read_log(
    table: Table,
    *,
    actions: Names,
    rewards: Names | None = None,
    costs: Names | None = None,
    observations: Names | None = None,
    episode: Names | None = None,
    time: str | None = None,
    terminations: str | None = None,
) -> Log:
    """Read a table with a row for each decision. A row's next observation is the next row of its episode.

    :param table: A DataFrame, or the path of a CSV or a Parquet file. The other arguments are names of its columns.
    :param actions: Words, or numbers with few values, are choices. Numbers with many values are a range.
    :param rewards: A row's reward is the sum of these, less that of ``costs``.
    :param observations: What was known before the decision. By default every other column.
    :param episode: With none, the table is one long episode.
    :param time: With none, the rows are in order.
    :param terminations: Whether the episode really ends with this row. Otherwise a last row's outcome is unknown, and it
        serves only as a next observation.
    """
    given = dict(actions=actions, rewards=rewards, costs=costs, episode=episode, time=time, terminations=terminations)
    roles = {role: _listed(names) for role, names in (given | {"observations": observations}).items()}
    if not roles["actions"] or not roles["rewards"] + roles["costs"]:
        raise ValueError("Name the columns of the `actions`, and of the `rewards` or the `costs`.")
    frame = read_table(table, named := [name for names in roles.values() for name in names])
    require_columns(frame, named)
    _check_roles(roles)
    if observations is None:
        roles["observations"] = [name for name in frame if name not in named]
    if not len(frame):
        raise ValueError("The table has no rows.")

    frame, episodes = _in_order(frame, roles["episode"], roles["time"])
    ends = np.any([np.zeros(len(frame)), *(cells.flags(frame[name]) for name in roles["terminations"])], 0)
    starts = np.append(True, (np.diff(episodes) != 0) | ends[:-1])
    if not len(rows := np.flatnonzero(np.append(~starts[1:], False) | ends)):
        raise ValueError(
            "No episode has a second row, so no outcome is known. If rows end their episodes, name `terminations`."
        )
    decisions = frame.iloc[rows]
    signed = [(1, name) for name in roles["rewards"]] + [(-1, name) for name in roles["costs"]]
    paid = np.sum([sign * cells.numbers(decisions[name]).to_numpy() for sign, name in signed], 0)
    if not roles["observations"]:
        raise ValueError("The table has no column left for the observations. If nothing was known, add one that is constant.")
    schema = Schema([_observation(frame[name]) for name in roles["observations"]], _actions(decisions[roles["actions"]]))
    return Log(frame, schema, rows, paid, ends[rows], starts.cumsum()[rows])


def _listed(names: Any) -> list[str]:
    return [] if names is None else [str(name).strip() for name in (names if pd.api.types.is_list_like(names) else [names])]


def _check_roles(roles: dict[str, list[str]]) -> None:
    """An observation that holds the row's own action or reward would know the future."""
    seen: dict[str, str] = {}
    for role in "actions", "rewards", "costs", "terminations", "observations":
        for name in roles[role]:
            if name in seen:
                raise ValueError(f"The column `{name}` is among the `{seen[name]}` and among the `{role}`. Name it once.")
            seen[name] = role


def _in_order(frame: pd.DataFrame, episode: list[str], time: list[str]) -> tuple[pd.DataFrame, np.ndarray]:
    """Return the rows by episode and time, and the numbers of their episodes."""
    keys = [cells.texts(frame[name]).to_numpy() for name in episode]
    episodes = frame.groupby(keys).ngroup().to_numpy() if keys else np.zeros(len(frame), int)
    moments = [pd.factorize(cells.times(frame[name]), sort=True)[0] for name in time]
    order = np.lexsort([*moments[::-1], episodes])
    if moments:
        is_new = np.append(True, np.diff(np.stack([episodes, *moments])[:, order]).any(0))
        cells.require(frame[time[0]].iloc[order], is_new, "the only one with that time in its `episode`")
    return frame.iloc[order], episodes[order]


def _observation(column: pd.Series) -> Column:
    if not cells.holds_numbers(column):
        return _categories(column)
    cells.numbers(column)
    return Column(str(column.name))


def _categories(column: pd.Series) -> Column:
    words = cells.texts(column)
    distinct = words.drop_duplicates()
    if len(distinct) > min(MAX_CATEGORIES, max(len(words) // 4, 20)) or pd.api.types.is_datetime64_any_dtype(column):
        raise ValueError(
            f"The column `{column.name}` has {len(distinct):,} different texts, such as {distinct.iloc[0]!r}, which is "
            "too many for categories. Remove any unit from its numbers, name it as `time` or `episode`, or leave it out of "
            "`observations`."
        )
    is_variant = distinct.str.normalize("NFKC").str.casefold().str.rstrip(".").duplicated()
    cells.require(distinct, ~is_variant, "spelled with the same capitals and marks as in the other rows")
    return Column(str(column.name), sorted(distinct))


def _actions(table: pd.DataFrame) -> list[Column]:
    words = {name: _categories(table[name]) for name in table if not cells.holds_numbers(table[name])}
    values = {name: np.unique(cells.numbers(table[name])) for name in table if name not in words}
    is_whole = {name: (found == found.round()).all() for name, found in values.items()}
    ranges = [name for name, found in values.items() if len(found) > (MAX_WHOLE_CHOICES if is_whole[name] else MAX_CHOICES)]
    if not ranges:
        listed = {name: (found.astype(int) if is_whole[name] else found).tolist() for name, found in values.items()}
        return [words.get(name) or Column(name, listed[name]) for name in table]
    if choices := [name for name in table if name in words or len(values[name]) < 3]:
        raise ValueError(
            f"The actions {checks.listed(ranges)} are ranges and {checks.listed(choices)} choices, and a policy has one kind. "
            f"Round the first to {MAX_CHOICES} values or fewer, or make the second observations."
        )
    return [Column(name, None, found[[0, -1]].tolist()) for name, found in values.items()]
