"""Loading models whose EPContext nodes hold a provider's compiled graphs."""

import onnx
import pytest

import hal
from tests.fakes import parse_model

BINARY = b"\x00\xff\xfe not UTF-8"


def create_context_model(location):
    text = """g (float[2] x) => (float[2] y) <float[2] a> {
        a = com.microsoft.EPContext<source="Acme", embed_mode=0>(x)
        y = com.microsoft.EPContext<source="Acme", embed_mode=0, main_context=0>(a)
    }"""
    proto = parse_model(text, domains=', "com.microsoft": 1')
    proto.graph.node[0].attribute.append(onnx.helper.make_attribute("ep_cache_context", location))
    return proto


def test_an_external_binary_is_embedded_in_each_node_and_hashed(tmp_path, caplog):
    onnx.save(create_context_model("context.bin"), tmp_path / "model.onnx")
    (tmp_path / "context.bin").write_bytes(BINARY)
    loaded = hal.load(tmp_path / "model.onnx")
    first_node, second_node = loaded.to_proto().graph.node
    expected = {"source": b"Acme", "embed_mode": 1, "main_context": 1, "ep_cache_context": BINARY}
    for node in (first_node, second_node):
        assert {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute} == expected
    assert not caplog.records
    (tmp_path / "context.bin").write_bytes(BINARY * 2)
    assert hal.load(tmp_path / "model.onnx").digest != loaded.digest


@pytest.mark.parametrize(
    ("location", "message"), [("missing.bin", "is missing"), ("../context.bin", "outside")]
)
def test_an_unreadable_binary_is_a_model_error(tmp_path, location, message):
    onnx.save(create_context_model(location), tmp_path / "model.onnx")
    with pytest.raises(hal.ModelError, match=f"EPContext binary in .*{message}"):
        hal.load(tmp_path / "model.onnx")


def test_a_model_in_memory_cannot_have_an_external_binary():
    with pytest.raises(hal.ModelError, match="Load it by its path"):
        hal.load(create_context_model("context.bin"))
