"""Where a policy would go, from walks through a log's own transitions."""

from typing import NamedTuple

import numpy as np
import torch as th
from torch import Tensor

from sb3_coherent_lktd.common import replay
from sb3_coherent_lktd.critic.network import Ensemble
from sb3_coherent_lktd.critic.units import horizon
from sb3_coherent_lktd.offline.dataset import Dataset

#: The walks that go together, and the most steps of one
WALKS, MAX_STEPS = 200, 300
#: More walks follow until there are so many steps for each row. Fewer would miss rare outcomes that the log has.
STEPS_PER_ROW = 2
#: Most rows that stand for the log, and most numbers in their inputs
MAX_ROWS, MAX_NUMBERS = 30_000, 2**22
#: A neighbourhood has this many rows for each action, so that uniform actions miss one less than once in 20,000 times.
NEIGHBOURS_PER_ACTION = 10
#: Distances below this are rounding. The inputs have length 1.
_TIE = 1e-2
#: The prior has faded where its spread is below this.
_FADED = 0.05
_CHUNK = 256


class Walks(NamedTuple):
    #: The log's rows that stood in for the policy's steps, and the mean sum of γ^t over the steps t at which each did
    rows: np.ndarray
    visits: np.ndarray
    #: The mean of γ^t at the first step that no row can stand in for: the share of the return that the log hides
    unseen: float


@th.no_grad()
def walk(
    network: Ensemble, log: Dataset, next_actions: np.ndarray, starts: object, first_actions: np.ndarray, gamma: float
) -> Walks:
    """Follow a policy, which takes ``first_actions`` at ``starts`` and ``next_actions`` after each row of the log.

    A step is seen if one of the log's nearest rows took the same action, and the prior has faded there. The walk then
    goes on from where such a row led (Fonteneau and others, *Model-Free Monte Carlo-like Policy Evaluation*).
    """
    device = network.device

    def inputs(observations: object, rows: np.ndarray) -> Tensor:
        parts = (replay.rows(observations, part) for part in np.array_split(rows, len(rows) // _CHUNK + 1))
        return th.cat([network.inputs(replay.each(lambda array: th.as_tensor(array, device=device), part)) for part in parts])

    rows = np.random.permutation(len(log))
    if log.next_masks is not None:  # Where the mask is unknown, so is the policy's next action.
        rows = rows[log.next_masks[rows].any(1)]
    if not len(rows := rows[: min(MAX_ROWS, max(MAX_NUMBERS // network.features_extractor.features_dim, 1000))]):
        return Walks(rows, np.zeros(0), 1.0)
    logged, following = inputs(log.observations, rows), inputs(log.next_observations, rows)
    taken, chosen, ends = (
        th.as_tensor(array[rows], device=device) for array in (log.actions[:, 0], next_actions, log.terminations)
    )
    neighbours = min(NEIGHBOURS_PER_ACTION * network.encoding.outputs, len(rows))
    visits, unseen, walks, steps = logged.new_zeros(len(rows)), 0.0, 0, 0
    while steps < STEPS_PER_ROW * len(rows):
        first, walks = np.random.randint(len(first_actions), size=WALKS), walks + WALKS
        here, actions = inputs(starts, first), th.as_tensor(first_actions[first], device=device)
        for step in range(min(round(3 * horizon(gamma)), MAX_STEPS)):
            faded = network.prior(here).std(0).gather(1, actions[:, None])[:, 0] < _FADED
            counts, candidates = _stand_ins(th.cdist(here[faded], logged), actions[faded], taken, neighbours)
            steps, unseen = steps + len(here), unseen + gamma**step * (len(here) - len(counts))
            visits.index_add_(0, candidates, (gamma**step / counts).repeat_interleave(counts))
            via = candidates[counts.cumsum(0) - 1 - th.randint_like(counts, 2**31) % counts]
            if not len(via := via[~ends[via]]):
                break
            here, actions = following[via], chosen[via]
    shares = visits.cpu().numpy() / walks
    return Walks(rows[shares > 0], shares[shares > 0], unseen / walks)


def _stand_ins(distances: Tensor, actions: Tensor, taken: Tensor, neighbours: int) -> tuple[Tensor, Tensor]:
    """Of each step's neighbours that took its action, find those within twice the least distance.

    Return their number, for each step that has some, and all of their rows in that order.
    """
    steps, rows = (distances <= distances.topk(neighbours, largest=False).values[:, -1:] + _TIE).nonzero().T
    lengths = (distances[steps, rows] + _TIE).masked_fill_(taken[rows] != actions[steps], th.inf)
    least = lengths.new_full(actions.shape, th.inf).scatter_reduce_(0, steps, lengths, "amin")
    alike = lengths.isfinite() & (lengths <= 2 * least[steps])
    return steps[alike].unique_consecutive(return_counts=True)[1], rows[alike]
