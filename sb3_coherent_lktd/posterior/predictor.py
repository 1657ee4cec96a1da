"""``predict_q`` and ``ensemble_policy``, for a model or a callback that has an ensemble of Q-networks."""

from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.type_aliases import PyTorchObs

from sb3_coherent_lktd.common import checks, choices, replay
from sb3_coherent_lktd.common.algorithm import CheckedAlgorithm
from sb3_coherent_lktd.common.masks import read_masks
from sb3_coherent_lktd.posterior import summary
from sb3_coherent_lktd.posterior.critics import ChoiceCritic
from sb3_coherent_lktd.posterior.ensemble import Ensemble
from sb3_coherent_lktd.posterior.estimation import Effort
from sb3_coherent_lktd.posterior.intervals import Intervals

Observation = np.ndarray | dict[str, np.ndarray]


class EnsemblePredictor:
    """Adds ``predict_q`` and ``ensemble_policy`` to a class that has the ensemble of a DQN."""

    ensemble: Ensemble
    _intervals: Intervals
    #: Whether the members are independent, and not the states of one chain
    _independent_members = False

    @property
    def _owner(self) -> Any:
        """The model. A callback overrides this to return the model that it is attached to."""
        return self

    def _critic(self) -> ChoiceCritic:
        return ChoiceCritic(self._owner)

    def _default_estimator(self) -> str:
        return "checked"

    def predict_q(
        self,
        observation: Observation,
        level: float = 0.95,
        *,
        raw: bool = False,
        action_masks: np.ndarray | None = None,
        estimator: str | None = None,
    ) -> summary.QPosterior:
        """Return the Q-values' mean, standard deviation, interval, vote shares, regret and samples.

        :param observation: One or a batch, as for ``predict``.
        :param level: The probability in the interval.
        :param raw: Whether to apply the model's ``VecNormalize`` first.
        :param action_masks: True for the actions that are allowed. The others get the value minus infinity.
        :param estimator: ``"checked"`` is the estimate that has been checked against the returns in the replay buffer.
            ``"ensemble"`` gives the networks' own samples, and a ``PosteriorWarning`` says when those of an LKTD chain are
            unreliable. The default is the first, unless the user has given a ``temperature``.
        """
        level, (tensor, batched) = checks.between(0, 1)("level", level), self._read(observation, raw)
        sizes = choices.choice_sizes(self._owner.policy.action_space)
        masks = None if action_masks is None else read_masks(action_masks, (replay.length(tensor), sum(sizes)), sizes)

        def members() -> np.ndarray:
            return self._member_values(tensor, masks)

        if read_estimator(estimator or self._default_estimator()) == "ensemble":
            draws = summary.Draws(members(), independent=self._independent_members)
        else:
            critic = self._critic()
            draws = self._intervals.draw(critic, critic.ask_options(tensor, masks), members)
        result = summary.summarize(draws, level, masks, sizes, batched)
        if not draws.independent:
            summary.warn_if_unreliable(result, stacklevel=2, misfit=self.ensemble.misfit)
        return result

    def _intervals_state(self, effort: Effort) -> dict[str, Any] | None:
        """Return what is saved of the checked estimate."""
        return self._intervals.state_dict(self._critic(), effort) if self._default_estimator() == "checked" else None

    def ensemble_policy(self, rule: str = "mean") -> "EnsemblePolicy":
        """Return a policy that acts on the whole ensemble. It has SB3's ``predict``, so ``evaluate_policy`` accepts it.

        :param rule: ``"mean"`` takes the action with the highest mean Q-value, ``"vote"`` that with the most votes, and
            ``"lower"`` that whose 95% interval has the highest lower end.
        """
        return EnsemblePolicy(self, checks.choice("mean", "vote", "lower")("rule", rule))

    def _member_values(self, observations: PyTorchObs, action_masks: Any = None) -> np.ndarray:
        """Return the members' (members, batch, actions) values. The masks matter only if an action has several dimensions."""
        if not self.ensemble:
            remedy = f"One is kept every {self.ensemble.interval} updates, so train first" if self.ensemble.size else None
            raise ValueError(f"The ensemble has no members. {remedy or 'Train with an `ensemble_size` above 0'}.")
        return self.ensemble.outputs(observations, spaces.flatdim(self._owner.observation_space))

    def _read(self, observation: Any, raw: bool) -> tuple[PyTorchObs, bool]:
        if not (self._independent_members or hasattr(self, "ensemble")):
            raise ValueError("There is no ensemble yet. Pass this callback to `learn` first.")
        return read_observation(self._owner, observation, raw)

    def _q_samples(self, observation: Any, raw: bool = False, action_masks: Any = None) -> np.ndarray:
        """Return the networks' own values."""
        tensor, batched = self._read(observation, raw)
        samples = self._member_values(tensor, action_masks)
        return samples if batched else samples[:, 0]


def read_estimator(estimator: str) -> str:
    return checks.choice("checked", "ensemble")("estimator", estimator)


def read_observation(model: Any, observation: Any, raw: bool) -> tuple[PyTorchObs, bool]:
    """Return a batch of tensors, and whether a batch was given.

    :param raw: Whether to apply the model's ``VecNormalize`` first.
    """
    if isinstance(observation, tuple) and isinstance(observation[-1], dict):
        raise ValueError("This looks like the (observation, info) pair that `reset` returns. Pass the observation alone.")
    if isinstance(model, CheckedAlgorithm):
        observation = model._encoded(observation)
    if checks.flag("raw", raw):
        if (normalizer := model.get_vec_normalize_env()) is None:
            raise ValueError(
                "`raw=True` needs the model's environment to have its VecNormalize. Pass it to `load` or `set_env`."
            )
        observation = normalizer.normalize_obs(observation if isinstance(observation, dict) else np.asarray(observation))
    tensor, batched = model.policy.obs_to_tensor(observation)
    if not all(part.isfinite().all() for part in (tensor.values() if isinstance(tensor, dict) else [tensor])):
        raise ValueError("`observation` holds a NaN or an infinity.")
    return tensor, batched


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
        samples, space = self.source._q_samples(observation, action_masks=action_masks), self.source._owner.policy.action_space
        sizes = choices.choice_sizes(space)
        allowed = True if action_masks is None else read_masks(action_masks, samples.shape[1:], sizes)
        if self.rule == "vote":
            masked = np.where(allowed, samples, -np.inf)
            scores = np.concatenate([summary.vote_shares(masked[..., span]) for span in choices.spans(sizes)], -1)
        elif self.rule == "mean":
            scores = samples.mean(0)
        else:
            scores = summary.interval(samples, 0.95, self.source._independent_members)[0]
        scores = np.where(allowed, scores, -np.inf)
        actions = np.stack([scores[..., span].argmax(-1) for span in choices.spans(sizes)], -1)
        actions, policy = actions if space.shape else actions[..., 0], self.source._owner.policy
        return policy.task_actions(actions) if hasattr(policy, "codec") else actions, state
