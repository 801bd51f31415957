"""Control flow, resource variables and hash tables."""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np
from onnx_ir import Value

from hal.descriptors import Array
from hal.errors import DeclineError
from hal.formats.tflite.context import OperatorContext, register_converter
from hal.formats.tflite.emitter import Emitter, create_constant, get_dtype, get_shape, set_type
from hal.formats.tflite.ops.sequence_loops import try_convert_sequence_loop
from hal.formats.tflite.records import Shape
from hal.formats.tflite.tensors import Tensor
from hal.formats.tflite.translator import convert_subgraph
from hal.formats.tflite.variables import LoopVariables, ModelVariables, Variables


def _get_arguments(op: OperatorContext, start: int = 0) -> list[Tensor]:
    return [op[index] for index in range(start, len(op.inputs))]


def _unify_shapes(*shapes: Shape | None) -> Shape | None:
    """Return the most specific shape that is compatible with all `shapes`."""
    ranked = [shape for shape in shapes if shape is not None]
    if len(ranked) < len(shapes) or len(set(map(len, ranked))) > 1:
        return None
    return tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*ranked, strict=True))


def _to_bool_scalar(emit: Emitter, tensor: Tensor) -> Value:
    return emit.reshape(emit.cast(tensor.get_value(emit), bool), [])


@register_converter("STABLEHLO_COMPOSITE")
def _convert_composite(op: OperatorContext) -> None:
    scope = op.scope.create_child(op.options["decomposition_subgraph_index"])
    results = convert_subgraph(scope, _get_arguments(op))
    for index, (result, info) in enumerate(zip(results, op.outputs, strict=True)):
        op.results[index] = result.create_alias(info)


@register_converter("IF")
def _convert_if(op: OperatorContext) -> None:
    """A variable that either branch assigns becomes an extra output of both."""
    condition, count = _to_bool_scalar(op.emit, op[0]), len(op.outputs)
    branches = []
    for name in ("then", "else"):
        emit = op.emit.create_nested()
        variables = Variables(emit, op.scope.variables)
        scope = op.scope.create_child(op.options[f"{name}_subgraph_index"], emit, variables)
        results = convert_subgraph(scope, _get_arguments(op, 1))
        if len(results) != count:
            raise ValueError(f"its {name} branch has {len(results)} outputs, expected {count}")
        branches.append((emit, variables, results))
    assigned = branches[0][1].assigned | branches[1][1].assigned
    for emit, variables, results in branches:
        for tensor in (*results, *(variables.read_variable(*item) for item in assigned.items())):
            emit.add_output(tensor.get_value(emit))
    then_graph, else_graph = (emit.graph for emit, _, _ in branches)
    if not then_graph.outputs:
        return
    attrs = {"then_branch": then_graph, "else_branch": else_graph}
    outputs = op.emit.add_untyped("If", [condition], attrs, output_count=len(then_graph.outputs))
    for value, a, b in zip(outputs, then_graph.outputs, else_graph.outputs, strict=True):
        set_type(value, get_dtype(a), _unify_shapes(get_shape(a), get_shape(b)))
    for index in range(count):
        op.set_output(outputs[index], index=index)
    for (key, info), value in zip(assigned.items(), outputs[count:], strict=True):
        op.scope.variables.assign_variable(key, Tensor.from_value(info, value))


@register_converter("WHILE")
def _convert_while(op: OperatorContext) -> None:
    """The condition subgraph is converted twice: before the Loop, and at the end of its body."""
    if try_convert_sequence_loop(op):
        return
    scope, arguments = op.scope, _get_arguments(op)
    condition_index, body_index = (op.options[f"{n}_subgraph_index"] for n in ("cond", "body"))
    body = scope.session.get_subgraph(body_index)

    def emit_condition(tensors: list[Tensor], emit: Emitter, variables: Variables) -> Value:
        condition_scope = scope.create_child(condition_index, emit, variables)
        return _to_bool_scalar(emit, convert_subgraph(condition_scope, tensors)[0])

    entry_condition = emit_condition(arguments, op.emit, scope.variables)
    emit = op.emit.create_nested()
    emit.add_input("iteration", np.dtype(np.int64), ())
    emit.add_input("condition", np.dtype(bool), ())
    # The body reads loop-invariant arguments, such as weights and handles, from the outer graph.
    body_arguments, carried = list(arguments), {}
    for slot, (tensor, input_index, output_index) in enumerate(
        zip(arguments, body.inputs, body.outputs, strict=True)
    ):
        if input_index != output_index and tensor.handle is None:
            value = carried[slot] = tensor.get_value(op.emit)
            declared = (body.tensors[i].shape_signature for i in (input_index, output_index))
            shape = _unify_shapes(get_shape(value), *declared)
            if shape is None and get_shape(value) is not None:
                shape = (None,) * tensor.rank
            name = body.tensors[input_index].name or "carried"
            body_input = emit.add_input(name, get_dtype(value), shape)
            body_arguments[slot] = Tensor.from_value(tensor.info, body_input)
    variables = LoopVariables(emit, scope.variables)
    results = convert_subgraph(scope.create_child(body_index, emit, variables), body_arguments)
    emit.add_output(emit_condition(results, emit, variables))
    updated_variables = [variables.current[key] for key in variables.entry_values]
    for tensor in (*(results[slot] for slot in carried), *updated_variables):
        emit.add_output(tensor.get_value(emit))
    initial_values = [*carried.values(), *variables.entry_values.values()]
    if not initial_values:
        raise DeclineError("its body has no loop-carried value")
    inputs, graph = [None, entry_condition, *initial_values], emit.graph
    outputs = op.emit.add_untyped("Loop", inputs, {"body": graph}, output_count=len(initial_values))
    for value, first, last in zip(outputs, graph.inputs[2:], graph.outputs[1:], strict=True):
        set_type(value, get_dtype(first), _unify_shapes(get_shape(first), get_shape(last)))
    final_values = iter(outputs)
    for slot, info in enumerate(op.outputs):
        if slot in carried:
            op.set_output(_pin_shape(op.emit, next(final_values), info.shape_signature), index=slot)
        else:
            op.results[slot] = arguments[slot].create_alias(info)
    for key, value in zip(variables.entry_values, final_values, strict=True):
        info = variables.current[key].info
        value = _pin_shape(op.emit, value, info.shape_signature)
        scope.variables.assign_variable(key, Tensor.from_value(info, value))


