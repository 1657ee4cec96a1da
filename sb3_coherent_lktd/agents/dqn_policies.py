"""The policies of :class:`CoherentDQN`. Saved models refer to these classes by module path."""

from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.dqn.policies import CnnPolicy, DQNPolicy, MultiInputPolicy

from sb3_coherent_lktd.agents.config import DQNConfig
from sb3_coherent_lktd.agents.policies import LearnerPolicy
from sb3_coherent_lktd.agents.q_network import EnsembleQNetwork, Following, followed
from sb3_coherent_lktd.common import checks, migrations, replay
from sb3_coherent_lktd.common.calls import holding
from sb3_coherent_lktd.common.masks import masking


class CoherentDQNPolicy(LearnerPolicy, DQNPolicy):
    """DQN's ``MlpPolicy`` with an ensemble. ``q_net`` is the members' moving average, and is ``q_net_target`` as well."""

    q_net: EnsembleQNetwork
    config: DQNConfig
    config_class = DQNConfig

    @property
    def ensemble(self) -> EnsembleQNetwork:
        return self.q_net

    def make_q_net(self) -> EnsembleQNetwork:
        arguments = self._update_features_extractor(self.net_args)
        return EnsembleQNetwork(**arguments, settings=self.settings, config=self.config).to(self.device)

    def _build(self, lr_schedule: Schedule) -> None:
        self.q_net = self.q_net_target = self.make_q_net()
        if type(self.q_net).forward is not EnsembleQNetwork.forward:
            allowed = "keep EnsembleQNetwork's `forward`. Use an extractor, action masks or `_predict` in place of another"
            raise ValueError(f"`make_q_net` must {allowed}, as the members do not learn through {type(self.q_net).__name__}.")
        self._build_learner(self.make_q_net(), lr_schedule)
        self.register_load_state_dict_pre_hook(migrations.update_dqn_policy_state)

    def next_members(self, members: np.ndarray | None, episode_start: Any, size: int) -> np.ndarray:
        """Return the member that each of ``size`` environments follows next.

        Each changes to another member with probability β, and draws a member uniformly at the start of an episode.
        """
        count = self.settings.n_chains
        if members is None:
            return np.random.randint(count, size=size)
        if np.size(members) != size:
            checks.refuse("state", members, f"what `predict` returned for {size} observations")
        members = np.ravel(members)
        if self.settings.beta:
            members = (
                members + (np.random.random_sample(size) < self.settings.beta) * np.random.randint(1, count, size)
            ) % count
        return np.where(episode_start, np.random.randint(count, size=size), members) if np.any(episode_start) else members

    def predict(
        self,
        observation: np.ndarray | dict[str, np.ndarray],
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """Act greedily on the members' mean if ``deterministic``, and otherwise on one member for each observation.

        ``state`` carries those members from one call to the next. A model that has learned only from a dataset always acts by
        the safe policy.
        """
        deterministic = deterministic or self.q_net.is_advising
        choice = None if deterministic else followed.get()  # During training, `_sample_action` has chosen the members.
        if choice is None and not deterministic and not isinstance(observation, tuple):
            size = replay.length(self.obs_to_tensor(observation)[0])
            state = (self.next_members(None if state is None else state[0], episode_start, size),)
            choice = Following(th.as_tensor(state[0], dtype=th.long, device=self.device))
        with holding(followed, choice), masking(self.q_net, action_masks):
            actions, state = super().predict(observation, state, episode_start, deterministic)
        return self.task_actions(actions), state


class CoherentDQNCnnPolicy(CoherentDQNPolicy, CnnPolicy):
    """DQN's ``CnnPolicy`` with an ensemble, whose members share the convolutions."""


class CoherentDQNMultiInputPolicy(CoherentDQNPolicy, MultiInputPolicy):
    """DQN's ``MultiInputPolicy`` with an ensemble."""
