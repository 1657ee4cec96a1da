"""``read_log``: convert each column by its role, and find the decisions whose outcome is known."""

import shlex
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
import pandas as pd
from scipy import special

from sb3_coherent_lktd.common import checks
from sb3_coherent_lktd.tables import cells, kinds, numbers, timeline
from sb3_coherent_lktd.tables.files import Table, read_table
from sb3_coherent_lktd.tables.log import Log
from sb3_coherent_lktd.tables.schema import Schema, positions_after, replaced, require_columns, with_blanks

Names = str | Sequence[str]

#: If more than this share of an action or reward column is empty, the blanks probably stand for a value, so the user must say
#: what they mean.
MAX_EMPTY = 0.05
#: The rewards of the episodes' last rows count as unusual if the probability that so many fall outside the other rewards'
#: range is below this.
_UNLIKELY = 1e-4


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
    last_row: str | None = None,
    blank: Mapping[str, Any] | None = None,
) -> Log:
    """Read a table with a row for each decision. A row's next observation is the next row of its episode.

    :param table: A DataFrame, or the path of a CSV, an Excel or a Parquet file. Most other arguments name its columns.
    :param actions: Words, or numbers with few distinct values, are discrete actions. Numbers with many values are continuous.
    :param rewards: A row's reward is the sum of these columns, minus the sum of ``costs``.
    :param observations: What was known before the decision. It is required, because the table does not show what was known.
    :param episode: With none, the table is one long episode.
    :param time: With none, the rows are in order and the steps are equally long.
    :param terminations: Whether the episode really ends with this row.
    :param last_row: ``"ends"`` if every episode terminates with its last row. ``"continues"`` if only the recording stops
        there, so that the row serves only as a next observation. That is the default, but if those rows' rewards are unusual,
        an error asks for an explicit value.
    :param blank: What an empty cell means, by column, as in ``{"dose": 0}``. ``None`` means that it was not recorded.
    """
    given = dict(actions=actions, rewards=rewards, costs=costs, episode=episode, time=time, terminations=terminations)
    roles = {role: _listed(names) for role, names in (given | {"observations": observations}).items()}
    last_row, meanings = checks.optional(checks.choice("ends", "continues"))("last_row", last_row), _meanings(blank)
    _check_roles(roles)
    named, labels = [*dict.fromkeys(name for names in roles.values() for name in names)], roles["episode"] + roles["time"]
    frame, marks = read_table(table, [*named, *meanings], labels)
    require_columns(frame, [*named, *meanings])
    if not roles["observations"]:
        _ask_for_observations(frame.drop(columns=named))
    if not len(frame):
        raise ValueError("The table has no rows.")

    time, terminations = (next(iter(roles[role]), None) for role in ("time", "terminations"))
    categorical = {name for name in named if isinstance(frame[name].dtype, pd.CategoricalDtype)}
    frame = with_blanks(frame[named], meanings)
    times = timeline.read(frame, roles["episode"], time, marks)
    paid = roles["rewards"] + roles["costs"]
    amounts = [
        name for role in ("observations", "actions") for name in roles[role] if kinds.is_amount(frame[name], role == "actions")
    ]
    frame = replaced(frame, {name: numbers.read(frame[name], marks) for name in amounts + paid}).iloc[times.order]
    earned = frame[roles["rewards"]].to_numpy(float).sum(1) - frame[roles["costs"]].to_numpy(float).sum(1)

    is_last = np.append(np.diff(times.episodes) != 0, True)
    ends = (is_last & (last_row == "ends")) | (terminations is not None and cells.flags(frame[terminations]))
    if not len(rows := np.flatnonzero(~is_last | ends)):
        raise ValueError(
            "No episode has a second row, so no outcome is known. If rows end their episodes, name `terminations`."
        )
    is_known = _known_outcomes(frame[roles["actions"] + paid].iloc[rows], meanings)
    if last_row is None and terminations is None:
        _check_last_rewards(earned[is_last], earned[rows[is_known]])
    rows, left_out = rows[is_known], int((~is_known).sum())
    observed = [kinds.observation(frame[name]) for name in roles["observations"]]
    decided = kinds.actions(frame[roles["actions"]], categorical)
    schema = Schema(observed, decided, roles["episode"], time, terminations, meanings)
    positions = positions_after(np.roll(is_last | ends, 1))
    return Log(frame, schema, times, positions, rows, earned[rows], ends[rows], left_out)


