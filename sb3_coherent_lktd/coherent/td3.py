"""TD3 with coherent exploration."""

import contextlib
import dataclasses
import math
import warnings
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
import torch as th
from scipy import special
from stable_baselines3 import TD3
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.noise import ActionNoise, NormalActionNoise
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.torch_layers import CombinedExtractor, NatureCNN
from stable_baselines3.common.type_aliases import GymEnv, Schedule
from stable_baselines3.td3.policies import TD3Policy
from torch import Tensor, nn

from sb3_coherent_lktd.coherent.layer import CoherentLayer, CoherentPolicy, Draw
from sb3_coherent_lktd.coherent.off_policy import CoherentOffPolicyAlgorithm
from sb3_coherent_lktd.coherent.overrides import overridden
from sb3_coherent_lktd.coherent.settings import NoiseSettings
from sb3_coherent_lktd.common import checks, replay
from sb3_coherent_lktd.common.calls import hooked
from sb3_coherent_lktd.common.settings import setting
from sb3_coherent_lktd.core import chain

DEFAULT_NOISE_STD = 0.1
#: At each step the weight noise grows by at most the fraction ``ADAPTATION_RATE``, and shrinks by at most ``FASTEST_FALL``
#: times that.
ADAPTATION_RATE, FASTEST_FALL = 0.01, 20
#: The minimum factor on a bold episode's weight noise. If the tanh is saturated, noise of a fixed size would change no action.
BOLD_SCALE = 3.0
#: The weight noise stops growing at this variance before tanh, since the requested change of action may be unattainable.
MOST_VARIANCE = 1e4
#: Roughly the largest root mean square change that clipped Gaussian noise can make in an action
MOST_NOISE_STD = 0.8
#: The n of the n-step targets that are used after the first bold episode. With one-step targets, a distant reward propagates
#: to earlier states so slowly that the critic's errors there outweigh it, and the actor loses the policy that it found.
SEARCH_STEPS = 5
#: When the actor's output before tanh exceeds ``SATURATION``, the tanh is almost flat, so the critic's gradient could never
#: bring the action back. The actor's loss is therefore penalised by ``SATURATION_WEIGHT`` times half the squared excess.
SATURATION, SATURATION_WEIGHT = 3.0, 1e-3
#: Sixteen equally likely values of a standard normal
_QUANTILES = special.ndtri((np.arange(16) + 0.5) / 16)


