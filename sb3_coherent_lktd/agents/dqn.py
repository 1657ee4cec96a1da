"""Q-learning with an ensemble."""

import inspect
import warnings
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3 import DQN
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, PyTorchObs, Schedule

from sb3_coherent_lktd.agents import following
from sb3_coherent_lktd.agents.algorithm import MemberAlgorithm
from sb3_coherent_lktd.agents.config import DQNConfig
from sb3_coherent_lktd.agents.dqn_policies import CoherentDQNCnnPolicy, CoherentDQNMultiInputPolicy, CoherentDQNPolicy
from sb3_coherent_lktd.agents.offline import OfflineDQNTrainer
from sb3_coherent_lktd.agents.online import DQNTrainer
from sb3_coherent_lktd.agents.q_network import Following, followed
from sb3_coherent_lktd.agents.settings import MemberSettings
from sb3_coherent_lktd.agents.structured import AnyActions
from sb3_coherent_lktd.common import checks, choices, replay
from sb3_coherent_lktd.common.action_codec import codec_for
from sb3_coherent_lktd.common.calls import holding
from sb3_coherent_lktd.common.dqn import CheckedDQN, Prediction
from sb3_coherent_lktd.common.masks import read_masks
from sb3_coherent_lktd.posterior.predictor import EnsemblePredictor

_EPSILON = {"exploration_fraction": 0.1, "exploration_initial_eps": 1.0, "exploration_final_eps": 0.05}
_NO_EPSILON = _EPSILON | {"exploration_initial_eps": 0.0, "exploration_final_eps": 0.0}


