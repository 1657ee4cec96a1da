"""The interface that the code for tables needs from an agent."""

from typing import Any, Protocol

import numpy as np
import pandas as pd
import torch as th

from sb3_coherent_lktd.posterior.critics import Critic
from sb3_coherent_lktd.posterior.intervals import Intervals
from sb3_coherent_lktd.tables.files import Table
from sb3_coherent_lktd.tables.schema import Schema


class TableModel(Protocol):
    """``CoherentDQN`` and ``CoherentDDPG`` are such models."""

    @property
    def schema(self) -> Schema | None: ...

    @property
    def policy(self) -> Any:
        """An SB3 policy, whose ``ensemble.inputs`` takes observations to the states of :meth:`_usual_actions`."""

    @property
    def replay_buffer(self) -> Any: ...

    @property
    def device(self) -> th.device: ...

    @property
    def _intervals(self) -> Intervals: ...

    def predict(self, observation: Any, *, deterministic: bool) -> tuple[np.ndarray, Any]: ...

    def predict_table(self, table: Table) -> pd.DataFrame: ...

    def learn_offline(self, n_updates: int | None = None, *, progress_bar: bool = False) -> Any: ...

    def save(self, path: Any) -> None: ...

    def _critic(self) -> Critic: ...

    def _usual_actions(self, states: th.Tensor) -> th.Tensor:
        """Return the behaviour policy's most likely actions, as a replay buffer stores them."""

    def _clone_behaviour(self) -> None:
        """Replace the policy with the model of the behaviour policy."""


def predicted_columns(model: TableModel, observations: np.ndarray) -> np.ndarray:
    """Return the deterministic (n, columns) actions, as the schema encodes them."""
    actions, codec = model.predict(observations, deterministic=True)[0], model.policy.codec
    return codec.read(actions)[0] if codec else actions.reshape(len(observations), -1)
