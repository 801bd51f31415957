"""The vendor SDK. Names that only compilation needs are imported on first use."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from hal.descriptors import (
    Array,
    QuantParams,
    TensorDesc,
    get_dtype_name,
    get_integer_range,
    is_float,
)
from hal.errors import DeclineError
from hal.fork import create_fork_safe_lock, leak_object, register_fork_handler
from hal.ops.sizes import (
    Size,
    SizeExpression,
    ceil_divide,
    compile_sizes,
    compute_lower_bound,
    create_symbol,
    divide_exactly,
    floor_divide,
    get_symbols,
    max_size,
    min_size,
    parse_size,
    substitute_symbols,
)
from hal.options import Options
from hal.plugin.backend import Backend, StaticShapesReason, Status
from hal.plugin.compiler import Artifact, CompileContext, Compiler, TuningStore
from hal.plugin.device import Capabilities, Device, NoDeviceError
from hal.plugin.executor import Executor, ExecutorProfile, NodeTime, RunContext
from hal.plugin.hookspecs import HAL_API, hookimpl
from hal.plugin.tensor import HostTensor, Tensor

if TYPE_CHECKING:
    from hal.graph.builder import GraphBuilder
    from hal.graph.mapper import Mapper
    from hal.graph.passes.base import graph_pass, run_passes
    from hal.graph.passes.recognition.recognizer import recognize_operators
    from hal.graph.schemas import get_schema, iter_typed_parameters
    from hal.graph.serialization import serialize_without_weights, to_raw_bytes
    from hal.graph.traversal import iter_nodes
    from hal.graph.value_info import get_constant
    from hal.graph.view import Graph, Op, Operand
    from hal.ops.resize import compute_nearest_indices, compute_source_coordinates
    from hal.ops.window import (
        WindowAxis,
        create_window_attributes,
        read_window_axes,
        resolve_transposed_window_axes,
        resolve_window_axes,
    )

_LAZY = {
    "Graph": "hal.graph.view",
    "Op": "hal.graph.view",
    "Operand": "hal.graph.view",
    "Mapper": "hal.graph.mapper",
    "iter_nodes": "hal.graph.traversal",
    "get_constant": "hal.graph.value_info",
    "to_raw_bytes": "hal.graph.serialization",
    "serialize_without_weights": "hal.graph.serialization",
    "get_schema": "hal.graph.schemas",
    "iter_typed_parameters": "hal.graph.schemas",
    "GraphBuilder": "hal.graph.builder",
    "graph_pass": "hal.graph.passes.base",
    "recognize_operators": "hal.graph.passes.recognition.recognizer",
    "run_passes": "hal.graph.passes.base",
    "compute_nearest_indices": "hal.ops.resize",
    "compute_source_coordinates": "hal.ops.resize",
    "WindowAxis": "hal.ops.window",
    "create_window_attributes": "hal.ops.window",
    "read_window_axes": "hal.ops.window",
    "resolve_transposed_window_axes": "hal.ops.window",
    "resolve_window_axes": "hal.ops.window",
}

__all__ = [
    "HAL_API",
    "Array",
    "Artifact",
    "Backend",
    "Capabilities",
    "CompileContext",
    "Compiler",
    "DeclineError",
    "Device",
    "Executor",
    "ExecutorProfile",
    "Graph",
    "GraphBuilder",
    "HostTensor",
    "Mapper",
    "NoDeviceError",
    "NodeTime",
    "Op",
    "Operand",
    "Options",
    "QuantParams",
    "RunContext",
    "Size",
    "SizeExpression",
    "StaticShapesReason",
    "Status",
    "Tensor",
    "TensorDesc",
    "TuningStore",
    "WindowAxis",
    "ceil_divide",
    "compile_sizes",
    "compute_lower_bound",
    "compute_nearest_indices",
    "compute_source_coordinates",
    "create_fork_safe_lock",
    "create_symbol",
    "create_window_attributes",
    "divide_exactly",
    "floor_divide",
    "get_constant",
    "get_dtype_name",
    "get_integer_range",
    "get_schema",
    "get_symbols",
    "graph_pass",
    "hookimpl",
    "is_float",
    "iter_nodes",
    "iter_typed_parameters",
    "leak_object",
    "max_size",
    "min_size",
    "parse_size",
    "read_window_axes",
    "recognize_operators",
    "register_fork_handler",
    "resolve_transposed_window_axes",
    "resolve_window_axes",
    "run_passes",
    "serialize_without_weights",
    "substitute_symbols",
    "to_raw_bytes",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_LAZY[name]), name)
