"""What :class:`CoherentPPO` and :class:`CoherentA2C` add to their parents."""

import warnings
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.utils import check_for_correct_spaces
from stable_baselines3.common.vec_env import VecEnv

from sb3_coherent_lktd.coherent import conversion
from sb3_coherent_lktd.coherent.actions import gaussian_size
from sb3_coherent_lktd.coherent.buffers import CoherentDictRolloutBuffer, CoherentRolloutBuffer, block_edges
from sb3_coherent_lktd.coherent.chains import TrainingChain
from sb3_coherent_lktd.coherent.collector import RolloutCollector
from sb3_coherent_lktd.coherent.logs import ExplorationLog
from sb3_coherent_lktd.coherent.policies import (
    POLICY_ARGUMENTS,
    CoherentActorCriticCnnPolicy,
    CoherentActorCriticPolicy,
    CoherentMultiInputActorCriticPolicy,
    resolve_log_std_init,
)
from sb3_coherent_lktd.common import checks, saving
from sb3_coherent_lktd.core.filter import Message

SelfCoherent = TypeVar("SelfCoherent", bound="CoherentOnPolicyAlgorithm")

#: The arguments that the algorithm keeps to itself, and how each is read.
ALGORITHM_ARGUMENTS: dict[str, checks.Reader[Any]] = {
    "noise_lr_scale": checks.non_negative,
    "restart_on_update": checks.flag,
    "sequence_length": checks.optional(checks.count),
    "max_storage_mb": checks.positive,
}

# The policy's arguments fall in two: those that only set starting weights, and those that the algorithm can change later.
_STARTING_NOISE = ("weight_std_init", "action_std_init")
_POLICY_SETTINGS = ("beta", "learn_action_std", "learn_noise_features")


