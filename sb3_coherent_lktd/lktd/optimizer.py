"""Langevinized Kalman temporal difference learning, as a torch optimizer."""

import functools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch as th
from stable_baselines3.common.policies import BaseModel
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from sb3_coherent_lktd.common import checks
from sb3_coherent_lktd.common.calls import keeping_rng
from sb3_coherent_lktd.core import langevin
from sb3_coherent_lktd.core.jacobian import ByWeight, Jacobian, Linearization, norm
from sb3_coherent_lktd.lktd.logs import StepMeans
from sb3_coherent_lktd.lktd.settings import ARGUMENTS, PER_GROUP, SAMPLER, Group, SamplerSettings
from sb3_coherent_lktd.lktd.tracer import BackwardTracer

MEASURE_INTERVAL = 50
#: At the default temperature, one forecast covers ``FORECAST_INTERVAL`` steps. It covers fewer if the prior would otherwise
#: shrink the weights by more than the fraction ``MAX_DECAY`` at once.
FORECAST_INTERVAL, MAX_DECAY = 16, 0.01
#: These are added to each saved group, so that a stock model's Adam can load our state in ``set_parameters`` and still step.
_ADAM_DEFAULTS = {"betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0}
#: A function from the settings and the noise to one batch's increments and Algorithm 2's offsets
_Step = Callable[[langevin.StepSettings, langevin.Noise], tuple[ByWeight, Tensor | None]]


class LKTD(th.optim.Optimizer):
    """The sampler of *A Sampling Framework for Value-Based Reinforcement Learning*: a forecast, then an analysis.

    Use it like any torch optimizer. The loss has to be the batch mean of half squared errors, or of Huber errors, and use one
    output of the network for each row. The step is computed from hooks on the backward pass and not from ``.grad``, so
    gradient clipping has no effect on it. The defaults suit stock DQN, at the learning rates that it uses with Adam.

    :param params: Parameters, or groups of them. A group may have its own ``lr``, ``temperature`` and ``prior_std``.
    :param lr: The step size ε.
    :param temperature: 1/β. 1 samples the posterior itself, and 0 turns the noise off. By default 0.0001.
        If one is given, every step has its own forecast, and :class:`QEnsembleCallback` reports the chain's samples.
    :param prior_std: σθ, the standard deviation of each parameter's Gaussian prior.
    :param td_error_std: σ, the standard deviation of the observation noise.
    :param method: ``"kalman"`` is Algorithm 1, on the network's Jacobian. ``"augmented"`` is Algorithm 2.
    :param alpha: Algorithm 2's α, the fraction of σ² that lies between the network's output and the auxiliary state.
    :param inner_steps: Algorithm 2's K, the number of inner steps on each batch. More than one needs a closure.
    :param inner_decay: Inner step k has size ε / k^``inner_decay``.
    :param population: The number of observations that one batch represents in the likelihood. ``None`` is the batch size.
    :param loss_scale: The ratio of the loss to the mean of half squared errors, which is 2 for ``mse_loss``.
    """

    #: The temperature that counts as the default, or ``None`` if the user gave a temperature
    default_temperature: float | None = SamplerSettings.temperature

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        *,
        temperature: float | None = None,
        prior_std: float = 5.0,
        td_error_std: float = 0.2,
        method: str = "kalman",
        alpha: float = 0.9,
        inner_steps: int = 1,
        inner_decay: float = 0.0,
        population: int | None = None,
        loss_scale: float = 1.0,
    ) -> None:
        if temperature is not None:
            self.default_temperature = None
        given = locals() | {"temperature": SamplerSettings.temperature if temperature is None else temperature}
        defaults = checks.read_all(ARGUMENTS, {name: given[name] for name in ARGUMENTS})
        self.settings: Any = SamplerSettings(**{name: defaults[name] for name in SAMPLER})
        self._start()
        super().__init__(params, defaults)
        unused = [name for name in ("alpha", "inner_steps", "inner_decay") if defaults[name] != getattr(SamplerSettings, name)]
        if defaults["method"] == "kalman" and unused:
            warnings.warn(f"{checks.listed(unused)}: no effect unless `method` is 'augmented'.", stacklevel=2)

    def _start(self) -> None:
        self._tracer, self._steps = BackwardTracer(), 0
        #: Returns the replay buffer's size for ``population="replay"``. The model sets it, since only the model knows that.
        self.replay_size: Callable[[], int | None] = lambda: None
        #: The errors, and the squared changes in the outputs due to drift and to noise, measured at every 50th step
        self.measurements = StepMeans(memory=10)

    @property
    def has_default_temperature(self) -> bool:
        return all(group["temperature"] == self.default_temperature for group in self.param_groups)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a parameter group. The first group determines the settings that all groups share."""
        given = checks.read_all(ARGUMENTS, {name: param_group[name] for name in ARGUMENTS if name in param_group})
        for first in self.param_groups[:1]:
            for name in given.keys() - PER_GROUP:
                if given[name] != first[name]:
                    checks.refuse(name, given[name], f"the same in all parameter groups ({first[name]!r} in the first)")
        super().add_param_group(param_group)
        shared = SAMPLER.keys() - (given.keys() & PER_GROUP)
        self.settings.update({name: given[name] for name in shared & given.keys()})
        self.param_groups[-1] = Group(self, param_group, leave_out=shared)  # type: ignore[call-overload]
        self._tracer.add(param_group["params"])

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        state["param_groups"] = [_ADAM_DEFAULTS | group for group in state["param_groups"]]
        is_in_policy = all(isinstance(network, BaseModel) for network in self._tracer.networks)
        # LKTDDQN and LKTDSARSA save these settings as their own attributes.
        if is_in_policy and isinstance(self.settings, SamplerSettings):
            state["arguments"] = {name: self.defaults[name] for name in SAMPLER}
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a state as in torch. If another class of optimizer saved it, only the learning rate is taken.

        SB3 builds the policy first and then loads the state, which would undo any argument that the user changed on loading.
        So for a policy's optimizer, a constructor argument overrides the saved state if it differs both from the default and
        from the argument that the saved optimizer was built with.
        """
        if "prior_std" not in (first := state_dict["param_groups"][0]):
            self.param_groups[0]["lr"] = first["lr"]
            return
        super().load_state_dict(state_dict)
        for name, value in state_dict.get("arguments", {}).items():
            if self.defaults[name] not in (value, getattr(SamplerSettings, name)):
                setattr(self.settings, name, self.defaults[name])

    def __getstate__(self) -> dict[str, Any]:
        groups: list[Any] = self.param_groups
        kept = {"settings": self.settings, "default_temperature": self.default_temperature}
        return super().__getstate__() | kept | {"param_groups": [group.own for group in groups]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restore the state for ``load_state_dict`` or for a copy, which needs its own hooks. Groups arrive as plain dicts."""
        super().__setstate__({"settings": getattr(self, "settings", SamplerSettings())} | state)
        saved, first = self.param_groups, self.param_groups[0]
        shared = {name for name in first.keys() & SAMPLER if all(group.get(name) == first[name] for group in saved)}
        self.settings.update({name: first[name] for name in shared})
        self.param_groups = [Group(self, group, leave_out=shared | {*_ADAM_DEFAULTS}) for group in saved]  # type: ignore[misc]
        if not hasattr(self, "_tracer"):
            self._start()
            self._tracer.add([parameter for group in saved for parameter in group["params"]])

    def follow(self, network: nn.Module) -> None:
        """Set the module whose outputs the loss is computed from. Otherwise it is detected when it is first called."""
        self._tracer.follow(network)

    @th.no_grad()
    def draw_from_prior(self) -> None:
        """Set the parameters to a draw from their prior (step 0 of the algorithms). That suits linear models only."""
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.requires_grad:
                    parameter.normal_(std=group["prior_std"])

    def zero_grad(self, set_to_none: bool = True) -> None:
        if any(parameter.grad is not None for group in self.param_groups for parameter in group["params"]):
            super().zero_grad(set_to_none)
        self._tracer.forget()

    @th.no_grad()
    def step(self, closure: Callable[[], Any] | None = None, *, residuals: Callable[[], Tensor] | None = None) -> Any:
        """Run one stage of the algorithm. If it refuses a step, the weights are unchanged.

        :param closure: Computes the loss, calls ``backward`` and returns the loss. It may instead return a ``Linearization``.
        :param residuals: An alternative to a loss and its ``backward``. It returns the n errors, target minus prediction,
            with their graph. This is faster, and they may be any function of the parameters.
        :return: What ``closure`` returns, or the errors, before the step.
        """
        inner_steps = self.settings.inner_steps if self.settings.method == "augmented" else 1
        if closure and residuals:
            raise ValueError("Give `closure` or `residuals`, not both.")
        if inner_steps > 1 and not (closure or residuals):
            raise ValueError(
                f"`inner_steps`={inner_steps} evaluates the network several times, so it needs `step(closure)`, "
                "and stock DQN passes none. Use `inner_steps`=1, `method`='kalman' or the class LKTDDQN."
            )
        start = {parameter: parameter.clone() for parameter in self._tracer.parameters} if inner_steps > 1 else {}
        try:
            result, linearization = self._linearize(closure, residuals)
            offsets = self._move(linearization, None, 1.0)
            for k in range(2, inner_steps + 1):
                offsets = self._move(self._linearize(closure, residuals)[1], offsets, k**-self.settings.inner_decay)
        except BaseException:
            for parameter, value in start.items():
                parameter.copy_(value)
            raise
        self._tracer.finish_step()
        self._steps += 1
        return result

    def _linearize(
        self, closure: Callable[[], Any] | None, residuals: Callable[[], Tensor] | None
    ) -> tuple[Any, Linearization]:
        if residuals:
            linearization = self._tracer.from_function(residuals)
            return linearization.errors, linearization
        result = None
        if closure:
            self.zero_grad()
            with th.enable_grad():
                result = closure()
        if isinstance(result, Linearization):
            return result, result
        return result, self._tracer.from_backward(self.param_groups[0]["loss_scale"])

    def _draw_forecasts(self) -> int:
        """Return the number of steps that this step's forecast covers, or 0 if it has no forecast.

        The forecast costs as much as the analysis, and has little effect at the default temperature. So only one step in k has
        a forecast, with k times the weight decay and the variance. Those steps are chosen at random, so that no counter has to
        be saved with the model.
        """
        if self.settings.method != "kalman" or not self.has_default_temperature:
            return 1
        decay = max(group["lr"] / (2 * group["prior_std"] ** 2) for group in self.param_groups)
        interval = FORECAST_INTERVAL if FORECAST_INTERVAL * decay <= MAX_DECAY else max(int(MAX_DECAY / decay), 1)
        return interval if th.rand(()).item() * interval < 1 else 0

    def _move(self, linearization: Linearization, offsets: Tensor | None, decay: float) -> Tensor | None:
        """Take a step of Algorithm 1, or an inner step of Algorithm 2. For Algorithm 2, return the updated offsets."""
        errors, rows = linearization.errors, []
        for group in self.param_groups:
            values = decay * group["lr"], group["prior_std"], group["temperature"]
            rows += [(weight, *values) for weight in group["params"] if weight.requires_grad]
        if not rows:
            return offsets
        weights, step_sizes, prior_stds, temperatures = zip(*rows, strict=True)
        variance = self.settings.td_error_std**2 * len(errors) / (self.param_groups[0]["population"] or len(errors))
        settings = langevin.StepSettings(step_sizes, prior_stds, max(temperatures), variance, self._draw_forecasts())
        step = functools.partial(self._increments, weights, linearization, offsets)
        is_measured = offsets is None and self._steps % MEASURE_INTERVAL == 0
        if is_measured and not settings.forecasts:
            with keeping_rng(errors.device):  # Measuring must not change the run.
                self._measure(step, linearization, settings, langevin.draw_noise(weights, errors))
        if not settings.forecasts and langevin.analyse_in_place(weights, linearization, settings, th.randn_like(errors)):
            return None

        noise = langevin.draw_noise(weights, errors, auxiliary=self.settings.method != "kalman")
        increments, next_offsets = step(settings, noise)
        for temperature in {*temperatures} - {settings.temperature}:  # Each group moves as if all had its temperature.
            own = {weight for weight, *_, its in rows if its == temperature}
            tempered = step(settings._replace(temperature=temperature), noise)[0]
            increments |= {weight: increment for weight, increment in tempered.items() if weight in own}
        if not math.isfinite(length := norm([errors, *increments.values()])):  # Check only once, as each check syncs a GPU.
            checks.check_finite("loss", errors.dot(errors).item())
            checks.check_finite("weights after an LKTD step (lower the learning rate, or raise `td_error_std`)", length)
        if is_measured and settings.forecasts:
            self._measure(step, linearization, settings, noise)
        if increments:
            th._foreach_add_([*increments], [*increments.values()])
        # Keep the increments alive. If all of a step's memory were freed, the allocator would return it to the operating
        # system, and every step would pay for page faults.
        self._last_increments = increments
        return next_offsets

    def _increments(
        self,
        weights: Sequence[Tensor],
        linearization: Linearization,
        offsets: Tensor | None,
        settings: langevin.StepSettings,
        noise: langevin.Noise,
    ) -> tuple[ByWeight, Tensor | None]:
        errors, jacobian = linearization
        if self.settings.method != "kalman":
            start = th.zeros_like(errors) if offsets is None else offsets
            return langevin.augmented_step(weights, linearization, settings, noise, start, self.settings.alpha)
        terms = jacobian.terms  # This may need autograd. The rest does not, and is faster in inference mode.
        with th.inference_mode():
            return langevin.kalman_step(weights, Linearization(errors, Jacobian(terms)), settings, noise), None

    def _measure(
        self, step: _Step, linearization: Linearization, settings: langevin.StepSettings, noise: langevin.Noise
    ) -> None:
        """Record how far a step with a one-step forecast would move the outputs, both with and without its noise."""
        moved, drifted = (
            step(settings._replace(forecasts=1, temperature=each), noise)[0] for each in (settings.temperature, 0)
        )
        if moved:
            self.measurements.add_step(linearization.errors, *map(linearization.jacobian.times, (moved, drifted)))
