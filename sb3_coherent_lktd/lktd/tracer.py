"""Recover the errors and their Jacobian from an ordinary ``loss.backward()``, using hooks on the network."""

import contextlib
import functools
import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import BaseModel
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.hooks import RemovableHandle

from sb3_coherent_lktd.common.calls import WeakCall
from sb3_coherent_lktd.core.jacobian import Jacobian, Linearization, norm
from sb3_coherent_lktd.lktd import linearization
from sb3_coherent_lktd.lktd.layers import Use, layer_terms, layers_of, recording
from sb3_coherent_lktd.lktd.linearization import TOLERANCE, trained

WHAT_WORKS = "LKTD fits one value for each row of a batch: use it with DQN, LKTDDQN or LKTDSARSA, or on a regression."


class _Pass(NamedTuple):
    """The result of a backward pass through one network call: ∂loss/∂q for one output q in each row, and q's Jacobian."""

    gradients: Tensor
    jacobian: Callable[[], Jacobian]


#: An optimizer receives parameters but not their network. So a tracer finds its network by watching module calls, through one
#: global hook that all waiting tracers share.
_waiting: weakref.WeakSet["BackwardTracer"] = weakref.WeakSet()
_offered: weakref.WeakSet[nn.Module] = weakref.WeakSet()
_global_hook: list[RemovableHandle] = []


def _offer(module: nn.Module, inputs: tuple[Any, ...]) -> None:
    if not th.compiler.is_compiling() and module not in _offered:
        _offered.add(module)
        for tracer in [*_waiting]:
            tracer.consider(module, inputs)
    _unhook_if_idle()


def _unhook_if_idle() -> None:
    if not _waiting:
        _remove(_global_hook)


def _remove(handles: list[RemovableHandle]) -> None:
    while handles:
        handles.pop().remove()


def refuse_actor(name: str, is_stochastic: bool, action_space: spaces.Space) -> None:
    if is_stochastic or not isinstance(action_space, spaces.Discrete):
        raise ValueError(f"LKTD cannot train {name}: a policy gradient has no errors to observe. {WHAT_WORKS}")


def _cannot_follow(reason: str) -> NoReturn:
    raise ValueError(f"LKTD cannot follow this loss, and took no step: {reason} {WHAT_WORKS}")


