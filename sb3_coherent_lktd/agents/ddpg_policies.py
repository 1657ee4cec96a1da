"""The policies of :class:`CoherentDDPG`. Saved models refer to these classes by module path."""

import functools
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch as th
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule
from stable_baselines3.td3.policies import CnnPolicy, MultiInputPolicy, TD3Policy

from sb3_coherent_lktd.agents.actor import ActorLearner, AveragedActor, exploring
from sb3_coherent_lktd.agents.anchor import Anchor
from sb3_coherent_lktd.agents.config import DDPGConfig
from sb3_coherent_lktd.agents.continuous_critic import EnsembleCritic
from sb3_coherent_lktd.agents.exploration import next_noise, noisy_actions
from sb3_coherent_lktd.agents.heads import allowed_options
from sb3_coherent_lktd.agents.perceptrons import Perceptrons
from sb3_coherent_lktd.agents.policies import LearnerPolicy
from sb3_coherent_lktd.agents.settings import MemberSettings
from sb3_coherent_lktd.common import checks, replay
from sb3_coherent_lktd.common.calls import holding, keeping_rng
from sb3_coherent_lktd.common.settings import setting


@dataclass
class DDPGSettings(MemberSettings):
    """See :class:`CoherentDDPG`."""

    n_chains: int = setting(4, MemberSettings.readers()["n_chains"])
    beta: float = setting(0.1, checks.fraction)
    prior_scale: float = setting(0.0, checks.non_negative)


