"""Validates and converts the inputs that an application passes to a model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hal.arrays import convert_input
from hal.descriptors import Array, TensorDesc
from hal.errors import InputError, format_choices, format_names

_ndarray = np.ndarray


class InputValidator:
    """Converts an application's inputs to the list that an engine takes, or raises `InputError`."""

    def __init__(self, descs: Sequence[TensorDesc]) -> None:
        self.descs = list(descs)
        self._by_name = {desc.name: desc for desc in descs}
        self._single_input_name = descs[0].name if len(descs) == 1 else None
        self._cached_signature: list[tuple[str, Any, tuple[int, ...] | None]] = [("", None, None)]
        """The name, dtype and shape of each input in the last valid call. A match skips checks."""

    def validate(self, inputs: Any) -> list[Any]:
        """Return `inputs` in the model's order. A single input needs no name."""
        if type(inputs) is not dict:
            inputs = self.to_dict(inputs)
        signature = self._cached_signature
        if len(inputs) == len(signature):
            values = []
            for name, dtype, shape in signature:
                value = inputs.get(name)
                if not (
                    type(value) is _ndarray
                    and value.dtype is dtype
                    and value.shape == shape
                    and value.flags.num & 0x101 == 0x101  # C-contiguous and aligned
                ):
                    break
                values.append(value)
            else:
                return values
        return self._convert_inputs(inputs)

    def to_dict(self, inputs: Any) -> dict[str, Any]:
        """Return `inputs` by name, without validating the values."""
        if type(inputs) is not _ndarray and isinstance(inputs, Mapping):
            return dict(inputs)
        if inputs is None and all(desc.optional for desc in self.descs):
            return {}
        if self._single_input_name is None:
            raise InputError(
                f"pass a dict of inputs by name, not a {type(inputs).__name__}: "
                f"the model takes {self._format_descs()}"
            )
        return {self._single_input_name: inputs}

    def check_names(self, inputs: Mapping[str, Any]) -> None:
        """Raise `InputError` for an unknown or missing name."""
        for name in inputs:
            if name not in self._by_name:
                raise InputError(
                    f"the model has no input {name!r}; {format_choices(name, self._by_name)}"
                )
        missing = [d for d in self.descs if d.name not in inputs and not d.optional]
        if missing:
            input_names = format_names(map(repr, inputs))
            raise InputError(
                f"missing input {self._format_descs(missing)}; got only: {input_names}"
            )

    def _convert_inputs(self, inputs: Mapping[str, Any]) -> list[Any]:
        self.check_names(inputs)
        try:
            values = [convert_input(inputs.get(desc.name), desc) for desc in self.descs]
        except InputError as error:
            raise InputError(f"input {error}") from error.__cause__
        get_dimension_sizes(self.descs, values)
        if all(type(value) is _ndarray and value.dtype.kind != "O" for value in values):
            pairs = zip(self.descs, values, strict=True)
            self._cached_signature = [
                (desc.name, value.dtype, value.shape) for desc, value in pairs
            ]
        return values

    def _format_descs(self, descs: Sequence[TensorDesc] | None = None) -> str:
        return format_names((f"{desc.name!r} ({desc})" for desc in descs or self.descs), 20)


def get_dimension_sizes(descs: Sequence[TensorDesc], values: Sequence[Any]) -> dict[str, int]:
    """Return the size of each named dimension. Inputs that share one must agree, as in ONNX."""
    sizes: dict[str, tuple[int, str]] = {}
    for desc, value in zip(descs, values, strict=True):
        if desc.shape is None or not isinstance(value, np.ndarray):
            continue
        for dim, size in zip(desc.shape, value.shape, strict=True):
            # Some exporters give every dynamic axis one name.
            if isinstance(dim, str) and desc.shape.count(dim) == 1:
                expected_size, other_name = sizes.setdefault(dim, (size, desc.name))
                if expected_size != size:
                    raise InputError(
                        f"input {desc.name!r} ({desc}) has {dim}={size}, but input {other_name!r} "
                        f"has {dim}={expected_size}. If they may differ, rename one with the "
                        "shapes option"
                    )
    return {dim: size for dim, (size, _) in sizes.items()}


def create_initial_state(desc: TensorDesc, sizes: Mapping[str, int]) -> Array:
    """Return zeros, quantized if `desc` is. A dynamic dimension that `sizes` lacks is empty."""
    shape = [dim if isinstance(dim, int) else sizes.get(dim or "", 0) for dim in desc.shape or ()]
    zeros = np.zeros(shape, desc.dtype)
    return desc.quant.quantize(zeros).astype(desc.dtype) if desc.quant else zeros
