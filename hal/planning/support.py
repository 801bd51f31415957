"""Determines which operators a backend supports, directly or after a rewrite."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import onnx
import onnx_ir as ir

from hal.descriptors import get_dtype_name
from hal.errors import BackendError, DeclineError, OptionError
from hal.graph import metadata_keys
from hal.graph.contrib.expansion import expand_contrib_nodes, list_contrib_operators
from hal.graph.extraction import extract_op
from hal.graph.function_expansion import expand_function_body
from hal.graph.mapper import Mapper
from hal.graph.normalization import canonicalize_graph
from hal.graph.opset_conversion import ConversionFailure, convert_to_opset, is_opset_invariant
from hal.graph.passes.constant_folding import fold_constants
from hal.graph.shape_inference import infer_shapes
from hal.graph.symbolic.inference import SymbolicShapes, infer_rewrite_shapes
from hal.graph.traversal import get_name, iter_graphs, iter_nodes
from hal.graph.view import Graph, Op, get_user_name
from hal.ops.sizes import Size
from hal.options import Options
from hal.planning.candidates import Candidates
from hal.planning.unknown_shapes import UnknownShapeExplainer
from hal.plugin.backend import Backend, StaticShapesReason
from hal.plugin.device import Capabilities
from hal.registry.discovery import find_extensions
from hal.registry.hints import parse_hints

_MAX_REWRITE_DEPTH = 6
"""Bounds nested rewrites, because the mappings of plugins can form a cycle."""
_UNGROUPED_NOTE = (
    "a quantized group is shown as plain nodes unless the plugin sets Capabilities(quantized=True)"
)
_UNPACKED_WEIGHTS_REASON = (
    "the backend may store the quantized weights at several times their size, so it gets their "
    "expansion only if the backends option names it"
)


@dataclass
class Lowering:
    """The nodes that a backend runs for one operator, and the rewrites that produced them."""

    nodes: list[ir.Node]
    rewrites: list[str] = field(default_factory=list)
    opsets: dict[str, int] = field(default_factory=dict)
    """The opset imports of the rewrites."""
    guards: list[Size] = field(default_factory=list)
    """With symbolic shapes, the sizes that the rewrites assume not to be negative."""


@dataclass(frozen=True)
class Rejection:
    """A backend does not run an operator."""

    reason: str

    @property
    def needs_static_shapes(self) -> bool:
        """Whether the backend may run the operator once its sizes are integers."""
        return isinstance(self.reason, StaticShapesReason)

    def replace_reason(self, reason: str) -> Rejection:
        """Return a rejection for `reason` with the same `needs_static_shapes`."""
        return Rejection(StaticShapesReason(reason) if self.needs_static_shapes else reason)


SupportResult = Lowering | Rejection


class SupportChecker:
    """Queries one backend about the operators of `graph`, in the opset that it would compile.

    A rewrite can determine output types that `graph` lacks. Those are written to `graph`, unless
    `is_graph_shared`. `symbolic_shapes` is the result of symbolic inference on `graph`, if any.
    """

    def __init__(
        self,
        backend: Backend,
        graph: Graph,
        options: Options,
        candidates: Candidates,
        is_graph_shared: bool,
        symbolic_shapes: SymbolicShapes | None = None,
    ) -> None:
        self._backend = backend
        self._graph = graph
        self._options = options
        self._candidates = candidates
        self._is_graph_shared = is_graph_shared
        try:
            hints = parse_hints(backend, options.hints)
            self._configured_backend = backend.configured(options, hints)
        except (BackendError, MemoryError) as error:
            self._record_device_failure("its configured()", error)
        self._validators = find_extensions("hal_validate_node")
        self._mappers = find_extensions("hal_map_node")
        self._capabilities = backend.device.capabilities
        self._ir_version = graph.ir.ir_version
        self._shape_explainer = UnknownShapeExplainer()
        self._is_symbolic = symbolic_shapes is not None and self._capabilities.symbolic_shapes
        self._shape_rejections: dict[ir.Node, Rejection] = {}
        if symbolic_shapes and self._is_symbolic:
            self._shape_rejections = _reject_unknown_sizes(symbolic_shapes)
        self.opset = graph.ir.opset_imports[""]
        if opset_range := self._capabilities.opsets:
            self.opset = min(max(self.opset, opset_range[0]), opset_range[1])

    def check_ops(self, ops: Sequence[Op]) -> dict[Op, SupportResult]:
        """Return the result for each of `ops`."""
        if self._capabilities.quantized or not any(op.quantized for op in ops):
            return dict(self._iter_results(self._graph, ops, 0))
        # A QDQ group is still assigned as a unit, but this backend is queried node by node.
        node_ops = {node: Op(node, op.opsets) for op in ops for node in op.nodes}
        node_results = dict(self._iter_results(self._graph, list(node_ops.values()), 0))
        results = {op: _merge_results(node_results[node_ops[n]] for n in op.nodes) for op in ops}
        for op, result in results.items():
            if op.quantized and isinstance(result, Rejection):
                results[op] = result.replace_reason(f"{result.reason} ({_UNGROUPED_NOTE})")
        return results

    def _iter_results(
        self, graph: Graph, ops: Sequence[Op], depth: int
    ) -> Iterator[tuple[Op, SupportResult]]:
        """Opset conversions are slow and come last, since a rewrite ends at its first rejection."""
        direct_ops, ops_to_convert = [], []
        for op in ops:
            validation = self._run_validators(op)
            if isinstance(validation, Rejection):
                yield op, validation
            elif self._shape_rejections and (
                rejection := next(filter(None, map(self._shape_rejections.get, op.nodes)), None)
            ):
                yield op, rejection
            elif not is_opset_invariant(op.nodes, graph.opset, self.opset):
                ops_to_convert.append(op)
            elif reason := _find_exceeded_capability(self._capabilities, op, self._shape_explainer):
                yield op, self._try_rewrites(op, reason, depth)
            elif validation:
                yield op, self._try_mappings(op, depth) or Lowering(op.nodes)
            elif reason := _find_domain_conflict(self._capabilities, op):
                yield op, self._try_rewrites(op, reason, depth)
            else:
                direct_ops.append(op)
        for op, reason in zip(direct_ops, self._query_backend(graph, direct_ops), strict=True):
            yield op, self._try_rewrites(op, reason, depth) if reason else Lowering(op.nodes)
        for op in ops_to_convert:
            yield op, self._try_opset_conversion(op, depth)

    def _query_backend(self, graph: Graph, ops: list[Op]) -> list[str | None]:
        """Call `Backend.supported`, and return for each of `ops` why it is declined, or None."""
        if (reason := self._candidates.device_failures.get(self._backend.name)) or not ops:
            return [reason] * len(ops)
        if graph.opset != self.opset:
            graph = Graph(graph.ir.clone(), grouped=self._capabilities.quantized)
            graph.ir.opset_imports[""] = self.opset
            cloned_ops = {op.name: op for op in graph.ops}
            ops = [cloned_ops[op.name] for op in ops]
        self._backend.plugin.on_enter(self._backend.plugin.name)
        try:
            answers = list(self._configured_backend.supported(Graph(graph.ir, ops)))
            if len(answers) != len(ops):
                raise ValueError(f"it returned {len(answers)} results for {len(ops)} operators")
        except (BackendError, MemoryError) as error:
            return [self._record_device_failure("its supported()", error)] * len(ops)
        except Exception as error:
            if len(ops) > 1:  # isolate the operators that cause the exception
                return [reason for op in ops for reason in self._query_backend(graph, [op])]
            return [self._candidates.record_failure(self._backend, "its supported()", error)]
        return list(map(_to_reason, answers))

    def _record_device_failure(self, source: str, error: Exception) -> str:
        reason = self._candidates.record_failure(self._backend, source, error)
        self._candidates.device_failures[self._backend.name] = reason
        return reason

    def _run_validators(self, op: Op) -> Rejection | bool:
        """Return the first plugin's veto, or else whether any plugin claims that `op` runs."""
        is_claimed = False
        for plugin in self._validators:
            try:
                answer = plugin.hooks.hal_validate_node(backend=self._backend, op=op)
            except Exception as error:
                answer = self._candidates.record_failure(self._backend, "hal_validate_node", error)
            if reason := _to_reason(answer):
                return Rejection(f"vetoed by the plugin {plugin.name}: {reason}")
            is_claimed = is_claimed or answer is True
        return is_claimed

    def _try_opset_conversion(self, op: Op, depth: int) -> SupportResult:
        converted = convert_to_opset(extract_op(op, self._ir_version), self.opset)
        if isinstance(converted, ConversionFailure):
            return self._try_rewrites(op, converted.reason, depth)
        description = f"converted from opset {op.opsets['']} to {self.opset}"
        result = self._check_replacement(op, converted, description, depth)
        if isinstance(result, Rejection):
            return self._try_rewrites(op, result.reason, depth)
        return result

    def _try_rewrites(self, op: Op, reason: str, depth: int) -> SupportResult:
        """Try the plugins' mappings, then the expansions, for an `op` declined for `reason`."""
        mapping = self._try_mappings(op, depth)
        if isinstance(mapping, Lowering):
            return mapping
        result: SupportResult | None = None
        if depth < _MAX_REWRITE_DEPTH:
            body = expand_function_body(op, self._ir_version, self.opset)
            if body is not None:
                result = self._check_replacement(op, body, "expanded into its function body", depth)
                if isinstance(result, Lowering):
                    return result
        expansion = self._try_contrib_expansion(op, depth)
        if isinstance(expansion, Lowering):
            return expansion
        results = (Rejection(reason), mapping, result, expansion)
        needs_static_shapes = any(
            isinstance(r, Rejection) and r.needs_static_shapes for r in results
        )
        for rejection in filter(None, (mapping, expansion)):
            if rejection.reason not in reason:
                reason = f"{reason}; {rejection.reason}"
        return Rejection(StaticShapesReason(reason) if needs_static_shapes else reason)

    def _try_contrib_expansion(self, op: Op, depth: int) -> SupportResult | None:
        """Return the result for the expansion of the contrib operators in `op`, if it has any."""
        if depth >= _MAX_REWRITE_DEPTH or not (operators := list_contrib_operators(op)):
            return None
        allows_packed_weights = (
            not self._candidates.automatic
            or self._backend.last_resort
            or self._backend.keeps_weights_packed
        )
        if not allows_packed_weights and any(operator.has_packed_weights for operator in operators):
            return Rejection(_UNPACKED_WEIGHTS_REASON)
        try:
            replacement, description = expand_contrib_nodes(op, self._ir_version, self.opset)
        except DeclineError as error:
            return Rejection(f"{operators[0].op_type} cannot be expanded: {error}")
        result = self._check_replacement(op, replacement, description, depth)
        if isinstance(result, Rejection):
            return result.replace_reason(f"in its expansion, {result.reason}")
        return result

    def _try_mappings(self, op: Op, depth: int) -> SupportResult | None:
        """Return the first supported mapping, or the last rejection, or None if there is none."""
        rejection = None
        for plugin in self._mappers if depth < _MAX_REWRITE_DEPTH else ():
            description = f"mapped by the plugin {plugin.name}"
            mapper = Mapper(op, parse_hints(plugin, self._options.hints))
            try:
                outputs = plugin.hooks.hal_map_node(backend=self._backend, op=op, mapper=mapper)
                if outputs is None:
                    continue
                replacement = mapper.build_model(outputs, self._ir_version)
                result = self._check_replacement(op, replacement, description, depth)
            except OptionError:
                raise
            except Exception as error:
                self._candidates.record_failure(self._backend, "hal_map_node", error)
                result = Rejection(f"{type(error).__name__}: {error}")
            if isinstance(result, Lowering):
                return result
            rejection = result.replace_reason(f"{description}, but: {result.reason}")
        return rejection

    def _check_replacement(
        self, op: Op, replacement: ir.Model, description: str, depth: int
    ) -> SupportResult:
        """Check the model that replaces `op`. The backend must support all of its operators."""
        canonicalize_graph(replacement)
        _prefix_names(replacement, op, f"{op.name}::{depth}::")
        infer_shapes(replacement)
        fold_constants(replacement)
        rewrite = Lowering([], [description], dict(replacement.opset_imports))
        if self._is_symbolic:
            symbolic_shapes = infer_rewrite_shapes(replacement, op)
            self._shape_rejections |= _reject_unknown_sizes(symbolic_shapes)
            rewrite.guards += symbolic_shapes.guards.conditions
        _ensure_output_producers(replacement)
        for old, new in zip(op.writes, replacement.graph.outputs, strict=True):
            if depth or not self._is_graph_shared:
                _refine_type(old, new)
        graph = Graph(replacement, grouped=self._capabilities.quantized)
        lowerings: dict[Op, Lowering] = {}
        for inner_op, result in self._iter_results(graph, graph.ops, depth + 1):
            if isinstance(result, Rejection):
                return result
            lowerings[inner_op] = result
        return _merge_results([rewrite, *map(lowerings.__getitem__, graph.ops)])


