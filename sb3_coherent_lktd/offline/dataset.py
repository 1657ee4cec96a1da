"""A validated dataset of transitions, which records where a row does not follow from the one before it."""

import dataclasses
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_coherent_lktd.common import checks, choices, replay
from sb3_coherent_lktd.common.action_codec import ActionCodec, codec_for, option_counts
from sb3_coherent_lktd.offline import columns, sources
from sb3_coherent_lktd.offline.resets import reset_rows, shifted_rows
from sb3_coherent_lktd.tables.schema import Schema

#: A dataset counts as shuffled if more than this share of the rows that end no episode do not lead to the next row.
_SHUFFLED = 0.25


@dataclass
class Dataset:
    """Arrays with a row for each transition. The user's arrays are not copied unless that is necessary."""

    observation_space: spaces.Space
    #: If there is a codec, this is its flat space, and the actions are encoded in it.
    action_space: spaces.Space
    observations: Any
    next_observations: Any
    #: (n, dimensions), in the environment's units
    actions: np.ndarray
    rewards: np.ndarray
    terminations: np.ndarray
    #: Whether the next row is this one's next step
    continues: np.ndarray
    #: The rows at which episodes start. A shuffled dataset has none.
    starts: np.ndarray
    #: How many starts are only inferred from a gap. Without truncation flags, a gap may be an episode's end or a missing row.
    guessed_starts: int
    masks: np.ndarray | None
    #: In the format of :func:`replay.next_masks`
    next_masks: np.ndarray | None
    #: The first observation, in the layout and the type that it was given in
    example: Any
    schema: Schema | None
    codec: ActionCodec | None

    def __len__(self) -> int:
        return len(self.actions)

    @property
    def task_action_space(self) -> spaces.Space:
        return self.codec.space if self.codec else self.action_space

    def last(self) -> "Dataset":
        """Return the last transition alone."""
        names = "observations", "next_observations", "actions", "rewards", "terminations", "continues", "masks", "next_masks"
        present = {name: column for name in names if (column := getattr(self, name)) is not None}
        return dataclasses.replace(self, **{name: replay.rows(column, slice(-1, None)) for name, column in present.items()})

    def scaled_actions(self, actions: np.ndarray | None = None) -> np.ndarray:
        """Return the dataset's actions, or the given ones, with Box actions scaled to [-1, 1]."""
        actions, space = self.actions if actions is None else actions, self.action_space
        if not isinstance(space, spaces.Box):
            return actions
        return (2 * (actions - space.low.ravel()) / (space.high - space.low).ravel() - 1).astype(np.float32)

    def append_to(self, buffer: ReplayBuffer) -> None:
        """Append the data to a single-environment buffer that has room. Each gap becomes a truncation, to stop returns."""
        if buffer.pos and not buffer.dones[buffer.pos - 1, 0]:
            buffer.dones[buffer.pos - 1] = buffer.timeouts[buffer.pos - 1] = 1
        span = slice(buffer.pos, buffer.pos + len(self))

        def write(target: np.ndarray, values: np.ndarray) -> None:
            target[span, 0] = values

        replay.each(write, buffer.observations, self.observations)
        replay.each(write, buffer.next_observations, self.next_observations)
        write(buffer.actions, self.scaled_actions())
        write(buffer.rewards, self.rewards)
        write(buffer.dones, ~self.continues)
        write(buffer.timeouts, ~self.continues & ~self.terminations)
        if (masks := replay.next_masks(buffer, 0 if self.next_masks is None else self.next_masks.shape[1])) is not None:
            masks[span, 0] = True if self.next_masks is None else self.next_masks
        buffer.full, buffer.pos = span.stop == buffer.buffer_size, span.stop % buffer.buffer_size


def read(
    source: sources.Source, observation_space: Any, action_space: Any, max_storage_mb: float, is_box: bool | None = None
) -> Dataset:
    """Validate the data against the spaces. A space that is ``None`` is taken from the source, or inferred from the data.

    :param is_box: Whether an inferred action space must be a Box. By default it is one unless the actions are whole numbers.
    """
    codec, data = _as_arrays(source, action_space)
    count = _common_length(data)
    if observation_space is None:
        observation_space = source.observation_space
    if observation_space is None:
        observation_space = columns.space_of(data["observations"], data["next_observations"])
    space = columns.channels_first(observation_space)
    sources.check_size(count, space, max_storage_mb)
    action_space = codec.flat_space if codec else action_space or source.action_space or _action_space(data, is_box)
    task_space = codec.space if codec else action_space

    observations, following = (columns.observations_in(key, data[key], space) for key in ("observations", "next_observations"))
    actions = actions_in("actions", codec.encode(data["actions"]) if codec else data["actions"], action_space)
    if isinstance(action_space, spaces.Box):
        low, high, slack = (
            action_space.low.ravel(),
            action_space.high.ravel(),
            1e-4 * (action_space.high - action_space.low).ravel(),
        )
        columns.require(
            "actions", actions, ((low - slack <= actions) & (actions <= high + slack)).all(1), f"be in {action_space}"
        )
    rewards = columns.finite("rewards", columns.shaped("rewards", data["rewards"], ()))
    terminations, truncations = (
        columns.flags(key, columns.shaped(key, data[key], ())) if key in data else np.zeros(count, bool)
        for key in (sources.key_of(name, data) for name in ("terminations", "truncations"))
    )
    # Only sources without spaces can have rows that are resets. Replay buffers and Minari datasets hold only real steps.
    steps: tuple[Any, ...] = observations, following, rewards, terminations, truncations
    if source.observation_space is None and (resets := reset_rows(*steps)).any():
        warnings.warn(f"{resets.sum():,} rows are a vector environment's resets, and are left out.", stacklevel=2)
        kept = {key: replay.rows(column, ~resets) for key, column in data.items()}
        return read(source._replace(columns=kept), observation_space, task_space, max_storage_mb)
    cut, ordinary = truncations & ~terminations, ~truncations & ~terminations
    if source.observation_space is None and (shifted := shifted_rows(observations, following, cut, ordinary)).any():
        warnings.warn(f"{shifted.sum():,} truncated rows lead to the next episode's start, and are left out.", stacklevel=2)
        data[sources.key_of("truncations", data)] = truncations | np.roll(shifted, -1)
        kept = {key: replay.rows(column, ~shifted) for key, column in data.items()}
        return read(source._replace(columns=kept), observation_space, task_space, max_storage_mb)
    continues, ordered = _continuations(observations, following, terminations | truncations)
    flagged = np.append((terminations | truncations)[:-1], True)
    ends = flagged if sources.key_of("truncations", data) in data else ~continues
    starts = np.setdiff1d(np.flatnonzero(np.roll(ends, 1)), source.mid_episode) if ordered else np.zeros(0, int)
    steps = observations, following, actions, rewards, terminations, continues
    chosen = codec.chosen(actions) if codec else actions
    masks, next_masks = _masks(data, chosen, terminations, continues if ordered else None, task_space)
    example = replay.rows(data["observations"], 0)
    guessed = int(np.count_nonzero(ends & ~flagged))
    return Dataset(space, action_space, *steps, starts, guessed, masks, next_masks, example, source.schema, codec)


