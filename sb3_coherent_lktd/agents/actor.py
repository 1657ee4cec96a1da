"""A deterministic actor that the Kalman step trains."""

import contextvars
import copy
from collections.abc import Callable
from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.td3.policies import Actor
from torch import Tensor, nn
from torch.nn import functional

from sb3_coherent_lktd.agents.actions import AsInput
from sb3_coherent_lktd.agents.anchor import Anchor
from sb3_coherent_lktd.agents.config import DDPGConfig
from sb3_coherent_lktd.agents.heads import Head, allowed_options
from sb3_coherent_lktd.agents.members import Members
from sb3_coherent_lktd.agents.perceptrons import Perceptrons, load_plain
from sb3_coherent_lktd.agents.trust import Trust
from sb3_coherent_lktd.common import migrations
from sb3_coherent_lktd.common.masks import read_masks
from sb3_coherent_lktd.common.normalization import Normalizer
from sb3_coherent_lktd.core.jacobian import Linearization
from sb3_coherent_lktd.core.langevin import relative_step

#: While the actor explores, this holds the function from its inputs and masks to noisy actions. It is a context variable, and
#: not an argument, so that users' overrides of ``predict`` and ``_predict`` can keep SB3's signatures.
exploring: contextvars.ContextVar[Callable[..., Tensor] | None] = contextvars.ContextVar("exploring", default=None)

#: The scale of the last layer's initial weights. It is small, so that a new actor's actions are near the middle of their
#: range.
_OUTPUT_SIZE = 0.1
_TINY = 1e-12


