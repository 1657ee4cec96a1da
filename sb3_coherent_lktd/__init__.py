"""Coherent exploration and LKTD for Stable-Baselines3 and RL Zoo."""

from sb3_coherent_lktd import envs
from sb3_coherent_lktd.agents.ddpg import CoherentDDPG
from sb3_coherent_lktd.agents.ddpg_policies import CoherentDDPGCnnPolicy, CoherentDDPGMultiInputPolicy, CoherentDDPGPolicy
from sb3_coherent_lktd.agents.dqn import CoherentDQN
from sb3_coherent_lktd.agents.dqn_policies import CoherentDQNCnnPolicy, CoherentDQNMultiInputPolicy, CoherentDQNPolicy
from sb3_coherent_lktd.coherent.a2c import CoherentA2C
from sb3_coherent_lktd.coherent.policies import (
    CoherentActorCriticCnnPolicy,
    CoherentActorCriticPolicy,
    CoherentMultiInputActorCriticPolicy,
)
from sb3_coherent_lktd.coherent.ppo import CoherentPPO
from sb3_coherent_lktd.coherent.sac import CoherentSAC
from sb3_coherent_lktd.coherent.sac_policies import (
    CoherentSACCnnPolicy,
    CoherentSACMultiInputPolicy,
    CoherentSACPolicy,
    CoherentTQCCnnPolicy,
    CoherentTQCMultiInputPolicy,
    CoherentTQCPolicy,
)
from sb3_coherent_lktd.coherent.td3 import CoherentTD3, CoherentTD3CnnPolicy, CoherentTD3MultiInputPolicy, CoherentTD3Policy
from sb3_coherent_lktd.coherent.tqc import CoherentTQC
from sb3_coherent_lktd.lktd.callbacks import LKTDLogCallback
from sb3_coherent_lktd.lktd.dqn import LKTDDQN
from sb3_coherent_lktd.lktd.linear import GaussianKernelExtractor, PolynomialExtractor, convergent_step_size
from sb3_coherent_lktd.lktd.optimizer import LKTD
from sb3_coherent_lktd.lktd.policies import LKTDCnnPolicy, LKTDMultiInputPolicy, LKTDPolicy
from sb3_coherent_lktd.lktd.sarsa import LKTDSARSA
from sb3_coherent_lktd.offline.evaluation import evaluate_offline
from sb3_coherent_lktd.offline.policy_value import PolicyValue
from sb3_coherent_lktd.posterior.callback import QEnsembleCallback
from sb3_coherent_lktd.posterior.checking import IntervalCheck, check_intervals
from sb3_coherent_lktd.posterior.summary import PosteriorWarning, QPosterior
from sb3_coherent_lktd.tables.reading import read_log
from sb3_coherent_lktd.zoo.registration import register

__version__ = "0.1.0"

__all__ = [
    "LKTD",
    "LKTDDQN",
    "LKTDSARSA",
    "CoherentA2C",
    "CoherentActorCriticCnnPolicy",
    "CoherentActorCriticPolicy",
    "CoherentDDPG",
    "CoherentDDPGCnnPolicy",
    "CoherentDDPGMultiInputPolicy",
    "CoherentDDPGPolicy",
    "CoherentDQN",
    "CoherentDQNCnnPolicy",
    "CoherentDQNMultiInputPolicy",
    "CoherentDQNPolicy",
    "CoherentMultiInputActorCriticPolicy",
    "CoherentPPO",
    "CoherentSAC",
    "CoherentSACCnnPolicy",
    "CoherentSACMultiInputPolicy",
    "CoherentSACPolicy",
    "CoherentTD3",
    "CoherentTD3CnnPolicy",
    "CoherentTD3MultiInputPolicy",
    "CoherentTD3Policy",
    "CoherentTQC",
    "CoherentTQCCnnPolicy",
    "CoherentTQCMultiInputPolicy",
    "CoherentTQCPolicy",
    "GaussianKernelExtractor",
    "IntervalCheck",
    "LKTDCnnPolicy",
    "LKTDLogCallback",
    "LKTDMultiInputPolicy",
    "LKTDPolicy",
    "PolicyValue",
    "PolynomialExtractor",
    "PosteriorWarning",
    "QEnsembleCallback",
    "QPosterior",
    "check_intervals",
    "convergent_step_size",
    "envs",
    "evaluate_offline",
    "read_log",
    "register",
]
