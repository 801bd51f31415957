"""GraphBuilder, and the interface of graph passes."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx.reference import ReferenceEvaluator
from onnx_ir.passes.common import RemoveUnusedNodesPass

from hal.plugin import GraphBuilder, get_constant, graph_pass, run_passes


@pytest.fixture
def model():
    return ir.from_onnx_text("""
        <ir_version: 10, opset_import: ["": 21]>
        test (float[4] x, bool flag) => (float[2] y) { y = Relu(x) }
    """)


def evaluate_model(model, **feeds):
    proto = ir.to_proto(model)
    onnx.checker.check_model(proto, full_check=True)
    return ReferenceEvaluator(proto).run(None, feeds)[0].tolist()


def test_inserts_nodes_and_subgraphs_before_a_node(model):
    (relu,), (x, flag) = model.graph, model.graph.inputs
    builder = GraphBuilder(model.graph).insert_before(relu)
    halves = builder.add_node("Split", [x, [2, 2]], {"num_outputs": None}, outputs=2)
    branches = {}
    for name, half in zip(("then_branch", "else_branch"), halves, strict=True):
        branches[name] = branch = ir.Graph([], [], nodes=[], name=name)
        branch.outputs.append(builder.append_to(branch).add("Mul", half, np.float32(10)))
    relu.replace_input_with(0, builder.add("If", flag, **branches))
    assert [node.op_type for node in model.graph] == ["Split", "If", "Relu"]
    x = np.array([1, -2, 3, 4], np.float32)
    assert evaluate_model(model, x=x, flag=np.array(True)) == [10, 0]
    assert evaluate_model(model, x=x, flag=np.array(False)) == [30, 40]


def test_records_nodes_without_a_graph():
    builder, x = GraphBuilder(prefix="test"), ir.val("x")
    builder.node_metadata = {"key": "value"}
    builder.cast(builder.add("Clip", x, None, np.float32(6), None), "bfloat16")
    builder.add("Loop", x, None)
    clip, cast, loop = builder.nodes
    assert list(clip.inputs) == [x, None, *builder.initializers]
    assert list(loop.inputs) == [x, None]
    assert cast.attributes.get_int("to") == ir.DataType.BFLOAT16
    assert clip.graph is None and clip.name.startswith("test::")
    assert clip.metadata_props == {"key": "value"}
    assert clip.metadata_props is not cast.metadata_props


def test_imports_a_new_domain(model):
    GraphBuilder(model.graph).add("Gelu", model.graph.inputs[0], domain="com.microsoft")
    assert model.opset_imports == {"": 21, "com.microsoft": 1}


def test_constants_have_the_documented_types():
    builder, weights = GraphBuilder(), np.ones((2, 2), np.float16)
    assert np.shares_memory(get_constant(builder.constant(weights)), weights)
    assert builder.constant(1.5).dtype == ir.DataType.DOUBLE
    assert builder.constant(1, "int8").shape == ir.Shape([])
    assert builder.convert_input([]).dtype == ir.DataType.INT64
    assert get_constant(builder.constant([["é", "b"]])).tolist() == [["é", "b"]]


@pytest.mark.parametrize("item", [1, 0.5, [0.5], "x"])
def test_rejects_an_input_of_ambiguous_type(item):
    with pytest.raises(TypeError):
        GraphBuilder().add("Neg", item)


def test_function_passes_compose_with_onnx_ir_passes(model):
    @graph_pass
    def add_unused_node(model):
        GraphBuilder(model.graph).add("Neg", model.graph.inputs[0])

    assert not run_passes(model, [graph_pass(lambda model: False), RemoveUnusedNodesPass()])
    assert run_passes(model, [add_unused_node, graph_pass(lambda model: False)])
    assert len(model.graph) == 2
    ir.passes.Sequential(add_unused_node, RemoveUnusedNodesPass())(model)
    assert len(model.graph) == 1


def test_run_passes_propagates_the_original_exception(model):
    with pytest.raises(KeyError, match="missing"):
        run_passes(model, [graph_pass(lambda model: model.graph.initializers["missing"])])