def _merge_results(results: Iterable[SupportResult]) -> SupportResult:
    """Concatenate lowerings, or return the first rejection."""
    merged = Lowering([])
    for result in results:
        if isinstance(result, Rejection):
            return result
        merged.nodes += result.nodes
        merged.rewrites += result.rewrites
        merged.opsets |= result.opsets
        merged.guards += result.guards
    return merged


def _to_reason(answer: object) -> str | None:
    """Convert what a plugin returned to a reason for declining, or None for acceptance."""
    if answer is None or answer is True:
        return None
    if answer is False or answer == "":
        return "no reason given"
    return answer if isinstance(answer, StaticShapesReason) else str(answer)


def _reject_unknown_sizes(shapes: SymbolicShapes) -> dict[ir.Node, Rejection]:
    """Return the rejection of each node whose output sizes do not follow from earlier symbols."""
    rejections = {
        node: Rejection(StaticShapesReason(f"the sizes of {node.op_type} have no expression"))
        for node in shapes.unresolved_nodes
    }
    return rejections | {
        node: Rejection(f"an output shape of {node.op_type} depends on data")
        for node in shapes.data_dependent_nodes
    }


def _find_domain_conflict(capabilities: Capabilities, op: Op) -> str | None:
    """Other domains reuse ONNX's operator names with different semantics."""
    domains = capabilities.domains
    for node in iter_nodes(op.nodes) if domains is not None else ():
        if node.domain and node.domain not in (domains or ()) and onnx.defs.has(node.op_type):
            return (
                f"{node.domain}.{node.op_type} is not ONNX's {node.op_type}, and "
                f"Capabilities.domains does not list {node.domain}"
            )
    return None


