"""Determines which nodes ONNX Runtime's CPU provider supports, from its kernel registry."""

from __future__ import annotations

from collections import defaultdict
from functools import cache, lru_cache
from typing import Any

import onnx_ir as ir

from hal.plugin import Op, Options, get_schema, iter_nodes, iter_typed_parameters
from hal_cpu.kernel_bugs import find_kernel_bug
from hal_cpu.ort.known_bugs import find_known_bug
from hal_cpu.ort.session import create_session_options, native, open_session, ort

_ParameterTypes = tuple[tuple[str, str, str], ...]
_FOURIER_TRANSFORMS = (("", "DFT"), ("", "STFT"))
"""These are not in `ort.known_bugs`, because their rewrite needs float64, which providers lack."""


def get_unsupported_reason(op: Op) -> str | None:
    """Return the reason for declining `op`, or None if it is supported."""
    for node in iter_nodes(op.nodes):
        opset, is_nested = op.opsets[node.domain], node.graph is not op.node.graph
        reason = _check_kernel(node, opset)
        if reason and (is_nested or op.quantized) and _has_function_body(node, opset):
            reason = _check_with_session(node, opset)  # a session expands it, but the core does not
        if reason := reason or (_find_bug(Op(node, op.opsets)) if is_nested else None):
            return reason
    if (op.domain, op.type) in _FOURIER_TRANSFORMS and op.inputs[0].dtype == "float32":
        return f"ONNX Runtime computes low-magnitude bins inaccurately in a float32 {op.type}"
    return _find_bug(op)


def _find_bug(op: Op) -> str | None:
    return find_known_bug(op) or find_kernel_bug(op)


def _has_function_body(node: ir.Node, opset: int) -> bool:
    schema: Any = get_schema(node.domain, node.op_type, opset)
    return bool(schema and (schema.has_function or schema.has_context_dependent_function))


def _check_kernel(node: ir.Node, opset: int) -> str | None:
    if node.op_type == "Constant" and not node.domain:  # in a subgraph; it needs no kernel
        return None
    # StringNormalizer needs a locale, which this machine may lack.
    if not _can_list_kernels() or node.op_type == "StringNormalizer":
        return _check_with_session(node, opset)
    schema = get_schema(node.domain, node.op_type, opset)
    if schema is None:  # a contrib operator, or an unknown one
        name = f"{node.domain or 'ai.onnx'}.{node.op_type}"
        if not (kernels := _list_kernels().get((node.domain, node.op_type))):
            return f"ONNX Runtime has no operator {name}"
        first_version = min(kernel.version_range[0] for kernel in kernels)
        return (
            f"{name} starts in opset {first_version}, not {opset}"
            if opset < first_version
            else None
        )
    types = tuple(iter_typed_parameters(node, schema))
    return _check_kernel_types(node.domain, node.op_type, schema.since_version, types)


@cache
def _can_list_kernels() -> bool:
    """Return whether this build has only the CPU and Azure providers.

    Listing kernels initializes each built-in provider, which is slow and can crash.
    """
    return set(ort.get_available_providers()) <= {"CPUExecutionProvider", "AzureExecutionProvider"}


def _check_with_session(node: ir.Node, opset: int) -> str | None:
    """Return the error of creating a session on a copy of `node` without shapes, if any."""
    if any(attr.type is ir.AttributeType.GRAPH for attr in node.attributes.values()):
        return None  # every build runs control flow
    if any(value and value.type is None for value in node.inputs):
        return None
    inputs = [v and ir.Value(name=f"x{i}", type=v.type) for i, v in enumerate(node.inputs)]
    outputs = [ir.Value(name=v.name and f"y{i}") for i, v in enumerate(node.outputs)]
    node_copy = ir.Node(
        node.domain, node.op_type, inputs, node.attributes.values(), outputs=outputs
    )
    graph = ir.Graph(
        [value for value in inputs if value],
        [value for value in outputs if value.name],
        nodes=[node_copy],
        opset_imports={node.domain: opset},
        name="probe",
    )
    return _check_model_loads(ir.to_proto(ir.Model(graph, ir_version=10)).SerializeToString())


@lru_cache(maxsize=1024)
def _check_model_loads(model: bytes) -> str | None:
    try:
        open_session(model, create_session_options(Options(threads=1)), ["CPUExecutionProvider"])
    except Exception as error:
        return f"ONNX Runtime rejects the node: {error}"
    return None


@cache
def _list_kernels() -> dict[tuple[str, str], list[Any]]:
    kernels = defaultdict(list)
    for kernel in native.get_all_opkernel_def():
        if kernel.provider == "CPUExecutionProvider":
            kernels[kernel.domain, kernel.op_name].append(kernel)
    return dict(kernels)


@cache
def _check_kernel_types(
    domain: str, op_type: str, version: int, types: _ParameterTypes
) -> str | None:
    kernels = [k for k in _list_kernels().get((domain, op_type), ()) if _covers_version(k, version)]
    if not kernels:
        return f"ONNX Runtime has no kernel for {op_type} as defined in opset {version}"
    # It runs float16 nodes that lack a kernel in float32, between casts.
    widened = tuple((n, v, "tensor(float)" if t == "tensor(float16)" else t) for n, v, t in types)
    if any(_accepts_types(kernel, actual) for actual in (types, widened) for kernel in kernels):
        return None
    names = ", ".join(dict.fromkeys(actual for _, _, actual in types))
    return f"ONNX Runtime has no {op_type} kernel for {names}"


def _covers_version(kernel: Any, version: int) -> bool:
    """Return whether `kernel` implements the operator schema of this `version`.

    A kernel with an open version range implements only the schema of its first version.
    """
    first_version, last_version = kernel.version_range
    return bool(first_version == version or first_version < version <= last_version < 2**31 - 1)


def _accepts_types(kernel: Any, types: _ParameterTypes) -> bool:
    allowed = kernel.type_constraints  # by type variable, or by the parameter's name
    return all(
        actual in allowed.get(variable, allowed.get(name, (actual,)))
        for name, variable, actual in types
    )
