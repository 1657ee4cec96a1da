"""Logged transitions, checked, and with the places where one row does not follow from the last."""

import dataclasses
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_coherent_lktd.common import choices, replay
from sb3_coherent_lktd.offline import columns, sources
from sb3_coherent_lktd.offline.resets import reset_rows

#: A log counts as shuffled if more than this share of its unflagged rows do not lead to the next one.
_SHUFFLED = 0.25


@dataclass
class Dataset:
    """Arrays with a row for each transition. They are the user's own wherever that is possible."""

    observation_space: spaces.Space
    action_space: spaces.Space
    observations: Any
    next_observations: Any
    #: (n, dimensions)
    actions: np.ndarray
    rewards: np.ndarray
    terminations: np.ndarray
    #: Whether the next row is this one's next step
    continues: np.ndarray
    #: The rows at which episodes start. A shuffled log has none.
    starts: np.ndarray
    #: How many of those only follow a gap, in a log with no truncations to tell an episode's end from a missing row
    guessed_starts: int
    masks: np.ndarray | None
    #: As :func:`replay.next_masks` has them
    next_masks: np.ndarray | None
    #: The first observation, in the layout and the type that it was given in
    example: Any

    def __len__(self) -> int:
        return len(self.actions)

    def last(self) -> "Dataset":
        """Return the last transition alone."""
        names = "observations", "next_observations", "actions", "rewards", "terminations", "continues", "masks", "next_masks"
        present = {name: column for name in names if (column := getattr(self, name)) is not None}
        return dataclasses.replace(self, **{name: replay.rows(column, slice(-1, None)) for name, column in present.items()})

    def append_to(self, buffer: ReplayBuffer) -> None:
        """Write into a buffer for one environment that has room. Each gap is a truncation, which no return crosses."""
        if buffer.pos and not buffer.dones[buffer.pos - 1, 0]:
            buffer.dones[buffer.pos - 1] = buffer.timeouts[buffer.pos - 1] = 1
        span = slice(buffer.pos, buffer.pos + len(self))

        def write(target: np.ndarray, values: np.ndarray) -> None:
            target[span, 0] = values

        replay.each(write, buffer.observations, self.observations)
        replay.each(write, buffer.next_observations, self.next_observations)
        write(buffer.actions, self.actions)
        write(buffer.rewards, self.rewards)
        write(buffer.dones, ~self.continues)
        write(buffer.timeouts, ~self.continues & ~self.terminations)
        if (masks := replay.next_masks(buffer, create=self.next_masks is not None)) is not None:
            masks[span, 0] = True if self.next_masks is None else self.next_masks
        buffer.full, buffer.pos = span.stop == buffer.buffer_size, span.stop % buffer.buffer_size


def read(source: sources.Source, observation_space: Any, action_space: Any, max_storage_mb: float) -> Dataset:
    """Check data against some spaces. One that is ``None`` is the source's own, or else what the data shows."""
    data = {key: columns.as_arrays(key, value) for key, value in source.columns.items()}
    count = _common_length(data)
    if observation_space is None:
        observation_space = source.observation_space
    if observation_space is None:
        observation_space = columns.space_of(data["observations"], data["next_observations"])
    space = columns.channels_first(observation_space)
    sources.check_size(count, space, max_storage_mb)
    action_space = action_space or source.action_space or _action_space(data)
    sizes = choices.choice_sizes(action_space)

    observations, following = (columns.observations_in(key, data[key], space) for key in ("observations", "next_observations"))
    actions = columns.whole("actions", columns.shaped("actions", data["actions"], action_space.shape), 0, np.squeeze(sizes))
    actions = actions.astype(np.int64, copy=False).reshape(count, len(sizes))
    rewards = columns.finite("rewards", columns.shaped("rewards", data["rewards"], ()))
    terminations, truncations = (
        columns.flags(key, columns.shaped(key, data[key], ())) if key in data else np.zeros(count, bool)
        for key in (sources.key_of(name, data) for name in ("terminations", "truncations"))
    )
    # Buffers and Minari's datasets, which bring their spaces, have real steps only.
    steps: tuple[Any, ...] = observations, following, rewards, terminations, truncations
    if source.observation_space is None and (resets := reset_rows(*steps)).any():
        warnings.warn(f"{resets.sum():,} rows are a vector environment's resets, and are left out.", stacklevel=2)
        kept = {key: replay.rows(column, ~resets) for key, column in data.items()}
        return read(sources.Source(kept), observation_space, action_space, max_storage_mb)
    continues, ordered = _continuations(observations, following, terminations | truncations)
    flagged = np.append((terminations | truncations)[:-1], True)
    ends = flagged if sources.key_of("truncations", data) in data else ~continues
    starts = np.setdiff1d(np.flatnonzero(np.roll(ends, 1)), source.mid_episode) if ordered else np.zeros(0, int)
    steps = observations, following, actions, rewards, terminations, continues
    masks, next_masks = _masks(data, actions, terminations, continues if ordered else None, sizes)
    example = replay.rows(data["observations"], 0)
    return Dataset(space, action_space, *steps, starts, int(np.count_nonzero(ends & ~flagged)), masks, next_masks, example)


