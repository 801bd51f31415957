"""Models of several operators or subgraphs: control flow, variables, tables, audio, sparsity."""

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from hal.formats.tflite.parser import parse_model
from tests.formats.tflite.cases import (
    generate_floats,
    generate_input,
    generate_integers,
    generate_weights,
    make_scaled_output,
)
from tests.formats.tflite.writer import (
    RELU,
    SAME,
    SubgraphWriter,
    make_constant,
    make_input,
    make_output,
)

GRAPH_BUILDERS = []
CONV_OPTIONS = {"padding": SAME, "stride_h": 1, "stride_w": 1}


def register_graph(function):
    GRAPH_BUILDERS.append(function)
    return function


def list_operator_types():
    files = [parse_model(build().content, "") for build in GRAPH_BUILDERS]
    return {op.type for file in files for part in file.subgraphs for op in part.operators}


def declare_tensor(*shape, dtype="float32"):
    return make_output(dtype, shape=shape)


def add_var_handle(net, name):
    return net.add_operator("VAR_HANDLE", [], make_output("resource"), shared_name=name)


def add_loop_condition(main, other_inputs, limit):
    """Add the condition subgraph `first value < limit`, and return its index."""
    condition = SubgraphWriter(main)
    count, *_ = condition.set_inputs(declare_tensor(dtype="int32"), *other_inputs)
    return condition.set_outputs(
        condition.add_operator("LESS", [count, make_constant(limit)], make_output("bool"))
    ).subgraph_index


@register_graph
def build_recurrent_loop():
    """An RNN as Keras lowers it: each step reads a row, and writes one into a buffer."""
    net = SubgraphWriter()

    def declare_loop_values():
        return [declare_tensor(1, 3), declare_tensor(4, 3), declare_tensor(4, 3)]

    body = SubgraphWriter(net)
    step, hidden, rows, buffer = body.set_inputs(
        declare_tensor(dtype="int32"), *declare_loop_values()
    )
    row = body.add_operator("GATHER", [rows, step])
    mixed = body.add_operator(
        "FULLY_CONNECTED", [hidden, make_constant(generate_floats(3, 3)), None]
    )
    hidden = body.add_operator(
        "TANH", [body.add_operator("ADD", [mixed, row])], declare_tensor(1, 3)
    )
    start = body.add_operator("PACK", [step, make_constant(0)], values_count=2)
    buffer = body.add_operator(
        "DYNAMIC_UPDATE_SLICE", [buffer, hidden, start], declare_tensor(4, 3)
    )
    body.set_outputs(body.add_operator("ADD", [step, make_constant(1)]), hidden, rows, buffer)
    inputs = [
        make_constant(0),
        make_constant(generate_floats(1, 3)),
        generate_input("float32", 4, 3),
        make_constant(generate_floats(4, 3)),
    ]
    outputs = [make_output("int32"), *declare_loop_values()]
    net.add_operator(
        "WHILE",
        inputs,
        outputs,
        cond_subgraph_index=add_loop_condition(net, declare_loop_values(), 4),
        body_subgraph_index=body.subgraph_index,
    )
    return net.set_outputs(net.add_operator("NEG", [outputs[1]]), outputs[3])


@register_graph
def build_growing_loop():
    net = SubgraphWriter()

    def declare_dynamic_vector():
        return make_output(shape=(1,), shapeSignature=[-1])

    body = SubgraphWriter(net)
    step, items = body.set_inputs(declare_tensor(dtype="int32"), declare_dynamic_vector())
    body.set_outputs(
        body.add_operator("ADD", [step, make_constant(1)]),
        body.add_operator("CONCATENATION", [items, items], declare_dynamic_vector()),
    )
    outputs = [make_output("int32"), declare_dynamic_vector()]
    net.add_operator(
        "WHILE",
        [make_input(1), generate_input("float32", 2)],
        outputs,
        cond_subgraph_index=add_loop_condition(net, [declare_dynamic_vector()], 4),
        body_subgraph_index=body.subgraph_index,
    )
    return net.set_outputs(net.add_operator("ABS", [outputs[1]]))


