"""What the policies with an ensemble critic share."""

from typing import Any, ClassVar

from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import Schedule

from sb3_coherent_lktd.agents.config import AgentConfig
from sb3_coherent_lktd.agents.learner import Learner
from sb3_coherent_lktd.agents.members import Members
from sb3_coherent_lktd.agents.settings import MemberSettings
from sb3_coherent_lktd.common import migrations


class LearnerPolicy(BasePolicy):
    """It comes before the SB3 policy in a class's bases. The optimizer is for the features extractor, if that has weights."""

    config_class: ClassVar[type[AgentConfig]]
    settings_class: ClassVar[type[MemberSettings]] = MemberSettings
    learner_class: ClassVar[type[Learner]] = Learner

    def __init__(self, *args: Any, settings: MemberSettings | None = None, config: Any = None, **kwargs: Any) -> None:
        self.settings = settings or self.settings_class()
        self.config = config if isinstance(config, self.config_class) else self.config_class.read(config)
        super().__init__(*args, **kwargs)

    @property
    def ensemble(self) -> Members:
        """The members' moving average, which acts, gives the intervals, and is their target."""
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

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | {"settings": self.settings, "config": dict(vars(self.config))}
