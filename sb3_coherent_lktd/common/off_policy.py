"""What every off-policy algorithm here adds to its SB3 parent."""

import copy
import warnings
from typing import Any, TypeVar

import numpy as np
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import VectorizedActionNoise
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.utils import check_for_correct_spaces
from stable_baselines3.common.vec_env import VecEnv

from sb3_coherent_lktd.common import checks, saving
from sb3_coherent_lktd.common.action_codec import flat_space
from sb3_coherent_lktd.common.algorithm import CheckedAlgorithm

Stock = TypeVar("Stock", bound=OffPolicyAlgorithm)


class _DeferredBuffer:
    """A descriptor that allocates the replay buffer when the model, once built, first uses it.

    RL Zoo shrinks the buffer of a model that it loads only to play, but it does so only for the algorithm names that it knows.
    """

    def __get__(self, model: Any, owner: type | None = None) -> Any:
        if not hasattr(model, "policy"):
            return self
        model.replay_buffer = model._make_replay_buffer(model.buffer_size)
        return model.replay_buffer


class CheckedOffPolicyAlgorithm(CheckedAlgorithm, OffPolicyAlgorithm):
    """Checks that transitions are finite, allocates the replay buffer lazily, and lets the number of environments change.

    List it before the SB3 algorithm in a class's bases.
    """

    replay_buffer: ReplayBuffer | None = _DeferredBuffer()  # type: ignore[assignment]
    #: The class that SB3 chose, if the user named none
    _chosen_buffer_class: type[ReplayBuffer] | None = None

    def _setup_model(self) -> None:
        if self._buffer_class_was_chosen():
            # SB3 saves its own choice as if it were the user's, and then ignores `n_steps` and `gamma` on loading.
            self.replay_buffer_class = None
            self.replay_buffer_kwargs = {
                name: value for name, value in self.replay_buffer_kwargs.items() if name not in ("n_steps", "gamma")
            }
        chooses = self.replay_buffer_class is None
        if vars(self).get("replay_buffer") is None:
            vars(self).pop("replay_buffer", None)
        super()._setup_model()
        self._chosen_buffer_class = self.replay_buffer_class if chooses else None
        # A user's buffer class may not work at a size of 1.
        if self.replay_buffer_class.__module__.startswith("stable_baselines3."):
            self._make_replay_buffer(1)  # Wrong arguments are refused now, and not at the first step.

    @classmethod
    def _check_action_space(cls, space: spaces.Space) -> None:
        """Raise if this algorithm cannot take such actions."""

    @classmethod
    def _wrap_env(cls, env: GymEnv, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        """Check the spaces here, because every environment passes through this method before SB3's own assertions on them."""
        checks.check_observation_space(env.observation_space)
        env = super()._wrap_env(env, verbose, monitor_wrapper)
        cls._check_action_space(env.action_space)
        return env

    def _buffer_class_was_chosen(self) -> bool:
        if self._loaded_format != 0:
            return self.replay_buffer_class is self._chosen_buffer_class is not None
        # A stock file does not record who chose the class. SB3 chooses this one only if `n_steps` is above 1.
        if self.replay_buffer_class is NStepReplayBuffer:
            return self._saved_header.get("n_steps", 1) > 1
        return self.replay_buffer_class in (ReplayBuffer, DictReplayBuffer)

    def _make_replay_buffer(self, size: int, n_envs: int | None = None) -> ReplayBuffer:
        assert self.replay_buffer_class is not None
        needs_env: dict[str, Any] = {"env": self.env} if issubclass(self.replay_buffer_class, HerReplayBuffer) else {}
        assert self.env is not None or not needs_env, "You must pass an environment when using `HerReplayBuffer`"
        buffer: Any = self.replay_buffer_class(
            size,
            self.observation_space,
            flat_space(self.action_space),
            device=self.device,
            n_envs=n_envs or self.n_envs,
            optimize_memory_usage=self.optimize_memory_usage,
            **self.replay_buffer_kwargs | needs_env,
        )
        # Code that reads this buffer as a dataset could not infer these two facts from the actions alone.
        buffer.actions_are_scaled, buffer.task_action_space = True, self.action_space
        return buffer

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        """Set the environment, as in SB3. The number of environments may change, which forces a reset."""
        env = self._wrap_env(env, self.verbose)
        if env.num_envs != self.n_envs:
            check_for_correct_spaces(env, self.observation_space, self.action_space)
            buffer = vars(self).get("replay_buffer")
            if buffer is not None and buffer.size():
                self.replay_buffer = deal_out(buffer, env.num_envs)
            else:
                vars(self).pop("replay_buffer", None)
            self.n_envs, force_reset = env.num_envs, True
        super().set_env(env, force_reset)

    def _setup_learn(self, *args: Any, **kwargs: Any) -> tuple[int, BaseCallback]:
        if isinstance(self.action_noise, VectorizedActionNoise) and self.action_noise.n_envs != self.n_envs:
            self.action_noise = self.action_noise.base_noise
        before, result = self._last_obs, super()._setup_learn(*args, **kwargs)
        if self._last_obs is not before:
            end_episodes(vars(self).get("replay_buffer"))
        return result

    def _untrained(self, stock: type[Stock], policy: Any, policy_kwargs: dict[str, Any]) -> Stock:
        """Return a model of a stock class for the same task, whether or not this one has an environment."""
        arguments = {"buffer_size": self.buffer_size, "gamma": self.gamma, "policy_kwargs": copy.deepcopy(policy_kwargs)}
        plain = stock(policy, self.env, device=self.device, _init_setup_model=False, **arguments)  # type: ignore[call-arg, arg-type]
        plain.observation_space, plain.action_space, plain.n_envs = self.observation_space, self.action_space, self.n_envs
        plain._setup_model()
        plain.policy.set_training_mode(False)
        return plain

    def save_replay_buffer(self, path: saving.ModelPath) -> None:
        """Save the replay buffer, as in SB3. If that fails, an earlier file at ``path`` is kept."""
        with saving.replacing(path, "pkl") as file:
            super().save_replay_buffer(file)

    def load_replay_buffer(self, path: saving.ModelPath, truncate_last_traj: bool = True) -> None:
        """Load a replay buffer, as in SB3. It may come from another number of environments."""
        previous = vars(self).get("replay_buffer")
        try:
            super().load_replay_buffer(path, truncate_last_traj)
            assert self.replay_buffer is not None
            self._check_replay_buffer(self.replay_buffer)
            self._adopt_returns(self.replay_buffer)
            if self.replay_buffer.n_envs != self.n_envs:
                self.replay_buffer = deal_out(self.replay_buffer, self.n_envs)
        except BaseException:
            self.replay_buffer = previous
            if previous is None:
                del self.replay_buffer
            raise

    def _adopt_returns(self, buffer: ReplayBuffer) -> None:
        """Give a loaded n-step buffer the model's discount and n. Otherwise the buffer's own values would override them."""
        if self._chosen_buffer_class is None:
            return
        if isinstance(buffer, NStepReplayBuffer):
            buffer.n_steps, buffer.gamma = self.n_steps, self.gamma
        elif self.n_steps > 1:
            warnings.warn(f"`n_steps`={self.n_steps} has no effect with this one-step replay buffer.", stacklevel=3)

    def _check_replay_buffer(self, buffer: ReplayBuffer) -> None:
        """Raise if this algorithm cannot learn from the buffer."""

    def _store_transition(
        self,
        replay_buffer: ReplayBuffer,
        buffer_action: np.ndarray,
        new_obs: np.ndarray | dict[str, np.ndarray],
        reward: np.ndarray,
        dones: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        self._check_step(new_obs, reward, infos)
        if not getattr(replay_buffer, "handle_timeout_termination", True):
            replay_buffer.timeouts[replay_buffer.pos % replay_buffer.buffer_size] = 0  # `end_episodes` may have set it.
        super()._store_transition(replay_buffer, buffer_action, new_obs, reward, dones, infos)


def end_episodes(buffer: ReplayBuffer | None) -> None:
    """Mark the newest transitions as truncations, so that no return and no relabelled goal crosses a reset."""
    if not isinstance(buffer, ReplayBuffer) or not buffer.size():
        return
    if isinstance(buffer, HerReplayBuffer):
        buffer.truncate_last_trajectory()
    elif not buffer.optimize_memory_usage:  # With it, a reset overwrites the next observation, and SB3 ends the episode.
        unfinished = buffer.dones[buffer.pos - 1] == 0
        buffer.dones[buffer.pos - 1, unfinished] = buffer.timeouts[buffer.pos - 1, unfinished] = 1


def deal_out(buffer: ReplayBuffer, n_envs: int) -> ReplayBuffer:
    """Return a copy of a buffer for another number of environments. Fewer than ``n_envs`` transitions are dropped.

    The old environments' histories are concatenated and cut into equal parts. Every join and every cut becomes a truncation,
    so that no n-step return crosses it.
    """
    if isinstance(buffer, HerReplayBuffer) or buffer.optimize_memory_usage:
        raise ValueError(
            f"A replay buffer with HER or `optimize_memory_usage` cannot go from {buffer.n_envs} environments to {n_envs}. "
            "Keep their number, or `load` the model with the new environment and start with an empty buffer."
        )
    if isinstance(buffer, NStepReplayBuffer) and not buffer.handle_timeout_termination:
        checks.refuse("handle_timeout_termination", False, "True for an n-step buffer to go to another number of environments")
    oldest_first = (np.arange(buffer.size()) + buffer.pos * buffer.full) % buffer.buffer_size
    length = buffer.size() * buffer.n_envs // n_envs
    # For each position of the new buffer, (length, n_envs): the old environment, and the step counted from the oldest
    envs, ages = np.divmod(np.arange(length * n_envs).reshape(n_envs, length).T, max(buffer.size(), 1))

    dealt = copy.copy(buffer)
    dealt.n_envs, dealt.buffer_size = n_envs, max(buffer.buffer_size * buffer.n_envs // n_envs, 1)
    dealt.full, dealt.pos = length == dealt.buffer_size, length % dealt.buffer_size

    def moved(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: moved(item) for key, item in value.items()}
        if not (isinstance(value, np.ndarray) and value.shape[:2] == (buffer.buffer_size, buffer.n_envs)):
            return value
        array = np.zeros((dealt.buffer_size, n_envs, *value.shape[2:]), value.dtype)
        array[:length] = value[oldest_first[ages], envs]
        return array

    vars(dealt).update(moved(vars(dealt)))
    if buffer.handle_timeout_termination:
        seams = ((ages == buffer.size() - 1) | (np.arange(length) == length - 1)[:, None]) & (dealt.dones[:length] == 0)
        dealt.dones[:length][seams] = dealt.timeouts[:length][seams] = 1
    return dealt
