"""The kit's variants with dynamic dimensions."""

import pytest

import hal
from hal import conformance
from tests.runtime.execution.symbolic_plugin import SymbolicPlugin

pytestmark = pytest.mark.usefixtures("in_process")


def test_a_bug_that_needs_symbolic_shapes_is_detected():
    def fail_if_dynamic(inputs):
        assert plugin.graphs[-1].inputs[0].desc.static_shape is not None

    plugin = SymbolicPlugin(on_run=fail_if_dynamic)
    with hal.register(plugin):
        report = conformance.run("symbolic", cases=["op/MatMul/float32/0"])
    assert {result.id: result.outcome for result in report.results} == {
        "op/MatMul/float32/0": "passed",
        "op/MatMul/float32/0/dynamic": "failed",
    }