def _listed(names: Any) -> list[str]:
    return [] if names is None else [*map(cells.normalized, names if pd.api.types.is_list_like(names) else [names])]


def _meanings(blank: Any) -> dict[str, Any]:
    if not isinstance(blank, Mapping | None):
        checks.refuse("blank", blank, "a mapping from columns to what their empty cells mean, such as {'dose': 0}")
    return {cells.normalized(name): np.asarray(value).item() for name, value in (blank or {}).items()}


def _check_roles(roles: dict[str, list[str]]) -> None:
    if not roles["actions"] or not roles["rewards"] + roles["costs"]:
        raise ValueError("Name the columns of the `actions`, and of the `rewards` or the `costs`.")
    for role in "time", "terminations":
        if len(roles[role]) > 1:
            checks.refuse(role, roles[role], "one column")
    # An observation that holds the row's own action or reward would leak information from after the decision.
    seen: dict[str, str] = {}
    for role in "actions", "rewards", "costs", "terminations", "observations":
        for name in roles[role]:
            if name in seen:
                raise ValueError(f"The column `{name}` is among the `{seen[name]}` and among the `{role}`. Name it once.")
            seen[name] = role


def _ask_for_observations(others: pd.DataFrame) -> NoReturn:
    identifiers = [name for name in others if kinds.is_identifier(others[name])]
    names = [name for name in others if name not in identifiers]
    if not others.shape[1]:
        raise ValueError(
            "The table has no column left for the `observations`. If nothing was known, add one that is constant."
        )
    raise ValueError(
        "Name the `observations`: the columns that were known before each decision. Leave out any that was filled in "
        f"afterwards, since it can make up a gain. The other columns are:\n  observations={names!r}\n"
        f"  --observations {shlex.join(names)}"
        + (f"\nNot listed, as each row has a value of its own: {checks.listed(identifiers)}." if identifiers else "")
    )


def _known_outcomes(decisions: pd.DataFrame, meanings: Mapping[str, Any]) -> np.ndarray:
    """Return which decisions have all of their actions and rewards."""
    is_known = np.ones(len(decisions), bool)
    for name in decisions:
        column = decisions[name]
        is_empty = column.isna().to_numpy() if pd.api.types.is_float_dtype(column) else cells.is_empty(column)
        is_known &= ~is_empty
        if name in meanings or not is_empty.any():
            continue
        found = f"{cells.describe(column, int(is_empty.argmax()))} The column has {is_empty.sum():,} such cells."
        remedy = f"blank={{{name!r}: 0}}, or --blank {shlex.quote(f'{name}=0')}"
        if is_empty.sum() > max(MAX_EMPTY * len(decisions), 1):
            raise ValueError(f"{found} Say what they mean, as in {remedy}. None, or nothing after the =, leaves them out.")
        warnings.warn(f"{found} Those decisions are left out. If empty means a value, say so, as in {remedy}.", stacklevel=3)
    if not is_known.any():
        raise ValueError("No row has both its action and its reward.")
    return is_known


def _check_last_rewards(last: np.ndarray, others: np.ndarray) -> None:
    """Raise an error if the rewards of the episodes' last rows are unlike the others.

    Those rewards are left out by default. That is harmless if they are typical, but not if they are the episodes' final
    payoff.
    """
    last, low, high = last[~np.isnan(last)], others.min(), others.max()
    beyond = np.maximum(low - last, last - high)
    count = np.count_nonzero(beyond > 0)
    if count and (beyond.max() > high - low or special.bdtrc(count - 1, len(last), 2 / (len(others) + 2)) < _UNLIKELY):
        raise ValueError(
            f"The rewards on the episodes' last rows are unlike the others, and add up to {last.sum():,.6g}. Do the episodes "
            "really end there? If so, pass last_row='ends' (--last-row ends), or name `terminations`, and those rewards "
            "count. If only the log stops there, pass last_row='continues'."
        )
