"""The four extension hooks, through the example plugin, and the mapper."""

import importlib
from types import SimpleNamespace

import numpy as np
import pytest

import hal
from hal.plugin import hookimpl
from tests.fakes import ROOT, FakePlugin, parse_model

X = np.linspace(-3, 3, 8, dtype=np.float32).reshape(2, 4)
SNAKE = X + np.sin(2 * X) ** 2 / 2
CUSTOM = ', "com.example": 1'


def build_network(opset=21, alpha=2.0):
    text = f"g (float[N, 4] x) => (float[N, 4] y) {{ [snake] s = com.example.Snake<alpha={alpha}>(x) [neg] y = Neg(s) }}"
    return parse_model(text, opset, CUSTOM)


@pytest.fixture
def snake(monkeypatch, register):
    monkeypatch.syspath_prepend(ROOT / "examples" / "extension")
    return register(importlib.import_module("hal_snake"), "snake")


def create_extension(**hooks):
    return SimpleNamespace(**{name: hookimpl(hook) for name, hook in hooks.items()})


def test_no_backend_has_the_operator_without_the_plugin():
    with pytest.raises(hal.UnsupportedError, match="Snake"):
        hal.compile(build_network())


@pytest.mark.parametrize("opset", [9, 13, 17, 21, 29])
@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_an_existing_backend_gains_the_operator(snake, backend, opset):
    with hal.compile(build_network(opset), backends=[backend]) as compiled:
        np.testing.assert_allclose(compiled.run(X)["y"], -SNAKE, rtol=1e-5)
        assert [part.nodes for part in compiled.plan.partitions] == [["snake", "neg"]]
        assert ("mapped by the plugin snake", ["snake"]) in [
            (r.how, r.nodes) for r in compiled.plan.rewrites
        ]


def test_a_compile_time_hint_picks_the_mapping(snake, register):
    register(FakePlugin("cosine", lambda op: op.type != "Sin"))
    assert (
        hal.explain(build_network(), backends=["cosine"])
        .declined[0]
        .reason.endswith("no kernel for Sin")
    )
    with hal.compile(
        build_network(), backends=["cosine"], hints={"snake": {"form": "cosine"}}
    ) as compiled:
        np.testing.assert_allclose(compiled.run(X)["y"], -SNAKE, rtol=1e-5)
    with pytest.raises(hal.OptionError, match="snake hint 'form'"):
        hal.compile(build_network(), hints={"snake": {"form": "tangent"}})


def test_a_compile_time_hint_reaches_the_compiler(snake, register):
    compiled_with = []
    register(
        FakePlugin(
            on_compile=lambda graph, context: compiled_with.append(context.options.allow_fp16)
        )
    )
    for keep in (True, False):
        hints = {"snake": {"keep_float32": keep}}
        with hal.compile(
            build_network(), backends=["fake"], allow_fp16=True, hints=hints
        ) as compiled:
            assert any("in float32" in note for note in compiled.plan.notes) == keep
    assert compiled_with == [False, True]


def test_a_run_time_hint_reaches_onnx_runtime(snake):
    endless = parse_model("""g (float x, int64 n) => (float y) {
        y = Loop(n, "", x) <body = b (int64 i, bool c, float a) => (bool d, float z) { d = Identity(c) z = Sin(a) }>
    }""")
    hints = {"snake": {"budget_seconds": 0.05}}
    with hal.compile(endless, backends=["cpu"]) as compiled:
        with pytest.raises(hal.BackendError, match=r"terminate|cancel"):
            compiled.run({"x": 1, "n": 1 << 40}, hints=hints)
        assert compiled.run({"x": 0, "n": 3}, hints={"snake": {"budget_seconds": 5}})["y"] == 0


def test_a_veto_wins_over_a_claim(snake, register):
    assert "vetoed by the plugin snake: Snake divides" in str(hal.explain(build_network(alpha=0.0)))
    register(
        create_extension(
            hal_validate_node=lambda backend: "not there" if backend.name == "cpu" else None
        ),
        "wary",
    )
    plan = hal.explain(build_network(), backends=["cpu", "reference"])
    assert (plan.backends, plan.declined[0].reason) == (
        ["reference"],
        "vetoed by the plugin wary: not there",
    )


