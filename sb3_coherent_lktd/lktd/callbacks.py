"""A callback that records LKTD's metrics for a stock DQN."""

from stable_baselines3.common.callbacks import BaseCallback

from sb3_coherent_lktd.lktd.logs import record_errors, record_steps
from sb3_coherent_lktd.lktd.optimizer import LKTD


class LKTDLogCallback(BaseCallback):
    """Record the metrics of :class:`LKTDDQN` for a stock ``DQN`` whose optimizer is :class:`LKTD`.

    The TD errors are those that the optimizer sees, which DQN's Huber loss clips at 1.
    """

    def _init_callback(self) -> None:
        optimizer = getattr(self.model.policy, "optimizer", None)
        if not isinstance(optimizer, LKTD):
            raise ValueError(f"LKTDLogCallback needs a policy whose optimizer is LKTD, but got {type(optimizer).__name__}.")
        self._optimizer = optimizer

    def _on_rollout_start(self) -> None:
        record_errors(self.logger, self._optimizer.measurements)
        record_steps(self.logger, self._optimizer.measurements)

    def _on_step(self) -> bool:
        return True
