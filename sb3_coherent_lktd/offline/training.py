"""Fill a replay buffer from a dataset, and train on it with no environment."""

import dataclasses
import time
import warnings
from collections import deque
from typing import Any, TypeVar

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common import utils
from stable_baselines3.common.buffers import DictReplayBuffer, ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from sb3_coherent_lktd.common import checks, saving
from sb3_coherent_lktd.common.calls import evaluating
from sb3_coherent_lktd.common.off_policy import CheckedOffPolicyAlgorithm, deal_out
from sb3_coherent_lktd.offline import dataset, sources
from sb3_coherent_lktd.posterior.critics import BoxCritic, ChoiceCritic
from sb3_coherent_lktd.tables.schema import Schema

SelfOffline = TypeVar("SelfOffline", bound="OfflineAlgorithm")

#: The updates between two dumps of the metrics, and between two fits of the safe policy
LOG_INTERVAL = 500
#: The gradient steps of an intermediate fit of the safe policy, and the most steps of the final one
FEW_STEPS, LAST_STEPS = 150, 2000
#: By default training stops when the mean value changes by less than a share ``SETTLED`` in one such interval. It first makes
#: ``MIN_UPDATES`` updates and ``MIN_PASSES`` passes over the data (or half of ``MAX_UPDATES``, if that is fewer).
SETTLED, MIN_UPDATES, MIN_PASSES, MAX_UPDATES = 0.01, 2000, 10, 20_000
#: The default room in the buffer, beyond the dataset, for transitions that the model collects later
SPARE_ROOM = 100_000


class _Spaces(gym.Env[Any, Any]):
    """An environment that has only spaces. SB3's callbacks need a training environment, if only to read ``num_envs``."""

    def __init__(self, observation_space: spaces.Space, action_space: spaces.Space) -> None:
        self.observation_space, self.action_space = observation_space, action_space


