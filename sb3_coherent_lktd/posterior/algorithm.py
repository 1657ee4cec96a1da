"""What a model keeps for ``predict_q``, and saves in its zip."""

import io
from collections.abc import Callable
from typing import Any, TypeVar

import torch as th

from sb3_coherent_lktd.common import saving
from sb3_coherent_lktd.common.algorithm import CheckedAlgorithm
from sb3_coherent_lktd.common.settings import View
from sb3_coherent_lktd.posterior.ensemble import Ensemble, EnsembleSettings, read_state
from sb3_coherent_lktd.posterior.intervals import HasIntervals
from sb3_coherent_lktd.posterior.predictor import EnsemblePredictor

SelfIntervals = TypeVar("SelfIntervals", bound="IntervalAlgorithm")
SelfEnsemble = TypeVar("SelfEnsemble", bound="EnsembleAlgorithm")

_REMEDY = "Pass `ensemble_size=0` to `load` to go without it."


class IntervalAlgorithm(HasIntervals, CheckedAlgorithm):
    """Saves the closed-form values with the model, so that a loaded one needs no buffer."""

    def _attachments(self) -> dict[str, Callable[[], Any]]:
        return super()._attachments() | {"intervals": self._intervals_state}

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_solved"]

    @classmethod
    def load(cls: type[SelfIntervals], path: saving.ModelPath, *args: Any, **kwargs: Any) -> SelfIntervals:
        """Load a model, with the arguments of SB3's ``load``."""
        model = super().load(path, *args, **kwargs)
        if (content := saving.read_member(path, "intervals.pt")) is not None:
            model._load_intervals(th.load(io.BytesIO(content), weights_only=True))
        return model


class EnsembleAlgorithm(EnsemblePredictor, IntervalAlgorithm):
    """Saves and loads a DQN's ensemble with the model."""

    settings: EnsembleSettings
    ensemble_size, ensemble_interval, max_storage_mb = View(), View(), View()

    def _setup_ensemble(self, network: th.nn.Module, optimizer: th.optim.Optimizer) -> None:
        """Follow the model's settings as they are now. The members are kept unless the network has changed its shape."""
        ensemble = Ensemble(network, self.settings)
        if hasattr(self, "ensemble"):
            self.ensemble.listen_to(None)
            if self.ensemble.shapes == ensemble.shapes:
                ensemble.load_state_dict(self.ensemble.state_dict())
        ensemble.listen_to(optimizer)
        # The size is saved, so that no later default can cut the ensemble short.
        self.ensemble, self.ensemble_size = ensemble, ensemble.size

    def set_parameters(self, *args: Any, **kwargs: Any) -> None:
        """Set the weights, as in SB3. The ensemble is emptied, because its members are of another chain."""
        super().set_parameters(*args, **kwargs)
        self.ensemble.clear()

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "ensemble"]

    def _attachments(self) -> dict[str, Callable[[], Any]]:
        return super()._attachments() | {"ensemble": self.ensemble.state_dict}

    @classmethod
    def load(cls: type[SelfEnsemble], path: saving.ModelPath, *args: Any, **kwargs: Any) -> SelfEnsemble:
        """Load a model and its ensemble, with the arguments of SB3's ``load``."""
        model = super().load(path, *args, **kwargs)
        if model.ensemble.size and (content := saving.read_member(path, "ensemble.pt", _REMEDY)) is not None:
            model.ensemble.load_state_dict(read_state(io.BytesIO(content), "The saved model's ensemble.pt", _REMEDY))
        return model
