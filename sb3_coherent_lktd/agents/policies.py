"""What the policies with an ensemble critic share."""

from dataclasses import astuple
from typing import Any, ClassVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import Schedule

from sb3_coherent_lktd.agents.config import AgentConfig
from sb3_coherent_lktd.agents.learner import Learner
from sb3_coherent_lktd.agents.members import Members
from sb3_coherent_lktd.agents.settings import MemberSettings
from sb3_coherent_lktd.agents.trust import Trust
from sb3_coherent_lktd.common import migrations
from sb3_coherent_lktd.common.action_codec import codec_for


class LearnerPolicy(BasePolicy):
    """The base of both agents' policies. List it before the SB3 policy in a class's bases.

    Its optimizer trains only the features extractor, if that has weights.
    """

    config_class: ClassVar[type[AgentConfig]]
    settings_class: ClassVar[type[MemberSettings]] = MemberSettings
    learner_class: ClassVar[type[Learner]] = Learner
    #: How far the policy may depart from its teacher, during a takeover
    trust: Trust | None = None

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        *args: Any,
        settings: MemberSettings | None = None,
        config: Any = None,
        **kwargs: Any,
    ) -> None:
        #: The codec of a Dict, Tuple or integer Box action space, or ``None``. With a codec, ``action_space`` and the
        #: networks' actions are flat, and only ``predict`` returns actions of the task's own space.
        self.codec = codec_for(action_space)
        self.task_action_space = action_space
        self.settings = settings or self.settings_class()
        self.config = config if isinstance(config, self.config_class) else self.config_class.read(config)
        super().__init__(observation_space, self.codec.flat_space if self.codec else action_space, *args, **kwargs)

    def task_actions(self, actions: np.ndarray) -> Any:
        """Convert one action of ``action_space``, or a batch of them, to the task's own space."""
        return self.codec.decode(actions, np.ndim(actions) > len(self.action_space.shape or ())) if self.codec else actions

    def from_stored(self, flat: np.ndarray) -> np.ndarray:
        """Convert (n, dimensions) actions in the replay buffer's format to a batch of the task's actions."""
        space: Any = self.action_space
        actions = flat.reshape(-1, *space.shape)
        if isinstance(space, spaces.Box):
            actions = self.unscale_action(actions).clip(space.low, space.high)
        return self.task_actions(actions.astype(space.dtype))

    def stored_actions(self, actions: Any, name: str = "actions") -> np.ndarray:
        """Convert a batch of the task's actions to (n, dimensions), in the replay buffer's format."""
        if self.codec:
            return self.codec.encode(actions, name)
        actions = np.reshape(actions, (-1, *(self.action_space.shape or ())))
        is_box = isinstance(self.action_space, spaces.Box)
        return (self.scale_action(actions).astype(np.float32) if is_box else actions.astype(np.int64)).reshape(
            len(actions), -1
        )

    @property
    def ensemble(self) -> Members:
        """The moving average of the members. It is their target network, and is also used for acting and for the intervals."""
        raise NotImplementedError

    def _build_learner(self, moving: Members, lr_schedule: Schedule) -> None:
        self.ensemble.set_training_mode(False)
        self.learner = self.learner_class(moving, self.ensemble)
        self.optimizer = self.optimizer_class(moving.parameters(), lr=lr_schedule(1), **self.optimizer_kwargs)  # type: ignore[call-arg]
        self.optimizer.register_step_pre_hook(self._refuse_gradients)
        self.optimizer.register_load_state_dict_pre_hook(migrations.update_optimizer_state)
        self.ensemble.register_load_state_dict_post_hook(self.learner.restart)
        self.ensemble.features_extractor.register_load_state_dict_post_hook(self.learner.restart_extractor)

    def _refuse_gradients(self, *_: Any) -> None:
        if self.ensemble.q_net.layers()[0][0].grad is not None:
            raise ValueError(
                "A `train` of its own cannot descend on this critic, which is a moving average. Use the class's `train`, "
                "and override `_sample_batch` to change what it learns from."
            )

    def set_training_mode(self, mode: bool) -> None:
        self.learner.moving.features_extractor.train(mode)
        self.training = mode

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.trust is not None:
            destination[f"{prefix}trust"] = th.tensor(astuple(self.trust), dtype=th.float64)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        """The trust belongs to the weights that earned it. So a takeover goes on from theirs, or starts again without one."""
        saved = state.pop(f"{prefix}trust", None)
        if self.trust is not None:
            self.trust = Trust(self.config.least_radius) if saved is None else Trust(*saved.tolist())
        super()._load_from_state_dict(state, prefix, *args)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        ours = {"action_space": self.task_action_space, "settings": self.settings, "config": dict(vars(self.config))}
        return super()._get_constructor_parameters() | ours
