"""The W3C Web Neural Network API, on every backend.

    context = webnn.create_context()
    builder = webnn.MLGraphBuilder(context)
    x = builder.input("x", [2, 3], "float32")
    graph = builder.build({"y": builder.relu(x - 1)})
    outputs = context.compute(graph, {"x": array})

docs/webnn.md maps the specification's names to the Python names.
"""

from hal.webnn.builder import MLGraphBuilder
from hal.webnn.context import MLContext, create_context
from hal.webnn.datatypes import MLOperandDataType
from hal.webnn.errors import DataError, InvalidStateError, ValidationError
from hal.webnn.graph import MLGraph
from hal.webnn.operand import MLOperand
from hal.webnn.state import MLContextLostInfo
from hal.webnn.tensor import MLTensor

__all__ = [
    "DataError",
    "InvalidStateError",
    "MLContext",
    "MLContextLostInfo",
    "MLGraph",
    "MLGraphBuilder",
    "MLOperand",
    "MLOperandDataType",
    "MLTensor",
    "ValidationError",
    "create_context",
]
