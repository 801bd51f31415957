"""Tracks the batch axis through a graph by abstract interpretation.

The inputs' first axis has the symbolic size `BATCH`. Each operator's rule derives its outputs'
shapes, and refuses if it cannot prove that rows stay independent. No rule means a refusal.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import count

import onnx_ir as ir

from hal.descriptors import Dim
from hal.graph.shape_inference import copy_with_input_shapes
from hal.graph.traversal import get_dependencies, get_name, iter_nodes
from hal.graph.value_info import get_constant, get_shape
from hal.runtime.scheduling.rows import compute_rules, layout_rules
from hal.runtime.scheduling.rows.shape_arithmetic import fold_elements, infer_index_range
from hal.runtime.scheduling.rows.sizes import (
    BATCH,
    ONE,
    UNKNOWN,
    Shape,
    Size,
    create_symbol,
    multiply_all,
)
from hal.runtime.scheduling.rows.values import (
    MAX_ELEMENT_COUNT,
    AbstractValue,
    NodeContext,
    RowDependenceError,
    convert_numbers,
    create_elements,
    match_dimensions,
    normalize_axis,
    replace_dimension,
    require,
)

RULES = layout_rules.RULES | compute_rules.RULES
_RANDOM_PREFIXES = ("Random", "Bernoulli", "Multinomial")


class NodeRefusedError(Exception):
    """A `RowDependenceError` with the name of its node."""


def find_row_dependence(model: ir.Model, shapes: Mapping[str, Sequence[Dim]]) -> str | None:
    """Return why the rows of `model` are not proven independent, or None if they are.

    `shapes` has the shape of every input. The first axis of each is the batch axis.
    """
    try:
        results = infer_output_values(model, shapes)
    except NodeRefusedError as error:
        return str(error)
    for output, result in zip(model.graph.outputs, results, strict=True):
        node = output.producer()
        subject = f"output {output.name!r}" + (f" of {_format_node(node)}" if node else "")
        if (result.shape or ())[:1] != (BATCH,):
            return f"the first axis of {subject} is not the batch axis"
        if result.depends_on_position:
            return result.position_error or f"{subject} depends on a row's index in the batch"
    return None


def infer_output_values(
    model: ir.Model, shapes: Mapping[str, Sequence[Dim]]
) -> list[AbstractValue]:
    """Return what is known about each output of `model`. Raises `NodeRefusedError`."""
    inputs = model.graph.inputs
    if any(get_shape(value) != tuple(shapes[get_name(value)]) for value in inputs):
        model = copy_with_input_shapes(model, shapes)
    arguments = [_describe_input(get_name(value), shapes[get_name(value)]) for value in inputs]
    return _Interpreter(model).run_graph(model.graph, arguments)


def _format_node(node: ir.Node) -> str:
    return f"node {node.name!r} ({node.op_type})"


def _describe_input(name: str, shape: Sequence[Dim]) -> AbstractValue:
    """Inputs agree on a named dimension only where `InputValidator` enforces that."""
    sizes = [BATCH]
    for axis, dim in enumerate(shape[1:], 1):
        identity = (dim,) if dim and shape.count(dim) == 1 else (name, axis)
        sizes.append(Size(dim) if isinstance(dim, int) else create_symbol("input", *identity))
    return AbstractValue(tuple(sizes))


def _describe_constant(value: ir.Value) -> AbstractValue:
    tensor = value.const_value
    if tensor is None:
        return AbstractValue()
    array = get_constant(value) if tensor.size <= MAX_ELEMENT_COUNT else None
    if array is not None and array.dtype.kind in "biuf":
        return create_elements(convert_numbers(array))
    return AbstractValue(tuple(map(Size, tensor.shape.numpy())))


def _is_random(node: ir.Node) -> bool:
    if node.op_type == "Dropout" and any(node.inputs[2:]):
        training_mode = get_constant(node.inputs[2])
        return training_mode is None or bool(training_mode.any())
    return node.op_type.startswith(_RANDOM_PREFIXES)


def _require_row_data(value: AbstractValue, role: str) -> Shape | None:
    """Return the shape of a value that crosses control flow, where its elements are untracked."""
    is_tracked = value.depends_on_batch_size or value.depends_on_position
    require(not is_tracked, f"has {role} that depends on the batch size or the row index")
    return value.shape


def _merge_shapes(first: Shape | None, second: Shape | None) -> Shape | None:
    """Return a shape that describes both alternatives."""
    if first is None or second is None or len(first) != len(second):
        has_batch = any(size.has_batch for size in (*(first or ()), *(second or ())))
        require(not has_batch, "can produce values of different ranks")
        return None
    for left, right in zip(first, second, strict=True):
        is_same = left == right or not (left.has_batch or right.has_batch)
        require(is_same, "can produce values with different batch axes")
    return tuple(a if a == b else UNKNOWN for a, b in zip(first, second, strict=True))


class _Interpreter:
    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self._values: dict[ir.Value, AbstractValue] = {}
        self._symbol_ids = count()

    def run_graph(self, graph: ir.Graph, arguments: Sequence[AbstractValue]) -> list[AbstractValue]:
        self._values.update(zip(graph.inputs, arguments, strict=True))
        for node in graph:
            try:
                self._run_node(node)
            except RowDependenceError as error:
                raise NodeRefusedError(f"{_format_node(node)} {error}") from None
        return [self._get_value(output) for output in graph.outputs]

    def _get_value(self, value: ir.Value) -> AbstractValue:
        if value not in self._values:
            self._values[value] = _describe_constant(value)
        return self._values[value]

    def _create_context(self, node: ir.Node) -> NodeContext:
        inputs = [None if value is None else self._get_value(value) for value in node.inputs]
        return NodeContext(node, self._model.opset_imports.get(node.domain, 0), inputs)

    def _run_node(self, node: ir.Node) -> None:
        require(not any(map(_is_random, iter_nodes([node]))), "draws random numbers")
        is_shared = all(self._get_value(value).is_shared for value in get_dependencies(node))
        try:
            results = self._infer_outputs(self._create_context(node))
        except (RowDependenceError, NodeRefusedError, ValueError, LookupError) as error:
            # Any deterministic function of shared values is shared, whatever its shape.
            if not is_shared:
                if isinstance(error, ValueError | LookupError):
                    raise RowDependenceError("has inputs of unexpected shapes") from error
                raise
            results = []
        for index, output in enumerate(node.outputs):
            if index < len(results):
                self._values[output] = self._fill_unknown_dimensions(results[index], output)
            elif is_shared:
                self._values[output] = self._fill_unknown_dimensions(AbstractValue(), output)
            else:
                is_used = output.uses() or output.is_graph_output()
                require(not is_used, f"has no batching rule for output {index}")

    def _fill_unknown_dimensions(
        self, value: AbstractValue, output: ir.Value | None = None
    ) -> AbstractValue:
        """Replace unknown dimensions with ONNX's inferred constants, or with new symbols."""
        inferred = None
        # A subgraph's shapes can derive from its declared inputs, which nothing checks.
        if output and output.graph is self._model.graph and isinstance(output.type, ir.TensorType):
            inferred = get_shape(output)
        shape = value.shape
        if shape is None:
            if inferred is None:
                return value
            shape = (UNKNOWN,) * len(inferred)
        if inferred is None or len(inferred) != len(shape):
            inferred = (None,) * len(shape)
        batch_sizes = [size for size in shape if size.has_batch]
        require(sum(size.batch_power for size in batch_sizes) <= 1, "combines pairs of rows")
        is_linear = all(size.is_nonnegative for size in batch_sizes)
        require(is_linear, "has an output size that is not proportional to the batch size")
        sizes = (
            size if size.is_nonnegative else self._create_dimension(dim)
            for size, dim in zip(shape, inferred, strict=True)
        )
        return replace(value, shape=tuple(sizes))

    def _create_dimension(self, dim: Dim) -> Size:
        return Size(dim) if isinstance(dim, int) else create_symbol(next(self._symbol_ids))

    def _infer_outputs(self, context: NodeContext) -> list[AbstractValue]:
        node = context.node
        name = f"{node.domain}.{node.op_type}" if node.domain else node.op_type
        match name:
            case "Shape":
                start, end = context.get_attribute("start", 0), context.get_attribute("end")
                sizes = context.get_shape()[start:end]
                return [create_elements([size.with_outer(ONE) for size in sizes])]
            case "Size":
                return [create_elements(multiply_all(context.get_shape()))]
            case "CastLike":  # reads only the type of its second input
                name, context = "Cast", replace(context, inputs=context.inputs[:1])
            case "If":
                return self._run_if(context)
            case "Loop":
                return self._run_loop(context)
            case "Scan" if context.opset >= 9:
                return self._run_scan(context)
        return fold_elements(context) or _apply_rule(name, context)

    def _run_if(self, context: NodeContext) -> list[AbstractValue]:
        require(context.get_input(0).is_shared, "has a condition that depends on the batch")
        branches = [context.get_attribute(name) for name in ("then_branch", "else_branch")]
        elements = context.get_input(0).elements
        if elements is not None and (condition := elements.item().constant) is not None:
            return self.run_graph(branches[0 if condition else 1], [])
        then_shapes, else_shapes = (
            [_require_row_data(value, "a result") for value in self.run_graph(branch, [])]
            for branch in branches
        )
        return [AbstractValue(shape) for shape in map(_merge_shapes, then_shapes, else_shapes)]

    def _run_body(
        self,
        context: NodeContext,
        states: Sequence[AbstractValue],
        before: Sequence[AbstractValue] = (),
        after: Sequence[AbstractValue] = (),
    ) -> tuple[list[AbstractValue], list[AbstractValue]]:
        """Return a loop's final states and scan outputs, once the states' shapes are invariant."""
        shapes = [_require_row_data(state, "a state") for state in states]
        while True:
            states = [self._fill_unknown_dimensions(AbstractValue(shape)) for shape in shapes]
            results = self.run_graph(context.get_attribute("body"), [*before, *states, *after])
            result_shapes = [_require_row_data(result, "a result") for result in results]
            merged_shapes = list(map(_merge_shapes, shapes, result_shapes))
            if merged_shapes == shapes:
                scan_outputs = map(AbstractValue, result_shapes[len(shapes) :])
                return list(map(AbstractValue, shapes)), list(scan_outputs)
            shapes = merged_shapes

    def _run_loop(self, context: NodeContext) -> list[AbstractValue]:
        reason = "has a trip count that depends on the batch"
        require(all(value.is_shared for value in context.inputs[:2] if value), reason)
        # The condition is a state of unknown rank, so it cannot acquire a batch axis.
        states = [AbstractValue(), *map(context.get_input, range(2, len(context.inputs)))]
        states, scan_outputs = self._run_body(context, states, before=[AbstractValue(())])
        return states[1:] + [_insert_axis(value, 0, UNKNOWN) for value in scan_outputs]

    def _run_scan(self, context: NodeContext) -> list[AbstractValue]:
        inputs = list(map(context.get_input, range(len(context.inputs))))
        state_count = len(inputs) - context.get_attribute("num_scan_inputs")
        input_axes = context.get_attribute("scan_input_axes", [0] * (len(inputs) - state_count))
        slices, length = [], UNKNOWN
        for index, axis in enumerate(input_axes, state_count):
            _require_row_data(inputs[index], "an input")
            shape = context.get_shape(index)
            slices.append(AbstractValue(replace_dimension(shape, axis)))
            length = match_dimensions(length, shape[axis])
        states, scan_outputs = self._run_body(context, inputs[:state_count], after=slices)
        output_axes = context.get_attribute("scan_output_axes", [0] * len(scan_outputs))
        pairs = zip(scan_outputs, output_axes, strict=True)
        return states + [_insert_axis(value, axis, length) for value, axis in pairs]


