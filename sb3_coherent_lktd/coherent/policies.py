"""Actor-critic policies whose last layer drifts along a Markov chain."""

import contextlib
import inspect
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.distributions import DiagGaussianDistribution
from stable_baselines3.common.policies import ActorCriticPolicy, BaseModel
from stable_baselines3.common.torch_layers import (
    BaseFeaturesExtractor,
    CombinedExtractor,
    FlattenExtractor,
    NatureCNN,
)
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule
from torch import nn

from sb3_coherent_lktd.coherent.actions import gaussian_size, to_env_action
from sb3_coherent_lktd.coherent.buffers import Blocks
from sb3_coherent_lktd.coherent.chains import advance_state
from sb3_coherent_lktd.coherent.shortcuts import PlainNetworks
from sb3_coherent_lktd.common import checks
from sb3_coherent_lktd.common.plain_mlp import set_mode
from sb3_coherent_lktd.core import chain
from sb3_coherent_lktd.core.block import block_likelihood

#: The arguments that the algorithms pass on to the policy, and how each is read.
POLICY_ARGUMENTS: dict[str, checks.Reader[Any]] = {
    "beta": checks.fraction,
    "weight_std_init": checks.positive,
    "action_std_init": checks.positive,
    "learn_action_std": checks.flag,
    "learn_noise_features": checks.flag,
}

#: gSDE's policy arguments, and the values that leave it off.
SDE_DEFAULTS = {"use_sde": False, "squash_output": False, "use_expln": False, "full_std": True}

DEFAULT_BETA = 0.01
DEFAULT_ACTION_STD = 0.6
# The default weight noise, in units of the action noise. The size of the features varies with the task, the network
# and the stage of training, so a floor under the coherent share has to come from the bias, whose feature is always 1.
DEFAULT_BIAS_STD = 0.65
DEFAULT_WEIGHT_STD = 0.6  # over the square root of the number of features


def read_argument(name: str, value: Any, default: Any = None) -> Any:
    value = checks.optional(POLICY_ARGUMENTS[name])(name, value)
    return default if value is None else value


