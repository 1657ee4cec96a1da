"""Turn replay samples into the TD errors of eq. 6 or 23 and their Jacobian, which are the input of the LKTD optimizer."""

import math
from typing import Any, NamedTuple

import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.logger import Logger
from torch import Tensor, nn

from sb3_coherent_lktd.common import checks
from sb3_coherent_lktd.core import td
from sb3_coherent_lktd.core.jacobian import Linearization, norm
from sb3_coherent_lktd.lktd import logs
from sb3_coherent_lktd.lktd.arguments import LKTDSettings
from sb3_coherent_lktd.lktd.linearization import Linearizer
from sb3_coherent_lktd.lktd.optimizer import LKTD

#: When several batches are sampled at once, these limit the number of transitions and the total size of their observations.
SAMPLE_ROWS, SAMPLE_NUMBERS = 512, 2**17


class Transitions(NamedTuple):
    """A batch of replay samples, with everything that is needed to compute their TD targets."""

    observations: Any
    actions: Tensor
    next_observations: Any
    rewards: Tensor
    discounts: Tensor
    #: SARSA's next actions, or the best unmasked ones. ``None`` takes the maximum over all actions.
    next_actions: Tensor | None
    #: The precomputed targets of the semi-gradient, or ``None`` for the true gradient
    fixed_targets: Tensor | None = None

    def targets(self, next_values: Tensor) -> Tensor:
        return td.td_targets(self.rewards, self.discounts, next_values, self.next_actions)


def batches_at_once(buffer: Any, batch_size: int) -> int:
    """Return how many batches can be drawn with one call of ``sample``.

    It is more than 1 only for SB3's own non-Dict buffers, which are known to sample each row independently.
    """
    own = (ReplayBuffer._get_samples, NStepReplayBuffer._get_samples)
    if type(buffer).sample is not ReplayBuffer.sample or type(buffer)._get_samples not in own:
        return 1
    return max(min(SAMPLE_ROWS, SAMPLE_NUMBERS // spaces.flatdim(buffer.observation_space)) // batch_size, 1)


def _one_hot(actions: Tensor, values: Tensor) -> Tensor:
    return th.zeros_like(values).scatter_(1, actions.long().unsqueeze(1), 1.0)


class Sampler:
    """Updates a Q-network with one optimizer step for each batch, and keeps the metrics of those updates."""

    def __init__(self, network: nn.Module, settings: LKTDSettings) -> None:
        self.settings, self.linearizer = settings, Linearizer(network)
        self.errors = logs.RunningMeans(memory=500)
        self.error_scale: logs.ErrorScale | None = None

    @th.no_grad()
    def batches(
        self, samples: Any, next_actions: Tensor | None, count: int, gamma: float, target: nn.Module
    ) -> list[Transitions]:
        """Split replay samples into ``count`` equal batches. The semi-gradient's targets come from the target network."""
        discounts = ((1 - samples.dones) * (gamma if samples.discounts is None else samples.discounts)).flatten()
        rewards, discounts = samples.rewards.flatten().float(), discounts.float()  # A NumPy gamma makes them float64.
        actions = samples.actions.flatten()
        whole = Transitions(samples.observations, actions, samples.next_observations, rewards, discounts, next_actions)
        if self.settings.semi_gradient:
            whole = whole._replace(fixed_targets=whole.targets(target(samples.next_observations)))
        if count == 1:
            return [whole]
        columns = ([None] * count if column is None else column.chunk(count) for column in whole)
        return [Transitions(*row) for row in zip(*columns, strict=True)]

    def update(self, optimizer: th.optim.Optimizer, batch: Transitions) -> Tensor:
        """Take one optimizer step, and return the batch's errors from before it."""
        if not isinstance(optimizer, LKTD):
            return self._descend(optimizer, batch)
        errors = []

        def closure() -> Linearization:
            with th.no_grad():
                linearization = self._linearize(batch)
                errors.append(linearization.errors)
                return linearization if self.settings.max_grad_norm == math.inf else self._clipped(linearization)

        optimizer.step(closure)
        return errors[0]

    def _linearize(self, batch: Transitions) -> Linearization:
        values, jacobian_of = self.linearizer.linearize(batch.observations)
        jacobian, targets = jacobian_of(_one_hot(batch.actions, values)), batch.fixed_targets
        if targets is None:
            following, jacobian_of = self.linearizer.linearize(batch.next_observations)
            actions = following.argmax(1) if batch.next_actions is None else batch.next_actions
            jacobian = jacobian.plus(jacobian_of(_one_hot(actions, following)), -batch.discounts)
            targets = batch.targets(following)
        return Linearization(targets - td.chosen(values, batch.actions), jacobian)

    def _clipped(self, linearization: Linearization) -> Linearization:
        """Clip the gradient of the mean squared error to ``max_grad_norm``, by scaling the errors and not their Jacobian."""
        (errors, jacobian), limit = linearization, self.settings.max_grad_norm
        length = norm([part for key, part in jacobian.transposed_times(2 * errors / len(errors)).items() if key.requires_grad])
        return Linearization(errors * (limit / max(length, limit)), jacobian)

    def _descend(self, optimizer: th.optim.Optimizer, batch: Transitions) -> Tensor:
        """Step an optimizer other than LKTD, on the clipped gradient of the mean squared error (eq. 43)."""
        network, targets = self.linearizer.network, batch.fixed_targets
        values = td.chosen(network(batch.observations), batch.actions)
        errors = (batch.targets(network(batch.next_observations)) if targets is None else targets) - values
        loss = errors.square().mean()
        optimizer.zero_grad()
        loss.backward()
        length = nn.utils.clip_grad_norm_(network.parameters(), self.settings.max_grad_norm)
        checks.check_finite("loss or gradient", (loss + length).item())
        optimizer.step()
        return errors.detach()

    def record(self, logger: Logger, optimizer: th.optim.Optimizer, errors: list[Tensor]) -> None:
        logger.record("train/loss", self.errors.add_errors(th.cat(errors), weight=len(errors)))
        logs.record_errors(logger, self.errors)
        if isinstance(optimizer, LKTD):
            logs.record_steps(logger, optimizer.measurements)
            if self.error_scale and self.error_scale.td_error_std == self.settings.td_error_std:
                self.settings.td_error_std = self.error_scale(self.errors)
