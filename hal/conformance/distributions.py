"""The distributions from which generated cases draw their tensors."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

Distribution = Callable[[np.random.Generator, tuple[int, ...]], ArrayLike]
"""Returns random values of a shape."""


@dataclass(frozen=True)
class Uniform:
    """Uniform over the interval from `low` up to but excluding `high`."""

    low: float
    high: float

    def __call__(self, rng: np.random.Generator, shape: tuple[int, ...]) -> ArrayLike:
        return rng.uniform(self.low, self.high, shape)


@dataclass(frozen=True)
class Normal:
    """Normal, with mean 0 and standard deviation `std`."""

    std: float = 1.0

    def __call__(self, rng: np.random.Generator, shape: tuple[int, ...]) -> ArrayLike:
        return rng.standard_normal(shape) * self.std


class Permutation:
    """`values`, repeated or truncated to the tensor's size, and shuffled along the flat index."""

    def __init__(self, *values: float) -> None:
        self._values = values

    def __call__(self, rng: np.random.Generator, shape: tuple[int, ...]) -> ArrayLike:
        return rng.permuted(np.resize(self._values, shape or 1)).reshape(shape)
