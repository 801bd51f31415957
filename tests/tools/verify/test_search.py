import numpy as np
import onnx_ir as ir
import pytest

import hal
from tests.fakes import FakePlugin, parse_model
from tests.tools.verify.mutations import (
    append_ops,
    corrupt_one_weight,
    create_buggy_plugin,
    replace_constant,
    set_attribute,
    set_op_type,
    swap_inputs,
)

RNG = np.random.default_rng(0)
X = RNG.standard_normal((2, 3, 8, 8)).astype(np.float32)
NETWORK = parse_model(
    """g (float[2, 3, 8, 8] x) => (float[2, 4] y, int64[2, 1] index) {
        [conv] a = Conv<pads = [1, 1, 1, 1]>(x, w, b)
        [norm] c = BatchNormalization<epsilon = 0.1>(a, v, b, b, v)
        [leaky] d = LeakyRelu<alpha = 0.2>(c)
        [resize] e = Resize<mode = "linear">(d, "", scales)
        [pad] f = Pad<mode = "reflect">(e, pads)
        [pool] h = AveragePool<kernel_shape = [3, 3], strides = [3, 3], pads = [1, 1, 1, 1]>(f)
        [swap] i = Transpose<perm = [0, 1, 3, 2]>(h)
        [sub] j = Sub(i, grid)
        [clip] k = Clip(j, low, high)
        [quantize] q = QuantizeLinear(k, step, zero)
        [widen] l = Cast<to = 1>(q)
        [halve] m = Div(l, two)
        [round] n = Round(m)
        [scale] o = Mul(n, large)
        [unscale] p = Div(o, large)
        [sum] r = CumSum(p, one)
        [mean] s = ReduceMean<keepdims = 0>(r, axes)
        [gemm] t = Gemm<alpha = 0.3, transB = 1>(s, u)
        [tanh] z = Tanh(t)
        [softmax] y = Softmax(z)
        [argmax] index = ArgMax<axis = 1>(y)
    }""",
    w=RNG.standard_normal((4, 3, 3, 3)).astype(np.float32),
    b=RNG.standard_normal(4).astype(np.float32),
    v=RNG.uniform(1, 2, 4).astype(np.float32),
    u=RNG.standard_normal((4, 4)).astype(np.float32),
    grid=RNG.standard_normal((7, 7)).astype(np.float32),
    scales=np.float32([1, 1, 2, 2]),
    pads=np.int64([0, 0, 1, 2, 0, 0, 2, 1]),
    axes=np.int64([2, 3]),
    one=np.int64(1),
    zero=np.int8(0),
    **{
        k: np.float32(v)
        for k, v in {"low": -2, "high": 3, "step": 0.1, "two": 2, "large": 1e5}.items()
    },
)


ROUND_TO_FLOAT16 = append_ops(("Cast", {"to": 10}), ("Cast", {"to": 1}))
MUTATIONS = {
    "padding on one side": ("conv", set_attribute("pads", [2, 2, 0, 0])),
    "flipped kernel": ("conv", replace_constant(1, lambda w: w[..., ::-1, ::-1].copy())),
    "one corrupt weight": ("conv", replace_constant(1, corrupt_one_weight)),
    "ignored bias": ("conv", lambda node: node.resize_inputs(2)),
    "default epsilon": ("norm", set_attribute("epsilon", 1e-5)),
    "ignored alpha": ("leaky", set_attribute("alpha", 0.01)),
    "new NaN": ("leaky", append_ops(("Sqrt", {}))),
    "aligned corners": ("resize", set_attribute("coordinate_transformation_mode", "align_corners")),
    "wrong mode": ("pad", set_attribute("mode", "edge")),
    "padding counted": ("pool", set_attribute("count_include_pad", 1)),
    "skipped": ("swap", set_op_type("Identity")),
    "swapped operands": ("sub", swap_inputs),
    "wrong bound": ("clip", replace_constant(2, lambda _: np.float32(1))),
    "rounding biased by a scale": ("quantize", replace_constant(1, lambda s: s * np.float32(1.03))),
    "wrong zero point": ("quantize", replace_constant(2, lambda _: np.int8(1))),
    "rounds down": ("round", set_op_type("Floor")),
    "fp16 overflow": ("scale", ROUND_TO_FLOAT16),
    "exclusive scan": ("sum", set_attribute("exclusive", 1)),
    "wrong shape": ("mean", set_attribute("keepdims", 1)),
    "untransposed": ("gemm", set_attribute("transB", 0)),
    "hidden fp16": ("softmax", ROUND_TO_FLOAT16),
    "rough approximation": ("tanh", set_op_type("Softsign")),
    "wrong axis": ("softmax", set_attribute("axis", 0)),
    "wrong type": ("argmax", append_ops(("Cast", {"to": 6}))),
    "crash": ("tanh", lambda node: node.resize_inputs(0)),
}


