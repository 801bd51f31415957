"""The short-time Fourier transform, vectorized over the frames."""

from __future__ import annotations

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from hal.descriptors import Array
from hal.ops.kernels.evaluator import register_kernel


@register_kernel("STFT")
def compute_stft(
    signal: Array,
    step: Array,
    window: Array | None = None,
    length: Array | None = None,
    *,
    onesided: int,
) -> Array:
    """PyTorch exports a real signal as [batch, samples], without the standard's last axis."""
    components = np.atleast_3d(signal).astype(np.float64)
    samples = (
        components[..., 0]
        if components.shape[-1] == 1
        else components[..., 0] + 1j * components[..., 1]
    )
    frame_size = samples.shape[1] if window is None else len(window)
    frame_size = frame_size if length is None else length.item()
    frames = sliding_window_view(samples, frame_size, axis=1)[:, :: step.item()]
    spectra = np.fft.fft(frames if window is None else frames * window.astype(np.float64))
    spectra = spectra[..., : frame_size // 2 + 1] if onesided else spectra
    return np.stack([spectra.real, spectra.imag], -1).astype(signal.dtype)
