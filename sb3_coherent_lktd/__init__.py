"""Coherent exploration for Stable-Baselines3 and RL Zoo."""

from sb3_coherent_lktd.coherent.a2c import CoherentA2C
from sb3_coherent_lktd.coherent.policies import (
    CoherentActorCriticCnnPolicy,
    CoherentActorCriticPolicy,
    CoherentMultiInputActorCriticPolicy,
)
from sb3_coherent_lktd.coherent.ppo import CoherentPPO
from sb3_coherent_lktd.zoo.registration import register

__version__ = "0.1.0"

__all__ = [
    "CoherentA2C",
    "CoherentActorCriticCnnPolicy",
    "CoherentActorCriticPolicy",
    "CoherentMultiInputActorCriticPolicy",
    "CoherentPPO",
    "register",
]
