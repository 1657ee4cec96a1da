"""A study, and the runs that it expands into."""

import hashlib
import importlib
import json
import re
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import gymnasium as gym

from sb3_coherent_lktd.common import checks
from sb3_coherent_lktd.compare import entries
from sb3_coherent_lktd.compare.reading import Section, read
from sb3_coherent_lktd.zoo.registration import register

KEYS = ("environments", "seeds", "arms", "eval_freq", "eval_episodes", "focus", "baseline", "gym_packages")
ARM_KEYS = ("algo", "config", "entry", "params", "without")


@dataclass(frozen=True)
class Run:
    """Everything that a worker needs for one training run. It refers to no file, so it can be sent to another machine."""

    arm: str
    env: str
    seed: int
    algo: str
    hyperparams: dict[str, Any]
    eval_freq: int
    eval_episodes: int
    gym_packages: list[str]

    @property
    def key(self) -> tuple[str, str, int, str]:
        """The arm, the environment, the seed, and a hash that changes with any setting."""
        settings = json.dumps([self.algo, self.hyperparams, self.eval_freq, self.eval_episodes], sort_keys=True, default=str)
        return self.arm, self.env, self.seed, hashlib.sha256(settings.encode()).hexdigest()[:12]

    @property
    def folder(self) -> Path:
        """The run's log folder. Each arm's folder has the Zoo's layout, with the seed as the experiment's number."""
        name = re.sub(r"[^\w.=-]+", "_", self.arm).strip("._")[:60]
        if name != self.arm:
            name += "-" + hashlib.sha256(self.arm.encode()).hexdigest()[:6]
        return Path(name, self.algo, f"{self.env.replace('/', '-')}_{self.seed}")


@dataclass(frozen=True)
class Study:
    name: str
    arms: list[str]
    #: For each environment, the rewards that count as 0 and as 1, if the study gives them.
    environments: dict[str, tuple[float, float] | None]
    seeds: list[int]
    #: The arm whose probability of improving on each other one is reported.
    focus: str
    runs: list[Run]
    #: The arm whose mean score counts as 1 on each environment, in place of the scale's high end.
    baseline: str | None = None
    #: For each arm and environment that falls back on a ``default`` entry, that entry's file
    fallbacks: dict[tuple[str, str], str] = field(default_factory=dict)

    def only(self, arms: list[str]) -> "Study":
        """Return the study with no other arms than these."""
        for arm in arms:
            if arm not in self.arms:
                raise ValueError(f"the study has no arm `{arm}`. {checks.suggestion(arm, self.arms)}")
        kept = [arm for arm in self.arms if arm in arms]
        focus = self.focus if self.focus in kept else kept[-1]
        runs = [run for run in self.runs if run.arm in kept]
        return replace(self, arms=kept, focus=focus, runs=runs, baseline=self.baseline if self.baseline in kept else None)


def load(path: Path, build_models: bool = True) -> Study:
    """Read a study, and raise a ``StudyError`` for its first mistake.

    :param build_models: Whether to build each arm's model on each environment, which finds wrong hyperparameters.
    """
    register()
    top = read(path)
    top.allow(KEYS, required=KEYS[:3])
    with top.at("seeds") as value:
        seeds = _seeds(value)
    evaluation = []
    for key, default in (("eval_freq", 5000), ("eval_episodes", 10)):
        with top.at(key) as value:
            evaluation.append(checks.count(key, default if value is None else value))
    with top.at("gym_packages") as value:
        packages = _import(value)
    environments, arms = _environments(top), top.section("arms")
    with top.at("arms"):
        if not arms or len({name.casefold() for name in arms}) < len(arms):
            raise ValueError("it needs one arm or more, whose names differ in more than letter case.")
    focus, baseline = _arm_at(top, "focus") or [*arms][-1], _arm_at(top, "baseline")
    with top.at("baseline"):
        if baseline and (bare := [env for env, (_, scale) in environments.items() if scale is None]):
            raise ValueError(f"a gain is counted from the low end of a `scale`, and {bare[0]} has none.")

    cells = [cell for name in arms for cell in _cells(arms, name, environments, path.parent, evaluation[0])]
    for name, env, entry in cells if build_models else ():
        _check_model(arms, name, env, entry)
    # Order the runs by seed, so that a study that is stopped early has the same seeds for every arm.
    runs = [
        Run(name, env, seed, entry.algo, entry.hyperparams, evaluation[0], evaluation[1], packages)
        for seed in seeds
        for name, env, entry in cells
    ]
    scales = {env: scale for env, (_, scale) in environments.items()}
    fallbacks = {(name, env): entry.fallback for name, env, entry in cells if entry.fallback}
    return Study(path.stem, [*arms], scales, seeds, focus, runs, baseline, fallbacks)