class OfflineAlgorithm(CheckedOffPolicyAlgorithm):
    """A mixin for training on logged data. It must come before the SB3 algorithm in a class's bases."""

    max_storage_mb: Any
    #: What the columns mean, if the model was made from a table
    schema: Schema | None = None
    #: Whether ``learn_offline`` is running
    _is_offline = False
    #: Whether the observation space was only inferred from a dataset, so that an environment's space may replace it
    _space_is_guessed = False
    #: Whether the weights were trained offline with no ``VecNormalize``
    _learned_raw_log = False

    def add_transitions(self, data: sources.Data) -> None:
        """Add logged data to the replay buffer, which grows if it has no room. Data that is refused changes nothing.

        :param data: As for ``CoherentDQN.from_transitions``.
        """
        is_box = isinstance(self.policy.action_space, spaces.Box)
        source = sources.read(data, self.max_storage_mb, self.observation_space, self.schema, is_box)
        self._add_log(dataset.read(source, self.observation_space, self.action_space, self.max_storage_mb))

    def _add_log(self, logged: dataset.Dataset) -> None:
        buffer: Any = self.replay_buffer
        if type(buffer).add not in (ReplayBuffer.add, DictReplayBuffer.add):
            checks.refuse("replay_buffer_class", type(buffer), "one with SB3's own `add`, to take logged data")
        if not buffer.handle_timeout_termination:
            checks.refuse("handle_timeout_termination", False, "True, so that the gaps in a dataset can be marked")
        # SB3's buffer holds equally many rows for each environment, so the last row may have to repeat.
        self._extend([logged] + [logged.last()] * (-len(logged) % self.n_envs))

    def _extend(self, parts: list[dataset.Dataset], room: int = 0) -> None:
        """Append datasets to the buffer, and leave space for ``room`` more transitions."""
        buffer: Any = self.replay_buffer
        total = buffer.size() * buffer.n_envs + sum(map(len, parts)) + room
        sources.check_size(total, self.observation_space, self.max_storage_mb)
        if buffer.n_envs > 1 or total > buffer.buffer_size:
            self.buffer_size = max(self.buffer_size, total)
            earlier, buffer = buffer, self._make_replay_buffer(self.buffer_size, n_envs=1)
            if earlier.size():
                dataset.read(sources.from_buffer(earlier), None, None, np.inf).append_to(buffer)
        for part in parts:
            part.append_to(buffer)
        buffer.holds_log = True
        self.replay_buffer = buffer if self.n_envs == 1 else deal_out(buffer, self.n_envs)

    def _store_transition(self, replay_buffer: Any, *args: Any, **kwargs: Any) -> None:
        """Store a transition. A full buffer that holds a dataset grows, whereas SB3's would overwrite its oldest rows."""
        if getattr(replay_buffer, "holds_log", False) and replay_buffer.full:
            self._extend([], room=replay_buffer.size() * replay_buffer.n_envs // 2 + self.n_envs)
            vars(replay_buffer).update(vars(self.replay_buffer))  # SB3's rollout loop keeps using the old object.
            self.replay_buffer = replay_buffer
        super()._store_transition(replay_buffer, *args, **kwargs)

    def learn_offline(
        self: SelfOffline, n_updates: int | None = None, callback: MaybeCallback = None, progress_bar: bool = False
    ) -> SelfOffline:
        """Train on the replay buffer as it is. For callbacks and metrics, each update adds one to ``num_timesteps``.

        :param n_updates: By default it trains until the values have settled, and for at most 20,000 updates.
        """
        n_updates = checks.optional(checks.whole)("n_updates", n_updates)
        if self.replay_buffer is None or not self.replay_buffer.size():
            raise ValueError("The replay buffer is empty. Call `add_transitions` or `load_replay_buffer` first.")
        if self._vec_normalize_env is None:
            self._learned_raw_log = True
        elif not self._vec_normalize_env.ret_rms.count >= 1 and self._vec_normalize_env.training:
            raise ValueError("The model's VecNormalize has no statistics yet, and would only clip the dataset. Go without it.")
        is_open, n_updates = n_updates is None, MAX_UPDATES if n_updates is None else n_updates
        first, total_timesteps = self.num_timesteps, self.num_timesteps + n_updates
        self.start_time, self._num_timesteps_at_start, self._total_timesteps = time.time_ns(), first, total_timesteps
        self.ep_info_buffer, self.ep_success_buffer = (deque(maxlen=self._stats_window_size) for _ in range(2))
        if not self._custom_logger:
            self._logger = utils.configure_logger(self.verbose, self.tensorboard_log, type(self).__name__, first == 0)
        self._is_offline = True
        try:
            with self._learning():
                callback = self._init_callback(callback, progress_bar)
                callback.on_training_start(locals(), globals())
                self._run_offline(n_updates, is_open, callback)
                callback.on_training_end()
        finally:
            self._is_offline = False
        return self

    def _run_offline(self, n_updates: int, is_open: bool, callback: BaseCallback) -> None:
        """Make up to ``n_updates`` updates. If ``is_open``, stop as soon as the values have settled."""
        assert self.replay_buffer is not None
        rows, before = self.replay_buffer.size() * self.n_envs, th.tensor(th.inf)
        least = min(max(MIN_PASSES * rows // self.batch_size, MIN_UPDATES), MAX_UPDATES // 2)
        probe = self.replay_buffer.sample(256, self._vec_normalize_env) if is_open else None
        for update in range(1, n_updates + 1):
            self._update_current_progress_remaining(update - 1, n_updates)
            self._update_offline()
            self.num_timesteps += 1
            if probe is not None and update % LOG_INTERVAL == 0:
                values = self._logged_values(probe)
                if update >= least and (values - before).mean().abs() <= SETTLED * values.square().mean().sqrt():
                    n_updates = update
                before = values
            if update == n_updates:
                self._fit_to_log(min(max(update, FEW_STEPS // 3), LAST_STEPS))
            elif update % LOG_INTERVAL == 0 or update == 1:
                self._fit_to_log(min(n_updates, FEW_STEPS))
            goes_on = callback.on_step()
            if update % LOG_INTERVAL == 0 or update == n_updates:
                self.dump_logs()
            if update == n_updates or not goes_on:
                break

    def _logged_values(self, samples: Any) -> th.Tensor:
        """Return the critic's values of a buffer's samples."""
        with th.no_grad(), evaluating(self.policy):
            if isinstance(self.policy.action_space, spaces.Box):
                return BoxCritic(self, self.policy.critic).values(samples.observations, samples.actions)
            return ChoiceCritic(self).values(samples.observations, samples.actions)

    def _fit_to_log(self, steps: int) -> None:
        """A hook for subclasses: train whatever is fitted to the dataset besides the critic, for ``steps`` gradient steps."""

    def _setup_learn(self, *args: Any, **kwargs: Any) -> tuple[int, BaseCallback]:
        self._is_offline = False  # The flag is still set in a copy that a callback made during `learn_offline`.
        if self._learned_raw_log and self._vec_normalize_env is not None:
            warnings.warn(
                "The model learned from a dataset in the task's own units, and VecNormalize undoes that.", stacklevel=2
            )
            self._learned_raw_log = False
        return super()._setup_learn(*args, **kwargs)

    def _update_offline(self) -> None:
        self.train(gradient_steps=1, batch_size=self.batch_size)

    def get_env(self) -> VecEnv | None:
        if not self._is_offline or (self.env is not None and self.n_envs == 1):
            return self.env
        if self.env is not None:
            # Callbacks would count an update as one step per environment, so show them a copy with `num_envs` = 1. It keeps
            # the class, because they also look for VecNormalize.
            single = object.__new__(type(self.env))
            vars(single).update(vars(self.env), num_envs=1)
            return single
        if "_stand_in" not in vars(self):
            self._stand_in = DummyVecEnv([lambda: _Spaces(self.observation_space, self.action_space)])
        return self._stand_in

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        """Set the environment, as in SB3. Its observation bounds and dtypes replace any that were inferred from a dataset."""
        env = self._wrap_env(env, self.verbose)
        if self._space_is_guessed and _fits(env.observation_space, self.observation_space):
            real: Any = env.observation_space
            if isinstance(self.observation_space, spaces.Dict):  # The features keep their order.
                real = spaces.Dict([(key, real[key]) for key in self.observation_space])
            self.observation_space, self._space_is_guessed = real, False
        super().set_env(env, force_reset)

    def _encoded(self, observation: Any) -> Any:
        return observation if self.schema is None else self.schema.by_name(observation)

    def _read_settings(self) -> None:
        super()._read_settings()
        if isinstance(self.schema, dict):
            self.schema = Schema(**self.schema)

    def _values_to_save(self) -> dict[str, Any]:
        return super()._values_to_save() | {"schema": self.schema and dataclasses.asdict(self.schema)}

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
