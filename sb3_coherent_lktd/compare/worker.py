"""Execute one run on this machine. Ray pickles this module by value, so it must not import the rest of the package."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import yaml


def execute(
    run: dict[str, Any], child: str, modules: dict[str, bytes] | None = None
) -> tuple[dict[str, Any], dict[str, bytes]]:
    """Return the run's result, and its Zoo logs by relative path. Models are not kept.

    :param run: The fields of a ``Run``, and the ``directory`` that the command was started in.
    :param child: The source of ``child.py``.
    :param modules: The source of the user's own modules, by relative path, for a machine that lacks that directory.
    """
    started, hyperparams = time.perf_counter(), dict(run["hyperparams"])
    callbacks = hyperparams.get("callback") or []
    hyperparams["callback"] = [*(callbacks if isinstance(callbacks, list) else [callbacks]), "__main__.Recorder"]
    # Run in the directory where the study was checked, so that relative paths and imports resolve in the same way.
    directory = run.get("directory", os.getcwd())
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for relative, source in (modules or {}).items():
            (folder / "modules" / relative).parent.mkdir(parents=True, exist_ok=True)
            (folder / "modules" / relative).write_bytes(source)
        (folder / "entry.yml").write_text(yaml.safe_dump({run["env"]: hyperparams}))
        paths = [*filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)), str(folder / "modules")]
        variables = {"OMP_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(map(os.path.abspath, paths)), "RUN_FOLDER": name}
        command = [sys.executable, "-c", child, *_arguments(run, folder)]
        with (folder / "output.txt").open("wb") as output:
            options: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": output, "stderr": output}
            options |= {"cwd": directory if os.path.isdir(directory) else folder, "env": os.environ | variables}
            # Keep Ctrl-C from reaching the child process, because the Zoo would end the run as if it were complete.
            with subprocess.Popen(command, start_new_session=True, **options) as process:
                status = process.wait()
        printed = (folder / "output.txt").read_bytes()
        if status == 0 and (folder / "curves.json").exists():
            result = {"status": "finished", **json.loads((folder / "curves.json").read_text())}
        elif (folder / "error.txt").exists():
            result = failure((folder / "error.txt").read_text(encoding="utf-8"))
        else:
            result = failure(f"exit status {status}: {printed.decode(errors='replace').strip().rpartition(chr(10))[2]}")
        files = {"output.txt": printed}
        for logs in folder.glob("logs/*/*"):
            kept = [path for path in logs.rglob("*") if path.is_file() and path.suffix not in (".zip", ".pkl")]
            files |= {path.relative_to(logs).as_posix(): path.read_bytes() for path in kept}
    return result | {"seconds": round(time.perf_counter() - started)}, files


def _arguments(run: dict[str, Any], folder: Path) -> list[str]:
    """Return the arguments of the Zoo's ``train``."""
    options = {"algo": run["algo"], "env": run["env"], "seed": run["seed"], "device": "cpu", "num-threads": 1, "verbose": 0}
    options |= {"conf-file": folder / "entry.yml", "log-folder": folder / "logs", "eval-freq": run["eval_freq"]}
    options |= {"eval-episodes": run["eval_episodes"], "n-eval-envs": min(run["eval_episodes"], 10)}
    arguments = [f"--{key}={value}" for key, value in options.items()]
    if packages := run.get("gym_packages"):
        arguments += ["--gym-packages", *packages]
    # The Zoo gives an entry's `env_kwargs` to the training environments only. It evaluates this flag's values as Python.
    if env_kwargs := run["hyperparams"].get("env_kwargs"):
        arguments += ["--eval-env-kwargs"]
        arguments += [f"{key}:yaml.safe_load({yaml.safe_dump(value)!r})" for key, value in env_kwargs.items()]
    return arguments


def failure(reason: str) -> dict[str, Any]:
    return {"status": "failed", "error": reason[:300]}