class AveragedActor(Actor):
    """TD3's actor with layer normalization. In a policy it shares the critic's extractor and normalizer."""

    def __init__(self, *args: Any, task_action_space: spaces.Space | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.task_action_space, self.head = (
            task_action_space,
            Head(self.action_space if task_action_space is None else task_action_space),
        )
        del self._modules["mu"]
        sizes = [self.features_dim, *self.net_arch, self.head.outputs]
        self.network, self.normalizer = Perceptrons(1, sizes, self.activation_fn, _OUTPUT_SIZE), Normalizer(self.features_dim)
        self.register_load_state_dict_pre_hook(migrations.update_actor_state)

    @property
    def mu(self) -> nn.Sequential:  # type: ignore[override]
        """As in SB3, the module that maps (n, features) to actions in [-1, 1]. It shares this actor's weights."""
        return nn.Sequential(self.normalizer, self.network, nn.Flatten(0, 1), self.head)

    def forward(self, obs: PyTorchObs) -> Tensor:
        inputs = self.normalizer(self.extract_features(obs, self.features_extractor))
        if (masks := allowed_options.get()) is not None:
            masks = th.tensor(read_masks(masks, (len(inputs), self.head.options), self.head.sizes), device=inputs.device)
        return self.head(self.network(inputs)[0], masks) if (explore := exploring.get()) is None else explore(inputs, masks)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | {"task_action_space": self.task_action_space}

    @th.no_grad()
    def copy_into(self, plain: Actor) -> None:
        """Copy the weights into a stock SB3 actor that was built with this network's ``plain_activation``."""
        plain.features_extractor.load_state_dict(self.features_extractor.state_dict())
        first, *others = self.network.layers()
        load_plain(plain.mu, [(weight[0], bias[0]) for weight, bias in (self.normalizer.folded(*first), *others)])


class ActorLearner(nn.Module):
    """Trains the actor.

    It holds the trained weights (``moving``), which also explore, and a fast moving average of them, the target actor. The
    policy's own actor is a slower moving average.
    """

    def __init__(self, moving: Perceptrons, averaged: AveragedActor, config: DDPGConfig) -> None:
        super().__init__()
        self.moving, self.target, self.config = moving, copy.deepcopy(moving), config
        self.head = averaged.head
        #: The trust region around the teacher, if the model has taken over from one
        self.anchor: Anchor | None = None
        self.register_load_state_dict_pre_hook(_expect_anchor)
        self.restart(averaged)

    def restart(self, averaged: AveragedActor, *_: object) -> None:
        """Reset the trained and the target weights to those of the policy's actor, as is needed after a warm start."""
        for network in self.moving, self.target:
            network.load_state_dict(averaged.network.state_dict())

    def target_actions(self, states: Tensor, masks: Tensor | None = None) -> Tensor:
        return self.head(self.target(states)[0], masks)

    @th.no_grad()
    def update(
        self, critic: Members, states: Tensor, updates: int, masks: Tensor | None = None, trust: Trust | None = None
    ) -> None:
        """Move the actions at a subset of the (n, features) states along the gradient of the critic.

        :param updates: The number of updates so far, which sets the decay of the step size.
        :param masks: (n, options), true for those that are allowed.
        :param trust: How far the actor may depart from its anchor, during a takeover.
        """
        if trust is not None and trust.is_settling(self.config):
            return
        config, stride = self.config, max(len(states) // self.config.actor_rows, 1)
        if self.head.sizes:  # Each state takes two rows: one for the actor's own discrete action, and one for a rival.
            states, masks = states[:: 2 * stride].repeat(2, 1), None if masks is None else masks[:: 2 * stride].repeat(2, 1)
        else:
            states = states[::stride]
        trace = self.moving.trace(states)
        moves = self._moves(critic, states, trace.outputs[0], masks, trust).unsqueeze(0)
        # Each row is one scalar measurement for the Kalman step. Its error is the length of the desired move, and its Jacobian
        # is that of the outputs along the direction of the move.
        lengths = th.linalg.vector_norm(moves, dim=2).add_(_TINY)
        linearization = Linearization(lengths, trace.jacobian(moves.div_(lengths.unsqueeze(2))))
        self.step(linearization, config.actor_gain * config.decay(updates))

    def _moves(self, critic: Members, states: Tensor, outputs: Tensor, masks: Tensor | None, trust: Trust | None) -> Tensor:
        """Return the desired change in each of the actor's (n, outputs) outputs."""
        head, scores = self.head, self.head.scores(outputs)
        chosen = self._rivals(scores, masks) if head.sizes else scores
        before_tanh = head.before_tanh(outputs, chosen)
        numbers = before_tanh.tanh()
        values, every = values_and_slopes(critic, states, head.join(numbers, chosen))
        slopes = head.split(every.sum(0))[0]
        # Normalize each state's gradient, or the few states with steep Q-values would dominate the step.
        moves = slopes.div_(slopes.square().mean(1, keepdim=True).sqrt_().add_(_TINY)).mul_(1 - numbers.square())
        moves = moves.sub_(before_tanh, alpha=self.config.centring)
        if trust is not None:
            assert self.anchor is not None
            anchored = self.anchor.network(states)[0]
            offsets = numbers - head.before_tanh(anchored, chosen).tanh()
            # The trust region applies only to the continuous actions that go with the teacher's own discrete action.
            is_taught = (head.best(head.scores(anchored), masks) == chosen).all(1, keepdim=True)
            restrained = self.anchor.restrain(
                moves, every[..., head.places[: head.numbers]], offsets * is_taught, trust.radius
            )
            moves = th.where(is_taught, restrained, moves)
        if not head.sizes:
            return moves
        # Regress the rival's score, minus that of the actor's own discrete action, on its advantage. The advantage is
        # squashed, so that the scores stay close enough for the exploration noise to change their order.
        (own, rival), (own_value, value) = chosen.chunk(2), values.mean(0).chunk(2)
        leads, contrast = value - own_value, rival - own
        errors = functional.softsign(leads / (leads.abs().mean() + _TINY)) - (scores[: len(own)] * contrast).sum(
            1, keepdim=True
        )
        return head.spread(moves, th.cat([errors * contrast] * 2), chosen)

    def _rivals(self, scores: Tensor, masks: Tensor | None) -> Tensor:
        """Return one-hot discrete actions: the greedy ones for the first half of the rows, and rivals for the second half.

        A rival is the greedy action with one discrete component changed at random.
        """
        head, half = self.head, len(scores) // 2
        own = head.best(scores[:half], None if masks is None else masks[:half])
        others = head.best(th.rand_like(own) - own, None if masks is None else masks[:half])
        if len(head.sizes) > 1:
            owners = th.arange(len(head.sizes)).repeat_interleave(th.tensor(head.sizes))
            others = th.where((th.randint(len(head.sizes), (half, 1)) == owners).to(own.device), others, own)
        return th.cat([own, others])

    def step(self, linearization: Linearization, gain: float) -> None:
        """Apply the Kalman step, with the step size ``gain``, to the actor's weights."""
        config = self.config
        relative_step(
            linearization, self.moving.layers(), config.first_layer_share, config.actor_damping, gain, config.min_trace
        )

    @th.no_grad()
    def average(self, averaged: AveragedActor, updates: int) -> None:
        config, weights = self.config, self.moving.weights()
        rate = min(max(config.first_averaging / updates, config.actor_averaging), 1.0)
        th._foreach_lerp_(self.target.weights(), weights, config.actor_target_rate)
        th._foreach_lerp_(averaged.network.weights(), weights, rate)


def _expect_anchor(learner: ActorLearner, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Before a state dict is loaded, create or remove the learner's anchor to match it."""
    learner.anchor = Anchor(learner.moving, learner.config) if f"{prefix}anchor._extra_state" in state else None


def values_and_slopes(critic: Members, states: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
    """Return the members' (members, n, 1) outputs, and each one's term in the action gradient of their mean.

    The prior functions are left out, because they sum to 0 over the members.
    """
    assert isinstance(critic.encoding, AsInput)
    trace = critic.q_net.trace(critic.encoding.encode(states, actions)[0])
    first = trace.layers[0][0][..., states.shape[1] :]
    directions = th.full_like(trace.outputs, critic.encoding.scale / len(first))
    return trace.outputs, th.bmm(trace.sensitivities(directions)[0], first)
