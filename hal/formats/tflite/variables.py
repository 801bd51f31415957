"""Converts a model's variables into values that flow through a stateless graph."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace

import numpy as np
from onnx_ir import Value

from hal.errors import DeclineError
from hal.formats.tflite.emitter import Emitter, get_dtype, get_shape
from hal.formats.tflite.records import TensorInfo
from hal.formats.tflite.tensors import Tensor, emit_dequantize, emit_quantize, get_quantization


class Variables:
    """The current value of each variable in one graph. A branch inherits those of `outer`.

    A key is the name of a resource variable, or the `TensorInfo` of a recurrent layer's state.
    """

    def __init__(self, emit: Emitter, outer: Variables | None = None) -> None:
        self.emit = emit
        self.outer = outer
        self.current: dict[Hashable, Tensor] = {}
        self.assigned: dict[Hashable, TensorInfo] = {}

    def read_variable(self, key: Hashable, info: TensorInfo) -> Tensor:
        """Return a variable's value. On its first use, `info` supplies its type and shape."""
        if key not in self.current:
            self.current[key] = self._import_variable(key, info)
        return self.current[key]

    def assign_variable(self, key: Hashable, tensor: Tensor) -> None:
        """Set a variable's value."""
        self.current[key] = tensor
        self.assigned[key] = tensor.info

    def _import_variable(self, key: Hashable, info: TensorInfo) -> Tensor:
        """Return the value that a variable has on entry to this graph."""
        if self.outer is None:
            raise DeclineError("it reads an uninitialized variable")
        tensor = self.outer.read_variable(key, info)
        return tensor.create_alias(tensor.info)


class LoopVariables(Variables):
    """The variables of a loop body, where each one that is used becomes a loop-carried value."""

    def __init__(self, emit: Emitter, outer: Variables) -> None:
        super().__init__(emit, outer)
        self.entry_values: dict[Hashable, Value] = {}
        """The value of each loop-carried variable before the loop."""

    def assign_variable(self, key: Hashable, tensor: Tensor) -> None:
        self.read_variable(key, tensor.info)
        super().assign_variable(key, tensor)

    def _import_variable(self, key: Hashable, info: TensorInfo) -> Tensor:
        assert self.outer is not None
        tensor = self.outer.read_variable(key, info)
        value = self.entry_values[key] = tensor.get_value(self.outer.emit)
        body_input = self.emit.add_input("variable", get_dtype(value), get_shape(value))
        return Tensor.from_value(tensor.info, body_input)


class ModelVariables(Variables):
    """The variables of the main graph: each is a state input and output that starts at zero."""

    def __init__(self, emit: Emitter, is_delegated: bool) -> None:
        super().__init__(emit)
        self.is_delegated = is_delegated
        """Whether LiteRT owns all state, so that no state inputs may be added."""
        self.initial: dict[Hashable, Tensor] = {}
        """The values that the CALL_ONCE subgraph assigns."""
        self._state_inputs: dict[Hashable, Value] = {}
        self._started_flag: Value | None = None

    def add_state_outputs(self) -> dict[str, str]:
        """Add the state outputs to the graph, and return {output name: input name}."""
        emit, pairs = self.emit, []
        for key, state_input in self._state_inputs.items():
            tensor = self.current[key]
            value = tensor.get_value(emit)
            if tensor.quant:
                value = emit_dequantize(emit, value, tensor.quant)
            pairs.append((value, state_input))
        if self._started_flag is not None:
            pairs.append((emit("Or", self._started_flag, True), self._started_flag))
        return {emit.add_output(new).name or "": old.name or "" for new, old in pairs}

    def _import_variable(self, key: Hashable, info: TensorInfo) -> Tensor:
        if self.is_delegated:
            raise DeclineError("it uses state that LiteRT owns")
        emit, initial, shape = self.emit, self.initial.get(key), info.shape
        if initial is not None:
            info = replace(initial.info, quant=initial.info.quant or info.quant)
            shape = tuple(size or 0 for size in initial.shape)
        if info.dtype is None:
            raise DeclineError("it stores a resource handle or a tensor list in a variable")
        # Quantized state is stored dequantized, so that the initial 0 becomes the zero point.
        quant = get_quantization(info)
        state_dtype = np.dtype(np.float32) if quant else info.dtype
        name = info.name if isinstance(key, TensorInfo) else str(key)
        value = self._state_inputs[key] = emit.add_input(f"state/{name}", state_dtype, shape)
        if initial is not None:
            initial_value = initial.get_value(emit)
            if quant or initial.constant is None or initial.constant.any():
                if self._started_flag is None:
                    self._started_flag = emit.add_input("state/started", np.dtype(bool), ())
                if quant:
                    initial_value = emit_dequantize(emit, initial_value, quant)
                value = emit.select(self._started_flag, value, initial_value)
        return Tensor.from_value(info, emit_quantize(emit, value, info) if quant else value)
