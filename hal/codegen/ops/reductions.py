"""Reductions, and the softmaxes and normalizations that consist of them."""

from __future__ import annotations

from collections.abc import Sequence

from hal.codegen.builder import Builder
from hal.codegen.expressions import FLOAT, INT, Expression, Opcode, select
from hal.codegen.kernels.reduction import ReductionKind, ReductionPass
from hal.codegen.ops.elementwise import cast_tensor, get_formula
from hal.codegen.ops.indexing import create_axis_indices
from hal.codegen.ops.movement import align_to_axis, flatten_to_matrix
from hal.codegen.ops.node import Node, register_lowering
from hal.codegen.symbolic import multiply_sizes
from hal.codegen.views import View
from hal.plugin import DeclineError

_REDUCTIONS = {
    "ReduceL1": ReductionPass("sum", Opcode.ABS),
    "ReduceL2": ReductionPass("sum", lambda x: x * x, Opcode.EXACT_SQRT),
    "ReduceLogSum": ReductionPass("sum", finalize=Opcode.LOG),
    "ReduceMax": ReductionPass("max"),
    "ReduceMean": ReductionPass("sum"),
    "ReduceMin": ReductionPass("min"),
    "ReduceProd": ReductionPass("product"),
    "ReduceSum": ReductionPass("sum"),
    "ReduceSumSquare": ReductionPass("sum", lambda x: x * x),
}
_FLOAT_ONLY_REDUCTIONS = ("ReduceL2", "ReduceLogSum", "ReduceLogSumExp")
_SUM_OF_EXPONENTIALS = ReductionPass("sum", lambda x, maximum: Opcode.EXP(x - maximum))


def _compute_log_sum_exp(builder: Builder, x: View, axes: Sequence[int]) -> View:
    finite_max = ReductionPass("max", finalize=lambda m: select(Opcode.IS_INFINITE(m), 0, m))
    shift, total = builder.compute_statistics(x, axes, [finite_max, _SUM_OF_EXPONENTIALS])
    return builder.map(lambda t, s: Opcode.LOG(t) + s, total, shift)


@register_lowering(*_REDUCTIONS, "ReduceLogSumExp")
def _lower_reduce(builder: Builder, node: Node) -> View:
    x = node.x
    if node.type in _FLOAT_ONLY_REDUCTIONS and x.dtype.kind != "f":
        raise DeclineError(f"{node.type} is not supported for {x.dtype.name}")
    default_axes = () if node.attrs.get("noop_with_empty_axes") else range(x.rank)
    axes = [axis % x.rank for axis in node.get_constant("axes", 1) or default_axes]
    if node.type == "ReduceLogSumExp":
        result = _compute_log_sum_exp(builder, x, axes)
    else:
        result = builder.reduce(_REDUCTIONS[node.type], axes, x)
    if node.type == "ReduceMean":
        divide, count = (
            get_formula("Div", {}, result.dtype),
            multiply_sizes(x.shape[a] for a in axes),
        )
        if isinstance(count, int):
            result = builder.map(divide, result, View.from_scalar(count, result.dtype))
        else:
            result = builder.map(lambda total: divide(total, count), result)
    return builder.reshape(cast_tensor(builder, result, node.dtype), node.shape)


def _find_extreme_index(
    builder: Builder, kind: ReductionKind, x: View, axis: int, is_last: bool = False
) -> View:
    """Return the first or last index of the "max" or "min", as int32. A NaN counts as either."""

    def select_index(value: Expression, extreme: Expression, index: Expression) -> Expression:
        is_extreme = Opcode.EQUAL(value, extreme)
        if value.dtype == FLOAT:
            is_extreme |= Opcode.IS_NAN(value)
        return select(is_extreme, index.cast(INT), -1 if is_last else 2**31 - 1)

    extremes = builder.reduce(ReductionPass(kind), [axis], x)
    reduction = ReductionPass("max" if is_last else "min", select_index, takes_index=True)
    return builder.reduce(reduction, [axis], x, extremes, dtype=INT)


@register_lowering("ArgMax", "ArgMin")
def _lower_arg_extreme(builder: Builder, node: Node) -> View:
    kind: ReductionKind = "max" if node.type == "ArgMax" else "min"
    is_last = bool(node.attrs.get("select_last_index"))
    indices = _find_extreme_index(builder, kind, node.x, node.axis, is_last)
    return builder.reshape(cast_tensor(builder, indices, node.dtype), node.shape)


