"""Spread runs over local processes or a Ray cluster, and yield each as it ends."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import joblib

from comparison import worker
from comparison.study import Run

Outcome = tuple[Run, dict[str, Any], dict[str, bytes]]

CHILD = Path(__file__).with_name("child.py").read_text(encoding="utf-8")


def locally(runs: list[Run], jobs: int) -> Iterator[Outcome]:
    def execute(run: Run) -> Outcome:
        return run, *worker.execute(dataclasses.asdict(run), CHILD)

    # Threads are enough, since each only waits for its own process.
    parallel = joblib.Parallel(jobs, backend="threading", batch_size=1, return_as="generator_unordered")
    return parallel(map(joblib.delayed(execute), runs))


def on_ray(runs: list[Run], address: str) -> Iterator[Outcome]:
    """Each run takes one of the cluster's CPUs. One whose worker or node dies is started again, up to three times."""
    import ray

    ray.init(address=address, log_to_driver=False)
    ray.cloudpickle.register_pickle_by_value(worker)
    try:
        execute, child = ray.remote(num_cpus=1, max_retries=3)(worker.execute), ray.put(CHILD)
        pending = {execute.remote(dataclasses.asdict(run), child): run for run in runs}
        while pending:
            (done,), _ = ray.wait([*pending])
            try:
                result, files = ray.get(done)
            except ray.exceptions.RayError as error:
                result, files = worker.failure(f"{type(error).__name__}: {str(error).strip().rpartition(chr(10))[2]}"), {}
            yield pending.pop(done), result, files
    finally:
        ray.shutdown()
