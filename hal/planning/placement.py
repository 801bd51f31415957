"""The planner's result: the graph of each partition, and the `Plan` that describes them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain

import onnx_ir as ir

from hal.errors import UnsupportedError, format_names
from hal.garbage_collection import pause_garbage_collection
from hal.graph import metadata_keys
from hal.graph.extraction import extract_nodes
from hal.graph.size_annotations import has_size_values, set_size_values
from hal.graph.traversal import get_dependencies, get_name, iter_nodes, iter_subgraphs
from hal.graph.value_info import describe_value
from hal.graph.view import Graph, Op, get_user_name
from hal.planning.candidates import Candidates
from hal.planning.plan import HOST, Declined, Partition, Plan, Rewrite, Transfer
from hal.planning.routing import route_values
from hal.planning.support import Lowering, Rejection, SupportResult
from hal.planning.symbol_table import SymbolTable
from hal.plugin.backend import Backend

_MAX_REPORTED_ENTRIES = 20


@dataclass
class GraphPartition:
    """The operators of one partition, each with its lowering for `backend`."""

    backend: Backend
    ops: dict[Op, Lowering]
    opset: int
    inputs: dict[str, ir.Value] = field(default_factory=dict)
    outputs: dict[str, ir.Value] = field(default_factory=dict)
    folded_inputs: dict[str, ir.Value] = field(default_factory=dict)
    """The folded values that a backend with symbolic shapes computes itself."""

    @cached_property
    def nodes(self) -> list[ir.Node]:
        """The nodes that the backend compiles."""
        return [node for lowering in self.ops.values() for node in lowering.nodes]

    @property
    def has_dynamic_control_flow(self) -> bool:
        """Whether a node has a subgraph, and the backend supports dynamic shapes."""
        capabilities = self.backend.device.capabilities
        return capabilities.dynamic_shapes and any(map(iter_subgraphs, self.nodes))

    def to_plan_entry(self) -> Partition:
        """Return its entry in the plan."""
        return Partition(
            backend=self.backend.name,
            nodes=list(dict.fromkeys(get_user_name(node) for op in self.ops for node in op.nodes)),
            inputs=list(self.inputs),
            outputs=list(self.outputs),
        )


class Placement:
    """The backend of each operator of `graph`, the model after shape fixing and constant folding.

    `support_results` has the result of each support query, by backend name and operator.
    """

    def __init__(
        self,
        graph: Graph,
        partitions: list[GraphPartition],
        unsupported_ops: list[Op],
        support_results: dict[str, dict[Op, SupportResult]],
        candidates: Candidates,
        folded_nodes: list[str],
        notes: list[str],
    ) -> None:
        self.graph = graph
        self.candidates = candidates
        self.unsupported_ops = unsupported_ops
        self.partitions = _connect_partitions(graph, partitions, unsupported_ops)
        self.symbol_table: SymbolTable | None = None
        """Set if `graph` has symbolic shapes."""
        self._support_results = support_results
        self._dynamic_shapes: dict[str, ir.Shape | None] = {}
        self.plan = Plan(
            partitions=[partition.to_plan_entry() for partition in self.partitions],
            transfers=self._list_transfers(),
            declined=self._list_rejections((op, op.user_names) for op in graph.ops),
            rewrites=self._list_rewrites(),
            unsupported=list(dict.fromkeys(n for op in unsupported_ops for n in op.user_names)),
            folded=folded_nodes,
            notes=[*candidates.notes, *notes, *self._list_node_notes()],
            shapes={operand.name: operand.desc.shape for operand in graph.inputs},
        )

    def has_dynamic_control_flow(self, backend_name: str) -> bool:
        """Return whether `restore_dynamic_shapes` would affect a partition of this backend."""
        partitions = (p for p in self.partitions if p.backend.name == backend_name)
        return any(partition.has_dynamic_control_flow for partition in partitions)

    def restore_dynamic_shapes(self, model: ir.Model) -> None:
        """Give the inputs of partitions with control flow the shapes that they have in `model`."""
        values = (*model.graph.inputs, *(value for node in model.graph for value in node.outputs))
        self._dynamic_shapes = {get_name(value): value.shape for value in values}

    @pause_garbage_collection()
    def extract_graph(self, partition: GraphPartition) -> Graph:
        """Return `partition` as a graph of its own, for its compiler. It shares the weights."""
        opsets: dict[str, int] = {}
        for lowering in partition.ops.values():
            opsets |= lowering.opsets
        opsets |= self.graph.ir.opset_imports | {"": partition.opset}
        used_domains = {"", *(node.domain for node in iter_nodes(partition.nodes))}
        opsets = {domain: version for domain, version in opsets.items() if domain in used_domains}
        ir_version, input_names = (
            self.graph.ir.ir_version,
            [*partition.inputs, *partition.folded_inputs],
        )
        model = extract_nodes(partition.nodes, partition.outputs, opsets, ir_version, input_names)
        for value in model.graph.inputs[: len(partition.inputs)]:
            set_size_values(value, None)  # The core computes these, and passes them as arrays.
        if self._dynamic_shapes and partition.has_dynamic_control_flow:
            for value in model.graph.inputs:
                value.shape = self._dynamic_shapes.get(get_name(value), value.shape)
        return Graph(model, grouped=partition.backend.device.capabilities.quantized)

    def create_unsupported_error(self) -> UnsupportedError:
        """Return the error that lists `unsupported_ops`, with each backend's reasons."""
        ops = self.unsupported_ops
        types = ", ".join(dict.fromkeys(f"{op.domain}.{op.type}".lstrip(".") for op in ops))
        backend_names = ", ".join(backend.name for backend in self.candidates.backends)
        lines = [f"no backend in [{backend_names}] runs {len(ops)} node(s) of type {types}"]
        labeled_ops = ((op, [f"{get_user_name(op.node)} ({op.type})"]) for op in ops)
        for entry in self._list_rejections(labeled_ops)[:_MAX_REPORTED_ENTRIES]:
            lines.append(f"  {entry.backend}: {entry.reason}: {format_names(entry.nodes, 4)}")
        for op in ops[:_MAX_REPORTED_ENTRIES]:
            if note := op.node.metadata_props.get(metadata_keys.NOTE):
                lines.append(f"  {get_user_name(op.node)}: {note}")
        lines += self.candidates.notes
        if not self.candidates.automatic:
            lines.append("To let them run elsewhere, add a fallback such as cpu to the backends")
        return UnsupportedError("\n".join(lines))

    def _list_transfers(self) -> list[Transfer]:
        """List the routes of values, except those between the app and a CPU backend."""
        values = {n: v for p in self.partitions for n, v in (p.inputs | p.outputs).items()}
        routes = route_values(
            [(p.backend.name, p.inputs, p.outputs) for p in self.partitions],
            map(get_name, self.graph.ir.graph.outputs),
            host=HOST,
        )
        cpu_names = [p.backend.name for p in self.partitions if p.backend.device.type == "cpu"]
        free_routes = [{HOST, name} for name in set(cpu_names)]
        return [
            Transfer(
                value=name,
                source=source,
                target=target,
                bytes=describe_value(values[name]).byte_size,
            )
            for name, source, target in chain.from_iterable(routes)
            if {source, target} not in free_routes
        ]

    def _list_rejections(self, labeled_ops: Iterable[tuple[Op, Iterable[str]]]) -> list[Declined]:
        """Group the operators' labels by each rejection that preceded a backend's acceptance."""
        groups: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
        for op, labels in labeled_ops:
            for backend in self.candidates.backends:
                result = self._support_results[backend.name].get(op)
                if not isinstance(result, Rejection):
                    break
                groups[backend.name, result.reason] |= dict.fromkeys(labels)
        return [Declined(backend=b, reason=r, nodes=list(n)) for (b, r), n in groups.items()]

    def _list_rewrites(self) -> list[Rewrite]:
        groups: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
        for partition in self.partitions:
            for op, lowering in partition.ops.items():
                for rewrite in lowering.rewrites:
                    groups[partition.backend.name, rewrite][get_user_name(op.node)] = None
        return [Rewrite(backend=b, how=r, nodes=list(n)) for (b, r), n in groups.items()]

    def _list_node_notes(self) -> list[str]:
        groups: dict[str, dict[str, None]] = defaultdict(dict)
        for node in self.graph.ir.graph:
            if note := node.metadata_props.get(metadata_keys.NOTE):
                groups[note][get_user_name(node)] = None
        return [f"{note}: {format_names(names, 4)}" for note, names in groups.items()]


