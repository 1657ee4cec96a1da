"""The closed-form Q-values of a model's replay buffer, with draws of their error. They are solved for when first asked."""

import dataclasses
import io
import threading
import warnings
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from torch import Tensor

from sb3_coherent_lktd.common import replay, saving
from sb3_coherent_lktd.common.calls import evaluating
from sb3_coherent_lktd.lstd import encoding, errors, solver, support
from sb3_coherent_lktd.lstd.basis import Basis
from sb3_coherent_lktd.lstd.encoding import Rows
from sb3_coherent_lktd.lstd.steps import CHUNK, sampling_chances
from sb3_coherent_lktd.posterior.critics import ChoiceCritic, Critic

DRAWS = 64
#: Most rows that are read from a buffer, most numbers in their observations, and most distinct steps that are solved on
MAX_ROWS, MAX_NUMBERS, MAX_STEPS = 400_000, 2**27, 20_000
#: With more distinct steps than this the basis may be too coarse, and the critic's values join it. With fewer, the critic
#: has fitted their noise.
FEW_STEPS = 4 * solver.CENTRES
_LOCK = threading.RLock()


@dataclass
class QSamples:
    """Functions of a state and an action, whose mean is the solution and whose spread is that of its error."""

    basis: Basis
    #: The units of the states, and those of the critic's values
    shift: Tensor
    factor: Tensor
    guess_units: tuple[float, float]
    #: (features,), and the errors' (features, draws) and (probes, draws)
    weights: Tensor
    feature_errors: Tensor
    probe_errors: Tensor
    #: The least and the greatest return that the rewards can add up to
    bounds: tuple[float, float]

    def of_options(self, critic: ChoiceCritic, observations: Any, masks: np.ndarray | None) -> np.ndarray:
        """Return (draws, n, options)."""
        with th.no_grad(), evaluating(critic.model.policy):
            return self._evaluate(critic, observations, *critic.alternatives(observations, masks))

    def of_actions(self, critic: Critic, observations: Any, actions: Tensor) -> np.ndarray:
        """Return (draws, n), for (n, dimensions) actions."""
        with th.no_grad(), evaluating(critic.model.policy):
            return self._evaluate(critic, observations, [actions], [critic.for_all(critic.values, observations, actions)])[
                ..., 0
            ]

    def supports(self, critic: Critic, observations: Any) -> np.ndarray:
        """Return whether each observation is near the data, for which the basis's centres stand."""
        states = encoding.all_features(observations, critic.model.observation_space, critic.network)
        centres = (self.basis.state_centres / self.basis.state_scales).float().unique(dim=0)
        return (th.cdist((states - self.shift) * self.factor, centres).amin(1) <= support.reach(centres)).numpy()

    def _evaluate(self, critic: Critic, observations: Any, actions: list[Tensor], guesses: list[Tensor]) -> np.ndarray:
        """Return (draws, n, alternatives), given (n, dimensions) actions and the critic's (n,) values of each alternative."""
        basis, model, size = self.basis, critic.model, len(self.basis)
        weights = th.cat([self.weights[:, None], self.feature_errors], 1)
        samples = np.empty((DRAWS, replay.length(observations), len(actions)), np.float32)
        for span in (slice(start, start + CHUNK // 4) for start in range(0, samples.shape[1], CHUNK // 4)):
            states = encoding.features(replay.rows(observations, span), model.observation_space, critic.network)
            states = (states - self.shift) * self.factor
            kernels, probes = basis.state_kernels(states), basis.state_probes(states)
            for index, (action, guess) in enumerate(zip(actions, guesses, strict=True)):
                action = encoding.embedded(action[span], model.action_space)
                values = th.addmm(weights[-1], basis.action_kernels(action).mul_(kernels), weights[:size])
                values += (guess[span, None].double() - self.guess_units[0]) / self.guess_units[1] * weights[size:-1].sum(0)
                draws = values[:, 1:] + basis.action_probes(action).mul_(probes) @ self.probe_errors
                samples[:, span, index] = (values[:, :1].clamp(*self.bounds) + draws).T
        return samples


class _Solved(NamedTuple):
    """A solve, and what tells whether the weights and the buffer are still those that it was made with."""

    samples: QSamples
    weights: list[float]
    data: Any


class Intervals:
    """Keeps a model's :class:`QSamples` for as long as they hold.

    Its methods take the model's critic, or ``None`` if the user has asked for the networks' own samples.
    """

    _solved: _Solved | None = None
    #: Whether the model was loaded from a checkpoint, which has no solve
    _was_skipped = False

    def get(self, critic: Critic | None) -> QSamples | None:
        """Return ``None`` also if there is no data to solve on, and nothing was loaded for these weights."""
        if critic is None:
            return None
        model = critic.model
        buffer: Any = vars(model).get("replay_buffer")
        with _LOCK:
            if self._solved and self._solved.weights != _fingerprint(model):
                self._solved = None
            if isinstance(buffer, ReplayBuffer) and buffer.size():
                data = buffer.pos, buffer.size(), buffer.rewards[: buffer.size()].sum().item(), model.gamma
                if not self._solved or data != self._solved.data:
                    samples = _solve(critic, read_buffer(buffer, model.get_vec_normalize_env()))
                    self._solved = _Solved(samples, _fingerprint(model), data)
            if self._was_skipped and not self._solved:
                raise ValueError(
                    "This model was saved during training, when `save` does not solve for the intervals. Give it its data "
                    'with `load_replay_buffer`, or save such checkpoints with `include=["intervals"]`.'
                )
            return self._solved.samples if self._solved else None

    def state_dict(self, critic: Critic | None, may_solve: bool = True) -> dict[str, Any] | None:
        """:param may_solve: Whether there is time for a solve. If not, the state is empty, which marks it as skipped."""
        buffer = critic and vars(critic.model).get("replay_buffer")
        if critic and (not may_solve or (self._was_skipped and not (isinstance(buffer, ReplayBuffer) and buffer.size()))):
            return {}
        try:
            samples = self.get(critic)
        except Exception as error:  # The weights matter more, and a user's buffer or network may fail in any way.
            warnings.warn(f"The model is saved without its intervals, as solving for them failed: {error!r}", stacklevel=3)
            return None
        return None if samples is None else dataclasses.asdict(samples)

    def load_state_dict(self, state: dict[str, Any], model: Any) -> None:
        self._was_skipped = not state
        if self._was_skipped:
            return
        samples = dataclasses.replace(QSamples(**state), basis=Basis(**state["basis"]))
        self._solved = _Solved(samples, _fingerprint(model), None)

    def load_from_zip(self, path: saving.ModelPath, model: Any) -> None:
        if (content := saving.read_member(path, "intervals.pt")) is not None:
            self.load_state_dict(th.load(io.BytesIO(content), weights_only=True), model)


def _fingerprint(model: Any) -> list[float]:
    return th.stack(th._foreach_norm([parameter.detach() for parameter in model.policy.parameters()])).tolist()


def read_buffer(buffer: ReplayBuffer, normalizer: Any, size: int = MAX_ROWS) -> Rows:
    """Return the buffer's single steps, or a sample of them, as the networks see them."""
    count = buffer.size() - (buffer.optimize_memory_usage and buffer.full)
    places, envs = np.divmod(np.arange(count * buffer.n_envs), buffer.n_envs)
    places, masks = (buffer.pos - count + places) % buffer.buffer_size, replay.next_masks(buffer)
    if masks is not None and (known := masks[places, envs].any(1)).any():
        places, envs = places[known], envs[known]
    rewards = th.as_tensor(buffer.rewards[places, envs], dtype=th.float64)
    size = min(size, max(MAX_NUMBERS // spaces.flatdim(buffer.observation_space), 1))
    chances = sampling_chances(th.ones_like(rewards), (rewards - rewards.median()).abs(), size).numpy()
    kept = np.random.default_rng(0).random(len(chances)) < chances
    places, envs = places[kept], envs[kept]

    def observations(arrays: Any, later: int = 0) -> Any:
        return buffer._normalize_obs(replay.each(lambda part: part[(places + later) % len(part), envs], arrays), normalizer)

    return Rows(
        observations(buffer.observations),
        buffer.actions[places, envs],
        buffer._normalize_reward(buffer.rewards[places, envs], normalizer),
        observations(buffer.observations, 1) if buffer.optimize_memory_usage else observations(buffer.next_observations),
        buffer.dones[places, envs] > buffer.timeouts[places, envs],
        None if masks is None else replay.allowing_unknown(masks[places, envs]),
        1 / chances[kept],
    )


@th.inference_mode(False)
@th.no_grad()
def _solve(critic: Critic, rows: Rows) -> QSamples:
    model = critic.model
    with evaluating(model.policy):
        steps, first, units = encoding.distinct_steps(
            rows, model.gamma, model.observation_space, model.action_space, critic.network
        )
        bounds = steps.return_range()
        steps = critic.with_policy(steps, rows.at(first))
    steps = steps.sample(MAX_STEPS)
    uses_critic = len(steps) > FEW_STEPS or encoding.has_images(model.observation_space)
    middle, spread = steps.guesses.mean().item(), steps.guesses.std(correction=0).item() or 1.0
    for name in "guesses", "next_guesses", "options":
        if (values := getattr(steps, name)) is not None:
            values = (values - middle) / spread
            setattr(steps, name, values if name == "options" else values[:, : int(uses_critic)])
    solution = solver.solve(*solver.fit_basis(steps))
    return QSamples(solution.basis, units.shift, units.factor, (middle, spread), *errors.draw_errors(solution, DRAWS), bounds)
