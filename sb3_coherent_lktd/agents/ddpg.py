"""DDPG with an ensemble of critics."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any, ClassVar, TypeVar, cast

import numpy as np
import torch as th
from gymnasium import spaces
from numpy.typing import ArrayLike
from stable_baselines3 import DDPG, TD3
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, PyTorchObs, Schedule
from stable_baselines3.td3.policies import CnnPolicy, MultiInputPolicy, TD3Policy

from sb3_coherent_lktd.agents import following
from sb3_coherent_lktd.agents.actor import exploring
from sb3_coherent_lktd.agents.algorithm import MemberAlgorithm
from sb3_coherent_lktd.agents.config import DDPGConfig
from sb3_coherent_lktd.agents.ddpg_policies import (
    CoherentDDPGCnnPolicy,
    CoherentDDPGMultiInputPolicy,
    CoherentDDPGPolicy,
    DDPGSettings,
)
from sb3_coherent_lktd.agents.exploration import next_noise, noisy_actions
from sb3_coherent_lktd.agents.offline import OfflineDDPGTrainer
from sb3_coherent_lktd.agents.online import DDPGTrainer
from sb3_coherent_lktd.agents.structured import AnyActions
from sb3_coherent_lktd.common import checks, replay, saving
from sb3_coherent_lktd.common.action_codec import ActionCodec
from sb3_coherent_lktd.common.boldness import Boldness
from sb3_coherent_lktd.common.calls import holding
from sb3_coherent_lktd.common.masked_evaluation import masks_for
from sb3_coherent_lktd.posterior import continuous
from sb3_coherent_lktd.posterior.critics import BoxCritic
from sb3_coherent_lktd.posterior.predictor import Observation
from sb3_coherent_lktd.posterior.summary import QPosterior
from sb3_coherent_lktd.posterior.transitions import sample_rows

SelfCoherentDDPG = TypeVar("SelfCoherentDDPG", bound="CoherentDDPG")

#: The arguments that TD3, SAC and TQC have and DDPG lacks: at the top level, and in ``policy_kwargs``
_OF_OTHERS = (
    *("policy_delay", "target_policy_noise", "target_noise_clip", "target_update_interval", "top_quantiles_to_drop_per_net"),
    *("ent_coef", "target_entropy", "use_sde", "sde_sample_freq", "use_sde_at_warmup"),
)
_OF_OTHER_POLICIES = (
    *("n_critics", "share_features_extractor", "n_quantiles"),
    *("use_sde", "log_std_init", "use_expln", "clip_mean"),
)
#: The hidden layers of the actor and of each critic, unless ``net_arch`` is given
NET_ARCH = {"pi": (64, 64), "qf": (128, 128)}

#: The most observations on which the actor is trained to imitate a controller
_IMITATED_ROWS = 5000


def _completed(policy_kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return ``policy_kwargs`` without the ignored keys, and with ``net_arch`` filled in.

    A saved model then records its layer sizes, and does not depend on the defaults.
    """
    kept = {name: value for name, value in policy_kwargs.items() if name not in _OF_OTHER_POLICIES}
    if kept.get("net_arch") is None:
        kept["net_arch"] = {name: [*sizes] for name, sizes in NET_ARCH.items()}
    return kept


