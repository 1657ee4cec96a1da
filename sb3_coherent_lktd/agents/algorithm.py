"""What the algorithms with an ensemble critic share: their settings, and the way from a replay buffer to new weights."""

import warnings
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

import numpy as np
import pandas as pd
import torch as th
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import DictReplayBuffer, ReplayBuffer
from torch import Tensor

from sb3_coherent_lktd.agents.policies import LearnerPolicy
from sb3_coherent_lktd.common import checks, replay, saving
from sb3_coherent_lktd.common.settings import View
from sb3_coherent_lktd.critic.behaviour import spread
from sb3_coherent_lktd.critic.calibration import Encoded, observe
from sb3_coherent_lktd.critic.learner import Record, Share
from sb3_coherent_lktd.critic.settings import MemberSettings
from sb3_coherent_lktd.critic.targets import Bounded, Rule, td_targets
from sb3_coherent_lktd.lstd import encoding
from sb3_coherent_lktd.lstd.steps import in_chunks
from sb3_coherent_lktd.offline import building, sources
from sb3_coherent_lktd.offline.training import OfflineAlgorithm
from sb3_coherent_lktd.posterior.critics import Critic
from sb3_coherent_lktd.posterior.intervals import Intervals, read_buffer
from sb3_coherent_lktd.tables import advice
from sb3_coherent_lktd.tables.files import Table

SelfMember = TypeVar("SelfMember", bound="MemberAlgorithm")

#: The updates between two measurements for the logs
LOG_STRIDE = 25
#: Most numbers in one layer's output, or in the features, of one evaluation
_MAX_NUMBERS = 2**21
#: Most rows that the safe policy is fitted to, and most numbers in their observations
MAX_ROWS, MAX_NUMBERS = 50_000, 2**26
#: The rows for each step of that fit
_ROWS_PER_STEP = 50
_FOR_EXTRACTOR = "learning_rate", "max_grad_norm", "optimizer_class", "optimizer_kwargs"


