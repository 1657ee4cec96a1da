"""The constants of the two agents, which ``config`` changes. None has a unit of the task's, so one set serves all tasks."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from sb3_coherent_lktd.agents.settings import MemberSettings
from sb3_coherent_lktd.common import checks
from sb3_coherent_lktd.common.settings import Settings, setting

SelfConfig = TypeVar("SelfConfig", bound="AgentConfig")

#: The constants that give a trained network's weights their shape or their meaning
STRUCTURAL = "output_scale", "state_scale", "random_features", "frozen_features", "action_scale"


@dataclass
class StepConfig(Settings):
    """A critic's weights move by g εJᵀ(εJJᵀ + R)⁻¹e: a gain g times the analysis of LKTD's Algorithm 1."""

    #: The gain g
    critic_gain: float = setting(0.4, checks.positive)
    #: R, over the mean diagonal of εJJᵀ
    critic_damping: float = setting(0.04, checks.positive)
    #: Gains fall as (1 + updates / this)^-1/2, as a filter's does, so that the weights settle. ``None`` holds them.
    gain_decay: float | None = setting(20_000.0, checks.optional(checks.positive))
    #: The first layer's share of εJJᵀ, where each other layer has 1. That layer alone tells similar inputs apart.
    first_layer_share: float = setting(2.0, checks.positive)
    #: A layer's ε is at most that of the most sensitive layer over this. Otherwise a layer that has almost no effect on the
    #: output would be overwritten in one step.
    min_trace: float = setting(1e-6, checks.between(0, 1))

    def decay(self, updates: int) -> float:
        return 1.0 if self.gain_decay is None else (1 + updates / self.gain_decay) ** -0.5


@dataclass
class TargetConfig(Settings):
    """What the critics learn from."""

    #: The share of a batch that favours new transitions, so that a discovery is learned soon after it is made
    recent_share: float = setting(0.2, checks.fraction)
    #: The rate of the critics' moving averages, which give the targets. It follows the root of a gain that adapts.
    target_rate: float = setting(0.125, checks.fraction)


@dataclass
class NormalizationConfig(Settings):
    """How the scales of the features and of the returns are found."""

    #: The value that a network's output of 1 stands for, as a share of the size of the returns
    output_scale: float = setting(0.25, checks.positive)
    #: The root mean square length of the normalized features. The longer they are, the finer the networks tell states apart.
    state_scale: float = setting(1.0, checks.positive)
    #: Whether an output of 0 stands for the mean return. If not it stands for 0, and a shift of the rewards matters.
    centre_values: bool = setting(True, checks.flag)
    #: The batches that set the scales and condition the priors before the first step
    first_batches: int = setting(20, checks.count)
    #: The features' scales follow each of the first so many batches, and then one batch in every interval.
    early_batches: int = setting(64, checks.whole)
    normalization_interval: int = setting(8, checks.count)


@dataclass
class PriorConfig(Settings):
    """Each member's random function, whose size is the argument ``prior_scale``."""

    #: The rarely active features that a prior has beside the inputs
    random_features: int = setting(64, checks.count)
    #: The variance of the noise in the priors' conditioning, over their own. A prior that lingers near the data misleads a
    #: search, and is harmless in a log.
    prior_damping: float = setting(1e-3, checks.positive)
    offline_prior_damping: float = setting(0.02, checks.positive)


@dataclass
class CloningConfig(Settings):
    """How a log's behaviour, and the safe policy, are fitted with Adam."""

    #: The first step size, which needs no tuning as the inputs and the hidden layers are normalized
    cloning_step_size: float = setting(5e-3, checks.positive)
    cloning_batch_size: int = setting(256, checks.count)


