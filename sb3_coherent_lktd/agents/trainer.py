"""What an update needs to be told: the few things that differ between the agents, and between an environment and a log."""

from torch import Tensor

from sb3_coherent_lktd.agents.actor import ActorLearner
from sb3_coherent_lktd.agents.batches import Encoded
from sb3_coherent_lktd.agents.learner import Share
from sb3_coherent_lktd.agents.perceptrons import Trace
from sb3_coherent_lktd.agents.policies import LearnerPolicy
from sb3_coherent_lktd.agents.targets import Rule
from sb3_coherent_lktd.common.replay import Batch


class Trainer:
    """It holds no state of its own, so a model makes a new one whenever it trains."""

    #: What learns from the critics, if anything does
    actor: ActorLearner | None = None
    #: How much more the gaps between actions count for the hidden layers and the extractor than the state's value does
    gap_factor = 1.0

    def __init__(self, policy: LearnerPolicy, gamma: float) -> None:
        self.policy, self.critic, self.gamma = policy, policy.ensemble, gamma
        self.trains_extractor = policy.learner.moving.trains_extractor()
        #: The share of a batch that favours new transitions
        self.recent_share = policy.config.recent_share

    def steps(self) -> list[int]:
        """Return the numbers of steps that the members' targets span in turn, if the user gave none."""
        raise NotImplementedError

    def share(self, batch: Batch) -> Share:
        """Return the rows that each member learns from."""
        raise NotImplementedError

    def rule(self, batch: Batch) -> Rule:
        """Return what gives the values of the batch's next states."""
        raise NotImplementedError

    def gain(self, trace: Trace, directions: Tensor, errors: Tensor) -> float:
        """Return the critics' gain before its decay, given the moving members' forward pass and its (members, m) errors."""
        return self.policy.config.critic_gain

    def condition_priors(self, batch: Encoded) -> None:
        """Bring the priors to 0 at the actions that have been tried."""
        self.critic.prior.condition(batch.inputs, batch.directions, self.policy.config.prior_damping)
