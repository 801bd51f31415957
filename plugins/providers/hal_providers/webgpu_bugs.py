"""The bugs that the conformance kit and random graphs find in the WebGPU provider."""

from typing import Any

import numpy as np

from hal.plugin import Mapper, Op
from hal_cpu.ort.resize import get_scales
from hal_providers.common_bugs import COMMON_BUGS, SUM_TYPES, KnownBug, count_float_summands

_CONTRIB_DOMAIN = "com.microsoft"
_MAX_SUMMANDS = 1 << 20
_MAX_CUMULATIVE_SUMMANDS = 1 << 14
_PRODUCT_TYPES = ("Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul")
_FAILING_ON_EMPTY = (
    *_PRODUCT_TYPES,
    *("InstanceNormalization", "Softmax", "ReduceMax", "ReduceMin", "ArgMax", "ArgMin"),
    *("AveragePool", "MaxPool", "GlobalAveragePool", "GlobalMaxPool"),
)
_CHANNELS_LAST_TYPES = (
    *("Conv", "ConvTranspose", "AveragePool", "MaxPool", "GlobalAveragePool", "GlobalMaxPool"),
    *("BatchNormalization", "InstanceNormalization", "DepthToSpace"),
)
_INACCURATE_IN_FLOAT16 = (
    *("Cosh", "Sinh", "Erf", "Sigmoid", "Softplus", "ThresholdedRelu", "Resize"),
    "LogSoftmax",
)


def _has_empty_input(op: Op) -> bool:
    data_inputs = op.inputs[
        : None if op.type == "Einsum" else 2 if op.type in _PRODUCT_TYPES else 1
    ]
    return any(0 in (operand.shape or ()) for operand in data_inputs)


def _is_inaccurate_in_float16(op: Op) -> bool:
    is_cubic = op.attrs.get("mode", "cubic") == "cubic"
    return op.type in _INACCURATE_IN_FLOAT16 and op.inputs[0].dtype == np.float16 and is_cubic


def _has_scalar_bias(op: Op) -> bool:
    return op.type == "Gemm" and any(bias and bias.shape == () for bias in op.inputs[2:])


def _count_padding_channels(op: Op) -> int:
    """Return the input channels to add so that a Conv is vectorized by 4 instead of by 3."""
    shape = op.inputs[1].shape if op.type == "Conv" and op.attrs["group"] == 1 else None
    output_channels, input_channels = shape[:2] if shape else (None, None)
    if (
        isinstance(output_channels, int)
        and isinstance(input_channels, int)
        and output_channels % 4 == input_channels % 3 == 0
        and input_channels > 3
    ):
        return -input_channels % 4
    return 0


def _may_have_one_output_per_group(op: Op) -> bool:
    input_channels, output_channels = (op.inputs[1].shape or (None, None))[:2]
    return 1 < op.attrs["group"] != input_channels and (
        output_channels == 1 or not isinstance(output_channels, int)
    )


def _may_drop_end_padding(op: Op) -> bool:
    """Return whether the convolution `op` may run as a MatMul, which ignores its end padding.

    Without begin padding, a kernel of size 1 or of the input's size runs as a MatMul.
    """
    sizes, kernel = ((operand.shape or ())[2:] for operand in op.inputs[:2])
    rank = len(kernel)
    pads, strides = op.attrs.get("pads") or [0] * 2 * rank, op.attrs.get("strides") or [1] * rank
    if op.attrs.get("auto_pad") == "SAME_UPPER":  # a larger kernel would pad the start too
        pads = [0] * rank + [int(size == 2) for size in kernel]
    adds_window = any(end >= stride for end, stride in zip(pads[rank:], strides, strict=False))
    covers_input = all(
        a == b or not isinstance(a, int) for a, b in zip(sizes, kernel, strict=False)
    )
    return adds_window and not any(pads[:rank]) and (covers_input or set(kernel) == {1})


def _may_reverse_from_interior(op: Op) -> bool:
    """Return whether a Slice may have a negative step and start before the end of its axis."""
    if len(op.inputs) < 5 or not op.inputs[4]:
        return False
    starts, steps = op.inputs[1].constant, op.inputs[4].constant
    if steps is None or starts is None:
        return steps is None or bool((steps < 0).any())
    return bool(((steps < 0) & (starts != -1) & (starts < 2**31 - 1)).any())


def _broadcasts_scale(op: Op) -> bool:
    sizes = (op.inputs[0].shape or ())[op.attrs["axis"] :]
    factors = [operand.shape for operand in op.inputs[1:] if operand and operand.shape is not None]
    is_static = sizes and all(
        isinstance(size, int) for shape in (sizes, *factors) for size in shape
    )
    return bool(is_static) and any(np.prod(shape) != np.prod(sizes) for shape in factors)


def _may_interpolate_leading_axes(op: Op) -> bool:
    """Return whether the Resize `op` may need to interpolate one of its first two axes.

    The kernel never interpolates the first two of four or five axes.
    """
    scales = get_scales(op)
    scales_leading_axes = scales is None or (len(scales) >= 4 and scales[:2] != [1, 1])
    return scales_leading_axes and op.attrs["mode"] != "nearest"


def _feeds_layout_change(op: Op) -> bool:
    """Return whether `op` feeds the data input of an operator that runs channels-last.

    ONNX Runtime would move a Transpose above `op`, and add a QuantizeLinear on the CPU.
    """
    uses = () if op.inputs[0].is_constant else op.outputs[0].value.uses()
    return any(index == 0 and node.op_type in _CHANNELS_LAST_TYPES for node, index in uses)


