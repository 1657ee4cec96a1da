"""Q-learning with an ensemble of chains."""

import inspect
import warnings
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch as th
from stable_baselines3 import DQN
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, PyTorchObs, Schedule

from sb3_coherent_lktd.chains.network import Following, following
from sb3_coherent_lktd.chains.policies import CoherentDQNCnnPolicy, CoherentDQNMultiInputPolicy, CoherentDQNPolicy
from sb3_coherent_lktd.chains.settings import ChainSettings
from sb3_coherent_lktd.common import checks, replay, saving
from sb3_coherent_lktd.common.dqn import CheckedDQN
from sb3_coherent_lktd.common.settings import View
from sb3_coherent_lktd.offline.algorithm import OfflineAlgorithm
from sb3_coherent_lktd.offline.sources import Data
from sb3_coherent_lktd.posterior.predictor import EnsemblePredictor

SelfCoherentDQN = TypeVar("SelfCoherentDQN", bound="CoherentDQN")

#: The share of a batch that favours new transitions, so that a discovery is learned before it is forgotten
RECENT_SHARE = 0.3
#: The temperature of the training actions, over the mean TD error. Actions that close stay tried, or their values drift.
DITHER = 0.5
#: The batches that set the units and the priors before the first step
FIRST_BATCHES = 20
#: The updates between two measurements for the logs
LOG_STRIDE = 25
#: Most numbers in one layer's output, or in the features, of one evaluation
_MAX_NUMBERS = 2**21

_EPSILON = {"exploration_fraction": 0.1, "exploration_initial_eps": 1.0, "exploration_final_eps": 0.05}
_NO_EPSILON = _EPSILON | {"exploration_initial_eps": 0.0, "exploration_final_eps": 0.0}
_FOR_EXTRACTOR = {"learning_rate": 3e-4, "max_grad_norm": 10.0}
_SELF_SET = {"tau": 1.0, "target_update_interval": 10_000}


