"""One program for all input shapes, and static programs for those that violate its guards."""

import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import hal
from hal.conformance.cases import iter_cases
from hal.conformance.cases.dynamic import erase_dimensions
from hal.ops.kernels import Evaluator
from hal.plugin import Capabilities, StaticShapesReason
from tests.fakes import CHAIN, FakePlugin, compute_chain, parse_model
from tests.runtime.execution.symbolic_plugin import SymbolicPlugin

CONSTANTS = {"zero": [0], "one": [1], "minus_one": [-1], "scalar_zero": 0, "scalar_one": 1}
POSITIONS = """g (float[batch, length] x) => (float[] y, int64[1] count) {
    [shape] shape = Shape(x)  [count] count = Gather(shape, one)  [scalar] n = Squeeze(count)
    [range] r = Range(scalar_zero, n, scalar_one)  [cast] p = Cast<to=1>(r)  [add] a = Add(x, p)
    [target] t = Concat<axis=0>(count, minus_one)  [reshape] b = Reshape(a, t)  [neg] y = Neg(b)
}"""
BROADCAST = "g (float[a] x, float[b] z) => (float[] y) { s = Add(x, z)  y = Neg(s) }"
SELECTION = """g (float[n] x) => (float[] y, int64[2] shape) {
    [relu] r = Relu(x)  [nonzero] i = NonZero(r)  shape = Shape(i)  [fill] c = ConstantOfShape(shape)
    [gather] g = Gather(r, i)  [add] a = Add(g, c)  [first] y = Slice(a, zero, one, one)
}"""


def compile_text(text, backends=("symbolic", "cpu"), **options):
    return hal.compile(parse_model(text, **CONSTANTS), backends=list(backends), **options)


