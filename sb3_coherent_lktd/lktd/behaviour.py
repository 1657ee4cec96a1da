"""The Boltzmann part of eq. 40's behaviour policy."""

import warnings
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.dqn.policies import DQNPolicy
from torch import Tensor

from sb3_coherent_lktd.common.calls import hooked
from sb3_coherent_lktd.core import td


def boltzmann(policy: DQNPolicy, inverse_temperature: float, *arguments: Any) -> tuple[np.ndarray, Any]:
    """Draw from softmax(β_act Q). The policy's own ``predict`` picks the best of perturbed values, so its overrides hold."""
    scores: list[Tensor] = []

    def perturb(network: Any, inputs: Any, values: Tensor) -> Tensor:
        scores.append(td.boltzmann_scores(values, inverse_temperature))
        return scores[-1]

    with hooked([policy.q_net], perturb):
        result = policy.predict(*arguments)
    if scores:
        return result
    warnings.warn("The `_predict` that is in use does not call `q_net(obs)`, so Boltzmann exploration skips it.", stacklevel=3)
    observations, _ = policy.obs_to_tensor(arguments[0])
    with th.no_grad():
        actions = td.boltzmann_scores(policy.q_net(observations), inverse_temperature).argmax(1)
    return actions.cpu().numpy().reshape(np.shape(result[0])), result[1]