class BackwardTracer:
    """Finds the network that an optimizer's parameters belong to, and linearizes the calls of it that a loss is made of."""

    def __init__(self) -> None:
        self._parameters: list[Tensor] = []
        self._differentiator = linearization.Differentiator()
        self._layers: dict[nn.Module, list[nn.Module]] = {}
        # Each item is a backward pass since the last step, or the reason why that pass cannot be used. A valid loss has at
        # most two passes, so a third is kept only in order to raise an error.
        self._passes: deque[_Pass | str] = deque(maxlen=3)
        self._calls: dict[int, tuple[contextlib.ExitStack, list[Use]]] = {}  # by thread
        # This holds the parameters if the last check found the factored Jacobian exact for all of them, and otherwise None.
        self._covered: set[Tensor] | None = None
        self._handles: list[RemovableHandle] = []
        weakref.finalize(self, _remove, self._handles)

    @property
    def parameters(self) -> list[Tensor]:
        return trained(self._parameters)

    @property
    def networks(self) -> list[nn.Module]:
        return [*self._layers]

    def add(self, parameters: list[Tensor]) -> None:
        """Add parameters, and start watching for a call of the module that holds them."""
        self._parameters += parameters
        if self._missing():
            _waiting.add(self)
            _offered.clear()
            _remove(_global_hook)
            _global_hook.append(register_module_forward_pre_hook(_offer))

    def consider(self, module: nn.Module, inputs: tuple[Any, ...]) -> None:
        """Attach to a module that is being called, if it holds parameters that no traced network has.

        The outermost such module is used, unless it only wraps a child that holds those parameters alongside other networks.
        """
        held = {*trained(module.parameters())}
        found = held & self._missing()
        wraps = not held <= {*self.parameters} and any(found <= {*child.parameters()} for child in module.children())
        if found and not wraps and not isinstance(module, th.jit.ScriptModule):
            if isinstance(module, BaseModel):
                refuse_actor(type(module).__name__, hasattr(module, "action_dist"), module.action_space)
            # A submodule may have been called earlier and mistaken for the whole network. If so, this module replaces it.
            self._attach([*(network for network in self._layers if network not in {*module.modules()}), module])
            self._before_call(module, inputs)  # torch collected this call's hooks before ours was added, so run it here.
            if not self._missing():
                self._end_search()

    def follow(self, network: nn.Module) -> None:
        """Trace only this network, and stop searching for others."""
        self._end_search()
        self._attach([network])

    def forget(self) -> None:
        self._passes.clear()

    def finish_step(self) -> None:
        self._end_search()
        self._passes.clear()
        self._differentiator.finish_step()

    def from_function(self, residuals: Callable[[], Tensor]) -> Linearization:
        """Linearize a function that returns the errors r - h."""
        known = [*self._layers]
        with recording([layer for layers in self._layers.values() for layer in layers]) as uses:
            errors = linearization.own_call(residuals)
        if [*self._layers] != known:  # The network was found during that call, too late to record its layers.
            return self.from_function(residuals)
        if not (isinstance(errors, Tensor) and errors.requires_grad and errors.dim() and errors.numel() == len(errors)):
            raise ValueError("`residuals` must return a tensor of one error for each row, with its gradient.")
        check, directions = self._differentiator.check_is_due(known), th.full_like(errors, -1)
        jacobian = self._differentiator.jacobian(errors, uses, self.parameters, check, directions)
        return Linearization(errors.detach().flatten(), jacobian)

    def from_backward(self, loss_scale: float) -> Linearization:
        """Linearize the loss of the backward passes since the last step."""
        passes = [_cannot_follow(item) if isinstance(item, str) else item for item in reversed(self._passes)]
        self._passes.clear()
        if not passes:
            _cannot_follow(
                "no backward pass went through a call `network(inputs)` of an nn.Module that holds its parameters, "
                "as with a policy gradient."
            )
        first, *others = sorted(passes, key=lambda item: -item.gradients.abs().sum().item()) if len(passes) > 1 else passes
        gradients, jacobian = first.gradients, first.jacobian()
        # The true gradient calls the network twice, with h = Q(s, a) - γ Q(s', a').
        for other in others:
            if len(others) > 1 or other.gradients.shape != gradients.shape or (other.gradients * gradients > 0).any():
                _cannot_follow(
                    "it went through several calls of the network, which are not Q(s, a) and Q(s', a') of one batch. "
                    "Gradients cannot be accumulated, so use one larger batch."
                )
            jacobian = jacobian.plus(other.jacobian(), th.where(gradients == 0, 0, other.gradients / gradients))
        if self._differentiator.check_is_due(self._layers):
            self._check_against_grad(gradients, jacobian)
        return Linearization(gradients * (-len(gradients) / loss_scale), jacobian)

    def _check_against_grad(self, gradients: Tensor, jacobian: Jacobian) -> None:
        """Raise if part of the loss bypasses the network's output. The check allows for clipping, which rescales ``.grad``."""
        ours = jacobian.transposed_times(gradients)
        pairs = [(p.grad.to_dense(), ours.get(p, th.zeros_like(p))) for p in self.parameters if p.grad is not None]
        length = norm([part for _, part in pairs])
        scale = min(1.0, norm([grad for grad, _ in pairs]) / length) if length > 0 else 1.0
        allowed = TOLERANCE * scale * (length + linearization.rounding(jacobian, gradients))
        if norm([grad - scale * part for grad, part in pairs]) > allowed:
            _cannot_follow(
                "the parameters' gradients are not those that come through the network's output. "
                "Leave penalties on the weights out of the loss: `prior_std` takes their place."
            )

    def _missing(self) -> set[Tensor]:
        return {*self.parameters} - {parameter for network in self._layers for parameter in network.parameters()}

    def _end_search(self) -> None:
        _waiting.discard(self)
        _unhook_if_idle()

    def _attach(self, networks: list[nn.Module]) -> None:
        _remove(self._handles)
        self._differentiator.next_check = 0
        self._layers = {network: layers_of(network) for network in networks}
        for network in networks:
            self._handles.append(network.register_forward_pre_hook(WeakCall(self._before_call)))
            self._handles.append(network.register_forward_hook(WeakCall(self._after_call), always_call=True))

    def _before_call(self, network: nn.Module, inputs: tuple[Any, ...]) -> None:
        self._end_call()  # Ctrl-C skips even `always_call` hooks, so the previous call may still be open.
        if th.is_grad_enabled() and not linearization.is_own_call.get() and not th.jit.is_tracing():
            stack, shares = contextlib.ExitStack(), not self._differentiator.check_is_due(self._layers)
            self._calls[threading.get_ident()] = stack, stack.enter_context(recording(self._layers[network], shares))

    def _end_call(self) -> list[Use] | None:
        if (call := self._calls.pop(threading.get_ident(), None)) is None:
            return None
        call[0].close()
        return call[1]

    def _after_call(self, network: nn.Module, inputs: tuple[Any, ...], output: Any) -> Tensor | None:
        if (uses := self._end_call()) is None or not (isinstance(output, Tensor) and output.requires_grad):
            return None
        # Hook a copy of the output. The hook then runs before the graph is freed, and its own backward passes from the
        # original output do not trigger it again.
        copy = output.clone()
        copy.register_hook(functools.partial(self._on_backward, output, uses))
        return copy

    def _on_backward(self, output: Tensor, uses: list[Use], gradient: Tensor | None) -> None:
        if gradient is None:
            return
        if output.dim() == 0 or (output.dim() == 1 and any(use.input.dim() == 1 for use in uses[-1:])):
            self._passes.append("the network's output has no batch axis.")
            return
        rows = gradient.detach().reshape(len(gradient), -1)
        # If a row's error is exactly 0, its gradient does not show which output the loss used. That row gets a Jacobian of 0,
        # and so has no effect on the step.
        if (most := int(rows.count_nonzero(1).max())) > 1 and rows.isfinite().all():
            self._passes.append(
                f"it depends on {most} of the network's outputs in one row of the batch, which rules out quantile "
                "regression. If the module that holds the parameters is only a part of the network, name the whole "
                "with `optimizer.follow(network)`."
            )
            return
        gradients, parameters, check = rows.sum(1), self.parameters, self._differentiator.check_is_due(self._layers)
        terms = {}
        if check or self._covered != {*parameters}:
            directions = (gradient != 0).to(gradient.dtype)
            terms = self._differentiator.jacobian(output, uses, parameters, check, directions).terms
            self._covered = None if self._differentiator.row_by_row or not terms else {*parameters}
        # Checked steps also take their Jacobian from `_overhear`, so that rounding does not depend on when the checks run.
        if self._covered is not None:
            self._passes.append(_Pass(gradients, _overhear(uses, gradients, self._covered)))
        elif terms:
            self._passes.append(_Pass(gradients, lambda: Jacobian(terms)))


def _overhear(uses: list[Use], gradients: Tensor, wanted: set[Tensor]) -> Callable[[], Jacobian]:
    """Return a function that builds the Jacobian from the backward pass in progress, which saves a second pass.

    The gradient that reaches each layer is every row's sensitivities times that row's ∂loss/∂q, so dividing recovers them.
    """
    uses = [use for use in uses if use.input.shape[:1] == gradients.shape]
    heard: dict[int, tuple[Tensor, ...]] = {}
    for index, use in enumerate(uses):
        use.output.node.register_prehook(functools.partial(heard.__setitem__, index))

    def jacobian() -> Jacobian:
        brought = [heard[index][use.output.output_nr] if index in heard else None for index, use in enumerate(uses)]
        return Jacobian(layer_terms(uses, brought, wanted, gradients.reciprocal().nan_to_num_(posinf=0, neginf=0)))

    return jacobian
