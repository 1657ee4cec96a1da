"""Metrics of the TD errors and of the sampler's steps."""

import math

from stable_baselines3.common.logger import Logger
from torch import Tensor


class RunningMeans:
    """Named moving averages over roughly the last ``memory`` values."""

    def __init__(self, memory: int) -> None:
        self.memory = memory
        self.count = 0
        self.means: dict[str, float] = {}

    def add(self, weight: int = 1, **values: float) -> None:
        """Add one value for each name, counted as ``weight`` observations."""
        self.count += weight
        for name, value in values.items():
            mean = self.means.get(name, value)
            self.means[name] = mean + (value - mean) * min(weight / min(self.count, self.memory), 1)

    def add_errors(self, errors: Tensor, weight: int = 1, **values: float) -> float:
        """Add a batch of errors, and return its mean square."""
        squared_error = errors.square().mean().item()
        self.add(weight, error=errors.abs().mean().item(), squared_error=squared_error, **values)
        return squared_error


class StepMeans(RunningMeans):
    """Running means of the errors, and of the squared changes in the outputs due to a step's drift and to its noise."""

    def add_step(self, errors: Tensor, moved: Tensor, drifted: Tensor) -> None:
        squares = {"squared_drift": drifted.square().mean().item(), "squared_noise": (moved - drifted).square().mean().item()}
        if math.isfinite(sum(squares.values())):
            self.add_errors(errors, 1, **squares)

    def misfit(self, td_error_std: float) -> float:
        """Return the RMS error divided by σ, or 0 if the noise moves the outputs at least a tenth as much as the drift."""
        if not self.count or self.means["squared_drift"] <= 100 * self.means["squared_noise"]:
            return 0.0
        return math.sqrt(self.means["squared_error"]) / td_error_std


def record_errors(logger: Logger, errors: RunningMeans) -> None:
    """Record the mean absolute TD error, and the estimate of σ in section B.3."""
    if errors.count:
        logger.record("train/td_error", errors.means["error"])
        logger.record("train/td_error_std", math.sqrt(errors.means["squared_error"]))


def record_steps(logger: Logger, steps: StepMeans) -> None:
    """Record how far one step's drift and its noise move the batch's Q-values."""
    if steps.count:
        drift, noise = math.sqrt(steps.means["squared_drift"]), math.sqrt(steps.means["squared_noise"])
        logger.record("train/drift", drift)
        logger.record("train/noise", noise)
        if noise > 0:
            logger.record("train/drift_to_noise", drift / noise)


class ErrorScale:
    """Adapts the default σ when it is far from the value that suits the largest TD errors so far.

    The Kalman gain depends on εJJᵀ / σ². In a network of three layers, J grows as the Q-values to the power 2/3, so σ has to
    grow in the same way. The defaults suit errors of about 2. σ is lowered only after a longer wait than it is raised, because
    the first reward may come late.
    """

    def __init__(self, td_error_std: float, step_size: float) -> None:
        self.td_error_std, self.step_size = td_error_std, step_size
        self.largest, self.largest_settled = 0.0, 0.0

    def __call__(self, errors: RunningMeans) -> float:
        present = math.sqrt(errors.means["squared_error"])
        self.largest = max(self.largest, present)
        if errors.count >= 100:
            # Large rewards show in the very first errors. Small ones are hidden at first by the untrained network's outputs,
            # so σ is lowered only on the evidence of later errors.
            self.largest_settled = max(self.largest_settled, present)
            if self.td_error_std < self._suited(self.largest) / 6:
                self.td_error_std = self._suited(self.largest)
            elif self.td_error_std > 6 * self._suited(self.largest_settled) > 0 and errors.count >= 2000:
                self.td_error_std, self.largest = self._suited(self.largest_settled), self.largest_settled
        return self.td_error_std

    def _suited(self, size: float) -> float:
        return (size / 5) ** (2 / 3) * math.sqrt(self.step_size / 1e-3)
