"""What :class:`CoherentPPO` and :class:`CoherentA2C` add to their parents."""

import contextlib
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.utils import check_for_correct_spaces
from stable_baselines3.common.vec_env import VecEnv

from sb3_coherent_lktd.coherent.actions import gaussian_size
from sb3_coherent_lktd.coherent.algorithm import CoherentAlgorithm
from sb3_coherent_lktd.coherent.buffers import CoherentDictRolloutBuffer, CoherentRolloutBuffer, block_edges
from sb3_coherent_lktd.coherent.collector import RolloutCollector
from sb3_coherent_lktd.coherent.overrides import enclose, is_stock
from sb3_coherent_lktd.coherent.policies import (
    CoherentActorCriticCnnPolicy,
    CoherentActorCriticPolicy,
    CoherentMultiInputActorCriticPolicy,
)
from sb3_coherent_lktd.coherent.settings import OnPolicySettings
from sb3_coherent_lktd.common import checks
from sb3_coherent_lktd.common.settings import View
from sb3_coherent_lktd.core.filter import Message

#: If a minibatch has at least this many blocks and the features extractor is shared, the critic trains on those blocks. Giving
#: it shuffled single steps would not be worth a second pass through the extractor.
MANY_BLOCKS = 8


class CoherentOnPolicyAlgorithm(CoherentAlgorithm, OnPolicyAlgorithm):
    """Coherent exploration for an on-policy algorithm. List it before that algorithm in a class's bases.

    The parent's loops run unchanged. ``collect_rollouts`` gets a :class:`RolloutCollector` as its callback, and ``train`` gets
    a buffer that yields whole blocks.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": CoherentActorCriticPolicy,
        "CnnPolicy": CoherentActorCriticCnnPolicy,
        "MultiInputPolicy": CoherentMultiInputActorCriticPolicy,
    }
    settings_class = OnPolicySettings
    _noise_optimizer = "policy.optimizer"

    policy: CoherentActorCriticPolicy
    rollout_buffer: CoherentRolloutBuffer

    sequence_length = View()
    max_storage_mb = View()
    _is_collecting = False

    def _setup_model(self) -> None:
        super()._setup_model()
        self._check_storage(self.n_envs)
        enclose(self, "collect_rollouts", self._collect)

    def _start_chain(self, seed: int | None) -> None:
        super()._start_chain(seed)
        self._message: Message | None = None

    def _read_settings(self) -> None:
        if self.policy_kwargs.get("squash_output") and not self.use_sde and self._loaded_format is None:
            checks.refuse("squash_output", True, "False without `use_sde`, as in SB3")
        super()._read_settings()
        buffer_class = CoherentDictRolloutBuffer if isinstance(self.observation_space, spaces.Dict) else CoherentRolloutBuffer
        if self.rollout_buffer_class is None or self.rollout_buffer_class in (RolloutBuffer, DictRolloutBuffer):
            self.rollout_buffer_class = buffer_class
        elif not issubclass(self.rollout_buffer_class, buffer_class):
            allowed = f"None or a subclass of {buffer_class.__module__}.{buffer_class.__name__}"
            checks.refuse("rollout_buffer_class", self.rollout_buffer_class, allowed)

    def _block_edges(self) -> np.ndarray:
        return block_edges(self.rollout_buffer.buffer_size, self.sequence_length, getattr(self, "batch_size", None))

    def _check_storage(self, n_envs: int) -> None:
        # Count one message for each block and one for the next rollout. Assume float64, so that falling back to it cannot
        # exceed the limit in the middle of a run.
        n_messages, size = len(self._block_edges()) * n_envs, self.policy.weight_log_std.shape[1]
        checks.check_storage(
            f"The {n_messages} forward messages of a rollout",
            8 * n_messages * gaussian_size(self.action_space) * size * (size + 1),
            self.max_storage_mb,
            "Raise `sequence_length` (and PPO's `batch_size`), lower `n_steps`, narrow the last layer in `net_arch`",
        )

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        """Set the environment, as in SB3. The number of environments may change, which forces a reset."""
        env = self._wrap_env(env, self.verbose)
        if env.num_envs != self.n_envs:
            check_for_correct_spaces(env, self.observation_space, self.action_space)
            self._check_storage(env.num_envs)
            self.n_envs = self.rollout_buffer.n_envs = env.num_envs
            self.rollout_buffer.reset()
            force_reset = True
        super().set_env(env, force_reset)

    def collect_rollouts(
        self, env: VecEnv, callback: BaseCallback, rollout_buffer: RolloutBuffer, n_rollout_steps: int
    ) -> bool:
        return self._collect(super().collect_rollouts, env, callback, rollout_buffer, n_rollout_steps)

    def _collect(
        self, loop: Callable[..., bool], env: VecEnv, callback: BaseCallback, rollout_buffer: Any, *args: Any, **kwargs: Any
    ) -> bool:
        """Run a collection loop with a :class:`RolloutCollector` as its callback."""
        if self._is_collecting:
            return loop(env, callback, rollout_buffer, *args, **kwargs)
        # A rollout that stops early advances the noise processes but not the message, so the next one has to restart them.
        collector = RolloutCollector(callback, rollout_buffer, self._block_edges(), self._message)
        collector.init_callback(self)
        self._message, self._is_collecting = None, True
        try:
            with self.policy.running():
                complete = loop(env, collector, rollout_buffer, *args, **kwargs)
        finally:
            self._is_collecting = False
            # SB3's locals refer back to the collector, and that cycle would keep its message in memory for many rollouts.
            collector.locals.clear()
        if rollout_buffer.messages is not None and not self.restart_on_update:
            self._message = collector.message
        return complete

    def train(self) -> None:
        # Check the value loss here, because it can overflow while its clipped gradient stays finite.
        errors = (self.rollout_buffer.returns - self.rollout_buffer.values).ravel()
        with np.errstate(over="ignore"):
            checks.check_finite("value loss", float(errors @ errors))
        self._guard_optimizers()
        train = super().train
        # Shuffle the critic's steps only in stock code. A user's loop or buffer may pair the returns with the observations.
        shuffles = is_stock(train) and is_stock(type(self.rollout_buffer).get) and self._critic_needs_single_steps()
        with self.policy.running(), self.rollout_buffer.shuffling_critic_steps() if shuffles else contextlib.nullcontext():
            train()

    def _critic_needs_single_steps(self) -> bool:
        if not isinstance(self, PPO):
            return False
        shares_network = self.policy.share_features_extractor and any(
            True for _ in self.policy.features_extractor.parameters()
        )
        return not shares_network or self.batch_size < MANY_BLOCKS * self._block_edges()[1]

    def dump_logs(self, iteration: int = 0) -> None:
        super().dump_logs(iteration)
        self._exploration_log.clear()

    def _maybe_recommend_cpu(self, mlp_class_name: str = CoherentActorCriticPolicy.__name__) -> None:
        super()._maybe_recommend_cpu(mlp_class_name)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_message", "_is_collecting", "collect_rollouts"]
