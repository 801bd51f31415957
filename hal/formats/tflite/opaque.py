"""Represents an unconverted operator as a node in a TFLite domain, which a plugin may claim."""

from __future__ import annotations

import struct
from contextlib import suppress
from typing import Any

import numpy as np
import onnx_ir as ir
from flatbuffers import flexbuffers

from hal.formats.tflite.budget import Budget
from hal.formats.tflite.context import OperatorContext, add_plan_note
from hal.formats.tflite.emitter import get_shape, set_type
from hal.formats.tflite.tensors import Tensor, emit_dequantize, emit_quantize, get_quantization

CUSTOM_DOMAIN = "tflite.custom"
BUILTIN_DOMAIN = "tflite"
_MAX_OPTION_COUNT = 256


def emit_opaque_node(op: OperatorContext, reason: str) -> None:
    """Emit one node for `op`, with its options as attributes and `reason` as its plan note."""
    emit, operator, session = op.emit, op.operator, op.scope.session
    options = parse_flex_options(operator.custom_options) if operator.is_custom else op.options
    attrs = {name: value for name, value in options.items() if value not in ((), [], None)}
    if operator.custom_options:
        attrs["custom_options"] = ir.tensor(np.frombuffer(operator.custom_options, np.uint8))
    inputs = []
    for tensor in op.inputs:
        value = tensor.get_value(emit) if tensor and tensor.values else None
        quant = tensor.quant if tensor else None
        inputs.append(emit_dequantize(emit, value, quant) if value and quant else value)
    domain = CUSTOM_DOMAIN if operator.is_custom else BUILTIN_DOMAIN
    outputs = emit.add_untyped(
        op.type, inputs, attrs, output_count=len(op.outputs) or 1, domain=domain
    )
    if reason:
        add_plan_note(outputs[0], reason)
    if not op.outputs:  # It has only side effects, so dead-code elimination must not remove it.
        session.side_effects.append(set_type(outputs[0], np.dtype(bool), ()))
    is_dynamic = session.is_resized or any(None in (get_shape(v) or ()) for v in inputs if v)
    for index, (info, value) in enumerate(zip(op.outputs, outputs, strict=False)):
        shape = session.merge_declared_shape(None, info) if is_dynamic else info.shape_signature
        if get_quantization(info):
            value = emit_quantize(emit, set_type(value, np.dtype(np.float32), shape), info)
        else:
            set_type(value, np.dtype(np.uint8) if info.dtype is None else info.dtype, shape)
        op.results[index] = Tensor.from_value(info, value)


def parse_flex_options(data: bytes) -> dict[str, Any]:
    """Return the numbers, strings and flat lists of a FlexBuffers map, or {} for other `data`."""
    options: dict[str, Any] = {}
    # Custom options may also be a C struct, and reading one as a map can fail at any point.
    with suppress(ValueError, TypeError, LookupError, OverflowError, struct.error):
        root = flexbuffers.GetRoot(data)
        if not root.IsMap or len(root.AsMap) > min(len(data), _MAX_OPTION_COUNT):
            return {}
        entries, budget = root.AsMap, Budget(4 * len(data), "its entries overlap")
        for key, item in zip(entries.Keys, entries.Values, strict=False):
            budget.consume(len(key.AsKeyBytes) + (len(item.AsStringBytes) if item.IsString else 0))
            if item.IsTypedVector or item.IsFixedTypedVector or (item.IsVector and not item.IsMap):
                vector = item.AsVector if item.IsVector else item.AsTypedVector
                if item.IsFixedTypedVector:
                    vector = item.AsFixedTypedVector
                budget.consume(len(vector))
                numbers = [_read_number(vector[index]) for index in range(len(vector))]
                if None not in numbers:
                    options[key.AsKey] = np.array(numbers).tolist()
            elif (value := item.AsString if item.IsString else _read_number(item)) is not None:
                options[key.AsKey] = value
        return options
    return {}


def _read_number(item: Any) -> float | None:
    if item.IsBool or item.IsInt:
        return int(np.int64(item.AsInt))
    return float(item.AsFloat) if item.IsFloat else None
