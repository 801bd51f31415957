"""DFT and STFT, as products with a constant matrix. That suits the short frames of speech."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from hal.codegen.builder import Builder
from hal.codegen.expressions import FLOAT
from hal.codegen.ops.elementwise import cast_tensor
from hal.codegen.ops.linear import compute_matmul
from hal.codegen.ops.node import Node, register_lowering
from hal.codegen.symbolic import Shape, require_static
from hal.codegen.views import View
from hal.plugin import Array, DeclineError

_MAX_LENGTH = 2048


def _apply_transform(
    builder: Builder, x: View, shape: Shape, transform: Callable[[Array], Array]
) -> View:
    """Apply a linear numpy `transform` to `x`, which is [..., point, (real, imaginary)]."""
    sizes = require_static((*x.shape[-2:], *shape[-2:]), "the length of a Fourier transform")
    length, input_parts, bin_count, output_parts = sizes
    if max(length, bin_count) > _MAX_LENGTH:
        raise DeclineError(f"a Fourier transform can have at most {_MAX_LENGTH} points")

    def compute_matrix() -> Array:
        basis = np.kron(np.eye(length), np.array([[1], [1j]])[:input_parts])
        spectra = transform(basis)[:, :bin_count]
        return np.stack([spectra.real, spectra.imag][:output_parts], -1).astype(FLOAT)

    left = builder.reshape(x, (*x.shape[:-2], length * input_parts))
    right = View.from_function(
        FLOAT, (length * input_parts, bin_count * output_parts), compute_matrix
    )
    return builder.reshape(compute_matmul(builder, left, right), shape)


@register_lowering("DFT")
def _lower_dft(builder: Builder, node: Node) -> View:
    axis = int(np.ravel(node.get_constant("axis", 2, -2))[0]) % node.x.rank
    shape = builder.allocate(node.dtype, node.shape).move_axis(axis, -2).shape
    (length,) = node.get_constant("dft_length", 1, [None])
    inverse = np.fft.irfft if node.attrs["onesided"] else np.fft.ifft
    transform = inverse if node.attrs["inverse"] else np.fft.fft
    x = node.x.move_axis(axis, -2)
    result = _apply_transform(builder, x, shape, lambda basis: transform(basis, length))
    return cast_tensor(builder, result, node.dtype).move_axis(-2, axis)


@register_lowering("STFT")
def _lower_stft(builder: Builder, node: Node) -> View:
    x, window = node.x if node.x.rank == 3 else node.x.insert_axis(2), node.get_input(2)
    (step,) = node.get_constant("frame_step", 1)
    (length,) = node.get_constant("frame_length", 3, [window.count if window else x.shape[1]])
    if window and not window.is_constant:
        raise DeclineError("STFT needs its input 'window' to be constant")
    shape = (*node.shape[:2], length, x.shape[2])
    frames = View(x.buffer, shape, (x.strides[0], step * x.strides[1], *x.strides[1:]), x.offset)
    weights = window.to_array() if window else 1
    result = _apply_transform(
        builder, frames, node.shape, lambda basis: np.fft.fft(basis * weights)
    )
    return cast_tensor(builder, result, node.dtype)
