"""What every coherent algorithm adds to its parent: arguments, the noise process, saving, loading and conversions."""

import warnings
import weakref
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.save_util import load_from_zip_file, recursive_getattr
from stable_baselines3.common.type_aliases import GymEnv

from sb3_coherent_lktd.coherent import conversion, optimizers
from sb3_coherent_lktd.coherent.chains import TrainingChain
from sb3_coherent_lktd.coherent.logs import ExplorationLog
from sb3_coherent_lktd.coherent.overrides import try_out
from sb3_coherent_lktd.coherent.settings import POLICY_ARGUMENTS, NoiseSettings, read_sde
from sb3_coherent_lktd.common import checks, saving
from sb3_coherent_lktd.common.algorithm import CheckedAlgorithm
from sb3_coherent_lktd.common.settings import View

SelfCoherent = TypeVar("SelfCoherent", bound="CoherentAlgorithm")

#: The keys of ``policy_kwargs`` that constructors may add, and those that they may drop
_ADDED_KEYS = {"optimizer_class", "optimizer_kwargs", "use_sde", "clip_mean"}
_DROPPED_KEYS = {"use_sde", "use_expln", "full_std", "log_std_init"}


class CoherentAlgorithm(CheckedAlgorithm):
    """The base of the on-policy and of the off-policy classes."""

    plain_class: ClassVar[type[BaseAlgorithm]]
    settings_class: ClassVar[type[NoiseSettings]] = NoiseSettings
    #: The name of the optimizer that trains the noise, among the saved parameters
    _noise_optimizer: ClassVar[str | None] = None

    policy: Any
    settings: NoiseSettings

    beta = View("_noise")
    adaptive_noise = View("_noise")
    learn_action_std = View("_noise")
    learn_noise_features = View("_noise")
    weight_std_init = View()
    action_std_init = View()
    noise_lr_scale = View()
    restart_on_update = View()

    @property
    def _noise(self) -> Any:
        """The coherent layer, which resolves the noise's defaults. Before the policy is built, it is the settings."""
        if not hasattr(self, "policy"):
            return self.settings
        if hasattr(self, "_chain"):  # The policy may have been copied or built again.
            self.policy.layer.share(self.settings)
        return self.policy.layer

    def _construct(self, parent_init: Callable[..., None], arguments: dict[str, Any]) -> None:
        """Store the coherent arguments, and pass the others to the parent's constructor.

        :param arguments: The constructor's ``locals()``.
        """
        arguments = {name: value for name, value in arguments.items() if name not in ("self", "__class__")}
        ours = {name: arguments.pop(name) for name in self.settings_class.readers() if name in arguments}
        self.settings, nested = self.settings_class(**ours), dict(arguments["policy_kwargs"] or {})
        for name in ours.keys() & nested.keys() & POLICY_ARGUMENTS.keys():
            checks.given_once(name, ours[name], nested, "policy_kwargs", POLICY_ARGUMENTS[name])
        if nested.pop("use_sde", False):
            arguments["use_sde"] = True
        parent_init(**arguments | {"policy_kwargs": nested, "_init_setup_model": False})
        if arguments["_init_setup_model"]:
            self._setup_model()

    def _read_settings(self) -> None:
        """Validate the settings. This is not done in the constructor, because ``load(**kwargs)`` bypasses that."""
        base = self.policy_aliases["MlpPolicy"]
        if not issubclass(self.policy_class, base):
            raise ValueError(
                f"`policy` must be one of {list(self.policy_aliases)} or derive from {base.__name__}, but got "
                f"{self.policy_class.__name__}. To start from a trained stock model, use `{type(self).__name__}.from_plain`."
            )
        super()._read_settings()
        for name in self.policy_kwargs.keys() & self.settings.readers().keys() - POLICY_ARGUMENTS.keys():
            raise ValueError(f"`{name}` is an argument of {type(self).__name__}. Move it out of `policy_kwargs`.")
        self.settings.fill({name: self.policy_kwargs.get(name) for name in POLICY_ARGUMENTS})
        self._check_policy_kwargs(vars(self).pop("_expected_policy_kwargs", None))
        if checks.flag("use_sde", self.use_sde):
            read = " ".join(self._read_sde())
            warnings.warn(f"Coherent exploration takes the place of gSDE (`use_sde`=True). {read}".strip(), stacklevel=2)
        elif self.sde_sample_freq > 0:
            checks.refuse("sde_sample_freq", self.sde_sample_freq, "-1 without `use_sde`. `beta` sets how long noise lasts")
        self.use_sde, self.sde_sample_freq = False, -1

    def _read_sde(self) -> list[str]:
        """Translate gSDE's arguments into coherent ones, and return a sentence for the warning about each."""
        return read_sde(self.settings, self.sde_sample_freq, self.policy_kwargs)

    def _check_policy_kwargs(self, expected: dict[str, Any] | None) -> None:
        """Compare the ``policy_kwargs`` given to ``load`` with the stored ones.

        This replaces SB3's check, which relies on its constructors having modified the caller's own dict.
        """
        if expected is None:
            return
        stored = {name: value for name, value in self.policy_kwargs.items() if name in expected or name not in _ADDED_KEYS}
        if "use_sde" in self.policy_kwargs or "use_expln" in expected or "full_std" in expected:
            expected = {name: value for name, value in expected.items() if name in stored or name not in _DROPPED_KEYS}
        if stored != expected:
            raise ValueError(f"The specified policy kwargs do not equal the stored policy kwargs: {expected} and {stored}.")

    def _setup_model(self) -> None:
        super()._setup_model()
        self.policy.layer.adopt(self.settings)
        self._start_chain(self.seed)
        self._exploration_log = ExplorationLog(self.action_space)
        self._guarded: weakref.WeakSet[th.optim.Optimizer] = weakref.WeakSet()
        if self.policy_class not in self.policy_aliases.values():
            try_out(self.policy, self.n_envs, self.policy.find_fault)

    def _start_chain(self, seed: int | None) -> None:
        self._chain = TrainingChain(self.n_envs, seed)

    def set_random_seed(self, seed: int | None = None) -> None:
        super().set_random_seed(seed)
        if seed is not None and hasattr(self, "_chain"):
            self._start_chain(seed)

    def _setup_learn(self, *args: Any, **kwargs: Any) -> tuple[int, BaseCallback]:
        if len(self._chain.boldness.bold) != self.n_envs:
            self._start_chain(None)
        self.policy.layer.share(self.settings)
        self._guard_optimizers()
        return super()._setup_learn(*args, **kwargs)

    def _follow_episodes(self, actions: np.ndarray, rewards: np.ndarray, dones: np.ndarray, infos: list[dict]) -> None:
        """Record one step of the environments. The rewards decide which of the next episodes are bold."""
        if not self.settings.is_adaptive:
            self._chain.boldness.calm_down()
            return
        # Use the raw rewards: VecNormalize's scale drifts, so a constant reward would seem to vary.
        if self._vec_normalize_env is not None:
            rewards = self._vec_normalize_env.get_original_reward()
        self._chain.boldness.record(actions, rewards, dones, infos)

    def _guard_optimizers(self) -> None:
        """Make every optimizer raise before it steps on a non-finite gradient, even in a user's own ``train``."""
        for name in self._get_torch_save_params()[0]:
            optimizer = recursive_getattr(self, name)
            if isinstance(optimizer, th.optim.Optimizer) and optimizer not in self._guarded:
                self._guarded.add(optimizer)
                optimizer.register_step_pre_hook(optimizers.check_gradients)
                optimizers.speed_up(optimizer)

    def _update_learning_rate(self, optimizers: list[th.optim.Optimizer] | th.optim.Optimizer) -> None:
        super()._update_learning_rate(optimizers)
        if self.noise_lr_scale != 1:
            layer = self.policy.layer
            noise = layer.optimizer.param_groups[-1]
            if not {*noise["params"]} <= {layer.log_std, layer.weight_log_std}:
                raise ValueError(
                    "`noise_lr_scale` needs the standard deviations alone in the optimizer's last parameter group."
                )
            noise["lr"] *= self.noise_lr_scale

    def get_parameters(self) -> dict[str, dict]:
        """Return the parameters, as in SB3. The stock class can take them, with ``exact_match=False``."""
        parameters = super().get_parameters()
        if name := self._noise_optimizer:
            parameters[name] = optimizers.portable(parameters[name], self.policy.layer.count_stock_parameters())
        return parameters

    def set_parameters(self, load_path_or_dict: Any, exact_match: bool = True, device: th.device | str = "auto") -> None:
        """Load parameters, as in SB3. If the actor's saved optimizer is of another kind, the current one keeps its state."""
        parameters = load_path_or_dict
        if not isinstance(parameters, dict):
            _, parameters, _ = load_from_zip_file(load_path_or_dict, device=device, load_data=False)
        if (name := self._noise_optimizer) in parameters:
            layer = self.policy.layer
            state = optimizers.fitted(parameters[name], layer.optimizer, layer)
            if state is None and exact_match:
                warnings.warn(f"The saved `{name}` is of another kind than this model's. Its state is left out.", stacklevel=2)
            parameters = parameters | {name: state or layer.optimizer.state_dict()}
        if not exact_match and "policy" in parameters:  # gSDE's `log_std` has the same name as ours, but another shape.
            shapes = {key: value.shape for key, value in self.policy.state_dict().items() if key.endswith("log_std")}
            kept = {key: value for key, value in parameters["policy"].items() if shapes.get(key, value.shape) == value.shape}
            parameters = parameters | {"policy": kept}
        super().set_parameters(parameters, exact_match, device)

    def _values_to_save(self) -> dict[str, Any]:
        return super()._values_to_save() | {"learn_action_std": self.learn_action_std}

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_chain", "_exploration_log", "_guarded"]

    @classmethod
    def load(cls: type[SelfCoherent], path: saving.ModelPath, *args: Any, **kwargs: Any) -> SelfCoherent:
        """Load a model, with the arguments of SB3's ``load``. The noise process restarts with the next rollout."""
        saved = saving.read_header(path)
        for name in ("weight_std_init", "action_std_init"):
            if POLICY_ARGUMENTS[name](name, kwargs.pop(name, None)) not in (None, saved.get(name)):
                warnings.warn(f"`{name}` has no effect on a loaded model, which keeps the noise that it has.", stacklevel=2)
        kwargs["_expected_policy_kwargs"] = kwargs.pop("policy_kwargs", None)
        return super().load(path, *args, **kwargs)

    @classmethod
    def from_plain(
        cls: type[SelfCoherent], model: BaseAlgorithm, env: GymEnv | str | None = None, **kwargs: Any
    ) -> SelfCoherent:
        """Start from a trained stock model, with its critic, its deterministic actions and its hyperparameters.

        An on-policy model's action noise is kept, and the coherent noise is added to it. The optimizers are reset.
        An off-policy model's replay buffer is copied.

        :param model: An instance of the parent class. It is left unchanged.
        :param env: The environment to continue training on. ``None`` takes the model's own, if it has one.
        :param kwargs: Constructor arguments to change, such as ``beta``.
        """
        return conversion.from_plain(cls, model, env, kwargs)

    def to_plain(self, **kwargs: Any) -> Any:
        """Return a stock model with the same critic and deterministic actions, which loads without this package.

        The new model has fresh optimizers and, if it is off-policy, an empty replay buffer.

        :param kwargs: Constructor arguments to change. A custom policy class needs its stock form as ``policy``.
        """
        return conversion.to_plain(self, kwargs)
