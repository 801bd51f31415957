"""Type and shape inference."""

from collections.abc import Mapping, Sequence

import onnx
import onnx_ir as ir
from onnx_ir import serde

from hal.descriptors import Dim
from hal.graph.contrib.inference import enable_contrib_inference
from hal.graph.schemas import get_schema, iter_typed_parameters
from hal.graph.serialization import INLINE_BYTES, serialize_without_weights
from hal.graph.traversal import get_name, iter_graphs, iter_subgraphs
from hal.ops.window import create_window_attributes, read_window_axes


def infer_shapes(model: ir.Model) -> None:
    """Infer types and shapes from the inputs of the graph, in place.

    A value for which nothing can be inferred is not modified.
    """
    proto, _ = serialize_without_weights(model)
    if model.opset_imports.get("", 0) < 22:
        _replace_ceil_mode(proto.graph)
    enable_contrib_inference(proto)
    inferred = onnx.shape_inference.infer_shapes(proto, data_prop=True)
    values = {
        value.name: value
        for graph in iter_graphs(model.graph)
        for group in (graph.inputs, *(node.outputs for node in graph))
        for value in group
    }
    graphs = [inferred.graph]
    has_subgraphs = any(value.graph is not model.graph for value in values.values())
    for graph in graphs:
        if has_subgraphs:
            graphs += [a.g for node in graph.node for a in node.attribute if a.HasField("g")]
        for info in (*graph.value_info, *graph.output, *(graph.input if has_subgraphs else ())):
            if (value := values.get(info.name)) is not None:
                _apply_type_proto(info.type, value)
    for node in model.graph:
        if any(value.type is None for value in node.outputs):
            _infer_types_from_schema(node, model.opset_imports.get(node.domain))


def copy_with_input_shapes(model: ir.Model, shapes: Mapping[str, Sequence[Dim]]) -> ir.Model:
    """Return a copy of `model`, sharing its weights, in which the named inputs have `shapes`."""
    copy = model.clone()
    for value in copy.graph.inputs:
        if value.name in shapes:
            value.shape = ir.Shape(shapes[get_name(value)])
    if shapes:
        infer_shapes(copy)
    return copy


def infer_node_outputs(node: ir.Node, opset: int | None) -> list[ir.Value]:
    """Return new values with the types and shapes that follow from the current inputs of `node`.

    The list is empty if inference fails. The graph is not modified.
    """
    if (schema := get_schema(node.domain, node.op_type, opset)) is None:
        return []
    inputs = {get_name(value): value for value in node.inputs if value}
    input_types = {name: serde.serialize_value(value).type for name, value in inputs.items()}
    input_data = {
        name: serde.serialize_tensor(tensor)
        for name, value in inputs.items()
        if (tensor := value.const_value) is not None and tensor.nbytes <= INLINE_BYTES
    }
    try:
        output_types = onnx.shape_inference.infer_node_outputs(
            schema, serde.serialize_node(node), input_types, input_data
        )
    except Exception:  # onnx maps its C++ exceptions to many unrelated types.
        return []
    outputs = [ir.Value(name=name) for name in output_types]
    for value in outputs:
        _apply_type_proto(output_types[get_name(value)], value)
    return outputs


def _infer_types_from_schema(node: ir.Node, opset: int | None) -> None:
    """Set the type of each untyped output of `node` for which its schema allows only one.

    Many scikit-learn operators have no inference function, but their schemas fix the types.
    """
    if (schema := get_schema(node.domain, node.op_type, opset)) is None or iter_subgraphs(node):
        return
    bound_types = {variable: actual for _, variable, actual in iter_typed_parameters(node, schema)}
    for formal, value in zip(schema.outputs, node.outputs, strict=False):
        bound_type = bound_types.get(formal.type_str)
        candidates = [bound_type] if bound_type else list(formal.types)
        if value.type is None and len(candidates) == 1 and candidates[0].startswith("tensor("):
            value.type = ir.TensorType(ir.DataType[candidates[0][len("tensor(") : -1].upper()])


def _replace_ceil_mode(graph: onnx.GraphProto) -> None:
    """Replace `ceil_mode` in each pool by end padding that gives the same output size.

    Before opset 22, inference counts a last window that starts in the padding. No engine does.
    """
    for node in graph.node:
        if node.op_type in ("If", "Loop", "Scan"):
            for attribute in node.attribute:
                _replace_ceil_mode(attribute.g)
        elif node.op_type in ("AveragePool", "LpPool", "MaxPool"):
            attrs = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
            if not attrs.pop("ceil_mode", 0) or attrs.pop("auto_pad", b"").startswith(b"SAME"):
                continue
            if "kernel_shape" not in attrs:  # Validation reports this.
                continue
            axes = [axis.pad_for_ceil_mode() for axis in read_window_axes(attrs)]
            attrs["pads"] = create_window_attributes(axes)["pads"]
            del node.attribute[:]
            node.attribute.extend(onnx.helper.make_attribute(*item) for item in attrs.items())


def _apply_type_proto(proto: onnx.TypeProto, value: ir.Value) -> None:
    tensor = proto.tensor_type
    if tensor.elem_type:
        value.type = ir.TensorType(ir.DataType(tensor.elem_type))
        if tensor.HasField("shape"):
            value.shape = ir.Shape([_convert_dimension(dim) for dim in tensor.shape.dim])
    elif not contains_map(proto):
        value.type = serde.deserialize_type_proto_for_type(proto) or value.type


def _convert_dimension(dim: onnx.TensorShapeProto.Dimension) -> Dim:
    if dim.HasField("dim_value"):
        return dim.dim_value if dim.dim_value >= 0 else None
    name = dim.dim_param
    return name if name and not name.startswith("unk__") else None  # onnx generates these.


def contains_map(proto: onnx.TypeProto) -> bool:
    """Return whether a type is or contains a map. onnx_ir has none, so such values have no type."""
    kind = proto.WhichOneof("value")
    if kind in ("sequence_type", "optional_type"):
        return contains_map(getattr(proto, kind).elem_type)
    return proto.HasField("map_type")
