"""SAC with coherent exploration."""

from typing import Any, ClassVar

import torch as th
from stable_baselines3 import SAC
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, Schedule

from sb3_coherent_lktd.coherent.off_policy import CoherentOffPolicyAlgorithm
from sb3_coherent_lktd.coherent.sac_policies import CoherentSACCnnPolicy, CoherentSACMultiInputPolicy, CoherentSACPolicy


class CoherentSAC(CoherentOffPolicyAlgorithm, SAC):
    """Algorithm 3 of *Deep Coherent Exploration for Continuous Control*.

    It acts with a noise process on the last layer's weights, and trains the stationary marginal of that process.
    It takes every argument of SB3's ``SAC``, and the keyword-only ones below.
    The first six may also be given in ``policy_kwargs``, and ``None`` selects their default.

    :param beta: β in [0, 1]. 0 keeps the sampled weights fixed for an episode, and 1 resamples them at each step.
        By default 0.7 with ``adaptive_noise``, and 0.01 without.
    :param adaptive_noise: Whether an episode whose rewards carry no learning signal is followed by a bold one, with large,
        temporally correlated noise. By default it is on, unless ``beta`` or ``weight_std_init`` is given.
    :param weight_std_init: Starting standard deviation of the last layer's weights and bias.
    :param action_std_init: Standard deviation of the independent action noise, before tanh. By default 0.03.
    :param learn_action_std: Whether the independent noise is trained (default ``False``). The objective depends only on the
        sum of the two variances, so a trained action noise can displace the coherent noise.
    :param learn_noise_features: Whether gradients also reach the features through the variance (default ``True``).
    :param noise_lr_scale: The ratio of the standard deviations' learning rate to that of the other parameters.
    :param restart_on_update: Whether the noise process restarts after every update, as in the paper, and not only with every
        episode.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": CoherentSACPolicy,
        "CnnPolicy": CoherentSACCnnPolicy,
        "MultiInputPolicy": CoherentSACMultiInputPolicy,
    }
    plain_class = SAC

    def __init__(
        self,
        policy: str | type[CoherentSACPolicy],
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
