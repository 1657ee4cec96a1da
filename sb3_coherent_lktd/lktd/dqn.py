"""Q-learning with LKTD."""

import math
import sys
import warnings
from collections.abc import Iterator
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3 import DQN
from stable_baselines3.common.buffers import NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, Schedule
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_coherent_lktd.common import checks
from sb3_coherent_lktd.common.off_policy import CheckedOffPolicyAlgorithm
from sb3_coherent_lktd.common.plain_mlp import PlainMLP
from sb3_coherent_lktd.core import td
from sb3_coherent_lktd.lktd import arguments, logs
from sb3_coherent_lktd.lktd.optimizer import LKTD
from sb3_coherent_lktd.lktd.policies import LKTDCnnPolicy, LKTDMultiInputPolicy, LKTDPolicy
from sb3_coherent_lktd.lktd.td_batch import TDBatch, Transitions
from sb3_coherent_lktd.posterior.algorithm import EnsembleAlgorithm

SelfLKTDDQN = TypeVar("SelfLKTDDQN", bound="LKTDDQN")

TARGET_UPDATE_INTERVAL = 250
#: Most transitions, and most numbers in their observations, that are sampled at once for several batches.
SAMPLE_ROWS, SAMPLE_NUMBERS = 512, 2**17


class LKTDDQN(EnsembleAlgorithm, CheckedOffPolicyAlgorithm, DQN):
    """Q-learning on squared errors, with the sampler of *A Sampling Framework for Value-Based Reinforcement Learning*.

    It takes every argument of SB3's ``DQN``, some with other defaults, and the keyword-only ones below.
    Those from ``temperature`` to ``population`` are :class:`LKTD`'s, and ``None`` selects the default.

    :param learning_rate: The step size ε, or a schedule of it.
    :param max_grad_norm: Most norm of the mean squared error's gradient. By default there is no clipping.
    :param temperature: 1/β. 1 samples the posterior itself, and 0 turns the noise off. By default 0.001.
    :param prior_std: σθ, the standard deviation of each parameter's Gaussian prior.
    :param td_error_std: σ, the observation noise. By default 0.5, with a warning if the TD errors call for another.
    :param method: ``"kalman"`` is Algorithm 1, on the network's Jacobian. ``"augmented"`` is Algorithm 2.
    :param alpha: Algorithm 2's α.
    :param inner_steps: Algorithm 2's K.
    :param inner_decay: Inner step k has size ε / k^``inner_decay``.
    :param population: How many transitions one batch stands for. ``None`` is the batch itself,
        and ``"replay"`` all that the buffer holds.
    :param semi_gradient: Whether the target is a constant from the target network (eq. 23), or is differentiated too (eq. 6).
    :param action_inverse_temperature: β_act of ε-Boltzmann exploration (eq. 40). ``None`` is ε-greedy.
    :param ensemble_size: How many samples are kept for ``predict_q``. By default what fits in 32 MB, at most 1,000.
    :param ensemble_interval: The updates between two samples. By default a full ensemble spans 5,000.
    :param max_storage_mb: Most memory for the ensemble.
    :param init_from_prior: Whether the first weights are drawn from the prior, which suits linear models only.
    :param optimizer_class: Another optimizer in place of LKTD, as a class or as its name in ``torch.optim``.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": LKTDPolicy,
        "CnnPolicy": LKTDCnnPolicy,
        "MultiInputPolicy": LKTDMultiInputPolicy,
    }
    action_space: spaces.Discrete
    _target_copied_at: int | None = None

    def __init__(
        self,
        policy: str | type[DQNPolicy],
        env: GymEnv | str,
        learning_rate: float | Schedule = 1e-3,
        buffer_size: int = 100_000,
        learning_starts: int = 100,
        batch_size: int = 64,
        tau: float = 1.0,
        gamma: float = 0.99,
        train_freq: int | tuple[int, str] = 4,
        gradient_steps: int = 1,
        replay_buffer_class: type[ReplayBuffer] | None = None,
        replay_buffer_kwargs: dict[str, Any] | None = None,
        optimize_memory_usage: bool = False,
        n_steps: int = 1,
        target_update_interval: int = TARGET_UPDATE_INTERVAL,
        exploration_fraction: float = 0.1,
        exploration_initial_eps: float = 1.0,
        exploration_final_eps: float = 0.05,
        max_grad_norm: float = math.inf,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        temperature: float | None = None,
        prior_std: float | None = None,
        td_error_std: float | None = None,
        method: str | None = None,
        alpha: float | None = None,
        inner_steps: int | None = None,
        inner_decay: float | None = None,
        population: int | str | None = None,
        semi_gradient: bool = True,
        action_inverse_temperature: float | None = None,
        ensemble_size: int | None = None,
        ensemble_interval: int | None = None,
        max_storage_mb: float = 4096,
        init_from_prior: bool = False,
        optimizer_class: type[th.optim.Optimizer] | str | None = None,
    ) -> None:
        super().__init__(
            policy,
            env,
            learning_rate=learning_rate,
            buffer_size=buffer_size,
            learning_starts=learning_starts,
            batch_size=batch_size,
            tau=tau,
            gamma=gamma,
            train_freq=train_freq,
            gradient_steps=gradient_steps,
            replay_buffer_class=replay_buffer_class,
            replay_buffer_kwargs=replay_buffer_kwargs,
            optimize_memory_usage=optimize_memory_usage,
            n_steps=n_steps,
            target_update_interval=target_update_interval,
            exploration_fraction=exploration_fraction,
            exploration_initial_eps=exploration_initial_eps,
            exploration_final_eps=exploration_final_eps,
            max_grad_norm=max_grad_norm,
            stats_window_size=stats_window_size,
            tensorboard_log=tensorboard_log,
            policy_kwargs=policy_kwargs,
            verbose=verbose,
            seed=seed,
            device=device,
            _init_setup_model=False,
        )
        self.temperature = temperature
        self.prior_std = prior_std
        self.td_error_std = td_error_std
        self.method = method
        self.alpha = alpha
        self.inner_steps = inner_steps
        self.inner_decay = inner_decay
        self.population = population
        self.semi_gradient = semi_gradient
        self.action_inverse_temperature = action_inverse_temperature
        self.ensemble_size = ensemble_size
        self.ensemble_interval = ensemble_interval
        self.max_storage_mb = max_storage_mb
        self.init_from_prior = init_from_prior
        self.optimizer_class = optimizer_class
        vars(self).update(arguments.merged(vars(self), self.policy_kwargs))
        if _init_setup_model:
            self._setup_model()

    @staticmethod
    def _wrap_env(env: GymEnv, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        """Every environment passes through here, and before SB3's assertion about its action space."""
        env = DQN._wrap_env(env, verbose, monitor_wrapper)
        if not isinstance(env.action_space, spaces.Discrete) or env.action_space.start != 0:
            checks.refuse("action_space", env.action_space, "Discrete and start at 0, because each action has its Q-value")
        return env

    def _setup_model(self) -> None:
        if not hasattr(self, "format_version") and arguments.is_lktd(self.optimizer_class):  # A stock DQN's file
            nested = self.policy_kwargs.get("optimizer_kwargs") or {}
            vars(self).update({name: nested.get(name) for name in arguments.SAMPLER if getattr(self, name) is None})
        self._check_arguments()
        # ``load`` compares ``policy_kwargs`` with what its caller passes, so the saved ones must be the user's own.
        given = self.policy_kwargs
        self.policy_kwargs = arguments.policy_kwargs(vars(self), given)
        try:
            super()._setup_model()
        finally:
            self.policy_kwargs = given
        self._setup_ensemble(self.q_net)
        self._errors = logs.RunningMeans(memory=500)
        self._sampler_settings: dict[str, Any] = {}
        self._scale_check: logs.ErrorScaleCheck | None = None
        optimizer = self.policy.optimizer
        if isinstance(optimizer, LKTD):
            optimizer.follow(self.q_net)
            if self.td_error_std is None and getattr(self.q_net, "net_arch", None):  # The rule is not for linear models.
                self._scale_check = logs.ErrorScaleCheck(optimizer.defaults["td_error_std"], self.lr_schedule(1))
            # Saved with the model, so that a later change of a default does not change it.
            vars(self).update({name: optimizer.defaults[name] for name in arguments.SAMPLER if getattr(self, name) is None})
            self._update_sampler()
            if self.init_from_prior:
                optimizer.draw_from_prior()
                self.q_net_target.load_state_dict(self.q_net.state_dict())

    def _check_arguments(self) -> None:
        """Check here and not in the constructor, which ``load(**kwargs)`` bypasses."""
        if not issubclass(self.policy_class, DQNPolicy):
            checks.refuse("policy", self.policy_class, f"one of {list(self.policy_aliases)} or derive from DQNPolicy")
        vars(self).update(arguments.cleaned(vars(self), self.policy_kwargs))
        if not self.semi_gradient and (self.tau != 1 or self.target_update_interval not in (1, TARGET_UPDATE_INTERVAL)):
            warnings.warn(
                "`tau`, `target_update_interval`: no effect, as the true gradient has no target network.", stacklevel=2
            )

    def set_parameters(self, *args: Any, **kwargs: Any) -> None:
        """Set the weights, as in SB3. The model's own LKTD arguments win over those in a saved optimizer."""
        super().set_parameters(*args, **kwargs)
        self._target_copied_at, self._sampler_settings = None, {}
        self._update_sampler()
        optimizer = self.policy.optimizer
        for group in optimizer.param_groups:
            # The saved optimizer was of another class. torch adds the one key to any optimizer's defaults when it loads.
            if optimizer.defaults.keys() - group.keys() - {"differentiable"}:
                parameters = group["params"]
                group.clear()
                group.update(optimizer.defaults, params=parameters)
                optimizer.state.clear()

    def _update_sampler(self) -> None:
        """Give the optimizer those of the model's settings that have changed, which leaves edits of its groups alone."""
        if isinstance(self.policy.optimizer, LKTD):
            settings = {name: getattr(self, name) for name in arguments.SAMPLER}
            if arguments.SAMPLER["population"]("population", self.population) == "replay":
                buffer = vars(self).get("replay_buffer")
                settings["population"] = (buffer and buffer.size() * buffer.n_envs) or None
            for name, value in settings.items() - self._sampler_settings.items():
                for group in self.policy.optimizer.param_groups:
                    group[name] = arguments.SAMPLER[name](name, value)
            self._sampler_settings = settings

    def _setup_learn(self, *args: Any, **kwargs: Any) -> tuple[int, BaseCallback]:
        """Take the networks as they are now, since a user may have replaced a layer, or copied the model."""
        self._target_copied_at = None
        self._target_and_source = (
            [*self.q_net_target.parameters(), *self.batch_norm_stats_target],
            [*self.q_net.parameters(), *self.batch_norm_stats],
        )
        if isinstance(self.policy.optimizer, LKTD):
            self.policy.optimizer.follow(self.q_net)
        self._setup_ensemble(self.q_net)
        return super()._setup_learn(*args, **kwargs)

    def _on_step(self) -> None:
        """With ``tau=1`` the target is a plain copy, which is skipped if it would change nothing."""
        if self.tau != 1:
            return super()._on_step()
        interval, self.target_update_interval = self.target_update_interval, sys.maxsize
        try:
            super()._on_step()
        finally:
            self.target_update_interval = interval
        if self._n_calls % max(interval // self.n_envs, 1) == 0 and self._target_copied_at != self._n_updates:
            with th.no_grad():
                th._foreach_copy_(*self._target_and_source)
            self._target_copied_at = self._n_updates

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        self.policy.set_training_mode(True)
        optimizer = self.policy.optimizer
        self._update_learning_rate(optimizer)
        self._update_sampler()
        mlp = PlainMLP.of(self.q_net) if self.max_grad_norm == math.inf else None
        if mlp and not mlp.is_within([parameter for group in optimizer.param_groups for parameter in group["params"]]):
            mlp = None
        errors = []
        for transitions in self._batches(gradient_steps, batch_size):
            batch = TDBatch(self.q_net, transitions)
            self._update(batch, mlp)
            self._n_updates += 1
            self.ensemble.record_update()
            errors.append(batch.history[0])

        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        self.logger.record("train/loss", self._errors.add_errors(th.cat(errors), weight=gradient_steps))
        logs.record_errors(self.logger, self._errors)
        if isinstance(optimizer, LKTD):
            logs.record_steps(self.logger, optimizer.measurements)
            if self._scale_check and self._scale_check.td_error_std == optimizer.param_groups[0]["td_error_std"]:
                self._scale_check(self._errors)

    def _batches(self, count: int, batch_size: int) -> Iterator[Transitions]:
        """Neither the buffer nor the target network changes during ``train``, so several batches can share their calls."""
        target_network, together = self.q_net_target if self.semi_gradient else None, 1
        if type(self.replay_buffer) in (ReplayBuffer, NStepReplayBuffer):  # Their rows are independent draws.
            rows = min(SAMPLE_ROWS, SAMPLE_NUMBERS // spaces.flatdim(self.observation_space))
            together = max(rows // batch_size, 1)
        for start in range(0, count, together):
            size = min(together, count - start)
            yield from Transitions.of(*self._sample_batch(size * batch_size), self.gamma, target_network).chunks(size)

    def _sample_batch(self, batch_size: int) -> tuple[Any, th.Tensor | None]:
        """Return a batch, and the next actions if the TD rule has any."""
        assert self.replay_buffer is not None
        return self.replay_buffer.sample(batch_size, env=self._vec_normalize_env), None

    def _update(self, batch: TDBatch, mlp: PlainMLP | None) -> None:
        optimizer = self.policy.optimizer
        if not isinstance(optimizer, LKTD):
            optimizer.zero_grad()
            batch.backward(mlp, self.max_grad_norm)
            optimizer.step()
        elif mlp:
            optimizer.step_linearized(lambda: batch.linearized(mlp))
        elif self.max_grad_norm < math.inf:
            optimizer.step(residuals=lambda: batch.clipped_errors(self.max_grad_norm))
        else:
            optimizer.step(residuals=batch.errors)

    def predict(
        self,
        observation: np.ndarray | dict[str, np.ndarray],
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """Return the greedy actions, or draws from the behaviour policy, with one coin for each observation."""
        if deterministic or self.action_inverse_temperature is None:
            actions, state = self.policy.predict(observation, state, episode_start, deterministic)
        else:
            self.policy.set_training_mode(False)
            tensor, batched = self.policy.obs_to_tensor(observation)
            with th.no_grad():
                actions = td.boltzmann_actions(self.q_net(tensor), self.action_inverse_temperature).cpu().numpy()
            actions = actions if batched else actions.squeeze(0)
        if not deterministic:
            explores = np.random.random_sample(actions.shape) < self.exploration_rate
            uniform = np.random.randint(int(self.action_space.n), size=actions.shape)
            actions = np.where(explores, uniform, actions)
        return actions, state

    def learn(
        self: SelfLKTDDQN,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 4,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> SelfLKTDDQN:
        tb_log_name = tb_log_name or type(self).__name__
        return super().learn(total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar)

    def _excluded_save_params(self) -> list[str]:
        return [
            *super()._excluded_save_params(),
            "_errors",
            "_scale_check",
            "_sampler_settings",
            "_target_copied_at",
            "_target_and_source",
        ]
