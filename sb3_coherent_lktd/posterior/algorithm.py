"""An ensemble that lives in a model, and is saved in its zip."""

import io
import zipfile
from typing import Any, TypeVar

import torch as th

from sb3_coherent_lktd.common import saving
from sb3_coherent_lktd.common.algorithm import CheckedAlgorithm
from sb3_coherent_lktd.common.settings import View
from sb3_coherent_lktd.posterior.ensemble import Ensemble, EnsembleSettings, read_state
from sb3_coherent_lktd.posterior.predictor import EnsemblePredictor

SelfEnsemble = TypeVar("SelfEnsemble", bound="EnsembleAlgorithm")

#: Not ``.pth``, which SB3's loader would take for the state of one of its own objects.
MEMBER_NAME = "ensemble.pt"
_REMEDY = "Pass `ensemble_size=0` to `load` to go without it."


class EnsembleAlgorithm(EnsemblePredictor, CheckedAlgorithm):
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

    def save(self, path: saving.ModelPath, exclude: Any = None, include: Any = None) -> None:
        """Save the model, as in SB3, with its ensemble unless ``exclude`` has ``"ensemble"``."""
        exclude, content = list(exclude or ()), io.BytesIO()
        super().save(content, exclude, [name for name in include or () if name != "ensemble"])
        if "ensemble" not in exclude:
            with zipfile.ZipFile(content, "a") as archive, archive.open(MEMBER_NAME, "w", force_zip64=True) as file:
                th.save(self.ensemble.state_dict(), file)
        with saving.replacing(path, "zip") as target:
            target.write(content.getbuffer())

    @classmethod
    def load(cls: type[SelfEnsemble], path: saving.ModelPath, *args: Any, **kwargs: Any) -> SelfEnsemble:
        """Load a model and its ensemble, with the arguments of SB3's ``load``."""
        model = super().load(path, *args, **kwargs)
        if model.ensemble.size and (content := saving.read_member(path, MEMBER_NAME, _REMEDY)) is not None:
            model.ensemble.load_state_dict(read_state(io.BytesIO(content), f"The saved model's {MEMBER_NAME}", _REMEDY))
        return model
