"""Checks LiteRT's struct layouts, and that an interpreter's graph matches the delegate's file."""

from __future__ import annotations

import ctypes
import struct

import numpy as np

from hal.errors import ModelError, UnsupportedError
from hal.formats.tflite.records import ModelFile, Operator, Subgraph, TensorInfo
from hal.litert import abi

_ACTIVATION = "fused_activation_function"
_WINDOW = "padding stride_w stride_h"
_DILATIONS = "dilation_w_factor dilation_h_factor"
# The leading fields of each operator's options struct (`builtin_op_data.h`).
_OPTION_STRUCTS = {
    name: (struct.Struct(struct_format), fields.split())
    for names, struct_format, fields in (
        ("ADD SUB MUL DIV L2_NORMALIZATION RNN", "i", _ACTIVATION),
        (
            "AVERAGE_POOL_2D MAX_POOL_2D L2_POOL_2D",
            "6i",
            f"{_WINDOW} filter_width filter_height {_ACTIVATION}",
        ),
        ("BATCH_MATMUL", "??", "adj_x adj_y"),
        ("CONCATENATION", "ii", f"axis {_ACTIVATION}"),
        ("CONV_2D", "6i", f"{_WINDOW} {_ACTIVATION} {_DILATIONS}"),
        ("CUMSUM", "??", "exclusive reverse"),
        ("DEPTH_TO_SPACE SPACE_TO_DEPTH", "i", "block_size"),
        ("DEPTHWISE_CONV_2D", "7i", f"{_WINDOW} depth_multiplier {_ACTIVATION} {_DILATIONS}"),
        (
            "FULLY_CONNECTED",
            "ii??",
            f"{_ACTIVATION} weights_format keep_num_dims asymmetric_quantize_inputs",
        ),
        ("GATHER", "ii", "axis batch_dims"),
        ("GELU", "?", "approximate"),
        ("IF", "ii", "then_subgraph_index else_subgraph_index"),
        ("LEAKY_RELU", "f", "alpha"),
        ("LOCAL_RESPONSE_NORMALIZATION", "ifff", "radius bias alpha beta"),
        ("LSTM UNIDIRECTIONAL_SEQUENCE_LSTM", "iff", f"{_ACTIVATION} cell_clip proj_clip"),
        ("MEAN SUM REDUCE_MAX REDUCE_MIN REDUCE_PROD REDUCE_ANY REDUCE_ALL", "?", "keep_dims"),
        ("MIRROR_PAD", "i", "mode"),
        ("ONE_HOT", "i", "axis"),
        ("PACK", "ii", "values_count axis"),
        ("RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR", "??", "align_corners half_pixel_centers"),
        ("SOFTMAX", "f", "beta"),
        ("STRIDED_SLICE", "5i", "begin_mask end_mask ellipsis_mask new_axis_mask shrink_axis_mask"),
        ("TRANSPOSE_CONV", "4i", f"{_WINDOW} {_ACTIVATION}"),
        ("UNPACK", "ii", "num axis"),
        ("WHILE", "ii", "cond_subgraph_index body_subgraph_index"),
    )
    for name in names.split()
}
_ONE_BASED_OPTIONS = ("padding", "mode")
"""In memory, these enums are 1 higher than in the file, because 0 means "unknown"."""

LAYOUT_ERROR_MESSAGE = (
    "this LiteRT build has an unsupported struct layout. "
    "Install a release of ai-edge-litert from PyPI, or run the model with hal.compile"
)


def is_valid_context(address: int) -> bool:
    """Whether the function pointer fields of `abi.Context` at `address` point into one library."""
    words = (ctypes.c_size_t * 9).from_address(address)
    tensor_count, functions = words[0], [words[index] for index in (1, 4, 5, 6, 7, 8)]
    in_one_library = min(functions) > 0 and max(functions) - min(functions) < 1 << 30
    return bool(in_one_library and tensor_count < 1 << 31 and (words[2] or not tensor_count))


def check_tensor_layout(context: abi.Context) -> None:
    """Raise `UnsupportedError` if a tensor has implausible fields. No pointer in it is followed."""
    if not all(_is_valid_tensor(context.tensors[index]) for index in range(context.tensors_size)):
        raise UnsupportedError(LAYOUT_ERROR_MESSAGE)


def _is_valid_tensor(tensor: abi.Tensor) -> bool:
    enums = (tensor.type, tensor.allocation_type, tensor.quantization_type)
    pointers = (tensor.dims or 0, tensor.quantization or 0)
    return (
        all(0 <= value < 64 for value in enums)
        and all(not address or (address > 1 << 16 and address % 4 == 0) for address in pointers)
        and tensor.bytes < 1 << 44
        and (tensor.allocation_type != abi.READ_ONLY or pointers[0] > 0)
    )


