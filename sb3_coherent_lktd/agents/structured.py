"""Let SB3's training loop take Dict, Tuple and integer Box action spaces, through an ``ActionCodec``."""

from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from sb3_coherent_lktd.agents.policies import LearnerPolicy
from sb3_coherent_lktd.common.masked_algorithm import MaskedAlgorithm
from sb3_coherent_lktd.common.masks import redraw_forbidden


class AnyActions(OffPolicyAlgorithm):
    """Lifts an SB3 algorithm's limit on the kind of action space. List it after that algorithm in a class's bases."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs["supported_action_spaces"] = None
        super().__init__(*args, **kwargs)


class StructuredActions(MaskedAlgorithm):
    """The environment gets actions of its own space, and the replay buffer their flat form."""

    policy: LearnerPolicy

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        if (codec := self.policy.codec) is None:
            return super()._sample_action(learning_starts, action_noise, n_envs)
        masks = self._action_masks()
        if self.num_timesteps < learning_starts:
            columns = codec.read([self.action_space.sample() for _ in range(n_envs)])[0]
            if masks is not None:
                low, space = codec.low[codec.is_choice], spaces.MultiDiscrete(codec.sizes)
                chosen = (columns[:, codec.is_choice] - low).astype(int)
                columns[:, codec.is_choice] = low + redraw_forbidden(chosen, masks, space)
            flat = codec.encode(columns)
        else:
            extras = {} if masks is None else {"action_masks": masks}
            flat = codec.encode(self.predict(self._last_obs, deterministic=False, **extras)[0])
        flat = self._with_noise(flat, action_noise)
        return codec.decode(flat), flat

    def _with_noise(self, flat: np.ndarray, action_noise: ActionNoise | None) -> np.ndarray:
        """Add the user's ``action_noise`` to the continuous components of flat actions."""
        if action_noise is not None and isinstance(self.policy.action_space, spaces.Box):
            places: Any = self.policy.codec.number_places if self.policy.codec else slice(None)
            flat[:, places] = (flat[:, places] + action_noise()).clip(-1, 1)
        return flat

    def _check_replay_buffer(self, buffer: ReplayBuffer) -> None:
        """Convert a buffer's integer actions to floats, and then check it.

        A stock algorithm, or a model of format 3, stores an integer Box's scaled actions truncated to whole numbers.
        """
        if self.policy.codec and isinstance(buffer.action_space, spaces.Box) and buffer.actions.dtype.kind != "f":
            buffer.actions, buffer.action_space = buffer.actions.astype(np.float32), self.policy.action_space
        super()._check_replay_buffer(buffer)

    def _setup_model(self) -> None:
        super()._setup_model()
        if self.policy.codec and self.seed is not None:
            self.policy.action_space.seed(self.seed)
