"""Preconditions of the optimizers that fuse convolutions or change the layout of tensors."""

from typing import Any

import numpy as np

from hal_cpu.ort.dataflow import PRODUCT_TYPES
from hal_cpu.ort.optimizers.graph_index import GraphIndex
from hal_cpu.ort.optimizers.matching import (
    get_input,
    has_dtype,
    has_empty_axis,
    is_conversion,
    match_pattern,
    resolve_constant,
)
from hal_cpu.ort.optimizers.precondition import Precondition

TRANSPOSE_OPTIMIZERS = "TransposeOptimizer", "TransposeOptimizer_CPUExecutionProvider"
_POOL_OPS = "AveragePool", "GlobalAveragePool", "GlobalMaxPool", "MaxPool"
_TO_NHWC, _TO_NCHW = (0, 2, 3, 1), (0, 3, 1, 2)


def _is_foldable_into_weights(index: GraphIndex, conv: Any) -> bool:
    """Return whether each Add, Mul or BatchNormalization after `conv` can be folded into it.

    Folded weights must be finite float32, and a BatchNormalization must be in inference mode.
    """
    for node, _ in index.find_uses(conv.outputs[0], "Add", "BatchNormalization", "Mul"):
        arrays = [array for array in map(resolve_constant, node.inputs) if array is not None]
        if not has_dtype(conv) or node.attributes.get_int("training_mode", 0):
            return False
        if not all(np.isfinite(array).all() for array in arrays if array.dtype.kind == "f"):
            return False
    return True


def _is_fusible_pad(index: GraphIndex, pad: Any) -> bool:
    """Return whether fusing `pad` into its consumers preserves their results.

    It must pad all axes, and feed the data input of a Conv, or a MaxPool of values >= 0.
    """
    uses = index.find_uses(pad.outputs[0], "AveragePool", "Conv", "MaxPool")
    if not uses or pad.attributes.get_string("mode", "constant") != "constant":
        return True
    casts = index.find_uses(pad.outputs[0], "Cast")
    if get_input(pad, 3) is not None or any(is_conversion(cast) for cast, _ in casts):
        return False
    is_rectified = match_pattern(pad.inputs[0], ("Relu",)) is not None
    return all(
        input_index == 0
        and node.attributes.get_string("auto_pad", "NOTSET") == "NOTSET"
        and not node.attributes.get_int("ceil_mode", 0)
        and (node.op_type == "Conv" or (node.op_type == "MaxPool" and is_rectified))
        and len(node.outputs) == 1
        for node, input_index in uses
    )


def _has_ordered_bounds(index: GraphIndex, clip: Any) -> bool:
    """Return False if the constant `min` of `clip` exceeds its `max`.

    ONNX specifies `max` as the result then, which a fused Clip does not guarantee.
    """
    lower, upper = (resolve_constant(get_input(clip, i)) for i in (1, 2))
    return lower is None or upper is None or bool(np.all(lower <= upper))


def _is_nonempty(index: GraphIndex, node: Any) -> bool:
    return not has_empty_axis(node)


def _covers_all_axes(index: GraphIndex, node: Any) -> bool:
    """Return whether a Pad or Resize `node` has no `axes` operand or attribute.

    ONNX Runtime permutes pads and scales as if there were one for every axis.
    """
    return get_input(node, 3) is None if node.op_type == "Pad" else "axes" not in node.attributes


def _has_kernel_after_transpose(index: GraphIndex, resize: Any) -> bool:
    """Return whether `resize` still has a kernel after a Transpose is moved through it.

    ONNX Runtime moves the Transpose regardless of which axes are interpolated. The linear kernel
    supports the usual move, from NCHW to NHWC, and the cubic kernel none.
    """
    mode = resize.attributes.get_string("mode", "nearest")
    if mode != "linear":
        return bool(mode != "cubic")
    shapes = resize.inputs[0].shape, resize.outputs[0].shape
    channel_counts = {shape[1] for shape in shapes if shape is not None and len(shape) == 4}
    is_nhwc = sum(isinstance(count, int) for count in channel_counts) == 2
    return (_TO_NCHW if is_nhwc else _TO_NHWC) not in _find_upstream_permutations(resize)


def _find_upstream_permutations(node: Any) -> set[tuple[int, ...]]:
    """Return `perm` of the nearest Transposes that reach input 0 without crossing a layer."""
    permutations, visited, pending = set(), set(), [node.inputs[0].producer()]
    while pending:
        if (node := pending.pop()) is None or node in visited or node.op_type in PRODUCT_TYPES:
            continue
        visited.add(node)
        if node.op_type == "Transpose":
            permutations.add(tuple(node.attributes.get_ints("perm", ())))
        else:
            pending.extend(node.predecessors())
    return permutations


_CONV_ACTIVATIONS = "ConvActivationFusion", "ConvAddActivationFusion"
PRECONDITIONS = (
    Precondition(
        ("ConvAddFusion", "ConvBNFusion", "ConvMulFusion"), ("Conv",), _is_foldable_into_weights
    ),
    Precondition(("Pad_Fusion",), ("Pad",), _is_fusible_pad),
    Precondition(_CONV_ACTIVATIONS, ("Clip",), _has_ordered_bounds),
    Precondition(
        (*_CONV_ACTIVATIONS, "NchwcTransformer", "NhwcTransformer"),
        ("Conv", "QLinearConv", *_POOL_OPS),
        _is_nonempty,
    ),
    # NhwcTransformer runs the transpose optimizer on its own result.
    Precondition((*TRANSPOSE_OPTIMIZERS, "NhwcTransformer"), ("Pad", "Resize"), _covers_all_axes),
    Precondition(TRANSPOSE_OPTIMIZERS, ("Resize",), _has_kernel_after_transpose),
)
