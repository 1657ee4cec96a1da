"""An ensemble for a stock DQN."""

import os
from typing import Any

import torch as th
from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import BaseCallback
from torch.utils.hooks import RemovableHandle

from sb3_coherent_lktd.common import saving
from sb3_coherent_lktd.posterior.ensemble import ARGUMENTS, Ensemble
from sb3_coherent_lktd.posterior.predictor import EnsemblePredictor


class QEnsembleCallback(EnsemblePredictor, BaseCallback):
    """Collect an ensemble from a stock ``DQN``, and answer ``predict_q`` from it. It goes on across calls of ``learn``.

    :param ensemble_size: How many samples are kept. By default as many as fit in 32 MB, and at most 1,000.
    :param ensemble_interval: The updates between two samples. By default a full ensemble spans 5,000.
    :param max_storage_mb: Most memory for the ensemble.
    :param save_path: Where to :meth:`save` when training ends.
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
        given = locals()
        self._arguments = [read(name, given[name]) for name, read in ARGUMENTS.items()]
        self.save_path = save_path and os.fspath(save_path)
        self._hook: RemovableHandle | None = None

    @property
    def _dqn(self) -> Any:
        return self.model

    def _init_callback(self) -> None:
        if not isinstance(self.model, DQN):
            raise ValueError(f"QEnsembleCallback needs a DQN, but got {type(self.model).__name__}.")
        ensemble = Ensemble(self.model.q_net, *self._arguments)
        if hasattr(self, "ensemble") and self.model._n_updates:  # A model that is still untrained starts a new chain.
            ensemble.load_state_dict(self.ensemble.state_dict())
        self.ensemble = ensemble

    def _on_training_start(self) -> None:
        self._unhook()  # A run that raised has not ended.
        self._hook = self._dqn.policy.optimizer.register_step_post_hook(lambda *_: self.ensemble.record_update())

    def _on_step(self) -> bool:
        return True

    def _on_training_end(self) -> None:
        self._unhook()
        if self.save_path:
            self.save(self.save_path)

    def _unhook(self) -> None:
        if self._hook:
            self._hook.remove()

    def save(self, path: saving.ModelPath) -> None:
        """Write the ensemble to a file of its own, since a stock model's zip has no place for it. The suffix is ``.pt``."""
        if not hasattr(self, "ensemble"):
            raise ValueError("There is no ensemble yet. Pass this callback to `learn` first.")
        with saving.replacing(path, "pt") as file:
            th.save(self.ensemble.state_dict(), file)  # type: ignore[arg-type]

    @classmethod
    def load(cls, path: saving.ModelPath, model: DQN, **kwargs: Any) -> "QEnsembleCallback":
        """Return a callback that answers for ``model`` at once, and goes on collecting if it is passed to ``learn``.

        :param kwargs: Constructor arguments to change.
        """
        with saving.opened(path, "r", "pt") as file:
            state = th.load(file, weights_only=True)  # type: ignore[arg-type]
        if not (isinstance(state, dict) and "format_version" in state):
            raise ValueError(f"{path} is not a file that QEnsembleCallback has saved.")
        saving.check_version(state["format_version"])
        callback = cls(**{"ensemble_size": state["size"], "ensemble_interval": state["interval"]} | kwargs)
        callback.init_callback(model)
        callback.ensemble.load_state_dict(state)
        return callback
