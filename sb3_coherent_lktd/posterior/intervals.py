"""Cache a model's estimate of its Q-values for as long as it is valid, and save it with the model."""

import dataclasses
import io
import threading
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch as th
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_coherent_lktd.common import saving
from sb3_coherent_lktd.posterior import estimation
from sb3_coherent_lktd.posterior.calibrated import CalibratedValues
from sb3_coherent_lktd.posterior.critics import Critic, Query
from sb3_coherent_lktd.posterior.estimation import Effort, Estimate
from sb3_coherent_lktd.posterior.solved import SolvedValues
from sb3_coherent_lktd.posterior.summary import Draws, PosteriorWarning

_LOCK = threading.RLock()


class _Kept(NamedTuple):
    """A cached estimate, with fingerprints of the weights and of the buffer that it was computed from."""

    estimate: Estimate
    weights: list[float]
    data: Any
    #: The number of transitions that it was computed from
    rows: int
    effort: Effort


class Intervals:
    """Computes a model's estimate when it is first needed, and caches it."""

    _current: _Kept | None = None
    #: The estimate from the model's file. It may rest on much more data than the buffer, which is not saved with a model.
    _loaded: _Kept | None = None

    def get(self, critic: Critic) -> Estimate | None:
        """Return the estimate, or ``None`` if there is no data and no loaded estimate is valid for the current weights."""
        return kept.estimate if (kept := self._get(critic, Effort.FULL)) else None

    def _get(self, critic: Critic, effort: Effort) -> _Kept | None:
        model = critic.model
        buffer: Any = vars(model).get("replay_buffer")
        rows = buffer.size() * buffer.n_envs if isinstance(buffer, ReplayBuffer) else 0
        with _LOCK:
            weights, loaded = _fingerprint(model), self._loaded
            # Use a loaded estimate until the buffer has as much data as it had, unless it depends on weights that have
            # changed.
            holds = loaded and (loaded.weights == weights or not loaded.estimate.depends_on_networks(critic))
            if loaded and holds and rows < max(loaded.rows, 1):
                return loaded
            if not rows:
                return None
            data = buffer.pos, rows, buffer.rewards[: buffer.size()].sum().item(), model.gamma
            if self._current and self._current[1:3] == (weights, data) and self._current.effort >= effort:
                return self._current
            self._current = _Kept(estimation.estimate(critic, buffer, effort), weights, data, rows, effort)
            return self._current

    def draw(self, critic: Critic, query: Query, members: Callable[[], np.ndarray]) -> Draws:
        """Return draws of the query's Q-values. Without an estimate, warn and give infinite intervals.

        :param members: Returns the members' own (members, n, actions) values. It is called only if there is no estimate.
        """
        if estimate := self.get(critic):
            return estimate.draw(critic, query)
        samples = members()
        warnings.warn(
            "This model has neither data nor saved intervals, so nothing bounds the error of its networks' values. Train "
            'it, or give it its data with `load_replay_buffer`. `estimator="ensemble"` gives the networks\' own spread.',
            PosteriorWarning,
            stacklevel=3,
        )
        return Draws(samples, sides=np.stack([samples.mean(0), *np.full((2, *samples.shape[1:]), np.inf)]))

    def state_dict(self, critic: Critic, effort: Effort) -> dict[str, Any] | None:
        try:
            kept = self._get(critic, effort)
        except Exception as error:  # A user's buffer or network may fail in any way, and the weights must still be saved.
            warnings.warn(f"The model is saved without its intervals, as estimating them failed: {error!r}", stacklevel=3)
            return None
        return kept and dataclasses.asdict(kept.estimate) | {"rows": kept.rows}

    def load_state_dict(self, state: dict[str, Any], model: Any) -> None:
        fields = {name: value for name, value in state.items() if name != "rows"}
        estimate = (SolvedValues if "basis" in state else CalibratedValues).from_state(fields)
        rows = state.get("rows", min(model.num_timesteps, model.buffer_size))  # Files of format 3 lack this key.
        self._loaded = _Kept(estimate, _fingerprint(model), None, rows, Effort.FULL)

    def load_from_zip(self, path: saving.ModelPath, model: Any) -> None:
        if (content := saving.read_member(path, "intervals.pt")) is not None:
            self.load_state_dict(th.load(io.BytesIO(content), weights_only=True), model)


def saving_effort(is_requested: bool, is_checkpoint: bool) -> Effort:
    """Return the effort that keeps a save under a second and a checkpoint faster, unless ``include`` names the intervals."""
    return Effort.FULL if is_requested else Effort.NETWORKS if is_checkpoint else Effort.TRIAL


def _fingerprint(model: Any) -> list[float]:
    return th.stack(th._foreach_norm([parameter.detach() for parameter in model.policy.parameters()])).tolist()
