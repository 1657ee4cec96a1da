"""Q-learning with LKTD."""

import inspect
import io
import math
import warnings
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

import torch as th
from stable_baselines3 import DQN
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, Schedule
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_coherent_lktd.common import checks, replay, saving
from sb3_coherent_lktd.common.calls import WeakCall
from sb3_coherent_lktd.common.dqn import CheckedDQN, Prediction
from sb3_coherent_lktd.common.masks import masking
from sb3_coherent_lktd.common.settings import View
from sb3_coherent_lktd.lktd import behaviour, sampler
from sb3_coherent_lktd.lktd.arguments import DEFAULTS, LKTDSettings, PolicyKwargs
from sb3_coherent_lktd.lktd.logs import ErrorScale
from sb3_coherent_lktd.lktd.optimizer import LKTD
from sb3_coherent_lktd.lktd.policies import LKTDCnnPolicy, LKTDMultiInputPolicy, LKTDPolicy
from sb3_coherent_lktd.lktd.settings import SAMPLER
from sb3_coherent_lktd.offline.training import OfflineAlgorithm
from sb3_coherent_lktd.posterior.critics import ChoiceCritic
from sb3_coherent_lktd.posterior.ensemble import Ensemble, read_state
from sb3_coherent_lktd.posterior.intervals import Intervals, saving_effort
from sb3_coherent_lktd.posterior.predictor import EnsemblePredictor

SelfLKTDDQN = TypeVar("SelfLKTDDQN", bound="LKTDDQN")

TARGET_UPDATE_INTERVAL = 250


