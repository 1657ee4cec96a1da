"""gSDE's arguments become their nearest coherent ones."""

import numpy as np
import pytest
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from sb3_coherent_lktd import CoherentA2C, CoherentPPO, CoherentSAC, CoherentTQC
from tests import helpers
from tests.coherent.off_policy import helpers as off_policy
from tests.helpers import ToyEnv, saved, weights

pytestmark = pytest.mark.parametrize("algo", [CoherentPPO, CoherentA2C, CoherentSAC, CoherentTQC])


def make(algo, **kwargs):
    return (helpers if issubclass(algo, OnPolicyAlgorithm) else off_policy).make(algo, **kwargs)


def test_one_warning_says_how_they_were_read(algo):
    network = {"net_arch": [5], "log_std_init": -2, "use_expln": True}
    with pytest.warns() as caught:
        model = make(algo, use_sde=True, sde_sample_freq=4, policy_kwargs=network)
    model.policy.reset_noise(1)  # as scripts for gSDE do
    (warning,) = caught
    assert all(part in str(warning.message) for part in ("`beta`=0.25", "`weight_std_init`=0.135", "`use_expln`"))
    layer = model.policy.layer
    assert layer.beta == 0.25 and not model.use_sde
    np.testing.assert_allclose(layer.weight_log_std.detach(), -2, rtol=1e-6)
    loaded = algo.load(saved(model.learn(16)), ToyEnv(), device="cpu", policy_kwargs=network)
    assert loaded.beta == 0.25 and weights(loaded).equal(weights(model))
    assert not weights(loaded.learn(16)).equal(weights(model))


def test_our_own_arguments_come_first(algo):
    with pytest.warns(match="gives way to `beta`"):
        assert make(algo, use_sde=True, sde_sample_freq=4, beta=0.1).beta == 0.1


def test_a_gsde_models_weights_can_be_taken(algo):
    stock = make(algo.plain_class, use_sde=True, seed=1)
    with pytest.warns(match="gSDE"):
        model = make(algo, use_sde=True)
    model.set_parameters(saved(stock), exact_match=False)
    np.testing.assert_array_equal(*(each.predict(np.ones(3), deterministic=True)[0] for each in (stock, model)))
    assert weights(model.learn(16)).isfinite().all()
