"""Keep an ensemble's units and priors in step with the data that it is shown."""

from typing import NamedTuple

import numpy as np
import torch as th
from torch import Tensor

from sb3_coherent_lktd.common.replay import Batch, each
from sb3_coherent_lktd.critic.network import Members
from sb3_coherent_lktd.critic.units import weight_of_newest


class Encoded(NamedTuple):
    """A batch as the perceptrons take it."""

    #: (n, features), from the observations alone
    states: Tensor
    #: (n, inputs) and (n, outputs), with the actions
    inputs: Tensor
    directions: Tensor
    #: The rest hold one outcome after the other: (outcomes * n, features), and (outcomes * n,) in the perceptrons' unit
    next_states: Tensor
    rewards: Tensor
    discounts: Tensor


@th.no_grad()
def observe(averaged: Members, moving: Members, batch: Batch, gamma: float, offline: bool = False) -> Encoded:
    """Show a batch to the units and the priors, which the two networks share.

    :param offline: Whether no new data will come.
    """
    config, units, size = averaged.config, averaged.units, len(batch.actions)
    units.batches += 1
    is_early = units.batches <= config.early_batches
    every = each(lambda *parts: th.cat(parts), batch.observations, *(item.observations for item in batch.outcomes))
    features = averaged.extract_features(every, averaged.features_extractor)
    units.rewards.add(batch, weight_of_newest(units.batches, 1e-4))
    widens_gaps = not offline and moving.trains_extractor()
    averaged.gap_factor = min(averaged.stretches(gamma), config.max_gap_factor) if widens_gaps else 1
    frozen = averaged.frozen(every) if averaged.frozen else features
    if is_early or units.batches % config.units_interval == 0:
        _set_units(averaged, moving, features[:size], frozen[:size], units.rewards.return_size(gamma, batch.longest))

    states = th.cat([units(features), averaged.frozen.units(frozen)], 1) if averaged.frozen else units(features)
    inputs, directions = averaged.encoding.encode(states[:size], th.as_tensor(batch.actions, device=states.device))
    if config.prior_rotation and units.batches % config.prior_rotation == 0 and not offline:
        averaged.prior.rotate()
    if is_early or units.batches % config.prior_interval == 0:
        left = averaged.prior.condition(inputs, directions, config.offline_prior_damping if offline else config.prior_damping)
        if config.shrink_interval and averaged.prior_size and not offline:
            tolerance = config.prior_tolerance / (averaged.settings.prior_scale * averaged.gap_factor)
            averaged.prior.shrink(left, tolerance, config.shrink_interval)

    unit = averaged.unit().item()
    numbers = np.concatenate([(item.rewards / unit, item.discounts) for item in batch.outcomes], 1)
    rewards, discounts = th.as_tensor(numbers, dtype=states.dtype, device=states.device)
    return Encoded(states[:size], inputs, directions, states[size:], rewards, discounts)


def _set_units(averaged: Members, moving: Members, features: Tensor, frozen: Tensor, return_size: float) -> None:
    config, units, learned = averaged.config, averaged.units, moving.trains_extractor()
    count = max(min(units.batches, config.early_batches), units.batches // config.units_interval)
    units.follow(features, weight_of_newest(count, 0.05 if learned else 1e-3), pooled=learned)
    if averaged.frozen:
        averaged.frozen.units.follow(frozen, weight_of_newest(count, 1e-3), pooled=False)
    if units.batches > config.settled_batches:
        # A jump of the unit, as at a first real reward, voids the values anyway, so only a drift is made up for.
        ratio = min(max(units.return_size.item() / return_size, 0.975), 1.025)
        th._foreach_mul_([*averaged.q_net.layers()[-1], *moving.q_net.layers()[-1]], ratio)
    units.return_size.fill_(return_size)
