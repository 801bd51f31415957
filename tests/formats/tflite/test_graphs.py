"""Model-level features: subgraphs, state, names, layouts, signatures and custom operators."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
from ai_edge_litert import schema_py_generated as schema
from click.testing import CliRunner
from flatbuffers import flexbuffers

import hal
from hal.cli import main
from hal.graph.view import Graph
from hal.plugin import hookimpl
from tests.formats.tflite import graphs
from tests.formats.tflite.cases import (
    generate_floats,
    generate_input,
    generate_integers,
    generate_weights,
    make_scaled_output,
)
from tests.formats.tflite.writer import (
    RELU6,
    SubgraphWriter,
    assert_close,
    create_interpreter,
    invoke_interpreter,
    make_constant,
    make_input,
    make_output,
    make_single_op_model,
)


def compile_on_cpu(content):
    return hal.compile(content, backends=["cpu"], cache=False)


@pytest.mark.parametrize("build", graphs.GRAPH_BUILDERS)
def test_stream_matches_consecutive_litert_invocations(build):
    net, tolerance = build(), int(build is graphs.build_streaming_int8)
    interpreter = create_interpreter(net.content, "BUILTIN_WITHOUT_DEFAULT_DELEGATES")
    expected_runs = [invoke_interpreter(interpreter, net.feed) for _ in range(4)]
    compiled = compile_on_cpu(net.content)
    stream = compiled.stream()
    for expected in expected_runs:
        assert_close(stream.run(net.feed).values(), expected, tolerance)
    stream.reset()
    for results in (stream.run(net.feed), compiled.run(net.feed)):
        assert_close(results.values(), expected_runs[0], tolerance)
    assert [desc.name for desc in compiled.inputs] == list(net.feed)


def test_dynamic_sizes_are_preserved_and_transposes_cancel():
    content = graphs.build_squeeze_and_excite().content
    model = hal.load(content)
    assert (model.inputs[0].shape, model.inputs[0].layout) == ((None, None, None, 3), "NHWC")
    assert [node.op_type for node in model.ir.graph].count("Transpose") == 2
    compiled, interpreter = compile_on_cpu(model), create_interpreter(content)
    for shape in ((1, 6, 6, 3), (3, 9, 4, 3)):
        feed = {"t0": generate_floats(*shape)}
        assert_close(compiled.run(feed).values(), invoke_interpreter(interpreter, feed))


def test_nchw_model_needs_no_transpose():
    net = SubgraphWriter()
    image = net.add_operator(
        "TRANSPOSE", [generate_input("float32", 1, 3, 5, 4), make_constant([0, 2, 3, 1])]
    )
    features = net.add_operator(
        "CONV_2D", [image, *generate_weights("float32", (2, 3, 3, 3))], **graphs.CONV_OPTIONS
    )
    model = hal.load(
        net.set_outputs(
            net.add_operator("TRANSPOSE", [features, make_constant([0, 3, 1, 2])])
        ).content
    )
    assert [node.op_type for node in model.ir.graph] == ["Conv"]
    assert model.inputs[0].layout is model.outputs[0].layout is None


def test_quantized_operator_is_one_group_with_original_parameters():
    weights, bias = generate_weights("int8+", (4, 3, 3, 2))
    inputs = [generate_input("int8", 1, 5, 5, 2), weights, bias]
    net = make_single_op_model(
        "CONV_2D",
        inputs,
        make_scaled_output("int8"),
        fused_activation_function=RELU6,
        **graphs.CONV_OPTIONS,
    )
    model = hal.load(net.content)
    _, op, _ = Graph(model.ir).ops
    assert (op.source, op.user_names, op.activation) == ("tflite.CONV_2D", ["CONV_2D_0"], (0, 6))
    assert [operand.dtype.name for operand in op.inputs] == ["int8", "int8", "int32"]
    assert op.inputs[1].quant.scales == tuple(weights.scale.tolist())
    assert model.inputs[0].quant == hal.QuantParams(
        scales=[np.float32(0.03)], zero_points=[-7], signed=True
    )


def test_plan_reports_float_emulation():
    net = make_single_op_model(
        "FULLY_CONNECTED", [generate_input("int16", 2, 8), *generate_weights("int16+", (3, 8))]
    )
    assert "64-bit bias is emulated in float: FULLY_CONNECTED_0" in str(hal.explain(net.content))


def test_duplicate_input_and_constant_outputs_get_unique_names():
    net, value = SubgraphWriter(), make_input(generate_floats(3), name="same")
    negated = net.add_operator("NEG", [value], make_output(name="same"))
    net.set_outputs(negated, value, negated, make_constant([1, 2]))
    results = compile_on_cpu(net.content).run(net.feed)
    assert_close(results.values(), [-value.value, value.value, -value.value, np.int32([1, 2])])


def test_signature_selects_subgraph_and_tensor_names():
    net, a = SubgraphWriter(), generate_input("float32", 3)
    negated = net.add_operator("NEG", [a])
    net.set_outputs(negated).add_signature("negate", {"value": a}, {"result": negated})
    other, b, c = SubgraphWriter(net), generate_input("float32", 2), generate_input("float32", 2)
    difference = other.add_operator("SUB", [b, c])
    other.set_outputs(difference).add_signature(
        "subtract", {"right": c, "left": b}, {"rest": difference}
    )
    assert hal.load(net.content).inputs[0].name == "t0"
    assert hal.load(net.content).metadata["signatures"] == "negate, subtract"
    model, feed = hal.load(net.content, signature="subtract"), {"left": b.value, "right": c.value}
    expected = create_interpreter(net.content).get_signature_runner("subtract")(**feed)
    np.testing.assert_array_equal(compile_on_cpu(model).run(feed)["rest"], expected["rest"])
    with pytest.raises(hal.OptionError, match="did you mean 'subtract'"):
        hal.load(net.content, signature="substract")


class AcmeMapping:
    @hookimpl
    def hal_map_node(self, op, mapper):
        if (op.domain, op.type) != ("tflite.custom", "AcmeScale"):
            return None
        self.attrs = op.attrs
        return [mapper.add("Mul", op.inputs[0], mapper.constant(op.attrs["by"], "float32"))]


def test_plugin_maps_custom_operator_with_its_options(register):
    options = flexbuffers.Dumps({"by": 2.5, "mode": "fast", "axes": [1, 2], "exact": True})
    net, plugin = graphs.build_custom_operator(options), register(AcmeMapping(), "acme")
    (actual,) = compile_on_cpu(net.content).run(net.feed).values()
    np.testing.assert_allclose(actual, -2.5 * np.abs(net.feed["t0"]))
    assert plugin.attrs.pop("custom_options").tobytes() == options
    assert plugin.attrs == {"by": 2.5, "mode": "fast", "axes": [1, 2], "exact": 1}


def test_one_error_lists_all_unsupported_operators():
    net, value = SubgraphWriter(), generate_input("float32", 2, 3)
    first = net.add_operator(
        "AcmeScale", [value], graphs.declare_tensor(2, 3), custom=b"\x01\x02\xff"
    )
    second = net.add_operator("LSH_PROJECTION", [first, first], graphs.declare_tensor(2, 3), type=1)
    third = net.add_operator("TRANSPOSE", [second, make_input([1, 0])], graphs.declare_tensor(3, 2))
    net.add_operator("AcmeLog", [third], [], custom=b"")
    with pytest.raises(hal.UnsupportedError) as caught:
        hal.compile(net.set_outputs(third).content)
    for text in (
        "tflite.custom.AcmeScale",
        "tflite.LSH_PROJECTION",
        "permutation must be constant",
        "AcmeLog",
    ):
        assert text in str(caught.value)


def test_blockwise_quantization_with_2d_blocks_and_zero_points():
    net, weights = SubgraphWriter(), generate_integers("int8", 4, 6, low=-8, high=7)
    scales, zeros = generate_floats(2, 2), generate_floats(2, 2)
    table = net.make_blockwise_constant(weights, scales, zeros=zeros, shape=[2, 3])
    (actual,) = (
        compile_on_cpu(
            net.set_outputs(net.add_operator("DEQUANTIZE", [table], make_output())).content
        )
        .run({})
        .values()
    )
    block = np.ones((2, 3), np.float32)
    assert_close([actual], [(weights - np.kron(zeros, block)) * np.kron(scales, block)])


def test_unsupported_quantization_is_declined():
    inputs = [generate_input("float32", 2, 8), *generate_weights("hybrid", (3, 8))]
    with pytest.raises(hal.UnsupportedError, match="quant_spec is not supported"):
        compile_on_cpu(make_single_op_model("FULLY_CONNECTED", inputs, quant_spec=[1, 2]).content)
    net = make_single_op_model("FULLY_CONNECTED", inputs)
    quantization = net.graph.tensors[1].quantization
    quantization.detailsType, quantization.details = 3, schema.MultiAxisQuantizationT(2, -1, 0, [0])
    with pytest.raises(hal.UnsupportedError, match="'t1' has a custom or multi-axis"):
        compile_on_cpu(net.content)


def run_convert_command(*arguments):
    return CliRunner().invoke(main, ["convert", *map(str, arguments)], catch_exceptions=False)


@pytest.mark.parametrize(
    "build",
    [graphs.build_squeeze_and_excite, graphs.build_variable_branch, graphs.build_streaming_int8],
)
def test_convert_writes_valid_onnx_that_keeps_the_interface(build, tmp_path):
    net, source, target = build(), tmp_path / "model.bin", tmp_path / "model.onnx"
    source.write_bytes(net.content)
    report = json.loads(run_convert_command(source, "--output", target, "--json").stdout)
    onnx.checker.check_model(target, full_check=True)
    onnxruntime.InferenceSession(target)
    before, after = hal.load(source), hal.load(target)
    assert (after.inputs, after.outputs) == (before.inputs, before.outputs)
    assert report["state"] == after.interface.state == before.interface.state
    streams = [compile_on_cpu(model).stream() for model in (before, after)]
    for _ in range(3):
        assert_close(*(stream.run(net.feed).values() for stream in streams))


def test_convert_preserves_its_source_and_reports_custom_operators(tmp_path):
    source = tmp_path / "model.tflite"
    source.write_bytes(content := graphs.build_custom_operator(b"").content)
    assert run_convert_command(source, "--output", source).exit_code != 0
    assert source.read_bytes() == content
    assert (
        "tflite.custom.AcmeScale"
        in run_convert_command(source, "--output", tmp_path / "out.onnx").stderr
    )