def refuse_sde(arguments: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
    for name, off in defaults.items():
        if arguments.get(name) not in (off, None):
            checks.refuse(name, arguments[name], f"{off}, because coherent exploration takes the place of gSDE")


def make_optimizer(policy: BaseModel, actor: nn.Module, learning_rate: float) -> th.optim.Optimizer:
    """The standard deviations are the last group, which the algorithms give its own learning rate."""
    noise = [actor.log_std, actor.weight_log_std]
    rest = [parameter for parameter in actor.parameters() if not any(parameter is std for std in noise)]
    arguments = {"lr": learning_rate, **policy.optimizer_kwargs}
    groups: list[dict[str, Any]] = [{"params": rest}, {"params": noise}]
    optimizer = policy.optimizer_class(groups, **arguments)
    for group in optimizer.param_groups:  # The same steps with fewer calls, as torch takes them on a GPU
        if group.get("foreach", False) is None and not (group.get("fused") or group.get("differentiable")):
            group["foreach"] = True
    if "weight_decay" in optimizer.param_groups[-1]:  # It would pull every standard deviation towards 1.
        optimizer.param_groups[-1]["weight_decay"] = 0.0
    return optimizer


def checked_actions(actions: np.ndarray) -> np.ndarray:
    if not np.isfinite(actions).all():
        raise ValueError("The action is not finite: the observation or the policy's weights hold a NaN or an infinity.")
    return actions


def resolve_log_std_init(action_std_init: float | None, log_std_init: Any) -> float:
    """Return the starting ``log_std`` from the two arguments that can set it."""
    log_std = checks.optional(checks.finite)("log_std_init", log_std_init)
    if log_std is None:
        return math.log(DEFAULT_ACTION_STD if action_std_init is None else action_std_init)
    if action_std_init is not None and not math.isclose(log_std, math.log(action_std_init), abs_tol=1e-6):
        raise ValueError(
            f"`action_std_init`={action_std_init} and `log_std_init`={log_std} set the same noise to two values. Give one."
        )
    return log_std


class CoherentActorCriticPolicy(ActorCriticPolicy):
    """Policy for :class:`CoherentPPO` and :class:`CoherentA2C`.

    It takes the arguments of SB3's ``ActorCriticPolicy``, less those of gSDE, and the keyword-only ones below.
    The algorithms describe them. ``None`` selects the default.
    """

    default_features_extractor: ClassVar[type[BaseFeaturesExtractor]] = FlattenExtractor

    action_dist: DiagGaussianDistribution
    log_std: nn.Parameter  # (actions,)
    weight_log_std: nn.Parameter  # (actions, features + 1), bias last
    _plain: PlainNetworks | None = None

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        lr_schedule: Schedule,
        *args: Any,
        beta: float | None = None,
        weight_std_init: float | None = None,
        action_std_init: float | None = None,
        learn_action_std: bool | None = None,
        learn_noise_features: bool | None = None,
        **kwargs: Any,
    ) -> None:
        kwargs = (
            inspect.signature(ActorCriticPolicy).bind(observation_space, action_space, lr_schedule, *args, **kwargs).arguments
        )
        kwargs.setdefault("features_extractor_class", self.default_features_extractor)
        refuse_sde(kwargs, SDE_DEFAULTS)
        self.beta: float = read_argument("beta", beta, DEFAULT_BETA)
        self.weight_std_init: float | None = read_argument("weight_std_init", weight_std_init)
        self.learn_noise_features: bool = read_argument("learn_noise_features", learn_noise_features, False)
        kwargs["log_std_init"] = resolve_log_std_init(
            read_argument("action_std_init", action_std_init), kwargs.get("log_std_init")
        )
        #: Answers the next ``forward`` alone. This is how the training chain reaches SB3's collection loop.
        self.next_forward: Callable[[PyTorchObs], tuple[th.Tensor, th.Tensor, th.Tensor]] | None = None
        super().__init__(**kwargs)
        self.learn_action_std = read_argument("learn_action_std", learn_action_std, True)

    @property
    def learn_action_std(self) -> bool:
        return self.log_std.requires_grad

    @learn_action_std.setter
    def learn_action_std(self, learn: bool) -> None:
        self.log_std.requires_grad_(learn)

    def _build(self, lr_schedule: Schedule) -> None:
        self.action_dist = DiagGaussianDistribution(gaussian_size(self.action_space))
        super()._build(lr_schedule)
        self.weight_log_std = nn.Parameter(self.initial_weight_log_std())
        self.optimizer = make_optimizer(self, self, lr_schedule(1))

    def initial_weight_log_std(self) -> th.Tensor:
        """Return the starting ``weight_log_std``. By default it follows the present action noise."""
        n_features = self.mlp_extractor.latent_dim_pi
        if self.weight_std_init is not None:
            return self.log_std.new_full((len(self.log_std), n_features + 1), math.log(self.weight_std_init))
        relative = [DEFAULT_WEIGHT_STD / math.sqrt(n_features)] * n_features + [DEFAULT_BIAS_STD]
        return self.log_std.detach()[:, None] + self.log_std.new_tensor(relative).log()

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | {
            "share_features_extractor": self.share_features_extractor,
            "beta": self.beta,
            "weight_std_init": self.weight_std_init,
            "learn_action_std": self.learn_action_std,
            "learn_noise_features": self.learn_noise_features,
        }

    def _actor_features(self, obs: PyTorchObs) -> th.Tensor:
        features = super(ActorCriticPolicy, self).extract_features(obs, self.pi_features_extractor)
        return self.mlp_extractor.forward_actor(features)

    def _features_and_values(self, obs: PyTorchObs) -> tuple[th.Tensor, th.Tensor]:
        features = self.extract_features(obs)
        if isinstance(features, tuple):
            actor, critic = self.mlp_extractor.forward_actor(features[0]), self.mlp_extractor.forward_critic(features[1])
        else:
            actor, critic = self.mlp_extractor(features)
        return actor, self.value_net(critic)

    def _noise_features(self, features: th.Tensor) -> th.Tensor:
        return features if self.learn_noise_features else features.detach()

    def _get_action_dist_from_latent(self, latent_pi: th.Tensor) -> DiagGaussianDistribution:
        """Return the Gaussian action's distribution when there is no history (eq. 8)."""
        coherent = chain.coherent_variance(self._noise_features(latent_pi), self.weight_log_std.exp())
        std = th.sqrt(coherent + th.exp(2 * self.log_std))
        # Validation branches on the data, which `torch.export`, and so ONNX, cannot follow.
        self.action_dist.distribution = th.distributions.Normal(self.action_net(latent_pi), std, validate_args=False)
        return self.action_dist

    def forward(self, obs: th.Tensor, deterministic: bool = False) -> tuple[th.Tensor, th.Tensor, th.Tensor]:
        """Return actions, values and log-probabilities.

        SB3's collection loop gets the training chain's actions, and NaN in place of their log-probabilities, which
        are computed when the rollout ends. Any other caller gets the distribution with no history.
        """
        if self.next_forward is not None:
            return self.next_forward(obs)
        features, values = self._features_and_values(obs)
        distribution = self._get_action_dist_from_latent(features)
        gaussian = distribution.get_actions(deterministic=deterministic)
        return to_env_action(gaussian, self.action_space), values, distribution.log_prob(gaussian)

    def networks(self, obs: PyTorchObs, critic_obs: PyTorchObs | None = None) -> tuple[th.Tensor, th.Tensor, th.Tensor]:
        """Return the last features, the mean actions and the values, the latter of other observations if there are any."""
        if plain := self._plain:
            return *plain.features_and_means(obs), plain.values(obs if critic_obs is None else critic_obs)
        if critic_obs is None:
            features, values = self._features_and_values(obs)
        else:
            features, values = self._actor_features(obs), self.predict_values(critic_obs)
        return features, self.action_net(features), values

    def predict_values(self, obs: PyTorchObs) -> th.Tensor:
        return self._plain.values(obs) if self._plain else super().predict_values(obs)

    def set_training_mode(self, mode: bool) -> None:
        set_mode(self, mode)

    @contextlib.contextmanager
    def shortcuts(self) -> Iterator[None]:
        """Skip the module calls of plain networks, for one rollout or one update."""
        vars(self)["_plain"] = PlainNetworks.of(self) if type(self) is CoherentActorCriticPolicy else None
        try:
            yield
        finally:
            vars(self)["_plain"] = None

    @property
    def is_plain(self) -> bool:
        return self._plain is not None

    def __getstate__(self) -> dict[str, Any]:
        """A copy that a callback makes takes no part in the rollout."""
        return vars(self) | {"_plain": None, "next_forward": None}

    def evaluate_actions(self, obs: PyTorchObs | Blocks, actions: th.Tensor) -> tuple[th.Tensor, th.Tensor, th.Tensor | None]:
        """Return the values, and the log-probabilities and entropies of the marginal given the history (eq. 19).

        :param obs: What the rollout buffer hands out. Plain observations have no history, and get eq. 8.
        :param actions: Used only with plain observations, since blocks hold their own Gaussian actions.
        """
        if not isinstance(obs, Blocks):
            self._check_no_history_is_usable()
            return super().evaluate_actions(obs, actions)
        features, means, values = self.networks(obs.observations, obs.critic_observations)
        is_padded = obs.rows.numel() > len(features)
        noise_features, means = (
            x[obs.rows] if is_padded else x.reshape(*obs.rows.shape, -1) for x in (self._noise_features(features), means)
        )
        results = block_likelihood(
            noise_features,
            obs.gaussian_actions - means,
            obs.restarts,
            self.weight_log_std,
            self.log_std,
            self.beta,
            obs.message_mean,
            obs.message_excess,
        )
        log_prob, entropy = (x.take(obs.steps) if is_padded else x.flatten() for x in results)
        return values, log_prob, entropy

    def _check_no_history_is_usable(self) -> None:
        if not isinstance(self.action_space, spaces.Box):
            raise ValueError(
                f"A coherent policy cannot evaluate a {type(self.action_space).__name__} action without the Gaussian "
                "action behind it. Train it with CoherentPPO or CoherentA2C, or convert the model with `to_plain()`."
            )
        if self.training:
            warnings.warn(
                "This coherent policy is being trained on steps without their history, so `beta` has no effect. "
                "Coherent exploration needs CoherentPPO or CoherentA2C.",
                stacklevel=3,
            )

    def _predict(self, observation: PyTorchObs, deterministic: bool = False) -> th.Tensor:
        features = self._actor_features(observation)
        gaussian = self.action_net(features) if deterministic else self._get_action_dist_from_latent(features).sample()
        return to_env_action(gaussian, self.action_space)

    def predict(
        self,
        observation: np.ndarray | dict[str, np.ndarray],
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """Return an action and the state of its noise. Training's own chain is left alone.

        :param state: What the last call returned, to keep the noise coherent. ``None`` starts a new chain.
        :param episode_start: (envs,), true where an episode starts, and with it a new chain.
        :param deterministic: Whether to act with no noise. ``state`` then comes back unchanged.
        """
        # SB3 also explains the mistake of passing the (observation, info) pair that `reset` returns.
        if deterministic or (isinstance(observation, tuple) and isinstance(observation[-1], dict)):
            return super().predict(observation, state, episode_start, deterministic)
        self.set_training_mode(False)
        obs, vectorized = self.obs_to_tensor(observation)
        with th.no_grad():
            features, weight_std = self._actor_features(obs), self.weight_log_std.exp()
            noise = advance_state(state, episode_start, self.beta, len(features), weight_std)
            gaussian = self.action_net(features) + chain.action_noise(features, noise, weight_std, self.log_std.exp())
        checked_actions(gaussian.cpu().numpy())
        actions = to_env_action(gaussian, self.action_space).cpu().numpy()
        if isinstance(self.action_space, spaces.Box):
            actions = np.clip(actions, self.action_space.low, self.action_space.high)
        return actions if vectorized else actions.squeeze(axis=0), (noise.cpu().numpy(),)


class CoherentActorCriticCnnPolicy(CoherentActorCriticPolicy):
    """:class:`CoherentActorCriticPolicy` for image observations."""

    default_features_extractor = NatureCNN


class CoherentMultiInputActorCriticPolicy(CoherentActorCriticPolicy):
    """:class:`CoherentActorCriticPolicy` for Dict observations."""

    default_features_extractor = CombinedExtractor
