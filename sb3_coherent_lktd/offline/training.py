"""Fill a DQN's replay buffer from a log, and train on it with no environment."""

import time
import warnings
from collections import deque
from typing import Any, TypeVar

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common import utils
from stable_baselines3.common.buffers import DictReplayBuffer, ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from sb3_coherent_lktd.common import checks, saving
from sb3_coherent_lktd.common.calls import keeping_grad_mode
from sb3_coherent_lktd.common.off_policy import CheckedOffPolicyAlgorithm, deal_out
from sb3_coherent_lktd.offline import dataset, sources

SelfOffline = TypeVar("SelfOffline", bound="OfflineAlgorithm")

#: The updates between two writings of the logs
LOG_INTERVAL = 500
#: The room that a log's buffer has by default for steps of its own
SPARE_ROOM = 100_000


class _Spaces(gym.Env[Any, Any]):
    """SB3's callbacks ask for the training environment, if only to count it."""

    def __init__(self, observation_space: spaces.Space, action_space: spaces.Space) -> None:
        self.observation_space, self.action_space = observation_space, action_space


class OfflineAlgorithm(CheckedOffPolicyAlgorithm):
    """It comes before the SB3 algorithm in a class's bases."""

    max_storage_mb: Any
    _check_action_space: Any
    #: Whether ``learn_offline`` is running
    _is_offline = False
    #: Whether the observation space is only what a log showed, so that an environment's may take its place
    _space_is_guessed = False
    #: Whether the weights were trained offline with no ``VecNormalize``
    _learned_raw_log = False

    @classmethod
    def _from_data(
        cls: type[SelfOffline],
        data: sources.Data,
        policy: Any,
        observation_space: Any,
        action_space: Any,
        kwargs: dict[str, Any],
    ) -> tuple[SelfOffline, dataset.Dataset]:
        arguments: dict[str, Any] = {"learning_starts": 0} | kwargs | {"env": None, "_init_setup_model": False}
        model = cls(policy, **arguments)
        source = sources.read(data, model.max_storage_mb, observation_space)
        logged = dataset.read(source, observation_space, action_space, model.max_storage_mb)
        model.observation_space, model.action_space, model.n_envs = logged.observation_space, logged.action_space, 1
        model._check_action_space(model.action_space)
        model._space_is_guessed = observation_space is None and source.observation_space is None
        if policy == "MlpPolicy" and isinstance(model.observation_space, spaces.Dict):
            model.policy_class = model.policy_aliases["MultiInputPolicy"]
        room = int(model.max_storage_mb * 2**20) // sources.transition_bytes(model.observation_space)
        model.buffer_size = kwargs.get("buffer_size", min(len(logged) + SPARE_ROOM, room))
        model._setup_model()
        model._add_log(logged)
        return model, logged

    def add_transitions(self, data: sources.Data) -> None:
        """Add logged data to the replay buffer, which grows if it has no room. Data that is refused changes nothing.

        :param data: An SB3 replay buffer or the path of a saved one, a Minari dataset, or a mapping of arrays.
        """
        source = sources.read(data, self.max_storage_mb, self.observation_space)
        self._add_log(dataset.read(source, self.observation_space, self.action_space, self.max_storage_mb))

    def _add_log(self, logged: dataset.Dataset) -> None:
        buffer = self.replay_buffer
        assert buffer is not None
        if type(buffer).add not in (ReplayBuffer.add, DictReplayBuffer.add):
            checks.refuse("replay_buffer_class", type(buffer), "one with SB3's own `add`, to take logged data")
        if not buffer.handle_timeout_termination:
            checks.refuse("handle_timeout_termination", False, "True, so that the gaps in a log can be marked")
        total = buffer.size() * buffer.n_envs + len(logged)
        total += (repeats := -total % self.n_envs)  # Every environment holds as many, so the last may have to repeat.
        sources.check_size(total, self.observation_space, self.max_storage_mb)
        if buffer.n_envs > 1 or total > buffer.buffer_size:
            self.buffer_size = max(self.buffer_size, total)
            earlier, buffer = buffer, self._make_replay_buffer(self.buffer_size, n_envs=1)
            if earlier.size():
                dataset.read(sources.from_buffer(earlier), None, None, np.inf).append_to(buffer)
        for part in [logged] + [logged.last()] * repeats:
            part.append_to(buffer)
        self.replay_buffer = buffer if self.n_envs == 1 else deal_out(buffer, self.n_envs)

    @keeping_grad_mode()
    def learn_offline(
        self: SelfOffline, n_updates: int, callback: MaybeCallback = None, progress_bar: bool = False
    ) -> SelfOffline:
        """Train on the replay buffer as it is. For callbacks and logs, each update is one of ``num_timesteps``."""
        n_updates = checks.whole("n_updates", n_updates)
        if self.replay_buffer is None or not self.replay_buffer.size():
            raise ValueError("The replay buffer is empty. Call `add_transitions` or `load_replay_buffer` first.")
        if self._vec_normalize_env is None:
            self._learned_raw_log = True
        elif not self._vec_normalize_env.ret_rms.count >= 1 and self._vec_normalize_env.training:
            raise ValueError("The model's VecNormalize has no statistics yet, and would only clip the log. Go without it.")
        first, total_timesteps = self.num_timesteps, self.num_timesteps + n_updates
        self.start_time, self._num_timesteps_at_start, self._total_timesteps = time.time_ns(), first, total_timesteps
        self.ep_info_buffer, self.ep_success_buffer = (deque(maxlen=self._stats_window_size) for _ in range(2))
        if not self._custom_logger:
            self._logger = utils.configure_logger(self.verbose, self.tensorboard_log, type(self).__name__, first == 0)
        self._is_offline = True
        try:
            callback = self._init_callback(callback, progress_bar)
            callback.on_training_start(locals(), globals())
            for update in range(1, n_updates + 1):
                self._update_current_progress_remaining(update - 1, n_updates)
                self._update_offline()
                self.num_timesteps += 1
                if not callback.on_step():
                    break
                if update % LOG_INTERVAL == 0 or update == n_updates:
                    self.dump_logs()
            callback.on_training_end()
        finally:
            self._is_offline = False
        return self

    def _setup_learn(self, *args: Any, **kwargs: Any) -> tuple[int, BaseCallback]:
        self._is_offline = False  # A callback may have copied the model.
        if self._learned_raw_log and self._vec_normalize_env is not None:
            warnings.warn("The model learned from a log in the task's own units, and VecNormalize undoes that.", stacklevel=2)
            self._learned_raw_log = False
        return super()._setup_learn(*args, **kwargs)

    def _update_offline(self) -> None:
        self.train(gradient_steps=1, batch_size=self.batch_size)

    def get_env(self) -> VecEnv | None:
        if not self._is_offline or (self.env is not None and self.n_envs == 1):
            return self.env
        if self.env is not None:  # Callbacks count an update as a step of every environment, and look for VecNormalize.
            single = object.__new__(type(self.env))
            vars(single).update(vars(self.env), num_envs=1)
            return single
        if "_stand_in" not in vars(self):
            self._stand_in = DummyVecEnv([lambda: _Spaces(self.observation_space, self.action_space)])
        return self._stand_in

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        """Set the environment, as in SB3. Its bounds and number types replace those that were guessed from a log."""
        env = self._wrap_env(env, self.verbose)
        if self._space_is_guessed and _fits(env.observation_space, self.observation_space):
            real: Any = env.observation_space
            if isinstance(self.observation_space, spaces.Dict):  # The features keep their order.
                real = spaces.Dict([(key, real[key]) for key in self.observation_space])
            self.observation_space, self._space_is_guessed = real, False
        super().set_env(env, force_reset)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_is_offline", "_stand_in"]

    @classmethod
    def load(cls: type[SelfOffline], path: saving.ModelPath, env: Any = None, *args: Any, **kwargs: Any) -> SelfOffline:
        """Load a model, with the arguments of SB3's ``load``."""
        if env is None or not saving.read_header(path).get("_space_is_guessed"):
            return super().load(path, env, *args, **kwargs)
        model = super().load(path, None, *args, **kwargs)
        model.set_env(env)
        return model


def _fits(real: Any, guessed: Any) -> bool:
    """Whether a network sees the same features in both spaces."""
    if isinstance(real, spaces.Dict) and isinstance(guessed, spaces.Dict):
        return {*real.keys()} == {*guessed.keys()} and all(_fits(real[key], guessed[key]) for key in real)
    if isinstance(guessed, spaces.Box) and guessed.dtype == np.float32:
        return isinstance(real, spaces.Box | spaces.MultiBinary) and real.shape == guessed.shape and not is_image_space(real)
    return bool(real == guessed)
