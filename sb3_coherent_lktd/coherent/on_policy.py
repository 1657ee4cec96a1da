"""What :class:`CoherentPPO` and :class:`CoherentA2C` add to their parents."""

from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces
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
from sb3_coherent_lktd.coherent.policies import (
    CoherentActorCriticCnnPolicy,
    CoherentActorCriticPolicy,
    CoherentMultiInputActorCriticPolicy,
    resolve_log_std_init,
)
from sb3_coherent_lktd.common import checks
from sb3_coherent_lktd.core.filter import Message


class CoherentOnPolicyAlgorithm(CoherentAlgorithm, OnPolicyAlgorithm):
    """Coherent exploration for an on-policy algorithm. It comes before that algorithm in a class's bases.

    The parent's loops run unchanged: ``collect_rollouts`` behind a :class:`RolloutCollector`,
    and ``train`` on a buffer that hands out whole blocks.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": CoherentActorCriticPolicy,
        "CnnPolicy": CoherentActorCriticCnnPolicy,
        "MultiInputPolicy": CoherentMultiInputActorCriticPolicy,
    }
    _own_arguments = CoherentAlgorithm._own_arguments | {
        "sequence_length": checks.optional(checks.count),
        "max_storage_mb": checks.positive,
    }

    policy: CoherentActorCriticPolicy
    rollout_buffer: CoherentRolloutBuffer
    sequence_length: int | None
    max_storage_mb: float

    def _init_coherent(self, setup_model: bool, **arguments: Any) -> None:
        super()._init_coherent(False, **arguments)
        resolve_log_std_init(self.action_std_init, self.policy_kwargs.get("log_std_init"))  # refuses a conflict
        if setup_model:
            self._setup_model()

    def _setup_model(self) -> None:
        super()._setup_model()
        self._check_storage(self.n_envs)
        # Different steps for the actor and the critic would run a network that they share twice.
        shared_network = self.policy.share_features_extractor and list(self.policy.features_extractor.parameters())
        self.rollout_buffer.shuffle_critic_steps = not shared_network
        self._message: Message | None = None

    def _all_policy_kwargs(self) -> dict[str, Any]:
        arguments = super()._all_policy_kwargs()
        if self.action_std_init is not None:
            arguments.pop("log_std_init", None)
        return arguments

    def _check_arguments(self) -> None:
        super()._check_arguments()
        buffer_class = CoherentDictRolloutBuffer if isinstance(self.observation_space, spaces.Dict) else CoherentRolloutBuffer
        if self.rollout_buffer_class is None or self.rollout_buffer_class in (RolloutBuffer, DictRolloutBuffer):
            self.rollout_buffer_class = buffer_class
        elif not issubclass(self.rollout_buffer_class, buffer_class):
            allowed = f"None or a subclass of {buffer_class.__module__}.{buffer_class.__name__}"
            checks.refuse("rollout_buffer_class", self.rollout_buffer_class, allowed)

    def _block_edges(self) -> np.ndarray:
        return block_edges(self.rollout_buffer.buffer_size, self.sequence_length, getattr(self, "batch_size", None))

    def _check_storage(self, n_envs: int) -> None:
        # One message for each block and one for the next rollout, in float64 so that the fallback cannot fail mid-run.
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
            self._message, force_reset = None, True
        super().set_env(env, force_reset)

    def collect_rollouts(
        self, env: VecEnv, callback: BaseCallback, rollout_buffer: RolloutBuffer, n_rollout_steps: int
    ) -> bool:
        assert isinstance(rollout_buffer, CoherentRolloutBuffer)
        self._update_policy_settings()
        # A rollout that stops early moves the chains on but not the message, so the next one has to start afresh.
        message, self._message = self._message, None
        collector = RolloutCollector(
            callback, self.policy, rollout_buffer, self._chain, self._exploration_log, self._block_edges(), message
        )
        collector.init_callback(self)
        with collector.acting():
            complete = super().collect_rollouts(env, collector, rollout_buffer, n_rollout_steps)
        if complete and not self.restart_on_update:
            self._message = collector.message
        return complete

    def train(self) -> None:
        # A value loss can overflow while its gradient, once clipped, does not.
        errors = (self.rollout_buffer.returns - self.rollout_buffer.values).ravel()
        with np.errstate(over="ignore"):
            checks.check_finite("value loss", float(errors @ errors))
        with self.policy.shortcuts(), self._checking_gradients(self.policy.optimizer, clipped=True):
            super().train()

    def dump_logs(self, iteration: int = 0) -> None:
        super().dump_logs(iteration)
        self._exploration_log.clear()

    def _maybe_recommend_cpu(self, mlp_class_name: str = CoherentActorCriticPolicy.__name__) -> None:
        super()._maybe_recommend_cpu(mlp_class_name)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_message"]