class CoherentDDPG(MemberAlgorithm, DDPG, AnyActions):
    """DDPG with an actor and an ensemble of critics that LKTD's Kalman step trains, and temporally correlated exploration.

    It takes every argument of SB3's ``DDPG``, and the keyword-only ones below. It sets its own step sizes, target rate and
    noise. The arguments of TD3, SAC and TQC are accepted too, and one warning names those that have no effect.
    Actions may be a Box of floats or integers, or a Dict or a Tuple of Boxes and discrete spaces.

    :param learning_rate: Used only to train a features extractor that has weights.
    :param batch_size: The transitions in one update. Each member learns from a quarter of them.
    :param gradient_steps: By default one for each environment.
    :param action_noise: It is added to the class's own exploration noise.
    :param n_steps: The n of the n-step targets. By default 3.
    :param n_chains: The number of members in the ensemble of critics.
    :param beta: How fast the noise on the actor's last layer is renewed. 0 keeps it for a whole episode, and 1 for one step.
    :param prior_scale: The scale of the members' random prior functions, relative to the size of the task's returns. It sets
        how much the members disagree where there is no data.
    :param max_storage_mb: The memory limit for the members, and for logged data.
    :param config: Changes to the constants of :class:`~sb3_coherent_lktd.agents.config.DDPGConfig`.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": CoherentDDPGPolicy,
        "CnnPolicy": CoherentDDPGCnnPolicy,
        "MultiInputPolicy": CoherentDDPGMultiInputPolicy,
    }
    policy: CoherentDDPGPolicy
    config: DDPGConfig
    policy_base, trainer_class, offline_trainer_class = CoherentDDPGPolicy, DDPGTrainer, OfflineDDPGTrainer
    self_set = "tau", *_OF_OTHERS, *_OF_OTHER_POLICIES
    _has_box_actions = True
    #: Used only to train a features extractor that has weights
    max_grad_norm = 10.0

    def __init__(
        self,
        policy: str | type[CoherentDDPGPolicy],
        env: GymEnv | str | None,
        learning_rate: float | Schedule | None = None,
        buffer_size: int = 1_000_000,
        learning_starts: int = 1000,
        batch_size: int = 256,
        tau: float | None = None,
        gamma: float = 0.99,
        train_freq: int | tuple[int, str] = 2,
        gradient_steps: int | None = None,
        action_noise: ActionNoise | None = None,
        replay_buffer_class: type[ReplayBuffer] | None = None,
        replay_buffer_kwargs: dict[str, Any] | None = None,
        optimize_memory_usage: bool = False,
        n_steps: int | None = None,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        n_chains: int = DDPGSettings.n_chains,
        beta: float = DDPGSettings.beta,
        prior_scale: float = DDPGSettings.prior_scale,
        max_storage_mb: float = DDPGSettings.max_storage_mb,
        config: Mapping[str, Any] | None = None,
        **others: Any,
    ) -> None:
        n_steps = checks.optional(checks.count)("n_steps", n_steps)
        arguments = locals()
        given = {name: arguments[name] for name in inspect.signature(DDPG).parameters if arguments[name] is not None}
        window = others.pop("stats_window_size", 100)  # TD3 and SAC take this argument, and DDPG does not.
        if unknown := [name for name in others if name not in _OF_OTHERS]:
            raise TypeError(f"{type(self).__name__} has no argument {checks.listed(unknown)}.")
        self.settings = DDPGSettings(n_chains, beta, prior_scale, max_storage_mb)
        changes = {"env": env, "policy_kwargs": dict(policy_kwargs or {})}
        arguments = {"learning_rate": 3e-4} | given | changes | {"_init_setup_model": False}
        super().__init__(**arguments)
        self._stats_window_size = window
        #: The state of the noise process on the actor's last layer, for each environment
        self._noise: np.ndarray | None = None
        self._boldness = Boldness(0, 1)
        self._finish_construction(given | others, config)

    @classmethod
    def _check_action_space(cls, space: spaces.Space) -> None:
        if not ActionCodec(space).has_numbers:
            checks.refuse("action_space", space, "a Box, or have one in it. CoherentDQN takes actions that are choices alone")

    def _read_settings(self) -> None:
        super()._read_settings()
        self.learning_starts = checks.whole("learning_starts", self.learning_starts)
        self.use_sde = False  # The Zoo passes a whole config to `load`, which may be SAC's with `use_sde`.
        self.policy_kwargs = _completed(self.policy_kwargs)

    def _setup_learn(self, *args: Any, **kwargs: Any) -> tuple[int, BaseCallback]:
        result = super()._setup_learn(*args, **kwargs)
        if self._noise is None or len(self._noise) != self.n_envs:
            self._noise = np.random.standard_normal(self.policy.noise_shape(self.n_envs))
            self._boldness = Boldness(self.n_envs, self.config.bold_episodes)
        return result

    def predict(
        self,
        observation: np.ndarray | dict[str, np.ndarray],
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool | None = None,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """Return the actor's actions, as DDPG does.

        With ``deterministic=False`` they have temporally correlated noise, and ``state`` carries the noise process from one
        call to the next.

        :param action_masks: (batch, options), true for those that are allowed. The options of all discrete components of the
            action are concatenated.
        """
        checks.check_observation(observation := self._encoded(observation))
        if action_masks is None and self.policy.actor.head.sizes:
            action_masks = masks_for(observation)
        if self.is_taking_over:
            return self._predict_near_teacher(observation, action_masks), state
        extras = {} if action_masks is None else {"action_masks": action_masks}
        return self.policy.predict(observation, state, episode_start, deterministic, **extras)

    def _sample_action(self, *args: Any, **kwargs: Any) -> tuple[np.ndarray, np.ndarray]:
        assert self._last_episode_starts is not None and self._noise is not None
        restarts, bold = self._boldness.restarts(self._last_episode_starts), self._boldness.bold
        self._noise = noise = next_noise(self._noise, self.beta, restarts, bold)
        actor = self.policy.actor_learner
        std = self.config.noise_std(self.policy.learner.updates)
        with holding(exploring, functools.partial(noisy_actions, actor.moving, actor.head, noise, bold, std, self.config)):
            return super()._sample_action(*args, **kwargs)

    def _store_transition(
        self,
        replay_buffer: ReplayBuffer,
        buffer_action: np.ndarray,
        new_obs: np.ndarray | dict[str, np.ndarray],
        reward: np.ndarray,
        dones: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        super()._store_transition(replay_buffer, buffer_action, new_obs, reward, dones, infos)
        if not self.is_taking_over:
            self._boldness.record(self.policy.unscale_action(buffer_action), self._paid(reward), dones, infos)

    def _has_safe_policy(self) -> bool:
        return self.policy.behaviour is not None and self._n_updates > 0 and self._has_never_acted()

    def _begin_takeover(self) -> None:
        super()._begin_takeover()
        self.policy.set_anchor()

    def _imitate_teacher(self) -> None:
        assert self.replay_buffer is not None
        rows = sample_rows(self.replay_buffer, self._vec_normalize_env, _IMITATED_ROWS)
        observations: Any = replay.each(lambda part: th.as_tensor(part, device=self.device), rows.next_observations)
        following.imitate(self.policy, observations, cast(th.Tensor, self._taught(observations, rows.next_masks)))

    def _follow(self, observations: PyTorchObs, taught: th.Tensor | None, masks: th.Tensor | None) -> th.Tensor:
        return following.follow_numbers(self.policy, observations, taught, masks, self._trust, exploring.get() is not None)

    def _perturb(self, actions: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
        assert self._noise is not None and self._last_obs is not None
        observations = self.policy.obs_to_tensor(self._last_obs)[0]
        return following.perturb_numbers(self.policy, observations, actions, self._noise[..., -1], masks, self._trust)

    def dump_logs(self) -> None:
        if not self._is_offline:
            self.logger.record("rollout/bold_share", self._boldness.bold.mean())
        if (anchor := self.policy.actor_learner.anchor) is not None:
            self.logger.record("train/teacher_distance", anchor.distance)
        super().dump_logs()

    def predict_q(
        self,
        observation: Observation,
        actions: ArrayLike | None = None,
        level: float = 0.95,
        *,
        raw: bool = False,
        action_masks: np.ndarray | None = None,
        estimator: str | None = None,
    ) -> QPosterior:
        """Return the Q-values' mean, standard deviation, interval and samples, with one value for each row.

        ``votes`` is the share of the samples that prefer the action to the policy's own, and ``regret`` is the action's
        expected loss against the policy's.

        :param observation: One or a batch, as for ``predict``.
        :param actions: One or a batch, in the environment's units. By default the policy's own. One observation is broadcast
            over a batch of actions, and one action over a batch of observations.
        :param level: The probability that the interval is meant to cover.
        :param raw: Whether to apply the model's ``VecNormalize`` first.
        :param action_masks: True for the options that the policy may take.
        :param estimator: By default ``"checked"``, the estimate that has been checked against the returns in the replay
            buffer. ``"ensemble"`` gives the critics' own values, whose spread is too narrow.
        """
        return continuous.predict_q(self, observation, actions, level, raw, action_masks, estimator or "checked")

    @property
    def _owner(self) -> Any:
        return self

    def _critic(self) -> BoxCritic:
        return BoxCritic(self, self.policy.critic)

    def _action_values(self, observations: PyTorchObs, actions: th.Tensor) -> np.ndarray:
        """Return the members' own (members, batch) values, for (batch, dimensions) actions in [-1, 1]."""

        def evaluate(span: slice) -> th.Tensor:
            return self.policy.critic.member_values(replay.rows(observations, span), actions[span].to(self.device))

        return self._in_parts(evaluate, len(actions), 1)[..., 0]

    def to_plain(self) -> TD3:
        """Return a stock TD3 with the same deterministic actions, and with a critic for each member."""
        if self.policy.codec:
            checks.refuse("action_space", self.action_space, "a Box of floats for a stock TD3. Export `model.actor` itself")
        if self.teacher is not None:
            self._warn_of_export()
        policy = next(stock for stock in (CnnPolicy, MultiInputPolicy, TD3Policy) if isinstance(self.policy, stock))
        plain = self._untrained(TD3, policy, self.policy.plain_arguments())
        for actor, critic in (plain.actor, plain.critic), (plain.actor_target, plain.critic_target):
            self.policy.actor.copy_into(actor)
            self.policy.critic.copy_into(critic)
        return plain

    @classmethod
    def load(cls: type[SelfCoherentDDPG], path: saving.ModelPath, *args: Any, **kwargs: Any) -> SelfCoherentDDPG:
        """Load a model, with the arguments of SB3's ``load``."""
        if kwargs.get("policy_kwargs") is not None:  # SB3 compares them with the saved ones.
            kwargs["policy_kwargs"] = _completed(kwargs["policy_kwargs"])
        return super().load(path, *args, **kwargs)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_noise", "_boldness"]

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "policy.optimizer"], []
