"""Helpers that observe or alter a network's calls in one thread, without affecting other threads."""

import contextlib
import contextvars
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch as th
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_MODE_LOCK = threading.RLock()


@contextlib.contextmanager
def hooked(modules: Iterable[nn.Module], hook: Callable[..., Any], prepend: bool = False) -> Iterator[None]:
    """Temporarily give some modules a forward hook that runs only for this thread's calls."""
    thread = threading.get_ident()

    def ours(*args: Any) -> Any:
        return hook(*args) if threading.get_ident() == thread else None

    handles = []
    try:
        for module in modules:
            handles.append(module.register_forward_hook(ours, prepend=prepend))
        yield
    finally:
        for handle in handles:
            handle.remove()


@contextlib.contextmanager
def holding(variable: contextvars.ContextVar[Any], value: Any) -> Iterator[None]:
    """Temporarily set a context variable."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@contextlib.contextmanager
def keeping_grad_mode() -> Iterator[None]:
    """Restore autograd's mode on exit. Ctrl-C can interrupt one of torch's own contexts while it is switching the mode."""
    enabled = th.is_grad_enabled()
    with th.inference_mode(th.is_inference_mode_enabled()), th.set_grad_enabled(enabled):
        yield


@contextlib.contextmanager
def evaluating(network: nn.Module) -> Iterator[None]:
    """Temporarily put a network in evaluation mode. Other threads that call this wait for their turn."""
    with _MODE_LOCK:
        training = [module for module in network.modules() if module.training]
        try:
            for module in training:
                module.training = False
            yield
        finally:
            for module in training:
                module.training = True


def keeping_rng(device: th.device) -> contextlib.AbstractContextManager[None]:
    """Return a context that restores torch's random generators on exit: the CPU's, and that of ``device``."""
    return th.random.fork_rng([device] if device.type == "cuda" else [])


class WeakCall:
    """Calls a method without keeping its object alive. A pickled or copied one does nothing."""

    def __init__(self, method: Callable[..., Any] | None = None) -> None:
        self._method = method and weakref.WeakMethod(method)

    def __call__(self, *args: Any) -> Any:
        if not th.compiler.is_compiling() and self._method and (method := self._method()):
            return method(*args)
        return None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()


class Substituting(TorchFunctionMode):
    """Replaces some tensors with other values in every torch call.

    Unlike ``torch.func.functional_call``, it does not write the values into the network, where other threads would see them.
    """

    def __init__(self, tensors: Iterable[Tensor], values: Iterable[Tensor]) -> None:
        super().__init__()
        self._values = {id(tensor): value for tensor, value in zip(tensors, values, strict=True)}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return function(*self._replaced(args), **{name: self._replaced(value) for name, value in (kwargs or {}).items()})

    def _replaced(self, item: Any) -> Any:
        return type(item)(map(self._replaced, item)) if type(item) in (list, tuple) else self._values.get(id(item), item)
