"""No command or save method overwrites its input, or writes under another format's extension."""

import json
import os
from pathlib import Path

import numpy as np
import onnx
import onnx_ir
import pytest
from click.testing import CliRunner

import hal
from hal.cli import main
from hal.graph import serialization
from hal.runtime.compiled_model import get_runner
from tests.fakes import FakePlugin, parse_model

WEIGHTS = np.random.default_rng(0).standard_normal((32, 32)).astype(np.float32)
INPUT = np.ones((1, 32), np.float32)
COMMANDS = {
    "run": ["run", "--output"],
    "compile": ["compile", "--output"],
    "convert": ["convert", "--output"],
    "explain": ["explain", "--html"],
    "trace": ["profile", "--trace"],
    "timeline": ["profile", "--html"],
    "quantize": ["quantize", "--samples", "samples", "--output"],
}


def write_model(path="source.onnx", location="weights.bin"):
    proto = parse_model("g (float[1, 32] x) => (float[1, 32] y) { y = MatMul(x, w) }", w=WEIGHTS)
    onnx.save(proto, path, save_as_external_data=True, location=location)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("samples/nested").mkdir(parents=True)
    np.save("samples/nested/x.npy", INPUT)
    write_model()


@pytest.fixture
def small_protobuf_limit(monkeypatch):
    monkeypatch.setattr(serialization, "_PROTOBUF_LIMIT", 1)


def read_files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def run_cli(*arguments):
    return CliRunner().invoke(main, arguments, catch_exceptions=False)


def assert_rejected(*arguments, message="would replace"):
    original_files = read_files()
    result = run_cli(*arguments)
    assert (result.exit_code, result.stdout) == (1, "")
    assert message in result.stderr
    assert read_files() == original_files


def assert_save_rejected(save, path, message="would replace"):
    original_files = read_files()
    with pytest.raises(hal.OptionError, match=message):
        save(path)
    assert read_files() == original_files


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize(
    "output", ["weights.bin", "symlink", "hardlink", "missing/../weights.bin", "source.onnx"]
)
def test_commands_preserve_the_model_and_its_weights(command, output):
    os.symlink("weights.bin", "symlink")
    os.link("weights.bin", "hardlink")
    assert_rejected(*COMMANDS[command], output, "source.onnx")


def test_output_is_rejected_before_compiling_and_on_a_cache_hit(register):
    compiled_graphs = []
    register(FakePlugin(on_compile=lambda graph, context: compiled_graphs.append(graph)))
    arguments = "run", "source.onnx", "--backends", "fake", "--output"
    assert_rejected(*arguments, "weights.bin")
    assert compiled_graphs == []
    assert run_cli(*arguments, "y.npz").exit_code == 0
    assert hal.load("source.onnx").source.is_cached
    assert_rejected(*arguments, "weights.bin")


