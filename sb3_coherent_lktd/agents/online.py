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

_CENTRING_POWER = 8


def next_masks(batch: Batch) -> np.ndarray | None:
    return None if batch.outcomes[0].masks is None else np.concatenate([item.masks for item in batch.outcomes])


class DQNTrainer(Trainer):
    """Each member is greedy in its own values, so that its prior can draw it far from the data."""

    policy: CoherentDQNPolicy

    def _stretches(self) -> float:
        """Return how often ``horizon_per_step`` goes into the horizon, which the episodes' ends shorten. It is at least 1."""
        return max(horizon(self.gamma * (1 - self.critic.returns.moments.end)) / self.policy.config.horizon_per_step, 1)

    @property
    def gap_factor(self) -> float:  # type: ignore[override]
        """Over a long horizon the gaps are small beside the state's value, and an extractor would learn only the value."""
        return min(self._stretches(), self.policy.config.max_gap_factor) if self.trains_extractor else 1.0

    def steps(self) -> list[int]:
        """One step overestimates, through the maximum of noisy values, and several underestimate, as they value the behaviour.

        Each error is common to all members of a kind, so only a mix has a spread that covers it. Features that the members
        share are learned much sooner if none of them has one step.
        """
        longest = min(int(self._stretches()), self.policy.config.max_steps)
        return [longest] if self.trains_extractor or longest == 1 else [1, longest]

    def share(self, batch: Batch) -> Share:
        if self.policy.config.bootstrap:
            return self.policy.learner.bootstrap_share(batch.identities)
        return self.policy.learner.even_share(len(batch.actions), 2)

    def rule(self, batch: Batch) -> Rule:
        """Centring the optimism is a cost for each step. Where episodes can end, that would teach the agent to end them, and
        the optimism has fewer steps to add up over. So it fades steeply as the ends shorten the horizon.
        """
        share = min(horizon(self.critic.returns.moments.discount) / horizon(self.gamma ** self.steps()[0]), 1.0)
        centring = round(share**_CENTRING_POWER, 2) * self.policy.config.centre_optimism
        return Greedy(self.policy.q_net.encoding, next_masks(batch), centring=centring)

    def gain(self, trace: Trace, directions: Tensor, errors: Tensor) -> float:
        """The gain rises while new errors agree with the weights' lead over their average, and falls when they are noise."""
        config = self.policy.config
        if not config.gain_rate:
            return config.critic_gain
        lead = (trace.outputs - self.critic.q_net(trace.inputs[0])).mul_(directions).sum(2)
        cosine = th.cosine_similarity(lead, errors, dim=1).mean().item()
        gain = self.policy.learner.base_gain * math.exp(config.gain_rate * (cosine - config.gain_balance))
        return min(max(gain, config.min_gain), config.max_gain)

    def condition_priors(self, batch: Encoded) -> None:
        config, prior = self.policy.config, self.critic.prior
        if config.prior_rotation and self.critic.returns.moments.batches % config.prior_rotation == 0:
            prior.rotate()
        remainders = prior.condition(batch.inputs, batch.directions, config.prior_damping)
        if config.shrink_interval:
            tolerance = config.prior_tolerance / (self.critic.settings.prior_scale * self.gap_factor)
            prior.shrink(remainders, tolerance, config.shrink_interval)


class DDPGTrainer(Trainer):
    """The members value a moving average of the actor."""

    policy: CoherentDDPGPolicy

    def __init__(self, policy: CoherentDDPGPolicy, gamma: float) -> None:
        super().__init__(policy, gamma)
        self.actor = policy.actor_learner

    def steps(self) -> list[int]:
        return [self.policy.config.target_steps]

    def share(self, batch: Batch) -> Share:
        """The actor climbs the members' mean, which is most accurate if each has seen all of the data."""
        return self.policy.learner.even_share(len(batch.actions), 4)

    def rule(self, batch: Batch) -> Rule:
        actor = self.policy.actor_learner
        return ActorPolicy(actor.target_actions, actor.head, self.policy.config.target_noise, next_masks(batch))
