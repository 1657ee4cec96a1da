"""A policy's discounted return from logged data, and its gain over another, with intervals."""

import dataclasses
import math
import warnings
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from scipy import special
from torch import Tensor

from sb3_coherent_lktd.common import checks, replay
from sb3_coherent_lktd.offline import columns, dataset, queries, simulation, sources, table_policies
from sb3_coherent_lktd.offline.dataset import Dataset
from sb3_coherent_lktd.offline.policy_value import QUANTILES, Normal, PolicyValue, combine
from sb3_coherent_lktd.posterior.lstd import encoding, solver, value
from sb3_coherent_lktd.posterior.lstd.basis import Points
from sb3_coherent_lktd.posterior.summary import PosteriorWarning
from sb3_coherent_lktd.tables.analysis import values
from sb3_coherent_lktd.tables.log import Log

#: A warning is given if more than this share of the return is out of distribution.
TOLERATED = 0.02
#: Up to this horizon the errors of the LSTD estimate hardly accumulate, so a simulation would only add errors of its own.
SHORT_HORIZON = 2
#: The maximum number of start states that a value is averaged over, and the fewest episodes for clustering errors by episode
MAX_STARTS, MIN_EPISODES = 200_000, 20


@th.inference_mode(False)
@th.no_grad()
def evaluate_offline(
    policy: Any,
    data: sources.Data,
    *,
    gamma: float,
    deterministic: bool = True,
    baseline: Any = None,
    start_observations: Any = None,
    level: float = 0.95,
    n_updates: int | None = None,
    seed: int | None = None,
    observation_space: Any = None,
    action_space: Any = None,
    max_storage_mb: float = checks.MAX_STORAGE_MB,
) -> PolicyValue:
    """Estimate a policy's discounted return, with no time limit.

    Where the policy is out of distribution, the interval widens, and a ``PosteriorWarning`` says so. A table from ``read_log``
    is analysed as in ``improve``, with the same adjustments and checks.

    :param policy: Anything with SB3's ``predict`` and no recurrent state, a function of a batch of observations, or ``"log"``
        for the behaviour policy. If it has an ``action_masks`` parameter, it is given the data's masks.
    :param data: As for :meth:`CoherentDQN.from_transitions`, as are the two spaces and ``max_storage_mb``.
    :param gamma: It may be 1 if episodes end.
    :param deterministic: Whether to evaluate a model's deterministic actions, or its stochastic ones.
    :param baseline: A second policy, for the ``gain`` over it.
    :param start_observations: One or a batch. By default those at which the data's episodes start.
    :param n_updates: The maximum number of times that the LSTD estimate refits its prior.
    :param seed: Seeds the actions of a stochastic policy.
    """
    readers: dict[str, Any] = {"gamma": checks.fraction, "level": checks.between(0, 1), "deterministic": checks.flag}
    readers |= {"n_updates": checks.optional(checks.count), "max_storage_mb": checks.positive}
    given = locals()
    gamma, level, deterministic, n_updates, max_storage_mb = checks.read_all(
        readers, {key: given[key] for key in readers}
    ).values()
    policies = [
        queries.read_policy("policy", policy),
        *([] if baseline is None else [queries.read_policy("baseline", baseline)]),
    ]
    # Prefer a model's spaces to inferred ones, because the dataset may lack some of its actions and states.
    model = next((owner for owner in map(queries.owner_of, policies) if hasattr(owner, "observation_space")), None)
    observation_space = observation_space or getattr(model, "observation_space", None)
    action_space = action_space or getattr(model, "action_space", None)
    if isinstance(data, Log):
        _check_gamma(gamma, data.terminations)
        schema = table_policies.shared_schema(data, policies, isinstance(action_space, spaces.Box))
        with queries.seeded(seed):
            answers = [
                None if item is None else table_policies.actions_at_rows(item, data, schema, deterministic, max_storage_mb)
                for item in policies
            ]
        starts = table_policies.encoded_starts(start_observations, schema, model)
        return _of_table(values.evaluate(data.with_schema(schema), gamma, answers, starts, level), level)
    source = sources.read(data, max_storage_mb, observation_space, getattr(model, "schema", None))
    action_space = action_space or source.action_space
    log = dataset.read(source, observation_space, action_space, max_storage_mb)
    _check_gamma(gamma, log.terminations)

    start_rows, starts = _starts(log, start_observations)
    network, rounds = queries.image_network(model), n_updates or solver.ROUNDS
    with queries.seeded(seed):
        log, actions = queries.ask_all(policies, log, starts, deterministic, is_space_known=action_space is not None)
        results = [_estimate(log, starts, asked, gamma, network, rounds) for asked in actions]
        estimates, reaches, bounds = map(list, zip(*results, strict=True))
        if baseline is not None:
            estimates.append(_difference(*estimates))
            reaches.append(value.Reach(reaches[1].horizon, max(reach.unseen for reach in reaches)))
            bounds.append((bounds[0][0] - bounds[0][1], bounds[0][1] - bounds[0][0]))
        normals = [_normal(each, log, start_rows) for each in estimates]
        if any(item is not None for item in policies) and reaches[0].horizon > SHORT_HORIZON and simulation.can_simulate(log):
            own = [normal for normal, item in zip(normals, policies, strict=False) if item is None]
            logged = own[0] if own else _normal(_estimate(log, starts, None, gamma, network, rounds)[0], log, start_rows)
            clone, *played = simulation.play_all(log, [None, *policies], starts, gamma, deterministic)
            count = simulation.EPISODES if start_rows is None else min(len(start_rows), simulation.EPISODES)
            # An LSTD estimate can exceed any possible return, and that excess is no error of the simulation.
            normals, outside = combine(normals, played, clone, float(np.clip(logged.mean, *bounds[0])), count)
            reaches = [reach._replace(unseen=max(reach.unseen, more)) for reach, more in zip(reaches, outside, strict=True)]
    _warn_if_unseen(reaches[-1].unseen, stacklevel=5)
    found = [normal.as_value(ends, level, *reach) for normal, ends, reach in zip(normals, bounds, reaches, strict=True)]
    return found[0] if baseline is None else dataclasses.replace(found[0], baseline=found[1], gain=found[2])


