"""The bugs that the conformance kit finds in OpenVINO 2025.4, on the CPU."""

from hal.plugin import Op, read_window_axes
from hal_cpu.ort.dataflow import depends_on_layer
from hal_cpu.ort.resize import may_copy_input
from hal_cpu.ort.rewrites import rewrite_operator
from hal_providers.common_bugs import COMMON_BUGS, SUM_TYPES, KnownBug, count_float_summands
from hal_providers.rewrites import guard_exp, needs_nonfinite_guard

_MAX_SUMMANDS = 1 << 14
_MAX_FEATURE_MAP_SUMMANDS = 1 << 18


def _may_be_long_sum(op: Op) -> bool:
    """Return whether `op` may sum too many terms to be accurate in float32.

    OpenVINO adds sequentially. The dynamic sizes of a layer's output are assumed to be short.
    """
    summand_count = count_float_summands(op)
    if summand_count is not None and summand_count <= _MAX_SUMMANDS:
        return False
    return (summand_count or 0) > _MAX_FEATURE_MAP_SUMMANDS or not depends_on_layer(
        op.inputs[0].value
    )


def _may_start_window_in_padding(op: Op) -> bool:
    axes = read_window_axes(op.attrs) if op.attrs.get("ceil_mode") else ()
    return any(axis.pad_end + axis.stride > axis.extent for axis in axes)


def _has_negative_scale(op: Op) -> bool:
    scale = op.inputs[1].constant
    return scale is not None and bool((scale < 0).any())


def _averages_padding_with_zero_point(op: Op) -> bool:
    is_padded = any(op.attrs.get("pads", ())) or op.attrs["auto_pad"].startswith("SAME")
    quant = op.inputs[0].quant
    return bool(is_padded and op.attrs["count_include_pad"] and quant and any(quant.zero_points))


OPENVINO_BUGS = (
    KnownBug(
        ("AveragePool",),
        _averages_padding_with_zero_point,
        "ignores the zero point in the padding of a quantized {}",
    ),
    KnownBug(("BitShift",), lambda op: True, "computes {} incorrectly"),
    KnownBug(
        ("ConvTranspose",), lambda op: "output_shape" in op.attrs, "mishandles output_shape in {}"
    ),
    KnownBug(
        ("DequantizeLinear",), _has_negative_scale, "moves {} with a negative scale past maxima"
    ),
    KnownBug(("Exp",), needs_nonfinite_guard, "returns inf for NaN in {}", guard_exp),
    KnownBug(
        ("Max", "Mean", "Min", "Sum"),
        lambda op: len(op.inputs) == 1,
        "leaves the output of {} unwritten if it has one input",
        lambda op, mapper: op.inputs[0],
    ),
    KnownBug(
        ("MaxPool",), lambda op: op.attrs.get("storage_order"), "mishandles storage_order in {}"
    ),
    KnownBug(
        ("AveragePool", "LpPool", "MaxPool"),
        _may_start_window_in_padding,
        "adds a window that starts in the padding to {} with ceil_mode",
        rewrite_operator,
    ),
    KnownBug(("ReduceL1",), lambda op: 13 <= op.opset < 18, "ignores the axes attribute of {}"),
    KnownBug(
        (*SUM_TYPES, "CumSum", "GlobalAveragePool"),
        _may_be_long_sum,
        "loses precision in a long {}",
    ),
    KnownBug(
        ("Resize",),
        lambda op: op.attrs.get("keep_aspect_ratio_policy", "stretch") != "stretch",
        "ignores keep_aspect_ratio_policy in {}",
    ),
    KnownBug(("Resize",), may_copy_input, "skips {} if the scales leave the shape unchanged"),
    *COMMON_BUGS,
)
