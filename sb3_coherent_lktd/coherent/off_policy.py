"""What :class:`CoherentSAC` and :class:`CoherentTQC` add to their parents."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.vec_env import VecEnv

from sb3_coherent_lktd.coherent.algorithm import CoherentAlgorithm
from sb3_coherent_lktd.common import checks
from sb3_coherent_lktd.common.off_policy import CheckedOffPolicyAlgorithm
from sb3_coherent_lktd.core.chain import coherent_variance


class CoherentOffPolicyAlgorithm(CoherentAlgorithm, CheckedOffPolicyAlgorithm):
    """Acts with the drifting last layer. The parent's ``train`` runs unchanged, on the actor's marginal.

    It comes before the SB3 algorithm in a class's bases.
    """

    critic: Any
    ent_coef_optimizer: th.optim.Adam | None

    #: The observations that the last step led to, and where that step ended an episode.
    #: The chains go on only if the next action is for those observations, which it is not after a reset.
    _last_step: tuple[Any, np.ndarray] | None = None
    _chain_acted = False
    _updated = False

    @staticmethod
    def _wrap_env(env: GymEnv, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        """Every environment passes through here, and before SB3's assertion about its action space."""
        env = CheckedOffPolicyAlgorithm._wrap_env(env, verbose, monitor_wrapper)
        if not isinstance(env.action_space, spaces.Box):
            checks.refuse("action_space", env.action_space, "a Box. CoherentPPO and CoherentA2C take the others")
        return env

    def _setup_model(self) -> None:
        super()._setup_model()
        self._actor.has_chain = True

    def _check_arguments(self) -> None:
        super()._check_arguments()
        if self.use_sde_at_warmup:
            checks.refuse("use_sde_at_warmup", self.use_sde_at_warmup, "False. `learning_starts`=0 acts coherently at once")

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        self._update_policy_settings()
        last_step, self._last_step = self._last_step, None
        episode_starts = last_step[1] if last_step and last_step[0] is self._last_obs else np.ones(n_envs, dtype=bool)
        restarts = episode_starts | (self.restart_on_update and self._updated)
        drawn: list[th.Tensor] = []

        def draw(features: th.Tensor, weight_std: th.Tensor, action_std: th.Tensor) -> th.Tensor:
            noise = self._chain.step(features, weight_std, action_std, self._actor.beta, restarts)
            drawn[:] = noise, coherent_variance(features, weight_std), action_std.square()
            return noise

        with self._actor.acting(draw):
            actions, buffer_actions = super()._sample_action(learning_starts, action_noise, n_envs)
        checks.check_finite("action", actions)
        self._chain_acted, self._updated = bool(drawn), False
        if drawn:  # The warm-up's actions are uniform.
            noise, coherent, independent = (part.cpu().numpy()[None] for part in drawn)
            self._exploration_log.update(actions.reshape(noise.shape), noise, coherent, independent, episode_starts[None])
        return actions, buffer_actions

    def _store_transition(
        self,
        replay_buffer: ReplayBuffer,
        buffer_action: np.ndarray,
        new_obs: np.ndarray | dict[str, np.ndarray],
        reward: np.ndarray,
        dones: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        super()._store_transition(replay_buffer, buffer_action, new_obs, reward, dones, infos)
        if self._chain_acted:
            self._last_step = self._last_obs, np.array(dones, dtype=bool)

    def train(self, gradient_steps: int, batch_size: int = 64) -> None:
        self._updated = True
        optimizers = self.ent_coef_optimizer, self.critic.optimizer, self._actor.optimizer
        with self._checking_gradients(*optimizers), self._sparing_critic_gradients():
            super().train(gradient_steps, batch_size)

    @contextlib.contextmanager
    def _sparing_critic_gradients(self) -> Iterator[None]:
        """The actor's loss passes through the critics, and SB3 computes their weights' gradients only to discard them."""
        critic, actor = self.critic.optimizer, self._actor.optimizer
        own = {id(item) for group in actor.param_groups for item in group["params"]}
        weights = [
            item for group in critic.param_groups for item in group["params"] if item.requires_grad and id(item) not in own
        ]

        def require(required: bool) -> None:
            for weight in weights:
                weight.requires_grad = required

        if not any(item.requires_grad for item in actor.param_groups[0]["params"]):
            weights.clear()  # With a frozen actor, its loss would be left with no gradient at all.
        try:
            with (
                critic.register_step_post_hook(lambda *_: require(False)),
                actor.register_step_post_hook(lambda *_: require(True)),
            ):
                yield
        finally:
            require(True)

    def dump_logs(self) -> None:
        stds = (log_std.detach().exp().cpu().numpy() for log_std in (self._actor.weight_log_std, self._actor.log_std))
        self._exploration_log.record(self.logger, *stds)
        self._exploration_log.clear()
        super().dump_logs()

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_last_step", "_chain_acted", "_updated"]