def _difference(ours: value.Estimate, theirs: value.Estimate) -> value.Estimate:
    difference = value.Estimate(*(first - second for first, second in zip(ours, theirs, strict=True)))
    if all(first.equal(second) for first, second in zip(ours, theirs, strict=True)):
        return difference
    # Two policies can be out of distribution in different places, so these errors do not cancel.
    return difference._replace(doubt=ours.doubt.double().hypot(theirs.doubt.double()))


def _check_gamma(gamma: float, terminations: np.ndarray) -> None:
    if gamma == 1 and not terminations.any():
        checks.refuse("gamma", gamma, "below 1, as no episode in the data really ends")


def _warn_if_unseen(unseen: float, stacklevel: int) -> None:
    if unseen > TOLERATED:
        warnings.warn(
            f"About {unseen:.0%} of the policy's return comes after it does what the dataset has not seen. The interval is "
            "widened by rewards of the dataset's own size, and the real ones may be larger.",
            PosteriorWarning,
            stacklevel=stacklevel,
        )


def _of_table(found: values.Values, level: float) -> PolicyValue:
    _warn_if_unseen(max(found.unseen), stacklevel=6)
    for check in found.checks:
        if not check.passed:
            warnings.warn(f"No gain can be shown. {check.reason}", PosteriorWarning, stacklevel=5)
    quantiles = QUANTILES / special.ndtri((1 + level) / 2)
    first, *others = (
        PolicyValue(
            mean,
            std,
            low,
            high,
            mean + quantiles * np.where(quantiles < 0, mean - low, high - mean),
            level,
            found.horizon,
            unseen,
        )
        for (mean, std, low, high), unseen in zip(found.intervals, found.unseen, strict=True)
    )
    baseline, gain = others or (None, None)
    return dataclasses.replace(first, baseline=baseline, gain=gain, checks=tuple(found.checks))


