"""How each agent acts during a takeover: it stays near the teacher's actions, and explores around them."""

import math

import numpy as np
import torch as th
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import Tensor

from sb3_coherent_lktd.agents import cloning
from sb3_coherent_lktd.agents.config import TakeoverConfig
from sb3_coherent_lktd.agents.ddpg_policies import CoherentDDPGPolicy
from sb3_coherent_lktd.agents.dqn_policies import CoherentDQNPolicy
from sb3_coherent_lktd.agents.members import spread
from sb3_coherent_lktd.agents.trust import Trust

#: The gradient steps in which the actor learns to imitate a controller
IMITATION_STEPS = 1000


def _is_clear(leads: Tensor, trust: Trust, config: TakeoverConfig) -> Tensor:
    """Return where the members agree that an action beats the teacher's, given its (members, n, ...) advantages."""
    return leads.mean(0) > trust.required_lead(config) * spread(leads)


def follow_choices(
    policy: CoherentDQNPolicy, observations: PyTorchObs, taught: Tensor | None, masks: Tensor | None, trust: Trust
) -> Tensor:
    """Return the teacher's (n, dimensions) discrete actions, except where another action is clearly better.

    :param taught: The controller's actions. With ``None`` the teacher is the safe policy.
    """
    network, encoding = policy.q_net, policy.q_net.encoding
    values = network.member_values(observations)
    allowed = th.ones_like(values[0], dtype=th.bool) if masks is None else masks
    if taught is None:
        scores = (
            network(observations, as_advice=True) if network.behaviour and network.behaviour.has_advice else values.mean(0)
        )
        taught = encoding.best(scores.masked_fill(~allowed, -th.inf))
    best = encoding.best(values.mean(0).masked_fill(~allowed, -th.inf))
    grouped = encoding.grouped(values)
    ours, theirs = (grouped.gather(3, part.expand(len(values), -1, -1).unsqueeze(3))[..., 0] for part in (best, taught))
    is_forbidden = encoding.grouped(allowed.float()).gather(2, taught.unsqueeze(2))[..., 0] == 0
    return th.where(is_forbidden | _is_clear(ours - theirs, trust, policy.config), best, taught)


def _leads(policy: CoherentDDPGPolicy, states: Tensor, actions: Tensor, others: Tensor) -> Tensor:
    """Return the members' (members, n, 1) advantages of flat actions over others."""
    critic = policy.critic
    ours, theirs = (critic.outputs(critic.encoding.encode(states, part)[0]) for part in (actions, others))
    return ours - theirs


def follow_numbers(
    policy: CoherentDDPGPolicy,
    observations: PyTorchObs,
    taught: Tensor | None,
    masks: Tensor | None,
    trust: Trust,
    is_trial: bool,
) -> Tensor:
    """Return the teacher's flat actions, shifted by the difference between the actor and its anchor.

    This corrects for the anchor's imitation error. The correction fades as the actor moves far from the anchor.

    :param taught: The controller's actions. With ``None`` the teacher is the anchor itself.
    :param is_trial: Whether the actions are for training, which tries the whole shift so that the critics can learn its worth.
        Otherwise the shift is shortened where they do not yet agree on a gain. That caution fades with the correction.
    """
    head, config, anchor = policy.actor.head, policy.config, policy.actor_learner.anchor
    assert anchor is not None
    states = policy.critic.inputs(observations)
    outputs, anchored = policy.actor.network(states)[0], anchor.network(states)[0]
    numbers, chosen = head.split(head(anchored, masks) if taught is None else taught)
    own, imitated = (head.before_tanh(part, chosen).tanh() for part in (outputs, anchored))
    kept = max(1 - anchor.distance / config.free_distance, 0)
    # Where the anchor's discrete action differs from the teacher's, the trust region has not constrained the continuous
    # actions that go with the teacher's. So the teacher's own are used there.
    is_held = (head.best(head.scores(anchored), masks) == chosen).all(1, keepdim=True)
    shifted = th.where(is_held, own + kept * (numbers - imitated), numbers).clamp(-1, 1)
    if kept and config.convincing_lead and not is_trial:
        leads = _leads(policy, states, head.join(shifted, chosen), head.join(numbers, chosen))
        agreement = (leads.mean(0) / (config.convincing_lead * spread(leads))).nan_to_num().clamp(0, 1)
        shifted = shifted.lerp(numbers, kept * (1 - agreement))
    actions = head.join(shifted, chosen)
    if not head.sizes:
        return actions
    others = head(outputs, masks)
    is_other = (head.split(others)[1] != chosen).any(1, keepdim=True)
    leaves = is_other & _is_clear(_leads(policy, states, others, actions), trust, config)
    return th.where(leaves if masks is None else leaves | ((chosen > 0) & ~masks).any(1, keepdim=True), others, actions)


@th.no_grad()
def perturb_numbers(
    policy: CoherentDDPGPolicy,
    observations: PyTorchObs,
    actions: np.ndarray,
    lasting: np.ndarray,
    masks: np.ndarray | None,
    trust: Trust,
) -> np.ndarray:
    """Return the actions with noise whose size follows the actor's distance from the teacher.

    Some rows also try another discrete action, with the continuous actions that the actor has for it.

    :param lasting: (n, numbers or more), temporally correlated standard normal noise.
    """
    head, config, anchor = policy.actor.head, policy.config, policy.actor_learner.anchor
    assert anchor is not None
    numbers, chosen = head.split(th.as_tensor(actions, device=policy.device))
    if head.sizes and (tries := np.random.random_sample((len(actions), 1)) < trust.trial_chance(config)).any():
        drawn = head.best(th.rand_like(chosen) - chosen, None if masks is None else th.tensor(masks, device=policy.device) > 0)
        own = head.before_tanh(policy.actor.network(policy.critic.inputs(observations))[0], drawn).tanh()
        own += config.calm_noise * th.randn_like(own)
        numbers, chosen = (
            th.where(th.tensor(tries, device=policy.device), *pair) for pair in ((own, numbers), (drawn, chosen))
        )
    shares = math.sqrt(config.lasting_share), math.sqrt(1 - config.lasting_share)
    noise = shares[0] * lasting[:, : head.numbers] + shares[1] * np.random.standard_normal(numbers.shape)
    std = max(min(anchor.distance, config.calm_noise), config.least_noise)
    return head.join((numbers + std * th.as_tensor(noise).to(numbers)).clamp(-1, 1), chosen).cpu().numpy()


def imitate(policy: CoherentDDPGPolicy, observations: PyTorchObs, actions: Tensor) -> None:
    """Fit the actor to a controller's flat actions, and anchor it there."""
    with th.no_grad():
        states = policy.critic.inputs(observations)
    cloning.fit(policy.actor.network, states, actions, policy.actor.head.imitation_loss, IMITATION_STEPS, policy.config)
    policy.set_anchor()
