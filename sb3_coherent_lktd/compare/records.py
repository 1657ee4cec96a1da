"""A study's results: a line of compact curves for each run, and the Zoo's logs."""

import contextlib
import json
import os
import shutil
from pathlib import Path
from typing import Any

from sb3_coherent_lktd.common import saving
from sb3_coherent_lktd.compare.stamp import code_stamp
from sb3_coherent_lktd.compare.study import Run, Study

Record = dict[str, Any]


def read(path: Path, study: Study) -> list[tuple[Run, Record | None]]:
    """Pair each of the study's runs with its latest record under the current settings, or with ``None``."""
    records = {}
    for line in path.read_bytes().splitlines() if path.exists() else []:
        record = None
        with contextlib.suppress(ValueError):  # Skip a line that was truncated when the process was killed.
            record = json.loads(line)
        if isinstance(record, dict):
            saving.check_version(record["format_version"])
            records[record["arm"], record["env"], record["seed"], record["settings"]] = record
    return [(run, records.get(run.key)) for run in study.runs]


def write(path: Path, logs: Path, run: Run, result: Record, files: dict[str, bytes]) -> None:
    """Write the Zoo's log files, and then append the record that marks the run as done.

    A failed run's files go to a separate folder, so that the Zoo's plots do not include them.
    """
    partial, finished, failed = (logs / kind / run.folder for kind in (".partial", "", ".failed"))
    target = finished if result["status"] == "finished" else failed
    for folder in (partial, finished, failed):
        shutil.rmtree(folder, ignore_errors=True)
    partial.mkdir(parents=True)
    for name, content in files.items():
        (partial / name).parent.mkdir(parents=True, exist_ok=True)
        (partial / name).write_bytes(content)
    target.parent.mkdir(parents=True, exist_ok=True)
    partial.rename(target)

    record = dict(zip(("arm", "env", "seed", "settings"), run.key, strict=True)) | {"format_version": saving.FORMAT_VERSION}
    record["code"] = code_stamp()
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+b") as file:
        file.seek(max(file.tell() - 1, 0))
        start = b"" if file.read() in (b"", b"\n") else b"\n"
        file.write(start + json.dumps(record | result, separators=(",", ":")).encode() + b"\n")
        file.flush()
        os.fsync(file.fileno())
