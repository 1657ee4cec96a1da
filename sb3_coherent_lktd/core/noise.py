"""Gaussian noise for every weight of a network, which torch's CPU generator makes the dearest part of a Langevin step."""

import math
from typing import Any

import numpy as np
import torch as th
from torch import Tensor

#: Below this many numbers, the extra calls cost more than they save.
MIN_FAST_SIZE = 16_384
POOL_SIZE = 2**19


class _Seed(np.random.bit_generator.ISeedSequence):
    """Takes a generator's state from torch's. It is random already, so NumPy's slow hashing is not needed."""

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> np.ndarray:
        return th.randint(-(2**63), 2**63 - 1, (n_words,), device="cpu").numpy().astype(dtype)


def standard_normal(size: int, like: Tensor) -> Tensor:
    """Return a vector of independent draws, with the type and the device of another tensor. torch's seed decides them.

    A large float32 one lies within ±5.4, as torch's own does within ±5.8.
    """
    if not _is_fast(size, like):
        return th.randn_like(like.new_empty(size))
    # Bits from NumPy's fastest generator become uniform draws strictly inside (-1, 1), and those normal quantiles.
    bits = np.random.SFC64(_Seed()).random_raw((size + 1) // 2)  # type: ignore[arg-type]
    integers, values = (th.from_numpy(bits.view(dtype)[:size]) for dtype in (np.int32, np.float32))
    return values.copy_(integers).mul_((1 - 2**-24) / 2**31).erfinv_().mul_(math.sqrt(2))


class NoisePool:
    """Hands out :func:`standard_normal` vectors, and draws those of a few steps together to share the cost of the calls."""

    def __init__(self) -> None:
        self._ready: dict[int, list[Tensor]] = {}

    def draw(self, size: int, like: Tensor) -> Tensor:
        if not _is_fast(size, like):
            return standard_normal(size, like)
        if not self._ready.get(size):
            with th.inference_mode(False):
                self._ready[size] = [*standard_normal(max(POOL_SIZE // size, 1) * size, like).split(size)]
        return self._ready[size].pop()


def _is_fast(size: int, like: Tensor) -> bool:
    return size >= MIN_FAST_SIZE and like.dtype == th.float32 and like.is_cpu