def _connect_partitions(
    graph: Graph, partitions: list[GraphPartition], unsupported_ops: list[Op]
) -> list[GraphPartition]:
    """Set each partition's inputs and outputs, and return the partitions that have an output.

    A partition can be dead, because each QDQ group has its own copy of a shared DequantizeLinear.
    """
    live_names = {get_name(value) for value in graph.ir.graph.outputs}
    live_names.update(get_name(value) for op in unsupported_ops for value in op.reads)
    for partition in reversed(partitions):
        outputs = (value for op in partition.ops for value in op.writes)
        partition.outputs = {get_name(v): v for v in outputs if v.name in live_names}
        internal_names = {value.name for node in partition.nodes for value in node.outputs}
        is_symbolic = partition.backend.device.capabilities.symbolic_shapes
        for node in partition.nodes if partition.outputs else ():
            for value in get_dependencies(node):
                if value.const_value is None and value.name not in internal_names:
                    is_folded = is_symbolic and has_size_values(value)
                    inputs = partition.folded_inputs if is_folded else partition.inputs
                    inputs[get_name(value)] = value
        live_names.update(partition.inputs)
        # Use the model's order, so that a single partition needs no reordering at run time.
        for values, order in ((partition.inputs, graph.inputs), (partition.outputs, graph.outputs)):
            values.update({o.name: values.pop(o.name) for o in order if o.name in values})
    return [partition for partition in partitions if partition.outputs]