@dataclass
class TakeoverConfig(Settings):
    """How an agent leaves the controller, or the safe policy from a log, that it has taken over from."""

    #: The updates in which the critics learn the teacher's values, before the policy may change
    settling_updates: int = setting(500, checks.whole)
    #: A choice is left for one whose lead is so many of the members' standard deviations.
    takeover_lead: float = setting(1.0, checks.non_negative)
    #: The least standard deviation of the noise on numbers in [-1, 1]
    least_noise: float = setting(0.05, checks.positive)
    #: The share of the steps that try another choice: at first, and at most. It doubles every so many updates.
    first_trials: float = setting(0.01, checks.fraction)
    most_trials: float = setting(0.3, checks.fraction)
    trials_doubling: float = setting(600.0, checks.positive)
    #: The first radius of the trust region around the teacher's actions, which is also the least
    least_radius: float = setting(0.1, checks.positive)
    #: The radius grows by a factor of e in so many steps, for each standard deviation by which the episodes' returns are
    #: above the teacher's less the tolerated loss, which is in standard deviations too.
    radius_steps: float = setting(1000.0, checks.positive)
    tolerated_loss: float = setting(0.15, checks.non_negative)
    #: The noise is as large as the running mean of the actor's distance from the teacher. This is that mean's rate, and the
    #: distance at which what the actor has failed to imitate no longer counts.
    distance_rate: float = setting(0.002, checks.fraction)
    free_distance: float = setting(0.4, checks.positive)


@dataclass
class AgentConfig(StepConfig, TargetConfig, NormalizationConfig, PriorConfig, CloningConfig, TakeoverConfig):
    """What both agents have."""

    @classmethod
    def read(cls: type[SelfConfig], changes: Any, base: Mapping[str, Any] | None = None) -> SelfConfig:
        """Return the defaults with a user's changes. A wrong value is refused, and an unknown key with the nearest one.

        :param base: Values that take the place of the defaults.
        """
        changes = vars(changes) if isinstance(changes, cls) else {} if changes is None else changes
        if not isinstance(changes, Mapping):
            checks.refuse("config", changes, "a mapping, such as {'critic_gain': 0.2}")
        for key in changes:
            if key in MemberSettings.readers():
                raise ValueError(f"`{key}` is an argument of the class itself. Move it out of `config`.")
            if key not in cls.readers():
                raise ValueError(f"`config` has no `{key}`. {checks.suggestion(str(key), cls.readers())}")
        return cls(**{**(base or {}), **changes})


@dataclass
class DQNConfig(AgentConfig):
    """The constants of ``CoherentDQN``."""

    critic_gain: float = setting(0.25, checks.positive)
    gain_decay: float | None = setting(None, checks.optional(checks.positive))
    recent_share: float = setting(0.3, checks.fraction)

    #: Whether each transition belongs to half of the members for good, which makes their spread a bootstrap
    bootstrap: bool = setting(True, checks.flag)
    #: The gain starts at ``critic_gain``, and moves between these limits. It rises while the cosine between the new errors
    #: and the weights' lead over their average is above the balance. The rate is that of its logarithm, and 0 holds it.
    min_gain: float = setting(0.07, checks.positive)
    max_gain: float = setting(0.4, checks.positive)
    gain_balance: float = setting(-0.07, checks.between(-1, 1))
    gain_rate: float = setting(0.05, checks.non_negative)

    #: Half of the members get one more step in their targets for each such stretch of the horizon, up to a limit.
    horizon_per_step: float = setting(15.0, checks.positive)
    max_steps: int = setting(5, checks.count)
    #: With an extractor that has weights, the gaps between actions count once more for each such stretch, up to this.
    max_gap_factor: float = setting(5.0, checks.positive)

    #: Most numbers of an observation that a prior sees, if the extractor has weights. With 0 it sees the learned features.
    frozen_features: int = setting(1024, checks.whole)
    #: What may be left of the priors at tried actions, over the size of the returns. Each target's maximum adds it up over
    #: the horizon, so the priors are scaled down to that after every so many batches, or with 0 never.
    prior_tolerance: float = setting(0.0125, checks.positive)
    shrink_interval: int = setting(128, checks.whole)
    #: The batches after which each prior passes to the next member, or 0 for never. The member that is optimistic about a
    #: state may not be one that has learned to reach it.
    prior_rotation: int = setting(1500, checks.whole)
    #: Whether a target's optimism counts only beyond the batch's mean. If not, it can add up to values that no policy earns.
    centre_optimism: bool = setting(True, checks.flag)
    #: The size of Gumbel noise on the values while training, over the mean TD error. Without it, actions that are nearly the
    #: best are never tried, so their Q-values go stale.
    dither: float = setting(0.5, checks.non_negative)

    #: With a log, a target's action loses this share of its uncertainty for each step of the horizon beyond the first
    #: stretch. Errors add up over a long horizon, while over a short one caution would only keep the values below Q*.
    caution: float = setting(0.06, checks.non_negative)
    #: The limit on the logarithm of how much rarer an action is than the commonest, which is infinite if the log lacks it
    max_rarity: float = setting(5.0, checks.non_negative)
    #: The safe policy leaves the usual action for one whose lead is so many of its standard deviations, times the root of
    #: how much more often the usual one is taken.
    required_lead: float = setting(0.5, checks.non_negative)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.gain_rate and not self.min_gain <= self.critic_gain <= self.max_gain:
            allowed = f"from `min_gain`={self.min_gain} to `max_gain`={self.max_gain}, unless `gain_rate` is 0"
            checks.refuse("critic_gain", self.critic_gain, allowed)


