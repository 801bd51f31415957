"""The cycle, traffic and energy model, through `compiled.profile`."""

import json

import pytest
from click.testing import CliRunner

import hal
from hal.cli import main
from plugins.npu_sim.tests.qdq import Input, Weights, build_qdq_model
from plugins.npu_sim.tests.vela import VELA_ESTIMATES, format_comparison_row


def get_total_counters(model, inputs, power="default", **hints):
    with hal.compile(
        model, backends=["npu_sim"], hints={"npu_sim": hints}, power=power
    ) as compiled:
        (partition,) = compiled.profile(inputs, runs=1).partitions
    assert partition.simulated
    return partition.counters


def test_stall_free_cycles_match_scale_sim(test_data):
    cases = json.loads((test_data / "scalesim_cycles.json").read_text())["cases"]
    assert len(cases) == 26
    for case in cases:
        shape = case["shape"]
        if case["kind"] == "gemm":
            m, n, k = (shape[name] for name in "MNK")
            layer = build_qdq_model("MatMul", Input((m, k)), Weights((k, n)))
        else:
            image = Input((1, shape["in_channels"], shape["ifmap_h"], shape["ifmap_w"]))
            sizes = (
                shape[name] for name in ("out_channels", "in_channels", "filter_h", "filter_w")
            )
            layer = build_qdq_model(
                "Conv", image, Weights(tuple(sizes)), strides=[shape["stride"]] * 2
            )
        dataflow = {"os": "output-stationary", "ws": "weight-stationary"}[case["dataflow"]]
        counters = get_total_counters(
            *layer, rows=case["rows"], cols=case["cols"], dataflow=dataflow
        )
        assert counters["cycles"] - counters["stall_cycles"] == case["compute_cycles"], case


@pytest.mark.slow
@pytest.mark.parametrize("name", VELA_ESTIMATES)
def test_the_documented_estimates_are_current(name, test_data, pytestconfig):
    page = (pytestconfig.rootpath / "docs/npu-sim.md").read_text(encoding="utf-8")
    assert " | ".join(format_comparison_row(name, test_data)) in page


def test_counters_of_a_small_layer_match_the_formulas():
    layer = build_qdq_model("MatMul", Input((4, 32)), Weights((32, 16)))
    energy = {"mac_pj": 1, "sram_pj_per_byte": 2, "dram_pj_per_byte": 100, "static_mw": 1}
    counters = get_total_counters(*layer, dram_gb_per_s=0.5, dma_setup_cycles=10, **energy)
    transferred_bytes = 4 * 32 + 32 * 16 + 12 * 16 + 4 * 16  # input, weights, channel table, output
    compute_cycles = 32 + 16 + 16 - 2 - 1
    cycles = (
        transferred_bytes + 4 * 10 + compute_cycles
    )  # a byte a cycle, four transfers, and nothing to overlap
    picojoules = 4 * 32 * 16 + 2 * (2 * transferred_bytes) + 100 * transferred_bytes + cycles * 2
    assert counters["compute_cycles"] == compute_cycles
    assert counters["cycles"] == cycles
    assert counters["dram_bytes"] == counters["peak_sram_bytes"] == transferred_bytes
    assert counters["bound"] == "memory"
    assert counters["utilisation"] == pytest.approx(4 * 32 * 16 / (256 * cycles))
    assert counters["energy_uj"] == pytest.approx(picojoules / 1e6)
    assert counters["simulated_ms"] == pytest.approx(cycles / 500e3)


@pytest.mark.parametrize("sram_kib", [2, 16, 512])
def test_layers_add_up_to_the_total(compile_network, image, sram_kib):
    (partition,) = compile_network(sram_kib=sram_kib).profile(image, runs=1).partitions
    layers = [node.counters for node in partition.nodes]
    for name in ("cycles", "compute_cycles", "stall_cycles", "dram_bytes", "energy_uj"):
        assert sum(layer[name] for layer in layers) == pytest.approx(partition.counters[name])
    assert all(layer["stall_cycles"] >= 0 and layer["utilisation"] <= 1 for layer in layers)
    peak = max(layer["peak_sram_bytes"] for layer in layers)
    assert 0 < peak == partition.counters["peak_sram_bytes"] <= sram_kib * 1024


def test_less_sram_or_bandwidth_increases_traffic_and_stalls(network, image):
    baseline = get_total_counters(network, image)
    assert get_total_counters(network, image, sram_kib=4)["dram_bytes"] > 2 * baseline["dram_bytes"]
    low_bandwidth = get_total_counters(network, image, dram_gb_per_s=0.05)
    assert (baseline["bound"], low_bandwidth["bound"]) == ("compute", "memory")
    assert low_bandwidth["stall_cycles"] > 10 * baseline["stall_cycles"]


def test_power_trades_time_for_energy(network, image):
    low, nominal, high = (
        get_total_counters(network, image, power)
        for power in ("low-power", "default", "high-performance")
    )
    assert low["simulated_ms"] > nominal["simulated_ms"] > high["simulated_ms"]
    assert low["energy_uj"] < nominal["energy_uj"] < high["energy_uj"]


def test_hal_profile_marks_its_figures_as_simulated(network, tmp_path):
    page = tmp_path / "profile.html"
    arguments = ["profile", str(network), "--backends", "npu_sim", "--html", str(page)]
    table = CliRunner().invoke(main, arguments).stdout
    for word in "npu_sim (simulated)", "depthwise", "stall_cycles", "energy_uj", "total":
        assert word in table
    for word in "npu_sim (simulated)", "SRAM usage", 'class="stall"':
        assert word in page.read_text()
