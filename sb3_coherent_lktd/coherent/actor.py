"""The actor of :class:`CoherentSAC` and :class:`CoherentTQC`."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any, NoReturn

import torch as th
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.sac.policies import LOG_STD_MAX, Actor
from torch import Tensor, nn

from sb3_coherent_lktd.coherent.distributions import CoherentNormal
from sb3_coherent_lktd.coherent.layer import CoherentLayer, Draw
from sb3_coherent_lktd.coherent.overrides import UnsupportedOverrideError
from sb3_coherent_lktd.common.calls import hooked
from sb3_coherent_lktd.core import chain

# SAC's default entropy target corresponds to a standard deviation of about 0.09. The action noise is not trained, so it has to
# be well below that, or training would drive the weight noise to 0.
DEFAULT_ACTION_STD = 0.03
DEFAULT_BIAS_STD = 0.3
DEFAULT_WEIGHT_STD = 1.0  # This is divided by the square root of the number of features.

#: SB3's cap. Beyond it tanh saturates in float32, and the entropy bonus would grow without bound.
MAX_VARIANCE = math.exp(2 * LOG_STD_MAX)


class _LogStd(nn.Parameter):
    """A parameter that raises a clear error when called. In SAC's actor ``log_std`` is a layer, which subclasses may call."""

    def __call__(self, *_: Any) -> NoReturn:
        raise UnsupportedOverrideError("it calls `log_std`, which is no layer here")


class CoherentActor(CoherentLayer, Actor):  # type: ignore[misc]
    """SAC's actor, whose standard deviation comes from the marginal of eq. 8 instead of from a layer.

    It takes the arguments of SB3's ``Actor`` and the first six that :class:`CoherentSAC` adds.

    :param clip_mean: As with gSDE, a bound on the mean before tanh. 0 turns the clipping off.
    """

    acting_methods = ("forward", "_predict", "get_action_dist_params")
    remedy = (
        "The actor must derive from CoherentActor, take its mean from `self.mu`, and sample from `self.action_dist`. "
        "Its `log_std` is no layer: `super().get_action_dist_params(obs)` gives the log standard deviation."
    )

    def __init__(self, *args: Any, clip_mean: float = 0.0, **kwargs: Any) -> None:
        self._take_settings(kwargs, learn_action_std=False, learn_noise_features=True)
        super().__init__(*args, **kwargs)
        self.clip_mean = clip_mean
        assert isinstance(self.mu, nn.Linear)
        self.weight_log_std = nn.Parameter(th.empty(self.mu.out_features, self.mu.in_features + 1))
        self.log_std = _LogStd(th.empty(self.mu.out_features), bool(self.noise_settings.learn_action_std))
        self.reset_stds()
        if clip_mean > 0:
            self.mu = nn.Sequential(self.mu, nn.Hardtanh(-clip_mean, clip_mean))

    @th.no_grad()
    def reset_stds(self) -> None:
        n_features = self.weight_log_std.shape[1] - 1
        self.weight_log_std[:, :-1] = math.log(self.weight_std_init or DEFAULT_WEIGHT_STD / math.sqrt(n_features))
        self.weight_log_std[:, -1] = math.log(self.weight_std_init or DEFAULT_BIAS_STD)
        self.log_std.fill_(math.log(self.noise_settings.action_std_init or DEFAULT_ACTION_STD))

    def count_stock_parameters(self) -> int:
        """Return the number of parameter tensors in the equivalent stock actor.

        Its ``log_std`` layer has two, as the noise has here. With gSDE, which a clipped mean implies, it has only one.
        """
        return len([*self.parameters()]) - (self.clip_mean > 0)

    def get_action_dist_params(self, obs: PyTorchObs) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        """Return the mean and the log standard deviation of the marginal before tanh. This is the policy that is trained."""
        features = self.latent_pi(self.extract_features(obs, self.features_extractor))
        variance = self._variance(features if self.learn_noise_features else features.detach())
        return self.mu(features), variance.clamp(max=MAX_VARIANCE).log() / 2, {}

    def _variance(self, features: Tensor) -> Tensor:
        return chain.coherent_variance(features, self.weight_log_std.exp()) + (2 * self.log_std).exp()

    @contextlib.contextmanager
    def _offering(self, draw: Draw) -> Iterator[None]:
        features: list[Tensor] = []

        def sample(normal: CoherentNormal) -> Tensor:
            if not features:  # `self.mu` was never called. The algorithm detects that and raises an explanatory error.
                return normal.rsample()
            # Rescale the noise to match the marginal that is trained, in case the variance cap or a subclass has changed it.
            factor = normal.scale / self._variance(features[-1]).sqrt()
            weight_std, action_std = factor.unsqueeze(2) * self.weight_log_std.exp(), factor * self.log_std.exp()
            return normal.loc + draw(normal.loc, features[-1], weight_std, action_std)

        self.action_dist.draw = sample
        try:
            with hooked([self.mu], lambda _, inputs, __: features.append(inputs[0])):
                yield
        finally:
            self.action_dist.draw = None
