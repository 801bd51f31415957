"""Preconditions of the optimizers that fuse neighboring nodes into a matrix product."""

from typing import Any

import onnx_ir as ir

from hal_cpu.ort.optimizers.graph_index import GraphIndex
from hal_cpu.ort.optimizers.matching import (
    get_input,
    get_rank,
    get_size,
    has_dtype,
    has_empty_axis,
    is_conversion,
    match_pattern,
    resolve_constant,
    skip_copies,
)
from hal_cpu.ort.optimizers.precondition import Precondition

_MAX_SCALE = 2.0**30
"""Moving a factor of at most this magnitude across a product leaves float32 range to spare."""


def _is_nonempty_float_product(index: GraphIndex, product: Any) -> bool:
    """Return whether `product` is float32 or float16, and has no empty axis.

    Fused kernels are float, and skip the bias or the activation for an empty inner axis.
    """
    is_float = has_dtype(product, ir.DataType.FLOAT, ir.DataType.FLOAT16)
    return is_float and not has_empty_axis(product) and get_size(product.inputs[1], -2) != 0


def _is_fusible_with_transpose(index: GraphIndex, matmul: Any) -> bool:
    """Return whether a Transpose can be fused into `matmul`, which needs two float32 matrices.

    The fused kernel does not transpose a matrix that multiplies a vector. A Cast after the
    Transpose, like those that a session inserts for float16, crashes the next optimizer.
    """
    for operand, other in (matmul.inputs, matmul.inputs[::-1]):
        if get_rank(operand) == 1 or any(map(is_conversion, index.find_producers(operand, "Cast"))):
            return False
        if get_rank(operand) is None and index.find_producers(other, "Transpose"):
            return bool(index.find_producers(operand, "Softmax", "Transpose"))
    return has_dtype(matmul)


def _has_fusible_scales(index: GraphIndex, matmul: Any) -> bool:
    """Return whether each constant scalar Mul or Div next to `matmul` can be fused into it.

    The factor must be between `1 / _MAX_SCALE` and `_MAX_SCALE` in magnitude, and must not add
    axes.
    """
    neighbors = [node for node, _ in index.find_uses(matmul.outputs[0], "Div", "Mul")]
    neighbors += [node for x in matmul.inputs for node in index.find_producers(x, "Div", "Mul")]
    for node in neighbors:
        for x, scale in (node.inputs, node.inputs[::-1]):
            array = resolve_constant(scale)
            if not index.is_foldable(scale) or (array is not None and array.size != 1):
                continue
            if not has_dtype(node) or (get_rank(scale) or 0) > (get_rank(x) != 0):
                return False
            if array is not None and not 1 / _MAX_SCALE <= abs(array.item()) <= _MAX_SCALE:
                return False
    return True


def _has_column_bias(index: GraphIndex, value: Any, column_count: int | None) -> bool:
    """Return whether each constant or vector that is added to `value` has one entry per column."""
    biases = (add.inputs[1 - i] for add, i in index.find_uses(value, "Add"))
    return all(
        bias.shape == [column_count]
        for bias in biases
        if index.is_foldable(bias) or get_rank(bias) == 1
    )


def _has_exact_nbits_bias(index: GraphIndex, matmul: Any) -> bool:
    return _has_column_bias(index, matmul.outputs[0], matmul.attributes.get_int("N"))


def _is_exact_integer_product(index: GraphIndex, matmul: Any) -> bool:
    """Check `Cast(MatMulInteger(a, b)) * (a_scale * b_scale) + bias`.

    `a` must have one scale and zero point, and the matrix `b` one in all or one per column.
    """
    weights, zero_point = matmul.inputs[1], get_input(matmul, 2)
    column_count = get_size(weights, -1)
    for mul, i in index.find_uses(matmul.outputs[0], "Mul"):
        if not index.find_producers(mul.inputs[1 - i], "Mul"):
            continue
        scales = skip_copies(mul.inputs[1 - i]).producer()
        if not (
            scales.op_type == "Mul"
            and has_dtype(mul)
            and get_rank(weights) == 2
            and scales.inputs[0].shape in ([], [1])
            and scales.inputs[1].shape in ([], [1], [column_count])
            and (zero_point is None or zero_point.shape in ([], [1]))
            and _has_own_parameters(index, matmul.inputs[0], scales.inputs[0], zero_point)
            and _has_column_bias(index, mul.outputs[0], column_count)
        ):
            return False
    return True


def _has_own_parameters(index: GraphIndex, x: Any, scale: Any, zero_point: Any) -> bool:
    """Return whether a dynamically quantized `x` is used with its own scale and zero point."""
    return all(
        parameter is not None and match_pattern(parameter, "output", output=output) is not None
        for quantize in index.find_producers(x, "DynamicQuantizeLinear")
        for parameter, output in zip((scale, zero_point), quantize.outputs[1:], strict=True)
    )


def _is_exact_dynamic_product(index: GraphIndex, matmul: Any) -> bool:
    return _has_own_parameters(index, matmul.inputs[0], matmul.inputs[2], get_input(matmul, 4))


_INTEGER_FUSIONS = "DynamicQuantizeMatMulFusion", "MatMulIntegerToFloatFusion"
PRECONDITIONS = (
    Precondition(
        ("GemmActivationFusion", "MatMulAddFusion", "MatMulScaleFusion", "MatmulTransposeFusion"),
        ("Gemm", "MatMul"),
        _is_nonempty_float_product,
    ),
    Precondition(("MatmulTransposeFusion",), ("MatMul",), _is_fusible_with_transpose),
    Precondition(("MatMulScaleFusion",), ("MatMul",), _has_fusible_scales),
    Precondition(("MatMulNBitsFusion",), ("MatMulNBits",), _has_exact_nbits_bias),
    Precondition(_INTEGER_FUSIONS, ("MatMulInteger",), _is_exact_integer_product),
    Precondition(_INTEGER_FUSIONS[:1], ("MatMulIntegerToFloat",), _is_exact_dynamic_product),
)
