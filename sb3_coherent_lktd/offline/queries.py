"""Ask any policy what it would do at logged observations."""

import inspect
import warnings
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_coherent_lktd.common import replay
from sb3_coherent_lktd.offline import columns
from sb3_coherent_lktd.offline.dataset import Dataset
from sb3_coherent_lktd.posterior.predictor import EnsemblePolicy

_CHUNK = 1024
#: The rows that are searched for an observation's mask
_SEARCHED = 20_000


def owner_of(policy: Any) -> Any:
    """Return the model behind an ensemble's policy, or else the policy itself."""
    return policy.source._owner if isinstance(policy, EnsemblePolicy) else policy


def policy_actions(policy: Any, log: Dataset, observations: Any, masks: np.ndarray | None) -> np.ndarray:
    """A model gets the observations through its ``VecNormalize``, and any other policy gets them as they were logged."""
    model, parts = owner_of(policy), []
    takes_masks = masks is not None and "action_masks" in inspect.signature(policy.predict).parameters
    for start in range(0, replay.length(observations), _CHUNK):
        span, options = slice(start, start + _CHUNK), {}
        batch = in_space(replay.rows(observations, span), log.observation_space)
        if not isinstance(model, BaseAlgorithm):
            batch = replay.each(_as_logged, batch, log.example)
        elif normalizer := model.get_vec_normalize_env():
            batch = normalizer.normalize_obs(batch)
        if masks is not None and takes_masks:
            options["action_masks"] = replay.allowing_unknown(masks[span])
        parts.append(np.ravel(policy.predict(batch, deterministic=True, **options)[0]))
        if len(parts[-1]) != replay.length(batch):
            raise ValueError(f"`policy.predict` gave {len(parts[-1])} actions for {replay.length(batch)} observations.")
    return columns.whole("the policy's actions", np.concatenate(parts), 0, 2**31).astype(np.int64)


def in_space(observations: Any, space: Any) -> Any:
    """Undo a replay buffer's axis for a Discrete observation."""
    if isinstance(space, spaces.Dict):
        return {key: in_space(observations[key], item) for key, item in space.items()}
    return observations.reshape(len(observations), *space.shape).astype(space.dtype, copy=False)


def _as_logged(batch: np.ndarray, example: np.ndarray) -> np.ndarray:
    batch = batch.transpose(0, 2, 3, 1) if example.ndim == 3 and batch.shape[1:] != example.shape else batch
    return batch.astype(example.dtype) if example.dtype.kind in "iu" else batch


def masks_at(log: Dataset, observations: Any) -> np.ndarray | None:
    """Return the masks that the log shows at some observations. A row of ``False`` is one that it does not show."""
    if log.next_masks is None:
        return None

    def keys(batch: Any) -> list[int]:
        parts = batch.values() if isinstance(batch, dict) else [batch]
        return [hash(tuple(item.astype(float).tobytes() for item in row)) for row in zip(*parts, strict=True)]

    rows = np.flatnonzero(log.next_masks.any(1) & ~log.terminations)[:_SEARCHED]
    known = dict(zip(keys(replay.rows(log.next_observations, rows)), log.next_masks[rows], strict=True))
    if log.masks is not None:
        rows = np.union1d(log.starts, np.arange(min(len(log), _SEARCHED)))
        known |= zip(keys(replay.rows(log.observations, rows)), log.masks[rows], strict=True)
    masks = np.array([known.get(key, np.zeros_like(log.next_masks[0])) for key in keys(observations)])
    if not masks.any(1).all():
        warnings.warn("The data does not show every start's action mask, so all actions count as allowed there.", stacklevel=3)
    return masks
