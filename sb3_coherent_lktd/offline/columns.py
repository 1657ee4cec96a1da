"""Check one column of logged data, and name the first bad row."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from gymnasium import spaces
from stable_baselines3.common.preprocessing import get_obs_shape, is_image_space, is_image_space_channels_first

from sb3_coherent_lktd.common import checks

#: The maximum number of array elements that are tested at once
_CHUNK = 2**20
#: The largest Discrete space, of states or of actions, that is inferred from a column of integers
MAX_GUESSED = 2000


def by_row(test: Callable[..., np.ndarray], *arrays: np.ndarray) -> np.ndarray:
    """Return for each row whether a test holds for all of its numbers, with no temporary as large as the arrays."""
    count = len(arrays[0])
    result, rows = np.empty(count, bool), max(_CHUNK * count // max(arrays[0].size, 1), 1)
    for start in range(0, count, rows):
        passed = test(*(array[start : start + rows] for array in arrays))
        result[start : start + rows] = passed.reshape(len(passed), -1).all(1)
    return result


def require(key: str, array: np.ndarray, good: np.ndarray, allowed: str) -> None:
    if not good.all():
        row = int(good.argmin())
        raise ValueError(f"`{key}` must {allowed}, but row {row} is {np.array2string(array[row], threshold=12)}.")


def as_arrays(key: str, value: Any) -> Any:
    """Return an array of numbers, or a dict of them for a mapping or a list of mappings."""
    if isinstance(value, pd.Series | pd.DataFrame):  # Its index need not count from 0.
        value = value.to_numpy()
    if (isinstance(value, list | tuple) or np.ndim(value) == 1) and len(value) and isinstance(value[0], Mapping):
        value = {name: [row.get(name, np.nan) for row in value] for name in value[0]}
    if isinstance(value, Mapping):
        return {name: as_arrays(f"{key}[{name!r}]", item) for name, item in value.items()}
    try:
        array = np.asarray(value)
        if array.dtype.kind not in "biuf":
            array = np.array(array.tolist(), float)
    except (TypeError, ValueError):
        row = next((index for index, item in enumerate(value) if not _is_like(item, value[0])), 0)
        raise ValueError(f"`{key}` must hold numbers, in one shape, but row {row} is {value[row]!r}.") from None
    if array.ndim == 0:
        raise ValueError(f"`{key}` must have a row for each transition, but is {value!r}.")
    return array


def _is_like(item: Any, first: Any) -> bool:
    try:
        return np.asarray(item, float).shape == np.shape(first)
    except (TypeError, ValueError):
        return False


def shaped(key: str, array: Any, shape: tuple[int, ...]) -> np.ndarray:
    """Reshape each row to ``shape``, or raise an error if its shape differs in more than axes of length 1."""
    found = None if isinstance(array, dict) else array.shape[1:]
    if found is None or [size for size in found if size != 1] != [size for size in shape if size != 1]:
        raise ValueError(f"Each row of `{key}` must have the shape {shape}, but row 0 has {found or 'another'}.")
    return array.reshape(len(array), *shape)


def finite(key: str, array: np.ndarray) -> np.ndarray:
    if array.dtype.kind == "f":
        require(key, array, by_row(lambda part: np.abs(part) <= np.finfo(np.float32).max, array), "be finite")
    return array


def whole(key: str, array: np.ndarray, low: Any, stop: Any) -> np.ndarray:
    good = by_row(lambda part: (part >= low) & (part < stop) & (part == np.floor(part, dtype=float)), array)
    require(key, array, good, f"be whole numbers from {low} to {np.subtract(stop, 1)}")
    return array


def flags(key: str, array: np.ndarray) -> np.ndarray:
    return array if array.dtype == bool else whole(key, array, 0, 2).astype(bool)


def space_of(observations: Any, following: Any) -> spaces.Space:
    """Infer the observation space: Discrete for single integers, an image for bytes in three axes, else an unbounded Box."""
    if isinstance(observations, dict):
        others = following if isinstance(following, dict) else {}
        return spaces.Dict({key: space_of(item, others.get(key, item)) for key, item in observations.items()})
    following = observations if isinstance(following, dict) else following
    if observations.ndim == 1 and observations.dtype.kind in "biu" and observations.min() >= 0:
        if (count := int(max(observations.max(), following[np.isfinite(following)].max(initial=0))) + 1) > MAX_GUESSED:
            raise ValueError(
                f"`observations` holds whole numbers up to {count - 1:,}, which may be amounts or the names of states. "
                f"Pass amounts as floats. For states, pass `observation_space`=Discrete({count})."
            )
        return spaces.Discrete(count)
    if observations.ndim == 4 and observations.dtype == np.uint8:
        return spaces.Box(0, 255, observations.shape[1:], np.uint8)
    return spaces.Box(-np.inf, np.inf, observations.shape[1:] or (1,), np.float32)


def channels_first(space: Any) -> spaces.Space:
    """Return the space as a model has it, since SB3 transposes an environment's images."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict({key: channels_first(item) for key, item in space.items()})
    if is_image_space(space) and not is_image_space_channels_first(space):
        return spaces.Box(0, 255, (space.shape[2], *space.shape[:2]), np.uint8)
    return space


def observations_in(key: str, value: Any, space: Any) -> Any:
    """Return observations in the shape that a replay buffer gives them. A Box's bounds are not enforced, as in SB3."""
    if isinstance(space, spaces.Dict):
        if not isinstance(value, dict) or value.keys() != space.spaces.keys():
            raise ValueError(f"`{key}` must be a mapping with the keys {list(space.spaces)}.")
        return {name: observations_in(f"{key}[{name!r}]", value[name], item) for name, item in space.items()}
    if is_image_space(space) and np.ndim(value) == 4 and value.shape[1:] != space.shape:
        value = value.transpose(0, 3, 1, 2)
    array = shaped(key, value, get_obs_shape(space))  # type: ignore[arg-type]
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        if np.any(space.start):
            checks.refuse("observation_space", space, "a space that starts at 0, as SB3's encoding does")
        return whole(key, array, 0, space.n if isinstance(space, spaces.Discrete) else space.nvec)
    if space.dtype.kind in "iu" and array.dtype != space.dtype:  # The buffer would round them, or wrap them around.
        return whole(key, array, np.iinfo(space.dtype).min, float(np.iinfo(space.dtype).max + 1))
    return finite(key, array)
