"""From a batch to new weights, for all of the chains at once."""

import dataclasses
import math
from dataclasses import dataclass

import numpy as np
import torch as th
from torch import Tensor, nn

from sb3_coherent_lktd.chains.network import HALVINGS, OUTPUT_UNIT, ChainNetwork
from sb3_coherent_lktd.chains.units import RewardMoments, horizon, weight_of_newest
from sb3_coherent_lktd.common import checks
from sb3_coherent_lktd.common.replay import Batch, each
from sb3_coherent_lktd.core import td
from sb3_coherent_lktd.core.jacobian import Linearization
from sb3_coherent_lktd.core.langevin import relative_analysis

DAMPING = 0.04
#: That of the priors' conditioning. A prior that lingers near the data misleads a search, and is harmless with a log.
PRIOR_DAMPING, OFFLINE_PRIOR_DAMPING = 1e-3, 0.02
#: The updates between two turns of the priors. A search stalls if no chain both knows the way to a place and hopes for it.
PRIOR_TURN = 1500
#: With a log, a target's action loses this much of the doubt about it for each step of the horizon beyond the first stretch.
#: Errors add up over a long horizon. Over a short one, caution would only keep the values below Q*.
CAUTION = 0.06
MIN_GAIN, MAX_GAIN = 0.07, 0.4
#: How fast the gain's logarithm moves, and the cosine at which it rests
GAIN_RATE, GAIN_BALANCE = 0.05, -0.07
#: The averages move by this, times the root of the gain.
AVERAGING = 0.25
#: Half of the chains get one more step in their targets for each such stretch of the horizon.
HORIZON_PER_STEP, MAX_STEPS = 15, 5
#: The units are set at every update up to the first number, and then at the interval. From the second on, values are kept.
_EARLY, _SETTLED, _UNITS_INTERVAL = 64, 500, 8


@dataclass
class Progress:
    updates: float = 0
    gain: float = 0.25
    #: The mean size of the TD errors, in the perceptrons' unit
    error: float = 0.0


