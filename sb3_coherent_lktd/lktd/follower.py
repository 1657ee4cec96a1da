"""Read the errors and their Jacobian off an ordinary ``loss.backward()``, with hooks on the network."""

import contextlib
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch as th
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.hooks import RemovableHandle

from sb3_coherent_lktd.common.plain_mlp import PlainMLP
from sb3_coherent_lktd.core.jacobian import Jacobian, norm
from sb3_coherent_lktd.lktd.linearization import TOLERANCE, Linearizer, Use, layers_of, recording


class _Pass(NamedTuple):
    """What a backward pass showed of one call of the network: ∂loss/∂q for one output q in each row, and q's Jacobian."""

    gradients: Tensor
    jacobian: Jacobian
    #: Whether the backward pass ended at the output, and so left no gradients
    is_cut: bool = False


class _Hook:
    """Calls a method without keeping its object alive. A pickled or copied network gets one that does nothing."""

    is_lktd_hook = True

    def __init__(self, method: Callable[..., Any] | None = None) -> None:
        self._method = method and weakref.WeakMethod(method)

    def __call__(self, *args: Any) -> Any:
        if not th.compiler.is_compiling() and self._method and (method := self._method()):
            return method(*args)
        return None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()


def _remove(handles: list[RemovableHandle]) -> None:
    while handles:
        handles.pop().remove()


def _cannot_follow(reason: str) -> NoReturn:
    raise ValueError(f"LKTD cannot follow this loss, and took no step: {reason}")


