"""How each agent learns while it acts in an environment."""

import math

import numpy as np
import torch as th
from torch import Tensor

from sb3_coherent_lktd.agents.batches import Encoded
from sb3_coherent_lktd.agents.ddpg_policies import CoherentDDPGPolicy
from sb3_coherent_lktd.agents.dqn_policies import CoherentDQNPolicy
from sb3_coherent_lktd.agents.learner import Share
from sb3_coherent_lktd.agents.perceptrons import Trace
from sb3_coherent_lktd.agents.targets import ActorPolicy, Greedy, Rule
from sb3_coherent_lktd.agents.trainer import Trainer
from sb3_coherent_lktd.common.replay import Batch
from sb3_coherent_lktd.common.returns import horizon

#: How steeply the centring of the optimism fades as terminations shorten the horizon (see ``DQNTrainer.rule``). With this
#: exponent, a horizon that is 10% shorter leaves 43% of the centring, and one that is halved leaves none.
_CENTRING_POWER = 8


def next_masks(batch: Batch) -> np.ndarray | None:
    return None if batch.outcomes[0].masks is None else np.concatenate([item.masks for item in batch.outcomes])


class DQNTrainer(Trainer):
    """Each member's target is greedy in its own values, so that its prior function can lead it to states far from the data."""

    policy: CoherentDQNPolicy

    @property
    def is_cautious(self) -> bool:
        """Whether the policy leaves a teacher, or a dataset's behaviour, only by a margin of the members' spread."""
        return self.policy.trust is not None

    def _stretches(self) -> float:
        """Return the horizon divided by ``horizon_per_step``, and at least 1. The ends of episodes shorten the horizon."""
        return max(horizon(self.gamma * (1 - self.critic.returns.moments.end)) / self.policy.config.horizon_per_step, 1)

    @property
    def gap_factor(self) -> float:  # type: ignore[override]
        """The extra weight of the action gaps in the gradient.

        Over a long horizon the gaps are small compared with the state's value, so an extractor would learn only that value.
        """
        return min(self._stretches(), self.policy.config.max_gap_factor) if self.trains_extractor else 1.0

    def steps(self) -> list[int]:
        """Return the n of the n-step targets: as a rule 1 for half of the members, and more for the others.

        One-step targets overestimate, because they maximize over noisy values. Longer ones underestimate, because they value
        the behaviour policy. All members with the same n share that bias, so only a mix has a spread that covers it. The
        exception is an extractor with weights, which learns much sooner if no member has one-step targets.
        """
        longest = min(int(self._stretches()), self.policy.config.max_steps)
        return [longest] if self.trains_extractor or longest == 1 else [1, longest]

    def share(self, batch: Batch) -> Share:
        """Use the bootstrap only for a cautious policy, which needs the members' spread to show the noise in the data.

        It would harm exploration: a member could not follow its optimism along a path whose few transitions belong to others.
        """
        if self.is_cautious and self.policy.config.bootstrap:
            return self.policy.learner.bootstrap_share(batch.identities)
        return self.policy.learner.even_share(len(batch.actions), 2)

    def rule(self, batch: Batch) -> Rule:
        """Return the greedy rule, which centres the optimism only where episodes rarely terminate.

        Subtracting the mean optimism acts as a cost on every step. Where episodes can terminate, that would teach the agent to
        end them, and the optimism also has fewer steps to add up over. So the centring fades steeply as terminations shorten
        the horizon.
        """
        share = min(horizon(self.critic.returns.moments.discount) / horizon(self.gamma ** self.steps()[0]), 1.0)
        centring = round(share**_CENTRING_POWER, 2) * self.policy.config.centre_optimism
        return Greedy(self.policy.q_net.encoding, next_masks(batch), centring=centring)

    def gain(self, trace: Trace, directions: Tensor, errors: Tensor) -> float:
        """Return the adapted step size.

        It rises while the new TD errors point the way in which the trained networks have already moved from their averages,
        and falls when the errors are noise.
        """
        config = self.policy.config
        if not config.gain_rate:
            return config.critic_gain
        lead = (trace.outputs - self.critic.q_net(trace.inputs[0])).mul_(directions).sum(2)
        cosine = th.cosine_similarity(lead, errors, dim=1).mean().item()
        gain = self.policy.learner.base_gain * math.exp(config.gain_rate * (cosine - config.gain_balance))
        return min(max(gain, config.min_gain), config.max_gain)

    def condition_priors(self, batch: Encoded) -> None:
        config, prior = self.policy.config, self.critic.prior
        remainders = prior.condition(batch.inputs, batch.directions, config.prior_damping)
        if config.shrink_interval:
            tolerance = config.prior_tolerance / (self.critic.settings.prior_scale * self.gap_factor)
            prior.shrink(remainders, tolerance, config.shrink_interval)


class DDPGTrainer(Trainer):
    """The members' targets use the target actor, a moving average of the actor."""

    policy: CoherentDDPGPolicy

    def __init__(self, policy: CoherentDDPGPolicy, gamma: float) -> None:
        super().__init__(policy, gamma)
        self.actor = policy.actor_learner

    def steps(self) -> list[int]:
        return [self.policy.config.target_steps]

    def share(self, batch: Batch) -> Share:
        """Use no bootstrap: the actor maximizes the members' mean, which is most accurate if each has seen all of the data."""
        return self.policy.learner.even_share(len(batch.actions), 4)

    def rule(self, batch: Batch) -> Rule:
        actor = self.policy.actor_learner
        return ActorPolicy(actor.target_actions, actor.head, self.policy.config.target_noise, next_masks(batch))
