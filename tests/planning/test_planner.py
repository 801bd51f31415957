import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import hal
from hal.plugin import hookimpl
from hal.runtime.execution.program_cache import MAX_CACHED_SHAPES
from tests.fakes import CHAIN, FakePlugin, compute_chain, parse_model

X = np.float32([[1, -2, 3, -4]])


def get_partitions(plan):
    return [(p.backend, p.nodes) for p in plan.partitions]


def get_decline_reasons(plan):
    return {(d.backend, node): d.reason for d in plan.declined for node in d.nodes}


def test_a_partitioned_plan_uses_the_models_node_names(register):
    fake = register(FakePlugin(supported_ops={"Relu", "Add", "Exp"}))
    options = {"backends": ["fake", "cpu"], "shapes": {"x": (1, 4)}}
    plan = hal.explain(parse_model(CHAIN), **options)
    assert not fake.graphs
    assert get_partitions(plan) == [("fake", ["relu"]), ("cpu", ["neg"]), ("fake", ["add", "exp"])]
    assert get_decline_reasons(plan) == {("fake", "neg"): "no kernel for Neg"}
    assert ([t.value for t in plan.transfers], plan.bytes_transferred) == (["x", "a", "b", "y"], 64)
    assert "no kernel for Neg" in str(plan)
    assert hal.compile(parse_model(CHAIN), **options).plan == plan


def test_unsupported_nodes_raise_with_the_decline_reasons(register):
    register(FakePlugin(supported_ops={"Relu", "Add"}))
    with pytest.raises(
        hal.UnsupportedError, match=r"(?s)no kernel for Neg: neg \(Neg\).*exp \(Exp\)"
    ):
        hal.compile(parse_model(CHAIN), backends=["fake"])
    assert hal.explain(parse_model(CHAIN), backends=["fake"]).unsupported == ["neg", "exp"]


def test_exclude_accepts_types_and_names_and_rejects_unknown_names():
    plan = hal.explain(
        parse_model(CHAIN), backends="cpu,reference", exclude={"cpu": ["Neg", "add", "Conv"]}
    )
    assert get_partitions(plan) == [
        ("cpu", ["relu"]),
        ("reference", ["neg", "add"]),
        ("cpu", ["exp"]),
    ]
    for exclude in ({"cpu": ["rellu"]}, {"cpuu": ["Relu"]}):
        with pytest.raises(hal.OptionError, match="did you mean"):
            hal.explain(parse_model(CHAIN), exclude=exclude)


MATMUL_MODEL = parse_model(
    """g (float[512, 512] x) => (float[512, 512] y) {
        [small] a = Relu(x)  [gap] b = Neg(a)  [big] c = MatMul(b, b)  [end] y = Neg(c) }"""
)


def test_max_partitions_keeps_the_partitions_with_the_most_gain(register):
    register(FakePlugin(supported_ops={"Relu", "MatMul"}))
    plan = hal.explain(MATMUL_MODEL, backends="fake,cpu", max_partitions=1)
    assert get_partitions(plan) == [("cpu", ["small", "gap"]), ("fake", ["big"]), ("cpu", ["end"])]
    assert "max_partitions" in get_decline_reasons(plan)["fake", "small"]


def test_only_automatic_selection_prunes_a_subgraph_without_net_gain(register):
    register(FakePlugin(supported_ops={"Relu", "MatMul"}))
    plan = hal.explain(MATMUL_MODEL)
    assert get_partitions(plan) == [("cpu", ["small", "gap"]), ("fake", ["big"]), ("cpu", ["end"])]
    assert "transfers would cost more" in get_decline_reasons(plan)["fake", "small"]
    assert get_partitions(hal.explain(MATMUL_MODEL, backends="fake,cpu"))[0] == ("fake", ["small"])


def test_the_backends_cost_overrides_the_cost_model(register):
    register(FakePlugin(supported_ops={"MatMul"}, cost=lambda op: 1.0))
    assert hal.explain(MATMUL_MODEL).backends == ["cpu"]


def test_a_check_that_raises_declines_only_that_node(register):
    register(FakePlugin(supported_ops=lambda op: op.type != "Neg" or 1 / 0))
    plan = hal.explain(parse_model(CHAIN), backends="fake,cpu")
    assert list(get_decline_reasons(plan)) == [("fake", "neg")]
    assert "ZeroDivisionError" in get_decline_reasons(plan)["fake", "neg"]


