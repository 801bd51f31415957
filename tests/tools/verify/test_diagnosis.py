"""Which side `verify` attributes a mismatch to, and whether it reports an optimizer fault or a race."""

import itertools

import numpy as np
import onnx_ir as ir
import pytest
from pydantic import BaseModel

import hal
from tests.fakes import CHAIN, FakePlugin, parse_model
from tests.tools.verify.mutations import create_buggy_plugin, set_op_type

X = np.float32([[1, 2, 3, 4]])


class OptimizerHints(BaseModel):
    optimize: bool = True


def has_dynamic_shape(graph):
    """The whole CHAIN has a dynamic batch size, and the subgraphs that `verify` compiles do not."""
    return not graph.ir.graph.inputs[0].shape.is_static()


def drop_negation(graph):
    for node in graph.ir.graph:
        if node.op_type == "Neg":
            node.op_type = "Identity"


def optimize_incorrectly(graph, context):
    if has_dynamic_shape(graph):
        drop_negation(graph)


def test_a_repeatable_whole_graph_fault_is_an_optimizer_fault(register, tmp_path):
    register(FakePlugin(on_compile=optimize_incorrectly))
    report = hal.verify(parse_model(CHAIN), X, backends="fake", output=tmp_path, cache=False)
    assert (report.ok, report.optimizer_fault, report.bad_backend) == (False, True, "fake")
    assert (report.first_bad_node, report.exclude, report.hints) == (None, None, None)
    assert "Optimizer fault" in str(report)
    assert "race" not in str(report)
    inputs = dict(np.load(tmp_path / "inputs.npz"))
    reproduced_report = hal.verify(
        tmp_path / "model.onnx", inputs, backends="fake", output=tmp_path / "again"
    )
    assert reproduced_report.optimizer_fault


def test_a_whole_graph_fault_is_traced_to_one_of_several_backends(register, tmp_path):
    register(FakePlugin("correct", {"Exp"}))
    register(FakePlugin("faulty", on_compile=optimize_incorrectly))
    report = hal.verify(
        parse_model(CHAIN), X, backends="correct,faulty", output=tmp_path, cache=False
    )
    assert (report.optimizer_fault, report.bad_backend) == (True, "faulty")


@pytest.mark.parametrize("bad_node", [None, "neg"])
def test_the_optimize_hint_is_suggested_if_it_fixes_the_fault(
    register, tmp_path, monkeypatch, bad_node
):
    def compile_graph(graph, context):
        if context.hints.optimize and (bad_node or has_dynamic_shape(graph)):
            drop_negation(graph)

    monkeypatch.setattr("tests.fakes._Backend.hints_model", OptimizerHints)
    register(FakePlugin(on_compile=compile_graph))
    report = hal.verify(parse_model(CHAIN), X, backends="fake", output=tmp_path, cache=False)
    assert (report.optimizer_fault, report.first_bad_node) == (True, bad_node)
    assert report.hints == {"fake": {"optimize": False}}
    assert "--hint fake.optimize=false" in str(report)
    assert hal.verify(parse_model(CHAIN), X, backends="fake", hints=report.hints, cache=False).ok


def test_nondeterministic_outputs_are_reported_as_a_race(register, tmp_path):
    offsets = itertools.count(1)
    is_whole_graph = []

    def corrupt_input(arrays):
        if is_whole_graph[-1]:
            arrays[0] = arrays[0] - 10 / next(offsets)

    def record_graph(graph, context):
        is_whole_graph.append(has_dynamic_shape(graph))

    register(FakePlugin(on_compile=record_graph, on_run=corrupt_input))
    report = hal.verify(parse_model(CHAIN), X, backends="fake", output=tmp_path, cache=False)
    assert (report.ok, report.optimizer_fault) == (False, False)
    assert "suspect a race" in str(report)


def test_trusted_optimizer_fault_does_not_fail_the_placement(register):
    register(create_buggy_plugin("neg", set_op_type("Identity"), required_node="add"))
    report = hal.verify(parse_model(CHAIN), X, backends="cpu", trusted="fake", cache=False)
    assert (report.ok, report.bad_backend) == (True, None)
    assert "trusted side (fake) has an optimizer fault" in str(report)


