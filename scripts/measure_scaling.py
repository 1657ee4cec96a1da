"""Measure how CoherentPPO's time and stored messages grow with the length of a rollout."""

import statistics
import time

import torch as th
from result_files import print_table

from sb3_coherent_lktd import CoherentPPO

REPEATS = 3
#: n_steps, sequence_length, batch_size
SETTINGS = [(2048, 32, 64), (20480, 32, 64), (20480, 320, 640), (2048, None, 64), (20480, None, 64)]


def measure(n_steps: int, sequence_length: int | None, batch_size: int) -> tuple[int, int, float]:
    """Return the blocks, their messages' bytes, and the CPU seconds of one rollout and its update."""
    model = CoherentPPO(
        "MlpPolicy",
        "Pendulum-v1",
        n_steps=n_steps,
        batch_size=batch_size,
        sequence_length=sequence_length,
        seed=0,
        device="cpu",
    )
    started = time.process_time()
    messages = model.learn(n_steps).rollout_buffer.messages
    return len(messages.mean), sum(part.nbytes for part in messages), time.process_time() - started


def main() -> None:
    th.set_num_threads(1)
    measure(64, 32, 64)  # The first call pays for lazy imports.
    rounds = [[measure(*settings) for settings in SETTINGS] for _ in range(REPEATS)]
    rows = []
    for settings, runs in zip(SETTINGS, zip(*rounds, strict=True), strict=True):
        blocks, size, _ = runs[0]
        seconds = statistics.median(run[2] for run in runs)
        rows.append([*settings, blocks, f"{size / 2**20:.2f}", f"{seconds:.1f}", f"{1e6 * seconds / settings[0]:.0f}"])
    print_table(["`n_steps`", "`sequence_length`", "`batch_size`", "Blocks", "Messages, MB", "Seconds", "µs a step"], rows)


if __name__ == "__main__":
    main()
