"""Operator forms that ONNX Runtime accepts, and then fails on or computes incorrectly.

Both plugins decline them. The core then tries `hal_cpu.ort.rewrites`, and the function body.
"""

from collections import defaultdict
from collections.abc import Callable

from hal.plugin import Op, get_integer_range, is_float, read_window_axes
from hal_cpu.ort.resize import has_resize_kernel, may_copy_input, may_skip_axis

_Check = Callable[[Op], str | None]
_CHECKS: dict[str, list[_Check]] = defaultdict(list)

CONVOLUTION_TYPES = ("Conv", "ConvInteger", "QLinearConv")
POOL_TYPES = ("AveragePool", "LpPool", "MaxPool")


def find_known_bug(op: Op) -> str | None:
    """Return a description of the bug that `op` would trigger, if there is one."""
    for check in () if op.domain else _CHECKS.get(op.type, ()):
        if description := check(op):
            return f"ONNX Runtime {description}"
    return None


def _register_check(*op_types: str) -> Callable[[_Check], _Check]:
    def register_check(check: _Check) -> _Check:
        for op_type in op_types:
            _CHECKS[op_type].append(check)
        return check

    return register_check


def is_dilated(op: Op) -> bool:
    """Return whether any dilation of `op` is greater than 1."""
    return any(step != 1 for step in op.attrs.get("dilations", ()))


@_register_check(*CONVOLUTION_TYPES, *POOL_TYPES)
def _check_same_padding(op: Op) -> str | None:
    if not op.attrs["auto_pad"].startswith("SAME"):
        return None
    if is_dilated(op):
        return f"cannot pad a dilated {op.type} to the SAME size"
    kernel_strides = zip(
        op.attrs.get("kernel_shape", ()), op.attrs.get("strides", ()), strict=False
    )
    if op.type in POOL_TYPES and any(size < stride for size, stride in kernel_strides):
        return f"computes negative SAME padding for {op.type} if the stride exceeds the kernel size"
    return None


@_register_check(*POOL_TYPES)
def _check_padding_size(op: Op) -> str | None:
    pairs = zip(op.attrs.get("pads", ()), op.attrs["kernel_shape"] * 2, strict=False)
    is_too_wide = any(pad >= size for pad, size in pairs)
    return f"needs the padding of {op.type} to be smaller than its kernel" if is_too_wide else None


@_register_check(*POOL_TYPES)
def _check_ceil_mode_shape(op: Op) -> str | None:
    """Decline a pool with `ceil_mode` whose inferred output shape is too large.

    Kernels drop a last window that starts in the padding, but shape inference counts it.
    """
    if op.opset >= 22 or not op.attrs.get("ceil_mode") or op.attrs["auto_pad"].startswith("SAME"):
        return None
    is_miscounted = any(
        axis.count_windows(size, round_up=True) > axis.compute_output_size(size, ceil_mode=True)
        for size, axis in zip(
            (op.inputs[0].shape or ())[2:], read_window_axes(op.attrs), strict=False
        )
        if isinstance(size, int)
    )
    return f"infers too large an output for {op.type} with ceil_mode" if is_miscounted else None


@_register_check("AveragePool")
def _check_average_pool(op: Op) -> str | None:
    counts_overhang = op.attrs.get("ceil_mode") and op.attrs["count_include_pad"]
    if counts_overhang and is_dilated(op):
        return "miscounts a dilated AveragePool with ceil_mode and count_include_pad"
    if op.quantized and (counts_overhang or "dilations" in op.attrs):
        return "has no quantized AveragePool for dilations, or ceil_mode with count_include_pad"
    return None


@_register_check("ConvInteger")
def _check_weight_zero_point(op: Op) -> str | None:
    zero_point = op.input(3)
    is_per_tensor = zero_point is None or zero_point.shape in ((), (1,))
    return None if is_per_tensor else "supports only one zero point for the weights of ConvInteger"


@_register_check("GRU", "LSTM", "RNN")
def _check_recurrent_layer(op: Op) -> str | None:
    if op.inputs[0].dtype == "float64":
        return f"has no {op.type} in float64"
    if 0 in (op.inputs[1].shape or ()):  # `guard_empty_inputs` would skip the layer
        return f"cannot run {op.type} on an input without features"
    if "hidden_size" not in op.attrs:
        return f"needs the hidden_size of {op.type}"
    return f"has no {op.type} with layout=1" if op.attrs.get("layout") else None


