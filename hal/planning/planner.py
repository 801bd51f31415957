"""Assigns each operator to the first backend that supports it, and partitions the graph."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

import onnx
import onnx_ir as ir

from hal.errors import OptionError, format_choices
from hal.garbage_collection import pause_garbage_collection
from hal.graph import metadata_keys
from hal.graph.passes.constant_folding import fold_constants, has_foldable_nodes
from hal.graph.passes.weight_packing import mark_packed_weights
from hal.graph.shape_inference import copy_with_input_shapes, infer_shapes
from hal.graph.symbolic.inference import SymbolicShapes, infer_symbolic_shapes
from hal.graph.traversal import get_name
from hal.graph.value_info import has_static_shape
from hal.graph.view import Graph, Op, get_user_name
from hal.options import Options
from hal.planning.candidates import Candidates
from hal.planning.cost_model import estimate_op_seconds, estimate_transfer_seconds
from hal.planning.custom_ops import find_uninferred_values, infer_custom_ops
from hal.planning.partitioner import find_connected_components, partition_ops
from hal.planning.placement import GraphPartition, Placement
from hal.planning.plan import Shapes, StaticShapesRequired
from hal.planning.support import Lowering, Rejection, SupportChecker, SupportResult
from hal.planning.symbolic import compute_symbol_depths, create_symbol_table
from hal.plugin.backend import Backend


@pause_garbage_collection()
def plan_partitions(
    model: ir.Model,
    options: Options,
    candidates: Candidates,
    shapes: Shapes | None = None,
) -> Placement | StaticShapesRequired:
    """Plan `model`, which is not modified, for inputs of these `shapes`.

    Operators that no backend supports are listed in `Placement.unsupported_ops`.
    """
    _validate_exclude_option(model, options)
    is_shared = not shapes and not _may_need_type_refinement(model)
    if not is_shared:
        model = copy_with_input_shapes(model, shapes) if shapes else model.clone()
    backends = [b for b in candidates.backends if b.name not in candidates.exclusions]
    planner, folded_nodes = _Planner(model, options, candidates, is_shared=is_shared), []
    # An engine that gets the whole graph folds its constants faster than `fold_constants` does.
    is_whole = backends and planner.is_fully_supported(backends[0])
    if not is_whole and (has_foldable_nodes(model) or find_uninferred_values(model)):
        model = model.clone() if is_shared else model
        infer_custom_ops(model, backends, candidates)
        if backends and backends[0].keeps_weights_packed:
            mark_packed_weights(model)
        old_names = _get_node_names(model)
        fold_constants(model)
        folded_nodes = _list_removed_nodes(old_names, model)
        if folded_nodes or planner.has_refined_types():
            infer_shapes(model)
        planner = _Planner(model, options, candidates)
    return planner.create_placement(folded_nodes)


def _validate_exclude_option(model: ir.Model, options: Options) -> None:
    """A misspelled name would silently leave a node on the backend that it is excluded from."""
    if options.exclude:
        aliases = {name for node in model.graph for name in _get_node_aliases(node)}
        for backend, names in options.exclude.items():
            for name in names:
                if name not in aliases and not onnx.defs.has(name):
                    raise OptionError(
                        f"exclude for {backend!r}: {name!r} is neither an operator type nor "
                        f"a node of the model; {format_choices(name, sorted(aliases))}"
                    )


def _get_node_aliases(node: ir.Node) -> set[str]:
    """Return the node's type and name, both in this graph and in the source model."""
    source_type = node.metadata_props.get(metadata_keys.SOURCE, node.op_type).rpartition(".")[2]
    return {node.op_type, source_type, get_name(node), get_user_name(node)}


def _has_static_inputs(model: ir.Model) -> bool:
    tensors = (value for value in model.graph.inputs if isinstance(value.type, ir.TensorType))
    return all(map(has_static_shape, tensors))


def _may_need_type_refinement(model: ir.Model) -> bool:
    """Return whether a value lacks a type, a rank, or with static inputs a static shape."""
    is_static = _has_static_inputs(model)
    return any(
        value.type is None or value.shape is None or (is_static and value.shape.is_dynamic())
        for node in model.graph
        for value in node.outputs
        if value.name
    )


def _get_node_names(model: ir.Model) -> dict[str, None]:
    return dict.fromkeys(map(get_user_name, model.graph))


def _list_removed_nodes(old_names: Iterable[str], model: ir.Model) -> list[str]:
    new_names = _get_node_names(model)
    return [name for name in old_names if name not in new_names]


