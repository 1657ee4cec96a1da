"""The ε-Boltzmann behaviour policy of eq. 40."""

import warnings
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.dqn.policies import DQNPolicy
from torch import Tensor

from sb3_coherent_lktd.common.calls import hooked
from sb3_coherent_lktd.core import td


def probabilities(epsilon: float, inverse_temperature: float | None, values: Tensor) -> Tensor:
    """Return each action's probability, given (n, actions) Q-values that are minus infinity for masked actions."""
    forbidden = values == -th.inf
    if inverse_temperature is None:
        chances = th.zeros_like(values).scatter_(1, values.argmax(1, keepdim=True), 1)
    else:
        chances = (values * inverse_temperature).masked_fill(forbidden, -th.inf).softmax(1)
    return (1 - epsilon) * chances + epsilon * ~forbidden / (~forbidden).sum(1, keepdim=True)


def boltzmann(policy: DQNPolicy, inverse_temperature: float, *arguments: Any) -> tuple[np.ndarray, Any]:
    """Sample actions from softmax(β_act Q).

    The Q-values are perturbed with Gumbel noise and the policy's own ``predict`` takes the argmax, so overrides still apply.
    """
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
