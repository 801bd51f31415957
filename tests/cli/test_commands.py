import json
import os
import re
from html.parser import HTMLParser

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

from hal.cli import main
from tests.fakes import CHAIN, DIGITS, FakePlugin, parse_model

IMAGE, LABELS = DIGITS.with_name("digit.png"), DIGITS.with_name("labels.txt")


def run_cli(*arguments, status=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def run_cli_json(*arguments, status=0):
    return json.loads(run_cli(*arguments, "--json", status=status).stdout)


def test_every_command_has_help():
    for name in main.list_commands(None):
        assert "Usage" in run_cli(name, "--help").stdout


def test_run_labels_an_image_and_writes_outputs(tmp_path):
    result = run_cli(
        "run",
        DIGITS,
        "--input",
        IMAGE,
        "--labels",
        LABELS,
        "--top",
        1,
        "--output",
        tmp_path / "o.npz",
    )
    assert ("seven" in result.stdout, "three" in result.stdout, result.stderr) == (True, False, "")
    assert np.load(tmp_path / "o.npz")["probabilities"].argmax() == 7
    output = run_cli_json(
        "run",
        DIGITS,
        "--input",
        f"image={DIGITS.with_name('digits.npy')}",
        "--labels",
        LABELS,
        "--top",
        1,
    )
    predictions = [prediction["index"] for prediction in output["top"]]
    assert (predictions == np.load(DIGITS.with_name("digits_answers.npy"))).mean() > 0.9


def test_run_reports_and_seeds_random_inputs():
    first, repeated, other = (run_cli("run", DIGITS, "--seed", seed) for seed in (1, 1, 2))
    assert "random" in first.stderr
    assert first.stdout == repeated.stdout != other.stdout


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["run", "nowhere.onnx"], "does not exist"),
        (["run", IMAGE], "neither an ONNX"),
        (["run", DIGITS, "--input", "nowhere.png"], "No such file"),
        (["run", DIGITS, "--input", f"imag={IMAGE}"], "did you mean 'image'"),
        (["run", DIGITS, "--backends", "tpu"], "no backend 'tpu'"),
        (["run", DIGITS, "--output", "no/where.npz"], "directory does not exist"),
        (["run", DIGITS, "--output", DIGITS], "would replace"),
        (["run", DIGITS, "--mean", "a"], "mean"),
        (["run", DIGITS, "--shape", "image=1,2"], "cannot become"),
        (["run", DIGITS, "--hint", "cpu.speed=3"], "unknown cpu hint"),
        (["explain", DIGITS, "--exclude", "Relu"], "BACKEND=TYPE"),
    ],
)
def test_user_error_is_printed_as_one_line(arguments, cause):
    result = run_cli(*arguments, status=1)
    assert (cause in result.stderr, result.stderr.count("\n"), result.stdout) == (True, 1, "")


def test_compile_then_run_and_explain_the_saved_file(tmp_path):
    run_cli("compile", DIGITS, "--output", saved := tmp_path / "digits.hal")
    assert (
        run_cli_json("run", saved, "--input", IMAGE, "--labels", LABELS)["top"][0]["label"]
        == "seven"
    )
    assert run_cli_json("explain", saved)["partitions"][0]["backend"] == "cpu"


def test_explain_escapes_node_names(tmp_path, register):
    register(FakePlugin(supported_ops={"Relu"}))
    proto, name = parse_model(CHAIN), "</title></svg><script>alert(1)</script>\x1b[2J"
    proto.graph.node[1].name = name
    onnx.save(proto, path := tmp_path / "model.onnx")
    result = run_cli("explain", path, "--backends", "fake,cpu", "--html", tmp_path / "plan.html")
    assert ("no kernel for Neg" in result.stdout, "\\x1b" in result.stdout) == (True, True)
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.append(tag), texts.append
    parser.feed((tmp_path / "plan.html").read_text(encoding="utf-8"))
    assert (tags.count("rect"), "script" in tags, name in texts) == (6, False, True)
    page = (tmp_path / "plan.html").read_text(encoding="utf-8")
    (element_id,) = set(re.findall(r'href="#(\w+)">add<', page))
    assert re.search(f'id="{element_id}"[^>]*><title>add\n', page)
    assert run_cli_json("explain", path, "--backends", "fake", status=1)["unsupported"] == [
        name,
        "add",
        "exp",
    ]


def test_verify_exit_status_reflects_the_result(tmp_path, register):
    def replace_relu(graph, context):
        for node in graph.ir.graph:
            node.op_type = node.op_type.replace("Relu", "Abs")

    register(FakePlugin(on_compile=replace_relu))
    assert "OK" in run_cli("verify", DIGITS, "--input", IMAGE).stdout
    report = run_cli_json("verify", DIGITS, "--backends", "fake", "--output", tmp_path, status=1)
    assert report["bad_op_type"] == "Relu"
    run_cli("verify", DIGITS, "--backends", "fake,cpu", "--exclude", "fake=Relu")