@pytest.mark.parametrize(
    ("capability", "reason"),
    [
        ({"dtypes": ["int8"]}, "no float32"),
        ({"max_rank": 1}, "rank 2"),
        ({"max_tensor_bytes": 8}, "16 bytes"),
    ],
)
def test_capabilities_are_enforced(register, capability, reason):
    register(FakePlugin(**capability))
    with pytest.raises(hal.UnsupportedError, match=reason):
        hal.compile(parse_model(CHAIN), backends="fake", shapes={"x": (1, 4)})


def test_opsets_are_converted_and_functions_expanded(register):
    fake = register(FakePlugin(supported_ops=lambda op: op.type != "HardSwish", opsets=(18, 19)))
    graph = parse_model(
        "g (float[1, 4] x) => (float[1, 1] y) { [swish] a = HardSwish(x) [mean] y = ReduceMean<axes = [1]>(a) }",
        14,
    )
    compiled = hal.compile(graph, backends="fake")
    assert get_partitions(compiled.plan) == [("fake", ["swish", "mean"])]
    assert {(r.how.split()[0], *r.nodes) for r in compiled.plan.rewrites} >= {
        ("expanded", "swish"),
        ("converted", "mean"),
    }
    assert (fake.graphs[0].opset, len(fake.graphs[0].ops[-1].inputs)) == (18, 2)
    np.testing.assert_allclose(
        compiled.run(X)["y"], np.mean(X * np.clip(X / 6 + 0.5, 0, 1)), rtol=1e-6
    )


QDQ_MODEL = parse_model(
    """g (int8[1, 4] q) => (int8[1, 4] r, float[1, 4] y) {
        [dq] x = DequantizeLinear(q, s, z)  [dqw] w = DequantizeLinear(k, s, z)
        [add] a = Add(x, w)  [relu] b = Relu(a)  [q] r = QuantizeLinear(b, s, z)  [neg] y = Neg(x) }""",
    s=np.float32(0.5),
    z=np.int8(1),
    k=np.int8([2, 2, 2, 2]),
)


def test_a_qdq_group_is_not_split(register):
    fake = register(FakePlugin(supported_ops=lambda op: op.quantized, dynamic_shapes=False))
    compiled = hal.compile(QDQ_MODEL, backends="fake,cpu")
    assert sorted(get_partitions(compiled.plan)) == [
        ("cpu", ["dq", "neg"]),
        ("fake", ["dq", "dqw", "add", "relu", "q"]),
    ]
    (op,) = fake.graphs[0].ops
    assert (op.type, op.activation, op.inputs[0].desc.quant.scales) == ("Add", (0, np.inf), (0.5,))
    assert op.inputs[1].constant.tolist() == [2, 2, 2, 2]
    result = compiled.run([[5, -9, 1, 0]])
    assert (result["r"].tolist(), result["y"].tolist()) == ([[6, 1, 2, 1]], [[-2, 5, 0, 0.5]])
    assert hal.explain(QDQ_MODEL, backends="fake,cpu", exclude={"fake": ["relu"]}).backends == [
        "cpu"
    ]


def test_a_static_backend_compiles_each_shape_with_shape_arithmetic_folded(register):
    fake = register(FakePlugin(supported_ops={"Reshape", "Relu"}, dynamic_shapes=False))
    graph = parse_model(
        """g (float[N, 2, 2] x) => (float[N, 4] y) {
            [shape] s = Shape(x)  [pick] n = Gather(s, zero)  [join] t = Concat<axis = 0>(n, rest)
            [flat] r = Reshape(x, t)  [relu] y = Relu(r) }""",
        zero=np.int64([0]),
        rest=np.int64([-1]),
    )
    compiled = hal.compile(graph, backends="fake", cache=False)
    assert "smallest sizes" in compiled.plan.notes[0]
    for batch in (*range(1, 20), 19, 18):
        assert compiled.run(np.ones((batch, 2, 2)))["y"].shape == (batch, 4)
        assert compiled.plan.shapes == {"x": (batch, 2, 2)}
    assert (len(fake.graphs), fake.executor_count) == (19, MAX_CACHED_SHAPES)
    assert (get_partitions(compiled.plan), compiled.plan.folded) == (
        [("fake", ["flat", "relu"])],
        ["shape", "pick", "join"],
    )


