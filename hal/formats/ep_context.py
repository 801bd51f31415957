"""Makes ONNX Runtime's EPContext nodes self-contained.

An EPContext node holds a graph that an execution provider has compiled. Its binary is embedded,
in a file beside the model, or in another node that is marked as the main context.
"""

import logging
from collections import defaultdict

import onnx_ir as ir

from hal.errors import ModelError
from hal.formats.external_data import ReadFile, read_context_binary
from hal.graph.traversal import iter_nodes

_BINARY_ATTRIBUTE = "ep_cache_context"
_MAX_EMBEDDED_BYTES = 1900 << 20  # protobuf cannot serialize 2 GiB

# onnx_ir preserves a string attribute that is not UTF-8, but logs a warning at each conversion.
logging.getLogger("onnx_ir.serde").addFilter(
    lambda record: _BINARY_ATTRIBUTE not in record.getMessage()
)


def embed_context_binaries(model: ir.Model, name: str, read_file: ReadFile | None) -> None:
    """Store each EPContext node's binary in the node, so that it can run in any partition."""
    nodes = [
        node
        for node in iter_nodes(model.graph)
        if (node.domain, node.op_type) == ("com.microsoft", "EPContext")
    ]
    binaries: dict[ir.Node, bytes] = {}
    binaries_by_source: dict[str | None, set[bytes]] = defaultdict(set)
    for node in nodes:
        attribute = node.attributes.get(_BINARY_ATTRIBUTE)
        if attribute is not None and node.attributes.get_int("main_context", 1) != 0:
            value = attribute.value
            binary = value if isinstance(value, bytes) else str(value).encode()
            if not node.attributes.get_int("embed_mode", 1):
                binary = read_context_binary(binary.decode(errors="replace"), name, read_file)
            binaries[node] = binary
            binaries_by_source[node.attributes.get_string("source")].add(binaries[node])
    for node in nodes:
        candidates = binaries_by_source[node.attributes.get_string("source")]
        if node not in binaries and len(candidates) == 1:
            (binaries[node],) = candidates
    if (byte_count := sum(map(len, binaries.values()))) > _MAX_EMBEDDED_BYTES:
        raise ModelError(
            f"the EPContext nodes of {name} need {byte_count:,} bytes of context binaries, "
            f"which exceeds the limit of {_MAX_EMBEDDED_BYTES:,} bytes"
        )
    for node, binary in binaries.items():
        node.attributes.add(ir.Attr(_BINARY_ATTRIBUTE, ir.AttributeType.STRING, binary))
        node.attributes.add(ir.AttrInt64("embed_mode", 1))
        node.attributes.add(ir.AttrInt64("main_context", 1))
