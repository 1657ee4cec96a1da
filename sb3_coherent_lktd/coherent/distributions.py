"""SB3's action distributions, with the last layer's noise added to whatever mean they are given.

Each one is built on a Gaussian. Its sample comes from the noise process if ``draw`` is set, and its log-probability is eq. 19
if the actions carry their history. Otherwise both come from the process's stationary marginal, eq. 8.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common import distributions as stock
from torch import Tensor
from torch.distributions import Bernoulli, Categorical, Normal, kl_divergence, register_kl

from sb3_coherent_lktd.coherent.actions import choice_sizes, first_choices, to_env_action
from sb3_coherent_lktd.coherent.blocks import history_of
from sb3_coherent_lktd.coherent.overrides import UnsupportedOverrideError
from sb3_coherent_lktd.core import chain, choice

#: Logits are clamped to this, since an action mask may lower one without limit. Below it, float32 rounds the noise away.
LOWEST_LOGIT = -1e4


class CoherentNormal(Normal):
    """The Gaussian over actions, whose variance combines the weight noise and the independent action noise.

    :param loc: (batch, actions), the mean.
    :param log_std: (actions,) or (batch, actions), the independent noise.
    :param source: The SB3 distribution, which holds the last layer's input features and the size of its weight noise.
    """

    def __init__(self, loc: Tensor, log_std: Tensor, source: "CoherentDistribution") -> None:
        self.loc, self.log_std, self.source = loc, log_std, source
        self.features, self.weight_log_std = source.features, source.weight_log_std
        self.has_acted = False
        self._entropy: Tensor | None = None
        # Validation branches on the data, which ONNX export cannot trace. The algorithms check for non-finite values instead.
        th.distributions.Distribution.__init__(self, loc.shape, validate_args=False)

    @property
    def scale(self) -> Tensor:
        if self.features is None:
            return self.log_std.exp().expand_as(self.loc)
        return (chain.coherent_variance(self.features, self.weight_log_std.exp()) + (2 * self.log_std).exp()).sqrt()

    @scale.setter
    def scale(self, scale: Tensor) -> None:
        raise UnsupportedOverrideError("the Gaussian's `scale` follows from its two noises, and cannot be set")

    def expand(self, batch_shape: Any, _instance: Any = None) -> Normal:
        return Normal(self.loc, self.scale).expand(batch_shape)

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        if self.source.draw is None or sample_shape:
            return super().rsample(sample_shape)
        draw, self.source.draw, self.has_acted = self.source.draw, None, True
        return draw(self)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return self.rsample(sample_shape).detach()

    def log_prob(self, value: Tensor) -> Tensor:
        if self.has_acted:  # Return a placeholder. The real values are computed when the rollout ends.
            return th.full_like(self.loc, math.nan)
        if blocks := history_of(value):
            value = value.as_subclass(Tensor)
        if blocks is None or blocks.message is None or self.features is None:
            return super().log_prob(value)
        log_prob, self._entropy = blocks.likelihood(self.features, value - self.loc, self.weight_log_std, self.log_std)
        return log_prob

    def entropy(self) -> Tensor:
        """Return the entropy of eq. 19 if ``log_prob`` has been called on actions with a history, and otherwise of eq. 8."""
        return super().entropy() if self._entropy is None else self._entropy


class _Discrete(CoherentNormal):
    """A Gaussian from which discrete actions are derived. ``mean``, ``stddev`` and ``sample`` refer to the Gaussian."""

    @property
    def logits(self) -> Tensor:
        """The Gaussian's mean, which an action mask may overwrite. Its softmax only approximates ``probs``."""
        return self.loc

    @logits.setter
    def logits(self, logits: Tensor) -> None:
        self.loc = logits

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        self.loc = self.loc.clamp(min=LOWEST_LOGIT)
        return super().rsample(sample_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        """Return the log-probability of discrete actions. For a rollout's actions, return that of their Gaussian samples."""
        self.loc, blocks = self.loc.clamp(min=LOWEST_LOGIT), history_of(value)
        if blocks is None and not self.has_acted:
            return self._log_chance(value)
        log_prob = super().log_prob(value if blocks is None else blocks.attach(blocks.gaussian_actions))
        self._entropy = self._entropy if self._entropy is not None or self.has_acted else super().entropy()
        return self._joined(log_prob)

    def entropy(self) -> Tensor:
        return self._joined(self._choice_entropy() if self._entropy is None else self._entropy)

    def _joined(self, by_entry: Tensor) -> Tensor:
        return by_entry

    def _log_chance(self, value: Tensor) -> Tensor:
        raise NotImplementedError

    def _choice_entropy(self) -> Tensor:
        raise NotImplementedError


class SignNormal(_Discrete):
    """Each binary action is the sign of an entry."""

    @property
    def probs(self) -> Tensor:
        return choice.log_cdf(self.loc / self.scale).exp()

    def _log_chance(self, value: Tensor) -> Tensor:
        is_binary = ((value == 0) | (value == 1)).all()
        return th.where(is_binary, choice.log_cdf((2 * value - 1) * self.loc / self.scale), Normal.log_prob(self, value))

    def _choice_entropy(self) -> Tensor:
        return Bernoulli(self.probs, validate_args=False).entropy()


class ArgmaxNormal(_Discrete):
    """Each discrete action is the argmax of a group of entries. Indexing gives a group's ``Categorical``, as in SB3."""

    @property
    def probs(self) -> Tensor:
        return th.cat([choice.chances(*group) for group in self._groups()], dim=1)

    def __getitem__(self, group: int) -> Categorical:
        return Categorical(choice.chances(*self._groups()[group]))

    def __len__(self) -> int:
        return len(self._groups())

    def _groups(self) -> list[tuple[Tensor, Tensor]]:
        sizes = choice_sizes(self.source.action_space)
        return list(zip(self.loc.clamp(min=LOWEST_LOGIT).split(sizes, dim=1), self.scale.split(sizes, dim=1), strict=True))

    def _joined(self, by_entry: Tensor) -> Tensor:
        return by_entry.sum(1)

    def _log_chance(self, value: Tensor) -> Tensor:
        if value.shape == self.loc.shape:  # The value is a Gaussian sample, and not a discrete action.
            return Normal.log_prob(self, value)
        starts = first_choices(self.source.action_space)
        groups = zip(self._groups(), value.long().reshape(-1, len(starts)).unbind(1), starts, strict=True)
        return th.stack([choice.log_chance(*group, taken - start) for group, taken, start in groups]).sum(0)

    def _choice_entropy(self) -> Tensor:
        probs = self.probs
        return -probs * probs.clamp(min=1e-30).log()


@register_kl(SignNormal, SignNormal)
def _binary_divergence(first: SignNormal, second: SignNormal) -> Tensor:
    return kl_divergence(Bernoulli(first.probs), Bernoulli(second.probs))


@register_kl(ArgmaxNormal, ArgmaxNormal)
def _choice_divergence(first: ArgmaxNormal, second: ArgmaxNormal) -> Tensor:
    return th.stack([kl_divergence(first[group], second[group]) for group in range(len(first))]).sum(0)


class CoherentDistribution(stock.Distribution):
    """The base of the coherent distributions. The policy sets the last layer's attributes, and each thread has a copy."""

    action_space: spaces.Space
    features: Tensor | None = None
    weight_log_std: Any = None
    log_std: Any = None
    #: Draws the next sample from the training noise process. It is cleared on use, and the collector sets it at each step.
    draw: Callable[[CoherentNormal], Tensor] | None = None

    @property
    def distribution(self) -> Any:
        return self._distribution

    @distribution.setter
    def distribution(self, given: Any) -> None:
        """Convert a plain torch distribution that user code assigns, so that it also gets the last layer's noise."""
        if type(given) is Normal:
            given = CoherentNormal(given.loc, given.scale.log(), self)
        elif type(given) is Bernoulli:
            given = SignNormal(given.logits, self.log_std, self)
        elif type(given) is Categorical:
            given = ArgmaxNormal(given.logits, self.log_std, self)
        elif type(given) is list and {*map(type, given)} == {Categorical}:
            given = ArgmaxNormal(th.cat([group.logits for group in given], dim=1), self.log_std, self)
        self._distribution = given

    def blank(self) -> "CoherentDistribution":
        """Return a copy without the state of the last batch."""
        blank = object.__new__(type(self))
        vars(blank).update(vars(self), features=None, draw=None, _distribution=None)
        return blank

    def __reduce__(self) -> tuple:
        """Pickle by the original class, because the class generated for a user's distribution cannot be imported by name."""
        return _new_distribution, (vars(type(self)).get("made_from", type(self)),), vars(self)


def _new_distribution(cls: type) -> CoherentDistribution:
    return object.__new__(coherent_class(cls))


class CoherentGaussian(CoherentDistribution, stock.DiagGaussianDistribution):
    def proba_distribution(self, mean_actions: Tensor, log_std: Tensor) -> Any:
        self.distribution = CoherentNormal(mean_actions, log_std, self)
        return self


class CoherentSquashedGaussian(stock.SquashedDiagGaussianDistribution, CoherentGaussian):
    pass


class _CoherentDiscrete(CoherentDistribution):
    def proba_distribution(self, action_logits: Tensor, log_std: Tensor | None = None) -> Any:
        gaussian = SignNormal if isinstance(self.action_space, spaces.MultiBinary) else ArgmaxNormal
        self.distribution = gaussian(action_logits, self.log_std if log_std is None else log_std, self)
        return self

    def sample(self) -> Tensor:
        return to_env_action(self.distribution.sample(), self.action_space)

    def mode(self) -> Tensor:
        return to_env_action(self.distribution.mean, self.action_space)

    def log_prob(self, actions: Tensor) -> Tensor:
        return _by_row(self.distribution.log_prob(actions))

    def entropy(self) -> Tensor:
        return _by_row(self.distribution.entropy())


def _by_row(values: Tensor) -> Tensor:
    return values.sum(1) if values.dim() > 1 else values


class CoherentCategorical(_CoherentDiscrete, stock.CategoricalDistribution):
    pass


class CoherentMultiCategorical(_CoherentDiscrete, stock.MultiCategoricalDistribution):
    pass


class CoherentBernoulli(_CoherentDiscrete, stock.BernoulliDistribution):
    pass


COHERENT_FORMS: dict[type, type[CoherentDistribution]] = {
    stock.SquashedDiagGaussianDistribution: CoherentSquashedGaussian,
    stock.DiagGaussianDistribution: CoherentGaussian,
    stock.CategoricalDistribution: CoherentCategorical,
    stock.MultiCategoricalDistribution: CoherentMultiCategorical,
    stock.BernoulliDistribution: CoherentBernoulli,
}


@functools.cache
def coherent_class(cls: type) -> type[CoherentDistribution]:
    """Return the coherent form of a distribution class. A user's subclass is its first base, so overrides still apply."""
    if issubclass(cls, CoherentDistribution):
        return cls
    for parent, coherent in COHERENT_FORMS.items():
        if issubclass(cls, parent):
            return coherent if cls is parent else type(cls.__name__, (cls, coherent), {"made_from": cls})
    raise ValueError(
        f"`action_dist` is a {cls.__name__}, but coherent noise needs a Gaussian to add to. "
        f"It must derive from one of {', '.join(parent.__name__ for parent in COHERENT_FORMS)}."
    )
