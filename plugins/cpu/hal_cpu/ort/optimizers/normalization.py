"""Preconditions of the optimizers that fuse layer normalization and RMS normalization."""

from typing import Any

from hal_cpu.ort.optimizers.graph_index import GraphIndex
from hal_cpu.ort.optimizers.matching import (
    get_input,
    get_rank,
    get_scalar,
    get_size,
    has_dtype,
    is_conversion,
    match_pattern,
    resolve_constant,
    skip_copies,
)
from hal_cpu.ort.optimizers.precondition import Precondition

_DEVIATION = "Sqrt", ("Add", ("ReduceMean", ("Pow", "numerator", 2.0)), "epsilon")
_CENTERED = "Sub", "x", ("ReduceMean", "x")


def _is_exact_normalization(index: GraphIndex, sqrt: Any) -> bool:
    """Check `n / Sqrt(ReduceMean(n ** 2) + epsilon) * scale + bias`, where n is x or x - mean.

    It must be float32 throughout and reduce one axis of static size, which `scale` and `bias` span.
    The optimizers verify neither the exponent, the operand order, `keepdims` nor the shapes.
    """
    if not index.has_ancestors(sqrt, "Add", "ReduceMean"):
        return True
    if (match := match_pattern(sqrt.outputs[0], _DEVIATION)) is None:
        return False
    add, numerator = skip_copies(sqrt.inputs[0]).producer(), match["numerator"]
    if skip_copies(add.inputs[1]) is not match["epsilon"] or get_scalar(match["epsilon"]) is None:
        return False
    x, means = numerator, [skip_copies(add.inputs[0]).producer()]
    subtractions = index.find_producers(numerator, "Sub")
    if is_centered := any(index.has_ancestors(sub, "ReduceMean") for sub in subtractions):
        if (centered := match_pattern(numerator, _CENTERED)) is None:
            return False
        x = centered["x"]
        means.append(skip_copies(numerator.producer().inputs[1]).producer())
    axis, *other_axes = {_get_reduced_axis(mean, get_rank(x)) for mean in means}
    if axis is None or other_axes or (size := get_size(x, axis) or 0) < 2:
        return False
    if not has_dtype(sqrt) or any(map(is_conversion, index.find_producers(x, "Cast"))):
        return False
    quotients = _find_quotients(index, sqrt, x, numerator)
    shape = (size, *[1] * (-1 - axis))
    op_types = ("Mul", "Add") if is_centered else ("Mul",)
    return quotients is not None and all(
        _has_affine_shape(index, quotient, shape, *op_types) for quotient in quotients
    )


def _get_reduced_axis(mean: Any, rank: int | None) -> int | None:
    """Return the negative index of the only axis that `mean` reduces, if it keeps that axis."""
    axes = mean.attributes.get_ints("axes") or resolve_constant(get_input(mean, 1))
    if axes is None or len(axes) != 1 or not mean.attributes.get_int("keepdims", 1):
        return None
    axis = int(axes[0])
    return axis if axis < 0 else rank and axis - rank


def _find_quotients(index: GraphIndex, sqrt: Any, x: Any, numerator: Any) -> list[Any] | None:
    """Return the values `numerator / sqrt`, or None if `sqrt` is in any other division."""
    quotients = []
    for div, _ in index.find_uses(sqrt.outputs[0], "Div", "Reciprocal"):
        candidates = [div.outputs[0]]
        if div.op_type == "Reciprocal" or get_scalar(div.inputs[0]) == 1:
            candidates = [mul.outputs[0] for mul, _ in index.find_uses(div.outputs[0], "Mul")]
        quotients += candidates
    patterns = (
        ("Div", "numerator", "sqrt"),
        ("Mul", "numerator", ("Div", 1.0, "sqrt")),
        ("Mul", "numerator", ("Reciprocal", "sqrt")),
        *([] if x is numerator else [("Div", _CENTERED, "sqrt")]),  # some exports repeat the Sub
    )
    bindings = {"x": x, "numerator": numerator, "sqrt": sqrt.outputs[0]}
    is_exact = all(any(match_pattern(q, p, **bindings) for p in patterns) for q in quotients)
    return quotients if is_exact else None


def _has_affine_shape(
    index: GraphIndex, value: Any, shape: tuple[int, ...], op_type: str, *op_types: str
) -> bool:
    """Return whether the other operand has `shape` along each path of these types from `value`."""
    return all(
        skip_copies(node.inputs[i]) is value
        and node.inputs[1 - i].shape == shape
        and (not op_types or _has_affine_shape(index, node.outputs[0], shape, *op_types))
        for node, i in index.find_uses(value, op_type)
    )


PRECONDITIONS = (
    Precondition(
        ("LayerNormFusionL1", "LayerNormFusionL2", "SimplifiedLayerNormFusion"),
        ("Sqrt",),
        _is_exact_normalization,
    ),
)