def _find_exceeded_capability(
    capabilities: Capabilities, op: Op, shape_explainer: UnknownShapeExplainer
) -> str | None:
    """Return which of the declared `capabilities` an operand of `op` exceeds, if any."""
    dtypes, max_rank = capabilities.dtypes, capabilities.max_rank
    max_bytes = capabilities.max_tensor_bytes
    if capabilities.dynamic_shapes and not (dtypes or max_bytes or max_rank):
        return None
    for operand in filter(None, (*op.inputs, *op.outputs)):
        desc = operand.desc
        if dtypes and desc.dtype is None and (reason := shape_explainer.explain(op, operand.value)):
            return reason
        if dtypes and not operand.is_constant and (desc.dtype is None or desc.dtype not in dtypes):
            return f"the device has no {get_dtype_name(desc.dtype)} type"
        if not capabilities.dynamic_shapes and operand.sizes is None:
            reason = shape_explainer.explain(op, operand.value)
            return (
                reason or "the device needs static shapes, and one here is known only at run time"
            )
        if max_rank and len(desc.shape or ()) > max_rank:
            return f"rank {len(desc.shape or ())} exceeds the device's limit of {max_rank}"
        if max_bytes and (desc.byte_size or 0) > max_bytes:
            return f"a tensor of {desc.byte_size:,} bytes exceeds the limit of {max_bytes:,}"
    return None


