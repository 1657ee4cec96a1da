"""Langevinized Kalman temporal difference learning, as a torch optimizer."""

import contextlib
import math
import operator
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch as th
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT, _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from sb3_coherent_lktd.common import checks
from sb3_coherent_lktd.core import langevin
from sb3_coherent_lktd.core.jacobian import Jacobian
from sb3_coherent_lktd.core.noise import NoisePool
from sb3_coherent_lktd.lktd.flat import Change, apply, by_parameter, flat_groups
from sb3_coherent_lktd.lktd.follower import Follower
from sb3_coherent_lktd.lktd.linearization import pull_back
from sb3_coherent_lktd.lktd.logs import RunningMeans

Group = dict[str, Any]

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
    """A batch at the present weights. Algorithm 2 needs only products with Jᵀ, which the errors' graph gives too."""

    errors: Tensor
    jacobian: Jacobian | None
    graph: Tensor | None = None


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
        self._noise = NoisePool()
        self._clean: list[Any] = []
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
        self._read_changed_groups()  # A schedule may have left NumPy scalars, which `weights_only` refuses.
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
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.requires_grad:
                    parameter.normal_(std=group["prior_std"])

    def zero_grad(self, set_to_none: bool = True) -> None:
        if any(parameter.grad is not None for group in self.param_groups for parameter in group["params"]):
            super().zero_grad(set_to_none)
        self._follower.start_step()

    @th.no_grad()
    def step(
        self,
        closure: Callable[[], Any] | None = None,
        *,
        residuals: Callable[[], Tensor] | None = None,
        _linearized: Callable[[], tuple[Tensor, Jacobian]] | None = None,
    ) -> Any:
        """Take one stage of the algorithm. If that fails, the weights are as they were.

        :param closure: Computes the loss, calls ``backward`` and returns the loss.
        :param residuals: In place of a loss and its ``backward``: returns the n errors, target minus prediction,
            with their graph. This is faster, and they may be any function of the parameters.
        :param _linearized: In place of either: returns the errors and their Jacobian.
        :return: What ``closure`` returns, or the errors, before the step.
        """
        return self._step(closure, residuals, _linearized)

    def step_linearized(self, linearized: Callable[[], tuple[Tensor, Jacobian]]) -> None:
        """Step on a function that returns the errors and their Jacobian. It skips torch's wrapper if that is idle."""
        hooks = (
            self._optimizer_step_pre_hooks,
            self._optimizer_step_post_hooks,
            _global_optimizer_pre_hooks,
            _global_optimizer_post_hooks,
        )
        with th.inference_mode():
            if any(hooks) or type(self) is not LKTD or "step" in vars(self):
                self.step(_linearized=linearized)
            else:
                self._step(None, None, linearized)

    def _step(
        self,
        closure: Callable[[], Any] | None,
        residuals: Callable[[], Tensor] | None,
        _linearized: Callable[[], tuple[Tensor, Jacobian]] | None,
    ) -> Any:
        settings = self._read_changed_groups()
        if closure and residuals:
            raise ValueError("Give `closure` or `residuals`, not both.")
        if settings["method"] == "augmented" and settings["inner_steps"] > 1 and not (closure or residuals or _linearized):
            raise ValueError(
                f"`inner_steps`={settings['inner_steps']} evaluates the network several times, so it needs `step(closure)`, "
                "and stock DQN passes none. Use `inner_steps`=1, `method`='kalman' or the class LKTDDQN."
            )
        results: list[Any] = []

        def observe(with_jacobian: bool) -> Observations:
            if _linearized:
                observations = Observations(*_linearized())
                results.append(observations.errors)
            elif residuals:
                observations = self._observe_residuals(residuals, with_jacobian)
                results.append(observations.errors)
            else:
                results.append(self._run(closure) if closure else None)
                observations = self._observe_backward(settings["loss_scale"])
            checks.check_finite("loss", observations.errors.dot(observations.errors).item())
            return observations

        stage = self._kalman_stage if settings["method"] == "kalman" else self._augmented_stage
        stage(observe, settings, measure=self._steps % MEASURE_INTERVAL == 0)
        self._follower.finish_step()
        self._steps += 1
        return results[0]

    def _kalman_stage(self, observe: Callable[[bool], Observations], settings: Group, measure: bool) -> None:
        """Algorithm 1."""
        errors, jacobian, _ = observe(True)
        assert jacobian is not None
        with contextlib.nullcontext() if th.is_inference_mode_enabled() else th.inference_mode():
            self._forecast_and_analyse(errors, jacobian, settings, measure)

    def _forecast_and_analyse(self, errors: Tensor, jacobian: Jacobian, settings: Group, measure: bool) -> None:
        groups = flat_groups(self.param_groups, jacobian.terms)
        step_sizes = {parameter: group.lr for group in groups for parameter in group.parameters}
        variance = _variance(settings, len(errors))
        weight_noise = [group.noise(self._noise) for group in groups]
        observation_noise = th.randn_like(errors)
        temperatures = {group.temperature for group in groups}

        def changes_at(temperature: float) -> list[Change]:
            noises = [noise.clone() for noise in weight_noise] if measure or len(temperatures) > 1 else weight_noise
            changes = [group.forecast(group.lr, temperature, noise) for group, noise in zip(groups, noises, strict=True)]
            langevin.analysis(by_parameter(changes), jacobian, errors, step_sizes, variance, temperature, observation_noise)
            return changes

        # Each group moves as it would if all had its temperature.
        options = {temperature: changes_at(temperature) for temperature in temperatures}
        changes = [options[group.temperature][index] for index, group in enumerate(groups)]
        if measure:
            self._measure(errors, jacobian, changes, drift=changes_at(0))
        apply(changes)

    def _augmented_stage(self, observe: Callable[[bool], Observations], settings: Group, measure: bool) -> None:
        """Algorithm 2. The auxiliary state ξ is held as its offsets from the targets."""
        alpha = settings["alpha"]
        largest_lr, temperature = (max(group[name] for group in self.param_groups) for name in ("lr", "temperature"))
        with _restored_on_failure(self._follower.parameters if settings["inner_steps"] > 1 else []):
            for k in range(1, settings["inner_steps"] + 1):
                observations = observe(measure and k == 1)
                errors, jacobian, _ = observations
                if k == 1:
                    offsets, variance = th.zeros_like(errors), _variance(settings, len(errors))
                decay = k ** -settings["inner_decay"]

                # Forecast
                pull = langevin.auxiliary_pull(offsets, errors, alpha, variance)
                changes = self._forecast_weights(observations, pull, decay, noisy=True)
                offsets = langevin.auxiliary_forecast(offsets, pull, decay * largest_lr, temperature, th.randn_like(errors))

                # Analysis
                offsets = langevin.auxiliary_analysis(
                    offsets, decay * largest_lr, alpha, variance, temperature, th.randn_like(errors)
                )

                if measure and k == 1 and jacobian is not None:
                    self._measure(errors, jacobian, changes, self._forecast_weights(observations, pull, decay, noisy=False))
                apply(changes)

    def _forecast_weights(self, observations: Observations, pull: Tensor, decay: float, noisy: bool) -> list[Change]:
        """Return θ's part of eq. 19: the forecast under the prior, and εJᵀ times the pull towards the auxiliary state."""
        _, jacobian, graph = observations
        gradients = {} if graph is None else pull_back(graph, -pull, self._follower.parameters)
        groups = flat_groups(self.param_groups, jacobian.terms if jacobian else gradients)
        step_sizes = {parameter: decay * group.lr for group in groups for parameter in group.parameters}
        changes = [
            group.forecast(decay * group.lr, group.temperature, group.noise(self._noise) if noisy else group.zeros())
            for group in groups
        ]
        parts = by_parameter(changes)
        if jacobian:
            jacobian.add_transposed_times(parts, pull, step_sizes)
        for parameter, gradient in gradients.items():
            parts[parameter].add_(gradient, alpha=step_sizes[parameter])
        return changes

    def _observe_residuals(self, residuals: Callable[[], Tensor], with_jacobian: bool) -> Observations:
        if with_jacobian:
            return Observations(*self._follower.from_function(residuals))
        errors = self._follower.call(residuals)
        return Observations(errors.detach(), None, graph=errors)

    def _observe_backward(self, loss_scale: float) -> Observations:
        gradients, jacobian = self._follower.from_backward()
        return Observations(gradients * (-len(gradients) / loss_scale), jacobian)

    def _run(self, closure: Callable[[], Any]) -> Any:
        self.zero_grad()
        with th.enable_grad():
            return closure()

    def _measure(self, errors: Tensor, jacobian: Jacobian, changes: list[Change], drift: list[Change]) -> None:
        moved, drifted = jacobian.times(by_parameter(changes)), jacobian.times(by_parameter(drift))
        squares = {"squared_drift": drifted.square().mean().item(), "squared_noise": (moved - drifted).square().mean().item()}
        if math.isfinite(sum(squares.values())):
            self.measurements.add_errors(errors, 1, **squares)

    def _read_changed_groups(self) -> Group:
        values = [group[name] for group in self.param_groups for name in SETTINGS]
        if len(values) != len(self._clean) or not all(map(operator.is_, values, self._clean)):
            for group in self.param_groups:  # SB3's last rollout can overshoot, and take a linear schedule below 0.
                group["lr"] = max(checks.finite("lr", group["lr"]), 0.0)
            self._read_groups()
            self._clean = [group[name] for group in self.param_groups for name in SETTINGS]
        return self.param_groups[0]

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


@contextlib.contextmanager
def _restored_on_failure(parameters: list[Tensor]) -> Iterator[None]:
    start = [(parameter, parameter.clone()) for parameter in parameters]
    try:
        yield
    except BaseException:
        for parameter, value in start:
            parameter.copy_(value)
        raise
