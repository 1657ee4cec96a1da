"""Spread runs over local processes or a Ray cluster, and yield each as it ends."""

import dataclasses
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import joblib

from sb3_coherent_lktd.compare import entries, worker
from sb3_coherent_lktd.compare.study import Run

Outcome = tuple[Run, dict[str, Any], dict[str, bytes]]

CHILD = Path(__file__).with_name("child.py").read_text(encoding="utf-8")


def _order(run: Run) -> dict[str, Any]:
    """Return the description of a run that is sent to a worker."""
    return dataclasses.asdict(run) | {"hyperparams": entries.typed(run.algo, run.hyperparams), "directory": os.getcwd()}


def _own_modules() -> dict[str, bytes]:
    """Return the source of the user's modules, by relative path: those imported so far from the working directory."""
    sources = {}
    for name, module in sys.modules.copy().items():
        for relative in (f"{name.replace('.', '/')}.py", f"{name.replace('.', '/')}/__init__.py"):
            is_own = getattr(module, "__dict__", {}).get("__file__") == str(Path(relative).absolute())
            if is_own and not name.startswith("sb3_coherent_lktd"):
                sources[relative] = Path(relative).read_bytes()
    return sources


def locally(runs: list[Run], jobs: int) -> Iterator[Outcome]:
    def execute(run: Run) -> Outcome:
        return run, *worker.execute(_order(run), CHILD)

    # Threads are enough, since each only waits for its own process.
    parallel = joblib.Parallel(jobs, backend="threading", batch_size=1, return_as="generator_unordered")
    return parallel(map(joblib.delayed(execute), runs))


def on_ray(runs: list[Run], address: str) -> Iterator[Outcome]:
    """Run on a Ray cluster, with one CPU for each run. If a worker or node dies, its run is retried up to three times."""
    import ray

    ray.init(address=address, log_to_driver=False)
    ray.cloudpickle.register_pickle_by_value(worker)
    try:
        execute, child = ray.remote(num_cpus=1, max_retries=3)(worker.execute), ray.put(CHILD)
        modules = ray.put(_own_modules())
        pending = {execute.remote(_order(run), child, modules): run for run in runs}
        while pending:
            (done,), _ = ray.wait([*pending])
            try:
                result, files = ray.get(done)
            except ray.exceptions.RayError as error:
                result, files = worker.failure(f"{type(error).__name__}: {str(error).strip().rpartition(chr(10))[2]}"), {}
            yield pending.pop(done), result, files
    finally:
        ray.shutdown()