def get_execution_plan(context: abi.Context) -> tuple[int, ...]:
    """Return the indices of the nodes that LiteRT would run."""
    plan = ctypes.c_void_p()
    if context.get_execution_plan(ctypes.addressof(context), ctypes.byref(plan)) != abi.OK:
        raise UnsupportedError("LiteRT's GetExecutionPlan failed")
    return abi.read_array(plan.value)


def find_subgraph(context: abi.Context, file: ModelFile) -> int:
    """Return the index of the subgraph in `context`, or raise a `ModelError` if none matches."""
    plan, mismatches = get_execution_plan(context), []
    for index, graph in enumerate(file.subgraphs):
        if (mismatch := _find_graph_mismatch(context, plan, graph)) is None:
            return index
        mismatches.append(mismatch)
    raise ModelError(
        f"the interpreter has a different model than {file.name}, for which the delegate was "
        f"created: {mismatches[0]}. Pass the same model to both"
    )


def _find_graph_mismatch(
    context: abi.Context, plan: tuple[int, ...], graph: Subgraph
) -> str | None:
    if context.tensors_size < len(graph.tensors):  # Kernels may add temporary tensors.
        return f"it has {context.tensors_size} tensors, not {len(graph.tensors)}"
    count = len(graph.operators)
    added_nodes = [_get_node(context, index)[0] for index in plan if index >= count]
    if not all(node.delegate for node in added_nodes) or (not added_nodes and len(plan) != count):
        return f"it has {len(plan)} operators, not {count}"
    for index, operator in enumerate(graph.operators):
        if field := _find_operator_mismatch(*_get_node(context, index), operator):
            return f"operator {index} differs in its {field}"
    for index, info in enumerate(graph.tensors):
        if field := _find_tensor_mismatch(context.tensors[index], info):
            return f"tensor {info.name!r} differs in its {field}"
    return None


def _get_node(context: abi.Context, index: int) -> tuple[abi.Node, abi.Registration]:
    node, registration = ctypes.c_void_p(), ctypes.c_void_p()
    context.get_node(ctypes.addressof(context), index, *map(ctypes.byref, (node, registration)))
    if not (node.value and registration.value):
        return abi.Node(), abi.Registration(builtin_code=-1)
    return abi.Node.from_address(node.value), abi.Registration.from_address(registration.value)


def _find_operator_mismatch(
    node: abi.Node, registration: abi.Registration, operator: Operator
) -> str | None:
    """Return the name of the first property in which `node` differs from `operator`, if any."""
    if registration.builtin_code != operator.code:
        return "type"
    inputs, outputs = abi.read_array(node.inputs), abi.read_array(node.outputs)
    if inputs != operator.inputs or outputs != operator.outputs:
        return "inputs or outputs"
    if operator.is_custom:
        if (registration.custom_name or b"").decode(errors="replace") != operator.type:
            return "type"
        options = ctypes.string_at(node.custom_data, node.custom_size) if node.custom_data else b""
        return None if options == operator.custom_options else "options"
    if operator.type in _OPTION_STRUCTS and node.builtin_data:
        layout, names = _OPTION_STRUCTS[operator.type]
        values = layout.unpack(ctypes.string_at(node.builtin_data, layout.size))
        for name, value in zip(names, values, strict=True):
            expected = operator.options[name] + (name in _ONE_BASED_OPTIONS)
            if name in operator.options and value != expected:
                return f"option {name}"
    return None


def _find_tensor_mismatch(tensor: abi.Tensor, info: TensorInfo) -> str | None:
    """Return the name of the first property in which `tensor` differs from `info`, if any."""
    dtype_name = abi.DTYPE_NAMES.get(tensor.type)
    if dtype_name and (info.dtype is None or info.dtype.name != dtype_name):
        return "type"
    if (tensor.name or b"").decode(errors="replace") != info.name:
        return "name"
    if info.quant:
        if tensor.quantization_type != abi.AFFINE:
            return "quantization"
        actual = abi.AffineQuantization.from_address(tensor.quantization)
        if not np.array_equal(abi.read_array(actual.scales, ctypes.c_float), info.quant.scales):
            return "quantization"
        if set(abi.read_array(actual.zero_points)) != set(info.quant.zero_points.tolist()):
            return "quantization"
    if info.data is None:
        return "content" if tensor.allocation_type == abi.READ_ONLY and tensor.bytes else None
    if tensor.allocation_type != abi.READ_ONLY or tensor.bytes != info.data.size:
        return "content"
    content = np.frombuffer((ctypes.c_char * tensor.bytes).from_address(tensor.data), np.uint8)
    if abi.read_array(tensor.dims) != info.shape:
        return "shape"
    return None if np.array_equal(content, info.data) else "content"