class CoherentDQN(EnsemblePredictor, OfflineAlgorithm, CheckedDQN):
    """Q-learning with several chains of LKTD's Kalman step. Each environment follows one of them for a stretch of time.

    It takes every argument of SB3's ``DQN``, and the keyword-only ones below. It sets its own step size and target rate.

    :param learning_rate: That of a features extractor with weights, like ``max_grad_norm``.
    :param batch_size: The transitions in one update. Each chain learns from half of them.
    :param n_steps: The steps in every chain's targets. By default half of the chains have one, and half have up to five.
    :param exploration_initial_eps: There is no ε unless one of its three arguments is given. Then they are as in ``DQN``.
    :param n_chains: How many chains there are.
    :param beta: The chance at each step that an environment changes to another chain. 0 keeps one for a whole episode.
    :param prior_scale: How much the chains disagree before any data, in units of the task's own returns.
    :param max_storage_mb: Most memory for the chains, and for logged data.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": CoherentDQNPolicy,
        "CnnPolicy": CoherentDQNCnnPolicy,
        "MultiInputPolicy": CoherentDQNMultiInputPolicy,
    }
    policy: CoherentDQNPolicy
    settings: ChainSettings
    beta, prior_scale, max_storage_mb = View(), View(), View()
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
        gradient_steps: int = 1,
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
        n_chains: int = ChainSettings.n_chains,
        beta: float = ChainSettings.beta,
        prior_scale: float = ChainSettings.prior_scale,
        max_storage_mb: float = ChainSettings.max_storage_mb,
    ) -> None:
        n_steps = checks.optional(checks.count)("n_steps", n_steps)
        arguments = locals()
        given = {name: arguments[name] for name in inspect.signature(DQN).parameters if arguments[name] is not None}
        self.settings = ChainSettings(n_chains, beta, prior_scale, max_storage_mb)
        epsilon = _EPSILON if given.keys() & _EPSILON else _NO_EPSILON
        arguments = epsilon | _FOR_EXTRACTOR | _SELF_SET | given | {"env": env, "_init_setup_model": False}
        super().__init__(**arguments)
        self._mixes_steps = n_steps is None
        self._given = [*given, *({"optimizer_class", "optimizer_kwargs"} & self.policy_kwargs.keys())]
        #: The chain that each environment follows
        self._chains: np.ndarray | None = None
        self._logs: dict[str, float] = {}
        if _init_setup_model:
            self._setup_model()

    @property
    def n_chains(self) -> int:
        return self.settings.n_chains

    @classmethod
    def from_transitions(
        cls: type[SelfCoherentDQN],
        data: Data,
        policy: str | type[CoherentDQNPolicy] = "MlpPolicy",
        *,
        observation_space: Any = None,
        action_space: Any = None,
        **kwargs: Any,
    ) -> SelfCoherentDQN:
        """Return a model with no environment, whose buffer holds ``data``. The spaces default to what the data shows.

        :param data: An SB3 replay buffer or the path of a saved one, a Minari dataset, or a mapping of arrays.
        :param kwargs: The constructor's arguments. There is no random warm-up unless ``learning_starts`` is given.
        """
        return cls._from_data(data, policy, observation_space, action_space, kwargs)[0]

    def _read_settings(self) -> None:
        super()._read_settings()
        if not issubclass(self.policy_class, CoherentDQNPolicy):
            checks.refuse("policy", self.policy_class, f"one of {list(self.policy_aliases)} or derive from CoherentDQNPolicy")
        if nested := self.policy_kwargs.keys() & ChainSettings.readers():
            raise ValueError(f"{checks.listed(sorted(nested))}: give this to CoherentDQN itself, and not in `policy_kwargs`.")
        readers = {"gamma": checks.fraction, "batch_size": checks.count, "n_steps": checks.count}
        vars(self).update(checks.read_all(readers, {name: getattr(self, name) for name in readers}))
        self.policy_kwargs = self.policy_kwargs | {"settings": self.settings}

    def _setup_model(self) -> None:
        super()._setup_model()
        unused = [*_SELF_SET]
        if not self.policy.learner.trains_extractor():
            unused += [*_FOR_EXTRACTOR, "optimizer_class", "optimizer_kwargs"]
        if ignored := [name for name in self._given if name in unused]:
            warnings.warn(f"{checks.listed(ignored)}: no effect, as CoherentDQN sets its own steps and targets.", stacklevel=3)

    def _setup_learn(self, *args: Any, **kwargs: Any) -> tuple[int, BaseCallback]:
        before, result = self._last_obs, super()._setup_learn(*args, **kwargs)
        if self._last_obs is not before:
            self._chains = None
        for network in self.policy.q_net, self.policy.learner.moving:
            network.habits.forget()  # It can now try what a log lacks.
        return result

    def _sample_action(self, *args: Any, **kwargs: Any) -> tuple[np.ndarray, np.ndarray]:
        self._chains = self.policy.next_chains(self._chains, self._last_episode_starts, self.n_envs)
        chains = th.as_tensor(self._chains, dtype=th.long, device=self.device)
        with following(Following(chains, DITHER * self.policy.learner.error_size())):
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
        self._last_episode_starts = dones

    def _on_step(self) -> None:
        """Follow ε. The parent's would also copy into the target, which here moves with every update."""
        self._n_calls += 1
        self.exploration_rate = self.exploration_schedule(self._current_progress_remaining)
        self.logger.record("rollout/exploration_rate", self.exploration_rate)

    def _sample_batch(self, batch_size: int) -> replay.Batch:
        """Return what one update learns from."""
        buffer = self.replay_buffer
        assert buffer is not None
        lengths = {max(self.n_steps, getattr(buffer, "n_steps", 1))}
        if self._mixes_steps and lengths == {1} and not self._is_offline:  # A log's behaviour may be far from the best.
            lengths.add(self.policy.learner.longer_steps(self.gamma))
        recent = 0.0 if self._is_offline else RECENT_SHARE
        return replay.sample(buffer, batch_size, self.gamma, sorted(lengths), self._vec_normalize_env, recent)

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        self.policy.set_training_mode(True)
        learner, network, optimizer = self.policy.learner, self.policy.q_net, self.policy.optimizer
        while learner.progress.updates < FIRST_BATCHES:
            learner.observe(network, self._sample_batch(batch_size), self.gamma)
        if trains_extractor := learner.trains_extractor():
            self._update_learning_rate(optimizer)
        for _ in range(gradient_steps):
            learner.update(network, self._sample_batch(batch_size), self.gamma, self._is_offline)
            if trains_extractor:
                length = th.nn.utils.clip_grad_norm_(learner.parameters(), self.max_grad_norm)
                checks.check_finite("gradient", length.item())
                optimizer.step()
                optimizer.zero_grad()
            learner.average(network)
            self._n_updates += 1
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        self.logger.record("train/gain", learner.progress.gain)
        if self._n_updates % LOG_STRIDE < gradient_steps or self._n_updates == gradient_steps:
            self._logs = learner.logs(network)
        for name, value in self._logs.items():
            self.logger.record(f"train/{name}", value)

    def learn(
        self: SelfCoherentDQN,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 4,
        tb_log_name: str = "CoherentDQN",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> SelfCoherentDQN:
        return super().learn(total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar)

    @th.no_grad()
    def _member_values(self, observations: PyTorchObs) -> np.ndarray:
        network, size = self.policy.q_net, replay.length(observations)
        rows = max(_MAX_NUMBERS // (self.n_chains * max([network.features_dim, *network.net_arch])), 1)
        values = np.empty((self.n_chains, size, self.action_space.n), np.float32)
        for start in range(0, size, rows):
            span = slice(start, start + rows)
            values[:, span] = network.samples(replay.rows(observations, span)).cpu().numpy()
        return values

    def to_plain(self) -> DQN:
        """Return a stock DQN whose one network is the mean of the chains."""
        plain = self._stock_model(**self.policy.q_net.plain_arguments())
        self.policy.q_net.copy_into(plain.q_net)
        plain.q_net_target.load_state_dict(plain.q_net.state_dict())
        return plain

    @classmethod
    def load(cls: type[SelfCoherentDQN], path: saving.ModelPath, *args: Any, **kwargs: Any) -> SelfCoherentDQN:
        """Load a model, with the arguments of SB3's ``load``."""
        if "n_steps" in kwargs:
            n_steps = checks.optional(checks.count)("n_steps", kwargs["n_steps"])
            kwargs |= {"n_steps": n_steps or 1, "_mixes_steps": n_steps is None}
        return super().load(path, *args, **kwargs, _given=[name for name in kwargs if name in _SELF_SET])

    def _values_to_save(self) -> dict[str, Any]:
        policy_kwargs = {name: value for name, value in self.policy_kwargs.items() if name != "settings"}
        return super()._values_to_save() | {"policy_kwargs": policy_kwargs}

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_given"]
