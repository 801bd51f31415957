"""The Skip, Simplified and Embed layer normalizations."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from hal.descriptors import Dim
from hal.graph.contrib.builder import ExpansionBuilder
from hal.graph.contrib.definition import ContribOperator, InputTypes, OutputType

_LAYER_NORMALIZATION_OPSET = 17
_RMS_NORMALIZATION_OPSET = 23


def _normalize(
    builder: ExpansionBuilder,
    x: ir.Value,
    scale: ir.Value,
    *,
    is_centered: bool,
    axes: Sequence[int] = (-1,),
    default_epsilon: float = 1e-12,
) -> tuple[ir.Value, ir.Value, ir.Value]:
    """Return the result, the mean and the inverse deviation. Unused nodes are removed later."""
    epsilon, scale = float(builder.attrs.get("epsilon", default_epsilon)), builder.widen(scale)
    mean = builder.add_with_axes("ReduceMean", x, axes)
    deviation = builder.add("Sub", x, mean) if is_centered else x
    variance = builder.add_with_axes("ReduceMean", builder.add("Mul", deviation, deviation), axes)
    inverse = builder.add("Div", 1.0, builder.add("Sqrt", builder.add("Add", variance, epsilon)))
    op_type, first_opset = (
        ("LayerNormalization", _LAYER_NORMALIZATION_OPSET)
        if is_centered
        else ("RMSNormalization", _RMS_NORMALIZATION_OPSET)
    )
    if builder.opset >= first_opset and builder.float_dtype == np.float32:
        result = builder.add(op_type, x, scale, axis=axes[0], epsilon=epsilon)
    else:
        result = builder.add("Mul", builder.add("Mul", deviation, inverse), scale)
    return builder.add_bias(result, "beta"), mean, inverse


def _get_statistics_shape(shape: list[Dim] | None, axis: int) -> list[Dim] | None:
    return None if shape is None else [*shape[:axis], *[1] * len(shape[axis:])]


def _infer_skip(types: InputTypes) -> list[OutputType]:
    output = OutputType(types.get_element_type(0), types.get_shape(0))
    statistic = OutputType(ir.DataType.FLOAT, _get_statistics_shape(types.get_shape(0), -1))
    return [output, statistic, statistic, output]


def _expand_skip(builder: ExpansionBuilder) -> list[ir.Value]:
    total = builder.add_bias(builder.add_bias(builder.widen(builder.inputs["input"]), "skip"))
    is_centered = builder.node.op_type == "SkipLayerNormalization"
    result, mean, inverse = _normalize(
        builder, total, builder.inputs["gamma"], is_centered=is_centered
    )
    return [result, mean if is_centered else builder.add("Sub", mean, mean), inverse, total]


def _infer_simplified(types: InputTypes) -> list[OutputType]:
    shape = types.get_shape(0)
    statistics_shape = _get_statistics_shape(shape, types.get_attribute("axis", -1))
    return [
        OutputType(types.get_element_type(1), shape),
        OutputType(types.get_attribute("stash_type", ir.DataType.FLOAT), statistics_shape),
    ]


def _expand_simplified(builder: ExpansionBuilder) -> list[ir.Value]:
    axis = builder.attrs.get("axis", -1)
    axes = range(axis, 0) if axis < 0 else range(axis, max(builder.get_rank("X"), axis + 1))
    x, scale = builder.widen(builder.inputs["X"]), builder.inputs["scale"]
    result, _, inverse = _normalize(
        builder, x, scale, is_centered=False, axes=axes, default_epsilon=1e-5
    )
    return [result, inverse]


def _infer_embed(types: InputTypes) -> list[OutputType]:
    shape = [types.get_size(0, 0), types.get_size(0, 1), types.get_size(2, 1)]
    output = OutputType(types.get_element_type(2), shape)
    return [output, OutputType(ir.DataType.INT32, shape[:1]), output]


def _expand_embed(builder: ExpansionBuilder) -> list[ir.Value]:
    inputs = builder.inputs
    positions = inputs.get("position_ids") or builder.create_range(builder.get_size("input_ids", 1))
    lookups = [[inputs["position_embedding"], positions]]
    if "segment_ids" in inputs:
        lookups.append(builder.require_inputs("segment_embedding", "segment_ids"))
    total = builder.widen(builder.gather_rows(inputs["word_embedding"], inputs["input_ids"]))
    for table, indices in lookups:
        total = builder.add("Add", total, builder.widen(builder.gather_rows(table, indices)))
    result, _, _ = _normalize(builder, total, inputs["gamma"], is_centered=True)
    if "mask" in inputs:
        is_token = builder.cast(builder.add("Equal", inputs["mask"], 1), np.int32)
        token_counts = builder.add_with_axes("ReduceSum", is_token, [1], keepdims=0)
    else:
        batch_shape = builder.create_shape([builder.get_size("input_ids", 0)])
        token_counts = builder.add("Expand", 0, batch_shape)
    token_counts.dtype = ir.DataType.INT32
    return [result, token_counts, total]


OPERATORS = (
    ContribOperator(
        "SkipLayerNormalization",
        "input skip gamma beta? bias?",
        "epsilon",
        _infer_skip,
        _expand_skip,
    ),
    ContribOperator(
        "SkipSimplifiedLayerNormalization",
        "input skip gamma bias?",
        "epsilon",
        _infer_skip,
        _expand_skip,
    ),
    ContribOperator(
        "SimplifiedLayerNormalization",
        "X scale",
        "axis epsilon stash_type",
        _infer_simplified,
        _expand_simplified,
        domain="",
    ),
    ContribOperator(
        "EmbedLayerNormalization",
        "input_ids segment_ids? word_embedding position_embedding segment_embedding? gamma beta "
        "mask? position_ids?",
        "epsilon mask_index_type",
        _infer_embed,
        _expand_embed,
    ),
)
