"""Activation statistics from calibration, and the quantization range that they imply."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal

import numpy as np

from hal.descriptors import Array

CalibrationMethod = Literal["mse", "minmax"]

STEP_COUNT = 255
"""The number of intervals between the 256 levels of an 8-bit range."""
_DROPPED_BITS = 18  # a bin index is a float32's sign, exponent and top five mantissa bits
_BIN_COUNT = 1 << (32 - _DROPPED_BITS)
_BIN_CENTERS = (np.arange(_BIN_COUNT, dtype=np.uint32) * 2 + 1 << _DROPPED_BITS - 1).view("f4")
_CLIPPING_RATIOS = np.linspace(1, 0.2, 41)
_MAX_SAMPLED_ARRAYS = _MAX_SAMPLED_ROWS_PER_ARRAY = 12


class ChannelStatistics:
    """Per-channel statistics of a layer's input or output, whose channels are on `axis`."""

    def __init__(self, axis: int) -> None:
        self.max_magnitudes: Array = np.zeros(1, np.float32)
        self.sampled_rows: list[Array] = []
        """Evenly spaced rows of the first arrays. Collected only if `axis` is -1."""
        self._axis = axis
        self._sums: Array = np.zeros(1)
        self._square_sums: Array = np.zeros(1)
        self._row_count = 0

    def update(self, values: Array) -> None:
        """Add the elements of `values` to the statistics."""
        if not values.size:
            return
        other_axes = tuple(np.delete(np.arange(values.ndim), self._axis))
        self.max_magnitudes = np.maximum(self.max_magnitudes, np.abs(values).max(other_axes))
        self._row_count += values.size // values.shape[self._axis]
        with np.errstate(all="ignore"):  # a layer whose values are not finite stays in float
            self._sums = self._sums + values.sum(other_axes)
            if self._axis == -1:
                self._add_rows(values.reshape(-1, values.shape[-1]))

    def _add_rows(self, rows: Array) -> None:
        self._square_sums = self._square_sums + np.einsum("ij,ij->j", rows, rows, dtype=np.float64)
        if len(self.sampled_rows) < _MAX_SAMPLED_ARRAYS:
            stride = -(-len(rows) // _MAX_SAMPLED_ROWS_PER_ARRAY)
            self.sampled_rows.append(rows[::stride].copy())

    @property
    def rms(self) -> Array:
        """The root mean square of each channel. Collected only if `axis` is -1."""
        return np.sqrt(self._square_sums / self._row_count)

    @property
    def means(self) -> Array:
        """The mean of each channel over all samples and positions."""
        return self._sums / self._row_count


class Histogram:
    """The distribution of a tensor's values. Logarithmic bins need no range in advance."""

    def __init__(self) -> None:
        self.minimum, self.maximum = np.inf, -np.inf
        self.channels: dict[int, ChannelStatistics] = {}
        """Statistics for each axis that a layer uses as its channel axis."""
        self._counts = np.zeros(_BIN_COUNT, np.int64)

    def update(self, values: Array) -> None:
        """Add the elements of the float32 array `values` to the histogram."""
        for statistics in self.channels.values():
            statistics.update(values)
        if values.size:
            self.minimum = float(np.minimum(self.minimum, values.min()))
            self.maximum = float(np.maximum(self.maximum, values.max()))
            bin_indices = values.ravel().view(np.uint32) >> _DROPPED_BITS
            self._counts += np.bincount(bin_indices, minlength=_BIN_COUNT)

    @property
    def element_count(self) -> int:
        """The total number of elements added."""
        return int(self._counts.sum())

    @property
    def range_width(self) -> float:
        """The width of the smallest interval that contains all values and zero."""
        return max(self.maximum, 0) - min(self.minimum, 0)

    @property
    def underflow_fraction(self) -> float:
        """The fraction of the L1 norm that is in elements which would round to zero."""
        bins = np.flatnonzero(self._counts)
        magnitudes = np.abs(_BIN_CENTERS[bins].astype(np.float64))
        norms = magnitudes * self._counts[bins]
        return float(norms[magnitudes < self.range_width / STEP_COUNT / 2].sum() / norms.sum())

    def compute_range(self, method: CalibrationMethod) -> tuple[float, float]:
        """Return the full range for "minmax", or the one with the least squared error for "mse"."""
        low, high = min(self.minimum, 0), max(self.maximum, 0)
        if method == "minmax":
            return low, high
        bins = np.flatnonzero(self._counts)
        values, counts = _BIN_CENTERS[bins].astype(np.float64).clip(low, high), self._counts[bins]
        lows, highs = low * _CLIPPING_RATIOS, high * _CLIPPING_RATIOS
        low_clipping_error = np.square(np.maximum(lows[:, None] - values, 0)) @ counts
        high_clipping_error = np.square(np.maximum(values - highs[:, None], 0)) @ counts
        # Uniform rounding noise has variance step^2 / 12. Zero is exact, so the error of a value
        # near zero is at most its magnitude.
        variance = np.square((highs - lows[:, None]) / STEP_COUNT) / 12
        order = np.argsort(np.abs(values))
        squares, counts = np.square(values[order]), counts[order]
        cutoff = np.searchsorted(squares, variance)
        rounding_error = np.append(0, np.cumsum(squares * counts))[cutoff]
        rounding_error += variance * (counts.sum() - np.append(0, np.cumsum(counts))[cutoff])
        total_error = low_clipping_error[:, None] + high_clipping_error + rounding_error
        low_index, high_index = np.unravel_index(np.argmin(total_error), total_error.shape)
        return float(lows[low_index]), float(highs[high_index])


Histograms = Mapping[str, Histogram]
"""Histograms by value name."""
