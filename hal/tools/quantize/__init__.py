"""`hal.quantize`: per-channel 8-bit quantization, calibrated on sample inputs."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import cached_property
from typing import Any

from hal.errors import HalWarning
from hal.formats.loading import ModelInput, load
from hal.graph.model import Model
from hal.options import validate_settings
from hal.tools.quantize.options import QuantizeOptions
from hal.tools.quantize.qdq import import_ort_quantization
from hal.tools.quantize.quantizer import Quantizer
from hal.tools.quantize.report import Report

__all__ = ["QuantizeOptions", "QuantizedModel", "Report", "quantize"]

_WARNING_ERROR_THRESHOLD = 0.25


class QuantizedModel(Model):
    """The `Model` that `hal.quantize` returns."""

    error: float
    """The largest relative error of any output against the float model, on the samples."""
    _build_report: Callable[[], Report]

    @cached_property
    def report(self) -> Report:
        """Output errors, layer sensitivities and float nodes. The first access runs the model."""
        report = self._build_report()
        del self._build_report  # releases the float weights and the retained samples
        return report


def quantize(model: ModelInput, samples: Any, **options: Any) -> QuantizedModel:
    """Quantize a float32 model to 8 bits, keeping its inputs and outputs.

    `model` is anything that `load` accepts. `samples` are representative inputs: an array or dict
    of arrays with samples along the first axis, an iterable of those or of file paths, or a
    directory of .npz, .npy, .json or image files. `options` are the fields of `QuantizeOptions`:
    with `max_error=0.05`, the most sensitive layers stay in float until the error is at most 5%.
    """
    settings = validate_settings(QuantizeOptions, options, "option")
    import_ort_quantization()  # fail before calibration if ONNX Runtime is missing
    quantizer = Quantizer(load(model), samples, settings)
    source, variant = quantizer.model, quantizer.default_variant
    if settings.max_error is not None and variant.error > settings.max_error:
        variant = quantizer.find_variant_within(settings.max_error)
    elif settings.max_error is None and variant.error > _WARNING_ERROR_THRESHOLD:
        warnings.warn(
            f"quantization changes the results of {source.name} by {variant.error:.0%}. Check "
            "that the samples are preprocessed as in training, or set a maximum error "
            "(max_error), which leaves the sensitive layers in float",
            HalWarning,
            stacklevel=2,
        )
    result = QuantizedModel(source.name, Model.from_ir(variant.model).interface, variant.model)
    result.source_files = dict.fromkeys(source.source_files)  # `save` must not overwrite them
    result.error = variant.error
    result._build_report = lambda: quantizer.build_report(variant)
    return result
