"""Actor-critic policies with temporally correlated noise on the weights of their last layer."""

import contextlib
import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common.distributions import Distribution, SquashedDiagGaussianDistribution
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import CombinedExtractor, MlpExtractor, NatureCNN
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule
from torch import Tensor, nn

from sb3_coherent_lktd.coherent.actions import gaussian_size
from sb3_coherent_lktd.coherent.blocks import Blocks, history_of
from sb3_coherent_lktd.coherent.distributions import COHERENT_FORMS, CoherentNormal
from sb3_coherent_lktd.coherent.layer import CoherentLayer, CoherentPolicy, Draw
from sb3_coherent_lktd.coherent.optimizers import make_optimizer
from sb3_coherent_lktd.coherent.overrides import enclose, overridden
from sb3_coherent_lktd.coherent.settings import NoiseSettings
from sb3_coherent_lktd.coherent.shortcut import Shortcut
from sb3_coherent_lktd.common import checks
from sb3_coherent_lktd.common.calls import hooked

#: gSDE's policy arguments, and the values that leave it off.
SDE_DEFAULTS = {"use_sde": False, "use_expln": False, "full_std": True}

#: Together with the default weight noise, this gives a standard deviation of about 1, which is where the stock classes start.
DEFAULT_ACTION_STD = 0.8
# These set the default weight noise, relative to the action noise. The scale of the features varies with the task, the network
# and the stage of training. So only the bias, whose feature is always 1, can guarantee that a minimum share of the noise is
# temporally correlated.
DEFAULT_BIAS_STD = 0.65
DEFAULT_WEIGHT_STD = 0.6  # This is divided by the square root of the number of features.

Evaluation = tuple[Tensor, Tensor, Tensor | None]


@functools.lru_cache(maxsize=4)
@th.inference_mode(False)
def _not_numbers(size: int, device: th.device) -> Tensor:
    return th.full((size,), math.nan, device=device)


def resolve_log_std_init(settings: NoiseSettings, log_std_init: Any) -> float:
    """Return the starting ``log_std`` from the two arguments that can set it.

    ``log_std_init`` comes from a config for the stock class, where it sets the total noise. With the default weight noise, the
    action noise is therefore reduced so that the total stays about the same. Otherwise the config would explore with a fifth
    more noise than it was tuned for.
    """
    action_std, log_std = settings.action_std_init, checks.optional(checks.finite)("log_std_init", log_std_init)
    if log_std is None:
        return math.log(action_std or DEFAULT_ACTION_STD)
    if action_std is None:
        return log_std + math.log(DEFAULT_ACTION_STD) if settings.weight_std_init is None else log_std
    if not math.isclose(log_std, math.log(action_std), abs_tol=1e-6):
        raise ValueError(f"`action_std_init`={action_std} and `log_std_init`={log_std} both set the action noise. Give one.")
    return log_std


