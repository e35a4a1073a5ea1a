"""Counter-based random numbers. A draw is a pure function of its key, an int64 scalar.

The generator is SplitMix64 (Steele, Lea and Flood 2014): draw `i` of a key is
`mix(key + (i + 1) * GOLDEN)`. It uses only integer tensor operations, so it vmaps, compiles and
gives the same integers on every device. No global generator is read or moved.
"""

import math
import zlib
from collections.abc import Sequence

import torch
from torch import Tensor

GOLDEN = 0x9E3779B97F4A7C15 - 2**64
MULTIPLIERS = (0xBF58476D1CE4E5B9 - 2**64, 0x94D049BB133111EB - 2**64)
FRACTION_BITS = 23  # with half a unit added, still exact in float32


def _shift_right(x: Tensor, places: int) -> Tensor:
    return (x >> places) & (2 ** (64 - places) - 1)


def _mix(x: Tensor) -> Tensor:
    x = (x ^ _shift_right(x, 30)) * MULTIPLIERS[0]
    x = (x ^ _shift_right(x, 27)) * MULTIPLIERS[1]
    return x ^ _shift_right(x, 31)


def _fraction(word: Tensor) -> Tensor:
    """The low bits of `word` as a number strictly between 0 and 1."""
    low = (word & (2**FRACTION_BITS - 1)).to(torch.int32)
    return (low.to(torch.get_default_dtype()) + 0.5) * 2.0**-FRACTION_BITS


def key(seed: int) -> Tensor:
    """The root key of a seed."""
    return keys(seed)


def keys(seeds: Sequence[int] | int) -> Tensor:
    """The root key of each seed."""
    return _mix(torch.tensor(seeds, dtype=torch.int64) + GOLDEN)


def fold_in(key: Tensor, label: str | int | Tensor) -> Tensor:
    """The key of an independent stream, named by a word or a counter. Works elementwise."""
    if isinstance(label, str):
        label = zlib.crc32(label.encode()) + 2**62  # far above any counter
    return _mix(_mix(key) ^ label)


def bits(key: Tensor, shape: Sequence[int]) -> Tensor:
    """Uniform int64 words. They also serve as independent keys."""
    counter = torch.arange(1, math.prod(shape) + 1, device=key.device).reshape(tuple(shape))
    return _mix(key + counter * GOLDEN)


def uniform(key: Tensor, shape: Sequence[int], low: float = 0.0, high: float = 1.0) -> Tensor:
    """Uniform between `low` and `high`. The default range never gives 0 or 1."""
    return low + (high - low) * _fraction(bits(key, shape))


def normal(key: Tensor, shape: Sequence[int]) -> Tensor:
    """Standard normal, by Box-Muller on the two halves of each word."""
    word = bits(key, shape)
    radius = torch.sqrt(-2 * torch.log(_fraction(word >> 32)))
    return radius * torch.cos(2 * math.pi * _fraction(word))


def gumbel(key: Tensor, shape: Sequence[int]) -> Tensor:
    """Standard Gumbel: `argmax(logits + gumbel)` is a categorical sample."""
    return -torch.log(-torch.log(uniform(key, shape)))


def randint(key: Tensor, shape: Sequence[int], count: int | Tensor) -> Tensor:
    """Integers from 0 to `count - 1`, for `count` up to 2**27, with a relative bias below 2**-9."""
    return (_shift_right(bits(key, shape), 28) * count) >> 36


def permutations(key: Tensor, count: int, size: int) -> Tensor:
    """`[count, size]`: each row is a shuffle of `0, ..., size - 1`."""
    return torch.argsort(bits(key, (count, size)), dim=-1)
