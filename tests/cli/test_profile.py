import json

import onnx
import pytest
from click.testing import CliRunner

from hal.cli import main
from hal.plugin.executor import NodeTime
from hal.runtime.profiling import PartitionTime, Profile
from tests import fakes

NAME = "<script>alert(1)</script>"


@pytest.fixture
def model_path(tmp_path):
    proto = fakes.parse_model(fakes.CHAIN)
    proto.graph.node[0].name = NAME
    onnx.save(proto, tmp_path / "chain.onnx")
    return tmp_path / "chain.onnx"


def run_profile(*arguments):
    return CliRunner().invoke(main, ["profile", *map(str, arguments), "--backends", "cpu"])


def test_prints_a_table_or_json(model_path):
    table = run_profile(model_path).stdout
    assert "Partition 0 on cpu" in table and "Exp" in table and "simulated" not in table
    (part,) = json.loads(run_profile(model_path, "--json").stdout)["partitions"]
    assert [node["type"] for node in part["nodes"]] == ["Relu", "Neg", "Add", "Exp"]


@pytest.mark.parametrize("option", ["--output", "--trace"])
def test_writes_a_chrome_trace(model_path, tmp_path, option):
    assert run_profile(model_path, option, tmp_path / "trace.json").exit_code == 0
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert {"partition 0", "neg"} <= {event["name"] for event in events}


def test_page_escapes_node_names(model_path, tmp_path):
    assert run_profile(model_path, "--html", tmp_path / "page.html").exit_code == 0
    page = (tmp_path / "page.html").read_text()
    assert NAME not in page and "&lt;script&gt;alert(1)" in page


def test_conflicting_paths_are_rejected(model_path, tmp_path):
    original_bytes = model_path.read_bytes()
    assert "would replace" in run_profile(model_path, "--html", model_path).stderr
    assert model_path.read_bytes() == original_bytes
    output_path = tmp_path / "out"
    assert "both" in run_profile(model_path, "--html", output_path, "--trace", output_path).stderr


def create_profile(nodes):
    part = PartitionTime(index=0, backend="toy", start=0, seconds=1, nodes=nodes)
    return Profile(seconds=1, partitions=[part], transfers=[])


def test_spans_on_one_trace_thread_do_not_overlap():
    adjacent_nodes = [NodeTime(name="a", start=n / 3e3, seconds=1 / 3e3) for n in range(30)]
    concurrent_node = NodeTime(name="b", start=1e-4, seconds=1e-3, counters={"share": float("nan")})
    end_times = {}
    for event in create_profile([*adjacent_nodes, concurrent_node]).trace()["traceEvents"]:
        if event["ph"] == "X":
            assert round(event["ts"] * 1e3) >= end_times.get(event["tid"], 0)
            end_times[event["tid"]] = round(event["ts"] * 1e3) + round(event["dur"] * 1e3)
    assert len(end_times) == 3


def test_many_nodes_are_summed_by_type():
    nodes = [NodeTime(name=str(n), type="AB"[n % 3 > 0], seconds=0.001) for n in range(30)]
    rows = [line.split() for line in str(create_profile(nodes)).splitlines()[-2:]]
    assert rows == [["B", "20", "20.000"], ["A", "10", "10.000"]]
