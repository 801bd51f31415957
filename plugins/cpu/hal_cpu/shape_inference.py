"""Infers the outputs of ONNX Runtime's contrib operators (com.microsoft), which onnx cannot."""

import re

import onnx_ir as ir

from hal.plugin import Graph, Options, TensorDesc
from hal_cpu.ort.serialization import serialize_for_session
from hal_cpu.ort.session import create_session_options, get_max_opset, open_session, ort


def infer_contrib_outputs(graph: Graph) -> list[TensorDesc]:
    """Describe the outputs of the operators without an ONNX schema, through an unused session."""
    model = graph.ir.clone()
    model.opset_imports[""] = min(graph.opset, get_max_opset())
    contrib_outputs = [v for op in Graph(model).ops if op.schema is None for v in op.writes]
    model.graph.outputs.extend(value for value in contrib_outputs if not value.is_graph_output())
    session_options = create_session_options(Options(threads=1))
    session_options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    session_options.add_session_config_entry("session.disable_prepacking", "1")
    model_bytes, _weights = serialize_for_session(Graph(model), session_options)
    try:
        outputs = open_session(model_bytes, session_options, ["CPUExecutionProvider"]).get_outputs()
    except Exception:  # the graph also has custom operators that ONNX Runtime lacks
        return []
    return [
        TensorDesc(
            name=output.name,
            dtype=ir.DataType[type_match[1].upper()].numpy(),
            shape=output.shape or None,  # [] means either a scalar or an unknown rank
        )
        for output in outputs
        if (type_match := re.fullmatch(r"tensor\((\w+)\)", output.type))
    ]
