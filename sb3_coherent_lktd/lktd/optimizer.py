"""Langevinized Kalman temporal difference learning, as a torch optimizer."""

import contextlib
import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch as th
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from sb3_coherent_lktd.common import checks
from sb3_coherent_lktd.core import langevin
from sb3_coherent_lktd.core.jacobian import Jacobian
from sb3_coherent_lktd.lktd.follower import Follower
from sb3_coherent_lktd.lktd.linearization import pull_back
from sb3_coherent_lktd.lktd.logs import RunningMeans

Group = dict[str, Any]
Changes = dict[Tensor, Tensor]

#: The settings of a parameter group, and how each is read.
SETTINGS: dict[str, checks.Reader[Any]] = {
    "lr": checks.non_negative,
    "temperature": checks.non_negative,
    "prior_std": checks.positive,
    "td_error_std": checks.positive,
    "method": checks.choice("kalman", "augmented"),
    "alpha": checks.between(0, 1),
    "inner_steps": checks.count,
    "inner_decay": checks.non_negative,
    "population": checks.optional(checks.count),
    "loss_scale": checks.positive,
}
#: The others describe the observations, which all groups share.
PER_GROUP = ("lr", "temperature", "prior_std")
AUGMENTED_ONLY = {"alpha": 0.9, "inner_steps": 1, "inner_decay": 0.0}

MEASURE_INTERVAL = 50


class Observations(NamedTuple):
    """A batch at the present weights. Algorithm 2 needs only products with Jᵀ, which autograd gives with no Jacobian."""

    errors: Tensor
    transposed_times: Callable[[Tensor], Changes]
    jacobian: Jacobian | None = None


