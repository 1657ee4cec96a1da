"""A2C with coherent exploration."""

from typing import Any

import torch as th
from stable_baselines3 import A2C
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.type_aliases import GymEnv, Schedule

from sb3_coherent_lktd.coherent.on_policy import CoherentOnPolicyAlgorithm
from sb3_coherent_lktd.coherent.policies import CoherentActorCriticPolicy


class CoherentA2C(CoherentOnPolicyAlgorithm, A2C):
    """Algorithm 1 of *Deep Coherent Exploration for Continuous Control*.

    It takes every argument of SB3's ``A2C``, and the keyword-only ones of :class:`CoherentPPO`.
    """

    plain_class = A2C

    def __init__(
        self,
        policy: str | type[CoherentActorCriticPolicy],
        env: GymEnv | str,
        learning_rate: float | Schedule = 7e-4,
        n_steps: int = 5,
        gamma: float = 0.99,
        gae_lambda: float = 1.0,
        ent_coef: float = 0.0,
        vf_coef: float = 0.5,
        max_grad_norm: float = 0.5,
        rms_prop_eps: float = 1e-5,
        use_rms_prop: bool = True,
        use_sde: bool = False,
        sde_sample_freq: int = -1,
        rollout_buffer_class: type[RolloutBuffer] | None = None,
        rollout_buffer_kwargs: dict[str, Any] | None = None,
        normalize_advantage: bool = False,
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
        sequence_length: int | None = 32,
        max_storage_mb: float = 4096,
    ) -> None:
        self._construct(super().__init__, locals())
