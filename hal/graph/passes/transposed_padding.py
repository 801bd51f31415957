"""Replaces the SAME padding of ConvTranspose with explicit attributes.

The standard requires an output size of input size * stride. onnx's shape inference and ONNX Runtime
compute another size if the node has `output_padding`, or a kernel that is smaller than its stride.
"""

import onnx_ir as ir

from hal.graph.passes.base import graph_pass
from hal.graph.traversal import iter_nodes
from hal.graph.value_info import get_shape, is_standard_op
from hal.ops.window import create_window_attributes, resolve_transposed_window_axes


@graph_pass
def resolve_transposed_padding(model: ir.Model) -> bool:
    """Rewrite the affected nodes whose kernel shape is known."""
    nodes = (node for node in iter_nodes(model.graph) if is_standard_op(node, "ConvTranspose"))
    return sum(map(_resolve_node, nodes)) > 0


def _resolve_node(node: ir.Node) -> bool:
    attributes, weights = node.attributes, node.inputs[1]
    auto_pad = attributes.get_string("auto_pad", "NOTSET")
    if not auto_pad.startswith("SAME") or "output_shape" in attributes or weights is None:
        return False
    declared_kernel = attributes.get_ints("kernel_shape") or (get_shape(weights) or ())[2:]
    kernel_shape = [size for size in declared_kernel if isinstance(size, int)]
    if not kernel_shape or len(kernel_shape) < len(declared_kernel):
        return False
    values = {name: attribute.value for name, attribute in attributes.items() if name != "pads"}
    input_sizes = [1] * len(kernel_shape)  # The padding is the same for every input size.
    axes = resolve_transposed_window_axes(values, input_sizes, kernel_shape)
    explicit = create_window_attributes(axes)
    if "output_padding" not in explicit:
        return False
    del attributes["auto_pad"]
    for name in ("pads", "output_padding"):
        attributes.add(ir.AttrInt64s(name, explicit[name]))
    return True