class CoherentTD3Policy(CoherentPolicy, CoherentLayer, TD3Policy):
    """Policy for :class:`CoherentTD3`. The actor is the stock one or a user's, and its last linear layer gets the noise."""

    trained_by = "CoherentTD3"
    remedy = "The actions must come from the last `nn.Linear` with one output for each, in `actor.mu` or else in the actor."

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        for name in kwargs.keys() & {"action_std_init", "learn_action_std", "learn_noise_features"}:
            checks.refuse(name, kwargs[name], "left out: TD3 has no independent noise, and learns none")
        self._take_settings(kwargs)
        super().__init__(**self._stock_arguments(TD3Policy, args, kwargs, {}))
        no_noise = th.full((self._last_layer().out_features,), -math.inf, device=self.device)
        self.register_buffer("log_std", no_noise, persistent=False)
        self.reset_stds()

    def _last_layer(self) -> nn.Linear:
        size = math.prod(self.action_space.shape or ())
        modules = [*self.actor.modules(), *getattr(self.actor, "mu", self.actor).modules()]
        layers = [layer for layer in modules if isinstance(layer, nn.Linear) and layer.out_features == size]
        if not layers:
            raise ValueError(f"Coherent exploration cannot honour `make_actor`. {self.remedy}")
        return layers[-1]

    def squashed_layers(self) -> list[nn.Module]:
        """Return the actor's last linear layer if a tanh follows it, as in the stock actor, and otherwise nothing."""
        layers = [*getattr(self.actor, "mu", self.actor).children()]
        return layers[-2:-1] if layers and isinstance(layers[-1], nn.Tanh) else []

    def count_features(self) -> int:
        return self._last_layer().in_features

    def reset_stds(self) -> None:
        n_features = self.count_features()
        self.register_buffer("weight_log_std", self.log_std.new_empty(len(self.log_std), n_features + 1))
        self.weight_log_std[:, :-1] = math.log(self.weight_std_init or DEFAULT_NOISE_STD / math.sqrt(n_features))
        self.weight_log_std[:, -1] = math.log(self.weight_std_init or DEFAULT_NOISE_STD / 2)

    def settings(self) -> dict[str, Any]:
        return {"beta": self.beta}

    @contextlib.contextmanager
    def _offering(self, draw: Draw) -> Iterator[None]:
        draws = [draw]

        def perturb(_: nn.Module, inputs: tuple[Tensor], mean: Tensor) -> Tensor:
            weight_std = self.weight_log_std.exp()
            if not self.is_acting:
                return mean
            if not draws:  # As in the other classes, any further samples in the same step come from the marginal.
                return mean + chain.coherent_variance(inputs[0], weight_std).sqrt() * th.randn_like(mean)
            return mean + draws.pop()(mean, inputs[0], weight_std, self.log_std.exp())

        with hooked([self._last_layer()], perturb):
            yield

    def find_fault(self, observations: Any) -> str | None:
        with self.acting(lambda mean, *_: -mean - th.arange(mean.shape[1]).to(mean)):
            first = self.predict(observations)[0]
        with self.acting(lambda mean, *_: -mean + th.arange(mean.shape[1]).to(mean) + 1):
            return "the action does not get that layer's noise" if (self.predict(observations)[0] == first).all() else None

    def predict(
        self,
        observation: np.ndarray | dict[str, np.ndarray],
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool | None = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """Return an action and its noise state. As in TD3, there is no noise by default or under a stock algorithm.

        Under :class:`CoherentTD3`, passing ``state``, ``episode_start`` or ``deterministic=False`` turns the noise on.
        """
        if deterministic is None:
            deterministic = state is None and episode_start is None and not self.is_acting
        # Stock TD3 passes `deterministic=False` and expects no noise. A policy that was saved and loaded without its model has
        # no algorithm either, but it does have a `beta`, so it keeps its noise.
        is_stock = not self.is_adopted and self.noise_settings.beta is None
        was_acting = self.is_acting
        self._thread.is_acting &= not deterministic  # TD3's actor ignores `deterministic`, so turn the noise off here.
        try:
            return super().predict(observation, state, episode_start, deterministic or is_stock)
        finally:
            self._thread.is_acting = was_acting


class CoherentTD3CnnPolicy(CoherentTD3Policy):
    """:class:`CoherentTD3Policy` for image observations."""

    default_features_extractor = NatureCNN


class CoherentTD3MultiInputPolicy(CoherentTD3Policy):
    """:class:`CoherentTD3Policy` for Dict observations."""

    default_features_extractor = CombinedExtractor


def _penalize_saturation(_: nn.Module, inputs: tuple[Tensor], outputs: Tensor) -> None:
    """Add the saturation penalty's gradient during the backward pass, so that SB3's ``train`` can run unchanged."""
    if outputs.requires_grad:
        excess = nn.functional.softshrink(outputs.detach(), SATURATION)
        outputs.register_hook(lambda gradient: gradient.add(excess, alpha=SATURATION_WEIGHT / len(excess)))


@dataclasses.dataclass
class TD3Settings(NoiseSettings):
    action_noise_std: float | None = setting(None, checks.optional(checks.positive))


class CoherentTD3(CoherentOffPolicyAlgorithm, TD3):
    """SB3's ``TD3``, exploring with temporally correlated noise on the weights of the actor's last layer.

    TD3 has no likelihood to learn the noise's size from. As in *Parameter Space Noise for Exploration*, the weight noise is
    scaled so that it moves the actions by a set distance. ``beta``, ``adaptive_noise``, ``weight_std_init`` and
    ``restart_on_update`` are as in :class:`CoherentSAC`. From the first bold episode on, five-step targets replace one-step
    targets.

    :param action_noise_std: That distance, as the root mean square change of an action that is scaled to [-1, 1]. By default
        it is the size of a ``NormalActionNoise``, which the coherent noise replaces, and otherwise 0.1. Any other kind of
        ``action_noise`` is added to the coherent noise.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": CoherentTD3Policy,
        "CnnPolicy": CoherentTD3CnnPolicy,
        "MultiInputPolicy": CoherentTD3MultiInputPolicy,
    }
    plain_class = TD3
    settings_class = TD3Settings
    settings: TD3Settings
    _noise_optimizer = None
    _has_searched = False

    def __init__(
        self,
        policy: str | type[CoherentTD3Policy],
        env: GymEnv | str,
        learning_rate: float | Schedule = 1e-3,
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
        policy_delay: int = 2,
        target_policy_noise: float = 0.2,
        target_noise_clip: float = 0.5,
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
        action_noise_std: float | None = None,
        restart_on_update: bool = False,
    ) -> None:
        self._construct(super().__init__, locals())

    @property
    def _one_action_noise(self) -> Any:
        return getattr(self.action_noise, "noises", [self.action_noise])[0]

    @property
    def adds_action_noise(self) -> bool:
        """Whether ``action_noise`` is added to the coherent noise. Zero-mean Gaussian noise is not: it only sets the size."""
        noise = self._one_action_noise
        return noise is not None and not (type(noise) is NormalActionNoise and not np.any(noise._mu))

    @property
    def action_noise_std(self) -> float:
        """The noise's target size. Unless set, it tracks a Gaussian ``action_noise``, which a callback may anneal."""
        if self.settings.action_noise_std is not None:
            return self.settings.action_noise_std
        if self.action_noise is None or self.adds_action_noise:
            return DEFAULT_NOISE_STD
        return min(float(np.sqrt(np.mean(np.square(self._one_action_noise._sigma)))), MOST_NOISE_STD)

    @action_noise_std.setter
    def action_noise_std(self, std: float | None) -> None:
        self.settings.action_noise_std = std

    def _read_settings(self) -> None:
        super()._read_settings()
        if self.action_noise is not None and not self.adds_action_noise:
            read = f"with `action_noise_std`={self.action_noise_std:.3g}"
            warnings.warn(f"Coherent exploration takes the place of `action_noise`, {read}.", stacklevel=2)

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        return super()._sample_action(learning_starts, action_noise if self.adds_action_noise else None, n_envs)

    def _adapt_noise(self, mean: np.ndarray, calm_variance: np.ndarray) -> None:
        # Use the expected change of action. Adapting to the sampled change would cancel the slow excursions of the noise.
        moved = np.tanh(mean[..., None] + np.sqrt(calm_variance)[..., None] * _QUANTILES) - np.tanh(mean)[..., None]
        ratio = float(np.square(moved).mean()) / max(self.action_noise_std, 1e-6) ** 2
        if ratio > 1 or calm_variance.mean() < MOST_VARIANCE:
            self.policy.weight_log_std += ADAPTATION_RATE * max(1 - ratio, -FASTEST_FALL)

    def _bold_scale(self, calm_std: np.ndarray) -> np.ndarray:
        return np.maximum(super()._bold_scale(calm_std), BOLD_SCALE)

    def _follow_episodes(self, *step: Any) -> None:
        super()._follow_episodes(*step)
        self._has_searched |= bool(self._chain.boldness.bold.any())

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        buffer: Any = self.replay_buffer
        # Use n-step targets only with the default loop and buffer. A user's loop may ignore the samples' discounts, and a
        # buffer that the user chose should keep its own targets.
        is_default = type(buffer) is self._chosen_buffer_class and self.n_steps == 1
        if self._has_searched and self.adaptive_noise and is_default and not overridden(self, ["train"]):
            self.replay_buffer = replay.NStepView(buffer, SEARCH_STEPS, self.gamma)  # type: ignore[assignment]
        try:
            with hooked(self.policy.squashed_layers(), _penalize_saturation):
                super().train(gradient_steps, batch_size)
        finally:
            self.replay_buffer = buffer

    def _actor_steps_next(self) -> bool:
        return self._n_updates % self.policy_delay == 0

    def predict(
        self,
        observation: np.ndarray | dict[str, np.ndarray],
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool | None = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """Return an action and the state of its noise. Given nothing but an observation it adds no noise, as TD3 does."""
        return super().predict(observation, state, episode_start, deterministic)
