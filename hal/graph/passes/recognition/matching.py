"""What all patterns use to read a graph, and to describe and build a replacement."""

from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from hal.graph.builder import GraphBuilder
from hal.graph.size_annotations import get_sizes, set_size_values, set_sizes
from hal.graph.value_info import get_constant, is_standard_op
from hal.ops.sizes import Size

Sizes = tuple[Size, ...]


class ReplacementBuilder(GraphBuilder):
    """A builder whose values have types and sizes, as a backend's lowering requires."""

    def __init__(self, graph: ir.Graph) -> None:
        super().__init__(graph, prefix="hal::recognized")
        self.shared_values: dict[Hashable, ir.Value] = {}
        """The values that several replacements use, by what they are derived from."""
        self._graph_inputs = graph.inputs

    def add_typed(
        self, op_type: str, sizes: Sequence[Size], *inputs: Any, **attrs: Any
    ) -> ir.Value:
        """Add a node whose only output is float32 and has `sizes`."""
        value = self.add(op_type, *inputs, **attrs)
        value.dtype = ir.DataType.FLOAT
        set_sizes(value, tuple(sizes))
        return value

    def convert_shape(self, op_type: str, value: ir.Value, sizes: Sequence[Size]) -> ir.Value:
        """Apply Reshape or Expand to a float32 `value`, unless it has `sizes` already."""
        if read_sizes(value) == tuple(sizes):
            return value
        if all(isinstance(size, int) for size in sizes):
            return self.add_typed(op_type, sizes, value, sizes)
        shape_type = ir.TensorType(ir.DataType.INT64)
        shape = ir.Value(name=self.create_name(), type=shape_type, shape=ir.Shape([len(sizes)]))
        set_size_values(shape, np.array(sizes, object))
        self._graph_inputs.append(shape)
        return self.add_typed(op_type, sizes, value, shape)


class Match(NamedTuple):
    """The nodes between `inputs` and `output` compute what `build` adds and returns."""

    inputs: Collection[ir.Value]
    output: ir.Value
    build: Callable[[ReplacementBuilder], ir.Value]

    def collect_nodes(self) -> set[ir.Node]:
        """Return the matched nodes. Shapes and indices are not followed."""
        nodes: set[ir.Node] = set()
        inputs, pending = set(map(skip_identities, self.inputs)), [self.output]
        while pending:
            value = pending.pop()
            node = value.producer()
            if node is not None and node not in nodes and skip_identities(value) not in inputs:
                nodes.add(node)
                pending += (x for x in get_inputs(node) if x.dtype != ir.DataType.INT64)
        return nodes

    def has_shared_intermediates(self) -> bool:
        """Return whether an intermediate value is needed elsewhere, and would be computed twice."""
        nodes = self.collect_nodes()
        return any(
            value.is_graph_output() or not nodes.issuperset(value.consumers())
            for node in nodes
            for value in node.outputs
            if value is not self.output
        )


def get_inputs(node: ir.Node) -> list[ir.Value]:
    """Return the inputs of `node` that are not omitted."""
    return [value for value in node.inputs if value is not None]


def read_sizes(value: ir.Value) -> Sizes:
    """Return the sizes of `value`, or () if they are unknown, which no pattern accepts as data."""
    return get_sizes(value) or ()


def is_broadcastable(value: ir.Value, target: Sizes) -> bool:
    """Return whether `value` provably broadcasts to `target` without enlarging it."""
    sizes = get_sizes(value)
    if sizes is None or len(sizes) > len(target):
        return False
    return all(a in (1, b) for a, b in zip(reversed(sizes), reversed(target), strict=False))


def pad_sizes(value: ir.Value, rank: int) -> Sizes:
    """Return the sizes of `value`, with leading ones up to `rank`."""
    sizes = read_sizes(value)
    return (1,) * (rank - len(sizes)) + sizes


def _is_identity(node: ir.Node) -> bool:
    if node.domain or node.op_type not in ("Identity", "Cast"):
        return False
    return get_inputs(node)[0].dtype == node.outputs[0].dtype


def skip_identities(value: ir.Value) -> ir.Value:
    """Return the source of `value` before any Identity, or Cast to the same type."""
    while (node := value.producer()) is not None and _is_identity(node):
        value = get_inputs(node)[0]
    return value


def find_producer(value: ir.Value, *op_types: str) -> ir.Node | None:
    """Return the node that computes `value`, if it is one of the standard `op_types`."""
    node = skip_identities(value).producer()
    return node if node is not None and not node.domain and node.op_type in op_types else None


def find_operands(value: ir.Value, op_type: str) -> list[ir.Value]:
    """Return the inputs of the `op_type` node that computes `value`, or else an empty list."""
    node = find_producer(value, op_type)
    return [] if node is None else list(map(skip_identities, get_inputs(node)))


def iter_operand_orders(value: ir.Value, op_type: str) -> Iterator[tuple[ir.Value, ir.Value]]:
    """Yield both orders of the operands, if the commutative `op_type` computes `value`."""
    if operands := find_operands(value, op_type):
        yield operands[0], operands[1]
        yield operands[1], operands[0]


def find_consumer(value: ir.Value, op_type: str) -> ir.Node | None:
    """Return the first `op_type` node that uses `value`, directly or through identities."""
    for node in value.consumers():
        if node.graph is not value.graph:
            continue
        if is_standard_op(node, op_type):
            return node
        if _is_identity(node) and (consumer := find_consumer(node.outputs[0], op_type)):
            return consumer
    return None


def read_scalar(value: ir.Value) -> float | None:
    """Return the element of a constant that has exactly one."""
    if value.const_value is None or value.const_value.size != 1:
        return None
    return float(value.const_value.numpy().item())


def read_integers(node: ir.Node, name: str, index: int) -> list[int] | None:
    """Return the attribute `name`, or the constant input `index` that later opsets use instead.

    The list is empty if both are omitted. The result is None if the input is not constant.
    """
    if index >= len(node.inputs) or node.inputs[index] is None:
        return list(node.attributes.get_ints(name, ()))
    array = get_constant(node.inputs[index])
    return None if array is None else list(array.ravel().tolist())
