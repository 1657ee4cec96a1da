"""Which actions a log favours, and where."""

import torch as th
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from sb3_coherent_lktd.chains.perceptrons import Perceptrons

MAX_RARITY = 5.0
#: It needs no tuning, as the inputs and the hidden layers are normalized.
_STEP_SIZE = 0.1


class Habits(nn.Module):
    """A classifier of the logged actions. Until it learns, all are equally common.

    A rare action's value comes mostly from other states and actions. All chains generalize alike, so their spread misses that.
    """

    def __init__(self, inputs: int, actions: int) -> None:
        super().__init__()
        with th.random.fork_rng(devices=[]):  # Learning online has no use for it, and so does not depend on it.
            self.logits = Perceptrons(1, [inputs, 64, 64, actions], nn.ReLU)
        self.forget()

    def doubt(self, inputs: Tensor, values: Tensor) -> Tensor:
        """Return (n, actions): an action's rarity, times the spread of its lead over the log's own actions.

        The rarity is the logarithm of how much more often the commonest action is taken.

        :param values: (chains, n, actions)
        """
        logits = self.logits(inputs)[0]
        leads = values - (values * logits.softmax(1)).sum(2, keepdim=True)
        return (logits.amax(1, keepdim=True) - logits).clamp(max=MAX_RARITY) * leads.std(0)

    @th.no_grad()
    def learn(self, inputs: Tensor, tried: Tensor) -> None:
        weights: list[Tensor] = [*self.parameters()]
        with th.enable_grad():
            gradients = th.autograd.grad(cross_entropy(self.logits(inputs)[0], tried), weights)
        th._foreach_add_(weights, gradients, alpha=-_STEP_SIZE)

    @th.no_grad()
    def forget(self) -> None:
        th._foreach_zero_(self.logits.layers()[-1])
