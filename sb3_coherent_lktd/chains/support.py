"""How soon a policy does what a log has not seen, from walks through the log's own transitions."""

import numpy as np
import torch as th
from torch import Tensor

from sb3_coherent_lktd.chains.network import ChainNetwork
from sb3_coherent_lktd.chains.units import horizon
from sb3_coherent_lktd.common import replay
from sb3_coherent_lktd.offline.log import Log

WALKS, MAX_STEPS = 200, 100
#: Most rows that stand for the log, and most numbers in their inputs
MAX_ROWS, MAX_NUMBERS = 10_000, 2**22
#: A neighbourhood has this many rows for each action, so that uniform actions miss one less than once in 20,000 times.
NEIGHBOURS_PER_ACTION = 10
#: Distances below this are rounding. The inputs have length 1.
_TIE = 1e-2
_CHUNK = 256


@th.no_grad()
def unseen_share(
    network: ChainNetwork, log: Log, next_actions: np.ndarray, starts: object, first_actions: np.ndarray, gamma: float
) -> float:
    """Return the mean of γ^t at the first step t that the log cannot stand in for: the share of the return that it hides.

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
    for step in range(min(round(3 * horizon(gamma)), MAX_STEPS)):
        distances = th.cdist(here, logged)
        near = distances <= distances.topk(neighbours, largest=False).values[:, -1:] + _TIE
        near &= taken == actions[:, None]
        seen = near.any(1) & (network.prior(here).std(0).gather(1, actions[:, None])[:, 0] < 0.05)
        unseen += gamma**step * int((~seen).sum()) / WALKS
        # Random factors favour the nearest rows, without always taking the same one.
        walkers, candidates = near[seen].nonzero(as_tuple=True)
        costs = th.full_like(distances[seen], th.inf)
        costs[walkers, candidates] = (distances[seen][walkers, candidates] + _TIE) * (1 + th.rand(len(walkers), device=device))
        via = costs.argmin(1)
        via = via[~ends[via]]
        if not len(via):
            break
        here, actions = following[via], chosen[via]
    return unseen
