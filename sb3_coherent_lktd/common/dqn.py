"""What the classes that extend DQN share."""

from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3 import DQN
from stable_baselines3.dqn.policies import CnnPolicy, DQNPolicy, MultiInputPolicy

from sb3_coherent_lktd.common import checks
from sb3_coherent_lktd.common.masked_algorithm import MaskedAlgorithm
from sb3_coherent_lktd.common.masked_evaluation import masks_for
from sb3_coherent_lktd.common.masks import masking, redraw_forbidden

Prediction = tuple[np.ndarray, tuple[np.ndarray, ...] | None]


class CheckedDQN(MaskedAlgorithm, DQN):
    """Adds to DQN action masks, a separate ε-greedy draw for each observation, and conversion to a stock DQN."""

    action_space: spaces.Discrete

    @classmethod
    def _check_action_space(cls, space: spaces.Space) -> None:
        if not isinstance(space, spaces.Discrete) or space.start != 0:
            checks.refuse("action_space", space, "Discrete and start at 0, because each action has its Q-value")

    def predict(
        self,
        observation: np.ndarray | dict[str, np.ndarray],
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> Prediction:
        """Return the greedy actions, or draws from the behaviour policy.

        :param action_masks: (batch, actions), true for those that are allowed.
        """
        checks.check_observation(observation := self._encoded(observation))
        action_masks = masks_for(observation) if action_masks is None else action_masks
        actions, state = self._predict_masked(action_masks, observation, state, episode_start, deterministic)
        return self._with_epsilon(actions, 0 if deterministic else self.exploration_rate, action_masks), state

    def _predict_masked(self, masks: np.ndarray | None, *arguments: Any) -> Prediction:
        with masking(self.policy.q_net, masks):
            return self._predict_without_epsilon(*arguments)

    def _with_epsilon(self, actions: np.ndarray, epsilon: float, masks: np.ndarray | None) -> np.ndarray:
        """Replace each action by a random one with probability ``epsilon``, and then redraw any that the masks forbid."""
        space = self.policy.action_space
        if epsilon:
            actions = np.array(actions)
            rows = actions.reshape(-1, *space.shape or ())
            for index in np.flatnonzero(np.random.random_sample(len(rows)) < epsilon):
                rows[index] = space.sample()
        return redraw_forbidden(actions, masks, space)

    def _predict_without_epsilon(self, *arguments: Any) -> Prediction:
        return self.policy.predict(*arguments)

    def _sample_action(self, *args: Any, **kwargs: Any) -> tuple[np.ndarray, np.ndarray]:
        if (masks := self._action_masks()) is None:
            return super()._sample_action(*args, **kwargs)
        with masking(self.q_net, masks):
            actions = redraw_forbidden(super()._sample_action(*args, **kwargs)[0], masks, self.policy.action_space)
        return actions, actions

    def _stock_model(self, **changes: Any) -> DQN:
        """Return an untrained stock DQN for the same task, with this model's architecture and DQN's default optimizer."""
        policy = next(stock for stock in (CnnPolicy, MultiInputPolicy, DQNPolicy) if isinstance(self.policy, stock))
        kept = "net_arch", "activation_fn", "features_extractor_class", "features_extractor_kwargs", "normalize_images"
        arguments = {name: getattr(self.policy, name) for name in kept} | changes
        return self._untrained(DQN, policy, arguments)