def create_input(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def assert_matches_numpy(compiled, text, **feed):
    expected_outputs = Evaluator(parse_model(text, **CONSTANTS)).compute(feed)
    for actual, expected in zip(compiled.run(feed).values(), expected_outputs, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-6, strict=True)


def decline_types(*op_types):
    return lambda op: "no kernel" if op.type in op_types else None


def list_partitions(plan):
    return [(partition.backend, partition.nodes) for partition in plan.partitions]


def test_one_compilation_serves_all_shapes(register):
    plugin = register(SymbolicPlugin())
    with compile_text(POSITIONS) as compiled:
        for shape in [(1, 3), (2, 5), (2, 5), (7, 1), (1, 3)]:
            assert_matches_numpy(compiled, POSITIONS, x=create_input(*shape))
        assert compiled.plan.folded == ["shape", "count", "scalar", "target"]
        assert compiled.plan.shapes == {"x": ("batch", "length")}
    [graph] = plugin.graphs
    assert [op.type for op in graph.ops] == ["Range", "Cast", "Add", "Reshape", "Neg"]
    assert [operand.name for operand in graph.inputs] == ["x"]
    assert str(graph.ops[3].inputs[1].size_values.tolist()) == "[length, -1]"
    assert [call["length"] for call in plugin.dimension_calls] == [3, 5, 1, 3]


@pytest.mark.parametrize("op_type", ["Cast", "Add", "Reshape", "Neg"])
def test_other_backends_receive_folded_values_as_arrays(register, op_type):
    plugin = register(SymbolicPlugin(check=decline_types(op_type)))
    with compile_text(POSITIONS) as compiled:
        compile_count = len(plugin.graphs)
        for shape in [(1, 3), (4, 2)]:
            assert_matches_numpy(compiled, POSITIONS, x=create_input(*shape))
        assert sorted(compiled.plan.backends) == ["cpu", "symbolic"]
    assert len(plugin.graphs) == compile_count


def test_a_guard_violation_compiles_for_that_shape(register):
    plugin = register(SymbolicPlugin())
    with compile_text(BROADCAST) as compiled:
        for sizes, compile_count in [((3, 3), 1), ((1, 4), 2), ((5, 5), 2), ((1, 4), 2)]:
            x, z = map(create_input, sizes)
            assert_matches_numpy(compiled, BROADCAST, x=x, z=z)
            assert len(plugin.graphs) == compile_count
        assert compiled.plan.shapes == {"x": (1,), "z": (4,)}
        with pytest.raises(hal.HalError):
            compiled.run({"x": create_input(2), "z": create_input(3)})


@pytest.mark.parametrize(
    "options", [{"accepts": lambda dimensions: dimensions["N"] <= 4}, {"max_tensor_bytes": 64}]
)
def test_a_limit_of_the_backend_is_a_guard(register, options):
    register(SymbolicPlugin(**options))
    with compile_text(CHAIN) as compiled:
        for row_count, planned_size in [(4, "N"), (5, 5), (2, "N")]:
            assert_matches_numpy(compiled, CHAIN, x=create_input(row_count, 4))
            assert compiled.plan.shapes == {"x": (planned_size, 4)}


def test_static_shapes_reason_compiles_per_shape(register):
    def check(op):
        is_dynamic = op.type == "Exp" and op.inputs[0].desc.static_shape is None
        return StaticShapesReason("its table has a fixed size") if is_dynamic else None

    plugin = register(SymbolicPlugin(check=check))
    with compile_text(CHAIN) as compiled:
        assert "symbolic: exp: its table has a fixed size" in compiled.plan.notes
        for row_count in (2, 3):
            assert_matches_numpy(compiled, CHAIN, x=create_input(row_count, 4))
            assert compiled.plan.backends == ["symbolic"]
    assert [graph.inputs[0].sizes for graph in plugin.graphs] == [(2, 4), (3, 4)]


def test_sizes_without_an_expression_compile_per_shape(register):
    text = """g (float[n] x) => (float[] y) <float[1] scale = {1.3}> { y = Resize(x, , scale) }"""
    register(SymbolicPlugin())
    with compile_text(text) as compiled:
        assert_matches_numpy(compiled, text, x=create_input(7))
        assert (compiled.plan.backends, compiled.plan.shapes) == (["symbolic"], {"x": (7,)})


def test_a_rewrite_has_symbolic_shapes(register):
    text = """g (float[n, 4, w] x) => (float[] y) <float[4] s = {1, 2, 3, 4}> {
        y = GroupNormalization<num_groups=2>(x, s, s)
    }"""
    plugin = register(SymbolicPlugin(check=decline_types("GroupNormalization", "Shape")))
    with compile_text(text, ["symbolic"]) as compiled:
        for shape in [(1, 4, 3), (2, 4, 5)]:
            x = create_input(*shape)
            [expected] = Evaluator(parse_model(text)).compute({"x": x})
            np.testing.assert_allclose(compiled.run(x)["y"], expected, atol=1e-4)
    assert len(plugin.graphs) == 1


def test_a_data_dependent_size_returns_to_the_backend(register):
    plugin = register(SymbolicPlugin())
    with compile_text(SELECTION) as compiled:
        for size in (4, 9, 20):
            assert_matches_numpy(compiled, SELECTION, x=create_input(size))
        assert list_partitions(compiled.plan) == [
            ("symbolic", ["relu"]),
            ("cpu", ["nonzero"]),
            ("symbolic", ["fill", "gather", "add", "first"]),
        ]
        assert len(plugin.graphs) == 2
        # No element is selected, which violates the guard of Slice after the run has started.
        assert_matches_numpy(compiled, SELECTION, x=-np.ones(4, np.float32))
        assert compiled.plan.shapes == {"x": (4,)}


def test_a_data_dependent_size_ends_its_partition(register):
    register(SymbolicPlugin(check=decline_types("ConstantOfShape")))
    with compile_text(SELECTION) as compiled:
        assert_matches_numpy(compiled, SELECTION, x=create_input(9))
        assert list_partitions(compiled.plan)[1:3] == [("cpu", ["nonzero"]), ("cpu", ["fill"])]


def test_a_later_static_backend_compiles_per_shape(register):
    register(SymbolicPlugin(check=decline_types("Exp")))
    register(FakePlugin("static", dynamic_shapes=False))
    with compile_text(CHAIN, ["symbolic", "static"]) as compiled:
        assert_matches_numpy(compiled, CHAIN, x=create_input(3, 4))
        assert compiled.plan.backends == ["symbolic", "static"]


def test_a_fallback_program_checks_its_guards(register):
    def decline_run(inputs):
        raise hal.UnsupportedError("never")

    register(FakePlugin("first", on_run=decline_run))
    register(SymbolicPlugin())
    with compile_text(BROADCAST, ["first", "symbolic"]) as compiled, pytest.warns(hal.HalWarning):
        for size in (3, 1):
            assert_matches_numpy(compiled, BROADCAST, x=create_input(size), z=create_input(3))


def test_threads_and_bindings_keep_their_dimensions(register):
    register(SymbolicPlugin())
    with compile_text(CHAIN) as compiled:
        bound_input, bound_output = create_input(9, 4), np.empty((9, 4), np.float32)
        run_bound = compiled.bind({"x": bound_input}, {"y": bound_output})
        inputs = [create_input(1 + index % 5, 4) for index in range(40)]
        with ThreadPoolExecutor(4) as pool:
            for x, outputs in zip(inputs, pool.map(compiled.run, inputs), strict=True):
                np.testing.assert_allclose(outputs["y"], compute_chain(x), rtol=1e-6)
        run_bound()
        np.testing.assert_allclose(bound_output, compute_chain(bound_input), rtol=1e-6)
        assert len(compiled.profile({"x": inputs[0]}).partitions) == 1


def test_a_saved_model_runs_new_shapes_without_compiling(register, tmp_path):
    plugin = register(SymbolicPlugin())
    with compile_text(POSITIONS) as compiled:
        compiled.save(tmp_path / "model.hal")
    with hal.load_compiled(tmp_path / "model.hal", cache=False) as loaded:
        assert_matches_numpy(loaded, POSITIONS, x=create_input(3, 6))
    assert len(plugin.graphs) == 1


def test_guards_are_evaluated_without_the_graph_libraries():
    code = "import sys, hal.runtime.execution.symbols; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"onnx", "onnx_ir", "sympy"}.isdisjoint(modules)


def test_other_backends_need_no_symbolic_inference(register, monkeypatch):
    monkeypatch.setattr("hal.planning.planner.infer_symbolic_shapes", None)
    register(SymbolicPlugin())
    with compile_text(POSITIONS, ["cpu", "symbolic"]) as compiled:
        assert compiled.plan.backends == ["cpu"]
    with compile_text(POSITIONS, shapes={"x": (2, 3)}) as compiled:
        assert compiled.plan.backends == ["symbolic"]


def test_symbolic_shapes_exclude_dynamic_shapes():
    with pytest.raises(ValueError, match="requires dynamic_shapes=False"):
        Capabilities(symbolic_shapes=True)


def test_random_placements_of_the_kits_graphs(register):
    rng = random.Random(0)
    register(SymbolicPlugin(check=lambda op: "unlucky" if rng.random() < 0.3 else None))
    register(SymbolicPlugin("second"))
    for case in rng.sample(list(iter_cases("graph", 0)), 15):
        data = case.build()
        with hal.compile(erase_dimensions(data.model), backends=["symbolic", "second"]) as compiled:
            actual_outputs = compiled.run(data.feeds[0]).values()
        for actual, expected in zip(actual_outputs, data.compute_expected()[0], strict=True):
            np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-3, strict=True)
