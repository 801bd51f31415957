"""The masks of attention scores: a bias that is added, or a value that replaces a score."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from hal.graph.passes.recognition.matching import (
    ReplacementBuilder,
    Sizes,
    find_operands,
    find_producer,
    get_inputs,
    is_broadcastable,
    iter_operand_orders,
    read_scalar,
    read_sizes,
)
from hal.graph.value_info import get_constant

_MAX_ABSORBING_BIAS = -1e38
"""In float32, adding a score of magnitude below 1e30 does not change a bias up to this."""


@dataclass(frozen=True)
class Mask:
    """The bias `operand`, or with `choices` the bias `Where(operand, *choices)`."""

    operand: ir.Value
    choices: tuple[float, float] | None = None

    def is_causal(self, score_sizes: Sizes) -> bool:
        """Return whether it is a constant that excludes exactly the keys after each query."""
        bias = get_constant(self.operand)
        if bias is None or bias.shape[-2:] != score_sizes[-2:]:
            return False
        bias = np.where(bias, *self.choices) if self.choices else bias
        is_visible = np.tri(bias.shape[-2], bias.shape[-1], dtype=bool)
        return bool(np.where(is_visible, bias == 0, bias <= _MAX_ABSORBING_BIAS).all())

    def build_bias(self, builder: ReplacementBuilder) -> ir.Value:
        """Return the float32 value that is added to the scores."""
        if self.choices is None:
            return self.operand
        choices = map(np.float32, self.choices)
        return builder.add_typed("Where", read_sizes(self.operand), self.operand, *choices)

    def restore_nan_rows(self, builder: ReplacementBuilder, output: ir.Value) -> ir.Value:
        """Return `output` with NaN for a bias row of -inf, as Softmax has. Attention has zeros."""
        if min(self.choices) > -np.inf if self.choices else _excludes_infinite_rows(self.operand):
            return output
        if self not in builder.shared_values:
            maximum = self.build_bias(builder)
            if sizes := read_sizes(maximum):
                maximum = builder.add_typed("ReduceMax", (*sizes[:-1], 1), maximum, [-1])
            is_masked = builder.add_typed(
                "Equal", read_sizes(maximum), maximum, np.float32(-np.inf)
            )
            is_masked.dtype = ir.DataType.BOOL
            builder.shared_values[self] = is_masked
        is_masked = builder.shared_values[self]
        return builder.add_typed("Where", read_sizes(output), is_masked, np.float32(np.nan), output)


def iter_masks(masked: ir.Value) -> Iterator[tuple[ir.Value, Mask | None]]:
    """Yield each way to read `masked` as scores of the same shape and a mask."""
    yield masked, None
    candidates = [(x, Mask(bias)) for x, bias in iter_operand_orders(masked, "Add")]
    if operands := find_operands(masked, "Where"):
        condition, first, second = operands
        if (fill := read_scalar(first)) is not None and fill <= _MAX_ABSORBING_BIAS:
            candidates.append((second, Mask(condition, (fill, 0))))
        if (fill := read_scalar(second)) is not None and fill <= _MAX_ABSORBING_BIAS:
            candidates.append((first, Mask(condition, (0, fill))))
    sizes = read_sizes(masked)
    for scores, mask in candidates:
        if read_sizes(scores) == sizes and is_broadcastable(mask.operand, sizes):
            yield scores, mask


def _excludes_infinite_rows(bias: ir.Value) -> bool:
    """Return whether `bias` provably has no row in which all elements are -inf."""
    if (array := get_constant(bias)) is not None:
        return not np.isneginf(np.atleast_1d(array)).all(axis=-1).any()
    while node := find_producer(bias, "Slice", "Expand", "Reshape", "Unsqueeze"):
        bias = get_inputs(node)[0]
    choices = [get_constant(choice) for choice in find_operands(bias, "Where")[1:]]
    return bool(choices) and all(x is not None and np.isfinite(x).all() for x in choices)
