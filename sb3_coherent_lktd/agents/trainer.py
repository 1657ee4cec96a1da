"""The parts of an update that differ between the two agents, and between online and offline learning."""

from torch import Tensor

from sb3_coherent_lktd.agents.actor import ActorLearner
from sb3_coherent_lktd.agents.batches import Encoded
from sb3_coherent_lktd.agents.learner import Share
from sb3_coherent_lktd.agents.perceptrons import Trace
from sb3_coherent_lktd.agents.policies import LearnerPolicy
from sb3_coherent_lktd.agents.targets import Rule
from sb3_coherent_lktd.common.replay import Batch


class Trainer:
    """The hooks that ``update`` calls. A trainer has no state of its own, so a model makes a new one whenever it trains."""

    #: The actor's learner, if an actor is trained on the critics
    actor: ActorLearner | None = None
    #: The weight of the action gaps, relative to the state's value, in the gradient of the hidden layers and the extractor
    gap_factor = 1.0

    def __init__(self, policy: LearnerPolicy, gamma: float) -> None:
        self.policy, self.critic, self.gamma = policy, policy.ensemble, gamma
        self.trains_extractor = policy.learner.moving.trains_extractor()
        #: The share of a batch that is sampled with a bias to recent transitions
        self.recent_share = policy.config.recent_share

    def steps(self) -> list[int]:
        """Return the values of n for the n-step targets, if the user gave none. The members take them in rotation."""
        raise NotImplementedError

    def share(self, batch: Batch) -> Share:
        """Return the rows that each member learns from."""
        raise NotImplementedError

    def rule(self, batch: Batch) -> Rule:
        """Return the rule that values the batch's next states."""
        raise NotImplementedError

    def gain(self, trace: Trace, directions: Tensor, errors: Tensor) -> float:
        """Return the critics' step size before decay, given the trained members' forward pass and (members, m) TD errors."""
        return self.policy.config.critic_gain

    def condition_priors(self, batch: Encoded) -> None:
        """Condition the prior functions on being 0 at the batch's states and actions."""
        self.critic.prior.condition(batch.inputs, batch.directions, self.policy.config.prior_damping)
