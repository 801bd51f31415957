"""Repairs an optimized model that ONNX Runtime wrote and would fail to load.

It generates value names separately for each graph, so a subgraph can redefine a name of an
enclosing graph, which is invalid ONNX.
"""

from pathlib import Path
from typing import Any

import onnx


def repair_model_file(path: Path) -> None:
    """Make value names unique in the file at `path`. The weights file is not accessed."""
    model = onnx.load(path, load_external_data=False)  # onnx_ir cannot hold a map's type
    if _repair_graph(model.graph, {}):
        path.write_bytes(model.SerializeToString())


def _remove_duplicate_initializers(graph: onnx.GraphProto) -> bool:
    """Return whether any were removed. Release 1.24 writes a subgraph's initializers twice."""
    last_indices = {tensor.name: index for index, tensor in enumerate(graph.initializer)}
    duplicates = set(range(len(graph.initializer))) - set(last_indices.values())
    for index in sorted(duplicates, reverse=True):
        del graph.initializer[index]
    return bool(duplicates)


def _repair_graph(graph: onnx.GraphProto, outer_names: dict[str, str]) -> bool:
    """Return whether `graph` changed. `outer_names` maps each name in scope to its new name."""
    defined_names = {name for node in graph.node for name in node.output if name}
    defined_names.update(tensor.name for tensor in graph.initializer)
    shadowing_names = defined_names & outer_names.keys()
    names = (
        outer_names
        | {name: name for name in defined_names}
        | {name: f"{outer_names[name]}'" for name in shadowing_names}
    )
    declarations: Any = (*graph.initializer, *graph.value_info, *graph.output)
    for value in declarations if outer_names else ():
        value.name = names.get(value.name, value.name)
    changed = _remove_duplicate_initializers(graph) or bool(shadowing_names)
    for node in graph.node:
        for operand_names in (node.input, node.output) if outer_names else ():
            operand_names[:] = [names.get(name, name) for name in operand_names]
        for attribute in node.attribute:
            changed |= attribute.HasField("g") and _repair_graph(attribute.g, names)
    return changed