class Follower:
    """Finds the network that an optimizer's parameters belong to, and linearizes it.

    An optimizer is given parameters and no network, so one global hook waits for a module that holds them to be called.
    It is removed as soon as all are found, and at the latest with the first step.
    """

    def __init__(self, groups: list[dict[str, Any]]) -> None:
        self.groups = groups
        self._linearizer = Linearizer()
        self._layers: dict[nn.Module, list[nn.Module]] = {}
        self._passes: deque[_Pass | str] = deque(maxlen=3)  # A string says why a pass is of no use. Three are too many.
        self._call: tuple[contextlib.ExitStack, list[Use], PlainMLP | None] | None = None
        self._paused = False
        self._starts = 0
        self._steps = 0
        self._modes: list[bool] = []
        self._passed_over: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._search: list[RemovableHandle] = []
        self._handles: list[RemovableHandle] = []
        weakref.finalize(self, _remove, self._search)
        weakref.finalize(self, _remove, self._handles)
        self.search()

    @property
    def parameters(self) -> list[Tensor]:
        return [parameter for group in self.groups for parameter in group["params"] if parameter.requires_grad]

    def search(self) -> None:
        """Wait for the modules of those parameters that have none yet."""
        self._passed_over.clear()
        if not self._search and self._missing():
            self._search.append(register_module_forward_pre_hook(_Hook(self._consider)))

    def follow(self, network: nn.Module) -> None:
        """Follow this network and no other."""
        _remove(self._search)
        _remove(self._handles)
        self._layers.clear()
        self._attach(network)

    def start_step(self) -> None:
        self._passes.clear()
        self._starts += 1

    def finish_step(self) -> None:
        _remove(self._search)
        self._passes.clear()
        self._steps += 1

    def from_function(self, residuals: Callable[[], Tensor]) -> tuple[Tensor, Jacobian]:
        """Call a function for the errors r - h, and return them with the Jacobian of h."""
        known = len(self._layers)
        with recording([layer for layers in self._layers.values() for layer in layers]) as uses:
            errors = self.call(residuals)
        if len(self._layers) > known:  # That call found the network, too late to record its layers.
            return self.from_function(residuals)
        jacobian = self._linearizer.jacobian(errors, th.full_like(errors, -1), uses, self.parameters, self._check_is_due())
        return errors.detach(), jacobian

    def call(self, residuals: Callable[[], Tensor]) -> Tensor:
        """Call a function for the errors, with a gradient and with the hooks at rest."""
        self._paused = True
        try:
            with th.enable_grad():
                errors = residuals()
                if not (
                    isinstance(errors, Tensor) and errors.requires_grad and errors.dim() and errors.numel() == len(errors)
                ):
                    raise ValueError("`residuals` must return a tensor of one error for each row, with its gradient.")
                return errors.flatten()
        finally:
            self._paused = False

    def from_backward(self) -> tuple[Tensor, Jacobian]:
        """Return ∂loss/∂h and the Jacobian of h, from the backward passes since the last step."""
        passes = []
        for item in reversed(self._passes):  # in the order of the calls
            if isinstance(item, str):
                _cannot_follow(item)
            passes.append(item)
        self._passes.clear()
        if not passes:
            _cannot_follow(
                "no backward pass went through a call `network(inputs)` of an nn.Module that holds its parameters. "
                "It fits one value for each row of a batch, as in DQN, and does not suit a policy gradient."
            )
        first, *others = sorted(passes, key=lambda item: -item.gradients.abs().sum().item()) if len(passes) > 1 else passes
        gradients, jacobian, _ = first
        # The true gradient calls the network twice, with h = Q(s, a) - γ Q(s', a').
        for other in others:
            if len(others) > 1 or other.gradients.shape != gradients.shape or (other.gradients * gradients > 0).any():
                _cannot_follow(
                    "it went through several calls of the network, which are not Q(s, a) and Q(s', a') of one batch. "
                    "Gradients cannot be accumulated, so use one larger batch."
                )
            jacobian = jacobian.plus(other.jacobian, th.where(gradients == 0, 0, other.gradients / gradients))
        is_cut = all(item.is_cut for item in passes)
        if self._check_is_due() or (is_cut and any(parameter.grad is not None for parameter in self.parameters)):
            self._check_against_grad(gradients, jacobian)
        return gradients, jacobian

    def _check_against_grad(self, gradients: Tensor, jacobian: Jacobian) -> None:
        """Refuse a loss with a part that bypasses the output. Clipping scales all of ``.grad``, so that is allowed for."""
        ours = jacobian.transposed_times(gradients)
        pairs = [(p.grad.to_dense(), ours.get(p, th.zeros_like(p))) for p in self.parameters if p.grad is not None]
        length = norm([part for _, part in pairs])
        scale = min(1.0, norm([grad for grad, _ in pairs]) / length) if length > 0 else 1.0
        rounding = 1e-3 * (jacobian.gram(dict.fromkeys(ours, 1.0)).diagonal().sqrt() @ gradients.abs()).item()
        if norm([grad - scale * part for grad, part in pairs]) > TOLERANCE * scale * (length + rounding):
            _cannot_follow(
                "the parameters' gradients are not those that come through the network's output. "
                "Leave penalties on the weights out of the loss: `prior_std` takes their place."
            )

    def _check_is_due(self) -> bool:
        """Check at steps 0, 1, 2, 4 ... 256 and then at every 256th, since a new network can hide a fault."""
        # A change of mode starts the count again.
        modes = [network.training for network in self._layers]
        if modes != self._modes:
            self._modes, self._steps = modes, 0
        return self._steps & (self._steps - 1) == 0 or self._steps % 256 == 0

    def _missing(self) -> set[Tensor]:
        return {*self.parameters} - {parameter for network in self._layers for parameter in network.parameters()}

    def _consider(self, module: nn.Module, inputs: tuple[Any, ...]) -> None:
        """Take the outermost module that holds our parameters, unless it only wraps one that does beside other networks."""
        if module in self._passed_over or isinstance(module, th.jit.ScriptModule):
            return
        self._passed_over.add(module)
        held = {parameter for parameter in module.parameters() if parameter.requires_grad}
        found = held & self._missing()
        wraps = not held <= {*self.parameters} and any(found <= {*child.parameters()} for child in module.children())
        if found and not wraps:
            # A part of this network may have been called, and taken for one, before it.
            apart = [network for network in self._layers if network not in {*module.modules()}]
            _remove(self._handles)
            self._layers.clear()
            for network in (*apart, module):
                self._attach(network)
            self._before_call(module, inputs)  # This call's own hooks were listed before ours was added.
            if not self._missing():
                _remove(self._search)

    def _attach(self, network: nn.Module) -> None:
        self._layers[network] = layers_of(network)
        self._handles.append(network.register_forward_pre_hook(_Hook(self._before_call)))
        self._handles.append(network.register_forward_hook(_Hook(self._after_call), always_call=True))

    def _before_call(self, network: nn.Module, inputs: tuple[Any, ...]) -> None:
        if th.is_grad_enabled() and not self._paused and self._call is None and not th.jit.is_tracing():
            stack, mlp = contextlib.ExitStack(), PlainMLP.of(network)
            if mlp and not (inputs and not inputs[0].requires_grad and mlp.is_within(self.parameters)):
                mlp = None
            self._call = stack, [] if mlp else stack.enter_context(recording(self._layers[network])), mlp

    def _after_call(self, network: nn.Module, inputs: tuple[Any, ...], output: Any) -> Tensor | None:
        if self._call is None:
            return None
        (stack, uses, mlp), self._call = self._call, None
        stack.close()
        if not (isinstance(output, Tensor) and output.requires_grad):
            return None
        # The hook lies on a copy, so it runs while the graph is whole, and its own backward passes do not set it off.
        copy, on_backward, starts = output.clone(), _Hook(self._on_backward), self._starts
        assert copy.grad_fn is not None

        def hook(gradients: tuple[Tensor, ...]) -> Any:
            return None if gradients[0] is None else on_backward(output, uses, mlp, gradients[0], starts)

        copy.grad_fn.register_prehook(hook)
        return copy

    def _on_backward(self, output: Tensor, uses: list[Use], mlp: PlainMLP | None, gradient: Tensor, starts: int) -> Any:
        """Nothing reads ``.grad``, so a plain network's backward pass ends here if it is surely one of ours.

        That is so when our ``zero_grad`` came between the call and its backward pass, as it does in stock DQN.
        """
        self._keep_pass(output, uses, mlp, gradient)
        if mlp and starts + 1 == self._starts and self._passes and isinstance(kept := self._passes[-1], _Pass):
            self._passes[-1] = kept._replace(is_cut=True)
            return (None,)
        return None

    def _keep_pass(self, output: Tensor, uses: list[Use], mlp: PlainMLP | None, gradient: Tensor) -> None:
        if output.dim() == 0 or (output.dim() == 1 and any(use.input.dim() == 1 for use in uses[-1:])):
            self._passes.append("the network's output has no batch axis.")
            return
        rows = gradient.detach().reshape(len(gradient), -1)
        # An error of exactly 0 hides which of several outputs was meant. That row's Jacobian is 0, and it drops out.
        used = rows != 0 if rows.shape[1] > 1 else th.ones_like(rows, dtype=th.bool)
        if (most := int(used.sum(1).max())) > 1 and rows.isfinite().all():
            self._passes.append(
                f"it depends on {most} of the network's outputs in one row of the batch, and LKTD fits one, such as "
                "Q(s, a). That rules out quantile regression. If the module that holds the parameters is only a part "
                "of the network, name the whole with `optimizer.follow(network)`."
            )
            return
        direction = used.to(rows.dtype).view(gradient.shape)
        if mlp and (inputs := mlp.inputs_behind(output)):
            with th.inference_mode():
                self._passes.append(_Pass(rows.sum(1), mlp.jacobian(inputs, direction)))
            return
        self._paused = True  # A network that is a single layer is called again for its per-sample gradients.
        try:
            jacobian = self._linearizer.jacobian(output, direction, uses, self.parameters, self._check_is_due())
        finally:
            self._paused = False
        if jacobian.terms:
            self._passes.append(_Pass(rows.sum(1), jacobian))
