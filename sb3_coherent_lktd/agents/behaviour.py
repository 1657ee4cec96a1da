"""For discrete actions: a model of a dataset's behaviour policy, and a safe policy that deviates only for a clear gain."""

from collections.abc import Callable

import torch as th
from torch import Tensor, nn

from sb3_coherent_lktd.agents import cloning
from sb3_coherent_lktd.agents.actions import OneOutput
from sb3_coherent_lktd.agents.config import DQNConfig
from sb3_coherent_lktd.agents.members import spread
from sb3_coherent_lktd.agents.perceptrons import Perceptrons

#: The hidden layers of both classifiers
HIDDEN = 64, 64
#: The weight of the behaviour policy's probabilities in the safe policy's training targets. They rank the other options, which
#: matters when a mask forbids the best one.
_RUNNERS_UP = 0.02


class BehaviourModel(nn.Module):
    """Two classifiers: ``logits`` models the behaviour policy, and is uniform until fitted. ``advice`` is the safe policy.

    The Q-value of a rare action is mostly generalized from other states and actions. The members generalize alike, so their
    spread misses that error, and the action's rarity has to be counted too.
    """

    def __init__(self, inputs: int, encoding: OneOutput, config: DQNConfig) -> None:
        super().__init__()
        self.encoding, self.config = encoding, config
        self.logits, self.advice = (Perceptrons(1, [inputs, *HIDDEN, encoding.outputs], nn.ReLU) for _ in range(2))
        for part in self.logits.layers()[-1]:
            nn.init.zeros_(part)
        #: Whether the model acts by the safe policy, and whether that policy has ever been fitted
        self.is_advising = self.has_advice = False

    def get_extra_state(self) -> Tensor:
        return th.tensor([self.is_advising, self.has_advice], dtype=th.float32)

    def set_extra_state(self, state: Tensor) -> None:
        self.is_advising, self.has_advice = state.expand(2).bool().tolist()  # Older files have one flag for both.

    def uncertainty(self, inputs: Tensor, values: Tensor) -> Tensor:
        """Return (n, options): each option's rarity, times the members' standard deviation of its advantage.

        The advantage is over the behaviour policy. The rarity is the logarithm of the commonest option's probability over this
        option's.

        :param values: (members, n, options)
        """
        logits, values = self._grouped(inputs, values)
        rarity = (logits.amax(-1, keepdim=True) - logits).clamp(max=self.config.max_rarity)
        leads = values - (values * logits.softmax(-1)).sum(-1, keepdim=True)
        return self.encoding.ungrouped(rarity * spread(leads))

    def _grouped(self, inputs: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        return self.encoding.grouped(self.logits(inputs)[0]), self.encoding.grouped(values).nan_to_num(neginf=0.0)

    def learn(self, inputs: Tensor, actions: Tensor, steps: int) -> None:
        cloning.fit(
            self.logits,
            inputs,
            self.encoding.directions(actions, inputs),
            self._cross_entropy,
            steps,
            self.config,
            is_noisy=True,
        )

    @th.no_grad()
    def advise(self, inputs: Tensor, actions: Tensor, critic: Callable[[Tensor], Tensor], steps: int) -> None:
        """Fit the safe policy to the option whose advantage over the behaviour's usual one has the highest lower bound.

        There is less data on a rarer option, so its advantage has to exceed more standard deviations.

        :param actions: All of the dataset's actions. An option that never occurs in them is never a target.
        :param critic: Maps inputs to (members, n, options) values.
        """
        is_logged, targets = self.encoding.grouped(self.encoding.directions(actions.unique(dim=0), inputs).sum(0)) > 0, []
        for part in inputs.split(2048):
            logits, values = self._grouped(part, critic(part))
            logits = logits.masked_fill(~is_logged, -th.inf)
            top, usual = logits.max(-1, keepdim=True)
            leads = values - values.gather(-1, usual.expand(len(values), -1, -1, -1))
            bounds = leads.mean(0) - self.config.required_lead * (top - logits).expm1().sqrt() * spread(leads)
            best = bounds.nan_to_num(-th.inf).argmax(-1, keepdim=True)
            chances = logits.softmax(-1).lerp(th.zeros_like(logits).scatter_(-1, best, 1.0), 1 - _RUNNERS_UP)
            targets.append(self.encoding.ungrouped(chances))
        cloning.fit(self.advice, inputs, th.cat(targets), self._cross_entropy, steps, self.config)
        self.is_advising = self.has_advice = True

    def _cross_entropy(self, outputs: Tensor, chances: Tensor) -> Tensor:
        return -(self.encoding.ungrouped(self.encoding.grouped(outputs).log_softmax(-1)) * chances).sum(1).mean()
