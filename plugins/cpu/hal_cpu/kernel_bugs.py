"""Bugs of ONNX Runtime's CPU kernels that other providers do not share, and that no pass avoids.

The `cpu` backend declines these forms. The core then tries a rewrite from `hal_cpu.ort.rewrites`.
"""

from collections.abc import Callable

from hal.plugin import Op
from hal_cpu.ort.tree_classifier import ML_DOMAIN, find_classifier_bug
from hal_cpu.passes.empty_products import (
    INTEGER_PRODUCTS,
    MIN_PADDING_OPSET,
    may_have_empty_reduction,
)
from hal_cpu.passes.int64_arithmetic import get_product_lengths, may_round_int64
from hal_cpu.passes.old_releases import has_large_int64_input, is_old_release


def find_kernel_bug(op: Op) -> str | None:
    """Return a description of the CPU kernel bug that `op` would trigger, if there is one."""
    if (op.domain, op.type) == (ML_DOMAIN, "TreeEnsembleClassifier"):
        bug = find_classifier_bug(op)
    elif (op.domain, op.type) == ("com.microsoft", "MultiHeadAttention"):
        bug = None if op.input(2) else "has no CPU kernel for MultiHeadAttention with packed inputs"
    else:
        tables = [] if op.domain else [_CHECKS, _OLD_RELEASE_CHECKS if is_old_release() else {}]
        bug = next(filter(None, (table[op.type](op) for table in tables if op.type in table)), None)
    return bug and f"ONNX Runtime {bug}"


def _check_int64_reduction(op: Op) -> str | None:
    if not may_round_int64(op.node) or (
        op.type == "ReduceProd" and get_product_lengths(op.node) is not None
    ):
        return None
    return f"rounds this int64 {op.type} to float64"


def _check_int64_einsum(op: Op) -> str | None:
    """Decline an int64 Einsum that sums a label of only one operand.

    That sum runs on the ReduceSum kernel, which rounds to float64.
    """
    left, arrow, result = op.attrs["equation"].replace(" ", "").partition("->")
    terms = left.split(",")
    output_labels = (
        set(result) if arrow else {".", *(label for label in left if left.count(label) == 1)}
    )
    has_unary_sum = any(
        sum(label in term for term in terms) == 1 for label in set(left) - output_labels
    )
    is_rounded = has_unary_sum and op.inputs[0].dtype == "int64"
    return "rounds the sums of this int64 Einsum to float64" if is_rounded else None


def _check_empty_product(op: Op) -> str | None:
    if op.opset < MIN_PADDING_OPSET and may_have_empty_reduction(op.node):
        return f"leaves the output of {op.type} unwritten if its inner dimension is 0"
    return None


def _check_average_pool(op: Op) -> str | None:
    is_padded = any(op.attrs.get("pads", ())) or op.attrs["auto_pad"].startswith("SAME")
    is_wrong = op.opset >= 19 and op.attrs["count_include_pad"] and is_padded
    return "does not count the end padding of AveragePool" if is_wrong else None


def _check_attention(op: Op) -> str | None:
    """Decline an Attention that has `attn_mask` or `nonpad_kv_seqlen`.

    The kernel applies softcap after the mask, and mishandles rows whose keys are all masked.
    """
    is_masked = op.input(3) or op.input(6)
    return "computes a wrong Attention with attn_mask or nonpad_kv_seqlen" if is_masked else None


def _check_dequantized_type(op: Op) -> str | None:
    differs = op.attrs.get("output_dtype") and op.outputs[0].dtype != op.inputs[1].dtype
    return "dequantizes only to the type of the scale" if differs else None


def _check_reducing_einsum(op: Op) -> str | None:
    term, _, result = op.attrs["equation"].replace(" ", "").partition("->")
    output_labels = "".join(label for label in term if label in result)
    is_wrong = len(op.inputs) == 1 and len(output_labels) < len(term) and output_labels != result
    return "fails on an Einsum that sums and transposes one operand" if is_wrong else None


def _check_int64_comparison(op: Op) -> str | None:
    return f"misorders int64 values in {op.type}" if has_large_int64_input(op.node) else None


def _check_int64_remainder(op: Op) -> str | None:
    is_rounded = op.attrs["fmod"] and op.inputs[0].dtype in ("int64", "uint64")
    return "rounds a 64-bit Mod with fmod=1 to float64" if is_rounded else None


def _check_resize_axes(op: Op) -> str | None:
    is_unresolved = op.inputs[0].shape is None and min(op.attrs.get("axes") or [0]) < 0
    return "crashes on the negative axes of Resize" if is_unresolved else None


def _check_scan_length(op: Op) -> str | None:
    scanned = op.inputs[-op.attrs["num_scan_inputs"] :]
    axes = op.attrs.get("scan_input_axes") or [0] * len(scanned)
    lengths = (x.shape[axis] for x, axis in zip(scanned, axes, strict=True) if x.shape)
    has_steps = any(isinstance(length, int) and length for length in lengths)
    return None if has_steps else "leaves the final state unwritten if Scan has no iterations"


def _check_sequence_lengths(op: Op) -> str | None:
    lengths = op.inputs[1].constant
    is_correct = lengths is not None and lengths.all()
    return None if is_correct else "leaves a sequence of length 0 unwritten in ReverseSequence"


def _check_locale(op: Op) -> str | None:
    return None if "locale" in op.attrs else "needs the en_US.UTF-8 locale to run StringNormalizer"


def _check_inverse_dft(op: Op) -> str | None:
    return "has no one-sided inverse DFT" if op.attrs["inverse"] and op.attrs["onesided"] else None


def _check_complex_stft(op: Op) -> str | None:
    shape = op.inputs[0].shape
    is_real = op.attrs["onesided"] or (shape and (len(shape) == 2 or shape[-1] == 1))
    return None if is_real else "computes a wrong STFT of a complex signal"


_CHECKS: dict[str, Callable[[Op], str | None]] = {
    **dict.fromkeys(INTEGER_PRODUCTS, _check_empty_product),
    **dict.fromkeys(("ReduceMean", "ReduceProd"), _check_int64_reduction),
    "Einsum": _check_int64_einsum,
}
_OLD_RELEASE_CHECKS: dict[str, Callable[[Op], str | None]] = {
    **dict.fromkeys(("ReduceMax", "ReduceMin", "Sign"), _check_int64_comparison),
    "Attention": _check_attention,
    "AveragePool": _check_average_pool,
    "DFT": _check_inverse_dft,
    "DequantizeLinear": _check_dequantized_type,
    "Einsum": _check_reducing_einsum,
    "Mod": _check_int64_remainder,
    "Resize": _check_resize_axes,
    "ReverseSequence": _check_sequence_lengths,
    "STFT": _check_complex_stft,
    "Scan": _check_scan_length,
    "StringNormalizer": _check_locale,
}