def test_a_claimed_operator_reaches_the_compiler_as_it_is(register):
    fake = register(FakePlugin(supported_ops=set()))
    register(create_extension(hal_validate_node=lambda op: op.type == "Neg" or None), "keen")
    with hal.compile(
        parse_model("g (float[2, 4] x) => (float[2, 4] y) { y = Neg(x) }"), backends=["fake"]
    ) as compiled:
        assert (compiled.run(X)["y"] == -X).all()
    assert [op.type for op in fake.graphs[0].ops] == ["Neg"]


@pytest.mark.parametrize(
    ("mapping", "reason"),
    [
        (lambda op, mapper: 1 / 0, "ZeroDivisionError"),
        (lambda op, mapper: [op.inputs[0]] * 2, "2 values for 1 outputs"),
        (lambda op, mapper: "y", "'y', which is not a value"),
        (lambda op, mapper: mapper.repeat(), "mapped by the plugin broken"),
        (lambda op, mapper: mapper.add("Sine", op.inputs[0]), "ONNX has no operator 'Sine'"),
        (lambda op, mapper: mapper.add("Add", op.inputs[0], 1), "wrap it in mapper.constant"),
        (lambda op, mapper: mapper.add("Add", op.inputs[0], mapper.constant(1.0)), "double"),
        (lambda op, mapper: mapper.add("Elu", op.inputs[0], alfa=2.0), "no attribute 'alfa'"),
    ],
)
def test_a_broken_mapping_is_a_reason_in_the_plan(register, mapping, reason):
    register(create_extension(hal_map_node=mapping), "broken")
    plan = hal.explain(build_network(), backends=["cpu"])
    assert (plan.unsupported, reason in plan.declined[0].reason) == (["snake"], True)


@pytest.mark.parametrize(
    ("mapping", "gives"),
    [
        (lambda op, mapper: mapper.add("Transpose", op.inputs[0]), "float32[4, 2]"),
        (lambda op, mapper: mapper.cast(op.inputs[0], "int32"), "int32[2, 4]"),
    ],
)
def test_a_mapping_must_keep_the_type_and_shape(register, mapping, gives):
    register(FakePlugin(supported_ops={"Transpose", "Cast"}))
    register(create_extension(hal_map_node=mapping), "broken")
    plan = hal.explain(
        parse_model("g (float[2, 4] x) => (float[2, 4] y) { y = Neg(x) }"), backends="fake"
    )
    assert plan.declined[0].reason.endswith(f"it gives {gives} where float32[2, 4] is needed")


def test_a_quantized_group_is_mapped_in_real_numbers(snake):
    text = """g (int8[2, 4] q) => (int8[2, 4] y) {
        x = DequantizeLinear(q, scale, zero)  s = com.example.Snake<alpha=2.0>(x)  r = Relu(s)
        y = QuantizeLinear(r, scale, zero)
    }"""
    quant = hal.QuantParams(scales=(0.05,), zero_points=(3,))
    q = quant.quantize(X)
    x = quant.dequantize(q)
    with hal.compile(
        parse_model(text, 17, CUSTOM, scale=np.float32(0.05), zero=np.int8(3)), backends=["cpu"]
    ) as compiled:
        assert (
            compiled.run(q)["y"] == quant.quantize(np.maximum(x + np.sin(2 * x) ** 2 / 2, 0))
        ).all()


@pytest.mark.parametrize("opset", [11, 13, 17, 29])
def test_the_mappers_opset_is_converted_to_the_models(register, opset):
    def map_to_mean_subtraction(op, mapper):
        if op.type != "Snake":
            return None
        wide = mapper.cast(op.inputs[0], "float64")
        mean = mapper.add("ReduceMean", wide, mapper.constant([1]), keepdims=0)
        return mapper.cast(
            mapper.add("Sub", wide, mapper.add("Unsqueeze", mean, mapper.constant([1]))), "float32"
        )

    register(create_extension(hal_map_node=map_to_mean_subtraction), "center")
    with hal.compile(build_network(opset), backends=["cpu"]) as compiled:
        np.testing.assert_allclose(compiled.run(X)["y"], X.mean(1, keepdims=True) - X, atol=1e-6)


def test_a_new_extension_is_not_bypassed_by_the_cache(register, cache_dir, tmp_path):
    path = tmp_path / "model.onnx"
    path.write_bytes(
        parse_model("g (float[2, 4] x) => (float[2, 4] y) { y = Neg(x) }").SerializeToString()
    )
    backends = ["cpu", "reference"]
    assert hal.compile(path, backends=backends).plan.backends == ["cpu"]
    register(create_extension(hal_validate_node=lambda backend: backend.name != "cpu"), "wary")
    assert hal.compile(path, backends=backends).plan.backends == ["reference"]
