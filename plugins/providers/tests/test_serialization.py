"""The serialized model that a provider's session loads."""

import onnx

import hal
from hal.plugin import Graph
from hal_cpu.ort.session import ort
from hal_providers.serialization import serialize_graph
from tests.fakes import parse_model


def serialize_text(text):
    graph = Graph(hal.load(parse_model(text, domains=', "com.microsoft": 1')).ir)
    return serialize_graph(graph, ort.SessionOptions())[0].graph


def test_trailing_empty_names_are_removed_in_subgraphs_but_not_from_a_loop():
    graph = serialize_text("""g (int64 n, float[2] x) => (float[?, 2] y) {
        y = Loop(n, "") <body = b (int64 i, bool c) => (bool d, float[2] z) {
            d = Identity(c) z = Clip(x, "", "")
        }>
    }""")
    (loop,) = graph.node
    assert list(loop.input) == ["n", ""]
    assert list(loop.attribute[0].g.node[1].input) == ["x"]


def test_ep_context_nodes_keep_their_shapes_and_share_one_binary():
    graph = serialize_text("""g (float[2] x) => (float[4] y) <float[3] a> {
        a = com.microsoft.EPContext<source="Acme", ep_cache_context="binary">(x)
        y = com.microsoft.EPContext<source="Acme", main_context=0>(a)
    }""")
    infos = (*graph.value_info, *graph.output)
    assert [info.type.tensor_type.shape.dim[0].dim_value for info in infos] == [3, 4]
    first, second = (
        {a.name: onnx.helper.get_attribute_value(a) for a in n.attribute} for n in graph.node
    )
    assert (first["main_context"], first["ep_cache_context"]) == (1, b"binary")
    assert (second["main_context"], second.get("ep_cache_context")) == (0, None)