@_register_check(*POOL_TYPES, "GlobalAveragePool", "GlobalLpPool", "GlobalMaxPool")
def _check_pool_rank(op: Op) -> str | None:
    shape = op.inputs[0].shape
    return None if shape is None or 3 <= len(shape) <= 5 else "pools over one to three axes only"


@_register_check("GridSample")
def _check_grid_sample(op: Op) -> str | None:
    is_cubic_3d = op.attrs["mode"] == "cubic" and len(op.inputs[0].shape or ()) > 4
    return "has a cubic GridSample only for images" if is_cubic_3d else None


@_register_check("Cast")
def _check_cast_saturate(op: Op) -> str | None:
    is_redundant = op.attrs.get("saturate") == 0 and "float8" not in str(op.outputs[0].dtype)
    return "accepts saturate=0 only in a Cast to float8" if is_redundant else None


@_register_check("Cast")
def _check_sub_byte_cast(op: Op) -> str | None:
    source, target = op.inputs[0].dtype, op.outputs[0].dtype
    bounds = target is not None and get_integer_range(target)
    if bounds and bounds[1] < 127 and source is not None and is_float(source):
        return f"wraps floats around when it casts them to {target}, where onnx saturates"
    return None


@_register_check("Attention")
def _check_attention(op: Op) -> str | None:
    if (
        op.attrs["is_causal"]
        and len(op.outputs) > 3
        and op.attrs["qk_matmul_output_mode"] in (1, 2)
    ):
        return "writes the lowest float instead of -inf in Attention's qk_matmul_output"
    mask, key_shape = op.input(3), op.inputs[1].shape
    if mask and op.input(6) and not (mask.shape and key_shape and mask.shape[-1] == key_shape[-2]):
        return "does not pad an attn_mask that is shorter than the keys"
    return None


@_register_check("RotaryEmbedding")
def _check_rotary_cache_batch(op: Op) -> str | None:
    """Decline a RotaryEmbedding whose caches need broadcasting over the batch.

    PyTorch exports cosine and sine caches with a batch size of 1.
    """
    batch, cache_batch = ((operand.shape or [None])[0] for operand in op.inputs[:2])
    needs_broadcast = op.input(3) is None and cache_batch == 1 and batch != 1
    return (
        "does not broadcast the caches of RotaryEmbedding over a batch" if needs_broadcast else None
    )


@_register_check("LRN")
def _check_lrn(op: Op) -> str | None:
    if op.attrs["size"] % 2 and len(op.inputs[0].shape or "NCHW") == 4:
        return None
    return "runs LRN only on images, with an odd size"


@_register_check("MaxUnpool")
def _check_unpool_rank(op: Op) -> str | None:
    return "unpools at most three axes" if len(op.attrs["kernel_shape"]) > 3 else None


@_register_check("Pad")
def _check_pad_axes(op: Op) -> str | None:
    axes = op.input(3)
    is_int32 = axes and axes.is_constant and axes.dtype != "int64"
    return "reads constant axes of Pad only as int64" if is_int32 else None


@_register_check("ReduceMax", "ReduceMin")
def _check_empty_boolean_reduction(op: Op) -> str | None:
    is_empty = op.inputs[0].dtype == "bool" and 0 in (op.inputs[0].shape or ())
    return f"has no {op.type} of an empty set of booleans" if is_empty else None


@_register_check("Resize")
def _check_resize(op: Op) -> str | None:
    mode, antialias = op.attrs["mode"], op.attrs.get("antialias")
    if antialias and mode == "nearest":
        return "has no nearest Resize with antialias"
    if op.attrs.get("exclude_outside") and mode != "cubic" and not antialias:
        return f"has no {mode} Resize with exclude_outside"
    if may_skip_axis(op):
        return "ignores the roi or scale of a Resize axis whose size does not change"
    return None if has_resize_kernel(op) else f"has no {mode} Resize along these axes"


@_register_check("Upsample")
def _check_upsample_scales(op: Op) -> str | None:
    """Decline an Upsample with a `scales` attribute that the kernel would ignore.

    `guard_equal_size_resizes` handles scales that are an input.
    """
    is_copied = "scales" in op.attrs and may_copy_input(op)
    return "ignores the scales of an Upsample whose shape does not change" if is_copied else None


@_register_check("ScatterElements", "ScatterND")
def _check_scatter_reduction(op: Op) -> str | None:
    dtype, reduction = op.inputs[0].dtype, op.attrs.get("reduction")
    unsupported_reductions = {"float16": ("add", "mul"), "bool": ("max", "min")}.get(str(dtype), ())
    return (
        f"cannot scatter {dtype} with the reduction {reduction}"
        if reduction in unsupported_reductions
        else None
    )
