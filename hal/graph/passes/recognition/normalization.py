"""LayerNormalization and RMSNormalization over trailing axes."""

from collections.abc import Iterator
from typing import cast

import numpy as np
import onnx_ir as ir

from hal.graph.passes.recognition.matching import (
    Match,
    ReplacementBuilder,
    Sizes,
    find_consumer,
    find_operands,
    find_producer,
    get_inputs,
    iter_operand_orders,
    read_integers,
    read_scalar,
    read_sizes,
    skip_identities,
)


def match_normalization(node: ir.Node) -> Iterator[Match]:
    """Yield the matches in which `node` divides by the deviation, the largest first."""
    output = node.outputs[0]
    sizes = read_sizes(output)
    for x, radicand in _iter_root_quotients(output):
        for variance, addend in iter_operand_orders(radicand, "Add"):
            epsilon, mean = read_scalar(addend), _match_mean(variance)
            if epsilon is None or mean is None or read_sizes(x) != sizes:
                continue
            squares, axis = mean
            if not _is_square(squares, x) or not all(isinstance(n, int) for n in sizes[axis:]):
                continue
            operands = find_operands(x, "Sub")
            if operands and _match_mean(operands[1]) == (operands[0], axis):
                yield _create_match("LayerNormalization", operands[0], output, axis, epsilon)
            yield _create_match("RMSNormalization", x, output, axis, epsilon)


def _iter_root_quotients(value: ir.Value) -> Iterator[tuple[ir.Value, ir.Value]]:
    """Yield (x, y) if `value` is x / sqrt(y)."""
    if (operands := find_operands(value, "Div")) and (root := find_operands(operands[1], "Sqrt")):
        yield operands[0], root[0]
    for x, factor in iter_operand_orders(value, "Mul"):
        if (power := find_operands(factor, "Pow")) and read_scalar(power[1]) == -0.5:
            yield x, power[0]
        divisors = find_operands(factor, "Reciprocal")
        if (quotient := find_operands(factor, "Div")) and read_scalar(quotient[0]) == 1:
            divisors = quotient[1:]
        if divisors and (root := find_operands(divisors[0], "Sqrt")):
            yield x, root[0]


def _match_mean(value: ir.Value) -> tuple[ir.Value, int] | None:
    """Return (x, axis) if `value` is the mean of x over all axes from `axis`, which is negative."""
    node = find_producer(value, "ReduceMean")
    if node is None or not node.attributes.get_int("keepdims", 1):
        return None
    x, axes = skip_identities(get_inputs(node)[0]), read_integers(node, "axes", 1)
    rank = len(read_sizes(x))
    if not axes or not rank or sorted(a % rank - rank for a in axes) != list(range(-len(axes), 0)):
        return None
    return x, -len(axes)


def _is_square(value: ir.Value, x: ir.Value) -> bool:
    if power := find_operands(value, "Pow"):
        return power[0] is x and read_scalar(power[1]) == 2 and read_sizes(value) == read_sizes(x)
    return find_operands(value, "Mul") == [x, x]


def _find_parameter(
    value: ir.Value, op_type: str, sizes: Sizes
) -> tuple[ir.Value, ir.Value | None]:
    """Return the result and the constant operand of the only use of `value`, else (value, None)."""
    node = find_consumer(value, op_type)
    if node is not None and len(value.uses()) == 1 and not value.is_graph_output():
        for operand in get_inputs(node):
            if operand.const_value is not None and read_sizes(operand) == sizes:
                return node.outputs[0], operand
    return value, None


def _create_match(op_type: str, x: ir.Value, output: ir.Value, axis: int, epsilon: float) -> Match:
    """Return the match, extended by a constant scale and bias that follow `output`."""
    sizes = read_sizes(x)
    output, scale = _find_parameter(output, "Mul", sizes[axis:])
    bias = None
    if op_type == "LayerNormalization":
        output, bias = _find_parameter(output, "Add", sizes[axis:])

    def build(builder: ReplacementBuilder) -> ir.Value:
        factors = scale or np.ones(cast(tuple[int, ...], sizes[axis:]), np.float32)
        return builder.add_typed(op_type, sizes, x, factors, bias, axis=axis, epsilon=epsilon)

    return Match([x], output, build)
