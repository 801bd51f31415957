import numpy as np
import onnx_ir as ir
import pytest

import hal
from hal.graph.precision import create_exact_model
from tests.fakes import CHAIN, parse_model


def test_a_float32_model_has_no_exact_variant():
    assert create_exact_model(hal.load(parse_model(CHAIN)).load_graph()) is None


@pytest.mark.parametrize(
    "nodes",
    [
        "a = Mul(x, w)  y = Div(a, w)",
        "f = Cast<to = 1>(x)  g = Mul(f, f)  a = Cast<to = 10>(g)  y = Div(a, x)",
        """y = If(flag) <then_branch = t () => (float16[1] p) { a = Mul(x, w)  p = Div(a, w) },
                         else_branch = e () => (float16[1] q) { q = Identity(x) }>""",
    ],
    ids=["weights", "cast", "subgraph"],
)
def test_float16_intermediates_do_not_overflow(nodes):
    text = f"g (bool flag, float16[1] x) => (float16[1] y, float16[1] z) {{ {nodes}  z = Neg(y) }}"
    original = hal.load(parse_model(text, w=np.float16([1024])))
    serialized = original.to_proto()
    exact = hal.load(ir.to_proto(create_exact_model(original.load_graph())))
    assert (exact.inputs, exact.outputs) == (original.inputs, original.outputs)
    assert original.to_proto() == serialized
    inputs = {"flag": True, "x": np.float16([512])}
    assert np.isinf(hal.compile(original, backends="reference").run(inputs)["y"])
    results = hal.compile(exact, backends="reference").run(inputs)
    assert (results["y"].tolist(), results["z"].tolist()) == ([512], [-512])
