"""From an actor's outputs to flat actions."""

import contextvars
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import get_action_dim
from torch import Tensor, nn
from torch.nn import functional

from sb3_coherent_lktd.common.action_codec import codec_for

#: The options that are allowed. They reach the actor past ``predict`` and ``_predict``, which keep SB3's signatures.
allowed_options: contextvars.ContextVar[Any] = contextvars.ContextVar("allowed_options", default=None)


class Head(nn.Module):
    """The outputs are the numbers before a tanh, a score for each option, and each option's own offsets to the numbers.

    So a choice and a number that pay only together can be learned: an option that is not chosen keeps its own best numbers.
    With a plain Box there are only the numbers.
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
        # They lead from a flat action to its numbers and then its options, and back.
        self.register_buffer("places", th.as_tensor(places), persistent=False)
        self.register_buffer("order", th.as_tensor(places.argsort()), persistent=False)

    def forward(self, outputs: Tensor, masks: Tensor | None = None) -> Tensor:
        """From (n, outputs), and the (n, options) that are allowed, to (n, flat)."""
        if not self.sizes:
            return outputs.tanh()
        chosen = self.best(self.scores(outputs), masks)
        return self.join(self.before_tanh(outputs, chosen).tanh(), chosen)

    def scores(self, outputs: Tensor) -> Tensor:
        return outputs[:, self.numbers : self.numbers + self.options]

    def best(self, scores: Tensor, masks: Tensor | None = None) -> Tensor:
        """Return (n, options), with 1 at each choice's highest score and 0 elsewhere."""
        scores = scores if masks is None else scores.masked_fill(~masks, -th.inf)
        parts = [
            part.argmax(1, keepdim=True) == th.arange(part.shape[1], device=part.device)
            for part in scores.split(self.sizes, 1)
        ]
        return th.cat(parts, 1).to(scores.dtype) if parts else scores

    def before_tanh(self, outputs: Tensor, chosen: Tensor) -> Tensor:
        """Return the (n, numbers) that go with some chosen options."""
        if not self.sizes:
            return outputs
        offsets = outputs[:, self.numbers + self.options :].reshape(-1, self.options, self.numbers)
        return outputs[:, : self.numbers] + (offsets * chosen.unsqueeze(2)).sum(1)

    def join(self, numbers: Tensor, chosen: Tensor) -> Tensor:
        return th.cat([numbers, 2 * chosen - 1], 1)[:, self.order] if self.sizes else numbers

    def split(self, actions: Tensor) -> tuple[Tensor, Tensor]:
        """From (n, flat) to the numbers and the chosen options."""
        parts = actions[:, self.places] if self.sizes else actions
        return parts[:, : self.numbers], (parts[:, self.numbers :] + 1) / 2

    def spread(self, moves: Tensor, score_moves: Tensor, chosen: Tensor) -> Tensor:
        """Return the (n, outputs) direction that moves some chosen options' own numbers, and the scores."""
        offsets = (chosen.unsqueeze(2) * moves.unsqueeze(1)).flatten(1)
        return th.cat([th.zeros_like(moves), score_moves, offsets], 1)

    def imitation_loss(self, outputs: Tensor, actions: Tensor) -> Tensor:
        """Return the numbers' squared error, given the actions' own choices, plus the choices' cross-entropy."""
        numbers, chosen = self.split(actions)
        loss = (self.before_tanh(outputs, chosen).tanh() - numbers).square().mean()
        for scores, options in zip(self.scores(outputs).split(self.sizes, 1), chosen.split(self.sizes, 1), strict=True):
            loss = loss + functional.cross_entropy(scores, options) / (10 * len(self.sizes))
        return loss
