"""A policy's discounted return from logged data, with an interval: fitted Q evaluation by an ensemble of members."""

import functools
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_coherent_lktd.agents.dqn import CoherentDQN
from sb3_coherent_lktd.common import checks, replay
from sb3_coherent_lktd.critic.targets import FixedPolicy, Rule
from sb3_coherent_lktd.critic.units import horizon
from sb3_coherent_lktd.offline import columns, sources
from sb3_coherent_lktd.offline.dataset import Dataset
from sb3_coherent_lktd.offline.queries import in_space, masks_at, owner_of, policy_actions
from sb3_coherent_lktd.offline.support import MAX_ROWS, Walks, walk
from sb3_coherent_lktd.posterior.summary import PosteriorWarning, student_interval

#: The default updates: so many for each step of the horizon, within limits
UPDATES_PER_STEP, MIN_UPDATES, MAX_UPDATES = 200, 3000, 50_000
#: The share of the return that may be unseen with no warning
TOLERATED = 0.02


@dataclass(frozen=True)
class PolicyValue:
    """What ``evaluate_offline`` returns."""

    mean: float
    std: float
    lower: float
    upper: float
    #: One estimate for each member
    samples: np.ndarray
    level: float


class _Evaluator(CoherentDQN):
    """Learns the values of another policy, from a buffer that holds one log."""

    #: What that policy does after each row
    next_actions: np.ndarray

    @classmethod
    def _check_action_space(cls, space: spaces.Space) -> None:
        if not isinstance(space, spaces.Discrete):
            checks.refuse("action_space", space, "Discrete, for `evaluate_offline`")

    def _target_rule(self, batch: replay.Batch) -> Rule:
        assert batch.outcomes[0].places is not None
        return FixedPolicy(th.as_tensor(self.next_actions[batch.outcomes[0].places[0], None], device=self.device))


def evaluate_offline(
    policy: Any,
    data: sources.Data,
    *,
    gamma: float,
    start_observations: Any = None,
    level: float = 0.95,
    n_updates: int | None = None,
    seed: int | None = None,
    **kwargs: Any,
) -> PolicyValue:
    """Estimate the discounted return of a policy's deterministic actions, with no time limit.

    Where the policy does what the log has not seen, the interval widens, and a ``PosteriorWarning`` says so.

    :param policy: Anything with SB3's ``predict``, and no memory. If that names ``action_masks``, it gets the data's.
    :param data: As for :meth:`CoherentDQN.from_transitions`, which also takes ``kwargs``.
    :param start_observations: One or a batch. By default those at which the data's episodes start.
    :param n_updates: By default 3,000, and more for a long horizon.
    """
    readers = {"gamma": checks.fraction, "level": checks.between(0, 1), "n_updates": checks.optional(checks.count)}
    gamma, level, n_updates = checks.read_all(readers, {"gamma": gamma, "level": level, "n_updates": n_updates}).values()
    if not hasattr(policy, "predict"):
        checks.refuse("policy", policy, "an object with SB3's `predict`")
    if checks.optional(checks.count)("n_steps", kwargs.get("n_steps")) not in (None, 1):
        checks.refuse("n_steps", kwargs["n_steps"], "1, as longer returns would value the policy that made the log")
    owner = owner_of(policy)  # A model knows the actions and states that a log may lack.
    given = [kwargs.pop(name, getattr(owner, name, None)) for name in ("observation_space", "action_space")]
    model, log = _Evaluator._from_data(data, "MlpPolicy", given[0], given[1], kwargs | {"gamma": gamma, "seed": seed})

    starts, ask = _starts(log, start_observations), functools.partial(policy_actions, policy, log)
    first_actions, next_actions = ask(starts, masks_at(log, starts)), ask(log.next_observations, log.next_masks)
    count = int(max(first_actions.max(), next_actions.max())) + 1
    if count > model.action_space.n:  # The log alone did not show that there are more actions.
        if given[1] is not None or log.next_masks is not None:
            raise ValueError(f"`policy` takes the action {count - 1}, which is not in {log.action_space}.")
        kwargs |= {"observation_space": given[0], "action_space": spaces.Discrete(count)}
        arguments = {"gamma": gamma, "start_observations": start_observations, "level": level, "n_updates": n_updates}
        return evaluate_offline(policy, data, seed=seed, **arguments | kwargs)
    model.next_actions = next_actions

    steps = horizon(gamma * (1 - log.terminations.mean()))
    n_updates = n_updates or min(max(round(UPDATES_PER_STEP * steps), MIN_UPDATES), MAX_UPDATES)
    model.learn_offline(n_updates)
    values = _values(model, starts, first_actions)
    if start_observations is None and len(first_actions) > 1:  # The log's starts are a sample too.
        values += (_weights(model, np.arange(len(first_actions))) - 1) * (values - values.mean(1, keepdims=True))
    walks = walk(model.policy.q_net, log, next_actions, starts, first_actions, gamma)
    samples = values.mean(1) + _missed(model, log, next_actions, walks)
    samples = _widened(samples, walks.unseen * model.policy.q_net.units.return_size.item())
    _warn_if_unreliable(walks.unseen, n_updates, steps)
    lower, upper = student_interval(samples, level)
    return PolicyValue(samples.mean().item(), samples.std(ddof=1).item(), lower.item(), upper.item(), samples, level)


