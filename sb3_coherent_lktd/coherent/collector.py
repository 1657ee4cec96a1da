"""Coherent acting inside SB3's own ``collect_rollouts``."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import PyTorchObs

from sb3_coherent_lktd.coherent.actions import to_env_action
from sb3_coherent_lktd.coherent.buffers import CoherentRolloutBuffer
from sb3_coherent_lktd.coherent.chains import TrainingChain
from sb3_coherent_lktd.coherent.logs import ExplorationLog
from sb3_coherent_lktd.coherent.policies import CoherentActorCriticPolicy
from sb3_coherent_lktd.common.checks import check_finite
from sb3_coherent_lktd.core.chain import coherent_variance
from sb3_coherent_lktd.core.filter import Message


class RolloutCollector(BaseCallback):
    """Acts with the training chain for one rollout, and filters the rollout when it is complete.

    It stands between SB3's loop and the user's callback. That lets it finish the buffer before the callback sees it,
    and offer the chain to the policy only once the callback has run, so that an evaluation draws nothing from it.

    :param callback: The user's callback, already initialised.
    :param edges: Where the blocks start.
    :param message: The message that the last rollout left. ``None`` starts new chains.
    """

    def __init__(
        self,
        callback: BaseCallback,
        policy: CoherentActorCriticPolicy,
        buffer: CoherentRolloutBuffer,
        chain: TrainingChain,
        log: ExplorationLog,
        edges: np.ndarray,
        message: Message | None,
    ) -> None:
        super().__init__()
        self.callback, self.policy, self.buffer, self.chain, self.log = callback, policy, buffer, chain, log
        self.edges, self.message = edges, message
        self._steps: list[tuple[th.Tensor, th.Tensor, th.Tensor]] = []
        self._restarts: list[np.ndarray] = []

    @contextmanager
    def acting(self) -> Iterator[None]:
        """Enclose the rollout, however it ends."""
        check_finite("observation", self.model._last_obs)
        self._stack, self._act = ExitStack(), self._draw
        try:
            yield
        finally:
            self._stack.close()
            self._offer(None)
            # Both refer back to this object, and such cycles would keep its message alive for many rollouts.
            del self._act
            self.locals.clear()

    def _draw(self, obs: PyTorchObs) -> tuple[th.Tensor, th.Tensor, th.Tensor]:
        self._offer(None)
        features, mean, values = self.policy.networks(obs)
        restart = np.array(self.model._last_episode_starts, dtype=bool)
        if self.message is None and not self._steps:
            restart[:] = True
        gaussian = mean + self.chain.step(features, self._weight_std, self._action_std, self.policy.beta, restart)
        # With no hidden layer the features share their memory with an observation that the environment may reuse.
        self._steps.append((features.clone(), mean, gaussian))
        self._restarts.append(restart)
        return to_env_action(gaussian, self.policy.action_space), values, self._unknown

    def _offer(self, forward: Any) -> None:
        """Write past a module's slow ``__setattr__``, and past the wrapper of ``torch.compile``."""
        vars(self.policy._modules.get("_orig_mod", self.policy))["next_forward"] = forward

    def _on_rollout_start(self) -> None:
        self.callback.on_rollout_start()
        self._stack.enter_context(self.policy.shortcuts())  # only now, since the callback may have added a hook
        if not self.policy.is_plain or "_orig_mod" in self.policy._modules:
            self._act = th.compiler.disable(self._draw)  # A decorator would load the compiler with the package.
        self._weight_std, self._action_std = self.policy.weight_log_std.detach().exp(), self.policy.log_std.detach().exp()
        self._unknown = self._action_std.new_full((self.buffer.n_envs,), math.nan)
        self._offer(self._act)

    def update_child_locals(self, locals_: dict[str, Any]) -> None:
        self.callback.update_locals(locals_ | {"callback": self.callback})

    def _on_step(self) -> bool:
        check_finite("observation", self.locals["new_obs"])
        for info in self.locals["infos"]:
            if info.get("terminal_observation") is not None:
                check_finite("observation", info["terminal_observation"])
        check_finite("reward", self.locals["rewards"])
        go_on = self.callback.on_step()
        self._offer(self._act)
        return go_on

    def _on_rollout_end(self) -> None:
        self._stack.close()
        self._offer(None)
        features, means, gaussians = (th.stack(part) for part in zip(*self._steps, strict=True))
        restarts = th.as_tensor(np.stack(self._restarts), device=features.device)
        self.message = self.buffer.compute_log_probs(
            features,
            means,
            gaussians,
            restarts,
            self._weight_std,
            self._action_std,
            self.policy.beta,
            self.edges,
            self.message,
        )
        actions, weight_std, action_std = (x.cpu().numpy() for x in (gaussians, self._weight_std, self._action_std))
        variance = coherent_variance(features, self._weight_std).cpu().numpy()
        self.log.update(actions, actions - means.cpu().numpy(), variance, action_std**2, self.buffer.episode_starts > 0)
        self.log.record(self.logger, weight_std, action_std)
        self.callback.on_rollout_end()
