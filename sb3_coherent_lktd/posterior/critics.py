"""The estimators' interface to a model: its networks' values, and the policy whose Q-values are estimated."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import Tensor

from sb3_coherent_lktd.common import choices
from sb3_coherent_lktd.common.calls import evaluating
from sb3_coherent_lktd.posterior.lstd import encoding
from sb3_coherent_lktd.posterior.lstd.steps import in_chunks


class Query(NamedTuple):
    """Candidate actions at each of n observations, with the networks' values of them."""

    observations: Any
    #: For each candidate: the (n, dimensions) actions as a replay buffer stores them, and their (n,) values
    actions: list[Tensor]
    values: list[Tensor]
    #: As :meth:`Critic.policy` gives them
    policy_actions: Tensor
    policy_values: Tensor


class Critic:
    """Gives the networks' values of the model's own deterministic policy. All results are on the CPU."""

    #: Whether the quantity to estimate is Q*, which does not change as the model learns
    is_optimal = False

    def __init__(self, model: Any, network: Any) -> None:
        self.model, self.network = model, network

    def values(self, observations: PyTorchObs, actions: Tensor) -> Tensor:
        """Return the networks' (n,) values of (n, dimensions) actions."""
        raise NotImplementedError

    def own_actions(self, observations: PyTorchObs, masks: Tensor | None = None) -> Tensor:
        raise NotImplementedError

    def policy(self, observations: Any, masks: np.ndarray | None = None) -> tuple[Tensor, Tensor]:
        """Return the policy's (n, 1, coordinates) embedded actions, and the networks' (n,) values of the states."""
        actions = self.for_all(self.own_actions, observations, masks)
        return self.embedded(actions), self.for_all(self.values, observations, actions)

    def ask(self, observations: Any, actions: list[Tensor], masks: np.ndarray | None = None) -> Query:
        values = [self.for_all(self.values, observations, item) for item in actions]
        return Query(observations, actions, values, *self.policy(observations, masks))

    def _taught_actions(self, observations: PyTorchObs, masks: Tensor | None = None) -> Tensor:
        return self.model._actions_near_teacher(observations, masks)

    @property
    def _follows_teacher(self) -> bool:
        """Whether the policy to evaluate stays near a teacher's actions, and so is not the networks' own policy."""
        return getattr(self.model, "is_taking_over", False) and not self.is_optimal

    def embedded(self, actions: Any) -> Tensor:
        return encoding.embedded(actions, self.model.policy.action_space)

    def features(self, observations: Any) -> Tensor:
        return encoding.all_features(observations, self.model.observation_space, self.network)

    @th.no_grad()
    def for_all(self, function: Callable[..., Tensor], *columns: Any) -> Tensor:
        def evaluate(*parts: Any) -> Tensor:
            return function(*(encoding.on_device(part, self.model.device) for part in parts)).cpu()

        with evaluating(self.model.policy):
            return in_chunks(evaluate, *(column for column in columns if column is not None))


class BoxCritic(Critic):
    def values(self, observations: PyTorchObs, actions: Tensor) -> Tensor:
        return self.network.member_values(observations, actions.float()).mean(0)[:, 0]

    def own_actions(self, observations: PyTorchObs, masks: Tensor | None = None) -> Tensor:
        return (self._taught_actions if self._follows_teacher else self.model.policy.own_actions)(observations, masks)


class ChoiceCritic(Critic):
    """The critic of a network with one output per option. For a Discrete space the values are Q*, or those of ``behaviour``.

    :param behaviour: Maps (n, options) values, with minus infinity for forbidden actions, to a policy's action probabilities.
    """

    def __init__(self, model: Any, behaviour: Callable[[Tensor], Tensor] | None = None) -> None:
        super().__init__(model, model.q_net)
        self.behaviour, self.spans = behaviour, choices.spans(choices.choice_sizes(model.policy.action_space))
        self.is_optimal = behaviour is None and isinstance(model.policy.action_space, spaces.Discrete)

    def values(self, observations: PyTorchObs, actions: Tensor) -> Tensor:
        return self._values(self.network(observations), actions)

    def own_actions(self, observations: PyTorchObs, masks: Tensor | None = None) -> Tensor:
        if self._follows_teacher:
            return self._taught_actions(observations, masks)
        return self._best(_masked(self.network(observations), masks))

    def policy(self, observations: Any, masks: np.ndarray | None = None) -> tuple[Tensor, Tensor]:
        if self._follows_teacher:
            return super().policy(observations, masks)
        return self._policy(_masked(self.for_all(self.network, observations), masks))

    def ask_options(self, observations: PyTorchObs, masks: np.ndarray | None) -> Query:
        """Return a query for each option of each action dimension, with the policy's own action in the other dimensions."""
        scores = _masked(outputs := self.for_all(self.network, observations), masks)
        own = self.for_all(self._taught_actions, observations, masks) if self._follows_teacher else self._best(scores)
        policy = (self.embedded(own), self._values(outputs, own)) if self._follows_teacher else self._policy(scores)
        actions = []
        for dimension, span in enumerate(self.spans):
            actions += [own.index_fill(1, th.tensor(dimension), option) for option in range(span.stop - span.start)]
        return Query(observations, actions, [self._values(outputs, item) for item in actions], *policy)

    def _values(self, outputs: Tensor, actions: Tensor) -> Tensor:
        return outputs.gather(1, actions.long() + actions.new_tensor([span.start for span in self.spans]).long()).mean(1)

    def _best(self, scores: Tensor) -> Tensor:
        return th.stack([scores[:, span].argmax(1) for span in self.spans], 1)

    def _policy(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        if self.behaviour is None:
            return self.embedded(best := self._best(scores)), self._values(scores, best)
        chances = self.behaviour(scores)
        return chances[:, None], (chances * scores.nan_to_num(neginf=0)).sum(1)


def _masked(outputs: Tensor, masks: Any) -> Tensor:
    return outputs if masks is None else outputs.masked_fill(th.as_tensor(~masks), -th.inf)
