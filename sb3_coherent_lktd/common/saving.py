"""The format version of saved files, and atomic writing, so that a failed save keeps the earlier file."""

import contextlib
import io
import json
import os
import pathlib
import shutil
import uuid
import zipfile
from collections.abc import Iterator
from typing import Any

import torch as th
from stable_baselines3.common.save_util import open_path

#: Raise it when a release writes something that the last one would misread, and add to `migrations`.
FORMAT_VERSION = 4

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


def read_member(path: ModelPath, name: str, remedy: str = "") -> bytes | None:
    """Return one file from a model's zip. ``None`` if it is missing, or if ``path`` is no zip, which SB3's loader reports."""
    with opened(path, "r", "zip") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                return archive.read(name) if name in archive.namelist() else None
        except zipfile.BadZipFile as error:
            if zipfile.is_zipfile(file):
                raise ValueError(f"The saved model is damaged: {error}. {remedy}".strip()) from error
            return None


def attach(content: io.BytesIO, name: str, state: Any) -> None:
    """Add a file to a model's zip. Its suffix is not ``.pth``, which SB3's loader would take for one of its own."""
    with zipfile.ZipFile(content, "a") as archive, archive.open(f"{name}.pt", "w", force_zip64=True) as file:
        th.save(state, file)


def opened(path: ModelPath, mode: str, suffix: str) -> contextlib.AbstractContextManager[io.BufferedIOBase]:
    """Open a path by SB3's rules for suffixes and missing folders. A file that is open already stays open."""
    file = open_path(path, mode, suffix=suffix)
    return contextlib.nullcontext(file) if file is path else file


@contextlib.contextmanager
def replacing(path: ModelPath, suffix: str) -> Iterator[io.BufferedIOBase]:
    """Open a file for writing that takes the place of ``path`` once it is complete."""
    target = None
    if isinstance(path, str | pathlib.Path):
        target = pathlib.Path(path if pathlib.Path(path).suffix else f"{pathlib.Path(path)}.{suffix}").resolve()
    if target is None or (target.exists() and not target.is_file()):  # An open file, a folder or a device
        with opened(path, "w", suffix) as file:
            yield file
        return
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with opened(partial, "w", suffix) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, partial)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
