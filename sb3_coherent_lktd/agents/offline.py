"""How each agent learns from a dataset: the online update with another rule for the targets, and then a safe policy."""

from typing import Any, Protocol

import torch as th
from torch import Tensor

from sb3_coherent_lktd.agents import cloning, safe_actor
from sb3_coherent_lktd.agents.batches import Encoded
from sb3_coherent_lktd.agents.ddpg_policies import CoherentDDPGPolicy
from sb3_coherent_lktd.agents.dqn_policies import CoherentDQNPolicy
from sb3_coherent_lktd.agents.online import DDPGTrainer, DQNTrainer, next_masks
from sb3_coherent_lktd.agents.targets import ActorPolicy, Cautious, Rule
from sb3_coherent_lktd.common.replay import Batch
from sb3_coherent_lktd.common.returns import horizon


class LogTrainer(Protocol):
    """What an offline trainer does in addition to the update."""

    def fit(self, states: Tensor, actions: Tensor, some: Tensor, steps: int) -> None:
        """Fit the behaviour model to the dataset's actions, and the safe policy at the states that ``some`` indexes."""

    def usual_actions(self, states: Tensor) -> Tensor:
        """Return the behaviour policy's most likely actions at (n, features) states, in the replay buffer's format."""

    def clone_behaviour(self) -> None:
        """Replace the policy with the model of the behaviour policy."""


class OfflineDQNTrainer(DQNTrainer):
    """:param is_safe: Whether the model has learned only from datasets, so that it acts by the safe policy."""

    gap_factor, is_cautious = 1.0, True

    def __init__(self, policy: CoherentDQNPolicy, gamma: float, is_safe: bool) -> None:
        super().__init__(policy, gamma)
        self.behaviour, self.is_safe, self.recent_share = policy.q_net.ensure_behaviour(), is_safe, 0.0

    def steps(self) -> list[int]:
        """Use one-step targets. Longer returns would value the dataset's behaviour policy, which may be far from optimal."""
        return [1]

    def rule(self, batch: Batch) -> Rule:
        # This horizon is not shortened by time limits, since bootstrapped errors carry on past a truncation.
        config, steps = self.policy.config, horizon(self.critic.returns.moments.discount)
        caution = config.caution * max(steps - config.horizon_per_step, 0)
        return Cautious(self.policy.q_net.encoding, next_masks(batch), self.behaviour, caution)

    def condition_priors(self, batch: Encoded) -> None:
        self.critic.prior.condition(batch.inputs, batch.directions, self.policy.config.offline_prior_damping)

    def fit(self, states: Tensor, actions: Tensor, some: Tensor, steps: int) -> None:
        self.behaviour.learn(states, actions.long(), steps)
        if self.is_safe:
            self.behaviour.advise(states[some], actions.long(), self.critic.outputs, steps)

    def usual_actions(self, states: Tensor) -> Tensor:
        return self.behaviour.encoding.best(self.behaviour.logits(states)[0])

    def clone_behaviour(self) -> None:
        self.behaviour.advice.load_state_dict(self.behaviour.logits.state_dict())


class OfflineDDPGTrainer(DDPGTrainer):
    """The more variety the dataset's actions have, the more the targets value the actor instead of the behaviour policy.

    :param is_safe: Whether the model has learned only from datasets. Its actor is then fitted to the safe policy, and does not
        follow the critic's gradient freely.
    """

    def __init__(self, policy: CoherentDDPGPolicy, gamma: float, is_safe: bool) -> None:
        super().__init__(policy, gamma)
        self.behaviour, self.is_safe, self.recent_share = policy.ensure_behaviour(), is_safe, 0.0
        self.actor = None if is_safe else self.actor

    def steps(self) -> list[int]:
        longest = self.policy.config.behaviour_steps
        return [round(longest - self.policy.log_variety * (longest - 1))]

    def rule(self, batch: Batch) -> Rule:
        actor, variety = self.policy.actor_learner, self.policy.log_variety

        def actions(states: Tensor, masks: Tensor | None) -> Tensor:
            # Discrete actions cannot be interpolated, so with those a random share of the rows takes the actor's action.
            weight: Any = (th.rand_like(states[:, :1]) < variety).float() if actor.head.sizes else variety
            return self.usual_actions(states, masks).lerp_(actor.target_actions(states, masks), weight)

        return ActorPolicy(actions, actor.head, self.policy.config.target_noise, next_masks(batch))

    def condition_priors(self, batch: Encoded) -> None:
        self.critic.prior.condition(batch.inputs, batch.directions, self.policy.config.offline_prior_damping)

    def fit(self, states: Tensor, actions: Tensor, some: Tensor, steps: int) -> None:
        policy, config, head = self.policy, self.policy.config, self.policy.actor.head
        cloning.fit(self.behaviour, states, actions, head.imitation_loss, steps, config, is_noisy=True)
        policy.log_variety = 1.0
        if self.is_safe:
            stds, parts = safe_actor.scatter(self.behaviour, head, states, actions), states[some].split(1024)
            policy.log_variety = safe_actor.variety(stds)
            safe = [safe_actor.safe_actions(self.critic, head, part, self.behaviour(part)[0], stds, config) for part in parts]
            cloning.fit(policy.actor.network, states[some], th.cat(safe), head.imitation_loss, steps, config)
            policy.actor_learner.restart(policy.actor)

    def usual_actions(self, states: Tensor, masks: Tensor | None = None) -> Tensor:
        return self.policy.actor.head(self.behaviour(states)[0], masks)

    def clone_behaviour(self) -> None:
        self.policy.actor.network.load_state_dict(self.behaviour.state_dict())
        self.policy.actor_learner.restart(self.policy.actor)
