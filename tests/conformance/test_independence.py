"""An error in the geometry that backends share must not reach the kit's expected values."""

import grimp
import pytest

SHARED_GEOMETRY_MODULES = ("hal.ops.window", "hal.ops.resize")


@pytest.fixture(scope="module")
def import_graph():
    return grimp.build_graph("hal", cache_dir=None)


@pytest.mark.parametrize("shared_module", SHARED_GEOMETRY_MODULES)
@pytest.mark.parametrize("package", ["hal.ops.kernels", "hal.conformance.cases"])
def test_expected_values_do_not_import_shared_geometry(import_graph, package, shared_module):
    assert import_graph.find_shortest_chains(package, shared_module) == set()