def create_random_model(rng):
    """Branches, shared weights, constant nodes, subgraphs with captures, and aliased outputs."""
    values, lines = ["x", "u", "w0", "w1"], []
    for index in range(rng.integers(3, 25)):
        a, b, c = rng.choice(values, 3)
        output, case = f"v{index}", rng.integers(8)
        if case == 0:
            branches = (
                f"then_branch = t () => (float[N, 3] t{index}) {{ t{index} = Sub({a}, {b}) }}, "
                f"else_branch = e () => (float[N, 3] e{index}) {{ e{index} = Add({c}, w0) }}"
            )
            lines.append(f"i{index} = If<{branches}>(flag) {output} = Add(i{index}, x)")
        elif case == 1:
            lines.append(
                f"q{index} = QuantizeLinear({a}, s) d{index} = DequantizeLinear(q{index}, s)"
            )
            lines.append(f"m{index} = Neg(d{index}) r{index} = QuantizeLinear(m{index}, s)")
            lines.append(f"{output} = DequantizeLinear(r{index}, s)")
            values.append(f"d{index}")
        elif case < 5:
            lines.append(f"{output} = {rng.choice(['Add', 'Sub', 'Max', 'Min'])}({a}, {b})")
        else:
            lines.append(f"{output} = {rng.choice(['Neg', 'Relu', 'Abs', 'Identity'])}({a})")
        values.append(output)
    outputs = ", ".join(
        f"float[?, 3] {name}" for name in dict.fromkeys([output, *rng.choice(values, 3)])
    )
    weights = {f"w{i}": np.float32(rng.integers(-4, 5, (1, 3))) for i in range(2)}
    text = f"g (float[N, 3] x, float[N, 3] u, bool flag) => ({outputs}) {{ {' '.join(lines)} }}"
    return parse_model(text, s=np.float32(0.5), **weights)


@pytest.mark.parametrize("seed", range(120))
def test_any_partitioning_matches_the_reference_evaluator(register, seed):
    rng = np.random.default_rng(seed)
    graph, fakes = create_random_model(rng), []
    for name in ("one", "two"):
        supported_names = {
            f"{node.op_type}_{i}" for i, node in enumerate(graph.graph.node) if rng.random() < 0.4
        }
        capabilities = {"device_memory": rng.random() < 0.5, "dynamic_shapes": rng.random() < 0.5}
        fakes.append(
            register(
                FakePlugin(
                    name,
                    lambda op, supported_names=supported_names: op.name in supported_names,
                    **capabilities,
                )
            )
        )
    compiled = hal.compile(
        graph, backends=["one", "two", rng.choice(["cpu", "reference"])], cache=False
    )
    for batch in (1, 2):
        feed = {name: np.float32(rng.integers(-4, 5, (batch, 3))) for name in "xu"}
        feed["flag"] = np.array(batch == 1)
        expected = ReferenceEvaluator(graph).run(None, feed)
        for actual, expected_output in zip(compiled.run(feed).values(), expected, strict=True):
            np.testing.assert_array_equal(actual, expected_output, strict=True)
    assert [fake.tensor_count for fake in fakes] == [0, 0]


def test_a_cost_estimate_that_raises_is_replaced_and_noted(register):
    register(FakePlugin(cost=lambda op: 1 / 0))
    assert "fake: its cost() raised ZeroDivisionError" in str(hal.explain(parse_model(CHAIN)).notes)
    np.testing.assert_allclose(
        hal.compile(parse_model(CHAIN)).run(X)["y"], compute_chain(X), rtol=1e-6
    )


class DoubleMapper:
    """Maps a custom operator, whose output type only the mapping determines."""

    @hookimpl
    def hal_map_node(self, op, mapper):
        return [mapper.add("Add", op.inputs[0], op.inputs[0])] if op.type == "Double" else None


@pytest.mark.parametrize("backends", ["fake", "static,cpu"])
@pytest.mark.parametrize("batch", ["1", "N"])
@pytest.mark.parametrize("operator", ["acme.Double", "HardSwish"])
def test_planning_does_not_modify_the_models_graph(register, backends, batch, operator):
    register(FakePlugin(supported_ops={"Add", "Neg", "Mul", "HardSigmoid"}))
    register(FakePlugin("static", {"Add"}, dynamic_shapes=False))
    register(DoubleMapper())
    text = f"g (float[{batch}, 4] x) => (float[{batch}, 4] y) {{ a = {operator}(x)  y = Neg(a) }}"
    model = hal.load(parse_model(text, domains=', "acme": 1'))
    original_proto = model.to_proto()
    assert not hal.explain(model, backends=backends).unsupported
    hal.compile(model, backends=backends).run(X)
    assert model.to_proto() == original_proto