def test_bench_times_each_backend():
    timings = run_cli_json("bench", DIGITS, "--backends", "cpu,reference", "--runs", 5)
    assert [(t["backend"], t["ran_on"], t["runs"]) for t in timings] == [
        (n, [n], 5) for n in ("cpu", "reference")
    ]
    assert all(0 < t["p50"] <= t["p99"] and t["first_result"] and t["peak_memory"] for t in timings)


def test_cache_shows_and_clears(cache_dir):
    run_cli("run", DIGITS)
    assert str(cache_dir) in run_cli("cache").stdout
    assert (run_cli_json("cache")["entries"], run_cli_json("cache", "clear")["bytes"]) == (1, 0)


@pytest.mark.parametrize("name", ["", "image="])
def test_an_output_never_replaces_an_input_file(tmp_path, name):
    file = tmp_path / "inputs.npz"
    np.savez(file, image=np.zeros((1, 1, 8, 8)))
    for command, output in (("run", file), ("profile", file), ("verify", tmp_path)):
        result = run_cli(command, DIGITS, "--input", f"{name}{file}", "--output", output, status=1)
        assert "would replace" in result.stderr
    assert list(np.load(file)) == ["image"]


def test_explain_and_verify_use_the_saved_options(tmp_path):
    saved = tmp_path / "digits.hal"
    run_cli("compile", DIGITS, "--backends", "reference", "--output", saved)
    assert run_cli_json("verify", saved, "--input", IMAGE)["backends"] == ["reference"]
    for arguments, expected_backend in (([], "reference"), (["--backends", "cpu"], "cpu")):
        assert (
            run_cli_json("explain", saved, *arguments)["partitions"][0]["backend"]
            == expected_backend
        )


def test_output_extension_selects_the_format(tmp_path):
    for name in ("o.npy", "o.json"):
        run_cli("run", DIGITS, "--input", IMAGE, "--output", tmp_path / name)
    json_values = json.loads((tmp_path / "o.json").read_text())["probabilities"]
    np.testing.assert_array_equal(np.load(tmp_path / "o.npy"), np.float32(json_values), strict=True)


def test_unwritable_output_is_rejected_before_loading(tmp_path, monkeypatch):
    (existing := tmp_path / "old.npz").write_text("previous content")
    monkeypatch.setattr(os, "access", lambda _, mode: mode != os.W_OK)  # Root ignores modes.
    for output, cause in (
        (existing, "it is read-only"),
        (tmp_path / "new", "its directory is read-only"),
    ):
        assert cause in run_cli("run", "unread.onnx", "--output", output, status=1).stderr
    assert existing.read_text() == "previous content"


def test_input_and_shape_flags_set_the_plan_shapes(tmp_path):
    batch, saved = DIGITS.with_name("digits.npy"), tmp_path / "digits.hal"
    plans = (
        run_cli_json("explain", DIGITS, "--input", batch),
        run_cli_json("explain", DIGITS, "--shape", "image=[100, 1, 8, 8]"),
        run_cli_json("compile", DIGITS, "--input", batch, "--output", saved)["plan"],
        run_cli_json("compile", saved, "--output", tmp_path / "again.hal")["plan"],
    )
    assert [plan["shapes"] for plan in plans] == [{"image": [100, 1, 8, 8]}] * 4


def test_failure_on_random_inputs_suggests_real_ones(tmp_path):
    graph = "g (float[n] x) => (float[7] y) { y = Reshape(x, seven) }"
    onnx.save(parse_model(graph, seven=np.int64([7])), path := tmp_path / "model.onnx")
    assert "Pass real ones with --input" in run_cli("run", path, status=1).stderr


def test_keyboard_interrupt_exits_with_130(register):
    def raise_interrupt(graph, context):
        raise KeyboardInterrupt

    register(FakePlugin(on_compile=raise_interrupt))
    assert "Interrupted" in run_cli("verify", DIGITS, "--backends", "fake", status=130).stderr


def test_a_name_that_the_console_cannot_encode_is_escaped(tmp_path):
    (labels := tmp_path / "labels.txt").write_text("\n".join("零一二三四五六七八九"), "utf-8")
    arguments = ["run", str(DIGITS), "--input", str(IMAGE), "--labels", str(labels), "--top", "1"]
    assert "\\u4e03" in CliRunner(charset="cp1252").invoke(main, arguments).stdout