@dataclass
class ActorConfig(Settings):
    """The actor takes the same step as the critics, along the slope of their mean."""

    #: About how far a step moves the actions of its batch, before the tanh
    actor_gain: float = setting(0.3, checks.positive)
    actor_damping: float = setting(1.0, checks.positive)
    #: The rows of a batch that the actor learns from
    actor_rows: int = setting(64, checks.count)
    #: The pull of the actions towards the middle of their range. Without it the tanh saturates, and has no slope left.
    centring: float = setting(0.01, checks.non_negative)
    #: The rates of the actor's two moving averages: that in the targets, and the steadier one in ``predict``
    actor_target_rate: float = setting(0.05, checks.fraction)
    actor_averaging: float = setting(0.003, checks.fraction)
    #: Early on the second rate is this over the number of updates, so that the untrained weights are soon forgotten.
    first_averaging: float = setting(20.0, checks.non_negative)


@dataclass
class NoiseConfig(Settings):
    """The noise on actions that are scaled to [-1, 1]."""

    #: The standard deviation in a calm episode. It starts at 1, and its excess over this halves every so many updates.
    calm_noise: float = setting(0.3, checks.non_negative)
    noise_half_life: float = setting(750.0, checks.positive)
    #: The share of that variance which is on the actor's last layer, and lasts
    lasting_share: float = setting(0.5, checks.fraction)
    #: The standard deviation in a bold episode, all of which lasts
    bold_noise: float = setting(1.5, checks.non_negative)
    #: How many bold episodes may follow one another. With 0 there are none.
    bold_episodes: int = setting(1, checks.whole)

    def noise_std(self, updates: int) -> float:
        return self.calm_noise + (1 - self.calm_noise) * 0.5 ** (updates / self.noise_half_life)


@dataclass
class DDPGConfig(AgentConfig, ActorConfig, NoiseConfig):
    """The constants of ``CoherentDDPG``."""

    min_trace: float = setting(3e-3, checks.between(0, 1))
    state_scale: float = setting(2.0, checks.positive)

    #: The length of a corner of the actions' box among the critics' inputs
    action_scale: float = setting(2.2, checks.positive)
    #: The steps in a target, unless ``n_steps`` is given
    target_steps: int = setting(3, checks.count)
    #: The standard deviation of the noise on a target's action, which makes a narrow peak of a critic worth little
    target_noise: float = setting(0.1, checks.non_negative)

    #: With a log, the actor leaves the usual action for one whose lead is so many of its standard deviations.
    required_lead: float = setting(1.0, checks.non_negative)
    #: How far it may go from a log with little variety: this share of the radius that holds most of the logged actions.
    #: The gain grows with the step, and the loss from drifting to other states with its square.
    trust_radius: float = setting(0.18, checks.fraction)
    #: The steps in a target on such a log. The values are then the behaviour's own, so long returns have no bias.
    behaviour_steps: int = setting(5, checks.count)