def _starts(log: Dataset, given: Any) -> Any:
    if given is None:
        if not len(log.starts):
            raise ValueError(
                "The data's rows are not in order, so it does not show where episodes start. Pass `start_observations`."
            )
        if log.guessed_starts:
            warnings.warn(
                f"{log.guessed_starts:,} gaps in the data are taken for ends of episodes. If rows are missing there, "
                "pass `truncations` or `start_observations`.",
                stacklevel=3,
            )
        return replay.rows(log.observations, np.random.permutation(log.starts)[:MAX_ROWS])
    if isinstance(given, list | tuple) and given and isinstance(given[0], dict):
        given = columns.as_arrays("start_observations", given)

    def batched(part: Any, like: np.ndarray) -> np.ndarray:
        return np.asarray(part)[None] if np.size(part) == like[0].size and np.ndim(part) < like.ndim else np.asarray(part)

    if isinstance(given, dict) == isinstance(log.observations, dict):
        given = replay.each(batched, given, log.observations)
    starts = columns.as_arrays("start_observations", given)
    return columns.observations_in("start_observations", starts, log.observation_space)


def _values(model: CoherentDQN, observations: Any, actions: np.ndarray) -> np.ndarray:
    """Return the (members, n) values of some actions."""
    return model._q_samples(in_space(observations, model.observation_space))[:, np.arange(len(actions)), actions].astype(float)


def _weights(model: CoherentDQN, rows: np.ndarray) -> np.ndarray:
    """Return (members, n): each member counts its own half of the rows twice."""
    return 2.0 * model.policy.learner.owners(rows).cpu().numpy()


def _missed(model: CoherentDQN, log: Dataset, next_actions: np.ndarray, walks: Walks) -> np.ndarray | float:
    """Return each member's discounted sum of TD errors along the policy's way, which is what its value lacks.

    All members fit worst where the log is thin, and the policy may spend its time just there. Their spread does not show that.
    """
    rows = walks.rows
    if not len(rows):
        return 0.0
    following = _values(model, replay.rows(log.next_observations, rows), next_actions[rows])
    targets = log.rewards[rows] + model.gamma * ~log.terminations[rows] * following
    errors = targets - _values(model, replay.rows(log.observations, rows), log.actions[rows, 0])
    return (_weights(model, rows) * errors) @ walks.visits


def _widened(samples: np.ndarray, std: float) -> np.ndarray:
    """Add an independent doubt to the members' spread."""
    deviations = samples - samples.mean()
    return samples.mean() + deviations * np.sqrt(1 + std**2 / (deviations.var(ddof=1) or 1))


def _warn_if_unreliable(unseen: float, n_updates: int, steps: float) -> None:
    if unseen > TOLERATED:
        warnings.warn(
            f"About {unseen:.0%} of the policy's return comes after it does what the log has not seen. The interval is "
            "widened by rewards of the log's own size, and the real ones may be larger.",
            PosteriorWarning,
            stacklevel=3,
        )
    if n_updates < (needed := round(UPDATES_PER_STEP / 2 * max(steps, 5))):
        warnings.warn(
            f"`n_updates`={n_updates} is too few for the values to settle. This horizon needs {needed:,} or more.",
            PosteriorWarning,
            stacklevel=3,
        )