@pytest.mark.parametrize(
    "arguments",
    [
        ["run", "--labels", "file", "--output"],
        ["run", "--input", "x=~/file", "--output"],
        ["compile", "--input", "file", "--output"],
        ["explain", "--hint", "npu_sim.config=file", "--html"],
        ["profile", "--hint", "cpu.options=" + json.dumps({"paths": ["~/file"]}), "--trace"],
        ["conformance", "--known-failures", "file", "--html"],
        ["conformance", "--hint", "config=file", "--html"],
    ],
)
def test_commands_preserve_files_named_by_options(arguments, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    Path("file").write_text("content")
    assert_rejected(*arguments, "file", "source.onnx")


def test_quantize_preserves_samples_but_replaces_its_previous_output():
    os.symlink("samples/nested/x.npy", "link.onnx")
    assert_rejected(*COMMANDS["quantize"], "link.onnx", "source.onnx")
    Path("samples/quantized.onnx").write_text("previous output")
    assert run_cli(*COMMANDS["quantize"], "samples/quantized.onnx", "source.onnx").exit_code == 0


@pytest.mark.parametrize("command", ["convert", "quantize"])
def test_weights_side_file_preserves_the_source_weights(command, small_protobuf_limit):
    write_model("old.onnx", "model.onnx.data")
    assert_rejected(*COMMANDS[command], "model.onnx", "old.onnx")
    assert_save_rejected(hal.load("old.onnx").save, "model.onnx")


def test_side_file_name_is_ignored_if_weights_are_stored_inline():
    write_model("old.onnx", "model.onnx.data")
    assert run_cli("convert", "old.onnx", "--output", "model.onnx").exit_code == 0
    assert Path("model.onnx.data").read_bytes() == WEIGHTS.tobytes()


def test_outputs_of_one_command_must_differ(small_protobuf_limit):
    os.symlink("trace", "timeline")
    arguments = "profile", "source.onnx", "--trace", "trace", "--html", "timeline"
    assert_rejected(*arguments, message="the same file")
    os.symlink("out.onnx", "out.onnx.data")
    assert_rejected("convert", "source.onnx", "--output", "out.onnx", message="the same file")


def test_verify_preserves_the_reproducer_that_it_reads():
    Path("reproducer").mkdir()
    Path("reproducer/nnhal-report.json").write_text("{}")
    np.savez("reproducer/inputs.npz", x=INPUT)
    hal.load("source.onnx").save("reproducer/model.onnx")
    assert_rejected("verify", "reproducer/model.onnx", "--output", "reproducer")
    assert_rejected(
        "verify", "source.onnx", "--input", "reproducer/inputs.npz", "--output", "reproducer"
    )


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("output", ["x.tflite", "x.TFLITE", "x.csv", "link"])
def test_commands_reject_the_extension_of_another_format(command, output):
    os.symlink("x.tflite", "link")
    assert_rejected(*COMMANDS[command], output, "source.onnx", message="the extension")


def test_save_methods_reject_the_extension_of_another_format():
    with hal.compile("source.onnx") as compiled:
        for save, paths in (
            (
                get_runner(compiled).engine.request.model.save,
                ["x.tflite", "x.hal", "x.json", "x.ort"],
            ),
            (compiled.save, ["x.tflite", "x.onnx"]),
            (compiled.profile(INPUT).save_trace, ["x.html"]),
        ):
            for path in paths:
                assert_save_rejected(save, path, "the extension")


@pytest.mark.parametrize("isolate", [False, True])
def test_compiled_save_preserves_the_source_files(isolate):
    os.rename("source.onnx", "source")
    with hal.compile("source", isolate=isolate) as compiled:
        for path in ("source", "weights.bin"):
            assert_save_rejected(compiled.save, path)


def test_model_save_preserves_the_source_files():
    assert_save_rejected(hal.load("source.onnx").save, "missing/../weights.bin")
    assert_save_rejected(hal.load(onnx_ir.load("./source.onnx")).save, "weights.bin")
    quantized = hal.quantize("source.onnx", INPUT)
    for path in ("source.onnx", "weights.bin"):
        assert_save_rejected(quantized.save, path)


def test_model_saves_over_its_own_file_and_weights(small_protobuf_limit):
    write_model("model.onnx", "model.onnx.data")
    hal.load("model.onnx").save("model.onnx")
    actual = onnx.numpy_helper.to_array(onnx.load("model.onnx").graph.initializer[0])
    np.testing.assert_array_equal(actual, WEIGHTS)


def test_failed_save_replaces_neither_file(small_protobuf_limit, monkeypatch):
    def fail_to_write(path, data):
        raise OSError("no space left on device")

    loaded = hal.load("source.onnx")
    for name in ("out.onnx", "out.onnx.data"):
        Path(name).write_text("previous content")
    original_files = read_files()
    monkeypatch.setattr(Path, "write_bytes", fail_to_write)
    with pytest.raises(OSError, match="no space"):
        loaded.save("out.onnx")
    assert read_files() == original_files
