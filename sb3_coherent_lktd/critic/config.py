"""The constants of the ensemble critic. None has a unit of the task's, so one set serves all tasks."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class CriticConfig:
    """A member's weights move by a gain times εJᵀ(εJJᵀ + R)⁻¹e: the analysis of LKTD's Algorithm 1, with ε and R per batch.

    The defaults are those of ``CoherentDQN``. Saved weights are read by the first four fields, so a change to one of
    them needs a migration.
    """

    #: The perceptrons' unit, as a share of the size of the returns
    output_unit: float = 0.25
    #: The rarely active features that a prior has beside the inputs
    random_features: int = 64
    #: Most numbers of an observation that a prior sees, if the extractor has weights. With 0 it sees the learned features.
    frozen_features: int = 1024
    #: The number of different ways to halve the members. It is a prime, so that no period of the data meets it.
    halvings: int = 4093

    #: Whether each transition belongs to half of the members for good, which makes their spread a bootstrap.
    #: If not, every member learns from all of the data, and takes a quarter of each batch.
    bootstrap: bool = True
    #: The share of a batch that favours new transitions, so that a discovery is learned before it is forgotten
    recent_share: float = 0.3

    #: R, over the mean diagonal of εJJᵀ
    damping: float = 0.04
    #: The first layer's share of εJJᵀ, where each other layer has 1. It alone tells similar inputs apart.
    first_layer_share: float = 2.0
    #: The gain starts at the first, and stays between the others. Equal limits hold it fixed.
    first_gain: float = 0.25
    min_gain: float = 0.07
    max_gain: float = 0.4
    #: How fast the gain's logarithm moves, and the cosine between the errors and the weights' lead at which it rests
    gain_rate: float = 0.05
    gain_balance: float = -0.07
    #: Gains also fall as (1 + updates / this)^-1/2, as a filter's does, so that the weights settle.
    gain_decay: float = math.inf
    #: The averaged weights, which are also the targets', move by this times the root of the gain.
    averaging: float = 0.25

    #: The batches that set the units and the priors before the first step
    first_batches: int = 20
    #: The units and the priors see each of the first batches, while the scales are still rough, and then one in so many.
    early_batches: int = 64
    units_interval: int = 8
    prior_interval: int = 1
    #: From this batch on, the last layers make up for a drift of the returns' unit, so that the values stay as they are.
    settled_batches: int = 500

    #: The noise of the priors' conditioning. A prior that lingers near the data misleads a search, and is harmless in a log.
    prior_damping: float = 1e-3
    offline_prior_damping: float = 0.02
    #: What may be left of the priors at tried actions, over the size of the returns, since each target's maximum adds it up
    #: over the horizon. After every so many batches they shrink to that, or with 0 never.
    prior_tolerance: float = 0.0125
    shrink_interval: int = 128
    #: The batches between two rotations of the priors among the members. Without them, the member that is optimistic about
    #: a state may never have learned to reach it. 0 for none.
    prior_rotation: int = 1500

    #: Half of the members get one more step in their targets for each such stretch of the horizon, up to a limit.
    horizon_per_step: int = 15
    max_steps: int = 5
    #: The limit on :attr:`Members.gap_factor`, which is the number of such stretches
    max_gap_factor: float = 5.0
    #: The temperature of the training actions, over the mean TD error. Without it the values of close seconds drift.
    dither: float = 0.5

    #: With a log, a target's action loses this much of the doubt about it for each step of the horizon beyond the first
    #: stretch. Errors add up over a long horizon. Over a short one, caution would only keep the values below Q*.
    caution: float = 0.06
    #: The share of the doubt about a rarely logged action that is added to the members' standard deviation
    widening: float = 0.25
    #: The limit on an action's rarity, which is infinite for one that the log lacks
    max_rarity: float = 5.0
    #: The safe policy leaves the usual action for one whose lead is so many of its standard deviations, times the root of
    #: how much more often the usual one is taken.
    proof: float = 0.5

    def decay(self, updates: int) -> float:
        return (1 + updates / self.gain_decay) ** -0.5


@dataclass(frozen=True)
class ActorCriticConfig(CriticConfig):
    """Those of ``CoherentDDPG``. Actions are scaled to [-1, 1]. Saved weights are read by ``action_length`` too."""

    #: How much an action weighs among the critic's inputs. Its effect is small beside the state's, and is all that the
    #: actor learns from, so it weighs more.
    action_length: float = 2.2
    #: The hidden layers, unless ``net_arch`` is given
    actor_arch: tuple[int, ...] = 64, 64
    critic_arch: tuple[int, ...] = 128, 128

    frozen_features: int = 0
    max_gap_factor: float = 1.0
    #: The actor climbs the members' mean, which is most accurate if each has seen all of the data.
    bootstrap: bool = False
    recent_share: float = 0.2
    first_gain: float = 0.4
    min_gain: float = 0.4
    max_gain: float = 0.4
    averaging: float = 0.2
    prior_interval: int = 8
    shrink_interval: int = 0
    prior_rotation: int = 0
    gain_decay: float = 20_000

    #: The steps in a target, and the standard deviation of the noise on its action
    steps: int = 3
    target_noise: float = 0.1
    #: On a task whose episodes can end, a bootstrapped error counts by this share more if the value was too high, and by as
    #: much less if too low. The values are then an expectile, below the mean.
    asymmetry: float = 0.3

    #: The rows of a batch that the actor learns from
    actor_rows: int = 64
    #: About how far a step moves the actions of its batch, before the tanh
    actor_gain: float = 0.18
    actor_damping: float = 0.04
    #: The pull of the actions towards the middle of their range. Without it the tanh saturates, and has no slope left.
    centring: float = 0.01
    #: The actor climbs the members' mean less so many standard deviations, which keeps it from exploiting their errors.
    #: In a search it climbs the mean plus so many, and so heads for what is unknown.
    pessimism: float = 1.0
    optimism: float = 1.0
    #: A bold episode is a search. So is all of training, by degrees, as the share of rewards that are not 0 falls below this.
    sparse_share: float = 0.2
    #: What the targets' steps, and the factor on the priors, then rise to. A far reward has to pull from far away.
    sparse_steps: int = 10
    sparse_prior: float = 10.0
    #: The rates of the actor's two moving averages: that in the targets, and that in ``predict``, which is steadier.
    actor_target_rate: float = 0.05
    actor_averaging: float = 0.003
    #: Early on the second is this over the number of updates, so that it soon forgets weights that knew nothing.
    first_averaging: float = 20

    #: The standard deviation of a calm episode's noise. It starts at 1, and its excess halves every so many updates.
    calm_noise: float = 0.2
    noise_half_life: int = 750
    #: What it falls to where rewards are sparse
    sparse_noise: float = 0.3
    #: The share of its variance that lasts
    lasting_share: float = 0.5
    #: The standard deviation of a bold episode's noise, all of which lasts
    bold_noise: float = 1.5

    #: With a log, the actor leaves the usual action for one whose lead is so many of its standard deviations.
    proof: float = 1.0
    #: How far it may go from a narrow log: this share of the radius that holds most logged actions around the usual one
    reach: float = 0.4
    #: The steps in a target on a narrow log. The values are then the behaviour's own, so long returns have no bias.
    behaviour_steps: int = 5

    def noise_std(self, updates: int, sparsity: float) -> float:
        last = self.calm_noise + sparsity * (self.sparse_noise - self.calm_noise)
        return last + (1 - last) * 0.5 ** (updates / self.noise_half_life)
