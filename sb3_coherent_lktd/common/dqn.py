"""What the classes that extend DQN share."""

import copy
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3 import DQN
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.dqn.policies import CnnPolicy, DQNPolicy, MultiInputPolicy

from sb3_coherent_lktd.common import checks
from sb3_coherent_lktd.common.masks import MaskedAlgorithm, masking, redraw_forbidden

Prediction = tuple[np.ndarray, tuple[np.ndarray, ...] | None]


def check_action_space(space: spaces.Space) -> None:
    if not isinstance(space, spaces.Discrete) or space.start != 0:
        checks.refuse("action_space", space, "Discrete and start at 0, because each action has its Q-value")


class CheckedDQN(MaskedAlgorithm, DQN):
    """Action masks, one ε coin for each observation, and a way back to the stock class."""

    action_space: spaces.Discrete

    @staticmethod
    def _wrap_env(env: GymEnv, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        """Every environment passes through here, and before SB3's assertion about its action space."""
        env = DQN._wrap_env(env, verbose, monitor_wrapper)
        check_action_space(env.action_space)
        return env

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
        with masking(self.policy.q_net, action_masks):
            actions, state = self._predict_without_epsilon(observation, state, episode_start, deterministic)
        if not deterministic and self.exploration_rate:
            actions = np.array(actions)
            for index in np.flatnonzero(np.random.random_sample(actions.size) < self.exploration_rate):
                actions.flat[index] = self.action_space.sample()
        return redraw_forbidden(actions, action_masks, int(self.action_space.n)), state

    def _predict_without_epsilon(self, *arguments: Any) -> Prediction:
        return self.policy.predict(*arguments)

    def _stock_model(self, **changes: Any) -> DQN:
        """Return an untrained DQN for the same task, with this model's extractor and DQN's own way to learn."""
        policy = next(stock for stock in (CnnPolicy, MultiInputPolicy, DQNPolicy) if isinstance(self.policy, stock))
        kept = "net_arch", "activation_fn", "features_extractor_class", "features_extractor_kwargs", "normalize_images"
        arguments = {name: getattr(self.policy, name) for name in kept} | changes
        plain = DQN(
            policy,
            self.env,  # type: ignore[arg-type]
            buffer_size=self.buffer_size,
            gamma=self.gamma,
            policy_kwargs=copy.deepcopy(arguments),
            device=self.device,
            _init_setup_model=False,
        )
        plain.observation_space, plain.action_space, plain.n_envs = self.observation_space, self.action_space, self.n_envs
        plain._setup_model()
        plain.policy.set_training_mode(False)
        return plain
