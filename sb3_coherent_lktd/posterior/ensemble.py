"""The latest samples of a network's weights, thinned, in bounded memory."""

import contextlib
import math
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import Tensor, nn

from sb3_coherent_lktd.common import checks, saving

#: How the arguments are read.
ARGUMENTS: dict[str, checks.Reader[Any]] = {
    "ensemble_size": checks.optional(checks.whole),
    "ensemble_interval": checks.optional(checks.count),
    "max_storage_mb": checks.positive,
}

DEFAULT_BYTES, DEFAULT_MAX_SIZE = 32 * 2**20, 1000
#: The updates that a full ensemble spans by default.
DEFAULT_SPAN = 5000

# Most pairs of a member and an observation, and most numbers in those observations or members, in one evaluation
_MAX_PAIRS, _MAX_NUMBERS = 2**14, 2**21


class Ensemble:
    """Keeps every ``interval``-th state of a network, up to ``size`` of them, on the CPU.

    A member holds the parameters and the floating-point buffers, such as batch normalization's statistics.
    """

    def __init__(self, network: nn.Module, size: int | None, interval: int | None, max_storage_mb: float) -> None:
        self.network = network
        self.shapes = {name: tuple(tensor.shape) for name, tensor in self._tensors().items()}
        member = self._member()
        self.size = min(DEFAULT_BYTES // member.nbytes, DEFAULT_MAX_SIZE) if size is None else size
        self.interval = interval or math.ceil(DEFAULT_SPAN / max(self.size, 1))
        what = f"The {self.size:,} members of the ensemble"
        checks.check_storage(what, self.size * member.nbytes, max_storage_mb, "Lower `ensemble_size`")
        self.members: deque[Tensor] = deque(maxlen=self.size)  # oldest first
        self.updates = 0

    def __len__(self) -> int:
        return len(self.members)

    def clear(self) -> None:
        self.members.clear()

    def record_update(self) -> None:
        self.updates += 1
        if self.size and self.updates % self.interval == 0:
            self.members.append(self._member())

    def state_dict(self) -> dict[str, Any]:
        return {
            "format_version": saving.FORMAT_VERSION,
            "size": self.size,
            "interval": self.interval,
            "updates": self.updates,
            "shapes": self.shapes,
            "members": list(self.members),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take a saved ensemble's members, or the latest of them if this one is smaller."""
        saving.check_version(state["format_version"])
        if list(state["shapes"].items()) != list(self.shapes.items()):
            raise ValueError(f"This ensemble is of a network with the tensors {state['shapes']}, not {self.shapes}.")
        self.members, self.updates = deque(state["members"], maxlen=self.size), state["updates"]

    @th.no_grad()
    def outputs(self, observations: PyTorchObs) -> np.ndarray:
        """Return (members, batch, outputs). The memory that this takes beside its result is bounded."""
        parts = list(observations.values()) if isinstance(observations, dict) else [observations]
        batch, members = len(parts[0]), list(self.members)
        pairs = max(min(_MAX_PAIRS, _MAX_NUMBERS // sum(math.prod(part.shape[1:]) for part in parts)), 1)
        rows = max(min(batch, pairs), 1)
        together = max(min(pairs // rows, _MAX_NUMBERS // len(members[0])), 1)
        with _evaluating(self.network):
            result = np.empty((len(members), batch, self.network(_rows(observations, 0, 1)).shape[1]), dtype=np.float32)
            for first in range(0, len(members), together):
                weights = th.stack(members[first : first + together]).to(parts[0].device)
                for row in range(0, batch, rows):
                    values = self._call(weights, _rows(observations, row, row + rows))
                    result[first : first + together, row : row + rows] = values.cpu().numpy()
        return result

    def _call(self, members: Tensor, observations: PyTorchObs) -> Tensor:
        sizes = [math.prod(shape) for shape in self.shapes.values()]

        def call(member: Tensor) -> Tensor:
            pairs = zip(self.shapes.items(), member.split(sizes), strict=True)
            return th.func.functional_call(
                self.network, {name: part.view(shape) for (name, shape), part in pairs}, observations
            )

        if len(members) > 1:
            with contextlib.suppress(RuntimeError):  # Some layers, and branches on the data, cannot be vectorized.
                return th.func.vmap(call)(members)
        return th.stack([call(member) for member in members])

    def _tensors(self) -> dict[str, Tensor]:
        buffers = {name: buffer for name, buffer in self.network.named_buffers() if buffer.is_floating_point()}
        return dict(self.network.named_parameters()) | buffers

    def _member(self) -> Tensor:
        return th.cat([tensor.detach().reshape(-1) for tensor in self._tensors().values()]).cpu()


def _rows(observations: PyTorchObs, start: int, stop: int) -> PyTorchObs:
    if isinstance(observations, dict):
        return {key: part[start:stop] for key, part in observations.items()}
    return observations[start:stop]


@contextlib.contextmanager
def _evaluating(network: nn.Module) -> Iterator[None]:
    training = network.training
    try:
        network.train(False)
        yield
    finally:
        network.train(training)
