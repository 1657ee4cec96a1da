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
    file = open_path(path, "r", suffix="zip")
    try:
        with zipfile.ZipFile(file) as archive:
            header: dict[str, Any] = json.loads(archive.read("data"))
    except (zipfile.BadZipFile, KeyError):
        return {}  # Not a model at all, which SB3's loader reports.
    finally:
        if file is not path:
            file.close()
    version = header.get("format_version", FORMAT_VERSION)
    if version > FORMAT_VERSION:
        raise ValueError(
            f"This model was saved in format {version}, and this release of sb3-coherent-lktd reads formats up to "
            f"{FORMAT_VERSION}. Upgrade the package to load it."
        )
    return header
