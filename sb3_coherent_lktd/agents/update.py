"""One update of either agent, online or offline."""

import math
from typing import NamedTuple, cast

import torch as th
from torch import Tensor

from sb3_coherent_lktd.agents import batches
from sb3_coherent_lktd.agents.actor import AveragedActor
from sb3_coherent_lktd.agents.members import Members, at
from sb3_coherent_lktd.agents.policies import LearnerPolicy
from sb3_coherent_lktd.agents.targets import td_targets
from sb3_coherent_lktd.agents.trainer import Trainer
from sb3_coherent_lktd.common import checks
from sb3_coherent_lktd.common.replay import Batch
from sb3_coherent_lktd.core.jacobian import Linearization


class Record(NamedTuple):
    """The data of one update, from which the training metrics are computed."""

    batch: batches.Encoded
    #: (members, m), the normalized TD errors before the step
    errors: Tensor


@th.no_grad()
def observe(trainer: Trainer, batch: Batch) -> batches.Encoded:
    """Update the normalization and condition the prior functions with a batch, and return the batch in normalized form."""
    critic = trainer.critic
    features = batches.extract(critic, batch)
    batches.follow_statistics(critic, batch, features, trainer.trains_extractor)
    encoded = batches.encode(critic, batch, features)
    if critic.prior_size:
        trainer.condition_priors(encoded)
    return encoded


@th.no_grad()
def update(trainer: Trainer, batch: Batch, max_grad_norm: float) -> Record:
    """Learn from a batch. The trainer supplies what differs between the agents, and between online and offline learning.

    :param max_grad_norm: Used only to train a features extractor that has weights.
    """
    policy, critic, learner, actor = trainer.policy, trainer.critic, trainer.policy.learner, trainer.actor

    # Each member gets its own rows of the batch.
    encoded = observe(trainer, batch)
    share = trainer.share(batch)

    # The targets come from the averaged members.
    targets = td_targets(trainer.rule(batch), critic, encoded, share.rows, _bounds(critic, batch))

    # The trained members take the Kalman step towards the targets.
    inputs = _moving_inputs(learner.moving, batch, encoded) if trainer.trains_extractor else encoded.inputs
    directions = at(encoded.directions, share.rows).mul_(share.weights.unsqueeze(2))
    trace = learner.moving.q_net.trace(at(inputs, share.rows))
    outputs = critic.with_priors(trace.outputs, inputs, share.rows)
    errors = targets.mul_(share.weights).sub_((outputs * directions).sum(2))
    checks.check_finite("loss", error := errors.abs().mean().item())
    linearization = Linearization(errors, trace.jacobian(directions, trainer.gap_factor))
    if trainer.trains_extractor:
        _step_extractor(policy, inputs, share.rows, linearization, max_grad_norm)
    learner.base_gain = trainer.gain(trace, directions, errors)
    learner.step(linearization)

    # An actor takes the same kind of step, along the action gradient of the averaged members' mean.
    if actor is not None:
        states, masks = _actor_states(batch, encoded)
        actor.update(critic, states, learner.updates, masks, policy.trust)

    # The moving averages follow the trained weights.
    learner.average(critic, error)
    if actor is not None:
        actor.average(cast(AveragedActor, policy.actor), learner.updates)
    return Record(encoded, errors)


def _actor_states(batch: Batch, encoded: batches.Encoded) -> tuple[Tensor, Tensor | None]:
    """Return the states that the actor learns at, and their masks. With masks they are next states, as only those have any."""
    if (masks := batch.outcomes[0].masks) is None:
        return encoded.states, None
    return encoded.next_states[: len(masks)], th.as_tensor(masks, device=encoded.states.device)


def _bounds(critic: Members, batch: Batch) -> tuple[float, float]:
    """Return the bounds on the normalized targets: the range of the returns that the rewards seen so far can add up to.

    The prior functions stand for rewards that have not been found yet, so they widen the range. They do not with HER: a
    relabelled transition may lead to a state that is never visited, so nothing would ever correct an optimistic value there.
    """
    moments, margin = critic.returns.moments, 0.0 if batch.is_relabelled else critic.prior_size
    low, high = ((end - critic.value_offset) / critic.value_scale for end in (moments.low, moments.high))
    # With no discount and rewards of one sign, both bounds are the same infinity. A termination that has not been seen yet may
    # still make the returns finite, so the targets are then left unbounded.
    return -math.inf if low == math.inf else low - margin, math.inf if high == -math.inf else high + margin


@th.enable_grad()
def _moving_inputs(moving: Members, batch: Batch, encoded: batches.Encoded) -> Tensor:
    """Return the batch's inputs, with the features recomputed by the trained extractor so that they have an autograd graph."""
    learned = moving.learned_inputs(batch.observations)
    return th.cat([learned, encoded.inputs[:, learned.shape[1] :]], 1)


def _step_extractor(
    policy: LearnerPolicy, inputs: Tensor, rows: Tensor, linearization: Linearization, max_grad_norm: float
) -> None:
    """Step the policy's optimizer on the features extractor. The loss is half the members' mean squared TD error."""
    (errors, jacobian), first = linearization, policy.learner.moving.q_net.layers()[0][0]
    gradients = (jacobian.terms[first][0].left * errors.unsqueeze(2) @ first) / -errors.numel()
    total = th.zeros_like(inputs)
    total[:, : first.shape[2]].index_add_(0, rows.flatten(), gradients.flatten(0, 1))
    # Normalization removes the features' mean, so the gradient on that mean never shrinks, and drives ReLUs to zero. Subtract
    # it.
    inputs.backward(total - total.mean(0))
    checks.check_finite("gradient", th.nn.utils.clip_grad_norm_(policy.learner.parameters(), max_grad_norm).item())
    policy.optimizer.step()
    policy.optimizer.zero_grad()