class LKTD(th.optim.Optimizer):
    """The sampler of *A Sampling Framework for Value-Based Reinforcement Learning*: a forecast, then an analysis.

    Use it as any optimizer. The loss has to be the batch mean of half squared errors, or of Huber errors, in one output
    of the network for each row. The step is read off the backward pass and not from ``.grad``, so clipping leaves it alone.
    The defaults suit stock DQN, at the learning rates that it has with Adam.

    :param params: Parameters, or groups of them. A group may have its own ``lr``, ``temperature`` and ``prior_std``.
    :param lr: The step size ε.
    :param temperature: 1/β. 1 samples the posterior itself, and 0 turns the noise off.
    :param prior_std: σθ, the standard deviation of each parameter's Gaussian prior.
    :param td_error_std: σ, the standard deviation of the observation noise.
    :param method: ``"kalman"`` is Algorithm 1, on the network's Jacobian. ``"augmented"`` is Algorithm 2.
    :param alpha: Algorithm 2's α, the share of σ² that lies between the network and the auxiliary state.
    :param inner_steps: Algorithm 2's K. More than one needs a closure.
    :param inner_decay: Inner step k has size ε / k^``inner_decay``.
    :param population: How many observations one batch stands for. ``None`` is the batch itself.
    :param loss_scale: The loss over the mean of half squared errors: 2 for ``mse_loss``.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        *,
        temperature: float = 1e-4,
        prior_std: float = 5.0,
        td_error_std: float = 0.2,
        method: str = "kalman",
        alpha: float = 0.9,
        inner_steps: int = 1,
        inner_decay: float = 0.0,
        population: int | None = None,
        loss_scale: float = 1.0,
    ) -> None:
        given = locals()
        super().__init__(params, {name: read(name, given[name]) for name, read in SETTINGS.items()})
        settings = self._read_groups()
        unused = [name for name, default in AUGMENTED_ONLY.items() if settings[name] != default]
        if settings["method"] == "kalman" and unused:
            warnings.warn(f"{checks.listed(unused)}: no effect unless `method` is 'augmented'.", stacklevel=2)
        self._start()

    def _start(self) -> None:
        self._follower = Follower(self.param_groups)
        self._steps = 0
        #: The errors, and the squared changes that drift and noise make in the outputs, at every 50th step.
        self.measurements = RunningMeans(memory=10)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Serve ``load_state_dict``, which may bring another optimizer's groups, and copies, which need their own hooks."""
        super().__setstate__(state)
        self.state.clear()
        for group in self.param_groups:
            if "prior_std" not in group:
                group.update(self.defaults, lr=group["lr"])
        self._read_groups()
        if hasattr(self, "_follower"):
            self._follower.groups = self.param_groups
        else:
            self._start()

    def state_dict(self) -> dict[str, Any]:
        self._read_groups()  # A schedule may have left NumPy scalars, which `weights_only` refuses.
        return super().state_dict()

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        try:
            self._read_groups()
        except ValueError:
            self.param_groups.pop()
            raise
        if hasattr(self, "_follower"):
            self._follower.search()

    def follow(self, network: nn.Module) -> None:
        """Name the module whose outputs the loss is made of. Otherwise it is found when it is first called."""
        self._follower.follow(network)

    @th.no_grad()
    def draw_from_prior(self) -> None:
        """Set the parameters to a draw from their prior (step 0 of the algorithms). That suits linear models only."""
        for parameter, group in self._groups().items():
            parameter.normal_(std=group["prior_std"])

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        self._follower.clear()

    @th.no_grad()
    def step(self, closure: Callable[[], Any] | None = None, *, residuals: Callable[[], Tensor] | None = None) -> Any:
        """Take one stage of the algorithm. If that fails, the weights are as they were.

        :param closure: Computes the loss, calls ``backward`` and returns the loss.
        :param residuals: In place of a loss and its ``backward``: returns the n errors, target minus prediction,
            with their graph. This is faster, and they may be any function of the parameters.
        :return: What ``closure`` returns, or the errors, before the step.
        """
        settings = self._read_groups()
        if closure and residuals:
            raise ValueError("Give `closure` or `residuals`, not both.")
        if settings["method"] == "augmented" and settings["inner_steps"] > 1 and not (closure or residuals):
            raise ValueError(
                f"`inner_steps`={settings['inner_steps']} evaluates the network several times, so it needs `step(closure)`, "
                "and stock DQN passes none. Use `inner_steps`=1, `method`='kalman' or the class LKTDDQN."
            )
        results: list[Any] = []

        def observe(with_jacobian: bool) -> Observations:
            if residuals:
                observations = self._observe_residuals(residuals, with_jacobian)
                results.append(observations.errors)
            else:
                results.append(self._run(closure) if closure else None)
                observations = self._observe_backward(settings["loss_scale"])
            checks.check_finite("loss", (observations.errors @ observations.errors).item())
            return observations

        stage = self._kalman_stage if settings["method"] == "kalman" else self._augmented_stage
        stage(observe, settings, measure=self._steps % MEASURE_INTERVAL == 0)
        self._follower.finish_step()
        self._steps += 1
        return results[0]

    def _kalman_stage(self, observe: Callable[[bool], Observations], settings: Group, measure: bool) -> None:
        """Algorithm 1."""
        errors, _, jacobian = observe(True)
        assert jacobian is not None
        groups = {parameter: group for parameter, group in self._groups().items() if parameter in jacobian.terms}
        step_sizes = {parameter: group["lr"] for parameter, group in groups.items()}
        variance = _variance(settings, len(errors))
        weight_noise = {parameter: th.randn_like(parameter) for parameter in groups}
        observation_noise = th.randn_like(errors)

        def changes_at(temperature: float) -> Changes:
            forecast = {
                parameter: langevin.forecast(parameter, group["lr"], group["prior_std"], temperature, weight_noise[parameter])
                for parameter, group in groups.items()
            }
            return langevin.analysis(forecast, jacobian, errors, step_sizes, variance, temperature, observation_noise)

        # Each group moves as it would if all had its temperature.
        options = {temperature: changes_at(temperature) for temperature in {group["temperature"] for group in groups.values()}}
        changes = {parameter: options[group["temperature"]][parameter] for parameter, group in groups.items()}
        if measure:
            self._measure(errors, jacobian, changes, drift=changes_at(0))
        with _all_or_nothing(changes):
            for parameter, change in changes.items():
                parameter.add_(change)

    def _augmented_stage(self, observe: Callable[[bool], Observations], settings: Group, measure: bool) -> None:
        """Algorithm 2. The auxiliary state ξ is held as its offsets from the targets."""
        groups, alpha = self._groups(), settings["alpha"]
        largest_lr, temperature = (max(group[name] for group in self.param_groups) for name in ("lr", "temperature"))
        with _all_or_nothing(groups):
            for k in range(1, settings["inner_steps"] + 1):
                errors, transposed_times, jacobian = observe(measure and k == 1)
                if k == 1:
                    offsets, variance = th.zeros_like(errors), _variance(settings, len(errors))
                decay = k ** -settings["inner_decay"]

                # Forecast
                pull = langevin.auxiliary_pull(offsets, errors, alpha, variance)
                gradients = transposed_times(pull)
                changes = _forecast_weights(groups, gradients, decay, noisy=True)
                offsets = langevin.auxiliary_forecast(offsets, pull, decay * largest_lr, temperature, th.randn_like(errors))

                # Analysis
                offsets = langevin.auxiliary_analysis(
                    offsets, decay * largest_lr, alpha, variance, temperature, th.randn_like(errors)
                )

                if measure and k == 1 and jacobian is not None:
                    self._measure(errors, jacobian, changes, drift=_forecast_weights(groups, gradients, decay, noisy=False))
                for parameter, change in changes.items():
                    parameter.add_(change)

    def _observe_residuals(self, residuals: Callable[[], Tensor], with_jacobian: bool) -> Observations:
        if with_jacobian:
            errors, jacobian = self._follower.from_function(residuals)
            return Observations(errors, jacobian.transposed_times, jacobian)
        errors = self._follower.call(residuals)
        return Observations(errors.detach(), lambda weights: pull_back(errors, -weights, self._follower.parameters))

    def _observe_backward(self, loss_scale: float) -> Observations:
        gradients, jacobian = self._follower.from_backward()
        return Observations(gradients * (-len(gradients) / loss_scale), jacobian.transposed_times, jacobian)

    def _run(self, closure: Callable[[], Any]) -> Any:
        self.zero_grad()
        with th.enable_grad():
            return closure()

    def _measure(self, errors: Tensor, jacobian: Jacobian, changes: Changes, drift: Changes) -> None:
        moved, drifted = (jacobian.times({p: part.to(p.dtype) for p, part in parts.items()}) for parts in (changes, drift))
        squares = {"squared_drift": drifted.square().mean().item(), "squared_noise": (moved - drifted).square().mean().item()}
        if math.isfinite(sum(squares.values())):
            self.measurements.add_errors(errors, **squares)

    def _groups(self) -> dict[Tensor, Group]:
        return {parameter: group for group in self.param_groups for parameter in group["params"] if parameter.requires_grad}

    def _read_groups(self) -> Group:
        """Clean the groups, which anyone may have written to, and return the first."""
        first = self.param_groups[0]
        for group in self.param_groups:
            for name, read in SETTINGS.items():
                group[name] = read(name, group[name])
                if name not in PER_GROUP and group[name] != first[name]:
                    checks.refuse(name, group[name], f"the same in all parameter groups ({first[name]!r} in the first)")
        return first