def _as_arrays(source: sources.Source, action_space: Any) -> tuple[ActionCodec | None, dict[str, Any]]:
    """Return the action space's codec, if it needs one, and the data as arrays. With a codec, the actions are its columns."""
    codec, data = codec_for(source.action_space if action_space is None else action_space), source.columns  # type: ignore[arg-type]
    data = data | {"actions": codec.read(data["actions"])[0]} if codec else data
    arrays = {key: columns.as_arrays(key, value) for key, value in data.items()}
    if isinstance(arrays["actions"], dict):
        raise ValueError("`actions` has named parts. Pass the `action_space`, which says what they are.")
    return codec, arrays


def actions_in(key: str, actions: Any, space: Any) -> np.ndarray:
    """Validate actions against a space, and return them as (n, dimensions). A Box's bounds are not enforced."""
    actions = columns.shaped(key, actions, space.shape)
    if isinstance(space, spaces.Box):
        if not (space.is_bounded() and (space.low < space.high).all()):
            checks.refuse("action_space", space, "a Box with finite bounds that differ")
        return columns.finite(key, actions).astype(np.float32, copy=False).reshape(len(actions), -1)
    sizes = choices.choice_sizes(space)
    return columns.whole(key, actions, 0, np.squeeze(sizes)).astype(np.int64, copy=False).reshape(len(actions), len(sizes))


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


def _action_space(data: dict[str, Any], is_box: bool | None) -> spaces.Space:
    for key in data.keys() & {"action_masks", "next_action_masks"}:
        return spaces.Discrete(np.shape(data[key])[-1])
    actions = columns.finite("actions", columns.shaped("actions", data["actions"], np.shape(data["actions"])[1:]))
    if is_box or (is_box is None and actions.dtype.kind == "f" and (actions != actions.round()).any()):
        actions = actions.reshape(len(actions), *actions.shape[1:] or (1,)).astype(np.float32)
        return spaces.Box(actions.min(0), actions.max(0))
    if actions.size > len(actions):
        raise ValueError("`actions` has several whole numbers in a row. Pass the `action_space`, which says what they are.")
    return spaces.Discrete(int(columns.whole("actions", actions, 0, columns.MAX_GUESSED).max()) + 1)


def _continuations(observations: Any, following: Any, ends: np.ndarray) -> tuple[np.ndarray, bool]:
    """Return which rows lead to the next row, and whether the dataset is in time order.

    If it is not, rows that seem to follow each other do so by chance, and none is marked.
    """

    def same(first: slice, second: slice) -> np.ndarray:
        found = replay.each(
            lambda ours, theirs: columns.by_row(np.equal, ours[first], theirs[second]), observations, following
        )
        return np.logical_and.reduce([*found.values()]) if isinstance(found, dict) else found

    joins = same(slice(1, None), slice(-1)) & ~ends[:-1]
    # If one state is common, shuffled rows also seem to follow each other, so the rows that change the state are tested too.
    groups = ~ends[:-1], ~ends[:-1] & ~same(slice(-1), slice(-1))
    ordered = all(np.count_nonzero(joins & group) >= (1 - _SHUFFLED) * np.count_nonzero(group) for group in groups)
    return np.append(joins & ordered, False), ordered


def _masks(
    data: dict[str, Any], actions: np.ndarray, terminations: np.ndarray, continues: np.ndarray | None, space: spaces.Space
) -> tuple[np.ndarray | None, np.ndarray | None]:
    """Return the action masks before and after each step. If only the former are given, the latter come from the next row."""
    if not data.keys() & {"action_masks", "next_action_masks", "stored_masks"}:
        return None, None
    if not (sizes := option_counts(space)):
        raise ValueError(f"The data has action masks, but {space} has no choices.")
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
