"""The coherent layer: noise on the weights of a policy's last layer, added to whatever mean its own methods give."""

import contextlib
import functools
import inspect
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar

import numpy as np
import torch as th
from stable_baselines3.common.distributions import Distribution
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, FlattenExtractor
from torch import Tensor

from sb3_coherent_lktd.coherent.chains import advance_state
from sb3_coherent_lktd.coherent.distributions import CoherentDistribution, coherent_class
from sb3_coherent_lktd.coherent.settings import POLICY_ARGUMENTS, NoiseSettings
from sb3_coherent_lktd.coherent.shortcut import Shortcut
from sb3_coherent_lktd.common import checks
from sb3_coherent_lktd.common.settings import View
from sb3_coherent_lktd.core import chain

#: Takes the mean, the features, and the standard deviations of the weights and of the actions. Returns the noise.
Draw = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


class _PerThread(threading.local):
    def __init__(self) -> None:
        # In torch 2.11, `torch.compile` would read defaults on the class in place of a thread's own values.
        self.is_acting = False
        self.action_dist: CoherentDistribution | None = None
        self.shortcut: Shortcut | None = None
        self.takes_shortcut = False

    def __reduce__(self) -> tuple[type, tuple]:
        """Give a copied or unpickled policy fresh per-thread state."""
        return _PerThread, ()


class CoherentLayer(BasePolicy):
    """The base of the module that holds the noise's parameters and settings: a policy, or SAC's actor."""

    log_std: Tensor  # (actions,)
    weight_log_std: Tensor  # (actions, features + 1), bias last
    #: The methods that could bypass the noise if a user overrides them
    acting_methods: ClassVar[tuple[str, ...]]
    #: The advice in the error for such an override
    remedy: ClassVar[str]

    #: Whether a coherent algorithm trains this policy
    is_adopted = False

    weight_std_init = View("noise_settings")
    learn_noise_features = View("noise_settings")

    def _take_settings(self, kwargs: dict[str, Any], **defaults: Any) -> None:
        """Pop the coherent arguments from a constructor's ``kwargs``. Call this before the parent's constructor."""
        self._thread = _PerThread()
        self.noise_settings = NoiseSettings(**{name: kwargs.pop(name, None) for name in POLICY_ARGUMENTS})
        self.noise_settings.fill(defaults)

    def reset_noise(self, *args: Any, **kwargs: Any) -> None:
        """Do nothing. This exists for scripts written for gSDE, but the noise process advances by itself at every step."""

    @property
    def beta(self) -> float:
        return self.noise_settings.drift

    @beta.setter
    def beta(self, beta: float | None) -> None:
        self.noise_settings.beta = beta

    @property
    def adaptive_noise(self) -> bool:
        return self.noise_settings.is_adaptive

    @adaptive_noise.setter
    def adaptive_noise(self, adaptive: bool | None) -> None:
        self.noise_settings.adaptive_noise = adaptive

    @property
    def learn_action_std(self) -> bool:
        return self.log_std.requires_grad

    @learn_action_std.setter
    def learn_action_std(self, learn: bool) -> None:
        self.log_std.requires_grad_(checks.flag("learn_action_std", learn))

    @property
    def action_dist(self) -> Any:
        """This thread's distribution, since SB3's stores the last batch. Assigning one converts it to its coherent form."""
        if self._thread.action_dist is None:
            self._thread.action_dist = self._action_dist.blank()
        return self._thread.action_dist

    @action_dist.setter
    def action_dist(self, given: Distribution) -> None:
        coherent = object.__new__(coherent_class(type(given)))
        vars(coherent).update(vars(given), action_space=self.action_space)
        self._action_dist = self._thread.action_dist = coherent

    def __getstate__(self) -> dict[str, Any]:
        blank = {"_action_dist": self._action_dist.blank()} if hasattr(self, "_action_dist") else {}
        return super().__getstate__() | blank

    def settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("beta", "learn_action_std", "learn_noise_features")}

    def _get_constructor_parameters(self) -> dict[str, Any]:
        more = {"adaptive_noise": self.adaptive_noise, "weight_std_init": self.weight_std_init}
        return super()._get_constructor_parameters() | self.settings() | more

    def share(self, settings: NoiseSettings) -> None:
        """Use an algorithm's settings object from now on. Its fields that are ``None`` take this layer's current values."""
        if settings is not self.noise_settings:
            self.is_adopted = True
            settings.fill({name: getattr(self.noise_settings, name) for name in POLICY_ARGUMENTS})
            self.noise_settings = settings

    def adopt(self, settings: NoiseSettings) -> None:
        """Share the settings of the algorithm that has just built this layer, and initialise the noise from them."""
        own, learn = self.noise_settings, settings.learn_action_std
        self.share(settings)
        is_new = (own.weight_std_init, own.action_std_init) != (settings.weight_std_init, settings.action_std_init)
        if is_new or self.count_features() + 1 != self.weight_log_std.shape[1]:  # A subclass may have replaced the network.
            self.reset_stds()
        if learn is not None:
            self.learn_action_std = learn

    def count_features(self) -> int:
        """Return the number of input features of the last layer."""
        return self.weight_log_std.shape[1] - 1

    def reset_stds(self) -> None:
        """Give ``log_std`` and ``weight_log_std`` their starting values."""
        raise NotImplementedError

    def _offering(self, draw: Draw) -> contextlib.AbstractContextManager[None]:
        raise NotImplementedError

    @property
    def is_acting(self) -> bool:
        return self._thread.is_acting

    @contextlib.contextmanager
    def acting(self, draw: Draw) -> Iterator[None]:
        """Take the noise of this thread's next sample from ``draw``, instead of from the stationary marginal."""
        before, self._thread.is_acting = self._thread.is_acting, True
        try:
            with self._offering(draw):
                yield
        finally:
            self._thread.is_acting = before

    @contextlib.contextmanager
    def noting_means(self) -> Iterator[list[Tensor]]:
        """Act without noise, and yield a list that collects the means that the noise would have been added to."""
        means = []

        def draw(mean: Tensor, *_: Tensor) -> Tensor:
            means.append(mean)
            return th.zeros_like(mean)

        with self.acting(draw):
            yield means


