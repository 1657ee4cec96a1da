"""Carry out a run on whichever machine this is. Ray sends this module by value, so it imports no other of the scripts."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import yaml


def execute(run: dict[str, Any], child: str) -> tuple[dict[str, Any], dict[str, bytes]]:
    """Return the run's result, and its Zoo logs by relative path. Models are not kept.

    :param run: The fields of a ``Run``.
    :param child: The text of ``child.py``.
    """
    started, hyperparams = time.perf_counter(), dict(run["hyperparams"])
    callbacks = hyperparams.get("callback") or []
    hyperparams["callback"] = [*(callbacks if isinstance(callbacks, list) else [callbacks]), "__main__.Recorder"]
    options = {"algo": run["algo"], "env": run["env"], "seed": run["seed"], "conf-file": "entry.yml", "num-threads": 1}
    options |= {
        "eval-freq": run["eval_freq"],
        "eval-episodes": run["eval_episodes"],
        "n-eval-envs": min(run["eval_episodes"], 10),
    }
    command = [
        sys.executable,
        "-c",
        child,
        "--device=cpu",
        "--verbose=0",
        *(f"--{key}={value}" for key, value in options.items()),
    ]
    if packages := run.get("gym_packages"):
        command += ["--gym-packages", *packages]
    # The Zoo gives an entry's `env_kwargs` to the training environments only. It evaluates this flag's values as Python.
    if env_kwargs := hyperparams.get("env_kwargs"):
        command += ["--eval-env-kwargs"]
        command += [f"{key}:yaml.safe_load({yaml.safe_dump(value)!r})" for key, value in env_kwargs.items()]
    # The user's own wrappers and callbacks stay importable from where the command was given.
    paths = [os.getcwd(), *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    variables = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(map(os.path.abspath, paths))}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "entry.yml").write_text(yaml.safe_dump({run["env"]: hyperparams}))
        with (folder / "output.txt").open("wb") as output:
            streams = {"stdin": subprocess.PIPE, "stdout": output, "stderr": output}
            # In a session of its own, because the Zoo answers Ctrl-C by ending the run as if it were complete.
            with subprocess.Popen(command, cwd=folder, env=variables, start_new_session=True, **streams) as process:
                status = process.wait()
        printed = (folder / "output.txt").read_bytes()
        if status == 0 and (folder / "curves.json").exists():
            result = {"status": "finished", **json.loads((folder / "curves.json").read_text())}
        else:
            result = failure(f"exit status {status}: {printed.decode(errors='replace').strip().rpartition(chr(10))[2]}")
        files = {"output.txt": printed}
        for logs in folder.glob("logs/*/*"):
            kept = [path for path in logs.rglob("*") if path.is_file() and path.suffix not in (".zip", ".pkl")]
            files |= {path.relative_to(logs).as_posix(): path.read_bytes() for path in kept}
    return result | {"seconds": round(time.perf_counter() - started)}, files


def failure(reason: str) -> dict[str, Any]:
    return {"status": "failed", "error": reason[:300]}