def _cells(
    arms: Section, name: str, environments: dict[str, Any], folder: Path, eval_freq: int
) -> list[tuple[str, str, entries.Entry]]:
    """Return an arm's entry for each environment."""
    arm, cells = arms.section(name), []
    arm.allow([*ARM_KEYS, "on"], required=["algo"])
    arm.section("on").allow(environments)
    for env, (steps, _) in environments.items():
        special = arm.section("on").section(env)
        special.allow(ARM_KEYS[1:])
        entry = entries.resolve(arm, special, env, folder)
        for params in (arm.section("params"), special.section("params")):
            with params.at("n_timesteps") as value:
                if steps and value is not None:
                    raise ValueError(f"the `steps` of {env} take its place. Give one of the two.")
        with arms.at(name):
            steps = entry.hyperparams["n_timesteps"] = checks.count(
                "n_timesteps", steps or entry.hyperparams.get("n_timesteps")
            )
            if steps < eval_freq:
                raise ValueError(f"its {steps} steps on {env} end before the first evaluation. Lower `eval_freq`.")
        cells.append((name, env, entry))
    entries.check_without(arm, {key for *_, entry in cells for key in entry.keys})
    return cells


def _check_model(arms: Section, name: str, env: str, entry: entries.Entry) -> None:
    """Build the model. If that fails, report the line of a parameter whose removal fixes it, or else the arm's line."""

    def fault(without: str | None = None) -> Exception | None:
        try:
            entries.build(entry.algo, env, {key: value for key, value in entry.hyperparams.items() if key != without})
        except Exception as error:
            return error
        return None

    if (error := fault()) is not None:
        sections = [each.section("params") for each in (arms.section(name).section("on").section(env), arms.section(name))]
        section, key = next(((each, key) for each in sections for key in each if fault(key) is None), (arms, name))
        with section.at(key):
            raise ValueError(f"{entry.algo} cannot be built on {env}: {error or type(error).__name__}") from error


def _arm_at(top: Section, key: str) -> str | None:
    arms = top.section("arms")
    with top.at(key) as value:
        if value is not None and str(value) not in arms:
            raise ValueError(f"there is no arm `{value}`. {checks.suggestion(str(value), arms)}")
    return None if value is None else str(value)


def _import(value: Any) -> list[str]:
    """Import the modules that register a study's environments. Like a run, this finds those in the working directory."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    names = [*map(str, value)] if isinstance(value, list) else str(value or "").replace(",", " ").split()
    for name in names:
        try:
            importlib.import_module(name)
        except Exception as error:
            raise ValueError(f"`{name}` cannot be imported as a module: {error}") from error
    return names


def _seeds(value: Any) -> list[int]:
    seeds: list[int] = []
    for item in value if isinstance(value, list) else str(value).split(","):
        span = re.fullmatch(r"\s*(\d+)\s*(?:-|\N{EN DASH}|:|\.\.)\s*(\d+)\s*", str(item))
        first, last = map(int, span.groups()) if span else [checks.whole("seed", item)] * 2
        if not first <= last < min(2**32, first + 100_000):
            raise ValueError(f"{item!r} must be a seed below 2**32, or a rising range of at most 100,000 such as 1-5.")
        seeds += range(first, last + 1)
    if not seeds or len({*seeds}) < len(seeds):
        raise ValueError(f"it needs one seed or more, each once, but got {value!r}.")
    return seeds


def _environments(top: Section) -> dict[str, tuple[int | None, tuple[float, float] | None]]:
    """Return each environment's steps and scale. The study may give a mapping, a list of names or one name."""
    section = top["environments"]
    if not isinstance(section, Section):
        names = [*map(str, section)] if isinstance(section, list) else [name.strip() for name in str(section).split(",")]
        section = Section(dict.fromkeys(names))
        section.file, section.line, section.lines = top.file, top.lines["environments"], {}
    with top.at("environments"):
        if not section:
            raise ValueError("it needs one or more.")
    result = {}
    for env in section:
        with section.at(env):
            if env not in gym.registry:
                raise ValueError(f"gymnasium has no such environment. {checks.suggestion(env, gym.registry)}")
        options = section.section(env)
        options.allow(["steps", "scale"])
        with options.at("steps") as value:
            steps = checks.optional(checks.count)("steps", value)
        with options.at("scale") as value:
            scale = tuple(checks.finite("scale", end) for end in value) if isinstance(value, list) else value
            if scale is not None and not (isinstance(scale, tuple) and len(scale) == 2 and scale[0] < scale[1]):
                checks.refuse("scale", value, "[low, high], the rewards that count as 0 and as 1")
        result[env] = steps, scale
    return result