def _pin_shape(emit: Emitter, value: Value, declared: Shape) -> Value:
    """Restate a static shape with a Reshape, since ONNX infers none for loop-carried values."""
    shape = get_shape(value)
    if shape is None or shape != declared or None in shape:
        return value
    return emit("Reshape", value, [size or 0 for size in shape], allowzero=1, auxiliary=True)


@register_converter("CALL_ONCE")
def _convert_call_once(op: OperatorContext) -> None:
    """The values that its subgraph assigns become the variables' initial values."""
    model_variables = op.scope.variables
    if not isinstance(model_variables, ModelVariables):
        raise DeclineError("it is not supported inside a control-flow body")
    variables = Variables(op.emit)
    convert_subgraph(op.scope.create_child(op.options["init_subgraph_index"], None, variables), [])
    model_variables.initial |= variables.current


@register_converter("VAR_HANDLE")
def _convert_var_handle(op: OperatorContext) -> None:
    name = "/".join(filter(None, (op.options["container"], op.options["shared_name"])))
    op.results[0] = Tensor(op.outputs[0], handle=name)


@register_converter("HASHTABLE")
def _convert_hashtable(op: OperatorContext) -> None:
    op.results[0] = Tensor(op.outputs[0], handle=op.options["table_id"])


def _get_handle(op: OperatorContext) -> Hashable:
    """Return the resource key in input 0. Old converters wrote it as an integer constant."""
    return op.get_int_list(0, "handle")[0] if op[0].handle is None else op[0].handle


@register_converter("READ_VARIABLE")
def _convert_read_variable(op: OperatorContext) -> None:
    info = op.outputs[0]
    op.results[0] = op.scope.variables.read_variable(_get_handle(op), info).create_alias(info)


@register_converter("ASSIGN_VARIABLE")
def _convert_assign_variable(op: OperatorContext) -> None:
    op.scope.variables.assign_variable(_get_handle(op), op[1])


@register_converter("HASHTABLE_IMPORT")
def _convert_hashtable_import(op: OperatorContext) -> None:
    keys, values = (op.get_constant(index, "keys and values").reshape(-1) for index in (1, 2))
    if keys.size != values.size:
        raise ValueError(f"it has {keys.size} keys but {values.size} values")
    _, indices = np.unique(keys, return_index=True)  # The first of duplicate keys wins.
    op.scope.session.hash_tables.setdefault(_get_handle(op), (keys[indices], values[indices]))


def _get_hash_table(op: OperatorContext) -> tuple[Array, Array]:
    if (table := op.scope.session.hash_tables.get(_get_handle(op))) is None:
        raise DeclineError("its hash table is not initialized from constants")
    return table


@register_converter("HASHTABLE_SIZE")
def _convert_hashtable_size(op: OperatorContext) -> None:
    op.set_output(create_constant(np.array([_get_hash_table(op)[0].size], np.int64)))


@register_converter("HASHTABLE_FIND")
def _convert_hashtable_find(op: OperatorContext) -> None:
    (keys, values), x = _get_hash_table(op), op.get_raw(1)
    op.emit.state.memory_budget.consume(64 * keys.size)
    attrs: dict[str, object] = {}
    for name, array in (("keys", keys), ("values", values)):
        attrs[f"{name}_{'strings' if array.dtype.kind == 'O' else 'int64s'}"] = array.tolist()
    default = op.get_constant(2, "default value").reshape(-1).tolist()[0]
    attrs["default_string" if isinstance(default, str) else "default_int64"] = default
    (result,) = op.emit.add_untyped("LabelEncoder", [x], attrs, domain="ai.onnx.ml")
    op.set_output(set_type(result, values.dtype, get_shape(x)))