@register_graph
def build_variable_branch():
    """A counter that starts at 2 selects the branch, and only one branch changes the total."""
    net = SubgraphWriter()
    init, then_branch, else_branch = SubgraphWriter(net), SubgraphWriter(net), SubgraphWriter(net)
    init.add_operator("ASSIGN_VARIABLE", [add_var_handle(init, "count"), make_constant(2)], [])
    init.add_operator(
        "ASSIGN_VARIABLE",
        [add_var_handle(init, "total"), make_constant(np.zeros(3, np.float32))],
        [],
    )
    argument, variable = then_branch.set_inputs(declare_tensor(3), make_output("resource"))
    total = then_branch.add_operator(
        "ADD",
        [then_branch.add_operator("READ_VARIABLE", [variable], declare_tensor(3)), argument],
        declare_tensor(3),
    )
    then_branch.add_operator("ASSIGN_VARIABLE", [variable, total], [])
    then_branch.set_outputs(total)
    else_branch.set_outputs(
        else_branch.add_operator(
            "NEG",
            [else_branch.set_inputs(declare_tensor(3), make_output("resource"))[0]],
            declare_tensor(3),
        )
    )
    net.add_operator("CALL_ONCE", [], [], init_subgraph_index=init.subgraph_index)
    counter = add_var_handle(net, "count")
    count = net.add_operator("READ_VARIABLE", [counter], make_output("int32"))
    net.add_operator(
        "ASSIGN_VARIABLE", [counter, net.add_operator("ADD", [count, make_constant(1)])], []
    )
    even = net.add_operator(
        "EQUAL",
        [net.add_operator("FLOOR_MOD", [count, make_constant(2)]), make_constant(0)],
        make_output("bool"),
    )
    inputs = [even, generate_input("float32", 3), add_var_handle(net, "total")]
    result = net.add_operator(
        "IF",
        inputs,
        declare_tensor(3),
        then_subgraph_index=then_branch.subgraph_index,
        else_subgraph_index=else_branch.subgraph_index,
    )
    return net.set_outputs(result, count)


@register_graph
def build_variable_loop():
    net = SubgraphWriter()
    init, body = SubgraphWriter(net), SubgraphWriter(net)
    init.add_operator(
        "ASSIGN_VARIABLE", [add_var_handle(init, "v"), make_constant(generate_floats(2))], []
    )
    step, argument = body.set_inputs(declare_tensor(dtype="int32"), declare_tensor(2))
    variable = add_var_handle(body, "v")
    total = body.add_operator(
        "ADD", [body.add_operator("READ_VARIABLE", [variable], declare_tensor(2)), argument]
    )
    body.add_operator("ASSIGN_VARIABLE", [variable, total], [])
    body.set_outputs(body.add_operator("ADD", [step, make_constant(1)]), argument)
    net.add_operator("CALL_ONCE", [], [], init_subgraph_index=init.subgraph_index)
    outputs = [make_output("int32"), declare_tensor(2)]
    net.add_operator(
        "WHILE",
        [make_constant(0), generate_input("float32", 2)],
        outputs,
        cond_subgraph_index=add_loop_condition(net, [declare_tensor(2)], 3),
        body_subgraph_index=body.subgraph_index,
    )
    return net.set_outputs(
        net.add_operator("READ_VARIABLE", [add_var_handle(net, "v")], declare_tensor(2)), outputs[0]
    )


@register_graph
def build_streaming_int8():
    """A ring buffer in a quantized variable, as in streaming keyword spotters."""
    net = SubgraphWriter()
    init, frame = SubgraphWriter(net), generate_input("int8", 1, 1, 1, 4)
    start = make_constant(
        np.full((1, 2, 1, 4), frame.zero_point, np.int8), frame.scale, frame.zero_point
    )
    init.add_operator("ASSIGN_VARIABLE", [add_var_handle(init, "ring"), start], [])
    net.add_operator("CALL_ONCE", [], [], init_subgraph_index=init.subgraph_index)
    ring = add_var_handle(net, "ring")
    history = net.add_operator(
        "READ_VARIABLE", [ring], make_output("int8", frame.scale, frame.zero_point, start.shape)
    )
    window = net.add_operator("CONCATENATION", [history, frame], axis=1)
    net.add_operator(
        "ASSIGN_VARIABLE",
        [
            ring,
            net.add_operator(
                "SLICE", [window, make_constant([0, 1, 0, 0]), make_constant([-1] * 4)]
            ),
        ],
        [],
    )
    return net.set_outputs(
        net.add_operator(
            "CONV_2D",
            [window, *generate_weights("int8+", (2, 3, 1, 4))],
            make_scaled_output("int8"),
            **CONV_OPTIONS,
        )
    )


