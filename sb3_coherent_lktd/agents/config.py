"""The constants of the two agents, which their ``config`` argument changes.

None of them is in the units of a task's observations, actions or rewards, so the same values serve all tasks.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from sb3_coherent_lktd.agents.settings import MemberSettings
from sb3_coherent_lktd.common import checks
from sb3_coherent_lktd.common.settings import Settings, setting

SelfConfig = TypeVar("SelfConfig", bound="AgentConfig")

#: The constants that fix the shape or the meaning of a trained network's weights, so that ``load`` may not change them
STRUCTURAL = "output_scale", "state_scale", "random_features", "frozen_features", "action_scale"


@dataclass
class StepConfig(Settings):
    """The Kalman step: a critic's weights move by g εJᵀ(εJJᵀ + R)⁻¹e.

    That is the step size g times the analysis (the Kalman update) of LKTD's Algorithm 1. J is the Jacobian of a batch's
    Q-values with respect to the weights, e holds the TD errors, ε is the weights' variance, with one value for each layer, and
    R is the variance of the measurement noise. Identifiers call the step size ``gain``.
    """

    #: The step size g: the share of the Kalman step that is taken
    critic_gain: float = setting(0.4, checks.positive)
    #: R, as a multiple of the mean diagonal of εJJᵀ
    critic_damping: float = setting(0.04, checks.positive)
    #: Step sizes decay as (1 + updates / this)^-1/2, so that the weights settle as in a Kalman filter. ``None`` turns the
    #: decay off.
    gain_decay: float | None = setting(20_000.0, checks.optional(checks.positive))
    #: The first layer's share of the trace of εJJᵀ, where each other layer has 1. It gets more because only that layer can
    #: tell similar inputs apart.
    first_layer_share: float = setting(2.0, checks.positive)
    #: A layer's ε is at most the most sensitive layer's ε divided by this. Otherwise a layer that has almost no effect on the
    #: output would be overwritten in one step.
    min_trace: float = setting(1e-6, checks.between(0, 1))

    def decay(self, updates: int) -> float:
        return 1.0 if self.gain_decay is None else (1 + updates / self.gain_decay) ** -0.5


@dataclass
class TargetConfig(Settings):
    """How batches are sampled, and how fast the target networks follow."""

    #: The share of a batch that is sampled with a bias to recent transitions, so that a discovery is soon learned from
    recent_share: float = setting(0.2, checks.fraction)
    #: The Polyak rate of the critics' moving averages, which are the target networks. If the step size adapts, this rate is
    #: multiplied by the square root of its ratio to ``critic_gain``.
    target_rate: float = setting(0.125, checks.fraction)


@dataclass
class NormalizationConfig(Settings):
    """How the features and the returns are normalized."""

    #: The value that a network's output of 1 stands for, as a share of the size of the returns
    output_scale: float = setting(0.25, checks.positive)
    #: The root mean square norm of the normalized features. A larger norm lets the networks tell closer states apart.
    state_scale: float = setting(1.0, checks.positive)
    #: Whether an output of 0 stands for the mean return. If not it stands for 0, and a shift of the rewards matters.
    centre_values: bool = setting(True, checks.flag)
    #: Whether the size of the returns is estimated as if successive rewards were fully correlated, or as if they were
    #: independent. The first is an upper estimate, and the second usually a lower one.
    correlated_rewards: bool = setting(True, checks.flag)
    #: How many batches initialize the normalization and condition the prior functions before the first update
    first_batches: int = setting(20, checks.count)
    #: The features' statistics are updated on each of the first ``early_batches`` batches, and after that on one batch in
    #: every ``normalization_interval``.
    early_batches: int = setting(64, checks.whole)
    normalization_interval: int = setting(8, checks.count)


@dataclass
class PriorConfig(Settings):
    """Each member's prior function: a fixed random function, added to its output and scaled by ``prior_scale``."""

    #: How many sparse random ReLU features a prior function uses, in addition to the inputs themselves
    random_features: int = setting(64, checks.count)
    #: The noise variance with which the prior functions are conditioned on being 0 at the data, relative to their own
    #: variance. It is small online, where a prior function that stays large near the data misleads exploration. Offline that
    #: does no harm.
    prior_damping: float = setting(1e-3, checks.positive)
    offline_prior_damping: float = setting(0.02, checks.positive)


