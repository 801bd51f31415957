"""Runs a small LSTM with a clipped cell state on the LSTM kernel, up to the first wrong step.

Keras 2 sets `cell_clip` on each fused TFLite LSTM. ONNX's LSTM has no such clip, so the layer is
imported as a Scan, in which a small layer spends 90% of its time on node dispatch. The clip rarely
changes the outputs, because tanh is saturated where it applies. So the LSTM kernel runs
speculatively, all its steps are verified at once, and the Scan runs from the first mismatch.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from hal.plugin import Op, get_constant, graph_pass
from hal_cpu.ort.graph_editor import GraphEditor, find_nodes, match_producer_chain

_BODY_OP_TYPES = "Gemm Split Sigmoid Sigmoid Tanh Mul Mul Add Clip Sigmoid Tanh Mul Identity"
"""The importer's Scan body for a layer without peepholes, projection or normalization."""
_MAX_CELL_COUNT = 80
_MIN_STEP_COUNT = 12
_STEP_TOLERANCE = 1e-6
"""The rounding difference between ONNX Runtime's kernels for one step."""


@graph_pass
def speculate_clipped_lstms(model: ir.Model) -> None:
    """Put a speculative LSTM and its verification before the Scan of each such layer."""
    editor = GraphEditor(model.graph, "clipped_lstm")
    for scan in find_nodes(model, "Scan"):
        if scan.inputs[0] and scan.inputs[0].dtype == ir.DataType.FLOAT:
            _speculate_layer(editor, scan)
    if editor.nodes:
        editor.remove_unused()


def _speculate_layer(editor: GraphEditor, scan: ir.Node) -> None:
    """Rewrite `scan` if it is a small clipped LSTM."""
    body = scan.attributes["body"].as_graph()
    if Op(scan, {}).source != "tflite.UNIDIRECTIONAL_SEQUENCE_LSTM":
        return
    if " ".join(node.op_type for node in body) != _BODY_OP_TYPES:
        return
    hidden, cell, input_sums = scan.inputs
    input_projection = match_producer_chain(input_sums, "Add", "MatMul")
    step_count, batch = (
        input_sums.shape[:2] if input_sums is not None and input_sums.shape else (None, None)
    )
    if not input_projection or not isinstance(step_count, int) or step_count < _MIN_STEP_COUNT:
        return
    bias, weights, recurrent = (
        get_constant(node.inputs[1]) for node in (*input_projection, body[0])
    )
    cell_clip = get_constant(body[8].inputs[2])
    if bias is None or weights is None or recurrent is None or cell_clip is None or cell_clip < 1:
        return
    cell_count = recurrent.shape[1]
    if cell_count > _MAX_CELL_COUNT:
        return

    builder = editor.insert_before(scan)
    add = builder.add
    hidden, cell = add("Unsqueeze", hidden, [0]), add("Unsqueeze", cell, [0])
    # ONNX has the output gate second, and TFLite last.
    gate_order = np.arange(4 * cell_count).reshape(1, 4, cell_count)[:, [0, 3, 1, 2]].reshape(1, -1)
    lstm_weights = (
        weights.T[gate_order],
        recurrent[gate_order],
        np.pad(bias[gate_order], ((0, 0), (0, 4 * cell_count))),
    )
    speculated = add(
        "LSTM",
        input_projection[1].inputs[0],
        *lstm_weights,
        None,
        hidden,
        cell,
        hidden_size=cell_count,
    )
    speculated = add("Squeeze", speculated, [1])
    hidden_states = add("Concat", hidden, speculated, axis=0)

    previous_hidden = add("Slice", hidden_states, [0], [-1], [0])
    gate_sums = add("Add", add("MatMul", previous_hidden, recurrent.T), input_sums)
    gates = builder.add_node("Split", [gate_sums], {"axis": 2, "num_outputs": 4}, outputs=4)
    update = add("Mul", add("Sigmoid", gates[0]), add("Tanh", gates[2]))
    forget_and_update = add("Concat", add("Sigmoid", gates[1]), update, axis=2)
    # With a static shape, `guard_empty_inputs` leaves the GRU unchanged.
    forget_and_update.shape = ir.Shape([step_count, batch, 2 * cell_count])
    cell_states = _build_cell_states(builder, forget_and_update, cell, cell_count, float(cell_clip))
    expected = add("Mul", add("Sigmoid", gates[3]), add("Tanh", cell_states))
    tolerances = np.full(step_count, _STEP_TOLERANCE, np.float32)
    tolerances[-1] = -1  # the Scan needs at least one iteration
    errors = add("ReduceMax", add("Abs", add("Sub", expected, speculated)), [1, 2], keepdims=0)
    first_mismatch = add(
        "ArgMin", add("Cast", add("Less", errors, tolerances), to=ir.DataType.INT32.value)
    )

    index = add("Squeeze", first_mismatch)
    scan.replace_input_with(0, add("Gather", hidden_states, index))
    scan.replace_input_with(1, add("Gather", add("Concat", cell, cell_states, axis=0), index))
    scan.replace_input_with(2, add("Slice", input_sums, first_mismatch, [step_count], [0]))
    identity = editor.detach_consumers(scan.outputs[2])
    add = editor.insert_before(identity).add
    sequence = add(
        "Concat", add("Slice", speculated, [0], first_mismatch, [0]), scan.outputs[2], axis=0
    )
    identity.replace_input_with(0, add("Reshape", sequence, [step_count, -1, cell_count]))


def _build_cell_states(
    builder: GraphEditor,
    forget_and_update: ir.Value,
    initial_cell: ir.Value,
    cell_count: int,
    cell_clip: float,
) -> ir.Value:
    """Compute `clip(forget * cell + update)` for each step, with a GRU without activations.

    Its reset gate is `forget`, and its update gate is 0, so the new state replaces the old one.
    """
    weights = np.eye(3 * cell_count, 2 * cell_count, -cell_count, np.float32)
    recurrent = np.eye(3 * cell_count, cell_count, -2 * cell_count, np.float32)
    states = builder.add(
        "GRU",
        forget_and_update,
        weights[None],
        recurrent[None],
        None,
        None,
        initial_cell,
        hidden_size=cell_count,
        linear_before_reset=1,
        clip=cell_clip,
        activations=["Affine", "Affine"],
        activation_alpha=[1.0, 1.0],
        activation_beta=[0.0, 0.0],
    )
    return builder.add("Squeeze", states, [1])