@register_lowering("Softmax", "LogSoftmax", "Hardmax")
def _lower_softmax(builder: Builder, node: Node) -> View:
    x, axis = node.x, node.axis
    if node.opset < 13 and axis != x.rank - 1:
        x, axis = flatten_to_matrix(builder, x, axis), 1
    if node.type == "Hardmax":
        indices = create_axis_indices(builder, x.shape[axis], axis, x.rank)
        argmax = _find_extreme_index(builder, "max", x, axis)
        result = builder.map(
            lambda a, b: Opcode.EQUAL(a, b).cast(FLOAT), indices, argmax, dtype=x.dtype
        )
    elif node.type == "Softmax":
        passes = [ReductionPass("max"), _SUM_OF_EXPONENTIALS]
        result = builder.normalize(x, [axis], passes, lambda v, m, total: Opcode.EXP(v - m) / total)
    else:
        passes = [ReductionPass("max"), _SUM_OF_EXPONENTIALS._replace(finalize=Opcode.LOG)]
        result = builder.normalize(
            x,
            [axis],
            passes,
            lambda v, m, log_total: Opcode.OPTIMIZATION_BARRIER(v - m) - log_total,
        )
    return builder.reshape(cast_tensor(builder, result, node.dtype), node.shape)


def _create_moment_passes(node: Node, x: View, axes: Sequence[int]) -> list[ReductionPass]:
    """Return passes for the mean and the reciprocal standard deviation.

    They are separate, so that a large mean costs no precision.
    """
    count, epsilon = multiply_sizes(x.shape[axis] for axis in axes), node.attrs["epsilon"]
    return [
        ReductionPass("sum", finalize=lambda total: Opcode.EXACT_DIVIDE(total, count)),
        ReductionPass(
            "sum",
            lambda value, mean: (value - mean) * (value - mean),
            lambda total: 1 / Opcode.SQRT(Opcode.EXACT_DIVIDE(total, count) + epsilon),
        ),
    ]


def _standardize(builder: Builder, node: Node, x: View, axes: Sequence[int], *affine: View) -> View:
    passes = _create_moment_passes(node, x, axes)
    result = builder.normalize(x, axes, passes, lambda v, mean, factor: (v - mean) * factor)
    return builder.map(lambda v, scale, bias: v * scale + bias, result, *affine, dtype=node.dtype)


@register_lowering("LayerNormalization")
def _lower_layer_norm(builder: Builder, node: Node) -> list[View]:
    x, axes = node.x, range(node.axis, node.x.rank)
    bias = node.get_input(2) or View.from_scalar(0)
    results = [_standardize(builder, node, x, axes, node.inputs[1], bias)]
    if len(node.op.outputs) > 1:
        results += builder.compute_statistics(x, axes, _create_moment_passes(node, x, axes))
    return results


@register_lowering("RMSNormalization")
def _lower_rms_norm(builder: Builder, node: Node) -> View:
    (x, scale), axes = node.inputs, range(node.axis, node.x.rank)
    reciprocal_rms = _create_moment_passes(node, x, axes)[1]._replace(term=lambda v: v * v)
    result = builder.normalize(x, axes, [reciprocal_rms], Opcode.MULTIPLY)
    return builder.map(Opcode.MULTIPLY, result, scale, dtype=node.dtype)


@register_lowering("InstanceNormalization", "GroupNormalization")
def _lower_group_norm(builder: Builder, node: Node) -> View:
    batch_size, channel_count, *spatial_shape = node.shape
    group_count = node.attrs.get("num_groups", channel_count)
    shape = (batch_size, group_count, channel_count // group_count, *spatial_shape)
    x = builder.reshape(node.x, shape)
    # Before opset 21, GroupNormalization has one scale and bias for each group.
    affine = (
        builder.reshape(view, (group_count, view.count // group_count, *[1] * len(spatial_shape)))
        for view in node.inputs[1:]
    )
    return builder.reshape(_standardize(builder, node, x, range(2, x.rank), *affine), node.shape)


@register_lowering("BatchNormalization")
def _lower_batch_norm(builder: Builder, node: Node) -> View:
    if node.attrs.get("training_mode") or node.has_output(1):
        raise DeclineError("training mode is not supported")
    x, epsilon = node.x, node.attrs["epsilon"]
    scale, bias, mean, variance = (align_to_axis(builder, v, 1, x.rank) for v in node.inputs[1:])
    if scale.is_constant and variance.is_constant:
        deviation = (variance.to_array().astype(float) + epsilon) ** 0.5
        factor = View.from_array((scale.to_array() / deviation).astype(FLOAT))
    else:
        factor = builder.map(
            lambda s, v: s / Opcode.SQRT(v + epsilon), scale, variance, dtype=FLOAT
        )
    return builder.map(lambda v, m, f, b: (v - m) * f + b, x, mean, factor, bias)


@register_lowering("LpNormalization")
def _lower_lp_norm(builder: Builder, node: Node) -> View:
    norms = builder.reduce(_REDUCTIONS[f"ReduceL{node.attrs['p']}"], [node.axis], node.x)
    return builder.map(lambda x, norm: select(Opcode.EQUAL(norm, 0), 0, x / norm), node.x, norms)
