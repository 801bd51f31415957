"""Preconditions of the optimizers that remove, merge or fold nodes."""

from typing import Any

import numpy as np

from hal_cpu.ort.optimizers.graph_index import GraphIndex
from hal_cpu.ort.optimizers.matching import (
    get_input,
    has_empty_axis,
    match_pattern,
    resolve_constant,
    skip_copies,
)
from hal_cpu.ort.optimizers.precondition import Precondition

UNCONDITIONAL_OPTIMIZERS = frozenset(
    {
        # These match no pattern: they drop a copy, or run a node's own kernel on constants.
        "CastElimination",
        "ConstantFolding",
        "ConstantSharing",
        "EliminateIdentity",
        "FuseFp16InitializerToFp32NodeTransformer",
        # A session needs these, and applies them at every optimization level.
        "CastFloat16Transformer",
        "EnsureUniqueDQForNodeUnit",
        "MemcpyTransformer",
        "RemoveDuplicateCastTransformer",
    }
)


def _is_inference_dropout(index: GraphIndex, dropout: Any) -> bool:
    if (training_mode := get_input(dropout, 2)) is None:
        return True
    array = resolve_constant(training_mode)
    return array is not None and not array.any()


def _is_nonempty_expand(index: GraphIndex, expand: Any) -> bool:
    """Return whether the target shape of `expand` is computed at run time or has no 0.

    ONNX Runtime mistakes a size of 0 for one that leaves its axis unchanged.
    """
    sizes = resolve_constant(expand.inputs[1])
    return not index.is_foldable(expand.inputs[1]) if sizes is None else bool(sizes.all())


def _has_distinct_split_signature(index: GraphIndex, split: Any) -> bool:
    """Nodes are compared by inputs and attributes, which may omit the number of equal parts."""
    if get_input(split, 1) is not None or not {"split", "num_outputs"}.isdisjoint(split.attributes):
        return True
    return all(len(other.outputs) == len(split.outputs) for other in index.get_nodes("Split"))


def _is_fusible_reshape(index: GraphIndex, reshape: Any) -> bool:
    """Return whether Reshape fusion preserves the result of `reshape`.

    A computed shape becomes a constant, with 0 for each copied size and -1 for one other. The 0
    changes its meaning under `allowzero`, and the -1 is ambiguous if a copied size is 0.
    """
    if has_empty_axis(reshape):
        return False
    for concat in index.find_producers(get_input(reshape, 1), "Concat"):
        if reshape.attributes.get_int("allowzero", 0):
            return False
        sizes = [resolve_constant(size) for size in concat.inputs]
        if any(size is not None and -1 in size for size in sizes):
            continue
        sources = [
            _find_size_source(size, axis)
            for axis, size in enumerate(concat.inputs)
            if sizes[axis] is None
        ]
        # A size is copied only if it is read from the input itself. ONNX Runtime gives each
        # consumer of a DequantizeLinear its own copy, so there the values are never the same.
        data = skip_copies(reshape.inputs[0])
        is_duplicated = (node := data.producer()) and node.op_type == "DequantizeLinear"
        copies_all_sizes = set(sources) == {data} and not is_duplicated
        if len(sources) > 1 and sources.count(None) < 2 and not copies_all_sizes:
            return False
    return True


def _find_size_source(size: Any, axis: int) -> Any:
    """Return `x` if `size` is `[Shape(x)[axis]]`, else None."""
    match = match_pattern(size, ("Unsqueeze", ("Gather", ("Shape", "x"), axis)))
    return match and match["x"]


def _is_reciprocal_of_square_root(index: GraphIndex, div: Any) -> bool:
    """Return whether `div` is a scalar 1 over a Sqrt, or is no reciprocal that feeds a Mul.

    `1 / s * x` becomes `x / s`, which drops the shape of the 1 and is wrong for integers. Only RMS
    normalization gains from it, by becoming fusible.
    """
    numerator = resolve_constant(div.inputs[0])
    if not index.is_foldable(div.inputs[0]) or (numerator is not None and np.any(numerator != 1)):
        return True
    uses = index.find_uses(div.outputs[0], "Mul")
    if not uses:
        return True
    return (
        numerator is not None
        and numerator.shape == ()
        and match_pattern(div.inputs[1], ("Sqrt",)) is not None
        and all(skip_copies(mul.inputs[1 - i]) is not div.outputs[0] for mul, i in uses)
    )


PRECONDITIONS = (
    Precondition(("EliminateDropout",), ("Dropout",), _is_inference_dropout),
    Precondition(("ExpandElimination",), ("Expand",), _is_nonempty_expand),
    Precondition(("CommonSubexpressionElimination",), ("Split",), _has_distinct_split_signature),
    Precondition(("ReshapeFusion",), ("Reshape", "Squeeze", "Unsqueeze"), _is_fusible_reshape),
    Precondition(("DivMulFusion",), ("Div",), _is_reciprocal_of_square_root),
)