def _insert_axis(value: AbstractValue, axis: int, size: Size) -> AbstractValue:
    if value.shape is None:
        return value
    axis = normalize_axis(axis, len(value.shape) + 1)
    return AbstractValue((*value.shape[:axis], size, *value.shape[axis:]))


def _apply_rule(name: str, context: NodeContext) -> list[AbstractValue]:
    if (rule := RULES.get(name)) is None:
        raise RowDependenceError("has no batching rule")
    inputs = {index: value for index, value in enumerate(context.inputs) if value}
    for index, value in inputs.items():
        if value.depends_on_batch_size:
            require(index in rule.size_inputs, f"uses the batch size as a value in input {index}")
        elif not value.is_shared:
            require(index in rule.batched_inputs, f"takes its input {index} from the batch")
    shapes = rule.infer_shapes(context)
    indices = infer_index_range(context)
    position_error = next(filter(None, (value.position_error for value in inputs.values())), None)
    positional = [index for index, value in inputs.items() if value.depends_on_position]
    if indices is None and positional != ([1] if layout_rules.is_row_local_lookup(context) else []):
        position_error = position_error or _format_position_error(context)
    results = [
        AbstractValue(shape, None, None if position_error else indices, position_error)
        for shape in (shapes if isinstance(shapes, list) else [shapes])
    ]
    if name == "Range" and indices is None and not results[0].is_shared:
        results = [replace(results[0], position_error=_format_position_error(context))]
    if not all(value.is_shared for value in inputs.values()):
        require(not any(result.is_shared for result in results), "removes the batch axis")
    return results


def _format_position_error(context: NodeContext) -> str:
    return f"{_format_node(context.node)} uses a row's index in the batch as a value"
