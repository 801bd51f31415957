"""MatMul, Gemm and Einsum."""

from __future__ import annotations

import math
import string
from functools import reduce

from hal.codegen.builder import Builder, get_accumulator_dtype
from hal.codegen.expressions import Opcode
from hal.codegen.kernels.matmul import Matmul, QuantizedMatmul, count_matmul_iterations
from hal.codegen.kernels.reduction import ReductionPass
from hal.codegen.kernels.window import Window
from hal.codegen.ops.elementwise import cast_tensor
from hal.codegen.ops.node import Node, register_lowering
from hal.codegen.quantized_weights import find_quantized_matrix
from hal.codegen.symbolic import Shape, broadcast_shapes, estimate_size, multiply_sizes
from hal.codegen.views import View
from hal.ops.sizes import ceil_divide
from hal.plugin import DeclineError

_MAX_FLOAT_TERMS = 8192
"""The limit for one running sum, whose rounding error can grow in proportion to its length."""


def compute_product(
    builder: Builder, left: View, right: View, window: Window, shape: Shape
) -> View:
    """Emit a `Matmul`. It is split along the depth if it exceeds a limit on loops, sums or size."""
    dtype, depth, target = get_accumulator_dtype(left.dtype), left.shape[-1], builder.target
    builder.require_equal(right.shape[-2], depth)
    if not depth or not multiply_sizes(shape):
        return View.from_scalar(0, dtype).expand(shape)
    panel_width, term_count = target.weight_panel_width, window.tap_count * depth
    loads = [(count_matmul_iterations(window.tap_count, depth), target.max_loop_iterations)]
    if dtype.kind == "f":
        loads.append((term_count, _MAX_FLOAT_TERMS))
    quantized = find_quantized_matrix(right, panel_width)
    if right.is_constant and not quantized:
        padded_columns = ceil_divide(right.shape[-1], panel_width) * panel_width
        packed_bytes = multiply_sizes(right.shape[:-1]) * padded_columns * dtype.itemsize
        loads.append((packed_bytes, target.max_buffer_bytes))
    part_count = max(math.ceil(estimate_size(size) / limit) for size, limit in loads)
    if not isinstance(depth, int):
        builder.require_at_most(term_count, _MAX_FLOAT_TERMS, "the depth of a product")
    elif part_count > 1 and depth > 4:
        alignment = quantized.get_split_alignment(depth // part_count) if quantized else 4
        step = max(depth // part_count // alignment * alignment, alignment)
        spans = ((start, min(step, depth - start)) for start in range(0, depth, step))
        partial_sums = (
            compute_product(builder, left.slice(-1, *span), right.slice(-2, *span), window, shape)
            for span in spans
        )
        return reduce(lambda x, y: builder.map(Opcode.ADD, x, y), partial_sums)
    if quantized:
        return builder.compute(QuantizedMatmul(left, right, quantized), dtype, shape)
    return builder.compute(Matmul(left, right, window, panel_width), dtype, shape)


def compute_matmul(builder: Builder, left: View, right: View) -> View:
    """Like `numpy.matmul`. Floats yield float32."""
    if right.rank == 1:
        return compute_matmul(builder, left, right.insert_axis(1)).select_index(-1, 0)
    if left.rank == 1:
        return compute_matmul(builder, left.insert_axis(0), right).select_index(-2, 0)
    batch = broadcast_shapes(left.shape[:-2], right.shape[:-2])
    left = builder.broadcast(left, (*batch, *left.shape[-2:]))
    if multiply_sizes(right.shape[:-2]) == 1:  # the batch only adds rows
        right = right.select_axes((-2, -1))
    else:
        right = builder.broadcast(right, (*batch, *right.shape[-2:]))
    return compute_product(builder, left, right, Window(), (*left.shape[:-1], right.shape[-1]))


@register_lowering("MatMul")
def _lower_matmul(builder: Builder, node: Node) -> View:
    return cast_tensor(builder, compute_matmul(builder, *node.inputs), node.dtype)


@register_lowering("Gemm")
def _lower_gemm(builder: Builder, node: Node) -> View:
    left, right = (
        view.select_axes((1, 0)) if node.attrs[f"trans{name}"] else view
        for name, view in zip("AB", node.inputs, strict=False)
    )
    alpha, beta, bias = node.attrs["alpha"], node.attrs["beta"], node.get_input(2)
    if node.dtype.kind != "f" and (alpha, beta) != (1, 1):
        raise DeclineError("Gemm of integers needs alpha and beta to be 1")
    result = compute_matmul(builder, left, right)
    if alpha != 1:
        result = builder.map(Opcode.MULTIPLY, result, View.from_scalar(alpha))
    if bias and beta:
        scale = View.from_scalar(beta, result.dtype)
        result = builder.map(lambda y, c, factor: y + c * factor, result, bias, scale)
    return cast_tensor(builder, result, node.dtype)


@register_lowering("Einsum")
def _lower_einsum(builder: Builder, node: Node) -> View:
    """Each pair of operands is one batched MatMul between transposes."""
    terms, output_term = _parse_equation(node)
    operands = [_take_diagonal(view, term) for view, term in zip(node.inputs, terms, strict=True)]
    while True:
        view, term = operands.pop(0)
        live_labels = output_term + "".join(labels for _, labels in operands)
        view, term = _sum_unused_axes(builder, view, term, live_labels)
        if not operands:
            result = view.select_axes(map(term.index, output_term))
            return builder.broadcast(cast_tensor(builder, result, node.dtype), node.shape)
        live_labels = output_term + "".join(labels for _, labels in operands[1:])
        right, right_term = _sum_unused_axes(builder, *operands[0], live_labels + term)
        operands[0] = _contract_pair(builder, view, term, right, right_term, live_labels)


def _parse_equation(node: Node) -> tuple[list[str], str]:
    """Return the labels of each input and of the output, with "..." replaced by digits."""
    inputs, arrow, output = node.attrs["equation"].replace(" ", "").partition("->")
    terms = inputs.split(",")
    ellipsis_ranks = [
        view.rank - len(t.replace("...", "")) for view, t in zip(node.inputs, terms, strict=True)
    ]
    digits = string.digits[: max(ellipsis_ranks)]
    if not arrow:
        output = "..." + "".join(sorted(c for c in inputs if c.isalpha() and inputs.count(c) == 1))
    terms = [
        term.replace("...", digits[len(digits) - rank :])
        for term, rank in zip(terms, ellipsis_ranks, strict=True)
    ]
    return terms, output.replace("...", digits)


def _take_diagonal(view: View, term: str) -> tuple[View, str]:
    labels = "".join(dict.fromkeys(term))
    strides = [sum(s for s, c in zip(view.strides, term, strict=True) if c == x) for x in labels]
    shape = tuple(view.shape[term.index(label)] for label in labels)
    return View(view.buffer, shape, tuple(strides), view.offset), labels


def _sum_unused_axes(builder: Builder, view: View, term: str, live_labels: str) -> tuple[View, str]:
    labels = "".join(label for label in term if label in live_labels)
    if labels != term:
        axes = [axis for axis, label in enumerate(term) if label not in live_labels]
        view = builder.reduce(ReductionPass("sum"), axes, view)
    return view.select_axes(map(term.index, labels)), labels


def _contract_pair(
    builder: Builder, left: View, left_term: str, right: View, right_term: str, live_labels: str
) -> tuple[View, str]:
    sizes = dict(zip(right_term, right.shape, strict=True))
    sizes |= {c: n for c, n in zip(left_term, left.shape, strict=True) if n != 1 or c not in sizes}
    batch = [c for c in left_term if c in right_term and c in live_labels]
    inner = [c for c in left_term if c in right_term and c not in live_labels]
    rows = [c for c in left_term if c not in right_term]
    columns = [c for c in right_term if c not in left_term]

    def reshape_to_matrices(view: View, term: str, *sides: list[str]) -> View:
        labels = [*batch, *sides[0], *sides[1]]
        view = builder.broadcast(
            view.select_axes(map(term.index, labels)), [sizes[c] for c in labels]
        )
        matrix_shape = [multiply_sizes(sizes[c] for c in side) for side in sides]
        return builder.reshape(view, [*view.shape[: len(batch)], *matrix_shape])

    left = reshape_to_matrices(left, left_term, rows, inner)
    right = reshape_to_matrices(right, right_term, inner, columns)
    term = "".join([*batch, *rows, *columns])
    return builder.reshape(compute_matmul(builder, left, right), [sizes[c] for c in term]), term