def _variance(settings: Group, batch_size: int) -> float:
    return settings["td_error_std"] ** 2 * batch_size / (settings["population"] or batch_size)


def _forecast_weights(groups: dict[Tensor, Group], gradients: Changes, decay: float, noisy: bool) -> Changes:
    """Return θ's part of eq. 19: the forecast under the prior, and ε times the pull towards the auxiliary state."""
    changes = {}
    for parameter, gradient in gradients.items():
        group = groups[parameter]
        noise = th.randn_like(parameter) if noisy else th.zeros_like(parameter)
        change = langevin.forecast(parameter, decay * group["lr"], group["prior_std"], group["temperature"], noise)
        changes[parameter] = change.add_(gradient, alpha=decay * group["lr"])
    return changes


@contextlib.contextmanager
def _all_or_nothing(parameters: Iterable[Tensor]) -> Iterator[None]:
    """Put the parameters back if the block fails, or leaves one of them non-finite."""
    start = [(parameter, parameter.clone()) for parameter in parameters]
    try:
        yield
        total = th.stack([parameter.sum() for parameter, _ in start]).sum().item()
        checks.check_finite("weights after an LKTD step (lower the learning rate, or raise `td_error_std`)", total)
    except BaseException:
        for parameter, value in start:
            parameter.copy_(value)
        raise