@dataclass
class CloningConfig(Settings):
    """How Adam fits the model of a dataset's behaviour policy, and the safe policy."""

    #: The initial learning rate. It needs no tuning, because the inputs and the hidden layers are normalized.
    cloning_step_size: float = setting(5e-3, checks.positive)
    cloning_batch_size: int = setting(256, checks.count)


@dataclass
class TakeoverConfig(Settings):
    """How an agent moves away from its teacher: the controller, or the safe policy from a dataset, that it took over from."""

    #: For this many updates the policy stays fixed, while the critics learn the teacher's values.
    settling_updates: int = setting(500, checks.whole)
    #: A discrete action replaces the teacher's if its mean advantage exceeds this many standard deviations over the members,
    #: divided by the square root of the trust region's radius while that is below 1.
    takeover_lead: float = setting(1.0, checks.non_negative)
    #: Outside of training, continuous actions move the whole way from the teacher's only if their mean advantage is this many
    #: standard deviations over the members. With a smaller advantage they move a part of the way.
    convincing_lead: float = setting(8.0, checks.non_negative)
    #: The minimum standard deviation of the exploration noise on continuous actions, which are scaled to [-1, 1]
    least_noise: float = setting(0.05, checks.positive)
    #: The initial and the maximum share of the steps that try another discrete action. The share grows and shrinks with the
    #: radius of the trust region.
    first_trials: float = setting(0.01, checks.fraction)
    most_trials: float = setting(0.3, checks.fraction)
    #: The initial and minimum radius of the trust region around the teacher's actions
    least_radius: float = setting(0.1, checks.positive)
    #: After each episode the radius is multiplied by exp((z + ``tolerated_loss``) * steps / ``radius_steps``), where z is the
    #: episode's return minus the teacher's mean return, in standard deviations of the teacher's returns.
    radius_steps: float = setting(1000.0, checks.positive)
    tolerated_loss: float = setting(0.15, checks.non_negative)
    #: The exploration noise is as large as a running mean of the actor's distance from the teacher, which is updated at
    #: ``distance_rate``. Actions are corrected for the actor's imitation error, and that correction fades to 0 as the distance
    #: reaches ``free_distance``.
    distance_rate: float = setting(0.002, checks.fraction)
    free_distance: float = setting(0.4, checks.positive)


