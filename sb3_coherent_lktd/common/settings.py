"""Settings that are validated on every assignment, and attributes that forward to them."""

import dataclasses
import functools
import operator
from collections.abc import Mapping
from typing import Any

from sb3_coherent_lktd.common import checks


def setting(default: Any, read: checks.Reader[Any]) -> Any:
    """Declare a field of a :class:`Settings` dataclass, with its default and its reader from ``common.checks``."""
    return dataclasses.field(default=default, metadata={"read": read})


@dataclasses.dataclass
class Settings:
    """The base of a dataclass whose fields are parsed and validated on construction, and on every assignment."""

    def __post_init__(self) -> None:
        self.update(vars(self))

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self) or name not in self.readers():
            self.update({name: value})
        else:  # The constructor's values are validated together, in ``__post_init__``.
            super().__setattr__(name, value)

    @classmethod
    @functools.cache
    def readers(cls) -> dict[str, checks.Reader[Any]]:
        return {field.name: field.metadata["read"] for field in dataclasses.fields(cls)}

    def update(self, values: Mapping[str, Any]) -> None:
        """Set all of the values. If any is wrong, set none, and raise one ``ValueError`` that names each wrong one."""
        for name, value in checks.read_all(self.readers(), values).items():
            super().__setattr__(name, value)


class View:
    """An attribute that reads and writes the field of the same name in its owner's settings.

    :param source: The owner's attribute that holds them. It may be dotted.
    """

    def __init__(self, source: str = "settings") -> None:
        self._settings_of = operator.attrgetter(source)

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else getattr(self._settings_of(instance), self._name)

    def __set__(self, instance: Any, value: Any) -> None:
        setattr(self._settings_of(instance), self._name, value)