class _Planner:
    """Plans one graph. Unless that `is_shared`, support queries refine its types in place."""

    def __init__(
        self,
        model: ir.Model,
        options: Options,
        candidates: Candidates,
        *,
        is_shared: bool = False,
        symbolic_shapes: SymbolicShapes | None = None,
    ) -> None:
        self._graph = Graph(model)
        self._ops = self._graph.ops
        self._options = options
        self._candidates = candidates
        self._is_shared = is_shared
        self._has_static_inputs = _has_static_inputs(model)
        self._symbolic_shapes = symbolic_shapes
        self._static_backend: Backend | None = None
        """The backend that cannot be planned for with this graph's dynamic shapes, if any."""
        self._static_reason: str | None = None
        self._checkers: dict[str, SupportChecker] = {}
        self._results: dict[str, dict[Op, SupportResult]] = defaultdict(dict)
        self._cost_notes: dict[Backend, str] = {}
        self._initial_types = [(v, v.type, v.shape) for op in self._ops for v in op.writes]

    def is_fully_supported(self, backend: Backend) -> bool:
        """Return whether `backend` supports dynamic shapes, and every operator as it is typed."""
        return (
            backend.device.capabilities.dynamic_shapes
            and len(self._filter_supported(backend, self._ops)) == len(self._ops)
            and not self.has_refined_types()
        )

    def has_refined_types(self) -> bool:
        """Return whether a rewrite has supplied the type or shape of a value that lacked it."""
        return any(v.type is not t or v.shape is not shape for v, t, shape in self._initial_types)

    def create_placement(self, folded_nodes: list[str]) -> Placement | StaticShapesRequired:
        """Assign and partition the operators, and repeat until no partition is rejected."""
        producers = {value: index for index, op in enumerate(self._ops) for value in op.writes}
        predecessors = [[producers[v] for v in op.reads if v in producers] for op in self._ops]
        depths = [0] * len(self._ops)
        if self._symbolic_shapes:
            depths = compute_symbol_depths(self._ops, predecessors, self._symbolic_shapes)
        while True:
            owners = self._assign_backends(self._candidates.backends, self._ops)
            if backend := self._static_backend:
                if backend.device.capabilities.symbolic_shapes and not self._symbolic_shapes:
                    return self._create_symbolic_placement(folded_nodes)
                return StaticShapesRequired(self._static_reason)
            if self.has_refined_types():
                infer_shapes(self._graph.ir)
                planner = _Planner(self._graph.ir, self._options, self._candidates)
                return planner.create_placement(folded_nodes)
            groups = partition_ops(
                list(zip(map(owners.get, self._ops), depths, strict=True)), predecessors
            )
            assigned = [(b, group) for group in groups if (b := owners.get(self._ops[group[0]]))]
            accelerated = [(b, group) for b, group in assigned if b.device.type != "cpu"]
            has_rejected = self._candidates.prune and self._prune_subgraphs(
                accelerated, predecessors
            )
            if not (has_rejected or self._limit_partitions(accelerated) or self._static_backend):
                break
        return Placement(
            self._graph,
            [self._create_partition(backend, group) for backend, group in assigned],
            [op for op in self._ops if op not in owners],
            self._results,
            self._candidates,
            folded_nodes,
            list(self._cost_notes.values()),
        )

    def _create_symbolic_placement(
        self, folded_nodes: list[str]
    ) -> Placement | StaticShapesRequired:
        """Plan a copy of the graph with expressions as sizes, and folded shape arithmetic."""
        original = self._graph.ir
        model = original.clone()
        shapes = infer_symbolic_shapes(model)
        folded_nodes = folded_nodes + _list_removed_nodes(_get_node_names(original), model)
        planner = _Planner(
            model, self._options, self._candidates, is_shared=True, symbolic_shapes=shapes
        )
        placement = planner.create_placement(folded_nodes)
        if isinstance(placement, Placement):
            placement.symbol_table = create_symbol_table(placement, shapes)
            input_shapes = {operand.name: operand.desc.shape for operand in self._graph.inputs}
            placement.plan = placement.plan.model_copy(update={"shapes": input_shapes})
        return placement

    def _get_ops(self, indices: list[int]) -> list[Op]:
        return [self._ops[index] for index in indices]

    def _create_partition(self, backend: Backend, indices: list[int]) -> GraphPartition:
        results, ops = self._results[backend.name], self._get_ops(indices)
        lowerings = {op: result for op in ops if isinstance(result := results[op], Lowering)}
        return GraphPartition(backend, lowerings, self._checkers[backend.name].opset)

    def _assign_backends(self, backends: Sequence[Backend], ops: Sequence[Op]) -> dict[Op, Backend]:
        """Map each of `ops` to the first of `backends` that supports it, if any does."""
        owners: dict[Op, Backend] = {}
        for backend in backends:
            remaining_ops = [op for op in ops if op not in owners]
            owners |= dict.fromkeys(self._filter_supported(backend, remaining_ops), backend)
        return owners

    def _filter_supported(self, backend: Backend, ops: Sequence[Op]) -> list[Op]:
        """Return those of `ops` that `backend` supports. Each operator is queried once."""
        results = self._results[backend.name]
        new_ops = [op for op in ops if op not in results]
        if reason := self._candidates.exclusions.get(backend.name):
            self._reject_ops(backend, new_ops, reason)
        elif new_ops:
            capabilities = backend.device.capabilities
            is_symbolic = capabilities.symbolic_shapes and self._symbolic_shapes is not None
            if not (self._has_static_inputs or capabilities.dynamic_shapes or is_symbolic):
                self._static_backend = self._static_backend or backend
            if self._static_backend:  # there will be no plan, so skip all further queries
                return []
            excluded_names = set(self._options.exclude.get(backend.name, ()))
            for op in new_ops if excluded_names else ():
                names = {op.type, *op.user_names, *map(get_name, op.nodes)}
                if not excluded_names.isdisjoint(names | _get_node_aliases(op.node)):
                    results[op] = Rejection("excluded by the exclude option")
            if backend.name not in self._checkers:
                self._checkers[backend.name] = SupportChecker(
                    backend,
                    self._graph,
                    self._options,
                    self._candidates,
                    self._is_shared,
                    self._symbolic_shapes,
                )
            queried_ops = [op for op in new_ops if op not in results]
            results |= self._checkers[backend.name].check_ops(queried_ops)
            for op in queried_ops if is_symbolic else ():
                if isinstance(result := results[op], Rejection) and result.needs_static_shapes:
                    self._static_backend = backend
                    self._static_reason = f"{backend.name}: {op.name}: {result.reason}"
                    break
        return [op for op in ops if isinstance(results[op], Lowering)]

    def _reject_ops(self, backend: Backend, ops: Sequence[Op], reason: str) -> None:
        self._results[backend.name] |= dict.fromkeys(ops, Rejection(reason))

    def _prune_subgraphs(
        self, partitions: list[tuple[Backend, list[int]]], predecessors: list[list[int]]
    ) -> bool:
        """Reject each connected subgraph that has no net gain. Return whether there was one."""
        for backend in {backend for backend, _ in partitions}:  # one query instead of many
            indices = sorted(i for owner, group in partitions if owner is backend for i in group)
            self._find_cpu_fallbacks(backend, self._get_ops(indices))
        reason = "its transfers would cost more than running there gains (estimated)"
        has_rejected = False
        for backend, group in partitions:
            for ops in map(self._get_ops, find_connected_components(group, predecessors)):
                if self._estimate_gain(backend, ops) <= 0:
                    self._reject_ops(backend, ops, reason)
                    has_rejected = True
        return has_rejected

    def _limit_partitions(self, partitions: list[tuple[Backend, list[int]]]) -> bool:
        """Keep the `max_partitions` with the most gain. Return whether any was rejected."""
        limit = self._options.max_partitions
        if limit is None or len(partitions) <= limit:
            return False
        ranked = [(backend, self._get_ops(group)) for backend, group in partitions]
        ranked.sort(key=lambda partition: self._estimate_gain(*partition), reverse=True)
        reason = f"not in the most valuable partitions, and max_partitions is {limit}"
        for backend, ops in ranked[limit:]:
            self._reject_ops(backend, ops, reason)
        return True

    def _find_cpu_fallbacks(self, backend: Backend, ops: Sequence[Op]) -> dict[Op, Backend]:
        """Map `ops` to the CPU backends that would run them if `backend` did not."""
        backends = self._candidates.backends
        fallbacks = [b for b in backends[backends.index(backend) + 1 :] if b.device.type == "cpu"]
        return self._assign_backends(fallbacks, ops)

    def _estimate_gain(self, backend: Backend, ops: list[Op]) -> float:
        """Estimate the seconds that `backend` saves, net of transfers. Infinite if no CPU can."""
        fallbacks = self._find_cpu_fallbacks(backend, ops)
        if len(fallbacks) < len(ops):
            return math.inf
        estimate = self._estimate_seconds
        saved_seconds = sum(estimate(fallbacks[op], op) - estimate(backend, op) for op in ops)
        nodes = {node for op in ops for node in op.nodes}
        produced = {value for op in ops for value in op.writes}
        inputs = {value for op in ops for value in op.reads} - produced
        outputs = {
            v for v in produced if v.is_graph_output() or not nodes.issuperset(v.consumers())
        }
        return saved_seconds - estimate_transfer_seconds(inputs | outputs)

    def _estimate_seconds(self, backend: Backend, op: Op) -> float:
        """Return the backend's own estimate, or else the cost model's."""
        try:
            if (seconds := backend.cost(op)) is not None:
                return float(seconds)
        except Exception as error:
            reason = self._candidates.record_failure(backend, "its cost()", error)
            self._cost_notes.setdefault(backend, f"{backend.name}: {reason}")
        return estimate_op_seconds(backend, op)
