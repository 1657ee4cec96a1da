"""PPO with coherent exploration."""

from typing import Any

import torch as th
from stable_baselines3 import PPO
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.type_aliases import GymEnv, Schedule

from sb3_coherent_lktd.coherent.on_policy import CoherentOnPolicyAlgorithm
from sb3_coherent_lktd.coherent.policies import CoherentActorCriticPolicy


class CoherentPPO(CoherentOnPolicyAlgorithm, PPO):
    """Algorithm 2 of *Deep Coherent Exploration for Continuous Control*.

    It takes every argument of SB3's ``PPO``, and the keyword-only ones below.
    ``beta=0.01, sequence_length=None, restart_on_update=True, learn_noise_features=True`` is the paper's algorithm.

    :param beta: How fast the noise on the last layer's weights decorrelates, in [0, 1]. 0 keeps it fixed for a whole episode,
        and 1 resamples it at each step. By default 0.7 with ``adaptive_noise``, and 0.01 without.
    :param adaptive_noise: Whether an episode whose rewards carry no learning signal is followed by a bold one, with large,
        temporally correlated noise. By default it is on, unless ``beta`` or ``weight_std_init`` is given.
    :param weight_std_init: Starting standard deviation of every weight in the last layer, and of its bias.
        By default it is scaled to the action noise and the layer's width.
    :param action_std_init: Starting standard deviation of the independent action noise (default 0.8).
        If it is not given, ``log_std_init`` in ``policy_kwargs`` sets the combined size of the action and weight noise.
    :param learn_action_std: Whether the independent noise is trained (default ``True``).
    :param learn_noise_features: Whether gradients reach the features through the noise's covariance
        as well as through the mean (default ``False``).
    :param noise_lr_scale: The ratio of the standard deviations' learning rate to that of the other parameters.
    :param restart_on_update: Whether the noise process restarts after every update, and not only with every episode.
    :param sequence_length: The maximum length of a block: a run of consecutive steps that is trained on together, from one
        stored Kalman filter state (forward message). ``None`` makes each environment's whole rollout one block.
    :param max_storage_mb: The memory limit for the stored forward messages.
    """

    plain_class = PPO

    def __init__(
        self,
        policy: str | type[CoherentActorCriticPolicy],
        env: GymEnv | str,
        learning_rate: float | Schedule = 3e-4,
        n_steps: int = 2048,
        batch_size: int = 64,
        n_epochs: int = 10,
        gamma: float = 0.99,
        gae_lambda: float = 0.95,
        clip_range: float | Schedule = 0.2,
        clip_range_vf: float | Schedule | None = None,
        normalize_advantage: bool = True,
        ent_coef: float = 0.0,
        vf_coef: float = 0.5,
        max_grad_norm: float = 0.5,
        use_sde: bool = False,
        sde_sample_freq: int = -1,
        rollout_buffer_class: type[RolloutBuffer] | None = None,
        rollout_buffer_kwargs: dict[str, Any] | None = None,
        target_kl: float | None = None,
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
