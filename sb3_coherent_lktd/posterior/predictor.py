"""The questions that a model, or a callback, answers from its ensemble."""

from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.type_aliases import PyTorchObs

from sb3_coherent_lktd.common import checks
from sb3_coherent_lktd.common.masks import read_masks
from sb3_coherent_lktd.posterior import summary
from sb3_coherent_lktd.posterior.ensemble import Ensemble

Observation = np.ndarray | dict[str, np.ndarray]


class EnsemblePredictor:
    """Adds ``predict_q`` and ``ensemble_policy`` to a class that has the ensemble of a DQN."""

    ensemble: Ensemble
    #: Whether the members are of different chains, and not the states of one
    _independent_members = False

    @property
    def _dqn(self) -> Any:
        return self

    def predict_q(
        self, observation: Observation, level: float = 0.95, *, raw: bool = False, action_masks: np.ndarray | None = None
    ) -> summary.QPosterior:
        """Return the Q-values' mean, standard deviation, credible interval, vote shares, regret and samples.

        A ``PosteriorWarning`` says when the samples are no posterior or too few for the level, or the chain still drifts.

        :param observation: One or a batch, as for ``predict``.
        :param level: The probability in the interval.
        :param raw: Whether to apply the model's ``VecNormalize`` first.
        :param action_masks: True for the actions that are allowed. The others are worth minus infinity.
        """
        level, samples = checks.between(0, 1)("level", level), self._q_samples(observation, raw)
        masks = None if action_masks is None else read_masks(action_masks, samples.shape[1:])
        result = summary.summarize(samples, level, masks, self._independent_members)
        if not self._independent_members:
            summary.warn_if_unreliable(result, stacklevel=2, misfit=self.ensemble.misfit)
        return result

    def ensemble_policy(self, rule: str = "mean") -> "EnsemblePolicy":
        """Return something with SB3's ``predict``, as ``evaluate_policy`` takes, that acts on the whole ensemble.

        :param rule: ``"mean"`` takes the action with the highest mean Q-value, ``"vote"`` that with the most votes, and
            ``"lower"`` that whose 95% interval has the highest lower end.
        """
        return EnsemblePolicy(self, checks.choice("mean", "vote", "lower")("rule", rule))

    def _member_values(self, observations: PyTorchObs) -> np.ndarray:
        """Return (members, batch, actions)."""
        if not self.ensemble:
            remedy = f"One is kept every {self.ensemble.interval} updates, so train first" if self.ensemble.size else None
            raise ValueError(f"The ensemble has no members. {remedy or 'Train with an `ensemble_size` above 0'}.")
        return self.ensemble.outputs(observations, spaces.flatdim(self._dqn.observation_space))

    def _q_samples(self, observation: Any, raw: bool = False) -> np.ndarray:
        if not (self._independent_members or hasattr(self, "ensemble")):
            raise ValueError("There is no ensemble yet. Pass this callback to `learn` first.")
        if isinstance(observation, tuple) and isinstance(observation[-1], dict):
            raise ValueError("This looks like the (observation, info) pair that `reset` returns. Pass the observation alone.")
        if checks.flag("raw", raw):
            observation = self._normalized(observation)
        tensor, batched = self._dqn.policy.obs_to_tensor(observation)
        parts = tensor.values() if isinstance(tensor, dict) else [tensor]
        if not all(part.isfinite().all() for part in parts):
            raise ValueError("`observation` holds a NaN or an infinity.")
        samples = self._member_values(tensor)
        return samples if batched else samples[:, 0]

    def _normalized(self, observation: Any) -> Observation:
        normalizer = self._dqn.get_vec_normalize_env()
        if normalizer is None:
            raise ValueError(
                "`raw=True` needs the model's environment to have its VecNormalize. Pass it to `load` or `set_env`."
            )
        return normalizer.normalize_obs(observation if isinstance(observation, dict) else np.asarray(observation))


class EnsemblePolicy:
    """Acts greedily on an ensemble's mean, its vote or its lower bound. It follows the ensemble as training goes on."""

    def __init__(self, source: EnsemblePredictor, rule: str) -> None:
        self.source, self.rule = source, rule

    def predict(
        self,
        observation: Observation,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = True,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        samples = self.source._q_samples(observation)
        allowed = True if action_masks is None else read_masks(action_masks, samples.shape[1:])
        if self.rule == "vote":
            scores = summary.vote_shares(np.where(allowed, samples, -np.inf))
        else:
            scores = (
                samples.mean(0)
                if self.rule == "mean"
                else summary.interval(samples, 0.95, self.source._independent_members)[0]
            )
        return np.asarray(np.where(allowed, scores, -np.inf).argmax(-1)), state
