"""Resolve an arm of a study to the Zoo entry (one environment's hyperparameters) that it trains with."""

import argparse
import contextlib
import copy
import inspect
import io
import tempfile
import typing
from pathlib import Path
from typing import Any, NamedTuple

import rl_zoo3
import yaml
from rl_zoo3.exp_manager import ExperimentManager

from sb3_coherent_lktd.common import checks
from sb3_coherent_lktd.compare.reading import Section, plain
from sb3_coherent_lktd.zoo.registration import find_config


class Entry(NamedTuple):
    algo: str
    hyperparams: dict[str, Any]
    #: The entry's keys before the study's changes
    keys: set[str]
    #: The config file's name, if this is its ``default`` entry and the study did not ask for that
    fallback: str | None


def config_path(name: str, folder: Path | None) -> Path:
    """Return the path of a config: the user's own in ``folder`` if it exists, or else ours or the Zoo's of that name."""
    path = Path(name).expanduser()
    if folder and (folder / path).exists():
        return folder / path
    return find_config(path, Path(rl_zoo3.__file__).parent / "hyperparams") or (folder or Path()) / path


def entry_name(entries: dict[str, Any], env: str) -> str:
    """Return the name of the entry that the Zoo would use for an environment."""
    return env if env in entries else "atari" if ExperimentManager.is_atari(env) else "default"


def resolve(arm: Section, special: Section, env: str, folder: Path) -> Entry:
    """Return an arm's Zoo entry for one environment, with the study's changes.

    :param special: The arm's overrides for that environment.
    """
    with arm.at("algo") as value:
        if (algo := str(value).strip().lower()) not in rl_zoo3.ALGOS:
            raise ValueError(f"the Zoo has no `{value}`. {checks.suggestion(algo, rl_zoo3.ALGOS)}")
    with (special if "config" in special else arm).at("config") as value:
        path = config_path(str(value), folder) if value else config_path(f"{algo}.yml", None)
        entries = yaml.safe_load(path.read_bytes())
        if not isinstance(entries, dict):
            raise ValueError(f"{path} is not a Zoo config in YAML.")
    with (special if "entry" in special else arm).at("entry") as value:
        if (name := value or entry_name(entries, env)) not in entries:
            raise ValueError(f"{path.name} has no entry for {value or env}. {checks.suggestion(str(value or env), entries)}")
        fallback = path.name if name == "default" and not value else None
    hyperparams = dict(entries[name])
    for section in (arm, special):
        if section is special:
            check_without(special, {*hyperparams})
        hyperparams = {key: item for key, item in hyperparams.items() if key not in _without(section)}
        hyperparams |= plain(section.section("params"))
    return Entry(algo, hyperparams, {*entries[name]}, fallback)


def _without(section: Section) -> list[str]:
    value = section.get("without") or []
    return [*map(str, value)] if isinstance(value, list) else str(value).replace(",", " ").split()


def check_without(section: Section, keys: set[str]) -> None:
    """Raise if the section's ``without`` names a key that is not among ``keys``."""
    with section.at("without"):
        for key in _without(section):
            if key not in keys:
                raise ValueError(f"the entry has no `{key}`. {checks.suggestion(key, keys)}")


def typed(algo: str, hyperparams: dict[str, Any]) -> dict[str, Any]:
    """Convert each number to the type that the class declares.

    SB3 would accept ``1e1`` epochs or a gamma of "0,9", and fail only later.
    """
    parameters = inspect.signature(rl_zoo3.ALGOS[algo]).parameters
    declared = {name: each.annotation for name, each in parameters.items()} | {"n_envs": int, "frame_stack": int}
    result = copy.deepcopy(hyperparams)
    for name in hyperparams.keys() & declared.keys():
        kinds = {*(typing.get_args(declared[name]) or [declared[name]])} - {type(None)}
        if isinstance(value := hyperparams[name], str | float) and kinds and kinds <= {int, float}:
            if isinstance(value, str):
                value = checks.optional(checks.finite)(name, value)
            if value is not None and kinds == {int}:
                value = int(value) if value.is_integer() else checks.refuse(name, value, "a whole number")
        elif name == "train_freq" and isinstance(value, float) and value.is_integer():
            value = int(value)
        result[name] = value
    return result


def build(algo: str, env: str, hyperparams: dict[str, Any]) -> None:
    """Build the model, as the Zoo would for a run."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        (config := Path(folder, "entry.yml")).write_text(yaml.safe_dump({env: typed(algo, hyperparams)}))
        options: dict[str, Any] = {"config": str(config), "eval_freq": 0, "save_freq": 0, "verbose": 0, "device": "cpu"}
        setup: Any = ExperimentManager(argparse.Namespace(), algo, env, folder, **options).setup_experiment()
        setup[0].get_env().close()