class CoherentPolicy(BasePolicy):
    """A mixin with what every coherent policy adds to the stock one. List it before the stock policy in a class's bases."""

    default_features_extractor: ClassVar[type[BaseFeaturesExtractor]] = FlattenExtractor
    #: The names of the algorithms that train this policy, for warnings and errors
    trained_by: ClassVar[str]
    acting_methods: ClassVar[tuple[str, ...]] = ("predict", "_predict", "forward", "make_actor")

    @property
    def layer(self) -> CoherentLayer:
        return self if isinstance(self, CoherentLayer) else self.actor  # type: ignore[return-value]

    def _stock_arguments(self, stock: type, args: tuple, kwargs: dict[str, Any], sde_off: Mapping[str, Any]) -> dict[str, Any]:
        """Return the stock constructor's arguments by name.

        :param sde_off: gSDE's arguments, and the values that leave it off.
        """
        kwargs = inspect.signature(stock).bind(*args, **kwargs).arguments
        for name, off in sde_off.items():
            if kwargs.get(name) not in (off, None):
                checks.refuse(name, kwargs[name], f"{off}, or come with `use_sde=True` in {self.trained_by}")
        return {"features_extractor_class": self.default_features_extractor} | kwargs

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | {"share_features_extractor": self.share_features_extractor}

    def set_training_mode(self, mode: bool) -> None:
        if mode and not self.layer.is_adopted:
            self._meet_stock_algorithm()
        super().set_training_mode(mode)

    def _meet_stock_algorithm(self) -> None:
        """Warn that a stock algorithm is training this policy. SB3 gives a policy no earlier way to detect that."""
        warnings.warn(
            f"A stock algorithm gives this coherent policy no lasting noise, so `beta` has no effect. "
            f"Coherent exploration needs {self.trained_by}.",
            stacklevel=3,
        )

    def find_fault(self, observations: Any) -> str | None:
        """Return the reason why the noise does not reach the actions, or ``None`` if it does."""
        with self.layer.noting_means() as means:
            self.predict(observations)
        return None if means else "the action does not get the last layer's noise"

    def predict(
        self,
        observation: np.ndarray | dict[str, np.ndarray],
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """Return an action and the state of its noise process. This does not affect the noise process used for training.

        :param state: What the last call returned, to keep the noise temporally correlated. ``None`` restarts the process.
        :param episode_start: (envs,), true where an episode starts, which restarts the noise process.
        :param deterministic: Whether to act with no noise. ``state`` then comes back unchanged.
        """
        predict = functools.partial(super().predict, observation, state, episode_start, deterministic)
        if deterministic or self.layer.is_acting:  # The algorithm may already be supplying its own noise.
            return predict()

        def draw(mean: Tensor, features: Tensor, weight_std: Tensor, action_std: Tensor) -> Tensor:
            nonlocal state
            weight_noise = advance_state(state, episode_start, self.layer.beta, len(features), weight_std)
            state, noise = (weight_noise.cpu().numpy(),), chain.action_noise(features, weight_noise, weight_std, action_std)
            if not (mean + noise).isfinite().all():
                raise ValueError(
                    "The action is not finite: the observation or the policy's weights hold a NaN or an infinity."
                )
            return noise

        with self.layer.acting(draw):
            actions, _ = predict()
        return actions, state
