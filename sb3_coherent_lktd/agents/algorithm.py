"""What the two agents share: argument handling, the training loop, offline learning, and saving their Q-value intervals."""

import warnings
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar, cast

import numpy as np
import pandas as pd
import torch as th
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from torch import Tensor

from sb3_coherent_lktd.agents.config import STRUCTURAL, AgentConfig
from sb3_coherent_lktd.agents.members import spread
from sb3_coherent_lktd.agents.offline import LogTrainer
from sb3_coherent_lktd.agents.policies import LearnerPolicy
from sb3_coherent_lktd.agents.settings import MemberSettings
from sb3_coherent_lktd.agents.takeover import Takeover
from sb3_coherent_lktd.agents.trainer import Trainer
from sb3_coherent_lktd.agents.update import Record, observe, update
from sb3_coherent_lktd.agents.warm_up import BufferWarmUp
from sb3_coherent_lktd.common import checks, replay, saving
from sb3_coherent_lktd.common.settings import View
from sb3_coherent_lktd.offline import building, dataset, sources
from sb3_coherent_lktd.offline.training import OfflineAlgorithm
from sb3_coherent_lktd.posterior.critics import Critic
from sb3_coherent_lktd.posterior.intervals import Intervals, saving_effort
from sb3_coherent_lktd.posterior.lstd import encoding
from sb3_coherent_lktd.posterior.lstd.steps import in_chunks
from sb3_coherent_lktd.posterior.transitions import most_rows, sample_rows
from sb3_coherent_lktd.tables import advice
from sb3_coherent_lktd.tables.files import Table

SelfMember = TypeVar("SelfMember", bound="MemberAlgorithm")

#: The training metrics are measured once in this many updates.
LOG_STRIDE = 25
#: The most elements in the features, or in one layer's output, of one forward pass. Larger batches are split.
_MAX_NUMBERS = 2**21
#: The most rows that the behaviour model and the safe policy are fitted to, and the most elements in their observations
MAX_ROWS, MAX_NUMBERS = 50_000, 2**26
#: The safe policy is fitted to at most this many rows for each gradient step of that fit.
_ROWS_PER_STEP = 50
#: The arguments that have an effect only if the features extractor has weights
_FOR_EXTRACTOR = "learning_rate", "max_grad_norm", "optimizer_class", "optimizer_kwargs"


