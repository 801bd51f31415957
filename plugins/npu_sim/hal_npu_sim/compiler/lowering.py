"""State and helpers shared by the lowering rules. A helper raises `DeclineError` to decline."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from hal.plugin import Array, DeclineError, Op, Operand, get_dtype_name, is_float
from hal_npu_sim import commands as isa
from hal_npu_sim.commands import Layer, Shape
from hal_npu_sim.compiler.tasks import Access, Task
from hal_npu_sim.compiler.tensors import Tensor
from hal_npu_sim.fixed_point import Scale

FLOAT_REASON = "it computes in floating point, and the NPU in int8"


def require(condition: object, reason: str) -> None:
    """Raise `DeclineError` with `reason` unless `condition` is true."""
    if not condition:
        raise DeclineError(reason)


Rule = Callable[["Lowering", Op], None]
RULES: dict[str, Rule] = {}


def register_rule(*op_types: str) -> Callable[[Rule], Rule]:
    """Register a lowering rule for `op_types`. The rule raises `DeclineError` to decline."""

    def register_function(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(op_types, function))
        return function

    return register_function


class Quantization(NamedTuple):
    """The per-tensor quantization parameters of an activation."""

    scale: float
    zero_point: int
    dtype: np.dtype[Any]


def get_quantization(operand: Operand, *, allow_raw: bool = False) -> Quantization:
    """Return an 8-bit operand's quantization. `allow_raw` gives unquantized integers scale 1."""
    dtype, params = require_8_bit_dtype(operand), operand.quant
    if params is None:
        require(
            allow_raw, "its integers are not quantized: no DequantizeLinear provides their scale"
        )
        return Quantization(1.0, 0, dtype)
    distinct_count = len({*params.scales}) * len({*params.zero_points})
    require(distinct_count == 1, "only weights may have per-channel scales")
    return Quantization(params.scales[0], params.zero_points[0], dtype)


def get_io_quantization(op: Op, *, allow_raw: bool = False) -> list[Quantization]:
    """Return the quantization of the first input and of the first output of `op`."""
    return [get_quantization(x, allow_raw=allow_raw) for x in (op.inputs[0], op.outputs[0])]


def require_8_bit_dtype(operand: Operand) -> np.dtype[Any]:
    """Return the dtype of `operand`, which must be int8 or uint8."""
    dtype = operand.dtype
    if dtype is None or dtype.name not in ("int8", "uint8"):
        reason = f"the NPU computes in int8 and uint8, not {get_dtype_name(dtype)}"
        raise DeclineError(FLOAT_REASON if dtype is not None and is_float(dtype) else reason)
    return dtype


def get_static_shape(operand: Operand) -> Shape:
    shape = operand.desc.static_shape
    if shape is None or 0 in shape:
        raise DeclineError("the NPU needs non-empty tensors with static shapes")
    return shape


def get_parameter(op: Op, name: str, index: int) -> Any:
    """Return a list or number from constant input `index`, else attribute `name`, else None."""
    operand = op.input(index)
    if operand is None:
        return op.attrs.get(name)
    if operand.constant is None:
        raise DeclineError(f"its {name} must be constant")
    return (dequantize_constant(operand) if operand.quant else operand.constant).tolist()


def dequantize_constant(operand: Operand) -> Array:
    """Return the dequantized values of a constant, in float64."""
    values, params = operand.constant, operand.quant
    if values is None:
        raise DeclineError(f"its input {operand.name!r} must be constant")
    return np.asarray(params.dequantize(values) if params else values, np.float64)


def is_from_tflite(op: Op) -> bool:
    """Return whether `op` comes from TFLite, whose kernels round differently from ONNX."""
    return (op.source or "").startswith("tflite.")


def create_scale(factor: float) -> Scale:
    require(factor < 2**20, "its output's scale is too small relative to its input's")
    return Scale.from_float(factor)


def get_output_stage(op: Op, index: int = 0) -> isa.Output:
    """Return the zero point and clamp range of output `index`, under the fused activation."""
    output_quant = get_quantization(op.outputs[index], allow_raw=not op.quantized)
    return create_output_stage(op, output_quant, *(op.activation or (-math.inf, math.inf)))


