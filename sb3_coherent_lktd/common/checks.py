"""Parse and validate arguments, with errors that name the wrong argument.

YAML reads ``1e-3`` and ``None`` as strings, so a string that spells a value is accepted as that value. Every reader returns a
plain Python object, which keeps NumPy scalars out of saved files.
"""

import difflib
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NoReturn, TypeVar

import numpy as np
from gymnasium import spaces

T = TypeVar("T")

#: Takes an argument's name and the value given, and returns the clean value or raises a ``ValueError``.
Reader = Callable[[str, Any], T]

#: The default of ``max_storage_mb``
MAX_STORAGE_MB = 4096.0


class StorageLimitError(ValueError):
    """What a model would have to store exceeds ``max_storage_mb``."""


def refuse(name: str, value: Any, allowed: str) -> NoReturn:
    raise ValueError(f"`{name}` must be {allowed}, but got {value!r}.")


def listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def suggestion(word: str, known: Collection[str]) -> str:
    close = difflib.get_close_matches(word, known, n=1)
    return f"Did you mean `{close[0]}`?" if close else f"The choices are {', '.join(sorted(known))}."


def _number(name: str, value: Any, allowed: str, accepts: Callable[[float], bool]) -> float:
    try:
        number = math.nan if isinstance(value, bool | np.bool_) else float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not (math.isfinite(number) and accepts(number)):
        refuse(name, value, allowed)
    return number


def finite(name: str, value: Any) -> float:
    return _number(name, value, "a finite number", lambda _: True)


def fraction(name: str, value: Any) -> float:
    return _number(name, value, "a number in [0, 1]", lambda number: 0 <= number <= 1)


def positive(name: str, value: Any) -> float:
    return _number(name, value, "a finite number above 0", lambda number: number > 0)


def non_negative(name: str, value: Any) -> float:
    return _number(name, value, "a finite number, 0 or more", lambda number: number >= 0)


def between(low: float, high: float) -> Reader[float]:
    allowed = f"a number strictly between {low:g} and {high:g}"
    return lambda name, value: _number(name, value, allowed, lambda number: low < number < high)


def count(name: str, value: Any) -> int:
    return int(_number(name, value, "a whole number, 1 or more", lambda number: number >= 1 and number.is_integer()))


def whole(name: str, value: Any) -> int:
    return int(_number(name, value, "a whole number, 0 or more", lambda number: number >= 0 and number.is_integer()))


def flag(name: str, value: Any) -> bool:
    spelled = str(value).strip().lower()
    if spelled not in ("true", "false", "1", "0"):
        refuse(name, value, "True or False")
    return spelled in ("true", "1")


def choice(*options: str) -> Reader[str]:
    def read(name: str, value: Any) -> str:
        spelled = str(value).strip().lower()
        if spelled not in options:
            refuse(name, value, " or ".join(map(repr, options)))
        return spelled

    return read


def optional(reader: Reader[T]) -> Reader[T | None]:
    """Let a reader take ``None`` as well."""

    def read(name: str, value: Any) -> T | None:
        if value is None or (isinstance(value, str) and value.strip().lower() in ("none", "null")):
            return None
        try:
            return reader(name, value)
        except ValueError as error:
            raise ValueError(f"{error} None is also allowed.") from None

    return read


def read_all(readers: Mapping[str, Reader[Any]], values: Mapping[str, Any]) -> dict[str, Any]:
    """Read each value with the reader of its name, and name all the wrong ones in one ``ValueError``."""
    clean, complaints = {}, []
    for name, value in values.items():
        try:
            if name not in readers:
                raise ValueError(f"`{name}` is none of {listed(readers)}.")
            clean[name] = readers[name](name, value)
        except ValueError as error:
            complaints.append(str(error))
    if complaints:
        raise ValueError("\n".join(complaints))
    return clean


def given_once(name: str, value: Any, nested: Mapping[str, Any], where: str, reader: Reader[T]) -> T | None:
    """Read an argument that may be given at the top level, in a nested dict, or in both with one value.

    :param value: The top-level value, ``None`` if there is none.
    :param where: The name of ``nested``, for the error message.
    """
    outer, inner = (optional(reader)(name, given) for given in (value, nested.get(name)))
    if outer is not None and inner is not None and outer != inner:
        raise ValueError(f"`{name}` is {outer!r} as an argument but {inner!r} in `{where}`. Give it once.")
    return inner if outer is None else outer


def check_storage(what: str, size: int, max_storage_mb: float, remedy: str) -> None:
    """Refuse to store ``size`` bytes of ``what`` if that is over the limit."""
    megabytes = size / 2**20
    if megabytes > max_storage_mb:
        raise StorageLimitError(
            f"{what} need up to {megabytes:,.1f} MB, more than `max_storage_mb`={max_storage_mb:g}. "
            f"{remedy}, or raise `max_storage_mb`."
        )


def _all_finite(values: Any) -> bool:
    finite = np.isfinite(values)
    return np.count_nonzero(finite) == finite.size  # several times as fast as `all` on a small array


def check_finite(what: str, values: Any) -> None:
    """Stop the run if an array, or any in a dict of arrays, holds a NaN or an infinity."""
    if isinstance(values, dict):
        for key, array in values.items():
            check_finite(f"{what} (key {key!r})", array)
    elif not (math.isfinite(values) if isinstance(values, float) else _all_finite(values)):
        raise ValueError(f"Non-finite {what}: training stopped, and the weights are those of the last good step.")


def check_observation_space(space: Any) -> None:
    """Refuse a Tuple, on which SB3's buffers would fail with an obscure error."""
    if any(isinstance(part, spaces.Tuple) for part in (space, *(space.values() if isinstance(space, spaces.Dict) else ()))):
        raise NotImplementedError(
            f"{space} is not supported as an observation space, as in SB3. Wrap the environment in "
            "`gymnasium.wrappers.FlattenObservation`."
        )


def check_observation(observation: Any) -> None:
    """Refuse a NaN or an infinity in an observation for ``predict``. Input that is not numeric is left for SB3 to refuse."""
    for part in observation.values() if isinstance(observation, dict) else [observation]:
        array = np.asarray(() if isinstance(part, tuple) and any(isinstance(item, dict) for item in part) else part)
        if array.dtype.kind == "f" and not _all_finite(array):
            raise ValueError("`observation` holds a NaN or an infinity.")
