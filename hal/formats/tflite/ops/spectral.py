"""The Fourier transform of audio front ends, and the operators that read its complex result."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from onnx_ir import Value

from hal.errors import DeclineError
from hal.formats.tflite.context import OperatorContext, register_converter
from hal.formats.tflite.tensors import Tensor


@register_converter("RFFT2D")
def _convert_rfft2d(op: OperatorContext) -> None:
    emit, (height, width), rank = op.emit, op.get_int_list(1, "FFT length"), op[0].rank
    if rank < 2 or min(height, width) < 1:
        raise ValueError(f"FFT length {height} x {width} is invalid for an input of rank {rank}")
    x = emit("Slice", op.get_raw(0), [0, 0], [height, width], [-2, -1])
    padding = emit("Sub", [height, width], emit.get_dims(x, -2))
    x = emit("Unsqueeze", emit("Pad", x, emit.make_vector(*[0] * (2 * rank - 2), padding)), [-1])
    x = emit("DFT", x, None, np.array(rank - 1), onesided=1)
    if height > 1:
        x = emit("DFT", x, None, np.array(rank - 2))
    info = replace(op.outputs[0], dtype=np.dtype(np.float32))
    real, imag = (Tensor.from_value(info, emit("Gather", x, np.array(i), axis=-1)) for i in (0, 1))
    op.results[0] = Tensor(op.outputs[0], complex_parts=(real, imag))


def _get_complex_part(op: OperatorContext, index: int) -> Value:
    """Return the real (`index` 0) or the imaginary (`index` 1) part of input 0."""
    if (parts := op[0].complex_parts) is None:
        raise DeclineError("its complex input does not come from RFFT2D or CAST")
    return parts[index].get_value(op.emit)


@register_converter("REAL", "IMAG")
def _convert_real_imag(op: OperatorContext) -> None:
    op.set_output(_get_complex_part(op, op.type == "IMAG"))


@register_converter("COMPLEX_ABS")
def _convert_complex_abs(op: OperatorContext) -> None:
    emit, parts = op.emit, [_get_complex_part(op, index) for index in (0, 1)]
    op.set_output(emit("Sqrt", emit("Add", *(emit("Mul", part, part) for part in parts))))
