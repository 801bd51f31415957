"""Runs that a backend declines, and shapes that are invalid only in a branch that is not taken."""

import numpy as np
import onnx
import pytest

import hal
from tests.fakes import CHAIN, FakePlugin, compute_chain, parse_model

pytestmark = pytest.mark.usefixtures("cache_dir")
X = np.float32([[1, -2, 3, -4]])
EMPTY = np.zeros((0, 4), np.float32)


def decline_empty(inputs):
    if any(array.size == 0 for array in inputs):
        raise hal.UnsupportedError("it cannot run an empty tensor")


@pytest.mark.parametrize("supported_ops", [None, {"Neg"}], ids=["whole", "split"])
@pytest.mark.parametrize("dynamic_shapes", [True, False])
def test_a_declined_run_uses_the_fallback(register, supported_ops, dynamic_shapes):
    fake = register(
        FakePlugin(supported_ops=supported_ops, on_run=decline_empty, dynamic_shapes=dynamic_shapes)
    )
    with hal.compile(parse_model(CHAIN), backends="fake,cpu") as compiled:
        with pytest.warns(hal.HalWarning, match="'fake' declined.*empty tensor.*use cpu") as caught:
            for _ in range(2):
                assert compiled.run(EMPTY)["y"].shape == (0, 4)
                assert compiled.plan.backends == ["cpu"]
                assert "declined the inputs" in compiled.plan.declined[0].reason
                np.testing.assert_allclose(compiled.run(X)["y"], compute_chain(X), rtol=1e-6)
                assert "fake" in compiled.plan.backends
        assert len(caught) == 1
        assert [part.backend for part in compiled.profile(EMPTY).partitions] == ["cpu"]
    assert fake.executor_count == 0


def test_a_declined_run_passes_through_each_backend_that_declines_it(register):
    register(FakePlugin("first", on_run=decline_empty))
    register(FakePlugin("second", on_run=decline_empty))
    register(FakePlugin("static", dynamic_shapes=False))
    compiled = hal.compile(parse_model(CHAIN), backends="first,second,static")
    with pytest.warns(hal.HalWarning, match="use static"):
        assert compiled.run(EMPTY)["y"].shape == (0, 4)


def test_a_declined_run_without_a_fallback_names_the_cause(register):
    register(FakePlugin(on_run=decline_empty))
    with hal.compile(parse_model(CHAIN), backends="fake") as compiled:
        with pytest.raises(hal.UnsupportedError, match=r"empty tensor\. There is no fallback"):
            compiled.run(EMPTY)
        np.testing.assert_allclose(compiled.run(X)["y"], compute_chain(X), rtol=1e-6)


def test_the_fallback_replaces_neither_the_cached_nor_the_saved_plan(register, tmp_path):
    register(FakePlugin(on_run=decline_empty))
    onnx.save(parse_model(CHAIN), tmp_path / "model.onnx")
    for load, name in ((hal.compile, "model.onnx"),) * 2 + ((hal.load_compiled, "model.hal"),):
        with load(tmp_path / name, backends="fake,cpu") as compiled:
            assert compiled.plan.backends == ["fake"]
            with pytest.warns(hal.HalWarning, match="use cpu"):
                compiled.run(EMPTY)
            compiled.save(tmp_path / "model.hal")


def create_branching_model(prefix, operand):
    """`operand` must have 3 rows only if `use_cache` is true."""
    return parse_model(
        f"""g (bool use_cache, float[1, 4] x, float[N, 4] past) => (float[1, 4] y) {{
            {prefix}
            z = If(use_cache) <
                then_branch = t () => (float[1, 4] cached) {{ cached = MatMul(w, {operand}) }},
                else_branch = e () => (float[1, 4] uncached) {{ uncached = Relu(x) }}>
            y = Neg(z)
        }}""",
        w=np.float32([[1, 2, 3]]),
    )


@pytest.mark.parametrize("row_count", [0, 2])
@pytest.mark.parametrize(
    ("prefix", "operand", "keeps_accelerator"),
    [
        ("", "past", True),
        ("n = Neg(past)  p = Neg(n)", "p", True),
        ("s = Shape(past)  zeros = ConstantOfShape(s)  p = Add(past, zeros)", "p", False),
    ],
    ids=["input", "partition output", "folded shape"],
)
def test_a_shape_that_is_invalid_only_in_the_untaken_branch_runs(
    register, prefix, operand, keeps_accelerator, row_count
):
    register(FakePlugin(supported_ops={"Neg"}, dynamic_shapes=False))
    with hal.compile(create_branching_model(prefix, operand), backends="fake,cpu") as compiled:
        inputs = {"use_cache": np.array(False), "x": X, "past": np.ones((row_count, 4), np.float32)}
        assert compiled.run(inputs)["y"].tolist() == [[-1, 0, -3, 0]]
        assert ("fake" in compiled.plan.backends) == keeps_accelerator
        inputs |= {"use_cache": np.array(True), "past": np.ones((3, 4), np.float32)}
        assert compiled.run(inputs)["y"].tolist() == [[-6] * 4]
        assert "fake" in compiled.plan.backends
        with pytest.raises(hal.BackendError):
            compiled.run(inputs | {"past": np.ones((row_count, 4), np.float32)})


def test_the_shapes_option_may_be_invalid_in_a_loop_without_iterations():
    text = """g (int64 count, float[1, 4] x, float[N, 4] past) => (float[1, 4] y) {
        y = Loop(count, , x) <body = b (int64 i, bool c, float[1, 4] v) => (bool d, float[1, 4] u) {
            d = Identity(c)  u = MatMul(w, past) }> }"""
    proto = parse_model(text, w=np.float32([[1, 2, 3]]))
    with hal.compile(proto, backends="cpu", shapes={"past": (2, 4)}) as compiled:
        result = compiled.run({"count": 0, "x": X, "past": np.ones((2, 4), np.float32)})
    np.testing.assert_array_equal(result["y"], X)
