"""A truncated, corrupt or over-limit file raises ModelError within time and memory bounds."""

import subprocess
import sys
import tracemalloc
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import hal
from tests.formats.tflite import graphs
from tests.formats.tflite.cases import generate_floats, generate_input, generate_weights
from tests.formats.tflite.writer import (
    SubgraphWriter,
    make_constant,
    make_input,
    make_output,
    make_single_op_model,
)


def test_truncated_file_is_rejected(test_data):
    content = (test_data / "tflite" / "micro_speech_int8.tflite").read_bytes()
    for length in (*range(8, 200, 7), *range(200, len(content) - 8, 173)):
        with pytest.raises(hal.ModelError, match="truncated or corrupt"):
            hal.load(content[:length])


def build_recursive_call():
    net = SubgraphWriter()
    inputs = [make_constant(True), generate_input("float32", 2)]
    return net.set_outputs(
        net.add_operator("IF", inputs, make_output(), then_subgraph_index=0, else_subgraph_index=0)
    )


def build_exponential_calls():
    """Each of 14 subgraphs calls the next twice."""
    nets = [SubgraphWriter()]
    nets += [SubgraphWriter(nets[0]) for _ in range(14)]
    for net in nets:
        (value,) = net.set_inputs(graphs.declare_tensor(2))
        options = dict.fromkeys(
            ("then_subgraph_index", "else_subgraph_index"), net.subgraph_index + 1
        )
        net.set_outputs(
            value
            if net is nets[-1]
            else net.add_operator("IF", [make_constant(True), value], make_output(), **options)
        )
    return nets[0]


def build_huge_sparse_tensor():
    net = graphs.build_sparse_weights()
    net.graph.tensors[0].shape = [3, 1 << 29]
    return net


def build_shared_weights():
    """300 DEQUANTIZE operators read one buffer."""
    net = SubgraphWriter()
    first = make_constant(np.ones(1 << 17, np.float16))
    results = [net.add_operator("DEQUANTIZE", [first], make_output()) for _ in range(300)]
    return net.set_outputs(*results)


def build_repeated_name():
    net = make_single_op_model("NEG", [make_input([1.0], name="n" * 100_000)])
    net.graph.inputs *= 5000
    return net


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (build_repeated_name, "constants exceed the memory limit"),
        (build_recursive_call, "calls exceed the depth limit of 16"),
        (build_exponential_calls, r"subgraph calls exceed the limit of \d+ nodes"),
        (build_huge_sparse_tensor, "constants exceed the memory limit"),
        (build_shared_weights, "constants exceed the memory limit"),
        (
            lambda: make_single_op_model(
                "NEG", [make_constant(generate_floats(4), shape=[1 << 20])]
            ),
            "has 4 values",
        ),
        (
            lambda: make_single_op_model("NEG", [make_output(shape=(3,))]),
            "read before any operator computes it",
        ),
        (
            lambda: make_single_op_model(
                "ADD", [generate_input("float32", 3), generate_input("float32", 4)]
            ),
            "operator ADD_0",
        ),
        (
            lambda: make_single_op_model(
                "RESHAPE", [generate_input("float32", 6), make_constant([4])]
            ),
            "operator RESHAPE_0",
        ),
        (
            lambda: make_single_op_model(
                "CONV_2D",
                [generate_input("float32", 1, 4, 4, 2), *generate_weights("float32", (2, 1, 1, 2))],
            ),
            "stride",
        ),
        (
            lambda: make_single_op_model(
                "ABS", [make_constant(np.int8([[1, 2, 3]]), [0.1, 0.2], axis=1)]
            ),
            "has 2 scales for axis 1 of the shape",
        ),
    ],
)
def test_error_message_names_the_cause(build, cause):
    content = build().content
    tracemalloc.start()
    try:
        with pytest.raises(hal.ModelError, match=cause):
            hal.load(content)
        assert tracemalloc.get_traced_memory()[1] < 64 << 20
    finally:
        tracemalloc.stop()


def test_overlapping_tables_are_rejected(monkeypatch):
    net = make_single_op_model("NEG", [make_input([1.0], name="n" * 100_000)])
    tensor = net.graph.tensors[0]
    monkeypatch.setattr(tensor, "Pack", cache(tensor.Pack))  # All entries share one table.
    net.graph.tensors += [tensor] * 50_000
    with pytest.raises(hal.ModelError, match="tables overlap"):
        hal.load(net.content)


def test_large_constant_results_are_not_folded():
    net = SubgraphWriter()
    numbers = net.add_operator(
        "RANGE", [make_constant(0), make_constant(1 << 30), make_constant(1)]
    )
    model = hal.load(
        net.set_outputs(
            net.add_operator("FILL", [make_constant([1 << 30]), make_constant(1)]), numbers
        ).content
    )
    assert sum(value.const_value.nbytes for value in model.ir.graph.initializers.values()) < 100


@pytest.mark.skipif(sys.platform != "linux", reason="the resource limits need Linux")
@pytest.mark.parametrize(
    ("seed", "count"), [(0, 300), pytest.param(1, 4000, marks=pytest.mark.slow)]
)
def test_seeded_mutations(seed, count, test_data):
    paths = [test_data / "tflite" / f"{name}_int8.tflite" for name in ("kws", "mnist_lstm")]
    command = [sys.executable, "-m", "tests.formats.tflite.fuzz", str(seed), str(count), *paths]
    result = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[3])
    last = result.stdout.splitlines()[-1:]
    assert result.returncode == 0, (last, result.stderr[-2000:])
    assert count / 4 < int(last[0]) < count  # Some mutations leave the model valid.
