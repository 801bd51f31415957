"""GridSample, which deformable attention and optical flow use."""

from __future__ import annotations

from functools import reduce
from itertools import product

from hal.codegen.addressing import load_element
from hal.codegen.builder import Builder
from hal.codegen.expressions import FLOAT, INDEX, INT, Expression, Opcode, clamp, to_expression
from hal.codegen.kernels.indexed import Indexed
from hal.codegen.ops.elementwise import cast_tensor
from hal.codegen.ops.node import Node, register_lowering
from hal.codegen.statements import FunctionBuilder
from hal.codegen.symbolic import require_static
from hal.codegen.views import View
from hal.plugin import DeclineError


@register_lowering("GridSample")
def _lower_grid_sample(builder: Builder, node: Node) -> View:
    x, grid = node.inputs
    if "cubic" in node.attrs["mode"] or x.dtype.kind != "f":
        raise DeclineError("GridSample is supported only for floats, and not in the mode 'cubic'")
    sizes = require_static(x.shape[2:], "the size of a sampled image")
    builder.require_equal(x.shape[0], grid.shape[0])

    def emit_element(code: FunctionBuilder, position: list[Expression]) -> Expression:
        axis_taps = [
            _emit_taps(code, node, load_element(grid, [position[0], *position[2:], n]), size)
            for n, size in enumerate(reversed(sizes))
        ]
        result = code.declare("result", to_expression(0, FLOAT))
        for corner in product(*reversed(axis_taps)):
            indices, weights = zip(*corner, strict=True)
            with code.branch(*(index < size for index, size in zip(indices, sizes, strict=True))):
                value = load_element(x, [*position[:2], *indices])
                code.assign(result, result + reduce(Opcode.MULTIPLY, weights) * value)
        return result

    body = Indexed("sample", FLOAT, node.shape, emit_element, [x, grid], order=x.order)
    return cast_tensor(builder, builder.compute_indexed(body), node.dtype)


def _emit_taps(
    code: FunctionBuilder, node: Node, normalized: Expression, size: int
) -> list[tuple[Expression, Expression]]:
    """Return the index and weight of each input for a coordinate. An index may be out of range."""
    padding_mode, margin = node.attrs["padding_mode"], 0.0 if node.attrs["align_corners"] else 0.5
    span = size - 1 + 2 * margin
    x = code.bind("coordinate", Opcode.OPTIMIZATION_BARRIER(normalized + 1) * (span / 2))
    if padding_mode == "reflection" and span:
        remainder = code.bind("remainder", x - Opcode.FLOOR(x / (2 * span)) * (2 * span))
        x = Opcode.MIN(remainder, 2 * span - remainder)
    low, high = (-2, size + 1) if padding_mode == "zeros" else (0, size - 1)
    x = code.bind("coordinate", clamp(Opcode.OPTIMIZATION_BARRIER(x) - margin, low, high))
    if node.attrs["mode"] == "nearest":
        index = code.bind("index", Opcode.ROUND(x).cast(INT).cast(INDEX))
        return [(index, to_expression(1, FLOAT))]
    index = code.bind("index", Opcode.FLOOR(x).cast(INT).cast(INDEX))
    fraction = code.bind("fraction", x - Opcode.FLOOR(x))
    return [(index, 1 - fraction), (index + 1, fraction)]