def _common_length(data: dict[str, Any]) -> int:
    lengths: dict[str, int] = {}
    for key, value in data.items():
        parts = {f"{key}[{name!r}]": item for name, item in value.items()} if isinstance(value, dict) else {key: value}
        lengths |= {name: len(item) for name, item in parts.items()}
    count = max(lengths.values(), key=[*lengths.values()].count)
    for key, length in lengths.items():
        if length != count:
            usual = next(name for name in lengths if lengths[name] == count)
            raise ValueError(f"`{key}` has {length} rows and `{usual}` has {count}, so row {min(length, count)} is not whole.")
    if not count:
        raise ValueError("The data has no transitions.")
    return count


def _action_space(data: dict[str, Any]) -> spaces.Discrete:
    for key in data.keys() & {"action_masks", "next_action_masks"}:
        return spaces.Discrete(np.shape(data[key])[-1])
    actions = columns.finite("actions", columns.shaped("actions", data["actions"], ()))
    return spaces.Discrete(int(columns.whole("actions", actions, 0, 2**31).max()) + 1)


def _continuations(observations: Any, following: Any, ends: np.ndarray) -> tuple[np.ndarray, bool]:
    """Return which rows lead to the next, and whether the log is in order. If not, rows that seem to join do so by chance."""
    same = replay.each(lambda first, second: columns.by_row(np.equal, first[1:], second[:-1]), observations, following)
    joins = (np.logical_and.reduce([*same.values()]) if isinstance(same, dict) else same) & ~ends[:-1]
    ordered = np.count_nonzero(joins) >= (1 - _SHUFFLED) * np.count_nonzero(~ends[:-1])
    return np.append(joins & ordered, False), bool(ordered)


def _masks(
    data: dict[str, Any], actions: np.ndarray, terminations: np.ndarray, continues: np.ndarray | None, sizes: list[int]
) -> tuple[np.ndarray | None, np.ndarray | None]:
    """Return the masks before and after each step. Where only the first are given, the next row has the second."""
    masks, following = (
        columns.flags(key, columns.shaped(key, data[key], (sum(sizes),))) if key in data else None
        for key in ("action_masks", "next_action_masks")
    )
    if masks is not None:
        taken = np.take_along_axis(masks, actions + [span.start for span in choices.spans(sizes)], 1)
        columns.require("action_masks", masks, np.asarray(taken.all(1)), "allow the action taken")
    if following is not None:
        columns.require("next_action_masks", following, choices.allows(following, sizes) | terminations, "allow some action")
    elif masks is not None:
        if continues is None:
            raise ValueError("The data lacks `next_action_masks`, and too few rows are in order for `action_masks` to serve.")
        following = np.roll(masks, -1, 0) & continues[:, None]
    return masks, data.get("stored_masks") if following is None else following | terminations[:, None]
