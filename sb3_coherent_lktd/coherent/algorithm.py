"""What every coherent algorithm adds to its parent: the arguments, the training chain and the conversions."""

import contextlib
import math
import warnings
from collections.abc import Iterator
from typing import Any, ClassVar, TypeVar

import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.type_aliases import GymEnv

from sb3_coherent_lktd.coherent import conversion
from sb3_coherent_lktd.coherent.chains import TrainingChain
from sb3_coherent_lktd.coherent.logs import ExplorationLog
from sb3_coherent_lktd.coherent.policies import POLICY_ARGUMENTS
from sb3_coherent_lktd.common import checks, saving

SelfCoherent = TypeVar("SelfCoherent", bound="CoherentAlgorithm")

# The policy's arguments fall in two: those that only set starting weights, and those that the algorithm can change later.
_STARTING_NOISE = ("weight_std_init", "action_std_init")
_POLICY_SETTINGS = ("beta", "learn_action_std", "learn_noise_features")


class CoherentAlgorithm(BaseAlgorithm):
    """The base of the on-policy and of the off-policy classes."""

    plain_class: ClassVar[type[BaseAlgorithm]]
    #: The arguments that the algorithm keeps to itself, and how each is read.
    _own_arguments: ClassVar[dict[str, checks.Reader[Any]]] = {
        "noise_lr_scale": checks.non_negative,
        "restart_on_update": checks.flag,
    }

    beta: float | None
    weight_std_init: float | None
    action_std_init: float | None
    learn_action_std: bool | None
    learn_noise_features: bool | None
    noise_lr_scale: float
    restart_on_update: bool

    @property
    def _actor(self) -> Any:
        """The module that holds the noise's parameters and settings, and their optimizer."""
        return getattr(self.policy, "actor", self.policy)

    def _init_coherent(self, setup_model: bool, **arguments: Any) -> None:
        """Finish a constructor: keep its arguments, merged with those that ``policy_kwargs`` gives."""
        for name, reader in POLICY_ARGUMENTS.items():
            arguments[name] = checks.given_once(name, arguments[name], self.policy_kwargs, "policy_kwargs", reader)
        self.__dict__.update(arguments)
        if setup_model:
            self._setup_model()

    def _setup_model(self) -> None:
        self._check_arguments()
        self.format_version = saving.FORMAT_VERSION
        # ``load`` compares ``policy_kwargs`` with what its caller passes, so the saved ones must be the user's own.
        given, self.policy_kwargs = self.policy_kwargs, self._all_policy_kwargs()
        try:
            super()._setup_model()  # type: ignore[safe-super]
        finally:
            self.policy_kwargs = given
        self._agreed: dict[str, Any] = {}
        self._update_policy_settings()
        self._exploration_log = ExplorationLog(self.action_space)
        self._chain = TrainingChain(self.device, self.seed)

    def _all_policy_kwargs(self) -> dict[str, Any]:
        return self.policy_kwargs | {name: value for name in _STARTING_NOISE if (value := getattr(self, name)) is not None}

    def _update_policy_settings(self) -> None:
        """Keep the model's settings and the policy's equal. A change to either holds, and the policy has the defaults."""
        actor = self._actor
        for name in _POLICY_SETTINGS:
            value, present = POLICY_ARGUMENTS[name](name, getattr(actor, name)), getattr(self, name)
            if present is not None and present != self._agreed.get(name):
                value = POLICY_ARGUMENTS[name](name, present)
            if value != getattr(actor, name):
                setattr(actor, name, value)
            vars(self)[name] = self._agreed[name] = value

    def _check_arguments(self) -> None:
        """Check here and not in the constructor, which ``load(**kwargs)`` bypasses."""
        base = self.policy_aliases["MlpPolicy"]
        if not issubclass(self.policy_class, base):
            raise ValueError(
                f"`policy` must be one of {list(self.policy_aliases)} or derive from {base.__name__}, but got "
                f"{self.policy_class.__name__}. To start from a trained stock model, use `{type(self).__name__}.from_plain`."
            )
        for name, reader in POLICY_ARGUMENTS.items():
            setattr(self, name, checks.optional(reader)(name, getattr(self, name)))
        for name, reader in self._own_arguments.items():
            setattr(self, name, reader(name, getattr(self, name)))
            if name in self.policy_kwargs:
                raise ValueError(f"`{name}` is an argument of {type(self).__name__}. Move it out of `policy_kwargs`.")
        if self.use_sde:
            checks.refuse("use_sde", self.use_sde, "False, because coherent exploration takes the place of gSDE")
        if self.sde_sample_freq > 0:
            checks.refuse("sde_sample_freq", self.sde_sample_freq, "-1, because `beta` sets how fast the noise changes")

    def set_random_seed(self, seed: int | None = None) -> None:
        super().set_random_seed(seed)
        if seed is not None and hasattr(self, "_chain"):
            self._chain.seed(seed)

    def _update_learning_rate(self, optimizers: list[th.optim.Optimizer] | th.optim.Optimizer) -> None:
        super()._update_learning_rate(optimizers)
        if self.noise_lr_scale != 1:
            noise = self._actor.optimizer.param_groups[-1]
            if not {*noise["params"]} <= {self._actor.log_std, self._actor.weight_log_std}:
                raise ValueError(
                    "`noise_lr_scale` needs the standard deviations alone in the optimizer's last parameter group."
                )
            noise["lr"] *= self.noise_lr_scale

    @staticmethod
    @contextlib.contextmanager
    def _checking_gradients(*optimizers: th.optim.Optimizer | None, clipped: bool = False) -> Iterator[None]:
        """Raise before any of the optimizers takes a step on a non-finite gradient.

        :param clipped: Whether their norm has been clipped, which turns all to NaN or to 0 unless all are finite.
        """

        def check(optimizer: th.optim.Optimizer, *_: Any) -> None:
            gradients = [item.grad for group in optimizer.param_groups for item in group["params"] if item.grad is not None]
            if clipped and gradients and 0 < gradients[-1].norm().item() < math.inf:
                return
            if gradients:  # A frozen actor has none.
                checks.check_finite("loss or gradient", th.stack(th._foreach_norm(gradients)).sum().item())

        with contextlib.ExitStack() as hooks:
            for optimizer in filter(None, optimizers):
                hooks.enter_context(optimizer.register_step_pre_hook(check))
            yield

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_chain", "_agreed", "_exploration_log"]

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
        cls: type[SelfCoherent], model: BaseAlgorithm, env: GymEnv | str | None = None, **kwargs: Any
    ) -> SelfCoherent:
        """Start from a trained stock model, with its critic, its deterministic actions and its hyperparameters.

        An on-policy model's action noise is kept, and the coherent noise comes on top. The optimizers start afresh.
        An off-policy model's replay buffer is copied.

        :param model: An instance of the parent class. It is left unchanged.
        :param env: The environment to go on with. ``None`` takes the model's own, if it has one.
        :param kwargs: Constructor arguments to change, such as ``beta``.
        """
        return conversion.from_plain(cls, model, env, kwargs)

    def to_plain(self, **kwargs: Any) -> Any:
        """Return a stock model with the same critic and deterministic actions, which loads without this package.

        The optimizers start afresh, and so does a replay buffer.

        :param kwargs: Constructor arguments to change. A custom policy class needs its stock form as ``policy``.
        """
        return conversion.to_plain(self, kwargs)