class MemberAlgorithm(OfflineAlgorithm):
    """It comes before the SB3 algorithm in a class's bases. A subclass chooses the targets' rule and their steps."""

    policy: LearnerPolicy
    settings: MemberSettings
    beta, prior_scale, max_storage_mb = View(), View(), View()
    max_grad_norm: float
    #: The arguments that the class accepts, and sets for itself
    self_set: ClassVar[tuple[str, ...]]
    policy_base: ClassVar[type[LearnerPolicy]]
    #: Whether the actions that a log shows are taken for a Box's
    _has_box_actions = False

    def _finish_construction(self, given: dict[str, Any]) -> None:
        """End a subclass's constructor, whose arguments that are not ``None`` are ``given``."""
        self._chooses_steps = "n_steps" not in given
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
        if nested := self.policy_kwargs.keys() & self.settings.readers():
            where = f"{type(self).__name__} itself, and not in `policy_kwargs`"
            raise ValueError(f"{checks.listed(sorted(nested))}: give this to {where}.")
        readers = {"gamma": checks.fraction, "batch_size": checks.count, "n_steps": checks.count}
        vars(self).update(checks.read_all(readers, {name: getattr(self, name) for name in readers}))
        if self.replay_buffer_class is None and isinstance(self.observation_space, spaces.Dict):
            self.replay_buffer_class = DictReplayBuffer  # SB3 would refuse `n_steps`, but the returns are not the buffer's.
        self.policy_kwargs = self.policy_kwargs | {"settings": self.settings}

    def _setup_model(self) -> None:
        super()._setup_model()
        self._intervals = Intervals()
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
        self._last_episode_starts = dones

    def _default_steps(self) -> set[int]:
        """Return the numbers of steps that the members' targets span in turn, if the user gave none."""
        raise NotImplementedError

    def _target_rule(self, batch: replay.Batch) -> Rule:
        raise NotImplementedError

    def _asymmetry(self, batch: Encoded, share: Share) -> th.Tensor | None:
        """Return how much more an overestimate counts than an underestimate, as :meth:`Learner.update` takes it."""
        return None

    def _sample_batch(self, batch_size: int) -> replay.Batch:
        """Return what one update learns from."""
        buffer = self.replay_buffer
        assert buffer is not None
        steps = {max(self.n_steps, getattr(buffer, "n_steps", 1))}
        if self._chooses_steps and steps == {1}:
            steps = self._default_steps()
        recent = 0.0 if self._is_offline else self.policy.config.recent_share
        return replay.sample(buffer, batch_size, self.gamma, sorted(steps), self._vec_normalize_env, recent)

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        self.policy.set_training_mode(True)
        critic, learner = self.policy.ensemble, self.policy.learner
        learner.freeze_like(critic)
        while critic.units.batches < critic.config.first_batches:
            observe(critic, learner.moving, self._sample_batch(batch_size), self.gamma)
        if trains_extractor := learner.moving.trains_extractor():
            self._update_learning_rate(self.policy.optimizer)
        for _ in range(gradient_steps):
            batch = self._sample_batch(batch_size)
            with th.inference_mode(not trains_extractor):  # The Kalman step needs no autograd, which is a tenth of its time.
                encoded = observe(critic, learner.moving, batch, self.gamma, self._is_offline)
                record = self._update(batch, encoded)
            self._n_updates += 1
            if self._n_updates % LOG_STRIDE == 0 or not self._logs:
                self._logs = self._measure(encoded, record)
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        for name, value in self._logs.items():
            self.logger.record(f"train/{name}", value)

    def _update(self, batch: replay.Batch, encoded: Encoded) -> Record:
        critic, learner, inputs = self.policy.ensemble, self.policy.learner, encoded.inputs
        share = learner.deal(batch.identities)
        rule = self._target_rule(batch)
        if isinstance(self.replay_buffer, HerReplayBuffer):
            # A relabelled step goes on past its goal, into states that no real step leaves. Nothing else holds their values.
            rule = Bounded(rule, *(end / critic.unit().item() for end in critic.units.rewards.return_range(self.gamma)))
        with th.no_grad():
            targets = td_targets(rule, critic, encoded, share.rows)
        if trains_extractor := learner.moving.trains_extractor():
            learned = learner.moving.learned_inputs(batch.observations)
            inputs = th.cat([learned, inputs[:, learned.shape[1] :]], 1)
        record = learner.update(critic, inputs, encoded.directions, targets, share, self._asymmetry(encoded, share))
        if trains_extractor:
            checks.check_finite("gradient", th.nn.utils.clip_grad_norm_(learner.parameters(), self.max_grad_norm).item())
            self.policy.optimizer.step()
            self.policy.optimizer.zero_grad()
        learner.average(critic)
        return record

    @th.no_grad()
    def _measure(self, batch: Encoded, record: Record) -> dict[str, float]:
        """Describe an update, in the units of the rewards."""
        critic = self.policy.ensemble
        values, unit = (critic.outputs(batch.inputs) * batch.directions).sum(2), critic.unit().item()
        return {
            "gain": record.gain,
            "loss": record.errors.square().mean().item() * unit**2,
            "chain_std": spread(values).mean().item() * unit,
            "return_size": critic.units.return_size.item(),
        }

    @th.no_grad()
    def _in_parts(self, evaluate: Callable[[slice], th.Tensor], size: int, outputs: int) -> np.ndarray:
        """Return the members' (members, size, outputs) values of a batch, from a few of its rows at a time."""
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
        """Return a model with no environment, whose buffer holds ``data``. The spaces default to what the data shows.

        :param data: What ``read_log`` returns, an SB3 replay buffer or the path of a saved one, a Minari dataset, or a
            mapping of arrays.
        :param kwargs: The constructor's arguments. There is no random warm-up unless ``learning_starts`` is given.
        """
        return building.from_transitions(cls, data, policy, observation_space, action_space, **kwargs)

    @property
    def _knows_only_logs(self) -> bool:
        return self._episode_num == 0 and self._last_obs is None

    @th.no_grad()
    def _fit_to_log(self, steps: int) -> None:
        assert self.replay_buffer is not None
        critic, size = self.policy.ensemble, min(MAX_ROWS, max(MAX_NUMBERS // spaces.flatdim(self.observation_space), 100))
        rows = read_buffer(self.replay_buffer, self._vec_normalize_env, size)
        states = in_chunks(lambda part: critic.inputs(encoding.on_device(part, self.device)), rows.observations)
        some = th.randperm(len(states))[: _ROWS_PER_STEP * steps]
        self._fit_policy(states, th.as_tensor(rows.actions, device=self.device), some, steps)

    def _fit_policy(self, states: Tensor, actions: Tensor, some: Tensor, steps: int) -> None:
        """Fit the model of the behaviour to the log's actions, and the safe policy at some of its states."""
        raise NotImplementedError

    def _usual_actions(self, states: Tensor) -> Tensor:
        """Return what the log's behaviour most likely does at (n, features), as a buffer holds actions."""
        raise NotImplementedError

    def _clone_behaviour(self) -> None:
        """Make the policy the model of the behaviour, as ``learn_offline`` has fitted it."""
        raise NotImplementedError

    def predict_table(self, table: Table, level: float = 0.95) -> pd.DataFrame:
        """Return a row for each of a table's, with the action under its own columns' names, and these further columns:

        - ``value``, ``lower`` and ``upper``: the discounted return of that action, and its interval. A cost is negative.
        - ``supported``: whether the log has rows like this one.
        - ``as_logged``: whether the action is what the log usually does there, for want of a clearly better one.

        :param table: A DataFrame, or the path of a CSV or a Parquet file. Columns go by name, and others are ignored.
        """
        return advice.predict_table(self, table, level)

    def _critic(self) -> Critic | None:
        raise NotImplementedError

    def _attachments(self) -> dict[str, Callable[[], Any]]:
        return {"intervals": lambda: self._intervals.state_dict(self._critic())}

    def _load_attachments(self, path: saving.ModelPath) -> None:
        self._intervals.load_from_zip(path, self)

    @classmethod
    def load(cls: type[SelfMember], path: saving.ModelPath, *args: Any, **kwargs: Any) -> SelfMember:
        """Load a model, with the arguments of SB3's ``load``."""
        if "n_steps" in (changes := (kwargs.get("custom_objects") or {}) | kwargs):
            n_steps = checks.optional(checks.count)("n_steps", changes["n_steps"])
            kwargs |= {"n_steps": n_steps or 1, "_chooses_steps": n_steps is None}
        return super().load(path, *args, **kwargs, _given=[name for name in kwargs if name in cls.self_set])

    def _values_to_save(self) -> dict[str, Any]:
        policy_kwargs = {name: value for name, value in self.policy_kwargs.items() if name != "settings"}
        return super()._values_to_save() | {"policy_kwargs": policy_kwargs}

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_given", "_intervals"]
