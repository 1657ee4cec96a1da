"""The actor of :class:`CoherentSAC` and :class:`CoherentTQC`."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch as th
from stable_baselines3.common.distributions import SquashedDiagGaussianDistribution
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.sac.policies import LOG_STD_MAX, Actor
from torch import nn

from sb3_coherent_lktd.coherent.policies import DEFAULT_BETA, read_argument
from sb3_coherent_lktd.core import chain

# SAC's default entropy target is met by a standard deviation of about 0.09. The action noise is constant, so it has to
# lie well below that, or the weight noise would be driven to 0.
DEFAULT_ACTION_STD = 0.03
DEFAULT_BIAS_STD = 0.3
DEFAULT_WEIGHT_STD = 1.0  # over the square root of the number of features

#: SB3's cap. Beyond it tanh saturates in float32, and the entropy bonus would grow without bound.
MAX_VARIANCE = math.exp(2 * LOG_STD_MAX)

#: Takes the features, and the standard deviations of the weights and of the actions. Returns each action's noise.
Draw = Callable[[th.Tensor, th.Tensor, th.Tensor], th.Tensor]


class _Squashed(SquashedDiagGaussianDistribution):
    def proba_distribution(self, mean_actions: th.Tensor, log_std: th.Tensor) -> "_Squashed":
        """Spare torch's checks of the arguments. The algorithms check the gradients, and say what was not finite."""
        self.distribution = th.distributions.Normal(mean_actions, log_std.exp(), validate_args=False)
        return self


class CoherentActor(Actor):
    """SAC's actor, with the marginal of eq. 8 in place of a layer for the standard deviation.

    It takes the arguments of SB3's ``Actor`` and the keyword-only ones of :class:`CoherentSAC`.

    :param clip_mean: As with gSDE, a bound on the mean before tanh. 0 is none.
    """

    log_std: nn.Parameter  # (actions,)
    weight_log_std: nn.Parameter  # (actions, features + 1), bias last
    #: Whether an algorithm acts with a chain when it trains this actor
    has_chain = False

    def __init__(
        self,
        *args: Any,
        beta: float | None = None,
        weight_std_init: float | None = None,
        action_std_init: float | None = None,
        learn_action_std: bool | None = None,
        learn_noise_features: bool | None = None,
        clip_mean: float = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.clip_mean = clip_mean
        self.beta: float = read_argument("beta", beta, DEFAULT_BETA)
        self.learn_noise_features: bool = read_argument("learn_noise_features", learn_noise_features, True)
        self.draw: Draw | None = None

        assert isinstance(self.mu, nn.Linear)
        n_actions, n_features = self.mu.weight.shape
        self.action_dist = _Squashed(n_actions)  # type: ignore[assignment]
        weight_std = read_argument("weight_std_init", weight_std_init)
        stds = [weight_std or DEFAULT_WEIGHT_STD / math.sqrt(n_features)] * n_features + [weight_std or DEFAULT_BIAS_STD]
        self.weight_log_std = nn.Parameter(th.tensor(stds).log().repeat(n_actions, 1))
        action_std = read_argument("action_std_init", action_std_init, DEFAULT_ACTION_STD)
        self.log_std = nn.Parameter(th.full((n_actions,), math.log(action_std)))
        self.learn_action_std = read_argument("learn_action_std", learn_action_std, False)
        if clip_mean > 0:
            self.mu = nn.Sequential(self.mu, nn.Hardtanh(-clip_mean, clip_mean))

    @property
    def learn_action_std(self) -> bool:
        return self.log_std.requires_grad

    @learn_action_std.setter
    def learn_action_std(self, learn: bool) -> None:
        self.log_std.requires_grad_(learn)

    def settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("beta", "learn_action_std", "learn_noise_features")}

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | self.settings()

    def get_action_dist_params(self, obs: PyTorchObs) -> tuple[th.Tensor, th.Tensor, dict[str, th.Tensor]]:
        """Return the mean and the log standard deviation of the marginal before tanh. This is the policy that is trained."""
        features = self._last_features(obs)
        variance = self._variance(features if self.learn_noise_features else features.detach())
        return self.mu(features), variance.clamp(max=MAX_VARIANCE).log() / 2, {}

    @contextlib.contextmanager
    def acting(self, draw: Draw) -> Iterator[None]:
        """Let a chain give the noise of ``forward``, which otherwise comes from the marginal."""
        vars(self)["draw"] = draw
        try:
            yield
        finally:
            vars(self)["draw"] = None

    def forward(self, obs: PyTorchObs, deterministic: bool = False) -> th.Tensor:
        if deterministic:
            return self.mu(self._last_features(obs)).tanh()
        if self.draw is None:
            return super().forward(obs)
        features = self._last_features(obs)
        noise = self.draw(features, self.weight_log_std.exp(), self.log_std.exp())
        # Where the cap bites, the noise shrinks with it, so that the actions keep the marginal that is trained.
        return th.addcmul(self.mu(features), noise, (MAX_VARIANCE / self._variance(features)).clamp(max=1).sqrt()).tanh()

    def _last_features(self, obs: PyTorchObs) -> th.Tensor:
        return self.latent_pi(self.extract_features(obs, self.features_extractor))

    def _variance(self, features: th.Tensor) -> th.Tensor:
        return chain.coherent_variance(features, self.weight_log_std.exp()) + (2 * self.log_std).exp()
