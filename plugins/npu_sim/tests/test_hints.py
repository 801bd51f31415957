"""Hardware configuration and fault injection."""

import threading
import time

import numpy as np
import pytest

import hal
from hal_npu_sim import PRESETS, Hints


def get_hardware_description(compiled, image):
    return compiled.profile(image, runs=1).partitions[0].counters["hardware"]


@pytest.mark.parametrize("preset", PRESETS)
def test_presets_give_the_same_results(compile_network, image, preset):
    np.testing.assert_equal(compile_network(preset=preset).run(image), compile_network().run(image))


def test_hints_override_the_config_file_which_overrides_its_preset(tmp_path):
    config_path = tmp_path / "board.toml"
    config_path.write_bytes(b'\xef\xbb\xbfpreset = "micro"\r\nrows = 4\r\ncols = 2\r\n')
    hints = Hints(config=config_path, cols=32)
    assert (hints.sram_kib, hints.rows, hints.cols) == (64, 4, 32)


def test_editing_the_config_file_invalidates_the_cache(compile_network, image, tmp_path):
    config_path = tmp_path / "board.toml"
    for size in (32, 48):
        config_path.write_text(f"sram_kib = {size}")
        assert f"{size} KiB" in get_hardware_description(compile_network(config=config_path), image)


def test_a_saved_model_loads_without_the_config_file(compile_network, image, tmp_path):
    config_path = tmp_path / "board.toml"
    config_path.write_text("rows = 5")
    compile_network(config=config_path).save(tmp_path / "model.hal")
    config_path.unlink()
    assert get_hardware_description(hal.load_compiled(tmp_path / "model.hal"), image).startswith(
        "5x16"
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sram = 3", "'sram': unknown setting. Known: preset, rows"),
        ("rows = 0", "'rows': Input should be greater"),
        ("rows = true", "must be a number"),
        ("clock_mhz = nan", "'clock_mhz'"),
        ("rows = ", "invalid TOML"),
        ('fault = "crash"', "unknown setting"),
        ("[low_power]\nclock = 0.5", "'low_power.voltage': Field required"),
        ('preset = "huge"', "no preset 'huge'. Known: default"),
        ("", "contains no settings"),
        (None, "No such file"),
    ],
)
def test_an_invalid_config_file_raises_with_the_cause(compile_network, tmp_path, text, message):
    if text is not None:
        (tmp_path / "board.toml").write_text(text)
    with pytest.raises(hal.OptionError, match=message):
        compile_network(config=tmp_path / "board.toml")


def test_hardware_cannot_change_for_one_run(compile_network, image):
    with pytest.raises(hal.OptionError, match="'rows' cannot be set per run"):
        compile_network().run(image, hints={"npu_sim": {"rows": 4}})


def test_an_offline_device_falls_back_to_the_next_backend(compile_network):
    plan = compile_network({"backends": ["npu_sim", "cpu"]}, fault="offline").plan
    assert plan.backends == ["cpu"] and "offline" in plan.declined[0].reason
    with pytest.raises(hal.UnsupportedError, match="offline"):
        compile_network(fault="offline")


def test_fault_after_delays_the_fault(compile_network, image):
    compiled = compile_network(fault="offline", fault_after=2)
    compiled.run(image)
    compiled.run(image)
    with pytest.raises(hal.BackendError, match="offline"):
        compiled.run(image)


def test_a_model_recovers_from_a_lost_device(compile_network, image):
    compiled = compile_network()
    expected = compiled.run(image)
    with pytest.raises(hal.DeviceLostError):
        compiled.run(image, hints={"npu_sim": {"fault": "lost"}})
    np.testing.assert_equal(compiled.run(image), expected)


def test_repeated_device_loss_falls_back_to_the_next_backend(compile_network, image):
    compiled = compile_network({"backends": ["npu_sim", "cpu"]}, fault="lost")
    try:
        for _ in range(3):
            with pytest.raises(hal.DeviceLostError):
                compiled.run(image)
        with pytest.warns(hal.HalWarning, match="npu_sim"):
            compiled.run(image)
        assert compiled.plan.backends == ["cpu"]
    finally:
        hal.get_backend("npu_sim").offline_reason = None


def test_a_busy_device_reports_its_status_and_then_runs(compile_network, image):
    backend, compiled, results = hal.get_backend("npu_sim"), compile_network(), []
    hints = {"npu_sim": {"fault": "busy", "busy_seconds": 0.3}}
    thread = threading.Thread(target=lambda: results.append(compiled.run(image, hints=hints)))
    thread.start()
    statuses = set()
    while thread.is_alive():
        statuses.add(backend.status)
        time.sleep(0.01)
    assert "busy" in statuses and backend.status == "available"
    np.testing.assert_equal(results, [compiled.run(image)])


def test_a_hang_ends_at_the_deadline(compile_network, image):
    with compile_network() as compiled:
        future = compiled.submit(image, timeout=0.05, hints={"npu_sim": {"fault": "hang"}})
        with pytest.raises(hal.DeadlineError):
            future.result()
        assert compiled.run(image)["y"].shape == (1, 10)


@pytest.mark.slow
def test_an_isolated_app_survives_a_crash(compile_network, image):
    with compile_network({"isolate": True}) as compiled:
        with pytest.raises(hal.DeviceLostError):
            compiled.run(image, hints={"npu_sim": {"fault": "crash"}})
        assert compiled.run(image)["y"].shape == (1, 10)
