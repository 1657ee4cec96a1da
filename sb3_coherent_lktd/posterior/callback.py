"""A callback that collects an ensemble from SB3's own DQN."""

import os
import time
from typing import Any

import torch as th
from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import BaseCallback
from torch.utils.hooks import RemovableHandle

from sb3_coherent_lktd.common import saving
from sb3_coherent_lktd.posterior.ensemble import Ensemble, EnsembleSettings, read_state
from sb3_coherent_lktd.posterior.estimation import Effort
from sb3_coherent_lktd.posterior.intervals import Intervals
from sb3_coherent_lktd.posterior.predictor import EnsemblePredictor

#: The seconds between two saves during training
SAVE_INTERVAL = 60


class QEnsembleCallback(EnsemblePredictor, BaseCallback):
    """Collect an ensemble from a stock ``DQN``, and answer ``predict_q`` from it. The ensemble persists across ``learn``
    calls.

    :param ensemble_size: How many samples are kept. By default as many as fit in 32 MB, and at most 1,000.
    :param ensemble_interval: The updates between two samples. By default a full ensemble spans 5,000.
    :param max_storage_mb: The limit on the ensemble's memory.
    :param save_path: Where to :meth:`save`: when training ends, and before that once a minute and whenever the model is saved.
    """

    def __init__(
        self,
        ensemble_size: int | None = None,
        ensemble_interval: int | None = None,
        *,
        max_storage_mb: float = 4096,
        save_path: str | os.PathLike[str] | None = None,
        verbose: int = 0,
    ) -> None:
        super().__init__(verbose)
        self.settings = EnsembleSettings(ensemble_size, ensemble_interval, max_storage_mb)
        self.save_path = save_path and os.fspath(save_path)
        self._intervals = Intervals()
        self._hooks: dict[str, RemovableHandle] = {}

    @property
    def _owner(self) -> Any:
        return self.model

    def _default_estimator(self) -> str:
        return "checked" if getattr(self._owner.policy.optimizer, "has_default_temperature", False) else "ensemble"

    def _init_callback(self) -> None:
        if not isinstance(self.model, DQN):
            raise ValueError(f"QEnsembleCallback needs a DQN, but got {type(self.model).__name__}.")
        ensemble = Ensemble(self.model.q_net, self.settings)
        if hasattr(self, "ensemble") and self.model._n_updates:  # A model that is still untrained starts a new chain.
            ensemble.load_state_dict(self.ensemble.state_dict())
        self.ensemble = ensemble

    def _on_training_start(self) -> None:
        self._unhook("step", "save")  # Ctrl-C skips `on_training_end`, so the last run may have left its hooks.
        self._run, self._next_save = self.model.start_time, 0.0
        self._hooks["save"] = self._owner.policy.optimizer.register_state_dict_pre_hook(lambda _: self._save_progress())

    def _on_rollout_start(self) -> None:
        self._unhook("step")
        if time.monotonic() >= self._next_save:
            self._save_progress()

    def _on_step(self) -> bool:
        return True

    def _on_rollout_end(self) -> None:
        self._unhook("step")
        self._hooks["step"] = self._owner.policy.optimizer.register_step_post_hook(self._record_update)

    def _on_training_end(self) -> None:
        self._unhook("step", "save")
        if self.save_path:
            self.save(self.save_path)

    def _record_update(self, optimizer: th.optim.Optimizer, *_: Any) -> None:
        if self.model.start_time == self._run:
            self.ensemble.record_update(optimizer)

    def _save_progress(self) -> None:
        if self.save_path and self.ensemble and self.model.start_time == self._run:
            self._write(self.save_path, Effort.NETWORKS)
            self._next_save = time.monotonic() + SAVE_INTERVAL

    def _unhook(self, *names: str) -> None:
        for name in self._hooks.keys() & names:
            self._hooks.pop(name).remove()

    def save(self, path: saving.ModelPath) -> None:
        """Write the ensemble to a file of its own, since a stock model's zip has no place for it. The suffix is ``.pt``."""
        if not hasattr(self, "ensemble"):
            raise ValueError("There is no ensemble yet. Pass this callback to `learn` first.")
        self._write(path, Effort.TRIAL)

    def _write(self, path: saving.ModelPath, effort: Effort) -> None:
        state = self.ensemble.state_dict() | {"intervals": self._intervals_state(effort)}
        with saving.replacing(path, "pt") as file:
            th.save(state, file)  # type: ignore[arg-type]

    @classmethod
    def load(cls, path: saving.ModelPath, model: DQN, **kwargs: Any) -> "QEnsembleCallback":
        """Return a callback that answers for ``model`` at once, and goes on collecting if it is passed to ``learn``.

        :param kwargs: Constructor arguments to change.
        """
        with saving.opened(path, "r", "pt") as file:
            state = read_state(file, path, "A new QEnsembleCallback starts without it.")  # type: ignore[arg-type]
        callback = cls(**{"ensemble_size": state["size"], "ensemble_interval": state["interval"]} | kwargs)
        callback.init_callback(model)
        callback.ensemble.load_state_dict(state)
        if state.get("intervals"):
            callback._intervals.load_state_dict(state["intervals"], model)
        return callback