class CoherentDDPGPolicy(LearnerPolicy, TD3Policy):
    """TD3's ``MlpPolicy`` with an ensemble of critics.

    ``actor`` and ``critic`` are moving averages of the trained weights, and share one features extractor.
    """

    actor: AveragedActor
    critic: EnsembleCritic  # type: ignore[assignment]
    config: DDPGConfig
    config_class, settings_class = DDPGConfig, DDPGSettings
    actor_learner_class: ClassVar[type[ActorLearner]] = ActorLearner
    #: The variety of the actions in the latest dataset, from 0 to 1 (see ``safe_actor.variety``). ``learn_offline`` measures
    #: it each time that it fits the behaviour model.
    log_variety = 1.0

    @property
    def ensemble(self) -> EnsembleCritic:
        return self.critic

    def make_actor(self, features_extractor: BaseFeaturesExtractor | None = None) -> AveragedActor:
        return AveragedActor(**self._update_features_extractor(self.actor_kwargs, features_extractor)).to(self.device)

    def make_critic(self, features_extractor: BaseFeaturesExtractor | None = None) -> EnsembleCritic:  # type: ignore[override]
        arguments = self._update_features_extractor(self.critic_kwargs, features_extractor)
        return EnsembleCritic(**arguments, settings=self.settings, config=self.config).to(self.device)

    def _build(self, lr_schedule: Schedule) -> None:
        if self.codec:
            self.actor_kwargs["task_action_space"] = self.task_action_space
        self.critic = self.critic_target = self.make_critic()  # type: ignore[assignment]
        self.actor = self.actor_target = self.make_actor(self.critic.features_extractor)
        for name, network, cls in ("make_critic", self.critic, EnsembleCritic), ("make_actor", self.actor, AveragedActor):
            if type(network).forward is not cls.forward:
                allowed = f"keep {cls.__name__}'s `forward`. Use an extractor or `_predict` in place of another"
                raise ValueError(f"`{name}` must {allowed}, as the Kalman step does not go through {type(network).__name__}.")
        self.actor.normalizer = self.critic.normalizer
        self._build_learner(self.make_critic(), lr_schedule)
        self.actor.optimizer = self.critic.optimizer = self.optimizer
        self.actor_learner = self.actor_learner_class(self._make_actor_network(), self.actor, self.config)
        self.actor.register_load_state_dict_post_hook(self.actor_learner.restart)
        #: A model of a dataset's behaviour policy. It is ``None`` until the model is given a dataset.
        self.behaviour: Perceptrons | None = None
        self.register_load_state_dict_pre_hook(_expect_behaviour)
        self.register_load_state_dict_post_hook(_match_anchor)

    def _make_actor_network(self) -> Perceptrons:
        return self.make_actor(self.critic.features_extractor).network

    def ensure_behaviour(self) -> Perceptrons:
        if self.behaviour is None:
            with keeping_rng(self.device), th.inference_mode(False):
                self.behaviour = self._make_actor_network()
        return self.behaviour

    def set_anchor(self) -> None:
        """Anchor the trust region at the current actor, which from now on stands for the teacher."""
        self.actor_learner.restart(self.actor)
        self.actor_learner.anchor = Anchor(self.actor.network, self.config)

    def noise_shape(self, size: int) -> tuple[int, int, int]:
        return size, len(self.actor.head.places), self.actor.network.layers()[-1][0].shape[2] + 1

    def predict(
        self,
        observation: np.ndarray | dict[str, np.ndarray],
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool | None = None,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """Return the actor's actions. With ``deterministic=False`` they have a calm episode's noise, carried in ``state``."""
        explore = exploring.get()  # During training, `_sample_action` has already set the noise.
        if deterministic is None or deterministic:
            explore = None if deterministic else explore
        elif explore is None and not isinstance(observation, tuple):
            shape = self.noise_shape(replay.length(self.obs_to_tensor(observation)[0]))
            if state is not None and np.shape(state[0]) != shape:
                checks.refuse("state", np.shape(state[0]), f"what `predict` returned for {shape[0]} observations")
            noise, calm = np.random.standard_normal(shape) if state is None else np.asarray(state[0]), np.zeros(shape[0], bool)
            restarts = calm if episode_start is None else np.logical_or(calm, episode_start)
            state = (noise := next_noise(noise, self.settings.beta, restarts, calm),)
            actor, config = self.actor, self.config
            explore = functools.partial(noisy_actions, actor.network, actor.head, noise, calm, config.calm_noise, config)
        if action_masks is not None and not self.actor.head.sizes:
            checks.refuse("action_masks", action_masks, "None, since the action has no choices")
        with holding(exploring, explore), holding(allowed_options, action_masks):
            actions, state = super().predict(observation, state, episode_start, deterministic is not False)
        return self.task_actions(actions), state

    def own_actions(self, observations: PyTorchObs, masks: th.Tensor | None) -> th.Tensor:
        """Return the deterministic (n, dimensions) actions, in the replay buffer's format."""
        with holding(allowed_options, None if masks is None else masks.cpu().numpy()):
            return self._predict(observations, True).flatten(1)

    def plain_arguments(self) -> dict[str, Any]:
        """Return the ``policy_kwargs`` of a stock TD3 policy into which this one's weights can be copied."""
        kept = "net_arch", "features_extractor_class", "features_extractor_kwargs", "normalize_images"
        changed = {"activation_fn": self.actor.network.plain_activation(), "n_critics": self.settings.n_chains}
        return {name: getattr(self, name) for name in kept} | changed


def _expect_behaviour(policy: CoherentDDPGPolicy, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Before a state dict is loaded, create or remove the policy's behaviour model to match it."""
    policy.behaviour = policy.ensure_behaviour() if f"{prefix}behaviour.weight0" in state else None


def _match_anchor(policy: CoherentDDPGPolicy, _: Any) -> None:
    """After a state dict is loaded, make sure that there is an anchor during a takeover, and only then."""
    if policy.trust is None:
        policy.actor_learner.anchor = None
    elif policy.actor_learner.anchor is None:
        policy.set_anchor()


class CoherentDDPGCnnPolicy(CoherentDDPGPolicy, CnnPolicy):
    """TD3's ``CnnPolicy`` with an ensemble of critics. They and the actor share the convolutions."""


class CoherentDDPGMultiInputPolicy(CoherentDDPGPolicy, MultiInputPolicy):
    """TD3's ``MultiInputPolicy`` with an ensemble of critics."""
