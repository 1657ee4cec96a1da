"""What the closed-form solve asks of a model's critic: its values, and the policy whose Q-values are wanted."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import Tensor

from sb3_coherent_lktd.common import choices
from sb3_coherent_lktd.lstd.encoding import Rows, embedded, on_device
from sb3_coherent_lktd.lstd.steps import Steps, in_chunks


class Critic:
    """The values are those of the model's own deterministic policy."""

    def __init__(self, model: Any, network: Any) -> None:
        self.model, self.network = model, network

    def values(self, observations: PyTorchObs, actions: Tensor) -> Tensor:
        """From (n, dimensions) actions to (n,)."""
        raise NotImplementedError

    def own_actions(self, observations: PyTorchObs, masks: Tensor | None = None) -> Tensor:
        raise NotImplementedError

    def with_policy(self, steps: Steps, rows: Rows) -> Steps:
        """Give steps their next actions and the critic's values.

        :param rows: One for each step.
        """
        actions = self.for_all(self.own_actions, rows.next_observations, rows.next_masks)
        pairs = (rows.observations, rows.actions), (rows.next_observations, actions)
        guesses, next_guesses = (self.for_all(self.values, *pair).double()[:, None] for pair in pairs)
        next_actions = embedded(actions, self.model.action_space)
        return dataclasses.replace(steps, next_actions=next_actions, guesses=guesses, next_guesses=next_guesses)

    def for_all(self, function: Callable[..., Tensor], *columns: Any) -> Tensor:
        def evaluate(*parts: Any) -> Tensor:
            return function(*(on_device(part, self.model.device) for part in parts)).cpu()

        return in_chunks(evaluate, *(column for column in columns if column is not None))


class BoxCritic(Critic):
    def values(self, observations: PyTorchObs, actions: Tensor) -> Tensor:
        return self.network.member_values(observations, actions.float()).mean(0)[:, 0]

    def own_actions(self, observations: PyTorchObs, masks: Tensor | None = None) -> Tensor:
        return self.model.policy._predict(observations, True).flatten(1)


class ChoiceCritic(Critic):
    """For a network with an output for each option. With Discrete actions the values are Q*, or else a given policy's.

    :param behaviour: From (n, options) values, with minus infinity for what is forbidden, to that policy's probabilities.
    """

    def __init__(self, model: Any, behaviour: Callable[[Tensor], Tensor] | None = None) -> None:
        super().__init__(model, model.q_net)
        self.behaviour, self.spans = behaviour, choices.spans(choices.choice_sizes(model.action_space))

    def outputs(self, observations: PyTorchObs, masks: Tensor | None = None) -> Tensor:
        outputs = self.network(observations)
        return outputs if masks is None else outputs.masked_fill(~masks, -th.inf)

    def values(self, observations: PyTorchObs, actions: Tensor) -> Tensor:
        return self.values_from(self.network(observations), actions)

    def values_from(self, outputs: Tensor, actions: Tensor) -> Tensor:
        return outputs.gather(1, actions.long() + actions.new_tensor([span.start for span in self.spans]).long()).mean(1)

    def own_actions(self, observations: PyTorchObs, masks: Tensor | None = None) -> Tensor:
        outputs = self.outputs(observations, masks)
        return th.stack([outputs[:, span].argmax(1) for span in self.spans], 1)

    def with_policy(self, steps: Steps, rows: Rows) -> Steps:
        if not isinstance(self.model.action_space, spaces.Discrete):
            return super().with_policy(steps, rows)
        options = self.for_all(self.outputs, rows.next_observations, rows.next_masks).double()
        guesses = self.for_all(self.values, rows.observations, rows.actions).double()[:, None]
        if self.behaviour is None:
            return dataclasses.replace(steps, guesses=guesses, options=options).choosing(options.argmax(1))
        chances = self.behaviour(options)
        next_guesses = (chances * options.nan_to_num(neginf=0)).sum(1, keepdim=True)
        return dataclasses.replace(steps, guesses=guesses, next_actions=chances[:, None].float(), next_guesses=next_guesses)

    def alternatives(self, observations: PyTorchObs, masks: np.ndarray | None) -> tuple[list[Tensor], list[Tensor]]:
        """Return for each option the policy's (n, dimensions) actions with that option in its place, and their values."""
        outputs = self.for_all(self.network, observations)
        scores = outputs if masks is None else outputs.masked_fill(~th.tensor(masks), -th.inf)
        own, actions = th.stack([scores[:, span].argmax(1) for span in self.spans], 1), []
        for dimension, span in enumerate(self.spans):
            actions += [own.index_fill(1, th.tensor(dimension), option) for option in range(span.stop - span.start)]
        return actions, [self.values_from(outputs, item) for item in actions]
