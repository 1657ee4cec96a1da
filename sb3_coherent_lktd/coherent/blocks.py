"""Carry a minibatch's history through SB3's ``train`` to the action distribution, by attaching it to the actions."""

import dataclasses
from typing import Any

from stable_baselines3.common.type_aliases import PyTorchObs
from torch import Tensor, nn

from sb3_coherent_lktd.core.block import block_likelihood


@dataclasses.dataclass
class Blocks:
    """The history that the likelihood of a minibatch needs. The minibatch's steps are ordered block by block."""

    n_steps: int
    gaussian_actions: Any = None  # (steps, actions), the Gaussian samples that discrete actions were derived from
    restarts: Any = None  # (blocks, length)
    #: The mean and excess covariance of each block's forward message. ``None`` for single steps, which have no history.
    message: tuple[Tensor, Tensor | list[Tensor]] | None = None
    beta: float | Tensor = 1.0  # a tensor is (blocks, length)
    scale: Tensor | None = None  # (blocks, length), the factor on the weight noise
    #: If any block is padded, the step at each position of the (blocks, length) grid. Padding repeats a block's last step.
    rows: Tensor | None = None
    #: If any block is padded, each step's position in the flattened grid, (steps,)
    steps: Tensor | None = None
    #: The observations, actions and history of the critic's minibatch, if the critic trains on different steps
    critic: tuple[PyTorchObs, Tensor, "Blocks"] | None = None
    was_used: bool = False

    def attach(self, actions: Tensor) -> Tensor:
        """Return the actions, with this as their history."""
        attached = actions.as_subclass(_Actions)
        attached.history = self
        return attached

    def likelihood(
        self, features: Tensor, residuals: Tensor, weight_log_std: Tensor, log_std: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the log-probability and the entropy of eq. 19, (steps, actions)."""
        assert self.message is not None
        self.was_used = True
        log_std = log_std if log_std.dim() == 1 else self._to_grid(log_std.expand_as(residuals))
        arguments = self._to_grid(features), self._to_grid(residuals), self.restarts, weight_log_std, log_std, self.beta
        log_prob, entropy = block_likelihood(*arguments, *self.message, scale=self.scale, by_action=True)
        return self._from_grid(log_prob), self._from_grid(entropy)

    def _to_grid(self, by_step: Tensor) -> Tensor:
        return by_step.reshape(*self.restarts.shape, -1) if self.rows is None else by_step[self.rows]

    def _from_grid(self, grid: Tensor) -> Tensor:
        return grid.flatten(0, 1) if self.steps is None else grid.flatten(0, 1)[self.steps]


class _Actions(Tensor):
    """Actions that carry their history.

    The result of an operation, such as a cast or ``atanh``, keeps the history if it has a row for each step and no gradient.
    """

    history: Blocks | None = None

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_function__(function, types, args, kwargs)
        if not isinstance(result, _Actions):
            return result
        plain, history = result.as_subclass(Tensor), next(filter(None, map(history_of, args)), None)
        if history is None or plain.requires_grad or plain.shape[:1] != (history.n_steps,):
            return plain
        result.history = history
        return result


class Advantages(Tensor):
    """A minibatch's advantages, whose ``mean()`` and ``std()`` are those of the whole rollout.

    PPO's ``train`` normalises each minibatch with these methods. A minibatch holds only a few blocks, so subtracting its own
    mean would remove the credit for a whole sequence of good actions.
    """

    __torch_function__ = nn.Parameter.__torch_function__  # Results are plain tensors.

    rollout: Tensor  # (2,), the mean and the standard deviation

    def mean(self, *args: Any, **kwargs: Any) -> Tensor:
        return super().mean(*args, **kwargs) if args or kwargs else self.rollout[0]

    def std(self, *args: Any, **kwargs: Any) -> Tensor:
        return super().std(*args, **kwargs) if args or kwargs else self.rollout[1]


def history_of(actions: Any) -> Blocks | None:
    return actions.history if isinstance(actions, _Actions) else None