@register_graph
def build_vocabulary_lookup():
    net = SubgraphWriter()
    init, options = SubgraphWriter(net), {"table_id": 3, "key_dtype": 5, "value_dtype": 4}
    table = init.add_operator("HASHTABLE", [], declare_tensor(1, dtype="resource"), **options)
    init.add_operator(
        "HASHTABLE_IMPORT",
        [table, make_constant(["cat", "dog", "cat"]), make_constant(np.int64([4, 7, 9]))],
        [],
    )
    net.add_operator("CALL_ONCE", [], [], init_subgraph_index=init.subgraph_index)
    table = net.add_operator("HASHTABLE", [], declare_tensor(1, dtype="resource"), **options)
    ids = net.add_operator(
        "HASHTABLE_FIND",
        [table, make_input(["dog", "owl", "cat"]), make_constant(np.int64([1]))],
        make_output("int64"),
    )
    return net.set_outputs(
        net.add_operator("GATHER", [make_constant(generate_floats(9, 2)), ids]),
        net.add_operator("HASHTABLE_SIZE", [table], make_output("int64")),
    )


@register_graph
def build_spectrogram():
    net = SubgraphWriter()
    frames = net.add_operator(
        "RFFT2D",
        [generate_input("float32", 3, 1, 50), make_constant([1, 64])],
        make_output("complex64"),
    )
    frames = net.add_operator("RESHAPE", [frames, make_constant([3, 33])])
    spectrum = net.add_operator(
        "RFFT2D", [generate_input("float32", 5, 9), make_constant([4, 8])], make_output("complex64")
    )
    parts = [net.add_operator(op_type, [spectrum], make_output()) for op_type in ("REAL", "IMAG")]
    return net.set_outputs(net.add_operator("COMPLEX_ABS", [frames], make_output()), *parts)


def _make_sparse_level(size=0, segments=None, indices=None):
    level = schema.DimensionMetadataT(format=int(segments is not None), denseSize=size)
    if segments is not None:
        level.arraySegmentsType, level.arraySegments = 1, schema.Int32VectorT(values=segments)
        level.arrayIndicesType, level.arrayIndices = 3, schema.Uint8VectorT(values=indices)
    return level


@register_graph
def build_sparse_weights():
    net = SubgraphWriter()
    rows = schema.SparsityParametersT(
        [0, 1], [], [_make_sparse_level(3), _make_sparse_level(0, [0, 2, 2, 3], [0, 3, 1])]
    )
    weights = make_constant(generate_floats(3).astype(np.float16), shape=[3, 4], sparsity=rows)
    dense = net.add_operator("DEQUANTIZE", [net.add_operator("DENSIFY", [weights])], make_output())
    levels = [
        _make_sparse_level(2),
        _make_sparse_level(0, [0, 1, 3], [1, 0, 2]),
        _make_sparse_level(2),
        _make_sparse_level(2),
    ]
    blocks = make_constant(
        generate_floats(12),
        shape=[4, 6],
        sparsity=schema.SparsityParametersT([0, 1, 2, 3], [0, 1], levels),
    )
    pairs = (
        (generate_input("float32", 2, 4), dense),
        (generate_input("float32", 2, 6), net.add_operator("DENSIFY", [blocks])),
    )
    return net.set_outputs(*(net.add_operator("FULLY_CONNECTED", [*pair, None]) for pair in pairs))


@register_graph
def build_composite():
    net = SubgraphWriter()
    body = SubgraphWriter(net)
    body.set_outputs(
        body.add_operator(
            "MUL",
            list(body.set_inputs(declare_tensor(2, 3), declare_tensor(3))),
            declare_tensor(2, 3),
        )
    )
    options = {"decomposition_subgraph_index": body.subgraph_index, "composite_attributes": [0]}
    inputs = [generate_input("float32", 2, 3), generate_input("float32", 3)]
    return net.set_outputs(
        net.add_operator(
            "STABLEHLO_COMPOSITE", inputs, declare_tensor(2, 3), name="acme", **options
        )
    )


