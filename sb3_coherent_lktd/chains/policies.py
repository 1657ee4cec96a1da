"""The policies of :class:`CoherentDQN`. Saved models refer to these classes by module path."""

from typing import Any, ClassVar

import numpy as np
import torch as th
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.dqn.policies import CnnPolicy, DQNPolicy, MultiInputPolicy

from sb3_coherent_lktd.chains.learner import Learner
from sb3_coherent_lktd.chains.network import ChainNetwork, Following, followed, following
from sb3_coherent_lktd.chains.settings import ChainSettings
from sb3_coherent_lktd.common import checks, replay
from sb3_coherent_lktd.common.masks import masking


class CoherentDQNPolicy(DQNPolicy):
    """DQN's ``MlpPolicy`` with several chains. ``q_net`` is their moving average, and is ``q_net_target`` as well.

    The optimizer is for the features extractor, if that has weights.
    """

    q_net: ChainNetwork
    learner_class: ClassVar[type[Learner]] = Learner

    def __init__(self, *args: Any, settings: ChainSettings | None = None, **kwargs: Any) -> None:
        self.settings = settings or ChainSettings()
        super().__init__(*args, **kwargs)

    def make_q_net(self) -> ChainNetwork:
        return ChainNetwork(**self._update_features_extractor(self.net_args), settings=self.settings).to(self.device)

    def _build(self, lr_schedule: Schedule) -> None:
        self.q_net = self.q_net_target = self.make_q_net()
        if type(self.q_net).forward is not ChainNetwork.forward:
            allowed = "keep ChainNetwork's `forward`. Use an extractor, action masks or `_predict` in place of another"
            raise ValueError(f"`make_q_net` must {allowed}, as the chains do not learn through {type(self.q_net).__name__}.")
        self.q_net.set_training_mode(False)
        self.learner = self.learner_class(self.make_q_net(), self.q_net)
        parameters = self.learner.moving.parameters()
        self.optimizer = self.optimizer_class(parameters, lr=lr_schedule(1), **self.optimizer_kwargs)  # type: ignore[call-arg]
        self.optimizer.register_step_pre_hook(self._refuse_gradients)

    def _refuse_gradients(self, *_: Any) -> None:
        if self.q_net.q_net.layers()[0][0].grad is not None:
            raise ValueError(
                "A `train` of its own cannot descend on `q_net`, which is an average of chains. Use CoherentDQN's `train`, "
                "and override `_sample_batch` to change what it learns from."
            )

    def set_training_mode(self, mode: bool) -> None:
        extractor = self.learner.moving.features_extractor
        assert extractor is not None
        extractor.train(mode)
        self.training = mode

    def next_chains(self, chains: np.ndarray | None, episode_start: Any, size: int) -> np.ndarray:
        """Move each of some environments to another chain with the chance β, and to any at the start of an episode."""
        count = self.settings.n_chains
        if chains is None:
            return np.random.randint(count, size=size)
        if np.size(chains) != size:
            checks.refuse("state", chains, f"what `predict` returned for {size} observations")
        chains = np.ravel(chains)
        if self.settings.beta:
            chains = (
                chains + (np.random.random_sample(size) < self.settings.beta) * np.random.randint(1, count, size)
            ) % count
        return np.where(episode_start, np.random.randint(count, size=size), chains) if np.any(episode_start) else chains

    def predict(
        self,
        observation: np.ndarray | dict[str, np.ndarray],
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """Act greedily on the mean of the chains, or else on the chain that ``state`` holds for each observation."""
        choice = None if deterministic else followed.get()  # A model that collects has chosen already.
        if choice is None and not deterministic and not isinstance(observation, tuple):
            size = replay.length(self.obs_to_tensor(observation)[0])
            state = (self.next_chains(None if state is None else state[0], episode_start, size),)
            choice = Following(th.as_tensor(state[0], dtype=th.long, device=self.device))
        with following(choice), masking(self.q_net, action_masks):
            return super().predict(observation, state, episode_start, deterministic)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | {"settings": self.settings}


class CoherentDQNCnnPolicy(CoherentDQNPolicy, CnnPolicy):
    """DQN's ``CnnPolicy`` with several chains, which share the convolutions."""


class CoherentDQNMultiInputPolicy(CoherentDQNPolicy, MultiInputPolicy):
    """DQN's ``MultiInputPolicy`` with several chains."""
