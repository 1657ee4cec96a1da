"""Read a study's YAML, with the line of every key for the error messages."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from sb3_coherent_lktd.common import checks


class StudyError(ValueError):
    """A mistake in a study."""


class Section(dict[str, Any]):
    """A YAML mapping that remembers its file and the line of each key."""

    file = ""
    line = 1
    lines: dict[str, int]
    #: The keys that were written as whole numbers
    numbers: frozenset[str] = frozenset()

    @contextmanager
    def at(self, key: str) -> Iterator[Any]:
        """Yield a key's value, and prefix any error raised inside the block with the key's file and line."""
        try:
            yield self.get(key)
        except StudyError:
            raise
        except Exception as error:  # SB3 and the Zoo raise many types of exception for a wrong setting.
            reason = str(error) or type(error).__name__
            raise StudyError(f"{self.file}, line {self.lines.get(key, self.line)}, `{key}`: {reason}") from error

    def allow(self, known: Collection[str], required: Collection[str] = ()) -> None:
        for key in [*(key for key in self if key not in known), *(key for key in required if self.get(key) is None)]:
            with self.at(key):
                raise ValueError("it is missing." if key in known else f"it is unknown. {checks.suggestion(key, known)}")

    def section(self, key: str) -> "Section":
        """Return the mapping under a key, which may be absent or empty."""
        with self.at(key) as value:
            if value is None:
                value = Section()
                value.file, value.line, value.lines = self.file, self.lines.get(key, self.line), {}
            if not isinstance(value, Section):
                raise ValueError(f"it must hold `key: value` lines, but got {value!r}.")
        return value


class _Loader(yaml.SafeLoader):
    """A YAML loader that reads numbers and ``None`` as users intend, keeps keys as written, and refuses duplicate keys."""

    def construct_whole(self, node: yaml.ScalarNode) -> int | str:
        """Read an integer. Standard YAML would read ``1:5`` in base 60, and ``010`` in base 8."""
        return node.value if ":" in node.value else int(node.value) if node.value.isdigit() else self.construct_yaml_int(node)

    def construct_section(self, node: yaml.MappingNode) -> Section:
        section, own = Section(), [key for key, _ in node.value]
        section.file, section.line, section.lines = self.name, node.start_mark.line + 1, {}
        for index, key in enumerate(own):
            if not isinstance(key, yaml.ScalarNode) or key.value in [earlier.value for earlier in own[:index]]:
                problem = f"`{key.value}`: it comes twice" if isinstance(key, yaml.ScalarNode) else "a key must be a name"
                raise StudyError(f"{self.name}, line {key.start_mark.line + 1}, {problem}.")
        self.flatten_mapping(node)
        for key, value in node.value:
            section[key.value], section.lines[key.value] = self.construct_object(value, deep=True), key.start_mark.line + 1
        section.numbers = frozenset(key.value for key, _ in node.value if key.style is None and key.value.isdecimal())
        return section


_Loader.add_constructor("tag:yaml.org,2002:map", _Loader.construct_section)
_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_whole)
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
)
_Loader.add_implicit_resolver("tag:yaml.org,2002:null", re.compile("None$"), ["N"])


def read(path: Path) -> Section:
    try:
        with path.open("rb") as file:
            content = yaml.load(file, _Loader)
    except (OSError, yaml.YAMLError) as error:
        raise StudyError(f"{path} cannot be read: {error}") from error
    if not isinstance(content, Section):
        raise StudyError(f"{path} must hold `key: value` lines.")
    return content


def plain(value: Any) -> Any:
    """Return a copy with ordinary dicts."""
    if isinstance(value, Section):
        return {int(key) if key in value.numbers else key: plain(item) for key, item in value.items()}
    return [plain(item) for item in value] if isinstance(value, list) else value