class CoherentDQN(EnsemblePredictor, MemberAlgorithm, CheckedDQN, AnyActions):
    """Q-learning with an ensemble that LKTD's Kalman step trains. To explore, each environment acts on one member at a time.

    It takes every argument of SB3's ``DQN``, and the keyword-only ones below. It sets its own step size and target rate.
    Actions may be Discrete, MultiDiscrete or MultiBinary, or a Dict or a Tuple of those.

    :param learning_rate: Used only to train a features extractor that has weights, as is ``max_grad_norm``.
    :param batch_size: The transitions in one update. Each member learns from half of them.
    :param gradient_steps: By default one for each environment.
    :param n_steps: The n of every member's n-step targets. By default n is up to five, and is 1 for half of the members
        unless the features extractor has weights.
    :param exploration_initial_eps: ε-greedy exploration is off unless one of the three ``exploration_*`` arguments is given.
        They then work as in ``DQN``.
    :param n_chains: The number of members in the ensemble.
    :param beta: The chance at each step that an environment changes to another member. 0 keeps one for a whole episode.
    :param prior_scale: The scale of the members' random prior functions, relative to the size of the task's returns. It sets
        how much the members disagree where there is no data.
    :param max_storage_mb: The memory limit for the members, and for logged data.
    :param config: Changes to the constants of :class:`~sb3_coherent_lktd.agents.config.DQNConfig`.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": CoherentDQNPolicy,
        "CnnPolicy": CoherentDQNCnnPolicy,
        "MultiInputPolicy": CoherentDQNMultiInputPolicy,
    }
    policy: CoherentDQNPolicy
    config: DQNConfig
    policy_base, trainer_class, offline_trainer_class = CoherentDQNPolicy, DQNTrainer, OfflineDQNTrainer
    self_set = "tau", "target_update_interval"
    _independent_members = True

    def __init__(
        self,
        policy: str | type[CoherentDQNPolicy],
        env: GymEnv | str | None,
        learning_rate: float | Schedule | None = None,
        buffer_size: int = 1_000_000,
        learning_starts: int = 500,
        batch_size: int = 64,
        tau: float | None = None,
        gamma: float = 0.99,
        train_freq: int | tuple[int, str] = 4,
        gradient_steps: int | None = None,
        replay_buffer_class: type[ReplayBuffer] | None = None,
        replay_buffer_kwargs: dict[str, Any] | None = None,
        optimize_memory_usage: bool = False,
        n_steps: int | None = None,
        target_update_interval: int | None = None,
        exploration_fraction: float | None = None,
        exploration_initial_eps: float | None = None,
        exploration_final_eps: float | None = None,
        max_grad_norm: float | None = None,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        n_chains: int = MemberSettings.n_chains,
        beta: float = MemberSettings.beta,
        prior_scale: float = MemberSettings.prior_scale,
        max_storage_mb: float = MemberSettings.max_storage_mb,
        config: Mapping[str, Any] | None = None,
    ) -> None:
        n_steps = checks.optional(checks.count)("n_steps", n_steps)
        arguments = locals()
        given = {name: arguments[name] for name in inspect.signature(DQN).parameters if arguments[name] is not None}
        self.settings = MemberSettings(n_chains, beta, prior_scale, max_storage_mb)
        epsilon = _EPSILON if given.keys() & _EPSILON else _NO_EPSILON
        arguments = epsilon | {"learning_rate": 3e-4} | given | {"env": env, "_init_setup_model": False}
        super().__init__(**arguments)
        #: The member that each environment follows
        self._members: np.ndarray | None = None
        self._finish_construction(given, config)

    @classmethod
    def _check_action_space(cls, space: spaces.Space) -> None:
        if (codec := codec_for(space)) is None:
            choices.choice_sizes(space)
        elif codec.has_numbers:
            checks.refuse("action_space", space, "made of choices alone. CoherentDDPG takes a space with a Box in it")

    def _with_epsilon(self, actions: Any, epsilon: float, masks: np.ndarray | None) -> Any:
        epsilon *= not self.is_taking_over
        if (codec := self.policy.codec) is None or not (epsilon or masks is not None):
            return super()._with_epsilon(actions, epsilon, masks)
        flat = super()._with_epsilon(codec.encode(actions), epsilon, masks)
        return codec.decode(flat) if codec.read(actions)[1] else codec.decode(flat[0], is_batch=False)

    def _setup_learn(self, *args: Any, **kwargs: Any) -> tuple[int, BaseCallback]:
        before, result = self._last_obs, super()._setup_learn(*args, **kwargs)
        if self._last_obs is not before:
            self._members = None
        if self.policy.q_net.behaviour is not None:  # Online the agent can try the actions that a dataset lacks.
            self.policy.q_net.behaviour.is_advising = False
        return result

    def _sample_action(self, *args: Any, **kwargs: Any) -> tuple[np.ndarray, np.ndarray]:
        self._members = self.policy.next_members(self._members, self._last_episode_starts, self.n_envs)
        dither = self.config.dither * self.policy.learner.error * self.policy.q_net.value_scale
        with holding(followed, Following(th.as_tensor(self._members, dtype=th.long, device=self.device), dither)):
            return super()._sample_action(*args, **kwargs)

    def _predict_masked(self, masks: np.ndarray | None, observation: Any, state: Any, *arguments: Any) -> Prediction:
        if self.is_taking_over:
            return self._predict_near_teacher(observation, masks), state
        return super()._predict_masked(masks, observation, state, *arguments)

    def _has_safe_policy(self) -> bool:
        return self.policy.q_net.is_advising

    def _begin_takeover(self) -> None:
        super()._begin_takeover()
        if self.exploration_initial_eps or self.exploration_final_eps:
            warnings.warn(
                "The `exploration_*` arguments have no effect in a takeover, which explores by itself.", stacklevel=3
            )

    def _follow(self, observations: PyTorchObs, taught: th.Tensor | None, masks: th.Tensor | None) -> th.Tensor:
        return following.follow_choices(self.policy, observations, taught, masks, self._trust)

    def _perturb(self, actions: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
        assert self._last_obs is not None
        if not (tries := np.random.random_sample((len(actions), 1)) < self._trust.trial_chance(self.config)).any():
            return actions
        # An exploratory step takes the action of the member that the environment follows.
        return np.where(tries, self.policy.stored_actions(self.policy.predict(self._last_obs, action_masks=masks)[0]), actions)

    def _on_step(self) -> None:
        """Update ε. Unlike DQN's method, this leaves the target network alone, because every update already moves it."""
        self._n_calls += 1
        self.exploration_rate = self.exploration_schedule(self._current_progress_remaining)
        self.logger.record("rollout/exploration_rate", self.exploration_rate)

    def _member_values(self, observations: PyTorchObs, action_masks: Any = None) -> np.ndarray:
        network, shape = self.policy.q_net, (replay.length(observations), self.policy.q_net.encoding.outputs)
        sizes = choices.choice_sizes(self.policy.action_space)
        masks = None if action_masks is None else th.tensor(read_masks(action_masks, shape, sizes), device=self.device)
        return self._in_parts(
            lambda span: network.samples(replay.rows(observations, span), None if masks is None else masks[span]), *shape
        )

    def to_plain(self) -> DQN:
        """Return a stock DQN whose network computes the members' mean, or the safe policy's scores if the model acts by it."""
        if not isinstance(self.action_space, spaces.Discrete):
            checks.refuse("action_space", self.action_space, "Discrete for a stock DQN. Export `model.policy` itself")
        if self.is_taking_over:
            self._warn_of_export()
        plain = self._stock_model(**self.policy.q_net.plain_arguments())
        self.policy.q_net.copy_into(plain.q_net)
        plain.q_net_target.load_state_dict(plain.q_net.state_dict())
        return plain
