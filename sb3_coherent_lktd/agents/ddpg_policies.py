"""The policies of :class:`CoherentDDPG`. Saved models refer to these classes by module path."""

import functools
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch as th
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.td3.policies import CnnPolicy, MultiInputPolicy, TD3Policy

from sb3_coherent_lktd.agents.actor import ActorLearner, AveragedActor, exploring
from sb3_coherent_lktd.agents.continuous_critic import EnsembleCritic
from sb3_coherent_lktd.agents.exploration import next_noise, noisy_actions
from sb3_coherent_lktd.agents.policies import LearnerPolicy
from sb3_coherent_lktd.common import checks, replay
from sb3_coherent_lktd.common.calls import holding
from sb3_coherent_lktd.common.settings import setting
from sb3_coherent_lktd.critic.config import ActorCriticConfig
from sb3_coherent_lktd.critic.settings import MemberSettings


@dataclass
class DDPGSettings(MemberSettings):
    """See :class:`CoherentDDPG`."""

    n_chains: int = setting(4, MemberSettings.readers()["n_chains"])
    beta: float = setting(0.1, checks.fraction)
    prior_scale: float = setting(0.3, checks.non_negative)


class CoherentDDPGPolicy(LearnerPolicy, TD3Policy):
    """TD3's ``MlpPolicy`` with an ensemble of critics. ``actor`` and ``critic`` are moving averages, with one extractor."""

    actor: AveragedActor
    critic: EnsembleCritic  # type: ignore[assignment]
    config: ClassVar[ActorCriticConfig] = ActorCriticConfig()
    settings_class = DDPGSettings
    actor_learner_class: ClassVar[type[ActorLearner]] = ActorLearner

    @property
    def ensemble(self) -> EnsembleCritic:
        return self.critic

    def make_actor(self, features_extractor: BaseFeaturesExtractor | None = None) -> AveragedActor:
        return AveragedActor(**self._update_features_extractor(self.actor_kwargs, features_extractor)).to(self.device)

    def make_critic(self, features_extractor: BaseFeaturesExtractor | None = None) -> EnsembleCritic:  # type: ignore[override]
        arguments = self._update_features_extractor(self.critic_kwargs, features_extractor)
        return EnsembleCritic(**arguments, settings=self.settings, config=self.config).to(self.device)

    def _build(self, lr_schedule: Schedule) -> None:
        self.critic = self.critic_target = self.make_critic()  # type: ignore[assignment]
        self.actor = self.actor_target = self.make_actor(self.critic.features_extractor)
        for name, network, cls in ("make_critic", self.critic, EnsembleCritic), ("make_actor", self.actor, AveragedActor):
            if type(network).forward is not cls.forward:
                allowed = f"keep {cls.__name__}'s `forward`. Use an extractor or `_predict` in place of another"
                raise ValueError(f"`{name}` must {allowed}, as the Kalman step does not go through {type(network).__name__}.")
        self.actor.units = self.critic.units
        self._build_learner(self.make_critic(), lr_schedule)
        self.actor.optimizer = self.critic.optimizer = self.optimizer
        self.actor_learner = self.actor_learner_class(
            self.make_actor(self.critic.features_extractor).mu, self.actor, self.config
        )
        # Only a log needs this network, so its first weights must not shift the random stream of an online run.
        with th.random.fork_rng(devices=[]):
            #: A clone of a log's behaviour
            self.behaviour = self.make_actor(self.critic.features_extractor).mu
        self.actor.register_load_state_dict_post_hook(self.actor_learner.restart)

    def noise_shape(self, size: int) -> tuple[int, int, int]:
        _, outputs, inputs = self.actor.mu.layers()[-1][0].shape
        return size, outputs, inputs + 1

    def predict(
        self,
        observation: np.ndarray | dict[str, np.ndarray],
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool | None = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """Return the actor's actions. With ``deterministic=False`` they have calm noise, which ``state`` carries."""
        explore = exploring.get()  # During training `_sample_action` has made this choice.
        if deterministic is None or deterministic:
            explore = None if deterministic else explore
        elif explore is None and not isinstance(observation, tuple):
            shape = self.noise_shape(replay.length(self.obs_to_tensor(observation)[0]))
            if state is not None and np.shape(state[0]) != shape:
                checks.refuse("state", np.shape(state[0]), f"what `predict` returned for {shape[0]} observations")
            noise = (th.randn(shape) if state is None else th.as_tensor(state[0], dtype=th.float32)).to(self.device)
            calm = np.zeros(shape[0], bool)
            noise = next_noise(
                noise, self.settings.beta, calm if episode_start is None else np.logical_or(calm, episode_start), calm
            )
            state = (noise.cpu().numpy(),)
            explore = functools.partial(noisy_actions, self.actor.mu, noise, calm, self.config.calm_noise, self.config)
        with holding(exploring, explore):
            return super().predict(observation, state, episode_start, deterministic is not False)

    def plain_arguments(self) -> dict[str, Any]:
        """Return the ``policy_kwargs`` of the stock policy that holds this one's networks."""
        kept = "net_arch", "features_extractor_class", "features_extractor_kwargs", "normalize_images"
        changed = {"activation_fn": self.actor.mu.plain_activation(), "n_critics": self.settings.n_chains}
        return {name: getattr(self, name) for name in kept} | changed


class CoherentDDPGCnnPolicy(CoherentDDPGPolicy, CnnPolicy):
    """TD3's ``CnnPolicy`` with an ensemble of critics. They and the actor share the convolutions."""


class CoherentDDPGMultiInputPolicy(CoherentDDPGPolicy, MultiInputPolicy):
    """TD3's ``MultiInputPolicy`` with an ensemble of critics."""
