"""With an extractor that learns, the priors read the observation itself."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from sb3_coherent_lktd import CoherentDQN
from sb3_coherent_lktd.agents.frozen import FrozenFeatures
from tests.agents.helpers import make
from tests.helpers import Extractor, saved

LEARNED = {"policy_kwargs": {"features_extractor_class": Extractor}}
#: The priors of format 2 read the learned features.
LEARNED_PRIORS = {"frozen_features": 0}


def some_observations(model):
    return th.randn(5, *model.observation_space.shape, generator=th.Generator().manual_seed(0))


@pytest.mark.parametrize(("config", "stays"), [(None, True), (LEARNED_PRIORS, False)])
def test_the_extractor_cannot_move_the_priors(config, stays):
    network = (model := make(config=config, **LEARNED).learn(60)).q_net
    observations = some_observations(model)
    before, values = network.prior(network.inputs(observations)), network(observations)
    for parameter in network.features_extractor.parameters():
        parameter.data.neg_()
    assert network.prior(network.inputs(observations)).equal(before) == stays
    assert before.any() and not network(observations).allclose(values)


def test_a_model_whose_priors_read_learned_features_keeps_them():
    old = make(config=LEARNED_PRIORS, **LEARNED).learn(60)
    old.config.frozen_features = 1024  # Such a file has no config, so it gets the default.
    model = CoherentDQN.load(saved(old), old.get_env())
    observations = some_observations(old)
    assert model.q_net.member_values(observations).equal(old.q_net.member_values(observations))
    again = CoherentDQN.load(saved(model.learn(60)))
    assert again.q_net.member_values(observations).equal(model.q_net.member_values(observations))


def test_a_large_observation_is_averaged():
    space = spaces.Dict({"a": spaces.Box(0, 255, (1, 2, 3), np.uint8), "b": spaces.Discrete(2)})
    observation = {"b": th.tensor([1]), "a": th.tensor([[[[0, 255, 255], [255, 0, 0]]]])}
    assert FrozenFeatures(space, 100)(observation).tolist() == [[0, 1, 1, 1, 0, 0, 0, 1]]
    assert FrozenFeatures(space, 4)(observation).tolist() == [[0.5, 1, 0, 0.5]]