class Learner(nn.Module):
    """Holds the chains' moving weights. The policy's network is their moving average, and their target."""

    halves: Tensor

    def __init__(self, moving: ChainNetwork, averaged: ChainNetwork) -> None:
        super().__init__()
        moving.units, moving.prior = averaged.units, averaged.prior
        moving.load_state_dict(averaged.state_dict())
        self.moving, self.progress, self.rewards = moving, Progress(), RewardMoments()
        chains = moving.settings.n_chains
        self.register_buffer("halves", th.rand(HALVINGS, chains).argsort(1) < chains / 2)
        #: For the logs: the last batch's errors, inputs and one-hot actions
        self._last: tuple[Tensor, Tensor, Tensor] | None = None

    def get_extra_state(self) -> Tensor:
        return th.tensor([*dataclasses.astuple(self.progress), *dataclasses.astuple(self.rewards)], dtype=th.float32)

    def set_extra_state(self, state: Tensor) -> None:
        split = len(dataclasses.fields(Progress))
        self.progress, self.rewards = Progress(*state[:split].tolist()), RewardMoments(*state[split:].tolist())

    def trains_extractor(self) -> bool:
        return any(parameter.requires_grad for parameter in self.moving.features_extractor.parameters())

    def longer_steps(self, gamma: float) -> int:
        """Return how many steps the targets of every other chain span.

        One step overestimates, through the maximum of noisy values. Several underestimate, as they value the behaviour. Both
        errors grow with the horizon and are common to all chains of a kind, so only a mix has a spread that covers them.
        """
        return min(max(int(horizon(gamma * (1 - self.rewards.end)) / HORIZON_PER_STEP), 1), MAX_STEPS)

    @th.no_grad()
    def observe(self, network: ChainNetwork, batch: Batch, gamma: float, offline: bool = False) -> tuple[Tensor, Tensor]:
        """Show a batch to the units and the priors. Return its observations' and outcomes' inputs, and one-hot actions."""
        self.progress.updates += 1
        count, size = int(self.progress.updates), len(batch.actions)
        every = each(lambda *parts: th.cat(parts), batch.observations, *(item.observations for item in batch.outcomes))
        features = network.extract_features(every, network.features_extractor)
        self.rewards.add(batch, weight_of_newest(count, 1e-4))
        if count <= _EARLY or count % _UNITS_INTERVAL == 0:
            learned = self.trains_extractor()
            weight = weight_of_newest(max(min(count, _EARLY), count // _UNITS_INTERVAL), 0.05 if learned else 1e-3)
            network.units.follow(features[:size], weight, pooled=learned)
            self._rescale(network, self.rewards.return_size(gamma), keep_values=count > _SETTLED)
        inputs = network.units(features)
        tried = inputs.new_zeros(size, int(network.action_space.n))
        tried.scatter_(1, th.as_tensor(batch.actions, device=inputs.device)[:, None], 1.0)
        if count % PRIOR_TURN == 0 and not offline:
            network.prior.pass_on()
        network.prior.condition(inputs[:size], tried, OFFLINE_PRIOR_DAMPING if offline else PRIOR_DAMPING)
        return inputs, tried

    def _rescale(self, network: ChainNetwork, return_size: float, keep_values: bool) -> None:
        """The last layers make up for a drift of the unit. A jump, as at a first real reward, voids the values anyway."""
        if keep_values:
            ratio = min(max(network.units.return_size.item() / return_size, 0.975), 1.025)
            th._foreach_mul_([*network.q_net.layers()[-1], *self.moving.q_net.layers()[-1]], ratio)
        network.units.return_size.fill_(return_size)

    @th.no_grad()
    def update(self, network: ChainNetwork, batch: Batch, gamma: float, offline: bool = False) -> None:
        """Step each chain on its own half of a batch. A learned extractor is left with its gradient.

        :param offline: Whether no new data will come. The targets then avoid actions that are rare or disputed.
        """
        inputs, tried = self.observe(network, batch, gamma, offline)
        rows, owned = self._own_rows(batch.identities)
        priors, chains = network.prior_values(inputs), th.arange(len(rows), device=rows.device)[:, None]
        # Chains take the outcomes in turn. `inputs` has the batch's observations, and then those of each outcome.
        ahead = rows + len(tried) * (chains % len(batch.outcomes))
        both = th.cat([rows, ahead + len(tried)], 1)
        averaged, next_values = network.q_net(inputs[both]).chunk(2, 1)
        prior, next_prior = priors[chains, both].chunk(2, 1)

        scores = next_totals = next_values + next_prior
        if offline:
            self.moving.habits.learn(inputs[: len(tried)], tried)
            mean, penalty = self._caution(network, inputs[len(tried) :], priors[:, len(tried) :])
            # A chain's own choice overestimates, and that of the mean underestimates. As with the steps, a mix covers both.
            scores = th.where(chains[..., None] % 2 == 0, next_values, mean[ahead]) - penalty[ahead]
        if batch.outcomes[0].masks is not None:
            allowed = th.as_tensor(np.concatenate([item.masks for item in batch.outcomes]), device=rows.device)
            scores = scores.masked_fill(~allowed[ahead], -th.inf)
        numbers = np.concatenate([(item.rewards / network.unit().item(), item.discounts) for item in batch.outcomes], 1)
        rewards, discounts = th.as_tensor(numbers, dtype=inputs.dtype, device=rows.device)[:, ahead]
        targets = td.td_targets(rewards, discounts, next_totals, scores.argmax(-1))

        with th.enable_grad():
            own_inputs = (self.moving.inputs(batch.observations) if self.trains_extractor() else inputs)[rows]
        (values, jacobian_of), directions = self.moving.q_net.linearize(own_inputs), tried[rows] * owned[..., None]
        errors = targets * owned - ((values + prior) * directions).sum(-1)
        error = errors.abs().mean().item()
        checks.check_finite("loss", error)
        linearization = Linearization(errors, jacobian_of(directions))
        if own_inputs.requires_grad:
            first = self.moving.q_net.layers()[0][0]
            own_inputs.backward((linearization.jacobian.terms[first][0].left * errors[..., None] @ first) / -errors.numel())

        self._set_gain(((values - averaged) * directions).sum(-1), errors)
        self.step(linearization)
        self._last = errors, inputs[: len(tried)], tried
        self.progress.error += weight_of_newest(int(self.progress.updates), 0.01) * (error - self.progress.error)

    def _caution(self, network: ChainNetwork, inputs: Tensor, priors: Tensor) -> tuple[Tensor, Tensor]:
        """Return the chains' mean, and what each action loses in the choice of a target when no data can correct a guess."""
        values = network.q_net(inputs) + priors
        spread, mean = th.std_mean(values, 0)
        caution = CAUTION * max(horizon(self.rewards.discount) - HORIZON_PER_STEP, 0)  # Errors cross gaps and time limits.
        return mean, spread + caution * network.habits.doubt(inputs, values)

    def owners(self, identities: np.ndarray) -> Tensor:
        """Each transition belongs to half of the chains, for good. Return (chains, n), which is true for those."""
        return self.halves[th.as_tensor(identities % HALVINGS)].T

    def _own_rows(self, identities: np.ndarray) -> tuple[Tensor, Tensor]:
        """Return (chains, n / 2) rows that each chain owns, and which of them are not padding."""
        owned, rows = self.owners(identities).float().sort(dim=1, descending=True, stable=True)
        half = (len(identities) + 1) // 2
        return rows[:, :half], owned[:, :half]

    def _set_gain(self, lead: Tensor, errors: Tensor) -> None:
        """The gain rises while the lead of the weights over their average is too short for new errors, and falls in noise."""
        cosine = th.cosine_similarity(lead, errors, dim=1).mean().item()
        gain = self.progress.gain * math.exp(GAIN_RATE * (cosine - GAIN_BALANCE))
        self.progress.gain = min(max(gain, MIN_GAIN), MAX_GAIN)

    def step(self, linearization: Linearization) -> None:
        """Move the perceptrons by the Kalman analysis. The first layer, which alone tells states apart, has a double share."""
        layers = self.moving.q_net.layers()
        analysis = relative_analysis(linearization, layers, [2] + [1] * (len(layers) - 1), DAMPING)
        for layer, factors in zip(layers, analysis, strict=True):
            weights = {weight: weight for weight in layer}
            linearization.jacobian.add_transposed_times(weights, factors, dict.fromkeys(layer, self.progress.gain))

    @th.no_grad()
    def average(self, network: ChainNetwork) -> None:
        pairs = network.parameters(), self.moving.parameters()
        th._foreach_lerp_(*map(list, pairs), AVERAGING * math.sqrt(self.progress.gain))  # type: ignore[call-overload]
        extractors: list[nn.Module] = [network.features_extractor, self.moving.features_extractor]
        for kept, newest in zip(*(extractor.buffers() for extractor in extractors), strict=True):
            kept.copy_(newest)

    @th.no_grad()
    def logs(self, network: ChainNetwork) -> dict[str, float]:
        """Describe the last update, in the units of the rewards."""
        if self._last is None:
            return {}
        (errors, inputs, tried), unit = self._last, network.unit().item()
        values = ((network.q_net(inputs) + network.prior_values(inputs)) * tried).sum(-1)
        return {
            "loss": errors.square().mean().item() * unit**2,
            "chain_std": values.std(0).mean().item() * unit,
            "return_size": unit / OUTPUT_UNIT,
        }

    def error_size(self) -> float:
        """Return the mean size of the TD errors, in the units of the rewards."""
        return self.progress.error * self.moving.unit().item()