def create_output_stage(op: Op, output_quant: Quantization, low: float, high: float) -> isa.Output:
    """Return the output stage that clamps results to the real range [low, high]."""
    with np.errstate(over="ignore"):
        scaled_limits = np.array([min(low, high), high], np.float32) / np.float32(
            output_quant.scale
        )
    rounded = round_half_away(scaled_limits) if is_from_tflite(op) else np.rint(scaled_limits)
    limits = np.iinfo(output_quant.dtype)
    return isa.Output(
        output_quant.zero_point,
        *map(int, np.clip(rounded + output_quant.zero_point, limits.min, limits.max)),
    )


def round_half_away(values: Array) -> Array:
    """Round to the nearest integer, with ties away from zero."""
    rounded: Array = np.trunc(values + np.copysign(0.5, values, dtype=np.float64))
    return rounded


class Lowering:
    """Collects the tasks of a graph."""

    def __init__(self) -> None:
        self.layers: list[Layer] = []
        self.tasks: list[Task] = []
        self._tensors: dict[str, Tensor] = {}
        self._layer = Layer("", "")
        self._is_layer_added = False

    def begin_layer(self, name: str, op_type: str) -> None:
        """Start a layer. It is added to `layers` with its first task."""
        self._layer, self._is_layer_added = Layer(name, op_type), False

    def get_tensor(self, operand: Operand) -> Tensor:
        """Return the tensor of `operand`. An undefined one is a constant or a host input."""
        if operand.name not in self._tensors:
            shape = get_static_shape(operand)
            if operand.constant is not None:
                self.define_tensor(operand, Tensor.from_constant(operand.constant))
            else:
                self.define_tensor(
                    operand, Tensor.allocate(shape, operand.dtype)
                ).buffer.is_host_visible = True
        return self._tensors[operand.name]

    def define_tensor(self, operand: Operand, tensor: Tensor) -> Tensor:
        require(
            tensor.shape == get_static_shape(operand),
            "its output's shape is inconsistent with its inputs",
        )
        self._tensors[operand.name] = tensor
        return tensor

    def create_tensor(self, operand: Operand, order: Sequence[int] | None = None) -> Tensor:
        """Create and define the tensor of an output, with its axes in memory in `order`."""
        return self.define_tensor(
            operand, Tensor.allocate(get_static_shape(operand), operand.dtype, order)
        )

    def add_task(
        self, operation: isa.Operation, reads: list[Access], output: Tensor, **loop_options: Any
    ) -> None:
        """Add a `Task` to the current layer."""
        if not self._is_layer_added:
            self.layers.append(self._layer)
            self._is_layer_added = True
        self.tasks.append(Task(len(self.layers) - 1, operation, reads, output, **loop_options))

    def copy_tensor(self, source: Tensor, target: Tensor) -> Tensor:
        """Add a DMA task that broadcasts `source` into `target`, and return `target`."""
        if target.array.size:
            axes = range(len(target.shape))
            self.add_task(isa.Dma(), [Access(source.broadcast(target.shape), *axes)], target)
        return target

    def reshape_tensor(self, tensor: Tensor, shape: Sequence[int]) -> Tensor:
        """Return `tensor` with `shape`: a view if the layout allows one, otherwise a copy."""
        if view := tensor.try_reshape(shape):
            return view
        if tensor.buffer.constant:
            return Tensor.from_constant(tensor.array.reshape(shape))
        return self.reshape_tensor(
            self.copy_tensor(tensor, Tensor.allocate(tensor.shape, tensor.dtype)), shape
        )

    def export_outputs(self, outputs: Sequence[Operand]) -> list[Tensor]:
        """Return the graph's outputs in DRAM. Those that no task reads need no extra copy."""
        read_buffers = {access.tensor.buffer for task in self.tasks for access in task.reads}
        results = []
        for operand in outputs:
            tensor = self.get_tensor(operand)
            buffer = tensor.buffer
            if (
                buffer in read_buffers
                or buffer.constant
                or buffer.is_host_visible
                or not tensor.array.flags.c_contiguous
            ):
                self.begin_layer(operand.name, "Output")
                tensor = self.copy_tensor(tensor, Tensor.allocate(tensor.shape, tensor.dtype))
            tensor.buffer.is_host_visible = True
            results.append(tensor)
        return results
