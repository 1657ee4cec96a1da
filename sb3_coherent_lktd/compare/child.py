"""One run: the Zoo's ``train``, with a callback that writes ``curves.json`` if and only if training completes.

This file's source is sent to a worker, which runs it with the Zoo's arguments. The output goes to ``RUN_FOLDER``.
"""

import json
import os
import sys
import threading
import time
import traceback
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback

FOLDER = Path(os.environ.get("RUN_FOLDER", ""))
MOST_WARNINGS = 5
warned: list[str] = []


class Recorder(BaseCallback):
    """Records the training episodes' rewards, and the continuity cost (the mean squared change of action) of any algorithm."""

    def __init__(self) -> None:
        super().__init__()
        self.started = time.process_time()
        self.episodes: list[tuple[int, float]] = []
        self.changes, self.pairs = 0.0, 0
        self.last: tuple[np.ndarray, np.ndarray] | None = None

    def _on_training_start(self) -> None:
        for callback in self.locals["callback"].callbacks:
            if isinstance(callback, EvalCallback):
                callback.deterministic = True  # The Zoo evaluates stochastically on Atari and MiniGrid.

    def _on_step(self) -> bool:
        if "infos" not in self.locals:  # ARS has its own training loop, which does not expose the steps.
            return True
        self.episodes += [
            (self.num_timesteps, float(info["episode"]["r"])) for info in self.locals["infos"] if "episode" in info
        ]
        space = self.model.action_space
        if isinstance(space, spaces.Box):
            actions = self.locals.get("clipped_actions", self.locals["actions"]) / np.where(
                space.high > space.low, space.high - space.low, 1
            )
            if self.last is not None:
                changes = (actions - self.last[0])[~self.last[1]]
                self.changes, self.pairs = self.changes + float(np.square(changes).sum()), self.pairs + changes.size
            self.last = actions, np.array(self.locals["dones"], dtype=bool)
        return True

    def _on_training_end(self) -> None:
        if (path := next(FOLDER.rglob("evaluations.npz"), None)) is None:
            if error := sys.exc_info()[1]:  # An algorithm may call this while an exception is propagating.
                raise error
            raise RuntimeError(f"Training stopped at step {self.num_timesteps}, before its first evaluation.")
        evaluations = np.load(path)
        steps = evaluations["timesteps"].tolist()
        training: list[float | None] = []
        ends, rewards = np.array(self.episodes).reshape(-1, 2).T
        for start, stop in zip([0, *steps], steps, strict=False):
            within = rewards[(start < ends) & (ends <= stop)]
            training.append(float(f"{within.mean():.4g}") if len(within) else training[-1] if training else None)
        curves = {
            "steps": steps,
            "evaluation": [float(f"{reward:.4g}") for reward in evaluations["results"].mean(axis=1)],
            "training": training,
            "continuity_cost": float(f"{self.changes / self.pairs:.4g}") if self.pairs else None,
            "processor_seconds": round(time.process_time() - self.started, 1),
            "warnings": [*dict.fromkeys(warned)][:MOST_WARNINGS],
        }
        (FOLDER / "curves.json").write_text(json.dumps(curves, allow_nan=False))


def note_warning(message: Warning | str, *args: Any) -> None:
    warned.append(str(message)[:300])
    show_warning(message, *args)


def end_with_parent() -> None:
    """Exit when the parent process dies. The parent holds standard input open, so the read returns however it dies."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=end_with_parent, daemon=True).start()
    from rl_zoo3.train import train

    import sb3_coherent_lktd

    th.set_flush_denormal(True)  # Adam's moments for dead units decay into denormal numbers, which are slow on Intel.
    sb3_coherent_lktd.register()
    show_warning, warnings.showwarning = warnings.showwarning, note_warning  # type: ignore[assignment]
    try:
        train()
    except Exception as error:  # Save it separately: it may span many lines, and other output may follow it.
        (FOLDER / "error.txt").write_text("".join(traceback.format_exception_only(error)).strip(), encoding="utf-8")
        raise
