"""Compare the intervals of ``predict_q`` with the returns that the deterministic policy gets in the environment."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch as th
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.vec_env import VecEnv, VecNormalize, unwrap_vec_normalize

from sb3_coherent_lktd.common import checks, replay, returns
from sb3_coherent_lktd.common.action_codec import codec_for, option_counts
from sb3_coherent_lktd.common.masked_evaluation import current_masks, offers_masks
from sb3_coherent_lktd.common.normalization import Normalizer
from sb3_coherent_lktd.posterior.lstd import encoding
from sb3_coherent_lktd.posterior.lstd.steps import in_chunks

#: An episode is cut off after this many horizons (but at least 1,000 steps), in case the environment has no time limit.
MAX_HORIZONS = 20
#: The maximum number of states that are checked
MAX_STATES = 4000


@dataclass(frozen=True)
class IntervalCheck:
    """What ``check_intervals`` returns. All but the coverage are in the units of the Q-values."""

    #: The share of the visited states at which the interval holds the expected return
    coverage: float
    #: The root mean square distance of ``predict_q``'s mean from the expected return
    error: float
    #: The mean width of the intervals
    width: float
    #: The standard deviation of a single return around the expected one. Errors far below it cannot be detected.
    noise: float
    #: The root mean square of the returns
    size: float
    level: float


class Visits(NamedTuple):
    """The states at which a rollout is checked, with the actions taken there."""

    observations: Any
    actions: np.ndarray
    masks: np.ndarray | None
    returns: np.ndarray
    episodes: np.ndarray


class _Episode(NamedTuple):
    #: For each step: the observation, the action, the masks and the reward
    steps: list[tuple[Any, np.ndarray, np.ndarray | None, float]]
    is_terminated: bool


def check_intervals(model: Any, env: GymEnv, n_episodes: int = 20, level: float = 0.95) -> IntervalCheck:
    """Roll out the deterministic policy, and measure the coverage and the error of ``predict_q`` at the visited states.

    If ``predict_q`` estimates Q*, the policy's return is only a lower bound on the true value until the policy is near
    optimal.

    :param model: A model with ``predict_q``, or a ``QEnsembleCallback``. The check does not train it.
    :param env: As for SB3's ``evaluate_policy``. If it has no ``VecNormalize``, the model's own is applied.
    :param n_episodes: At least 2, since a single return's noise is measured by comparing episodes.
    :param level: The probability in the intervals.
    """
    if not hasattr(model, "predict_q"):
        checks.refuse("model", type(model), "one with `predict_q`, or a QEnsembleCallback")
    if (n_episodes := checks.count("n_episodes", n_episodes)) < 2:
        checks.refuse("n_episodes", n_episodes, "2 or more")
    level, owner = checks.between(0, 1)("level", level), getattr(model, "_owner", model)
    visits = roll_out(owner, env, n_episodes)
    q = model.predict_q(visits.observations, level=level, **{} if visits.masks is None else {"action_masks": visits.masks})
    # With only discrete actions, `predict_q` gives a value for each option. Take the option chosen in the first dimension,
    # whose value assumes the policy's own actions in the other dimensions.
    taken: Any = ... if np.ndim(q.mean) == 1 else (np.arange(len(visits.returns)), visits.actions[:, 0].astype(int))
    mean, lower, upper = (np.asarray(part, float)[taken] for part in (q.mean, q.lower, q.upper))
    return compare(visits, owner.observation_space, mean, lower, upper, level)


def compare(visits: Visits, space: Any, mean: np.ndarray, lower: np.ndarray, upper: np.ndarray, level: float) -> IntervalCheck:
    """Estimate the expected returns by shrinking the noise out of the observed errors, and score the intervals on them."""
    errors, episodes = visits.returns - mean, visits.episodes
    count = len(np.unique(episodes))
    variance, standard_error = _noise_variance(encoding.all_features(visits.observations, space, None), errors, episodes)
    # The mean error is itself noisy. Its variance is estimated with the episodes as clusters.
    bias = errors.mean()
    bias_variance = np.square(np.bincount(episodes, errors - bias)).sum() / len(errors) ** 2 * count / (count - 1)

    def without_noise(margin: float) -> np.ndarray:
        """Return the errors without their noise, which is taken to be ``margin`` standard errors above its estimate."""
        shared = math.sqrt(max(bias**2 - (1 + margin**2) * min(bias_variance, variance), 0))
        own = math.sqrt(max(1 - (variance + margin * standard_error) / (errors.var() or 1.0), 0))
        return math.copysign(shared, bias) + own * (errors - bias)

    # An interval counts as a miss only if the miss is beyond both the sampling noise and rounding error.
    truth, size = mean + without_noise(2), float(np.sqrt(np.square(visits.returns).mean()))
    # Removing the noise must not carry a value beyond every return that was seen, where no interval could follow it.
    truth = truth.clip(np.minimum(mean, visits.returns.min()), np.maximum(mean, visits.returns.max()))
    covered = (lower - 1e-4 * size <= truth) & (truth <= upper + 1e-4 * size)
    error = float(np.sqrt(np.square(without_noise(0)).mean()))
    return IntervalCheck(float(covered.mean()), error, float(np.mean(upper - lower)), math.sqrt(variance), size, level)


def _noise_variance(features: th.Tensor, errors: np.ndarray, episodes: np.ndarray) -> tuple[float, float]:
    """Return the noise variance of a return, and its standard error.

    It is half the mean squared difference between the error at a state and that at the nearest state of another episode.
    """
    normalizer, generator = Normalizer(features.shape[1]), th.Generator().manual_seed(0)
    normalizer.follow(features, 1, pooled=False)
    states, groups = normalizer(features), th.as_tensor(episodes)

    def nearest(part: th.Tensor, own: th.Tensor) -> th.Tensor:
        distances = th.cdist(part, states)
        distances += 3e-3 * th.rand(distances.shape, generator=generator)  # Break ties between equal states at random.
        return distances.masked_fill_(own[:, None] == groups, th.inf).argmin(1)

    squares = np.square(errors - errors[in_chunks(nearest, states, groups).numpy()]) / 2
    spread = np.bincount(episodes, squares - squares.mean())
    return float(squares.mean()), float(np.sqrt(2 * spread @ spread)) / len(squares)


def roll_out(model: Any, env: GymEnv, n_episodes: int) -> Visits:
    """Play episodes, and return the visited states with their discounted returns as if there were no time limit.

    A truncated episode is assumed to go on at the mean reward of its second half, and to terminate at the rate seen in the
    second halves of all episodes. Its states are used only where that extrapolation is a small part of the return, or in its
    first half.
    """
    episodes, gamma = _play(model, model._wrap_env(env, 0, False), n_episodes), model.gamma
    longest = max(len(episode.steps) for episode in episodes)
    late = [(len(episode.steps) - longest // 2, episode.is_terminated) for episode in episodes]
    hazard = sum(ends for steps, ends in late if steps > 0) / sum(max(steps, 0) for steps, _ in late)
    # Select states by their time step alone. Keeping more states of the episodes that terminate would bias the sample.
    used = longest if all(ends for _, ends in late) else max(longest - round(4 * returns.horizon(gamma)), longest // 2, 1)
    rows = []
    for index, (steps, is_terminated) in enumerate(episodes):
        rewards, length = np.array([step[-1] for step in steps]), len(steps)
        if not is_terminated:
            rewards[-1] += gamma * rewards[length // 2 :].mean() * returns.horizon(gamma * (1 - hazard))
        sums = returns.discounted_sums(rewards, np.full(length, gamma))
        rows += [(*step[:3], total, index) for step, total in zip(steps[:used], sums, strict=False)]
    observations, actions, masks, sums, indices = zip(*rows[:: math.ceil(len(rows) / MAX_STATES)], strict=True)
    stacked = replay.each(lambda *parts: np.stack(parts), *observations)
    return Visits(stacked, np.stack(actions), None if masks[0] is None else np.stack(masks), np.array(sums), np.array(indices))


def _play(model: Any, env: VecEnv, n_episodes: int) -> list[_Episode]:
    """Play the episodes. Each environment plays a fixed number of them, so that short episodes are not favoured."""
    own: VecNormalize | None = unwrap_vec_normalize(env)
    normalizer, most = model.get_vec_normalize_env(), round(MAX_HORIZONS * returns.horizon(model.gamma))
    wanted = [(n_episodes + index) // env.num_envs for index in range(env.num_envs)]
    running: list[list[Any]] = [[] for _ in wanted]
    episodes, codec, was_training = [], codec_for(env.action_space), own is not None and own.training
    has_masks = bool(option_counts(env.action_space)) and offers_masks(env)
    try:
        if own is not None:
            own.training = False
        observations = env.reset()
        while any(wanted):
            seen: Any = normalizer.normalize_obs(observations) if normalizer and not own else observations
            masks = current_masks(env) if has_masks else None
            actions = model.predict(seen, deterministic=True, **{} if masks is None else {"action_masks": masks})[0]
            observations, rewards, dones, infos = env.step(actions)
            actions = codec.encode(actions) if codec else np.reshape(actions, (env.num_envs, -1))
            rewards = own.get_original_reward() if own else rewards
            rewards = normalizer.normalize_reward(rewards) if normalizer else rewards
            for index in np.flatnonzero(wanted):
                steps, mask = running[index], None if masks is None else masks[index]
                steps.append((replay.rows(seen, index), actions[index], mask, float(rewards[index])))
                if dones[index] or len(steps) == max(most, 1000):
                    episodes.append(_Episode(steps, bool(dones[index]) and not infos[index].get("TimeLimit.truncated")))
                    running[index], wanted[index] = [], wanted[index] - 1
    finally:
        if own is not None:
            own.training = was_training
    return episodes
