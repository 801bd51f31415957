"""The backends conform, and the support tables are current."""

import os
import runpy

import pytest

import hal
from hal import conformance
from tests.fakes import ROOT

pytestmark = pytest.mark.slow
SAMPLED_GROUPS = ["node", "constant", "op", "quantized", "contrib"]
GENERATOR = runpy.run_path(str(ROOT / "docs" / "support" / "generate.py"))


@pytest.mark.timeout(900)  # a software GPU compiles thousands of shaders
@pytest.mark.parametrize("name", GENERATOR["BACKENDS"])
def test_backend_passes_the_kit_and_its_support_table_is_current(name):
    if name not in [b.name for b in hal.get_backends()] and not os.environ.get("HAL_REQUIRE_GPU"):
        pytest.skip(f"{name} has no device here")
    if name == "gpu":  # the whole kit takes a software adapter about 15 minutes of CPU time
        conformance.check(name, cases=SAMPLED_GROUPS, sample=4)
        conformance.check(name, cases=["edge", "graph", "contract"])
    report = conformance.check(name, plan_only=name == "gpu")
    if name == "cpu":
        assert [r.id for r in report.filter_results("declined") if r.id.startswith("graph/")] == []
    committed_page = (GENERATOR["OUTPUT_DIRECTORY"] / f"{name}.md").read_text(encoding="utf-8")
    assert committed_page == GENERATOR["format_page"](report), (
        f"run: python docs/support/generate.py {name}"
    )


def test_reference_passes():
    conformance.check("reference", sample=2)
