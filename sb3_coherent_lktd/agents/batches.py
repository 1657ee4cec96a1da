"""Convert a batch from the task's units to the normalized form that the networks take."""

from typing import NamedTuple

import numpy as np
import torch as th
from torch import Tensor

from sb3_coherent_lktd.agents.members import Members
from sb3_coherent_lktd.common import checks
from sb3_coherent_lktd.common.normalization import weight_of_newest
from sb3_coherent_lktd.common.replay import Batch, each


class Features(NamedTuple):
    """The unnormalized features of a batch's n observations, followed by those of each outcome's next observations."""

    learned: Tensor
    frozen: Tensor | None


class Encoded(NamedTuple):
    #: (n, features), from the observations alone
    states: Tensor
    #: (n, inputs) and (n, outputs): the networks' inputs and the directions, which together encode the actions
    inputs: Tensor
    directions: Tensor
    #: The remaining fields concatenate the batch's outcomes. The states are (outcomes * n, features), and the others (outcomes
    #: * n,).
    next_states: Tensor
    #: The rewards are normalized so that a normalized target is ``rewards + discounts * normalized next value``.
    rewards: Tensor
    discounts: Tensor


def extract(critic: Members, batch: Batch) -> Features:
    every = each(lambda *parts: th.cat(parts), batch.observations, *(item.observations for item in batch.outcomes))
    frozen = critic.frozen(every) if critic.frozen else None
    return Features(critic.extract_features(every, critic.features_extractor), frozen)


def follow_statistics(critic: Members, batch: Batch, features: Features, are_learned: bool) -> None:
    """Update the running statistics of the returns and of the features with a batch.

    :param are_learned: Whether training changes the features, so that their statistics have to keep up.
    """
    config, outcome, size = critic.config, batch.outcomes[0], len(batch.actions)
    checks.check_finite("observation", features.learned.sum().item())  # A NaN would corrupt the statistics permanently.
    critic.returns.follow(outcome.rewards, outcome.discounts, batch.ends, config.centre_values, config.correlated_rewards)
    batches = critic.returns.moments.batches
    if batches <= config.early_batches or batches % config.normalization_interval == 0:
        count = max(min(batches, config.early_batches), batches // config.normalization_interval)
        critic.normalizer.follow(features.learned[:size], weight_of_newest(count, 0.05 if are_learned else 1e-3), are_learned)
        if critic.frozen and features.frozen is not None:
            critic.frozen.normalizer.follow(features.frozen[:size], weight_of_newest(count, 1e-3), pooled=False)


def encode(critic: Members, batch: Batch, features: Features) -> Encoded:
    states, size = critic.normalizer(features.learned), len(batch.actions)
    if critic.frozen:
        states = th.cat([states, critic.frozen.normalizer(features.frozen)], 1)
    inputs, directions = critic.encoding.encode(states[:size], th.as_tensor(batch.actions, device=states.device))
    numbers = np.concatenate([(item.rewards, item.discounts) for item in batch.outcomes], 1, dtype=float)
    numbers[0] = (numbers[0] - (1 - numbers[1]) * critic.value_offset) / critic.value_scale
    rewards, discounts = th.as_tensor(numbers, dtype=states.dtype, device=states.device)
    return Encoded(states[:size], inputs, directions, states[size:], rewards, discounts)