def _starts(log: Dataset, given: Any) -> tuple[np.ndarray | None, Any]:
    """Return the rows at which episodes start (``None`` if start states are given), and the start observations."""
    if given is None:
        if not len(log.starts):
            raise ValueError(
                "The data's rows are not in order, so it does not show where episodes start. Pass `start_observations`."
            )
        if log.guessed_starts:
            warnings.warn(
                f"{log.guessed_starts:,} gaps in the data are taken for ends of episodes. If rows are missing there, "
                "pass `truncations` or `start_observations`.",
                stacklevel=5,
            )
        rows = log.starts[:: math.ceil(len(log.starts) / MAX_STARTS)]
        return rows, replay.rows(log.observations, rows)
    if log.schema is not None:
        given = log.schema.by_name(given)
    if isinstance(given, list | tuple) and given and isinstance(given[0], dict):
        given = columns.as_arrays("start_observations", given)

    def batched(part: Any, like: np.ndarray) -> np.ndarray:
        return np.asarray(part)[None] if np.size(part) == like[0].size and np.ndim(part) < like.ndim else np.asarray(part)

    if isinstance(given, dict) == isinstance(log.observations, dict):
        given = replay.each(batched, given, log.observations)
    starts = columns.as_arrays("start_observations", given)
    return None, columns.observations_in("start_observations", starts, log.observation_space)


def _estimate(
    log: Dataset, starts: Any, asked: tuple[Tensor, Tensor] | None, gamma: float, network: Any, rounds: int
) -> tuple[value.Estimate, value.Reach, tuple[float, float]]:
    """Return a policy's LSTD estimate, its horizon and out-of-distribution share, and the bounds on any return.

    :param asked: The policy's actions at the starts and at each row's next state, or ``None`` for the behaviour policy. That
        one is evaluated as the only policy of a task with a single action, so its actions need not be known.
    """
    actions, space = log.scaled_actions(), log.action_space
    if asked is None:
        actions, space = np.zeros((len(log), 1), int), spaces.Discrete(1)
        asked = th.ones(replay.length(starts), 1, 1), th.ones(len(log), 1, 1)
    rows = encoding.Rows(
        log.observations, actions, log.rewards, log.next_observations, log.terminations, next_actions=asked[1]
    )
    # Leave out the rows whose next mask is unknown, because the policy's next action is then unknown too.
    known: Any = np.ones(len(log), bool) if log.next_masks is None or space is not log.action_space else log.next_masks.any(1)
    steps, _, units = encoding.distinct_steps(
        rows if known.all() else rows.at(known), gamma, log.observation_space, space, network
    )
    states = (encoding.all_features(starts, log.observation_space, network) - units.shift) * units.factor
    is_finite = isinstance(log.observation_space, spaces.Discrete)
    found, reach = value.estimate(steps, Points(states, asked[0]), is_finite, rounds)
    noise, hidden = (th.zeros(len(log)).double().masked_scatter_(th.as_tensor(known), part) for part in found[1:3])
    return found._replace(noise=noise, hidden=hidden), reach, steps.return_range()


def _normal(found: value.Estimate, log: Dataset, rows: np.ndarray | None) -> Normal:
    """Combine the parts of an estimate's error into a normal distribution.

    :param rows: The rows of the start states, if they come from the dataset. Their sampling error is then included.
    """
    noise = found.noise.numpy().copy()
    if rows is not None:
        noise[rows] += (found.starts - found.starts.mean()).numpy() / max(len(rows) * (len(rows) - 1), 1) ** 0.5
    variance = noise @ noise
    # If the state is partly hidden, an episode's errors are correlated, so also cluster them by episode.
    if len(log.starts) >= MIN_EPISODES:
        variance = max(variance, np.square(np.add.reduceat(noise, log.starts)).sum())
    std = math.sqrt(variance + sum(part.square().sum().item() for part in (found.hidden, found.prior, found.doubt)))
    return Normal(found.mean.item(), std)