@dataclass
class AgentConfig(StepConfig, TargetConfig, NormalizationConfig, PriorConfig, CloningConfig, TakeoverConfig):
    """The constants that both agents have."""

    @classmethod
    def read(cls: type[SelfConfig], changes: Any, base: Mapping[str, Any] | None = None) -> SelfConfig:
        """Return the defaults with a user's changes applied.

        A wrong value raises an error. So does an unknown key, and the error suggests the closest known one.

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
    #: The prior functions are scaled by that size. If it is too large, what remains of them on the data inflates every target.
    correlated_rewards: bool = setting(False, checks.flag)

    #: The step size starts at ``critic_gain``, and adapts between ``min_gain`` and ``max_gain``. It rises while the cosine
    #: between a batch's TD errors and the outputs' recent change (trained minus averaged network) is above ``gain_balance``.
    #: ``gain_rate`` is the rate at which its logarithm changes, and 0 keeps it fixed.
    min_gain: float = setting(0.07, checks.positive)
    max_gain: float = setting(0.4, checks.positive)
    gain_balance: float = setting(-0.07, checks.between(-1, 1))
    gain_rate: float = setting(0.05, checks.non_negative)

    #: Half of the members use n-step targets, where n is the horizon divided by ``horizon_per_step``, up to ``max_steps``.
    horizon_per_step: float = setting(15.0, checks.positive)
    max_steps: int = setting(5, checks.count)
    #: If the features extractor has weights, the action gaps (the differences between a state's Q-values) are weighted in the
    #: gradient by the horizon divided by ``horizon_per_step``, up to this factor.
    max_gap_factor: float = setting(5.0, checks.positive)

    #: If the extractor has weights, the prior functions read the observation itself, averaged down to at most this many
    #: values. With 0 they read the learned features.
    frozen_features: int = setting(1024, checks.whole)
    #: How large the prior functions may remain at actions that have been tried, relative to the size of the returns. The
    #: maximum in each target adds this remainder up over the horizon. So every ``shrink_interval`` batches (0 for never) the
    #: prior functions are scaled down if they exceed the tolerance.
    prior_tolerance: float = setting(0.0125, checks.positive)
    shrink_interval: int = setting(128, checks.whole)
    #: Whether to subtract the batch's mean optimism from the targets (see ``targets.Greedy``). Otherwise the optimism can add
    #: up to values that no policy earns.
    centre_optimism: bool = setting(True, checks.flag)
    #: The scale of the Gumbel noise on the Q-values that choose actions in training, relative to the mean absolute TD error.
    #: Without this noise, actions that are nearly the best are never tried, so their Q-values go stale.
    dither: float = setting(0.5, checks.non_negative)

    #: Offline and in a takeover, whether each transition always goes to the same half of the members
    bootstrap: bool = setting(True, checks.flag)
    #: Offline, the choice of a target's action penalizes each action by this share of its uncertainty, for each step by which
    #: the horizon exceeds ``horizon_per_step``. Errors add up over a long horizon, while over a short one the penalty would
    #: only keep the values below Q*.
    caution: float = setting(0.06, checks.non_negative)
    #: The cap on an action's rarity: the logarithm of the commonest action's probability over its own. Without a cap it would
    #: be infinite for an action that the dataset lacks.
    max_rarity: float = setting(5.0, checks.non_negative)
    #: The safe policy replaces the behaviour's usual action with one whose advantage exceeds this many of its standard
    #: deviations, times sqrt(p(usual action) / p(that action) - 1).
    required_lead: float = setting(0.5, checks.non_negative)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.gain_rate and not self.min_gain <= self.critic_gain <= self.max_gain:
            allowed = f"from `min_gain`={self.min_gain} to `max_gain`={self.max_gain}, unless `gain_rate` is 0"
            checks.refuse("critic_gain", self.critic_gain, allowed)


@dataclass
class ActorConfig(Settings):
    """The actor takes the same Kalman step as the critics, along the gradient of their mean with respect to the action."""

    #: The actor's step size: roughly how far one update moves the actions of its batch, before the tanh
    actor_gain: float = setting(0.3, checks.positive)
    actor_damping: float = setting(1.0, checks.positive)
    #: About how many rows of a batch the actor learns from
    actor_rows: int = setting(64, checks.count)
    #: The strength of a pull on the actions towards the middle of their range. Without it the tanh saturates, and its gradient
    #: vanishes.
    centring: float = setting(0.01, checks.non_negative)
    #: The Polyak rates of the actor's two moving averages: the target actor, and the slower average that ``predict`` uses
    actor_target_rate: float = setting(0.05, checks.fraction)
    actor_averaging: float = setting(0.003, checks.fraction)
    #: Early on, the slower rate is this divided by the number of updates, so that the initial weights are soon forgotten.
    first_averaging: float = setting(20.0, checks.non_negative)


@dataclass
class NoiseConfig(Settings):
    """The exploration noise, on actions that are scaled to [-1, 1]. ``common.boldness`` explains calm and bold episodes."""

    #: The final standard deviation in a calm episode. It starts at 1, and its excess over ``calm_noise`` halves every
    #: ``noise_half_life`` updates.
    calm_noise: float = setting(0.3, checks.non_negative)
    noise_half_life: float = setting(750.0, checks.positive)
    #: The share of that variance which is temporally correlated noise on the actor's last layer. The rest is white noise.
    lasting_share: float = setting(0.5, checks.fraction)
    #: The standard deviation in a bold episode, where all of the noise is temporally correlated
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

    #: Actions are scaled as inputs to the critics, so that a corner of the action space has this norm.
    action_scale: float = setting(2.2, checks.positive)
    #: The n of the n-step targets, unless ``n_steps`` is given
    target_steps: int = setting(3, checks.count)
    #: The standard deviation of the target policy smoothing, as in TD3. It keeps narrow peaks of a critic out of the targets.
    target_noise: float = setting(0.1, checks.non_negative)

    #: Offline, the actor replaces the behaviour's usual action with one whose advantage exceeds this many of its standard
    #: deviations.
    required_lead: float = setting(1.0, checks.non_negative)
    #: How far the actor may move from a dataset with little variety, as a share of the radius that holds most of the logged
    #: actions. The gain grows linearly with the distance, but the loss from drifting to other states grows with its square.
    trust_radius: float = setting(0.18, checks.fraction)
    #: The n of the n-step targets on such a dataset. The critics then value the behaviour policy, so a large n adds no bias.
    behaviour_steps: int = setting(5, checks.count)
