"""Ask any policy what it would do at logged observations."""

import contextlib
import dataclasses
import inspect
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import BaseModel
from torch import Tensor

from sb3_coherent_lktd.common import checks, replay
from sb3_coherent_lktd.offline import columns
from sb3_coherent_lktd.offline.dataset import Dataset, actions_in
from sb3_coherent_lktd.posterior.lstd.encoding import embedded
from sb3_coherent_lktd.posterior.predictor import EnsemblePolicy

#: The actions drawn from a stochastic policy at each row: for a Discrete space, where draws are averaged into probabilities
#: and cost nothing later, and for other spaces
DISCRETE_DRAWS, DRAWS = 32, 6
#: The number of observations that a policy is given at once
_CHUNK = 1024
#: The maximum number of rows that are searched for an observation's mask
_SEARCHED = 20_000


def read_policy(name: str, policy: Any) -> Any:
    """Validate a policy argument and return it, or return ``None`` for ``"log"``, which means the behaviour policy."""
    if isinstance(policy, str) and policy.strip().lower() == "log":
        return None
    if not (hasattr(policy, "predict") or callable(policy)):
        checks.refuse(name, policy, "an object with SB3's `predict`, a function of a batch of observations, or 'log'")
    return policy


def owner_of(policy: Any) -> Any:
    """Return the model behind an ensemble's policy, or else the policy itself."""
    return policy.source._owner if isinstance(policy, EnsemblePolicy) else policy


def image_network(model: Any) -> BaseModel | None:
    """Return the network of a model whose features extractor can be used for images, if it has one."""
    policy = getattr(model, "policy", model)
    parts = [getattr(policy, name, None) for name in ("q_net", "actor")]
    parts += [policy] if getattr(policy, "share_features_extractor", False) else []
    return next((part for part in parts if isinstance(part, BaseModel)), None)


@contextlib.contextmanager
def seeded(seed: int | None) -> Iterator[None]:
    """Seed NumPy's and torch's global generators, which policies draw from, and restore them on exit."""
    state = np.random.get_state()
    with th.random.fork_rng(enabled=seed is not None):
        try:
            if seed is not None:
                np.random.seed(seed)
                th.manual_seed(seed)
            yield
        finally:
            if seed is not None:
                np.random.set_state(state)


def ask_all(
    policies: list[Any], log: Dataset, starts: Any, deterministic: bool, is_space_known: bool
) -> tuple[Dataset, list[tuple[Tensor, Tensor] | None]]:
    """Return the dataset, and each policy's actions at the starts and at the next states, in the format of :class:`Points`.

    If the dataset's Discrete action space was inferred, it is enlarged to include every action that the policies take.
    """
    places = (starts, masks_at(log, starts)), (log.next_observations, log.next_masks)
    is_open = isinstance(log.action_space, spaces.Discrete) and not (is_space_known or log.codec) and log.next_masks is None
    asked = dataclasses.replace(log, action_space=spaces.Discrete(columns.MAX_GUESSED)) if is_open else log
    found = [None if policy is None else draws(policy, asked, places, deterministic) for policy in policies]
    if is_open:
        highest = max([log.actions.max(), *(part.max() for pair in found if pair for part in pair)])
        log = dataclasses.replace(log, action_space=spaces.Discrete(int(highest) + 1))
    return log, [pair and (_embedded(pair[0], log), _embedded(pair[1], log)) for pair in found]  # type: ignore[misc]


def draws(policy: Any, log: Dataset, places: Any, deterministic: bool) -> list[np.ndarray]:
    """Return the policy's (draws, n, dimensions) actions for each pair of observations and masks in ``places``.

    A policy counts as stochastic if two calls on the same rows give different actions.
    """
    some = [None if part is None else replay.rows(part, slice(None, None, len(log) // _CHUNK + 1)) for part in places[-1]]
    first, second = (policy_actions(policy, log, some[0], some[1], deterministic) for _ in range(2))
    is_random = not np.array_equal(first, second)
    count = (
        1 if deterministic and not is_random else DISCRETE_DRAWS if isinstance(log.action_space, spaces.Discrete) else DRAWS
    )
    dtype = np.float32 if isinstance(log.action_space, spaces.Box) else np.int32
    return [
        np.stack([policy_actions(policy, log, observations, masks, deterministic).astype(dtype) for _ in range(count)])
        for observations, masks in places
    ]


def _embedded(drawn: np.ndarray, log: Dataset) -> Tensor:
    parts = (embedded(log.scaled_actions(draw), log.action_space) for draw in drawn)
    return sum(parts) / len(drawn) if isinstance(log.action_space, spaces.Discrete) else th.cat([*parts], 1)  # type: ignore[return-value]


def policy_actions(
    policy: Any, log: Dataset, observations: Any, masks: np.ndarray | None, deterministic: bool = True
) -> np.ndarray:
    """Return the policy's (n, dimensions) actions.

    An SB3 model gets the observations through its ``VecNormalize``. Other policies get them as they were logged.
    """
    model, parts, is_function = owner_of(policy), [], not hasattr(policy, "predict")
    ask = policy if is_function else policy.predict
    takes_masks = masks is not None and "action_masks" in inspect.signature(ask).parameters
    for start in range(0, replay.length(observations), _CHUNK):
        span, options = slice(start, start + _CHUNK), {}
        batch = in_space(replay.rows(observations, span), log.observation_space)
        size = replay.length(batch)
        if not isinstance(model, BaseAlgorithm):
            batch = replay.each(_as_logged, batch, log.example)
        elif normalizer := model.get_vec_normalize_env():
            batch = normalizer.normalize_obs(batch)
        if masks is not None and takes_masks:
            options["action_masks"] = replay.allowing_unknown(masks[span])
        if not is_function:
            actions = ask(batch, deterministic=deterministic, **options)[0]
        elif log.schema is None or not log.schema.actions:
            actions = ask(batch if log.schema is None else log.schema.decode_observations(batch), **options)
        else:
            actions = log.schema.actions_by_name(ask(log.schema.decode_observations(batch), **options))
        if log.codec:
            actions = log.codec.encode(log.codec.read(actions, "the policy's actions", clip=True)[0])
        if (actions := np.asarray(actions)).size != size * log.actions.shape[1]:
            raise ValueError(f"The policy gave actions of shape {actions.shape} for {size} observations.")
        parts.append(actions.reshape(size, *log.action_space.shape or ()))
    return actions_in("the policy's actions", np.concatenate(parts), log.action_space)


def in_space(observations: Any, space: Any) -> Any:
    """Return observations in the space's shape and dtype, without the axis that a replay buffer adds to Discrete ones."""
    if isinstance(space, spaces.Dict):
        return {key: in_space(observations[key], item) for key, item in space.items()}
    return observations.reshape(len(observations), *space.shape).astype(space.dtype, copy=False)


def _as_logged(batch: np.ndarray, example: np.ndarray) -> np.ndarray:
    batch = batch.transpose(0, 2, 3, 1) if example.ndim == 3 and batch.shape[1:] != example.shape else batch
    return batch.astype(example.dtype) if example.dtype.kind in "iu" else batch


def masks_at(log: Dataset, observations: Any) -> np.ndarray | None:
    """Look up the action masks of some observations in the dataset. A row is all ``False`` if its mask is not found."""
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
