"""The latest samples of a network's weights, thinned, in bounded memory."""

import contextlib
import math
import warnings
from collections import deque
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
import torch as th
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from sb3_coherent_lktd.common import checks, replay, saving
from sb3_coherent_lktd.common.calls import Substituting, evaluating
from sb3_coherent_lktd.common.settings import Settings, setting

#: By default an ensemble has as many members as fit in this many bytes, up to this number.
DEFAULT_BYTES, DEFAULT_MAX_SIZE = 32 * 2**20, 1000
#: The updates that a full ensemble spans by default.
DEFAULT_SPAN = 5000

#: The independent samples that a 95% interval needs
ENOUGH_MEMBERS = 40

# Limits on one forward pass: the (member, observation) pairs, and the numbers in its observations or in its members' weights
_MAX_PAIRS, _MAX_NUMBERS = 2**14, 2**21


@dataclass
class EnsembleSettings(Settings):
    """See :class:`QEnsembleCallback`."""

    ensemble_size: int | None = setting(None, checks.optional(checks.whole))
    ensemble_interval: int | None = setting(None, checks.optional(checks.count))
    max_storage_mb: float = setting(4096.0, checks.positive)


class Ensemble:
    """Keeps every ``interval``-th state of a network, up to ``size`` of them, on the CPU.

    A member holds the parameters and the floating-point buffers, such as batch normalization's statistics.
    """

    def __init__(self, network: nn.Module, settings: EnsembleSettings) -> None:
        self.network = network
        self.shapes = {name: tuple(tensor.shape) for name, tensor in self._tensors().items()}
        member_bytes, size = self._member().nbytes, settings.ensemble_size
        self.size = min(DEFAULT_BYTES // member_bytes, DEFAULT_MAX_SIZE) if size is None else size
        self.interval = settings.ensemble_interval or math.ceil(DEFAULT_SPAN / max(self.size, 1))
        what = f"The {self.size:,} members of the ensemble"
        checks.check_storage(what, self.size * member_bytes, settings.max_storage_mb, "Lower `ensemble_size`")
        if size is None and self.size < ENOUGH_MEMBERS:
            warnings.warn(
                f"The default ensemble has room for {self.size} members of this network, and a 95% interval needs "
                f"{ENOUGH_MEMBERS}. Pass `ensemble_size`, at {member_bytes / 2**20:.1f} MB a member, or 0 to keep none.",
                stacklevel=2,
            )
        self.members: deque[Tensor] = deque(maxlen=self.size)  # oldest first
        self.updates = 0
        #: The size of LKTD's TD errors divided by ``td_error_std``, when the newest member was stored. It is 0 if it is
        #: irrelevant.
        self.misfit = 0.0
        self.optimizer: th.optim.Optimizer | None = None
        self._hook: RemovableHandle | None = None

    def __len__(self) -> int:
        return len(self.members)

    def clear(self) -> None:
        self.members.clear()

    def listen_to(self, optimizer: th.optim.Optimizer | None) -> None:
        """Count the steps of this optimizer, and of no other."""
        if self._hook:
            self._hook.remove()
        self.optimizer, self._hook = optimizer, optimizer.register_step_post_hook(self.record_update) if optimizer else None

    def record_update(self, optimizer: Any = None, *_: Any) -> None:
        self.updates += 1
        if self.size and self.updates % self.interval == 0:
            self.members.append(self._member())
            if hasattr(optimizer, "measurements"):
                self.misfit = optimizer.measurements.misfit(optimizer.settings.td_error_std)

    def state_dict(self) -> dict[str, Any]:
        return {
            "format_version": saving.FORMAT_VERSION,
            "size": self.size,
            "interval": self.interval,
            "updates": self.updates,
            "misfit": self.misfit,
            "shapes": self.shapes,
            "members": list(self.members),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take a saved ensemble's members, or the latest of them if this one is smaller."""
        if list(state["shapes"].items()) != list(self.shapes.items()):
            raise ValueError(f"This ensemble is of a network with the tensors {state['shapes']}, not {self.shapes}.")
        self.members, self.updates = deque(state["members"], maxlen=self.size), state["updates"]
        self.misfit = state.get("misfit", 0.0)  # Files of format 1 lack this key.

    @th.no_grad()
    def outputs(self, observations: PyTorchObs, features: int) -> np.ndarray:
        """Return every member's outputs, (members, batch, outputs). It works in chunks, to bound the temporary memory.

        :param features: The size of one flattened observation, with discrete parts as one-hot vectors.
        """
        parts = list(observations.values()) if isinstance(observations, dict) else [observations]
        batch, members = len(parts[0]), list(self.members)
        pairs = max(min(_MAX_PAIRS, _MAX_NUMBERS // features), 1)
        rows = max(min(batch, pairs), 1)
        together = max(min(pairs // rows, _MAX_NUMBERS // len(members[0])), 1)
        with evaluating(self.network):
            result = np.empty(
                (len(members), batch, self.network(replay.rows(observations, slice(1))).shape[1]), dtype=np.float32
            )
            for first in range(0, len(members), together):
                weights = th.stack(members[first : first + together]).to(parts[0].device)
                for row in range(0, batch, rows):
                    values = self._call(weights, replay.rows(observations, slice(row, row + rows)))
                    result[first : first + together, row : row + rows] = values.cpu().numpy()
        return result

    def _call(self, members: Tensor, observations: PyTorchObs) -> Tensor:
        tensors, sizes = self._tensors(), [math.prod(shape) for shape in self.shapes.values()]

        def call(member: Tensor) -> Tensor:
            values = [part.view(shape) for shape, part in zip(self.shapes.values(), member.split(sizes), strict=True)]
            with Substituting([tensors[name] for name in self.shapes], values):
                return self.network(observations)

        if len(members) > 1:
            with contextlib.suppress(RuntimeError):  # Some layers, and branches on the data, cannot be vectorized.
                return th.func.vmap(call)(members)
        return th.stack([call(member) for member in members])

    def _tensors(self) -> dict[str, Tensor]:
        buffers = {name: buffer for name, buffer in self.network.named_buffers() if buffer.is_floating_point()}
        return dict(self.network.named_parameters()) | buffers

    def _member(self) -> Tensor:
        return th.cat([tensor.detach().reshape(-1) for tensor in self._tensors().values()]).cpu()


def read_state(file: IO[bytes], name: object, remedy: str) -> dict[str, Any]:
    """Return a saved ensemble, or raise an error that names its file."""
    try:
        state = th.load(file, weights_only=True)
    except Exception as error:  # torch raises six kinds of exception, depending on where the file is truncated.
        raise ValueError(f"{name} is damaged, or is no ensemble. {remedy}") from error
    if not (isinstance(state, dict) and "format_version" in state):
        raise ValueError(f"{name} is not a file that QEnsembleCallback has saved. {remedy}")
    saving.check_version(state["format_version"])
    return state