RNG = np.random.default_rng(0)
NIBBLES = RNG.integers(0, 16, (8, 64), np.uint8)
ACTIVATIONS = RNG.standard_normal((2, 64)).astype(np.float32)
INT4_MODEL = parse_model(
    """g (float[2, 64] x) => (float[2, 8] y) {
        [product] a = com.microsoft.MatMulNBits<K=64, N=8, bits=4, block_size=32, accuracy_level=4>(x, w, scales)
        [neg] y = Neg(a) }""",
    domains=', "com.microsoft": 1',
    w=(NIBBLES[:, ::2] | NIBBLES[:, 1::2] << 4).reshape(8, 2, 16),
    scales=np.ones(16, np.float32),
)


def create_int4_plugin(weight_factor=1.0, has_wrong_neg=False):
    """Create a backend that computes INT4_MODEL's product in float32."""

    def compile_graph(graph, context):
        for node in graph.ir.graph:
            if node.op_type == "MatMulNBits":
                weights = ir.tensor((NIBBLES.T.astype(np.float32) - 8) * weight_factor)
                node.graph.register_initializer(value := ir.Value(name="w32", const_value=weights))
                set_op_type("MatMul")(node)
                node.domain = ""
                node.resize_inputs(2)
                node.replace_input_with(1, value)
        if has_wrong_neg:
            drop_negation(graph)

    return FakePlugin(on_compile=compile_graph)


@pytest.mark.parametrize("every_node", [False, True])
def test_exact_backend_passes_against_cpu_with_accuracy_level(register, every_node):
    register(create_int4_plugin())
    report = hal.verify(INT4_MODEL, ACTIVATIONS, backends="fake", every_node=every_node)
    assert (report.ok, report.inexact_trusted, report.bad_backend) == (True, True, None)
    assert report.outputs["y"].ok
    assert "trusted side (cpu) is the inexact one" in str(report)


@pytest.mark.parametrize(
    ("defect", "bad_node"), [({"weight_factor": 1.1}, "product"), ({"has_wrong_neg": True}, "neg")]
)
def test_inexact_trusted_side_does_not_mask_a_bug(register, tmp_path, defect, bad_node):
    register(create_int4_plugin(**defect))
    report = hal.verify(INT4_MODEL, ACTIVATIONS, backends="fake", output=tmp_path, cache=False)
    assert (report.ok, report.first_bad_node) == (False, bad_node)


def test_cpu_with_accuracy_level_fails_against_an_exact_backend(register, tmp_path):
    register(create_int4_plugin())
    report = hal.verify(INT4_MODEL, ACTIVATIONS, backends="cpu", trusted="fake", output=tmp_path)
    assert (report.first_bad_node, report.bad_backend) == ("product", "cpu")


OVERFLOWS = {
    "infinite output": "s = Mul(x, x) m = ReduceMean(s) y = Sqrt(m)",
    "zero output": "s = Mul(x, x) m = ReduceMean(s) r = Sqrt(m) y = Div(x, r)",
}


def create_overflowing_model(case):
    return parse_model(f"g (float16[4] x) => (float16[] y) {{ {OVERFLOWS[case]} }}")


@pytest.mark.parametrize("every_node", [False, True])
@pytest.mark.parametrize("case", OVERFLOWS)
def test_trusted_float16_overflow_does_not_fail_the_placement(case, every_node):
    x = np.float16([1, 2, 3, 300])
    report = hal.verify(create_overflowing_model(case), x, backends="cpu", every_node=every_node)
    assert (report.ok, report.inexact_trusted, report.bad_backend) == (True, True, None)
    assert report.fp16_overflow == (case == "infinite output")
    assert "trusted side (reference) is the inexact one" in str(report)


@pytest.mark.parametrize("case", OVERFLOWS)
def test_float16_overflow_in_the_placement_fails_it(register, tmp_path, case):
    register(FakePlugin())
    x = np.float16([1, 2, 3, 300])
    report = hal.verify(create_overflowing_model(case), x, backends="fake", output=tmp_path)
    assert (report.ok, report.bad_backend, report.fp16_overflow) == (False, "fake", True)
    assert not (report.inexact_trusted or report.optimizer_fault)
