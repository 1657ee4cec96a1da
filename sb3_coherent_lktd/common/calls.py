"""Ways to watch or alter the calls of a network that leave it as it is for every other thread."""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


@contextlib.contextmanager
def hooked(modules: Iterable[nn.Module], hook: Callable[..., Any], prepend: bool = False) -> Iterator[None]:
    """Give some modules a forward hook for this thread's calls."""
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


class Substituting(TorchFunctionMode):
    """Puts other values in the place of some tensors. ``torch.func.functional_call`` would write them into the network."""

    def __init__(self, tensors: Iterable[Tensor], values: Iterable[Tensor]) -> None:
        super().__init__()
        self._values = {id(tensor): value for tensor, value in zip(tensors, values, strict=True)}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return function(*self._replaced(args), **{name: self._replaced(value) for name, value in (kwargs or {}).items()})

    def _replaced(self, item: Any) -> Any:
        return type(item)(map(self._replaced, item)) if type(item) in (list, tuple) else self._values.get(id(item), item)