def _has_padded_zero_points(op: Op) -> bool:
    """Return whether each row of 4-bit zero points may end in half a byte."""
    block_count = (op.inputs[2].shape or (None,))[-1]
    is_packed = op.inputs[0].dtype == np.uint8 and op.attrs.get("bits", 4) == 4
    is_even = isinstance(block_count, int) and block_count % 2 == 0
    return is_packed and op.input(3) is not None and not is_even


def _compute_in_float32(op: Op, mapper: Mapper) -> Any:
    (result,) = mapper.repeat(mapper.cast(op.inputs[0], np.float32), *op.inputs[1:])
    return mapper.cast(result, np.float16)


def _pad_channels(op: Op, mapper: Mapper) -> Any:
    pads = np.zeros((2, len(op.inputs[1].shape or ())), np.int64)
    pads[1, 1] = _count_padding_channels(op)
    padded = (mapper.add("Pad", v, mapper.constant(pads.ravel())) for v in op.inputs[:2])
    return mapper.repeat(*padded, *op.inputs[2:])


def _reshape_bias(op: Op, mapper: Mapper) -> Any:
    return mapper.repeat(*op.inputs[:2], mapper.add("Reshape", op.inputs[2], mapper.constant([1])))


WEBGPU_BUGS = (
    KnownBug(("Acos", "Asin"), lambda op: True, "computes {} to only four digits"),
    KnownBug(
        ("BatchNormalization",),
        lambda op: op.attrs.get("training_mode"),
        "has no training_mode in {}",
    ),
    KnownBug(
        ("Conv",),
        lambda op: op.attrs["group"] > 1 and len(op.inputs[1].shape or ()) == 5,
        "has no grouped {} in three dimensions",
    ),
    KnownBug(
        ("Conv",),
        _count_padding_channels,
        "computes {} incorrectly on 6, 9, 15, 18, ... channels",
        _pad_channels,
    ),
    KnownBug(("Conv",), _may_drop_end_padding, "can ignore padding that is only at the end in {}"),
    KnownBug(
        ("ConvTranspose",),
        _may_have_one_output_per_group,
        "computes {} incorrectly with one output channel per group",
    ),
    KnownBug(
        ("CumSum",),
        lambda op: (count_float_summands(op) or 0) > _MAX_CUMULATIVE_SUMMANDS,
        "takes quadratic time and loses precision in a long {}",
    ),
    KnownBug(("DequantizeLinear",), _feeds_layout_change, "cannot change the layout after {}"),
    KnownBug(("Expand",), lambda op: op.inputs[0].dtype == np.uint8, "fails on {} of uint8"),
    KnownBug(("Gemm",), _has_scalar_bias, "aborts on {} with a scalar bias", _reshape_bias),
    KnownBug(
        ("GRU", "LSTM"),
        lambda op: {*op.attrs.get("activations", ())} - {"Sigmoid", "Tanh", "Relu"},
        "has only Sigmoid, Tanh and Relu in {}",
    ),
    KnownBug(_FAILING_ON_EMPTY, _has_empty_input, "fails on {} of an empty tensor"),
    KnownBug(
        ("LayerNormalization", "RMSNormalization"), _broadcasts_scale, "cannot broadcast in {}"
    ),
    KnownBug(
        ("MaxPool",),
        lambda op: len(op.node.outputs) > 1 or op.attrs.get("storage_order"),
        "has no Indices output in {}",
    ),
    KnownBug(
        SUM_TYPES,
        lambda op: (count_float_summands(op) or 0) > _MAX_SUMMANDS,
        "loses precision in a long {}",
    ),
    KnownBug(("Resize",), lambda op: op.attrs.get("antialias"), "has no {} with antialias"),
    KnownBug(
        ("Resize",),
        _may_interpolate_leading_axes,
        "interpolates only the spatial axes of NCHW in {}",
    ),
    KnownBug(
        ("ScatterND",),
        lambda op: op.inputs[0].dtype == np.float16 and op.attrs.get("reduction", "none") != "none",
        "has no {} with a reduction in float16",
    ),
    KnownBug(
        ("Slice",),
        _may_reverse_from_interior,
        "computes {} incorrectly with a negative step from inside an axis",
    ),
    KnownBug(("Tile",), lambda op: op.inputs[0].shape == (), "fails on {} of a scalar"),
    KnownBug(
        _INACCURATE_IN_FLOAT16,
        _is_inaccurate_in_float16,
        "computes {} inaccurately in float16",
        _compute_in_float32,
    ),
    KnownBug(
        ("GatherBlockQuantized",),
        _has_padded_zero_points,
        "fails on {} with an odd number of 4-bit zero points in a row",
        domain=_CONTRIB_DOMAIN,
    ),
    KnownBug(
        ("GroupQueryAttention",),
        lambda op: op.attrs.get("softcap") or op.input(9),
        "computes {} incorrectly with softcap or position_ids",
        domain=_CONTRIB_DOMAIN,
    ),
    KnownBug(
        ("MultiHeadAttention",),
        lambda op: op.input(4) or not op.input(2),
        "has no key_padding_mask and no packed inputs in {}",
        domain=_CONTRIB_DOMAIN,
    ),
    *COMMON_BUGS,
)