@pytest.mark.parametrize("kind", MUTATIONS)
def test_injected_bug_is_located_reproduced_and_excluded(register, tmp_path, kind):
    name, mutation = MUTATIONS[kind]
    register(create_buggy_plugin(name, mutation))
    report = hal.verify(NETWORK, X, backends="fake,cpu", output=tmp_path, cache=False)
    assert (report.ok, report.first_bad_node, report.bad_backend) == (False, name, "fake")
    assert (report.fp16_overflow, report.new_nan) == (kind == "fp16 overflow", kind == "new NaN")
    assert not report.optimizer_fault
    assert f"exclude={{'fake': ['{name}']}}" in str(report)
    reproducer, inputs = hal.load(tmp_path / "model.onnx"), dict(np.load(tmp_path / "inputs.npz"))
    assert len(reproducer.ir.graph) == 1
    assert hal.verify(reproducer, inputs, backends="fake", output=tmp_path).first_bad_node == name
    assert hal.verify(NETWORK, X, backends="fake,cpu", exclude=report.exclude, cache=False).ok


def test_incorrect_fusion_is_reduced_to_its_nodes(register, tmp_path):
    register(create_buggy_plugin("leaky", set_attribute("alpha", 0.0), required_node="norm"))
    report = hal.verify(NETWORK, X, backends="fake", output=tmp_path)
    assert (report.first_bad_node, "after norm" in report.problem) == ("leaky", True)
    assert (report.optimizer_fault, report.hints) == (True, None)
    assert [node.name for node in hal.load(tmp_path / "model.onnx").ir.graph] == ["norm", "leaky"]


def test_accumulated_rounding_error_is_accepted(register):
    def perturb_weights(graph, context):
        for value in graph.ir.graph.initializers.values():
            value.const_value = ir.tensor(np.float32(1 + 2e-5))

    register(FakePlugin(on_compile=perturb_weights))
    body = " ".join(f"v{i + 1} = Mul(v{i}, w)" for i in range(30))
    graph = parse_model(f"g (float[2] v0) => (float[2] v30) {{ {body} }}", w=np.float32(1))
    report = hal.verify(graph, [1, 2], backends="fake")
    assert (report.ok, report.outputs["v30"].ok, report.first_bad_node) == (True, False, None)
    assert "rounding" in str(report)


def test_random_outputs_are_accepted_with_a_note():
    graph = parse_model("g (float[9] x) => (float[9] y) { r = RandomNormalLike(x) y = Add(x, r) }")
    report = hal.verify(graph, np.zeros(9))
    assert (report.ok, report.trusted[0]) == (True, "reference")
    assert "random" in str(report)


def test_every_node_detects_a_bug_that_does_not_affect_outputs(register, tmp_path):
    register(create_buggy_plugin("neg", set_op_type("Identity")))
    graph = parse_model("g (float[2] x) => (float[2] y) { [neg] a = Neg(x) y = Abs(a) }")
    assert hal.verify(graph, [1, 2], backends="fake").ok
    assert (
        hal.verify(graph, [1, 2], backends="fake", every_node=True, output=tmp_path).first_bad_node
        == "neg"
    )


@pytest.mark.parametrize("prefix_length", [0, 15, 40])
def test_incorrect_fusion_is_detected_despite_random_outputs(register, tmp_path, prefix_length):
    register(create_buggy_plugin("leaky", set_attribute("alpha", 0.0), required_node="neg"))
    chain = " ".join(f"v{i + 1} = Abs(v{i})" for i in range(prefix_length))
    graph = parse_model(f"""g (float[9] v0) => (float[9] y) {{ {chain}
        r = RandomNormalLike(v0) [neg] a = Neg(v{prefix_length}) [leaky] b = LeakyRelu<alpha = 0.5>(a)
        y = Add(b, r) }}""")
    report = hal.verify(graph, np.ones(9), backends="fake", output=tmp_path, cache=False)
    assert (report.first_bad_node, "after neg" in report.problem) == ("leaky", True)


def test_reproducer_does_not_overwrite_user_files(register, tmp_path):
    register(create_buggy_plugin("tanh", set_op_type("Softsign")))
    hal.load(NETWORK).save(path := tmp_path / "model.onnx")
    for output, cause in ((tmp_path, r"would replace model\.onnx"), (path, "must be a directory")):
        with pytest.raises(hal.OptionError, match=cause):
            hal.verify(path, X, backends="fake", output=output)
    assert len(hal.load(path).ir.graph) > 1


def test_reproducer_does_not_overwrite_the_input_model(register, tmp_path):
    register(create_buggy_plugin("tanh", set_op_type("Softsign")))
    hal.verify(NETWORK, X, backends="fake", output=tmp_path)
    hal.load(NETWORK).save(path := tmp_path / "model.onnx")
    original_bytes = path.read_bytes()
    report = hal.verify(path, X, backends="fake", output=tmp_path)
    assert path.read_bytes() == original_bytes
    assert len(hal.load(report.reproducer / "model.onnx").ir.graph) == 1


def test_comparing_a_backend_with_itself_adds_a_note():
    graph = parse_model("g (float[2] x) => (float[2] y) { [neg] y = Neg(x) }")
    assert hal.verify(graph, [1, 2], backends="cpu").notes == []
    assert "both sides: neg" in hal.verify(graph, [1, 2], backends="cpu", trusted="cpu").notes[0]
