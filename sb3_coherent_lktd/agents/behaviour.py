"""A model of the behaviour policy that made a log, and a policy that leaves it only for a clear gain."""

from collections.abc import Callable

import torch as th
from torch import Tensor, nn

from sb3_coherent_lktd.agents import cloning
from sb3_coherent_lktd.agents.actions import OneOutput
from sb3_coherent_lktd.agents.config import DQNConfig
from sb3_coherent_lktd.agents.members import spread
from sb3_coherent_lktd.agents.perceptrons import Perceptrons

HIDDEN = 64, 64
#: The share of the advice's targets that is the behaviour. It ranks the other options, for when the first is forbidden.
_RUNNERS_UP = 0.02


class BehaviourModel(nn.Module):
    """A classifier of the logged choices, and one of the safe choices. Until the first learns, all are equally common.

    A rare action's value comes mostly from other states and actions. The members generalize alike, so their spread misses it.
    """

    def __init__(self, inputs: int, encoding: OneOutput, config: DQNConfig) -> None:
        super().__init__()
        self.encoding, self.config = encoding, config
        self.logits, self.advice = (Perceptrons(1, [inputs, *HIDDEN, encoding.outputs], nn.ReLU) for _ in range(2))
        for part in self.logits.layers()[-1]:
            nn.init.zeros_(part)
        #: Whether the advice is the model's policy
        self.is_advising = False

    def get_extra_state(self) -> Tensor:
        return th.tensor(float(self.is_advising))

    def set_extra_state(self, state: Tensor) -> None:
        self.is_advising = bool(state)

    def uncertainty(self, inputs: Tensor, values: Tensor) -> Tensor:
        """Return (n, options): an option's rarity, times the standard deviation of its lead over the log's own choices.

        The rarity is the logarithm of how much more often the commonest option is taken.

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
        """Learn to take the option whose lead over the usual one has the highest lower bound.

        The data on an option falls with its chance, so the lead has to be the clearer the rarer the option is.

        :param actions: All that the log has. An option that none of them takes is never advised.
        :param critic: From inputs to (members, n, options).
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
        self.is_advising = True

    def _cross_entropy(self, outputs: Tensor, chances: Tensor) -> Tensor:
        return -(self.encoding.ungrouped(self.encoding.grouped(outputs).log_softmax(-1)) * chances).sum(1).mean()
