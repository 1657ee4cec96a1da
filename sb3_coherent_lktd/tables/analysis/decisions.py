"""A table's transitions as the arrays that the regression needs."""

import dataclasses
from dataclasses import dataclass

import numpy as np

from sb3_coherent_lktd.tables.analysis.features import ActionFeatures, StateFeatures, products
from sb3_coherent_lktd.tables.log import Log

#: At most ``MAX_DECISIONS`` are analysed, to bound the memory. A larger table is sampled in runs of ``_STRETCH`` rows.
MAX_DECISIONS, _STRETCH = 100_000, 2000


@dataclass(frozen=True)
class Decisions:
    """Each array has a row for each transition, in the table's order."""

    state_features: StateFeatures
    action_features: ActionFeatures
    gamma: float
    states: np.ndarray
    next_states: np.ndarray
    #: The logged actions as the schema encodes them, and their features
    actions: np.ndarray
    taken: np.ndarray
    #: A reward counts as earned evenly over its step, so it is discounted within a long one.
    rewards: np.ndarray
    #: γ to the power of the step's length, or 0 where the episode terminates
    discounts: np.ndarray
    #: The discounted length of the step, in steps of the mean length
    spans: np.ndarray
    episodes: np.ndarray
    ticks: np.ndarray
    #: Each decision's row in the table, and how many rows precede that in its episode
    rows: np.ndarray
    positions: np.ndarray
    #: (n, columns): the index of the category, in each column that has too many categories for one-hot encoding
    words: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    @classmethod
    def of(cls, log: Log, gamma: float, flexibility: int) -> "Decisions":
        observations, actions = log.observations(), log.actions()
        action = ActionFeatures(log.schema, actions)
        state = StateFeatures(log.schema, observations[log.rows], action(actions), flexibility)
        lengths = step_lengths(log) / mean_length(log)
        spans = lengths if gamma == 1 else (1 - gamma**lengths) / (1 - gamma)
        words = [column.read(log.table)[log.rows] for column in log.schema.observations if column.is_hashed and not column.lag]
        return cls(
            state,
            action,
            gamma,
            states=state(observations[log.rows]),
            next_states=state(observations[log.next_rows]),
            actions=actions,
            taken=action(actions),
            rewards=log.rewards * spans / lengths,
            discounts=gamma**lengths * ~log.terminations,
            spans=spans,
            episodes=log.episodes,
            ticks=log.timeline.ticks[log.rows],
            rows=log.rows,
            positions=log.positions[log.rows],
            words=np.nan_to_num(np.array(words).reshape(-1, len(log)).T, nan=-1).astype(int),
        )

    def at(self, index: np.ndarray) -> "Decisions":
        return dataclasses.replace(self, **{name: part[index] for name, part in vars(self).items() if np.ndim(part)})

    @property
    def context_size(self) -> int:
        return self.state_features.context_size(self.action_features.size)

    def products(self, actions: np.ndarray, states: np.ndarray) -> np.ndarray:
        """Return the part of Q's features that depends on the actions, given the features of both."""
        return products(actions, states[:, : self.context_size])

    def earlier(self, values: np.ndarray, lag: int) -> np.ndarray:
        """Return the values of the decision ``lag`` rows earlier in the episode, or 0 if there is none."""
        places = np.searchsorted(self.rows, self.rows - lag)
        is_there = (self.rows[places] == self.rows - lag) & (self.positions >= lag)
        return (values[places].T * is_there).T

    @property
    def episode_length(self) -> int:
        """The number of decisions in the episode of a typical decision."""
        return int(np.median(np.bincount(self.episodes)[self.episodes]))

    def blocks(self, length: int) -> np.ndarray:
        """Return the number of each decision's block. Episodes are cut evenly, into blocks of about this length or more."""
        sizes, places = np.bincount(self.episodes)[self.episodes], np.arange(len(self))
        pieces = (places - np.searchsorted(self.episodes, self.episodes)) * np.maximum(sizes // max(length, 1), 1) // sizes
        return np.append(0, (np.diff(self.episodes) != 0) | (np.diff(pieces) != 0)).cumsum()


def mean_length(log: Log) -> float:
    """Return the mean length of a step, in the timeline's unit. A step of this length is discounted by γ.

    Lengths are capped at their 95th percentile, so that one long pause does not change what γ means.
    """
    if (lengths := log.timeline.lengths) is None:
        return 1.0
    return float(np.nanmean(np.minimum(lengths, np.nanquantile(lengths, 0.95))))


def step_lengths(log: Log) -> np.ndarray:
    """Return each step's length. A terminal step has no next row to measure it by, so it gets the mean length."""
    if log.timeline.lengths is None:
        return np.ones(len(log))
    return np.where(log.terminations, mean_length(log), log.timeline.lengths[log.rows])


def sampled(log: Log) -> Log:
    """Return the dataset, or random runs of consecutive rows with ``MAX_DECISIONS`` in total if it is larger."""
    if len(log) <= MAX_DECISIONS:
        return log
    stretches = np.append(0, (np.diff(log.episodes) != 0) | (log.positions[log.rows[1:]] % _STRETCH == _STRETCH - 1)).cumsum()
    turns = np.random.default_rng(0).permutation(stretches[-1] + 1)[stretches]
    return log.at(np.sort(np.argsort(turns, kind="stable")[:MAX_DECISIONS]))