class MemberAlgorithm(BufferWarmUp, Takeover, OfflineAlgorithm):
    """The base of both agents. List it before the SB3 algorithm in a class's bases.

    A subclass names its online and offline trainers, and defines how it chooses actions.
    """

    policy: LearnerPolicy
    settings: MemberSettings
    config: AgentConfig
    beta, prior_scale, max_storage_mb = View(), View(), View()
    max_grad_norm: float
    #: The arguments that the class accepts but ignores, because it sets them itself
    self_set: ClassVar[tuple[str, ...]]
    policy_base: ClassVar[type[LearnerPolicy]]
    trainer_class: ClassVar[type[Trainer]]
    offline_trainer_class: ClassVar[type[Any]]
    #: The value that the class chose for ``gradient_steps``, or ``None`` if the user gave one
    _chosen_gradient_steps: int | None = None
    #: Whether an action space that is inferred from a dataset is a Box
    _has_box_actions = False
    #: Whether the model has ever taken a step in an environment
    _has_acted = False

    def _finish_construction(self, given: dict[str, Any], config: Any) -> None:
        """Finish a subclass's constructor. ``given`` holds those of its arguments that are not ``None``."""
        self.config, self._chooses_steps = self.policy_base.config_class.read(config), "n_steps" not in given
        self._chosen_gradient_steps = None if "gradient_steps" in given else self.gradient_steps
        self._given = [*given, *given.get("policy_kwargs", ())]
        self._logs: dict[str, float] = {}
        if given.get("_init_setup_model"):
            self._setup_model()

    @property
    def n_chains(self) -> int:
        return self.settings.n_chains

    def _read_settings(self) -> None:
        super()._read_settings()
        if not issubclass(self.policy_class, self.policy_base):
            allowed = f"one of {list(self.policy_aliases)} or derive from {self.policy_base.__name__}"
            checks.refuse("policy", self.policy_class, allowed)
        if nested := self.policy_kwargs.keys() & {*self.settings.readers(), "config"}:
            where = f"{type(self).__name__} itself, and not in `policy_kwargs`"
            raise ValueError(f"{checks.listed(sorted(nested))}: give this to {where}.")
        readers = {"gamma": checks.fraction, "batch_size": checks.count}
        vars(self).update(checks.read_all(readers, {name: getattr(self, name) for name in readers}))
        self.config = self._read_config()
        self.policy_kwargs = self.policy_kwargs | {"settings": self.settings, "config": self.config}

    def _read_config(self) -> AgentConfig:
        """Return the config. Changes that are passed to ``load`` apply to the saved config, and not to the defaults."""
        read, saved = self.policy_base.config_class.read, self._saved_header.get("config")
        config, before = read(self.config, saved), read(saved)
        for name in STRUCTURAL if self._saved_header else ():
            if getattr(config, name, None) != getattr(before, name, None):
                checks.refuse(name, getattr(config, name), f"{getattr(before, name)}, as the saved weights need")
        return config

    def _setup_model(self) -> None:
        # `_sample_batch` computes n-step returns from any plain buffer. SB3 would refuse `n_steps` for Dict observations, or
        # warn that it has no effect, so the value is hidden from SB3 during setup.
        n_steps = checks.count("n_steps", self.n_steps)
        if self.replay_buffer_class is None or replay.is_plain(self.replay_buffer_class):
            self.n_steps = 1
        super()._setup_model()
        self.n_steps = n_steps
        self._intervals = Intervals()
        self._follow_environments()
        unused = self.self_set + (() if self.policy.learner.moving.trains_extractor() else _FOR_EXTRACTOR)
        if ignored := [name for name in self._given if name in unused]:
            warnings.warn(f"{checks.listed(ignored)}: no effect, as {type(self).__name__} sets its own.", stacklevel=4)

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
        if self.is_taking_over:
            self._trust.record(cast(np.ndarray, self._last_episode_starts), self._paid(reward), dones, self.config)
        self._last_episode_starts, self._has_acted = dones, True

    def _paid(self, reward: np.ndarray) -> np.ndarray:
        """Return the latest step's rewards as the environments gave them, before any ``VecNormalize``."""
        return reward if self._vec_normalize_env is None else self._vec_normalize_env.get_original_reward()

    def _follow_environments(self) -> None:
        """Unless the user has set ``gradient_steps``, make it the number of environments, to keep the replay ratio fixed."""
        if self.gradient_steps == self._chosen_gradient_steps:
            self.gradient_steps = self._chosen_gradient_steps = self.n_envs

    def _setup_learn(self, *args: Any, **kwargs: Any) -> tuple[int, BaseCallback]:
        self._follow_environments()
        return super()._setup_learn(*args, **kwargs)

    def _trainer(self) -> Trainer:
        return cast(Trainer, self._log_trainer()) if self._is_offline else self.trainer_class(self.policy, self.gamma)

    def _log_trainer(self) -> LogTrainer:
        return self.offline_trainer_class(self.policy, self.gamma, self._has_never_acted())

    def _has_never_acted(self) -> bool:
        # Files of format 3 lack `_has_acted`, and only SB3's own attributes show their steps.
        return not (self._has_acted or self.is_taking_over or self._episode_num) and self._last_obs is None

    def _sample_batch(self, batch_size: int) -> replay.Batch:
        """Return the batch for one update."""
        buffer, trainer = self.replay_buffer, self._trainer()
        assert buffer is not None
        steps = [max(self.n_steps, getattr(buffer, "n_steps", 1))]
        if self._chooses_steps and steps == [1]:
            steps = trainer.steps()
        return replay.sample(buffer, batch_size, self.gamma, steps, self._vec_normalize_env, trainer.recent_share)

    def _adopt_returns(self, buffer: ReplayBuffer) -> None:
        """Skip a plain one-step buffer, from which ``_sample_batch`` can compute returns of any length."""
        if hasattr(buffer, "n_steps") or not replay.is_plain(buffer):
            super()._adopt_returns(buffer)

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        self.policy.set_training_mode(True)
        self.policy.learner.freeze_like(self.policy.ensemble)
        trainer = self._trainer()
        while trainer.critic.returns.moments.batches < self.config.first_batches:
            observe(trainer, self._sample_batch(batch_size))
        if self.teacher is not None and not self._trust.updates:
            self._imitate_teacher()
        if trainer.trains_extractor:
            self._update_learning_rate(self.policy.optimizer)
        for _ in range(gradient_steps):
            batch = self._sample_batch(batch_size)
            # Settling also measures the teacher's returns, so offline updates do not count, beyond marking its start.
            if self.is_taking_over and not (self._is_offline and self._trust.updates):
                self._trust.updates += 1
            with th.inference_mode(not trainer.trains_extractor):  # Autograd's overhead would be a tenth of the run time.
                record = update(trainer, batch, self.max_grad_norm)
            self._n_updates += 1
            if self._n_updates % LOG_STRIDE == 0 or not self._logs:
                self._logs = self._measure(record)
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        for name, value in self._logs.items():
            self.logger.record(f"train/{name}", value)

    def _imitate_teacher(self) -> None:
        """Fit a subclass's actor, if it has one, to the teacher. This runs before the first update of a takeover."""

    @th.no_grad()
    def _measure(self, record: Record) -> dict[str, float]:
        """Return the metrics of an update. Values are in the units of the rewards."""
        critic = self.policy.ensemble
        outputs = (critic.outputs(record.batch.inputs) * record.batch.directions).sum(2)
        return {
            "gain": self.policy.learner.gain,
            "loss": record.errors.square().mean().item() * critic.value_scale**2,
            "chain_std": spread(outputs).mean().item() * critic.value_scale,
            "return_size": critic.returns.moments.size,
        }

    @th.no_grad()
    def _in_parts(self, evaluate: Callable[[slice], th.Tensor], size: int, outputs: int) -> np.ndarray:
        """Return the members' (members, size, outputs) values of a batch, evaluated in chunks of rows to limit memory."""
        rows = max(_MAX_NUMBERS // (self.n_chains * self.policy.ensemble.widest), 1)
        values = np.empty((self.n_chains, size, outputs), np.float32)
        for start in range(0, size, rows):
            span = slice(start, start + rows)
            values[:, span] = evaluate(span).cpu().numpy()
        return values

    @classmethod
    def from_transitions(
        cls: type[SelfMember],
        data: sources.Data,
        policy: Any = "MlpPolicy",
        *,
        observation_space: Any = None,
        action_space: Any = None,
        **kwargs: Any,
    ) -> SelfMember:
        """Return a model with no environment, whose replay buffer holds ``data``. By default the spaces are inferred from it.

        :param data: What ``read_log`` returns, an SB3 replay buffer or the path of a saved one, a Minari dataset, or a mapping
            of arrays.
        :param kwargs: The constructor's arguments. There is no random warm-up unless ``learning_starts`` is given.
        """
        return building.from_transitions(cls, data, policy, observation_space, action_space, **kwargs)

    def _add_log(self, logged: dataset.Dataset) -> None:
        super()._add_log(logged)
        self._log_trainer()  # Creating the trainer gives the policy a behaviour model, which is saved with it from now on.

    @th.no_grad()
    def _fit_to_log(self, steps: int) -> None:
        assert self.replay_buffer is not None
        critic, size = self.policy.ensemble, most_rows(self.replay_buffer, MAX_ROWS, MAX_NUMBERS)
        rows = sample_rows(self.replay_buffer, self._vec_normalize_env, size)
        states = in_chunks(lambda part: critic.inputs(encoding.on_device(part, self.device)), rows.observations)
        some = th.randperm(len(states))[: _ROWS_PER_STEP * steps]
        self._log_trainer().fit(states, th.as_tensor(rows.actions, device=self.device), some, steps)

    def _usual_actions(self, states: Tensor) -> Tensor:
        """Return the behaviour policy's most likely actions at (n, features) states, in the replay buffer's format."""
        return self._log_trainer().usual_actions(states)

    def _clone_behaviour(self) -> None:
        """Replace the policy with the model of the behaviour policy that ``learn_offline`` has fitted."""
        self._log_trainer().clone_behaviour()

    def predict_table(self, table: Table, level: float = 0.95) -> pd.DataFrame:
        """Return the policy's action for each row of a table, under the action columns' own names, and these further columns:

        - ``value``, ``lower`` and ``upper``: the discounted return of that action, and its interval. A cost is negative.
        - ``supported``: whether the training data has rows like this one.
        - ``as_logged``: whether the action is the usual one in the logged data, because no other is clearly better.

        :param table: A DataFrame, or the path of a file that ``read_log`` reads. Columns are matched by name, and others are
            ignored. If earlier rows matter to the policy, give each episode's recent rows, with their actions.
        """
        return advice.predict_table(self, table, level)

    def _critic(self) -> Critic:
        raise NotImplementedError

    def _attachments(self) -> dict[str, Callable[[bool], Any]]:
        def intervals(is_named: bool) -> Any:
            return self._intervals.state_dict(self._critic(), saving_effort(is_named, self._is_learning))

        return {"intervals": intervals}

    def _load_attachments(self, path: saving.ModelPath) -> None:
        self._intervals.load_from_zip(path, self)

    @classmethod
    def load(cls: type[SelfMember], path: saving.ModelPath, *args: Any, **kwargs: Any) -> SelfMember:
        """Load a model, with the arguments of SB3's ``load``."""
        if "n_steps" in (changes := (kwargs.get("custom_objects") or {}) | kwargs):
            n_steps = checks.optional(checks.count)("n_steps", changes["n_steps"])
            kwargs |= {"n_steps": n_steps or 1, "_chooses_steps": n_steps is None}
        if "gradient_steps" in changes:
            kwargs["_chosen_gradient_steps"] = None
        kwargs["config"] = changes.get("config")  # The saved constants come from the file's header.
        return super().load(path, *args, **kwargs, _given=[name for name in kwargs if name in cls.self_set])

    def _values_to_save(self) -> dict[str, Any]:
        policy_kwargs = {name: value for name, value in self.policy_kwargs.items() if name not in ("settings", "config")}
        return super()._values_to_save() | {"policy_kwargs": policy_kwargs, "config": dict(vars(self.config))}

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_given", "_intervals"]