def _refine_type(value: ir.Value, replacement: ir.Value) -> None:
    """Copy a missing type or static shape from `replacement`, as a custom operator has none."""
    value.type = value.type or replacement.type
    shape = replacement.shape
    if value.shape is None or (value.shape.is_dynamic() and shape and shape.is_static()):
        value.shape = shape


def _prefix_names(replacement: ir.Model, op: Op, prefix: str) -> None:
    """Prefix the nodes and internal values of `replacement`, so that their names are unique."""
    interface_names = {v.name for v in (*replacement.graph.inputs, *replacement.graph.outputs)}
    # An unchanged constant keeps its name, so that all nodes that read it share one copy.
    constants = {v.name: v.const_value for node in op.nodes for v in node.inputs if v is not None}
    interface_names.update(
        name
        for name, value in replacement.graph.initializers.items()
        if value.const_value is constants.get(name)
    )
    for graph in iter_graphs(replacement.graph):
        values = {*graph.inputs, *graph.initializers.values()}
        for node in graph:
            node.name = prefix + get_name(node)
            node.metadata_props.setdefault(metadata_keys.ORIGIN, get_user_name(op.node))
            if op.source and node.op_type == op.type:
                node.metadata_props.update(op.node.metadata_props)
            values.update(node.outputs)
        for value in values:
            if value.name and value.name not in interface_names:
                value.name = prefix + value.name


def _ensure_output_producers(replacement: ir.Model) -> None:
    """Add an Identity for each output that was folded, since consumers expect a producer node."""
    graph = replacement.graph
    for index, value in enumerate(graph.outputs):
        if value.producer() is None:
            name = get_name(value)
            value.name = f"{name}::folded"
            output = ir.Value(name=name, type=value.type, shape=value.shape)
            graph.append(ir.node("Identity", [value], outputs=[output], name=value.name))
            graph.outputs[index] = output
