"""Convert each form of logged data to a common one: named arrays, with a row for each transition."""

import dataclasses
import os
import pickle
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.save_util import load_from_pkl

from sb3_coherent_lktd.common import checks, replay
from sb3_coherent_lktd.common.action_codec import codec_for
from sb3_coherent_lktd.tables import cells, files
from sb3_coherent_lktd.tables.log import Log
from sb3_coherent_lktd.tables.schema import Column, Schema

#: What `read_log` returns, an SB3 replay buffer or the path of a saved one, a Minari dataset, or a mapping of arrays
Data = Any

REQUIRED = ("observations", "actions", "rewards", "next_observations", "terminations")
OPTIONAL = ("truncations", "action_masks", "next_action_masks")
#: D4RL's names for two of the keys
_D4RL = {"terminals": "terminations", "timeouts": "truncations"}
_TABLES = ".csv", ".tsv", *files.WORKBOOKS, *files.PARQUET
_TAKEN = (
    "what `read_log` returns, a mapping of arrays or an .npz file, an SB3 replay buffer or its .pkl file, or a Minari dataset"
)
_REMEDY = "Pass fewer transitions"


class Source(NamedTuple):
    columns: dict[str, Any]
    observation_space: spaces.Space | None = None
    action_space: spaces.Space | None = None
    #: Rows that are the first of an environment's stored steps, but may lie in the middle of an episode
    mid_episode: tuple[int, ...] = ()
    schema: Schema | None = None


def read(
    data: Data,
    max_storage_mb: float,
    observation_space: spaces.Space | None = None,
    schema: Schema | None = None,
    is_box: bool = False,
) -> Source:
    """Read data for a model, whose space and schema are given if it has them.

    :param observation_space: If it is a Dict, only its keys are read from a Minari dataset's observations.
    :param is_box: Whether to treat a table's numeric actions as continuous, even if they have few distinct values.
    """
    if isinstance(data, Log):
        schema = dataclasses.replace(schema, actions=schema.actions or data.schema.actions) if schema else data.schema
        schema = schema.with_ranges() if is_box else schema
        check_size(len(data.table), schema.observation_space, max_storage_mb)
        return Source(data.with_schema(schema).arrays(), schema.observation_space, schema.action_space, schema=schema)
    is_path = isinstance(data, str | os.PathLike)
    if isinstance(data, pd.DataFrame) or (is_path and Path(data).suffix.lower() in _TABLES):
        raise ValueError("`data` is a table. Pass it through `read_log`, which says what its columns mean.")
    if is_path:
        if Path(data).suffix == ".npz":
            with np.load(data) as arrays:
                return read(arrays, max_storage_mb)
        data = _load_buffer(Path(data))
    if isinstance(data, ReplayBuffer):
        check_size(data.size() * data.n_envs, data.observation_space, max_storage_mb)
        if not data.handle_timeout_termination and (data.dones > data.timeouts).any():
            raise ValueError(
                "This buffer has `handle_timeout_termination`=False, so it does not tell a time limit from a real end. "
                "If every end in it is real, set that attribute to True. Otherwise pass arrays with `truncations`."
            )
        _check_scaled(data)
        return from_buffer(data)
    if hasattr(data, "iterate_episodes"):
        space = data.observation_space
        if isinstance(space, spaces.Dict) and isinstance(observation_space, spaces.Dict):
            space = spaces.Dict({key: part for key, part in space.items() if key in observation_space.spaces})
        check_size(data.total_steps, space, max_storage_mb)
        return _from_minari(data, space)
    if not isinstance(data, Mapping):
        checks.refuse("data", type(data), _TAKEN)
    return _by_name(_from_mapping(data), schema)


def _check_scaled(buffer: ReplayBuffer) -> None:
    """Raise an error if a buffer's Box actions may be unscaled.

    SB3's algorithms store them scaled to [-1, 1], but ``add`` stores whatever it is given.
    """
    space, actions = buffer.action_space, buffer.actions[: buffer.size()]
    if not isinstance(space, spaces.Box) or not actions.size or getattr(buffer, "actions_are_scaled", False):
        return
    low, high = space.low.ravel(), space.high.ravel()
    could_be_raw = ((low <= actions) & (actions <= high)).all() and not (np.allclose(low, -1) and np.allclose(high, 1))
    # An algorithm's random warm-up reaches both ends of [-1, 1]. In a wider Box, that is most unlikely for raw actions.
    spans_unit_box = actions.min() < -0.9 and actions.max() > 0.9
    if np.abs(actions).max() > 1 + 1e-4 or (could_be_raw and not spans_unit_box):
        raise ValueError(
            f"This buffer's actions, from {actions.min():.3g} to {actions.max():.3g}, may be in the units of its {space}, "
            "while SB3's algorithms store them scaled to [-1, 1]. If they are in the task's own units, pass the data as a "
            "mapping of arrays. If they are scaled, set `buffer.actions_are_scaled = True`."
        )


def _load_buffer(path: Path) -> Any:
    try:
        return load_from_pkl(path)
    except (pickle.UnpicklingError, EOFError, ValueError, IndexError, KeyError) as error:  # The type depends on the content.
        hint = " Open a Minari dataset with `minari.load_dataset`." * (path.suffix.lower() in (".h5", ".hdf5"))
        raise ValueError(f"{path} is no saved replay buffer. `data` must be {_TAKEN}.{hint}") from error


def transition_bytes(space: spaces.Space) -> int:
    """Return the bytes that one transition takes in a replay buffer."""
    parts: Any = space.values() if isinstance(space, spaces.Dict) else [space]
    if not all(isinstance(part, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary) for part in parts):
        checks.refuse("observation_space", space, "one that SB3 takes: of arrays, or a Dict of such")
    return 2 * sum(int(np.prod(part.shape)) * np.dtype(part.dtype).itemsize for part in parts) + 20


