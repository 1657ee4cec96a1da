"""A model of the behaviour policy that made a log."""

import torch as th
from torch import Tensor, nn

from sb3_coherent_lktd.critic.actions import OneOutput
from sb3_coherent_lktd.critic.config import CriticConfig
from sb3_coherent_lktd.critic.perceptrons import Perceptrons


class BehaviourModel(nn.Module):
    """A classifier of the logged choices. Until it learns, all are equally common.

    A rare action's value comes mostly from other states and actions. The members generalize alike, so their spread misses it.
    """

    def __init__(self, inputs: int, encoding: OneOutput, config: CriticConfig) -> None:
        super().__init__()
        self.encoding, self.config = encoding, config
        with th.random.fork_rng(devices=[]):  # Learning online has no use for it, and so does not depend on it.
            self.logits = Perceptrons(1, [inputs, 64, 64, encoding.outputs], nn.ReLU)
        self.forget()

    def doubt(self, inputs: Tensor, values: Tensor) -> Tensor:
        """Return (n, options): an option's rarity, times the standard deviation of its lead over the log's own choices.

        The rarity is the logarithm of how much more often the commonest option is taken.

        :param values: (members, n, options)
        """
        logits, values = self.encoding.grouped(self.logits(inputs)[0]), self.encoding.grouped(values).nan_to_num(neginf=0.0)
        rarity = (logits.amax(-1, keepdim=True) - logits).clamp(max=self.config.max_rarity)
        leads = values - (values * logits.softmax(-1)).sum(-1, keepdim=True)
        return self.encoding.ungrouped(rarity * spread(leads))

    @th.no_grad()
    def learn(self, inputs: Tensor, directions: Tensor) -> None:
        """Take a gradient step on the cross-entropy of some encoded actions, in the mean over their dimensions."""
        trace = self.logits.trace(inputs)
        chances = self.encoding.grouped(trace.outputs).softmax(-1)
        jacobian = trace.jacobian(directions - self.encoding.ungrouped(chances) / chances.shape[-2])
        weights = {weight: weight for weight in jacobian.terms}
        step_sizes = dict.fromkeys(weights, self.config.behaviour_step_size / len(inputs))
        jacobian.add_transposed_times(weights, inputs.new_ones(1, len(inputs)), step_sizes)

    @th.no_grad()
    def forget(self) -> None:
        th._foreach_zero_(self.logits.layers()[-1])


def spread(values: Tensor) -> Tensor:
    """Return the standard deviation over the members, on the first axis. On that axis torch's own is several times slower."""
    return (values - values.mean(0)).square().sum(0).div(len(values) - 1).sqrt()
