"""Where a policy would go, from walks through a log's own transitions."""

from typing import NamedTuple

import numpy as np
import torch as th
from torch import Tensor

from sb3_coherent_lktd.chains.network import ChainNetwork
from sb3_coherent_lktd.chains.units import horizon
from sb3_coherent_lktd.common import replay
from sb3_coherent_lktd.offline.log import Log

WALKS, MAX_STEPS = 200, 300
#: Most rows that stand for the log, and most numbers in their inputs
MAX_ROWS, MAX_NUMBERS = 30_000, 2**22
#: A neighbourhood has this many rows for each action, so that uniform actions miss one less than once in 20,000 times.
NEIGHBOURS_PER_ACTION = 10
#: Distances below this are rounding. The inputs have length 1.
_TIE = 1e-2
_CHUNK = 256


class Walks(NamedTuple):
    #: The log's rows that stood in for the policy's steps, and the mean sum of γ^t over the steps t at which each did
    rows: np.ndarray
    visits: np.ndarray
    #: The mean of γ^t at the first step that no row can stand in for: the share of the return that the log hides
    unseen: float


@th.no_grad()
def walk(
    network: ChainNetwork, log: Log, next_actions: np.ndarray, starts: object, first_actions: np.ndarray, gamma: float
) -> Walks:
    """Follow a policy, which takes ``first_actions`` at ``starts`` and ``next_actions`` after each row of the log.

    A step is seen if one of the log's nearest rows took the same action, and the prior has faded there. The walk then
    goes on from where such a row led (Fonteneau and others, *Model-Free Monte Carlo-like Policy Evaluation*).
    """
    device = network.device

    def inputs(observations: object, rows: np.ndarray) -> Tensor:
        parts = (replay.rows(observations, part) for part in np.array_split(rows, len(rows) // _CHUNK + 1))
        return th.cat([network.inputs(replay.each(lambda array: th.as_tensor(array, device=device), part)) for part in parts])

    rows = np.random.permutation(len(log))[: min(MAX_ROWS, max(MAX_NUMBERS // network.features_dim, 1000))]
    logged, following = inputs(log.observations, rows), inputs(log.next_observations, rows)
    taken, chosen, ends = (th.as_tensor(array[rows], device=device) for array in (log.actions, next_actions, log.terminations))
    first = np.random.randint(len(first_actions), size=WALKS)
    here, actions = inputs(starts, first), th.as_tensor(first_actions[first], device=device)
    neighbours, unseen = min(NEIGHBOURS_PER_ACTION * int(log.action_space.n), len(rows)), 0.0
    visits = here.new_zeros(len(rows))
    for step in range(min(round(3 * horizon(gamma)), MAX_STEPS)):
        distances = th.cdist(here, logged)
        near = distances <= distances.topk(neighbours, largest=False).values[:, -1:] + _TIE
        near &= taken == actions[:, None]
        seen = near.any(1) & (network.prior(here).std(0).gather(1, actions[:, None])[:, 0] < 0.05)
        unseen += gamma**step * int((~seen).sum()) / WALKS
        if not seen.any():
            break
        # The rows within twice the least distance are equally likely to stand in.
        distances = distances.masked_fill_(~near, th.inf)[seen] + _TIE
        alike = distances <= 2 * distances.amin(1, keepdim=True)
        counts, candidates = alike.sum(1), alike.nonzero()[:, 1]
        visits.index_add_(0, candidates, (gamma**step / WALKS / counts).repeat_interleave(counts))
        via = candidates[counts.cumsum(0) - 1 - th.randint_like(counts, 2**31) % counts]
        via = via[~ends[via]]
        if not len(via):
            break
        here, actions = following[via], chosen[via]
    shares = visits.cpu().numpy()
    return Walks(rows[shares > 0], shares[shares > 0], unseen)
