"""Estimate a model's Q-values from its replay buffer, by calibration and by LSTD, and choose by the observed returns."""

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

#: Because the policy changes, a row's weight falls by a factor of e with each share ``MEMORY`` of the buffer that is newer, or
#: with each ``LEAST_MEMORY`` rows if that is more.
MEMORY, LEAST_MEMORY = 0.1, 300
#: The maximum number of latest rows that are read, and of sampled rows that represent the whole buffer
LATEST_ROWS, SAMPLED_ROWS = 8000, 1500
#: The steps and centres of the small trial LSTD estimate, and the steps of the full one that replaces it if it is chosen
TRIAL_STEPS, TRIAL_CENTRES, FULL_STEPS = 5000, 256, 20_000
#: The maximum number of rows that are read if identical transitions are common, which makes rows cheap
REPEATED_ROWS = 400_000
#: The maximum total size, in numbers, of the observations in any of those sets of rows, and in the full estimate's rows
MAX_NUMBERS, FULL_NUMBERS = 2**24, 2**27
#: LSTD multiplies the approximation error of its features by the horizon, so it is tried only if they miss at most this share
#: of the prior variance.
MOST_MISSED = 0.006
#: The LSTD estimate is chosen if its intervals are at most ``NARROWER`` times as wide as the calibrated ones, and its means
#: lie inside the calibrated intervals at a share ``INSIDE`` of ``COMPARED_STATES`` recent states.
NARROWER, INSIDE, COMPARED_STATES = 0.5, 0.9, 256


class Effort(enum.IntEnum):
    """How much computation the estimate may take. Every level gives valid intervals, but higher ones may narrow them."""

    #: Only the calibrated networks, for a checkpoint
    NETWORKS = 0
    #: Also the trial LSTD estimate, for ``save``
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
    # With a centre at every state-action pair, LSTD is the empirical tabular model, and has no approximation error to check.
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
    """Whether the LSTD estimate agrees with the observed returns, and is much more informative than the calibrated one.

    That happens where the returns are noisy and the task is simple, since LSTD averages the noise of single steps. Its own TD
    errors cannot validate it, even on held-out rows, because an estimate that is far too high can be consistent with them all.
    """
    rows = rows.at(np.unique(np.linspace(0, len(rows.rewards) - 1, COMPARED_STATES).astype(int)))
    actions = critic.for_all(critic.own_actions, rows.next_observations, rows.next_masks)
    query = critic.ask(rows.next_observations, [actions], rows.next_masks)
    ours, theirs = (summary.summarize(each.draw(critic, query), 0.95) for each in (solve, calibrated))
    is_narrower = np.mean(ours.upper - ours.lower) <= NARROWER * np.mean(theirs.upper - theirs.lower)
    is_below, is_above = ours.mean < theirs.lower, ours.mean > theirs.upper
    if critic.is_optimal:
        # Returns bound Q* only from below, so they cannot refute an estimate that lies higher, as it does if the networks'
        # policy is stuck. But an interval that reaches both higher and lower is merely vague, and its mean is unreliable.
        is_higher = ours.lower.mean() >= theirs.lower.mean() and ours.upper.mean() > theirs.upper.mean()
        return bool(is_below.mean() <= 1 - INSIDE and (is_narrower or is_higher))
    return bool(is_narrower and (is_below | is_above).mean() <= 1 - INSIDE)
