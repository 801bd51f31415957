"""Reads and writes the results of symbolic shape inference on graph values."""

import json

import numpy as np
import onnx_ir as ir

from hal.descriptors import Array
from hal.ops.sizes import Size, parse_size

_SYMBOLIC_KEY = "hal.symbolic"
"""Marks a value whose named dimensions are serialized sizes, rather than arbitrary labels."""
_SIZE_VALUES_KEY = "hal.size_values"
"""The serialized elements of a graph input that the core computes from the input shapes."""


def get_sizes(value: ir.Value) -> tuple[Size, ...] | None:
    """Return the shape of `value` as sizes, or None unless every dimension has one."""
    if value.shape is None or isinstance(value.type, ir.SequenceType | ir.OptionalType):
        return None
    is_symbolic = _SYMBOLIC_KEY in value.metadata_props
    sizes: list[Size] = []
    for dim in value.shape:
        if isinstance(dim, int) and dim >= 0:
            sizes.append(dim)
        elif is_symbolic and not isinstance(dim, int) and dim.value:
            sizes.append(parse_size(dim.value))
        else:
            return None
    return tuple(sizes)


def set_sizes(value: ir.Value, sizes: tuple[Size, ...]) -> None:
    """Store `sizes` as the shape of `value`, with a `SymbolicDim` for each expression."""
    value.shape = ir.Shape([size if isinstance(size, int) else str(size) for size in sizes])
    if value.shape.is_dynamic():
        value.metadata_props[_SYMBOLIC_KEY] = ""


def get_size_value_texts(value: ir.Value) -> list[str] | None:
    """Return the serialized elements of a folded value in row-major order, or else None."""
    text = value.metadata_props.get(_SIZE_VALUES_KEY)
    return None if text is None else list(json.loads(text))


def get_size_values(value: ir.Value) -> Array | None:
    """Return the elements of a folded value as an object array of sizes, or else None."""
    texts = get_size_value_texts(value)
    if texts is None:
        return None
    return np.array(list(map(parse_size, texts)), object).reshape(
        (value.shape or ir.Shape([])).numpy()
    )


def has_size_values(value: ir.Value) -> bool:
    """Return whether `value` is folded shape arithmetic."""
    return _SIZE_VALUES_KEY in value.metadata_props


def set_size_values(value: ir.Value, elements: Array | None) -> None:
    """Store the `elements` of a folded value. None makes it an ordinary value."""
    if elements is None:
        value.metadata_props.pop(_SIZE_VALUES_KEY, None)
    else:
        value.metadata_props[_SIZE_VALUES_KEY] = json.dumps(list(map(str, elements.flat)))