class CoherentActorCriticPolicy(CoherentPolicy, CoherentLayer, ActorCriticPolicy):  # type: ignore[misc]
    """Policy for :class:`CoherentPPO` and :class:`CoherentA2C`.

    It takes the arguments of SB3's ``ActorCriticPolicy``, except those of gSDE, and the first six that the algorithms add.
    SB3's own methods compute the mean, and the action distribution adds the noise.
    """

    trained_by = "CoherentPPO or CoherentA2C"
    acting_methods = ("forward", "evaluate_actions", "get_distribution", "_predict", "_get_action_dist_from_latent")
    remedy = (
        "Pass the actor's features to `_get_action_dist_from_latent` or `action_net`, give any mean or logits to "
        "`self.action_dist.proba_distribution`, and take samples and log-probabilities from what that returns."
    )

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._take_settings(kwargs, learn_action_std=True, learn_noise_features=False)
        kwargs = self._stock_arguments(ActorCriticPolicy, args, kwargs, SDE_DEFAULTS)
        self._squashes = bool(kwargs.pop("squash_output", False))
        self._given_log_std = kwargs.get("log_std_init")
        kwargs["log_std_init"] = self._initial_log_std()
        super().__init__(**kwargs)
        if not hasattr(self, "weight_log_std"):  # A subclass has a `_build` of its own.
            self.optimizer.add_param_group({"params": self._add_noise()})
        self.learn_action_std = bool(self.noise_settings.learn_action_std)

        for name in ("forward", "get_distribution", "_predict"):
            enclose(self, name, self._noting_head)
        enclose(self, "evaluate_actions", self._evaluate)
        enclose(self, "_get_action_dist_from_latent", self._noting_latent)
        parts = ["evaluate_actions", "extract_features", "get_distribution", "predict_values"]
        self._has_stock_parts = not overridden(self, parts)

    @property
    def squash_output(self) -> bool:
        return self._squashes or super().squash_output

    def _build(self, lr_schedule: Schedule) -> None:
        if self._squashes:
            self.action_dist = SquashedDiagGaussianDistribution(gaussian_size(self.action_space))
        super()._build(lr_schedule)
        self._add_noise()
        self.optimizer = make_optimizer(self, self, lr_schedule(1))

    def _add_noise(self) -> list[Tensor]:
        """Create and return the noise parameters that SB3 has not. It creates ``log_std`` only for a Box action space."""
        added = []
        if not hasattr(self, "log_std"):
            self.log_std = nn.Parameter(th.full((gaussian_size(self.action_space),), self.log_std_init))
            added.append(self.log_std)
        self.weight_log_std = nn.Parameter(self.initial_weight_log_std())
        return [*added, self.weight_log_std]

    def initial_weight_log_std(self) -> Tensor:
        """Return the starting ``weight_log_std``. By default the weight noise is proportional to the current action noise."""
        n_features = self.count_features()
        if self.weight_std_init is not None:
            return self.log_std.new_full((len(self.log_std), n_features + 1), math.log(self.weight_std_init))
        relative = self.log_std.new_tensor([DEFAULT_WEIGHT_STD / math.sqrt(n_features)] * n_features + [DEFAULT_BIAS_STD])
        return self.log_std.detach()[:, None] + relative.log()

    def _initial_log_std(self) -> float:
        return resolve_log_std_init(self.noise_settings, self._given_log_std)

    def count_features(self) -> int:
        return self.mlp_extractor.latent_dim_pi

    @th.no_grad()
    def reset_stds(self) -> None:
        self.log_std_init = self._initial_log_std()
        self.log_std.fill_(self.log_std_init)
        self.weight_log_std.data = self.initial_weight_log_std()

    def count_stock_parameters(self) -> int:
        return len([*self.parameters()]) - (1 if isinstance(self.action_space, spaces.Box) else 2)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        # `log_std_init` is by now that of the action noise alone, and `action_std_init` beside it says so.
        own = {"squash_output": self._squashes, "action_std_init": math.exp(self.log_std_init)}
        return super()._get_constructor_parameters() | own

    @contextlib.contextmanager
    def _offering(self, draw: Draw) -> Iterator[None]:
        def sample(normal: CoherentNormal) -> Tensor:
            if normal.features is None:
                return normal.rsample()
            return normal.loc + draw(normal.loc, normal.features, normal.weight_log_std.exp(), normal.log_std.exp())

        pending, self.action_dist.draw = self.action_dist.draw, sample
        try:
            yield
        finally:
            self.action_dist.draw = pending

    def find_fault(self, observations: Any) -> str | None:
        obs = self.obs_to_tensor(observations)[0]
        with self.noting_means() as means:
            actions, *_ = self(obs)
        if not means:
            return "the action is not sampled from `action_dist`"
        if actions.numel() != len(actions) * math.prod(self.action_space.shape or ()):
            return "the action is the Gaussian behind a choice, and not `action_dist.sample()`"
        mean = self.weight_log_std.new_zeros(len(actions), *self.weight_log_std.shape)
        blocks = Blocks(len(mean), means[0], mean.new_ones(len(mean), 1, dtype=th.bool), (mean, th.diag_embed(mean)))
        self.evaluate_actions(obs, blocks.attach(actions))
        return None if blocks.was_used else "the log-probability does not come from `action_dist`"

    def _note(self, features: Tensor) -> None:
        """Give the distribution the last layer's input features and the noise parameters."""
        if features.shape[-1] + 1 == self.weight_log_std.shape[1]:
            distribution = self.action_dist
            distribution.features = features if self.learn_noise_features else features.detach()
            distribution.weight_log_std, distribution.log_std = self.weight_log_std, self.log_std

    def _noting_latent(self, method: Callable[..., Any], latent_pi: Tensor, *args: Any, **kwargs: Any) -> Any:
        self._note(latent_pi)
        return method(latent_pi, *args, **kwargs)

    def _noting_head(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call a user's method with a hook on ``action_net``, since it may bypass ``_get_action_dist_from_latent``."""
        with hooked([self.action_net] if hasattr(self, "action_net") else [], lambda _, inputs, __: self._note(inputs[0])):
            return method(*args, **kwargs)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Use the :class:`Shortcut` for one rollout or update, unless a user's class or modules might behave differently."""
        thread = self._thread
        is_stock = type(self) is CoherentActorCriticPolicy and type(self.action_dist) in COHERENT_FORMS.values()
        if is_stock and not (thread.shortcut and thread.shortcut.holds):
            thread.shortcut = Shortcut.of(self)
        try:
            thread.takes_shortcut = is_stock and self.is_adopted and bool(thread.shortcut and not thread.shortcut.is_patched)
            yield
        finally:
            thread.takes_shortcut, self.action_dist.draw = False, None

    def _shortcut(self) -> Shortcut | None:
        thread = self._thread
        return thread.shortcut if thread.takes_shortcut and thread.shortcut and thread.shortcut.holds else None

    def _distribution_by(self, shortcut: Shortcut, obs: PyTorchObs) -> Distribution:
        features, mean = shortcut.actor(obs)
        self._note(features)
        return self.action_dist.proba_distribution(mean, self.log_std)

    def parameters(self, recurse: bool = True) -> Iterator[nn.Parameter]:
        return shortcut.parameters() if recurse and (shortcut := self._shortcut()) else super().parameters(recurse)

    def set_training_mode(self, mode: bool) -> None:
        if shortcut := self._shortcut():
            shortcut.set_training_mode(mode)
        else:
            super().set_training_mode(mode)

    def forward(self, obs: Tensor, deterministic: bool = False) -> tuple[Tensor, Tensor, Tensor]:
        if deterministic or not ((shortcut := self._shortcut()) and self.action_dist.draw):
            return super().forward(obs, deterministic)
        values, actions = shortcut.critic(obs)[1], self._distribution_by(shortcut, obs).sample()
        if actions.shape[1:] != (shape := self.action_space.shape or ()):
            actions = actions.reshape(-1, *shape)
        # The log-probabilities are placeholders. The real values are computed when the rollout ends.
        return actions, values, _not_numbers(len(values), values.device)

    def predict_values(self, obs: PyTorchObs) -> Tensor:
        return shortcut.critic(obs)[1] if (shortcut := self._shortcut()) else super().predict_values(obs)

    def _get_action_dist_from_latent(self, latent_pi: Tensor) -> Distribution:
        return self._noting_latent(super()._get_action_dist_from_latent, latent_pi)

    def evaluate_actions(self, obs: PyTorchObs, actions: Tensor) -> Evaluation:
        """Return the values, and the actions' log-probabilities and entropies.

        Actions from the rollout buffer carry their history, and are scored by eq. 19. Any others are scored by eq. 8.
        """
        blocks = history_of(actions)
        if blocks is None and self.training:
            self._warn_of_no_history()
        if blocks is not None and (shortcut := self._shortcut()):
            distribution, critic_obs = self._distribution_by(shortcut, obs), obs if blocks.critic is None else blocks.critic[0]
            return shortcut.critic(critic_obs)[1], distribution.log_prob(actions), distribution.entropy()
        if blocks is None or blocks.critic is None:
            return super().evaluate_actions(obs, actions)
        if not (self._has_stock_parts and type(self.mlp_extractor) is MlpExtractor):
            return self._evaluate(super().evaluate_actions, obs, actions)
        distribution = self.get_distribution(obs)
        return self.predict_values(blocks.critic[0]), distribution.log_prob(actions), distribution.entropy()

    def _evaluate(self, method: Callable[..., Evaluation], obs: PyTorchObs, actions: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Call an ``evaluate_actions`` on the critic's steps, if it has its own, for the values, and then on the actor's."""
        blocks = history_of(actions)
        if blocks is None or blocks.critic is None:
            return self._noting_head(method, obs, actions, *args, **kwargs)
        critic_obs, critic_actions, history = blocks.critic
        values, *_ = self._noting_head(method, critic_obs, history.attach(critic_actions), *args, **kwargs)
        _, *rest = self._noting_head(method, obs, dataclasses.replace(blocks, critic=None).attach(actions), *args, **kwargs)
        return values, *rest

    def _meet_stock_algorithm(self) -> None:
        if not isinstance(self.action_space, spaces.Box):
            raise ValueError(
                f"A stock algorithm loses the Gaussian action behind a {type(self.action_space).__name__} one. "
                "Train it with CoherentPPO or CoherentA2C, or convert the model with `to_plain()`."
            )
        super()._meet_stock_algorithm()

    def _warn_of_no_history(self) -> None:
        warnings.warn(
            "This coherent policy is being trained on steps without their history, so `beta` has no effect. "
            "Coherent exploration needs CoherentPPO or CoherentA2C.",
            stacklevel=3,
        )


class CoherentActorCriticCnnPolicy(CoherentActorCriticPolicy):
    """:class:`CoherentActorCriticPolicy` for image observations."""

    default_features_extractor = NatureCNN


class CoherentMultiInputActorCriticPolicy(CoherentActorCriticPolicy):
    """:class:`CoherentActorCriticPolicy` for Dict observations."""

    default_features_extractor = CombinedExtractor
