"""The format number that saved models carry."""

import io
import json
import pathlib
import zipfile
from typing import Any

from stable_baselines3.common.save_util import open_path

#: Raise it when a release writes something that the last one would misread, and migrate the older formats on load.
FORMAT_VERSION = 1

ModelPath = str | pathlib.Path | io.BufferedIOBase


def read_header(path: ModelPath) -> dict[str, Any]:
    """Return a saved model's attributes, with nothing unpickled, and refuse a newer format.

    Call it before loading: unpickling could fail first, on a class that this release lacks.
    """
    header: dict[str, Any] = json.loads(read_member(path, "data") or "{}")
    check_version(header.get("format_version", FORMAT_VERSION))
    return header


def check_version(version: int) -> None:
    if version > FORMAT_VERSION:
        raise ValueError(
            f"This file was saved in format {version}, and this release of sb3-coherent-lktd reads formats up to "
            f"{FORMAT_VERSION}. Upgrade the package to load it."
        )


def read_member(path: ModelPath, name: str) -> bytes | None:
    """Return one file of a model's zip. ``None`` if it has none, or is no zip, which SB3's loader reports."""
    file = open_path(path, "r", suffix="zip")
    try:
        with zipfile.ZipFile(file) as archive:
            return archive.read(name) if name in archive.namelist() else None
    except zipfile.BadZipFile as error:
        if zipfile.is_zipfile(file):
            raise ValueError(f"The saved model is damaged: {error}") from error
        return None
    finally:
        if file is not path:
            file.close()


def write(path: ModelPath, content: io.BytesIO, suffix: str) -> None:
    """Write to a path by SB3's rules for suffixes and missing folders, or to an open file."""
    file = open_path(path, "w", suffix=suffix)
    try:
        file.write(content.getbuffer())
    finally:
        if file is not path:
            file.close()
