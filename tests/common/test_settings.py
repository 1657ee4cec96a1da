import copy
import dataclasses

import numpy as np
import pytest
from torch import nn

from sb3_coherent_lktd.common import checks
from sb3_coherent_lktd.common.settings import Settings, View, setting


@dataclasses.dataclass
class Noise(Settings):
    beta: float = setting(0.1, checks.fraction)
    steps: int | None = setting(None, checks.optional(checks.count))


def test_values_are_read_when_made_and_when_assigned():
    noise = Noise(beta="1e-2", steps=np.int64(3))
    assert vars(noise) == {"beta": 0.01, "steps": 3} and type(noise.steps) is int
    noise.steps = "None"
    assert noise == copy.deepcopy(noise) == Noise(beta=0.01)
    with pytest.raises(ValueError, match=r"`beta` must be a number in \[0, 1\], but got 2"):
        noise.beta = 2
    with pytest.raises(ValueError, match="`bta` is none of `beta`, `steps`"):
        noise.bta = 0.5
    assert noise == Noise(beta=0.01)


def test_wrong_values_are_named_together_and_none_is_taken():
    with pytest.raises(ValueError, match=r"(?s)`beta`.*got 2.*`steps`.*got 0"):
        Noise(beta=2, steps=0)
    noise = Noise()
    with pytest.raises(ValueError, match="`steps`"):
        noise.update({"beta": 0.5, "steps": 0})
    assert noise == Noise()


def test_views_of_one_object_agree():
    class Layer(nn.Module):
        beta = View()

    class Owner:
        beta = View("layer.settings")

    owner = Owner()
    owner.layer = Layer()
    owner.layer.settings = Noise()
    owner.beta = "0.5"
    assert owner.layer.beta == 0.5
    owner.layer.beta = 0.25
    assert owner.beta == owner.layer.settings.beta == 0.25
