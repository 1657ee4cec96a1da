"""A warm-up that counts the transitions in the replay buffer, and not ``num_timesteps``, which every ``learn`` resets."""

from typing import Any, TypeVar

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback

from sb3_coherent_lktd.common.off_policy import CheckedOffPolicyAlgorithm

SelfWarmUp = TypeVar("SelfWarmUp", bound="BufferWarmUp")


class BufferWarmUp(CheckedOffPolicyAlgorithm):
    """Makes ``learning_starts`` count the transitions in the replay buffer.

    SB3's loop compares ``learning_starts`` with ``num_timesteps``. So while ``learn`` runs, that attribute is set to the step
    at which the buffer will hold as many transitions as the user asked for.
    """

    #: The user's own ``learning_starts``, while ``learn`` runs
    _warm_up_size: int | None = None

    def _setup_learn(self, *args: Any, **kwargs: Any) -> tuple[int, BaseCallback]:
        self._restore_learning_starts()  # A callback may have copied the model.
        result, buffer = super()._setup_learn(*args, **kwargs), self.replay_buffer
        assert buffer is not None
        missing = 0 if buffer.full else max(self.learning_starts - buffer.size() * buffer.n_envs, 0)
        self._warm_up_size, self.learning_starts = self.learning_starts, self.num_timesteps + missing
        return result

    def _restore_learning_starts(self) -> None:
        if self._warm_up_size is not None:
            self.learning_starts, self._warm_up_size = self._warm_up_size, None

    def learn(self: SelfWarmUp, *args: Any, **kwargs: Any) -> SelfWarmUp:
        """Train, with the arguments of SB3's ``learn``. Updates begin once the buffer holds ``learning_starts`` steps."""
        try:
            return super().learn(*args, **kwargs)
        finally:
            self._restore_learning_starts()

    def _sample_action(self, learning_starts: int, *args: Any, **kwargs: Any) -> tuple[np.ndarray, np.ndarray]:
        """Skip the random warm-up if the model has learned. One loaded without its buffer refills it with its own actions."""
        return super()._sample_action(0 if self._n_updates else learning_starts, *args, **kwargs)

    def _values_to_save(self) -> dict[str, Any]:
        size = self.learning_starts if self._warm_up_size is None else self._warm_up_size
        return super()._values_to_save() | {"learning_starts": size, "_warm_up_size": None}