def check_size(count: int, space: spaces.Space, max_storage_mb: float) -> None:
    checks.check_storage(f"{count:,} transitions", count * transition_bytes(space), max_storage_mb, _REMEDY)


def _from_mapping(data: Mapping[str, Any]) -> Source:
    keys: dict[str, str] = {}
    for key in data:
        if keys.setdefault(_D4RL.get(key, key), key) != key:
            raise ValueError(f"The data has both `{key}` and `{keys[_D4RL.get(key, key)]}`, which mean the same. Give one.")
    if missing := [name for name in REQUIRED if name not in keys]:
        raise ValueError(f"The data lacks {checks.listed(missing)}. It has {checks.listed(data) or 'no keys'}.")
    if unused := [key for name, key in keys.items() if name not in REQUIRED + OPTIONAL]:
        warnings.warn(f"{checks.listed(unused)}: not used. The optional keys are {checks.listed(OPTIONAL)}.", stacklevel=2)
    return Source({key: data[key] for name, key in keys.items() if name in REQUIRED + OPTIONAL})


def _by_name(source: Source, schema: Schema | None) -> Source:
    """Encode observations that are DataFrames by their column names. Next observations with other names go by position."""
    first, following = (source.columns[key] for key in ("observations", "next_observations"))
    if not isinstance(first, pd.DataFrame):
        return source
    names = [*cells.tidied(first)]
    schema = schema or Schema([Column(name) for name in names], [])
    if not (isinstance(following, pd.DataFrame) and {*cells.tidied(following)} >= {*names}):
        following = pd.DataFrame(np.asarray(following).reshape(len(following), -1), columns=names)
    encoded = {"observations": schema.by_name(first), "next_observations": schema.by_name(following)}
    return Source(source.columns | encoded, schema=schema)


def key_of(name: str, columns: Mapping[str, Any]) -> str:
    """Return the key under which the user gave a column."""
    return next((key for key in columns if _D4RL.get(key) == name), name)


def from_buffer(buffer: ReplayBuffer) -> Source:
    """Return a buffer's transitions, one environment after another, and oldest first within each."""
    count = buffer.size() - (buffer.optimize_memory_usage and buffer.full)
    rows = (buffer.pos - count + np.arange(count)) % buffer.buffer_size

    def column(array: np.ndarray, later: int = 0) -> np.ndarray:
        ordered = array[(rows + later) % buffer.buffer_size] if buffer.full else array[later : count + later]
        return ordered.swapaxes(0, 1).reshape(count * buffer.n_envs, *array.shape[2:])

    dones, timeouts = column(buffer.dones) > 0, column(buffer.timeouts) > 0
    columns = {
        "observations": replay.each(column, buffer.observations),
        "next_observations": (
            column(buffer.observations, 1) if buffer.optimize_memory_usage else replay.each(column, buffer.next_observations)
        ),
        "actions": column(buffer.actions),
        "rewards": column(buffer.rewards),
        "terminations": dones & ~timeouts,
        "truncations": timeouts | (np.arange(len(dones)) % max(count, 1) == count - 1),
    }
    space = getattr(buffer, "task_action_space", buffer.action_space)
    if codec := codec_for(space):
        columns["actions"] = codec.columns(columns["actions"])
    elif isinstance(space, spaces.Box):  # A buffer holds them scaled to [-1, 1].
        columns["actions"] = space.low.ravel() + (columns["actions"] + 1) / 2 * (space.high - space.low).ravel()
    if (masks := replay.next_masks(buffer)) is not None:
        columns["stored_masks"] = column(masks)
    # A full buffer may have wrapped around a whole number of times, so its oldest rows cannot be assumed to start episodes.
    overwritten = tuple(range(0, len(dones), max(count, 1))) if buffer.full else ()
    return Source(columns, buffer.observation_space, space, overwritten)


def _step_masks(masks: np.ndarray, actions: np.ndarray) -> dict[str, np.ndarray]:
    """Return masks with one row per step under their key. They precede the steps if they allow every action that was taken."""
    allow = actions.ndim > 1 or masks.reshape(len(masks), -1)[np.arange(len(masks)), actions.astype(int)].all()
    return {"action_masks" if allow else "next_action_masks": masks}


def _from_minari(dataset: Any, space: spaces.Space) -> Source:
    episodes = list(dataset.iterate_episodes())
    if not episodes:
        raise ValueError("The data has no transitions.")
    columns = {
        name: np.concatenate([getattr(episode, name) for episode in episodes])
        for name in ("rewards", "terminations", "truncations")
    }
    codec = codec_for(dataset.action_space)
    columns["actions"] = np.concatenate([codec.read(each.actions)[0] if codec else each.actions for each in episodes])
    columns["truncations"][np.cumsum([len(episode.rewards) for episode in episodes]) - 1] = True
    states: dict[str, list[Any]] = {"observations": [episode.observations for episode in episodes]}
    if isinstance(space, spaces.Dict):
        states["observations"] = [{key: whole[key] for key in space} for whole in states["observations"]]
    if all("action_mask" in (episode.infos or {}) for episode in episodes):
        masks = [episode.infos["action_mask"] for episode in episodes]
        if all(len(mask) == len(episode.rewards) for mask, episode in zip(masks, episodes, strict=True)):
            columns |= _step_masks(np.concatenate(masks), columns["actions"])
        else:
            states["action_masks"] = masks
    for name, histories in states.items():
        for prefix, span in ("", slice(-1)), ("next_", slice(1, None)):
            parts = [replay.rows(history, span) for history in histories]
            columns[prefix + name] = replay.each(lambda *arrays: np.concatenate(arrays), *parts)
    return Source(columns, space, dataset.action_space)
