"""A table of past decisions as transitions."""

import dataclasses
from dataclasses import dataclass

import numpy as np
import pandas as pd

from sb3_coherent_lktd.tables.schema import Schema
from sb3_coherent_lktd.tables.timeline import Timeline


@dataclass
class Log:
    """The dataset that :func:`read_log` returns. Every ``data`` argument accepts it."""

    #: The named columns, with the rows in order. A transition leads from one of ``rows`` to the next row, or terminates.
    table: pd.DataFrame
    schema: Schema
    timeline: Timeline
    #: For each row of the table, how many precede it since its episode started
    positions: np.ndarray
    #: For each transition: its row, its reward, and whether it terminates its episode
    rows: np.ndarray
    rewards: np.ndarray
    terminations: np.ndarray
    #: How many decisions were left out, since their action or their reward is empty
    left_out: int = 0

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def episodes(self) -> np.ndarray:
        """The number of each transition's episode."""
        return self.timeline.episodes[self.rows]

    @property
    def next_rows(self) -> np.ndarray:
        return self.rows + ~self.terminations

    def at(self, index: np.ndarray) -> "Log":
        """Return some of the transitions."""
        return dataclasses.replace(
            self, rows=self.rows[index], rewards=self.rewards[index], terminations=self.terminations[index]
        )

    def with_schema(self, schema: Schema) -> "Log":
        return dataclasses.replace(self, schema=schema)

    def observations(self) -> np.ndarray:
        """Return the features of every row of the table."""
        return self.schema.encode_observations(self.table, self.positions)[0]

    def actions(self) -> np.ndarray:
        return self.schema.encode_actions(self.table.iloc[self.rows])

    def arrays(self) -> dict[str, np.ndarray]:
        """Return the transitions as numbers."""
        observations = self.observations()
        return {
            "observations": observations[self.rows],
            "actions": self.actions(),
            "rewards": self.rewards,
            "next_observations": observations[self.next_rows],
            "terminations": self.terminations,
            "truncations": np.append(np.diff(self.rows) != 1, True) & ~self.terminations,
        }
