"""Add coherent noise to the actions inside SB3's own ``collect_rollouts``, or inside a user's override of it."""

import functools
from typing import Any, NamedTuple

import numpy as np
import torch as th
from stable_baselines3.common.callbacks import BaseCallback

from sb3_coherent_lktd.coherent.buffers import CoherentRolloutBuffer
from sb3_coherent_lktd.coherent.chains import weight_variance
from sb3_coherent_lktd.coherent.distributions import COHERENT_FORMS, CoherentNormal
from sb3_coherent_lktd.coherent.overrides import overridden, refuse_overrides
from sb3_coherent_lktd.common.boldness import bold_betas
from sb3_coherent_lktd.core.filter import Message

#: The ratio of a bold episode's weight noise to a calm episode's
BOLD_SCALE = 2.5


def _scale(bold: np.ndarray) -> np.ndarray:
    return np.where(bold, np.float32(BOLD_SCALE), np.float32(1))


class _Step(NamedTuple):
    features: np.ndarray
    mean: np.ndarray
    noise: np.ndarray
    action_std: np.ndarray
    restart: np.ndarray
    bold: np.ndarray


class RolloutCollector(BaseCallback):
    """Supplies the exploration noise for one rollout, and runs the Kalman filter over the rollout when it is complete.

    It wraps the user's callback. That lets it finish the buffer before the callback sees it. It also connects the noise
    process to the policy only after the callback has run, so that an evaluation does not advance the process.

    :param callback: The user's callback, already initialised.
    :param edges: Where the blocks start.
    :param message: The forward message at the end of the last rollout. ``None`` restarts the noise processes.
    """

    model: Any

    def __init__(self, callback: BaseCallback, buffer: CoherentRolloutBuffer, edges: np.ndarray, message: Message | None):
        super().__init__()
        self.callback, self.buffer, self.edges, self.message = callback, buffer, edges, message
        self._steps: list[_Step] = []

    def _on_rollout_start(self) -> None:
        self.callback.on_rollout_start()
        # The filter requires the weight noise's size and beta to be constant for the whole rollout.
        self._weight_std, self._beta = np.exp(self.model.policy.weight_log_std.numpy(force=True)), self.model.policy.beta
        self._offer()

    def _offer(self) -> None:
        is_compiled = not isinstance(self.model.policy, self.model.policy_class)
        self.model.policy.action_dist.draw = th.compiler.disable(self._sample) if is_compiled else self._sample

    def _sample(self, normal: CoherentNormal) -> th.Tensor:
        if normal.features is None:
            refuse_overrides(self.model.policy, "the distribution was not told of the last layer's features")
        chain = self.model._chain
        restart, bold = chain.boldness.restarts(self.model._last_episode_starts), chain.boldness.bold.copy()
        if self.message is None and not self._steps:
            restart[:] = True
        # Copy the features. With no hidden layer they share memory with an observation that the environment may reuse.
        features, mean = normal.features.numpy(force=True).copy(), normal.loc.numpy(force=True)
        weight_std, action_std = self._weight_std, np.exp(normal.log_std.numpy(force=True))
        if np.count_nonzero(bold):
            weight_std = _scale(bold)[:, None, None] * weight_std
        noise = chain.step(features, weight_std, action_std, self._beta, restart)
        self._steps.append(_Step(features, mean, noise, action_std, restart, bold))
        return th.from_numpy(mean + noise).to(normal.loc)

    def update_child_locals(self, locals_: dict[str, Any]) -> None:
        self.callback.update_locals(locals_ | {"callback": self.callback})

    def _on_step(self) -> bool:
        if len(self._steps) != self.n_calls:
            refuse_overrides(self.model.policy, "an action was not sampled from `action_dist`")
        rewards, dones, infos = (self.locals[name] for name in ("rewards", "dones", "infos"))
        self.model._check_step(self.locals["new_obs"], rewards, infos)
        self.model._follow_episodes(self.locals.get("clipped_actions", self.locals["actions"]), rewards, dones, infos)
        go_on = self.callback.on_step()
        self._offer()
        return go_on

    def _on_rollout_end(self) -> None:
        policy, weight_std = self.model.policy, self._weight_std
        policy.action_dist.draw = None
        features, means, noise, action_std, restarts, bold = map(np.array, zip(*self._steps, strict=True))
        action_std, gaussians, scale = action_std.reshape(len(means), -1, means.shape[2]), means + noise, _scale(bold)
        beta, scales = self._beta, None
        if bold.any():
            beta, scales = (policy.weight_log_std.new_tensor(x) for x in (bold_betas(bold, beta), scale))
        to = functools.partial(th.as_tensor, device=self.buffer.device)
        steps = to(features), to(means), to(gaussians), to(restarts), to(weight_std), to(action_std)
        self.message = self.buffer.compute_log_probs(*steps, beta, self.edges, self.message, scales)
        is_gaussian = type(policy.action_dist) in COHERENT_FORMS.values() and not hasattr(policy.action_dist, "epsilon")
        if not is_gaussian or overridden(policy, ["forward"]):
            self.buffer.evaluate_log_probs(policy)

        log, variance = self.model._exploration_log, weight_variance(features, weight_std) * scale[..., None] ** 2
        log.update(gaussians, noise, variance, action_std**2, self.buffer.episode_starts > 0, bold)
        log.record(self.logger, weight_std, action_std)
        self.callback.on_rollout_end()
