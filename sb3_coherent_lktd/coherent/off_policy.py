"""What :class:`CoherentSAC`, :class:`CoherentTQC` and :class:`CoherentTD3` add to their parents."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.vec_env import VecEnv

from sb3_coherent_lktd.coherent.algorithm import CoherentAlgorithm
from sb3_coherent_lktd.coherent.chains import weight_variance
from sb3_coherent_lktd.coherent.overrides import enclose, is_stock
from sb3_coherent_lktd.common import checks
from sb3_coherent_lktd.common.off_policy import CheckedOffPolicyAlgorithm

#: The minimum standard deviation, before tanh, of a bold episode's noise. Training may have shrunk the noise to almost 0.
BOLD_STD = 1.0


class CoherentOffPolicyAlgorithm(CoherentAlgorithm, CheckedOffPolicyAlgorithm):
    """Acts with the noise process on the last layer. The parent's ``train`` runs unchanged, on the actor's marginal.

    List it before the SB3 algorithm in a class's bases.
    """

    _noise_optimizer: ClassVar[str | None] = "actor.optimizer"

    actor: Any
    critic: Any

    #: The observations that the last step led to, and its ``dones``. The noise processes continue only if the next action is
    #: for those same observations, so they restart after a reset.
    _last_step: tuple[Any, np.ndarray] | None = None
    _chain_acted = False
    _is_storing = False
    _updates_at_last_step = 0

    @staticmethod
    def _wrap_env(env: GymEnv, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        """Wrap as in SB3, and refuse a non-Box action space. Every environment passes here before SB3's own assertion."""
        env = CheckedOffPolicyAlgorithm._wrap_env(env, verbose, monitor_wrapper)
        if not isinstance(env.action_space, spaces.Box):
            checks.refuse("action_space", env.action_space, "a Box. CoherentPPO and CoherentA2C take the others")
        return env

    def _setup_model(self) -> None:
        super()._setup_model()
        enclose(self, "_sample_action", self._act)
        enclose(self, "_store_transition", self._store)

    def _start_chain(self, seed: int | None) -> None:
        super()._start_chain(seed)
        self._last_step = None

    def _read_settings(self) -> None:
        if self.use_sde_at_warmup and not (self.use_sde or self._saved_header.get("use_sde_at_warmup")):
            checks.refuse("use_sde_at_warmup", True, "False without `use_sde`. `learning_starts`=0 acts coherently at once")
        super()._read_settings()

    def _read_sde(self) -> list[str]:
        read = super()._read_sde()
        self.policy_kwargs.pop("log_std_init", None)
        self.policy_kwargs.update(use_sde=False, clip_mean=self.policy_kwargs.get("clip_mean", 2.0))
        return read + ["`use_sde_at_warmup` lets the chain act in the warm-up."] * self.use_sde_at_warmup

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        return self._act(super()._sample_action, 0 if self.use_sde_at_warmup else learning_starts, action_noise, n_envs)

    def _act(self, choose: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[np.ndarray, np.ndarray]:
        """Call ``choose`` to select the environments' actions, with the noise process supplying their noise."""
        layer, boldness = self.policy.layer, self._chain.boldness
        if layer.is_acting:
            return choose(*args, **kwargs)
        last_step, self._last_step = self._last_step, None
        episode_starts = last_step[1] if last_step and last_step[0] is self._last_obs else np.ones(self.n_envs, dtype=bool)
        restarts = boldness.restarts(episode_starts) | (
            self.restart_on_update and self._n_updates != self._updates_at_last_step
        )
        drawn: list[np.ndarray] = []

        def draw(*tensors: th.Tensor) -> th.Tensor:
            mean, features, weight_std, action_std = (tensor.numpy(force=True) for tensor in tensors)
            variance = weight_variance(features, weight_std)
            scale = np.where(boldness.bold[:, None], self._bold_scale(np.sqrt(variance)), 1)
            noise = self._chain.step(features, scale[..., None] * weight_std, action_std, layer.beta, restarts)
            drawn[:] = noise, variance * scale**2, action_std**2
            self._adapt_noise(mean, variance)
            return th.from_numpy(noise).to(tensors[0])

        with layer.acting(draw):
            actions, buffer_actions = choose(*args, **kwargs)
        checks.check_finite("action", actions)
        self._chain_acted, self._updates_at_last_step = bool(drawn), self._n_updates
        if drawn:  # The warm-up's actions are uniform.
            noise, coherent, independent = (part[None] for part in drawn)
            taken = actions.reshape(noise.shape)
            self._exploration_log.update(taken, noise, coherent, independent, episode_starts[None], boldness.bold)
        return actions, buffer_actions

    def _bold_scale(self, calm_std: np.ndarray) -> np.ndarray:
        """Return the factor on a bold episode's weight noise, given the standard deviation that it causes when calm."""
        return np.maximum(BOLD_STD / calm_std, 1)

    def _adapt_noise(self, mean: np.ndarray, calm_variance: np.ndarray) -> None:
        """Adapt the noise's size to each step's mean and variance. Override this if the algorithm's loss does not train it."""

    def _store_transition(
        self,
        replay_buffer: ReplayBuffer,
        buffer_action: np.ndarray,
        new_obs: np.ndarray | dict[str, np.ndarray],
        reward: np.ndarray,
        dones: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        self._store(super()._store_transition, replay_buffer, buffer_action, new_obs, reward, dones, infos)

    def _store(self, store: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Call ``store``, and record the step for the choice of bold episodes.

        An override may nest these calls. Only the outermost is recorded, since it has the arguments from SB3's loop.
        """
        was_storing, self._is_storing = self._is_storing, True
        try:
            store(*args, **kwargs)
        finally:
            self._is_storing = was_storing
        if not was_storing:
            step = inspect.signature(store).bind(*args, **kwargs).args if kwargs else args
            _, buffer_action, _, reward, dones, infos = step
            self._follow_episodes(self.policy.unscale_action(buffer_action), reward, dones, infos)
            if self._chain_acted:
                self._last_step = self._last_obs, np.array(dones, dtype=bool)

    def train(self, gradient_steps: int, batch_size: int = 64) -> None:
        self._guard_optimizers()
        train = super().train
        with self._sparing_critic_gradients() if is_stock(train) else contextlib.nullcontext():
            train(gradient_steps, batch_size)

    @contextlib.contextmanager
    def _sparing_critic_gradients(self) -> Iterator[None]:
        """Freeze the critics' weights during the actor's update. SB3 would compute their gradients only to discard them."""
        critic, actor = self.critic.optimizer, self.actor.optimizer
        own = {item for group in actor.param_groups for item in group["params"]}
        weights = [item for group in critic.param_groups for item in group["params"] if item.requires_grad and item not in own]

        def require(required: bool) -> None:
            for weight in weights:
                weight.requires_grad = required

        if not any(item.requires_grad for item in actor.param_groups[0]["params"]):
            weights.clear()  # If the actor is frozen too, its loss would have no gradient, and `backward` would raise.
        try:
            with (
                critic.register_step_post_hook(lambda *_: require(not self._actor_steps_next())),
                actor.register_step_post_hook(lambda *_: require(True)),
            ):
                yield
        finally:
            require(True)

    def _actor_steps_next(self) -> bool:
        return True

    def dump_logs(self) -> None:
        stds = (log_std.detach().exp().cpu().numpy() for log_std in (self._noise.weight_log_std, self._noise.log_std))
        self._exploration_log.record(self.logger, *stds)
        self._exploration_log.clear()
        super().dump_logs()

    def _excluded_save_params(self) -> list[str]:
        state = ["_last_step", "_chain_acted", "_is_storing", "_updates_at_last_step"]
        return [*super()._excluded_save_params(), *state, "_sample_action", "_store_transition"]
