"""Estimate a model's Q-values from its replay buffer in two ways, and let the returns that really followed choose."""

import enum

import numpy as np
import torch as th
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_coherent_lktd.posterior import solved, summary, transitions
from sb3_coherent_lktd.posterior.calibrated import CalibratedValues, calibrate
from sb3_coherent_lktd.posterior.critics import Critic
from sb3_coherent_lktd.posterior.lstd import solver
from sb3_coherent_lktd.posterior.lstd.encoding import Rows
from sb3_coherent_lktd.posterior.solved import SolvedValues

Estimate = CalibratedValues | SolvedValues

#: A row's weight falls by a factor of e over this share of the buffer, or over so many rows, since the policy changes.
MEMORY, LEAST_MEMORY = 0.1, 300
#: Most of the latest rows that are read, and most rows that stand for the whole buffer
LATEST_ROWS, SAMPLED_ROWS = 8000, 1500
#: The steps and the centres of the solve that is tried first, and the steps of the one that takes its place if it wins
TRIAL_STEPS, TRIAL_CENTRES, FULL_STEPS = 5000, 256, 20_000
#: Most rows that are read where the same steps occur again and again
REPEATED_ROWS = 400_000
#: Most numbers in the observations of any of those sets of rows, and in those of the full solve
MAX_NUMBERS, FULL_NUMBERS = 2**24, 2**27
#: The solve multiplies what its features miss by the horizon, so it is tried only if they miss at most this share.
MOST_MISSED = 0.006
#: The solve wins if its intervals are at most this share as wide as the returns alone allow, and if its means lie inside
#: those wider intervals at this share of so many of the latest states.
NARROWER, INSIDE, COMPARED_STATES = 0.5, 0.9, 256


class Effort(enum.IntEnum):
    """Each gives true intervals, and a higher one may give narrower ones."""

    #: The networks alone, for a checkpoint
    NETWORKS = 0
    #: The trial solve too, for ``save``
    TRIAL = 1
    FULL = 2


@th.inference_mode(False)
@th.no_grad()
def estimate(critic: Critic, buffer: ReplayBuffer, effort: Effort) -> Estimate:
    normalizer = critic.model.get_vec_normalize_env()

    def sample(rows: int, numbers: int = MAX_NUMBERS) -> Rows:
        return transitions.sample_rows(buffer, normalizer, transitions.most_rows(buffer, rows, numbers))

    rewards, discounts = transitions.all_rewards(buffer, normalizer, critic.model.gamma)
    memory = max(MEMORY * len(rewards), LEAST_MEMORY)
    size = transitions.most_rows(buffer, min(round(5 * memory), LATEST_ROWS), MAX_NUMBERS)
    latest, continues, ages = transitions.latest_rows(buffer, normalizer, size)
    calibrated = calibrate(critic, latest, continues, np.exp(-ages / memory), sample(SAMPLED_ROWS), rewards, discounts)
    if effort == Effort.NETWORKS:
        return calibrated

    steps, scales = solved.distinct_steps(critic, rows := sample(TRIAL_STEPS))
    is_whole, repeats = len(rows.rewards) == len(rewards), 2 * len(steps) < len(rows.rewards)
    # With a centre at every state and action, the solve is the data's own table, and has no approximation to check.
    if steps.is_tabular() and len(steps.pairs()[1]) <= TRIAL_CENTRES:
        steps, scales = (steps, scales) if is_whole else solved.distinct_steps(critic, sample(REPEATED_ROWS))
        return SolvedValues.fit(*solver.fit_basis(steps.sample(TRIAL_STEPS)), scales, calibrated.bounds)
    basis, steps = solver.fit_basis(steps, TRIAL_CENTRES)
    if basis.missed_share(steps.here(slice(None, None, len(steps) // COMPARED_STATES + 1))) > MOST_MISSED:
        return calibrated
    trial = SolvedValues.fit(basis, steps, scales, calibrated.bounds)
    if not _wins(trial, calibrated, critic, latest.at(ages.argsort()[: round(2 * memory)])):
        return calibrated
    if is_whole or effort == Effort.TRIAL:
        return trial
    steps, scales = solved.distinct_steps(critic, sample(REPEATED_ROWS if repeats else FULL_STEPS, FULL_NUMBERS))
    return SolvedValues.fit(*solver.fit_basis(steps.sample(FULL_STEPS)), scales, calibrated.bounds)


def _wins(solve: SolvedValues, calibrated: CalibratedValues, critic: Critic, rows: Rows) -> bool:
    """Whether the returns bear the solve out, and it says much more than they do.

    It does where the returns are noisy and the task is simple, since it averages the noise of single steps. Its own TD errors
    cannot judge it, even on held-out rows, since a solve that is far too high can be consistent with all of them.
    """
    rows = rows.at(np.unique(np.linspace(0, len(rows.rewards) - 1, COMPARED_STATES).astype(int)))
    actions = critic.for_all(critic.own_actions, rows.next_observations, rows.next_masks)
    query = critic.ask(rows.next_observations, [actions], rows.next_masks)
    ours, theirs = (summary.summarize(each.draw(critic, query), 0.95) for each in (solve, calibrated))
    is_narrower = np.mean(ours.upper - ours.lower) <= NARROWER * np.mean(theirs.upper - theirs.lower)
    is_below, is_above = ours.mean < theirs.lower, ours.mean > theirs.upper
    if critic.is_optimal:
        # Returns bound Q* only from below. The solve may have found a better policy than the networks', or have found that
        # the data cannot rule out a far better one.
        is_open = np.mean(ours.upper - theirs.upper) > np.mean(theirs.upper - theirs.lower)
        return bool(is_below.mean() <= 1 - INSIDE and (is_narrower or is_open or is_above.mean() > 1 - INSIDE))
    return bool(is_narrower and (is_below | is_above).mean() <= 1 - INSIDE)
