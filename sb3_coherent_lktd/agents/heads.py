"""Convert an actor's outputs to flat actions. ``common.action_codec`` defines *flat*, *numbers* and *options*."""

import contextvars
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import get_action_dim
from torch import Tensor, nn
from torch.nn import functional

from sb3_coherent_lktd.common.action_codec import codec_for

#: The action masks. They are in a context variable, so that ``predict`` and ``_predict`` can keep SB3's signatures.
allowed_options: contextvars.ContextVar[Any] = contextvars.ContextVar("allowed_options", default=None)


class Head(nn.Module):
    """The layout of an actor's outputs, for actions with continuous components (``numbers``) and discrete ones.

    The outputs are the continuous actions before the tanh, then a score for each option, and then each option's own offsets to
    the continuous actions. An option that is not chosen thus keeps its own best continuous actions, so the actor can learn a
    discrete and a continuous action that pay off only together. With a plain Box there are only the continuous actions.
    """

    places: Tensor
    order: Tensor

    def __init__(self, space: spaces.Space) -> None:
        super().__init__()
        codec = codec_for(space)
        self.sizes = codec.sizes if codec else []
        places = np.append(codec.number_places, codec.option_places) if codec else np.arange(get_action_dim(space))
        self.options = sum(self.sizes)
        self.numbers = len(places) - self.options
        self.outputs = len(places) + self.options * self.numbers
        # `places` reorders a flat action so that its continuous components come before its options, and `order` undoes that.
        self.register_buffer("places", th.as_tensor(places), persistent=False)
        self.register_buffer("order", th.as_tensor(places.argsort()), persistent=False)

    def forward(self, outputs: Tensor, masks: Tensor | None = None) -> Tensor:
        """Map (n, outputs) to (n, flat) actions, choosing among the options that the (n, options) masks allow."""
        if not self.sizes:
            return outputs.tanh()
        chosen = self.best(self.scores(outputs), masks)
        return self.join(self.before_tanh(outputs, chosen).tanh(), chosen)

    def scores(self, outputs: Tensor) -> Tensor:
        return outputs[:, self.numbers : self.numbers + self.options]

    def best(self, scores: Tensor, masks: Tensor | None = None) -> Tensor:
        """Return (n, options), with 1 at the highest score of each discrete component and 0 elsewhere."""
        scores = scores if masks is None else scores.masked_fill(~masks, -th.inf)
        parts = [
            part.argmax(1, keepdim=True) == th.arange(part.shape[1], device=part.device)
            for part in scores.split(self.sizes, 1)
        ]
        return th.cat(parts, 1).to(scores.dtype) if parts else scores

    def before_tanh(self, outputs: Tensor, chosen: Tensor) -> Tensor:
        """Return the (n, numbers) continuous actions, before the tanh, that go with the one-hot ``chosen`` options."""
        if not self.sizes:
            return outputs
        offsets = outputs[:, self.numbers + self.options :].reshape(-1, self.options, self.numbers)
        return outputs[:, : self.numbers] + (offsets * chosen.unsqueeze(2)).sum(1)

    def join(self, numbers: Tensor, chosen: Tensor) -> Tensor:
        return th.cat([numbers, 2 * chosen - 1], 1)[:, self.order] if self.sizes else numbers

    def split(self, actions: Tensor) -> tuple[Tensor, Tensor]:
        """Split (n, flat) actions into their continuous components and their one-hot options."""
        parts = actions[:, self.places] if self.sizes else actions
        return parts[:, : self.numbers], (parts[:, self.numbers :] + 1) / 2

    def spread(self, moves: Tensor, score_moves: Tensor, chosen: Tensor) -> Tensor:
        """Return the (n, outputs) change that moves the chosen options' offsets by ``moves``, and the scores too."""
        offsets = (chosen.unsqueeze(2) * moves.unsqueeze(1)).flatten(1)
        return th.cat([th.zeros_like(moves), score_moves, offsets], 1)

    def imitation_loss(self, outputs: Tensor, actions: Tensor) -> Tensor:
        """Return the continuous components' squared error, plus a tenth of the discrete components' mean cross-entropy.

        The continuous outputs are those for the options that ``actions`` took.
        """
        numbers, chosen = self.split(actions)
        loss = (self.before_tanh(outputs, chosen).tanh() - numbers).square().mean()
        for scores, options in zip(self.scores(outputs).split(self.sizes, 1), chosen.split(self.sizes, 1), strict=True):
            loss = loss + functional.cross_entropy(scores, options) / (10 * len(self.sizes))
        return loss