class CoherentOnPolicyAlgorithm(OnPolicyAlgorithm):
    """Coherent exploration for an on-policy algorithm. It comes before that algorithm in a class's bases.

    The parent's loops run unchanged: ``collect_rollouts`` behind a :class:`RolloutCollector`,
    and ``train`` on a buffer that hands out whole blocks.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": CoherentActorCriticPolicy,
        "CnnPolicy": CoherentActorCriticCnnPolicy,
        "MultiInputPolicy": CoherentMultiInputActorCriticPolicy,
    }
    plain_class: ClassVar[type[OnPolicyAlgorithm]]

    policy: CoherentActorCriticPolicy
    rollout_buffer: CoherentRolloutBuffer
    beta: float | None
    weight_std_init: float | None
    action_std_init: float | None
    learn_action_std: bool | None
    learn_noise_features: bool | None
    noise_lr_scale: float
    restart_on_update: bool
    sequence_length: int | None
    max_storage_mb: float

    def _init_coherent(self, setup_model: bool, **arguments: Any) -> None:
        """Finish a constructor: keep its arguments, merged with those that ``policy_kwargs`` gives."""
        for name, reader in POLICY_ARGUMENTS.items():
            arguments[name] = checks.given_once(name, arguments[name], self.policy_kwargs, "policy_kwargs", reader)
        resolve_log_std_init(arguments["action_std_init"], self.policy_kwargs.get("log_std_init"))  # refuses a conflict
        self.__dict__.update(arguments)
        if setup_model:
            self._setup_model()

    def _setup_model(self) -> None:
        self._check_arguments()
        self.format_version = saving.FORMAT_VERSION
        # ``load`` compares ``policy_kwargs`` with what its caller passes, so the saved ones must be the user's own.
        given = self.policy_kwargs
        self.policy_kwargs = given | {name: value for name in _STARTING_NOISE if (value := getattr(self, name)) is not None}
        if self.action_std_init is not None:
            self.policy_kwargs.pop("log_std_init", None)
        try:
            super()._setup_model()
        finally:
            self.policy_kwargs = given
        self._update_policy_settings()
        self._check_storage(self.n_envs)
        # Different steps for the actor and the critic would run a network that they share twice.
        shared_network = self.policy.share_features_extractor and list(self.policy.features_extractor.parameters())
        self.rollout_buffer.shuffle_critic_steps = not shared_network
        self._exploration_log = ExplorationLog(self.action_space)
        self._chain = TrainingChain(self.device, self.seed)
        self._message: Message | None = None

    def _update_policy_settings(self) -> None:
        """Give the policy the model's settings, and take its defaults for those that the model lacks."""
        for name in _POLICY_SETTINGS:
            value = getattr(self, name)
            value = getattr(self.policy, name) if value is None else POLICY_ARGUMENTS[name](name, value)
            setattr(self.policy, name, value)
            setattr(self, name, value)

    def _check_arguments(self) -> None:
        """Check here and not in the constructor, which ``load(**kwargs)`` bypasses."""
        if not issubclass(self.policy_class, CoherentActorCriticPolicy):
            raise ValueError(
                f"`policy` must be one of {list(self.policy_aliases)} or derive from CoherentActorCriticPolicy, but got "
                f"{self.policy_class.__name__}. To start from a trained stock model, use `{type(self).__name__}.from_plain`."
            )
        for name, reader in POLICY_ARGUMENTS.items():
            setattr(self, name, checks.optional(reader)(name, getattr(self, name)))
        for name, reader in ALGORITHM_ARGUMENTS.items():
            setattr(self, name, reader(name, getattr(self, name)))
            if name in self.policy_kwargs:
                raise ValueError(f"`{name}` is an argument of {type(self).__name__}. Move it out of `policy_kwargs`.")
        if self.use_sde:
            checks.refuse("use_sde", self.use_sde, "False, because coherent exploration takes the place of gSDE")
        if self.sde_sample_freq > 0:
            checks.refuse("sde_sample_freq", self.sde_sample_freq, "-1, because `beta` sets how fast the noise changes")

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

    def set_random_seed(self, seed: int | None = None) -> None:
        super().set_random_seed(seed)
        if seed is not None and hasattr(self, "_chain"):
            self._chain.seed(seed)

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
        with np.errstate(over="ignore"):
            checks.check_finite("value loss", np.square(self.rollout_buffer.returns - self.rollout_buffer.values).mean())
        with self.policy.optimizer.register_step_pre_hook(self._check_gradients):
            super().train()

    def _check_gradients(self, *_: Any) -> None:
        gradients = [parameter.grad for parameter in self.policy.parameters() if parameter.grad is not None]
        checks.check_finite("loss or gradient", th.nn.utils.get_total_norm(gradients).item())

    def _update_learning_rate(self, optimizers: list[th.optim.Optimizer] | th.optim.Optimizer) -> None:
        super()._update_learning_rate(optimizers)
        if self.noise_lr_scale != 1:
            noise = self.policy.optimizer.param_groups[-1]
            if not {*noise["params"]} <= {self.policy.log_std, self.policy.weight_log_std}:
                raise ValueError(
                    "`noise_lr_scale` needs the standard deviations alone in the optimizer's last parameter group."
                )
            noise["lr"] *= self.noise_lr_scale

    def dump_logs(self, iteration: int = 0) -> None:
        super().dump_logs(iteration)
        self._exploration_log.clear()

    def _maybe_recommend_cpu(self, mlp_class_name: str = CoherentActorCriticPolicy.__name__) -> None:
        super()._maybe_recommend_cpu(mlp_class_name)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_chain", "_message", "_exploration_log"]

    @classmethod
    def load(cls: type[SelfCoherent], path: saving.ModelPath, *args: Any, **kwargs: Any) -> SelfCoherent:
        """Load a model, with the arguments of SB3's ``load``. New chains start with the next rollout."""
        saved = saving.read_header(path)
        for name in _STARTING_NOISE:
            if checks.optional(checks.positive)(name, kwargs.get(name)) not in (None, saved.get(name)):
                warnings.warn(f"`{name}` has no effect on a loaded model, which keeps the noise that it has.", stacklevel=2)
        return super().load(path, *args, **kwargs)

    @classmethod
    def from_plain(
        cls: type[SelfCoherent], model: OnPolicyAlgorithm, env: GymEnv | str | None = None, **kwargs: Any
    ) -> SelfCoherent:
        """Start from a trained stock model, with its critic, its deterministic actions and its hyperparameters.

        Its action noise is kept, and the coherent noise comes on top. The optimizer starts afresh.

        :param model: An instance of the parent class. It is left unchanged.
        :param env: The environment to go on with. ``None`` takes the model's own, if it has one.
        :param kwargs: Constructor arguments to change, such as ``beta``.
        """
        return conversion.from_plain(cls, model, env, kwargs)

    def to_plain(self, **kwargs: Any) -> OnPolicyAlgorithm:
        """Return a stock model with the same critic and deterministic actions, which loads without this package.

        It keeps the independent action noise alone. The optimizer starts afresh.

        :param kwargs: Constructor arguments to change. A custom policy class needs its stock form as ``policy``.
        """
        return conversion.to_plain(self, kwargs)
