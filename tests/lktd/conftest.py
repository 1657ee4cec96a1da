import numpy as np
import pytest
import torch as th

from sb3_coherent_lktd import LKTDDQN, LKTDSARSA


@pytest.fixture(params=[LKTDDQN, LKTDSARSA], ids=["dqn", "sarsa"])
def algo(request):
    return request.param


class Draws:
    """Stands in for ``torch.randn_like``. It keeps what it hands out, or hands out what it is told to."""

    def __init__(self):
        self.generator, self.given, self.scripted = np.random.default_rng(0), [], None

    def __call__(self, like):
        if self.scripted is None:
            values = self.generator.standard_normal(like.numel())
        else:
            values, self.scripted = np.split(self.scripted, [like.numel()])
        self.given.append(values)
        return th.tensor(values, dtype=like.dtype).view(like.shape)

    def take(self):
        given, self.given = self.given, []
        return np.concatenate(given)


@pytest.fixture
def draws(monkeypatch):
    monkeypatch.setattr(th, "randn_like", Draws())
    return th.randn_like