class LKTDDQN(EnsemblePredictor, OfflineAlgorithm, CheckedDQN):
    """Q-learning on squared errors, with the sampler of *A Sampling Framework for Value-Based Reinforcement Learning*.

    It takes every argument of SB3's ``DQN``, some with other defaults, and the keyword-only ones below. The arguments from
    ``temperature`` to ``population`` are passed to :class:`LKTD`, and ``None`` selects the default.

    :param learning_rate: The step size ε, or a schedule of it.
    :param max_grad_norm: The maximum norm of the mean squared error's gradient. By default there is no clipping.
    :param temperature: 1/β. 1 samples the posterior itself, and 0 turns the noise off. By default 0.001.
        If one is given, every step has its own forecast, and ``predict_q`` reports the chain's samples by default.
    :param prior_std: σθ, the standard deviation of each parameter's Gaussian prior.
    :param td_error_std: σ, the standard deviation of the observation noise. By default it starts at 0.5, and is adapted if the
        TD errors turn out to be on a very different scale.
    :param method: ``"kalman"`` is Algorithm 1, on the network's Jacobian. ``"augmented"`` is Algorithm 2.
    :param alpha: Algorithm 2's α, the fraction of σ² that lies between the network's output and the auxiliary state.
    :param inner_steps: Algorithm 2's K, the number of inner steps on each batch.
    :param inner_decay: Inner step k has size ε / k^``inner_decay``.
    :param population: The number of transitions that one batch represents in the likelihood. ``None`` is the batch size, and
        ``"replay"`` is the number in the replay buffer.
    :param semi_gradient: Whether the target is a constant from the target network (eq. 23), or is differentiated too (eq. 6).
    :param action_inverse_temperature: β_act of ε-Boltzmann exploration (eq. 40). ``None`` is ε-greedy.
    :param ensemble_size: How many weight samples are kept for ``predict_q``. By default as many as fit in 32 MB, up to 1,000.
    :param ensemble_interval: The number of updates between two samples. By default a full ensemble spans 5,000 updates.
    :param max_storage_mb: The memory limit for the ensemble, and for an offline dataset.
    :param init_from_prior: Whether the first weights are drawn from the prior, which suits linear models only.
    :param optimizer_class: Another optimizer in place of LKTD, as a class or as its name in ``torch.optim``.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": LKTDPolicy,
        "CnnPolicy": LKTDCnnPolicy,
        "MultiInputPolicy": LKTDMultiInputPolicy,
    }
    settings: LKTDSettings

    temperature, prior_std, td_error_std, population = View(), View(), View(), View()
    method, alpha, inner_steps, inner_decay = View(), View(), View(), View()
    semi_gradient, action_inverse_temperature, init_from_prior, optimizer_class = View(), View(), View(), View()
    ensemble_size, ensemble_interval, max_storage_mb = View(), View(), View()
    learning_rate: Any = View()
    max_grad_norm: Any = View()
    #: Whether the constructor was given a temperature, which may equal the default
    _has_own_temperature = False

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
        policy_kwargs = PolicyKwargs.as_given(policy_kwargs)
        given = locals()
        self.settings = LKTDSettings(**{name: given[name] for name in LKTDSettings.readers()})
        self.settings.merge(policy_kwargs or {})
        inherited = {name: given[name] for name in inspect.signature(DQN).parameters if name != "_init_setup_model"}
        super().__init__(**inherited, _init_setup_model=False)
        if _init_setup_model:
            self._setup_model()

    def _read_settings(self) -> None:
        super()._read_settings()
        if not issubclass(self.policy_class, DQNPolicy):
            checks.refuse("policy", self.policy_class, f"one of {list(self.policy_aliases)} or derive from DQNPolicy")
        if not self.semi_gradient and (self.tau != 1 or self.target_update_interval not in (1, TARGET_UPDATE_INTERVAL)):
            warnings.warn(
                "`tau`, `target_update_interval`: no effect, as the true gradient has no target network.", stacklevel=2
            )
        self.optimizer_class, nested = self.optimizer_class or LKTD, self.policy_kwargs.get("optimizer_kwargs") or {}
        # A file saved by a stock DQN holds LKTD's settings only in `optimizer_kwargs`.
        if self._loaded_format == 0 and self.settings.samples:
            self.settings.update({name: nested.get(name) for name in SAMPLER if getattr(self, name) is None})
        self.policy_kwargs = self.settings.completed(self.policy_kwargs)

    def _setup_model(self) -> None:
        super()._setup_model()
        self._intervals = Intervals()
        self._sampler, optimizer = sampler.Sampler(self.q_net, self.settings), self.policy.optimizer
        if isinstance(optimizer, LKTD):
            if self.td_error_std is None and getattr(self.q_net, "net_arch", None):  # Linear models keep a fixed σ.
                self._sampler.error_scale = ErrorScale(optimizer.defaults["td_error_std"], self.lr_schedule(1))
            if self._loaded_format is None:
                self._has_own_temperature = self.temperature is not None
            optimizer.default_temperature = None if self._has_own_temperature else DEFAULTS["temperature"]
            self.settings.update({name: optimizer.defaults[name] for name in SAMPLER if getattr(self, name) is None})
            optimizer.settings = self.settings
            if self.init_from_prior:
                optimizer.draw_from_prior()
                self.q_net_target.load_state_dict(self.q_net.state_dict())
        self._connect()

    def _setup_learn(self, *args: Any, **kwargs: Any) -> tuple[int, BaseCallback]:
        self._connect()
        return super()._setup_learn(*args, **kwargs)

    def _connect(self) -> None:
        """Attach to the current network and optimizer, since a user may have replaced them or copied the model.

        The settings and the ensemble are attached to the optimizer, so they also work when a subclass overrides ``train``.
        """
        optimizer = self.policy.optimizer
        self._sampler.linearizer.follow(self.q_net)
        self._setup_ensemble()
        if isinstance(optimizer, LKTD):
            # If the user has replaced the optimizer, the model takes that one's settings.
            self.settings.update({name: getattr(optimizer.settings, name) for name in SAMPLER})
            optimizer.settings, optimizer.replay_size = self.settings, WeakCall(self._replay_size)
            self._has_own_temperature = optimizer.default_temperature is None
            optimizer.follow(self.q_net)

    def _setup_ensemble(self) -> None:
        """Rebuild the ensemble from the current settings. Its members are kept unless the network's shapes have changed."""
        ensemble = Ensemble(self.q_net, self.settings)
        if hasattr(self, "ensemble"):
            self.ensemble.listen_to(None)
            if self.ensemble.shapes == ensemble.shapes:
                ensemble.load_state_dict(self.ensemble.state_dict())
        ensemble.listen_to(self.policy.optimizer)
        # Store the resolved size, so that a different default cannot truncate the ensemble when the model is loaded.
        self.ensemble, self.ensemble_size = ensemble, ensemble.size

    def _replay_size(self) -> int | None:
        buffer = vars(self).get("replay_buffer")
        return buffer.size() * buffer.n_envs if buffer is not None and buffer.size() else None

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        self.policy.set_training_mode(True)
        optimizer, errors = self.policy.optimizer, []
        if optimizer is not self.ensemble.optimizer:
            self._connect()
        self._update_learning_rate(optimizer)
        # Neither the buffer nor the target network changes during this call, so one call of each can serve several batches.
        together = sampler.batches_at_once(self.replay_buffer, batch_size)
        for start in range(0, gradient_steps, together):
            count = min(together, gradient_steps - start)
            samples, next_actions = self._sample_batch(count * batch_size)
            for batch in self._sampler.batches(samples, next_actions, count, self.gamma, self.q_net_target):
                errors.append(self._sampler.update(optimizer, batch))
                self._n_updates += 1
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        self._sampler.record(self.logger, optimizer, errors)

    def _sample_batch(self, batch_size: int) -> tuple[Any, th.Tensor | None]:
        """Return a batch and its next actions. Those are ``None`` unless SARSA or action masks determine them."""
        assert self.replay_buffer is not None
        if (batch := self._masked_batch(batch_size)) is None:
            return self.replay_buffer.sample(batch_size, env=self._vec_normalize_env), None
        network, (outcome,) = self.q_net_target if self.semi_gradient else self.q_net, batch.outcomes
        with th.no_grad(), masking(network, outcome.masks):
            return replay.as_samples(batch, self.device), network(outcome.observations).argmax(1)

    def _masked_batch(self, batch_size: int) -> replay.Batch | None:
        buffer: Any = self.replay_buffer
        if replay.next_masks(buffer) is None or not replay.is_plain(buffer):
            return None
        return replay.sample(buffer, batch_size, self.gamma, [getattr(buffer, "n_steps", 1)], self._vec_normalize_env)

    def _update_offline(self) -> None:
        super()._update_offline()
        self._on_step()  # Offline, this makes `target_update_interval` count gradient steps.

    def _predict_without_epsilon(self, *arguments: Any) -> Prediction:
        if arguments[-1] or self.action_inverse_temperature is None:
            return self.policy.predict(*arguments)
        return behaviour.boltzmann(self.policy, self.action_inverse_temperature, *arguments)

    def _critic(self) -> ChoiceCritic:
        return ChoiceCritic(self, self._target_policy())

    def _default_estimator(self) -> str:
        return "checked" if getattr(self.policy.optimizer, "has_default_temperature", False) else "ensemble"

    def _target_policy(self) -> Callable[[th.Tensor], th.Tensor] | None:
        """Return the policy to evaluate, as :class:`ChoiceCritic`'s ``behaviour``. ``None`` is the greedy policy."""
        return None

    def to_plain(self) -> DQN:
        """Return a stock DQN with the newest sample's weights, and so with the same greedy actions."""
        plain = self._stock_model()
        if type(self.q_net).forward is not type(plain.q_net).forward:
            raise ValueError(f"A stock DQN cannot stand for {type(self.q_net).__name__}, which has its own `forward`.")
        plain.policy.load_state_dict(self.policy.state_dict())
        return plain

    def set_parameters(self, *args: Any, **kwargs: Any) -> None:
        """Set the weights as in SB3, and clear the ensemble. The model's LKTD arguments override a saved optimizer's."""
        own, optimizer = {name: getattr(self, name) for name in SAMPLER}, self.policy.optimizer
        try:
            super().set_parameters(*args, **kwargs)
        finally:
            self.settings.update(own)
        self.ensemble.clear()
        for group in () if isinstance(optimizer, LKTD) else optimizer.param_groups:
            # Reset a state that was saved by another class of optimizer. The test ignores "differentiable", which torch adds
            # to any optimizer's defaults on loading.
            if "prior_std" in group or optimizer.defaults.keys() - group.keys() - {"differentiable"}:
                parameters = group["params"]
                group.clear()
                group.update(optimizer.defaults, params=parameters)
                optimizer.state.clear()

    def _values_to_save(self) -> dict[str, Any]:
        return super()._values_to_save() | {"policy_kwargs": PolicyKwargs.as_given(self.policy_kwargs)}

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_sampler", "_intervals", "ensemble"]

    def _attachments(self) -> dict[str, Callable[[bool], Any]]:
        return {
            "intervals": lambda is_named: self._intervals_state(saving_effort(is_named, self._is_learning)),
            "ensemble": lambda _: self.ensemble.state_dict(),
        }

    def _load_attachments(self, path: saving.ModelPath) -> None:
        self._intervals.load_from_zip(path, self)
        remedy = "Pass `ensemble_size=0` to `load` to go without it."
        if self.ensemble.size and (content := saving.read_member(path, "ensemble.pt", remedy)) is not None:
            self.ensemble.load_state_dict(read_state(io.BytesIO(content), "The saved model's ensemble.pt", remedy))

    @classmethod
    def load(
        cls: type[SelfLKTDDQN],
        path: saving.ModelPath,
        env: GymEnv | None = None,
        device: th.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> SelfLKTDDQN:
        """Load a model and its ensemble, with the arguments of SB3's ``load``."""
        if "policy_kwargs" in kwargs:
            kwargs["policy_kwargs"] = PolicyKwargs.as_given(kwargs["policy_kwargs"])
        # Settings in `custom_objects` override the saved ones.
        if policy_kwargs := (custom_objects or {}).get("policy_kwargs"):
            (nested := LKTDSettings()).merge(policy_kwargs)
            names = [*SAMPLER, *policy_kwargs.keys() & {"optimizer_class"}]
            kwargs = {name: value for name in names if (value := getattr(nested, name)) is not None} | kwargs
        if ((custom_objects or {}) | kwargs).get("temperature") is not None:
            kwargs["_has_own_temperature"] = True
        return super().load(path, env, device, custom_objects, *args, **kwargs)