@register_graph
def build_squeeze_and_excite():
    """Includes the batch size arithmetic that Keras emits for a Reshape."""
    net, image = (
        SubgraphWriter(),
        make_input(generate_floats(1, 6, 6, 3), shapeSignature=[-1, -1, -1, 3]),
    )
    options = CONV_OPTIONS | {"stride_h": 2, "fused_activation_function": RELU}
    features = net.add_operator(
        "CONV_2D", [image, *generate_weights("float32", (4, 3, 3, 3))], **options
    )
    pooled = net.add_operator("MEAN", [features, make_constant([1, 2])])
    sizes = net.add_operator("SHAPE", [features], make_output("int32"), out_type=2)
    batch = net.add_operator(
        "STRIDED_SLICE",
        [sizes, make_constant([0]), make_constant([1]), make_constant([1])],
        shrink_axis_mask=1,
    )
    sizes = net.add_operator(
        "PACK", [batch, make_constant(1), make_constant(1), make_constant(4)], values_count=4
    )
    pooled = net.add_operator(
        "RESHAPE", [pooled, sizes], make_output(shape=(1, 1, 1, 4), shapeSignature=[-1, 1, 1, 4])
    )
    gate = net.add_operator(
        "LOGISTIC",
        [
            net.add_operator(
                "CONV_2D", [pooled, *generate_weights("float32", (4, 1, 1, 4))], **CONV_OPTIONS
            )
        ],
    )
    scaled = net.add_operator(
        "ADD", [net.add_operator("MUL", [features, gate]), make_constant(generate_floats(4))]
    )
    return net.set_outputs(
        net.add_operator(
            "CONV_2D", [scaled, *generate_weights("float32", (2, 1, 1, 4))], **CONV_OPTIONS
        )
    )


@register_graph
def build_data_dependent_shape():
    net, values = SubgraphWriter(), generate_input("float32", 12)
    indices = net.add_operator(
        "WHERE",
        [net.add_operator("GREATER", [values, make_constant(0.0)], make_output("bool"))],
        make_output("int64"),
    )
    return net.set_outputs(
        net.add_operator("EXP", [net.add_operator("GATHER_ND", [values, indices])])
    )


@register_graph
def build_quantized_output():
    net = SubgraphWriter()
    rows = net.add_operator(
        "RESHAPE",
        [net.add_operator("ROUND", [generate_input("float32", 2, 6)]), make_constant([3, 4])],
    )
    return net.set_outputs(net.add_operator("QUANTIZE", [rows], make_scaled_output("int8")))


@register_graph
def build_blockwise_weights():
    net = SubgraphWriter()
    table, weights = (
        net.make_blockwise_constant(
            generate_integers("int8", n, 64, low=-8, high=7),
            np.float16(generate_floats(n, 2, low=0.1)),
        )
        for n in (3, 8)
    )
    rows = net.add_operator("EMBEDDING_LOOKUP", [make_input([2, 0]), table], make_output())
    return net.set_outputs(
        rows,
        net.add_operator(
            "FULLY_CONNECTED",
            [generate_input("float32", 2, 64), weights, make_constant(generate_floats(8))],
        ),
    )


