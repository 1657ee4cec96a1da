"""TQC with coherent exploration."""

from typing import Any, ClassVar

import torch as th
from sb3_contrib import TQC
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, Schedule

from sb3_coherent_lktd.coherent.off_policy import CoherentOffPolicyAlgorithm
from sb3_coherent_lktd.coherent.sac_policies import CoherentTQCCnnPolicy, CoherentTQCMultiInputPolicy, CoherentTQCPolicy


class CoherentTQC(CoherentOffPolicyAlgorithm, TQC):
    """sb3-contrib's ``TQC`` with the actor and the exploration of :class:`CoherentSAC`.

    It takes every argument of ``TQC``, and the keyword-only ones of :class:`CoherentSAC`.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": CoherentTQCPolicy,
        "CnnPolicy": CoherentTQCCnnPolicy,
        "MultiInputPolicy": CoherentTQCMultiInputPolicy,
    }
    plain_class = TQC

    def __init__(
        self,
        policy: str | type[CoherentTQCPolicy],
        env: GymEnv | str,
        learning_rate: float | Schedule = 3e-4,
        buffer_size: int = 1_000_000,
        learning_starts: int = 100,
        batch_size: int = 256,
        tau: float = 0.005,
        gamma: float = 0.99,
        train_freq: int | tuple[int, str] = 1,
        gradient_steps: int = 1,
        action_noise: ActionNoise | None = None,
        replay_buffer_class: type[ReplayBuffer] | None = None,
        replay_buffer_kwargs: dict[str, Any] | None = None,
        optimize_memory_usage: bool = False,
        n_steps: int = 1,
        ent_coef: str | float = "auto",
        target_update_interval: int = 1,
        target_entropy: str | float = "auto",
        top_quantiles_to_drop_per_net: int = 2,
        use_sde: bool = False,
        sde_sample_freq: int = -1,
        use_sde_at_warmup: bool = False,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        beta: float | None = None,
        adaptive_noise: bool | None = None,
        weight_std_init: float | None = None,
        action_std_init: float | None = None,
        learn_action_std: bool | None = None,
        learn_noise_features: bool | None = None,
        noise_lr_scale: float = 1.0,
        restart_on_update: bool = False,
    ) -> None:
        self._construct(super().__init__, locals())