def build_keras_layer(
    cell, steps=5, batch=2, sequences=True, weights=None, transform=None, limit=None
):
    """Build a converted Keras 3 recurrent layer. `transform` modifies the next hidden state.

    With a `limit`, the number of steps is an input, and the sequences' lengths are dynamic.
    """
    net, size, count = SubgraphWriter(), 4, {"LSTM": 4, "GRU": 3, "RNN": 1}[cell]

    def declare_loop_values():
        states = [declare_tensor(batch, size) for _ in range(1 + (cell == "LSTM"))]
        specs = [
            declare_tensor(steps if sequences else 1, batch, size),
            declare_tensor(steps, batch, 3),
            *states,
        ]
        for spec in specs[1 - sequences : 2] if limit else ():
            spec.fields = {"shapeSignature": [-1, *spec.shape[1:]]}
        return [*specs, declare_tensor(dtype="int32")]

    body = SubgraphWriter(net)
    step, buffer, rows, hidden, *memory, end = body.set_inputs(
        declare_tensor(dtype="int32"), *declare_loop_values()
    )

    def add_cell_op(op_type, *inputs, **options):
        return body.add_operator(op_type, list(inputs), declare_tensor(batch, size), **options)

    def add_projection(value, depth):
        layer = generate_weights(weights or "float32", (count * size, depth))
        result = declare_tensor(batch, count * size)
        return body.add_operator(
            "FULLY_CONNECTED", [value, *layer], result, asymmetric_quantize_inputs=True
        )

    def split_gates(value):
        parts = [declare_tensor(batch, size) for _ in range(count)]
        return body.add_operator("SPLIT", [make_constant(1), value], parts, num_splits=count)

    input_projection = add_projection(
        body.add_operator("GATHER", [rows, step], declare_tensor(batch, 3)), 3
    )
    hidden_projection = add_projection(hidden, size)
    if cell == "GRU":
        bounds = [
            (make_constant([0, n * size]), make_constant([0, (n + 1) % 3 * size])) for n in range(3)
        ]
        (z, r, n), (hz, hr, hn) = (
            split_gates(input_projection),
            (
                add_cell_op(
                    "STRIDED_SLICE",
                    hidden_projection,
                    *pair,
                    make_constant([1, 1]),
                    begin_mask=1,
                    end_mask=mask,
                )
                for pair, mask in zip(bounds, (1, 1, 3), strict=True)
            ),
        )
        update, reset = (
            add_cell_op("LOGISTIC", add_cell_op("ADD", *pair)) for pair in ((z, hz), (r, hr))
        )
        new = add_cell_op("TANH", add_cell_op("ADD", n, add_cell_op("MUL", reset, hn)))
        hidden = add_cell_op(
            "ADD",
            add_cell_op("MUL", update, hidden),
            add_cell_op("MUL", add_cell_op("SUB", make_constant(1.0), update), new),
        )
    else:
        total = body.add_operator(
            "ADD",
            [
                body.add_operator("ADD", [input_projection, hidden_projection]),
                make_constant(generate_floats(count * size)),
            ],
        )
        if cell == "RNN":
            hidden = add_cell_op("TANH", total)
        else:
            i, f, g, o = split_gates(total)
            retained = add_cell_op("MUL", add_cell_op("LOGISTIC", f), memory[0])
            memory = [
                add_cell_op(
                    "ADD",
                    retained,
                    add_cell_op("MUL", add_cell_op("LOGISTIC", i), add_cell_op("TANH", g)),
                )
            ]
            hidden = add_cell_op("MUL", add_cell_op("LOGISTIC", o), add_cell_op("TANH", memory[0]))
    hidden = transform(add_cell_op, hidden, step) if transform else hidden
    next_step = body.add_operator("ADD", [step, make_constant(1)])
    row = body.add_operator(
        "RESHAPE", [hidden, make_constant([1, batch, size])], declare_tensor(1, batch, size)
    )
    if sequences:
        head_size, tail_start = (
            body.add_operator(
                "CONCATENATION",
                [body.add_operator("RESHAPE", [t, make_constant([1])]), make_constant([fill] * 2)],
            )
            for t, fill in ((step, -1), (next_step, 0))
        )
        head = body.add_operator("SLICE", [buffer, make_constant([0] * 3), head_size])
        tail = body.add_operator("SLICE", [buffer, tail_start, make_constant([-1] * 3)])
        row = body.add_operator(
            "CONCATENATION", [head, row, tail], declare_tensor(steps, batch, size)
        )
    body.set_outputs(next_step, row, rows, hidden, *memory, end)
    condition = SubgraphWriter(net)
    count, *_, end = condition.set_inputs(declare_tensor(dtype="int32"), *declare_loop_values())
    condition.set_outputs(condition.add_operator("LESS", [count, end], make_output("bool")))
    inputs = [
        make_constant(0),
        *(make_input(generate_floats(*v.shape), **v.fields) for v in declare_loop_values()[:-1]),
    ]
    outputs = [make_output("int32"), *declare_loop_values()]
    indices = {
        "cond_subgraph_index": condition.subgraph_index,
        "body_subgraph_index": body.subgraph_index,
    }
    net.add_operator("WHILE", [*inputs, limit or make_constant(steps)], outputs, **indices)
    return net.set_outputs(*outputs[:2], *outputs[3:-1])


@register_graph
def build_keras_gru():
    return build_keras_layer("GRU")


@register_graph
def build_keras_hybrid_lstm():
    return build_keras_layer("LSTM", batch=1, weights="hybrid+")


def build_custom_operator(options):
    net = SubgraphWriter()
    middle = net.add_operator(
        "AcmeScale",
        [net.add_operator("ABS", [generate_input("float32", 2, 3)])],
        declare_tensor(2, 3),
        custom=options,
    )
    return net.set_outputs(net.add_operator("NEG", [middle]))
