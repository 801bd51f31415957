import copy
import ctypes
import gc
import subprocess
import sys
import tomllib
from pathlib import Path

import ai_edge_litert
import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from flatbuffers import flexbuffers

import hal
from hal.litert import Delegate, abi
from hal.litert import delegate as delegate_module
from tests.fakes import FakePlugin
from tests.formats.tflite import graphs
from tests.formats.tflite.cases import (
    CASES,
    generate_floats,
    generate_input,
    generate_weights,
    make_scaled_output,
)
from tests.formats.tflite.test_graphs import AcmeMapping
from tests.formats.tflite.writer import (
    RELU,
    VALID,
    SubgraphWriter,
    assert_close,
    create_interpreter,
    invoke_interpreter,
    make_constant,
    make_input,
    make_single_op_model,
)

BUILTIN = "BUILTIN_WITHOUT_DEFAULT_DELEGATES"


def build_conv_chain(mode="float32"):
    """Build the chain CONV_2D_0, CONV_2D_1, TANH_2, CONV_2D_3, MEAN_4."""
    net, dtype = SubgraphWriter(), mode.rstrip("+")
    value = generate_input(dtype, 1, 6, 5, 3)
    for op_type in ("CONV_2D", "CONV_2D", "TANH", "CONV_2D"):
        if op_type == "TANH":
            value = net.add_operator(op_type, [value], make_scaled_output(dtype, 1 / 128 / 0.03))
            continue
        inputs = [value, *generate_weights(mode, (3, 3, 3, 3))]
        inputs[2].scale = inputs[2].scale if value.scale is None else value.scale * inputs[1].scale
        value = net.add_operator(op_type, inputs, make_scaled_output(dtype), **graphs.CONV_OPTIONS)
    return net.set_outputs(net.add_operator("MEAN", [value, make_constant([1, 2])]))


def assert_delegate_matches_litert(net, resolver=BUILTIN, tolerance=0, run_count=1, **options):
    """Compare runs with and without a delegate. Return the delegate and both interpreters."""
    content = net.content
    delegate = Delegate(content, **{"backends": ["cpu"], "cache": False, "threads": 1, **options})
    delegated, reference = (
        create_interpreter(content, resolver, delegate),
        create_interpreter(content, resolver),
    )
    for _ in range(run_count):
        assert_close(
            invoke_interpreter(delegated, net.feed),
            invoke_interpreter(reference, net.feed),
            tolerance,
        )
    return delegate, delegated, reference


def get_decline_reasons(delegate):
    return {node: group.reason for group in delegate.declined for node in group.nodes}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=[f"{c.op_type}-{i}" for i, c in enumerate(CASES)])
def test_every_operator(case):
    delegate, _, _ = assert_delegate_matches_litert(
        case.net, case.resolver, case.tolerance, run_count=2
    )
    assert len(delegate.partitions) + len(delegate.declined) == 1
    assert all("string" in r or "constant" in r for r in get_decline_reasons(delegate).values())


@pytest.mark.parametrize("build", graphs.GRAPH_BUILDERS)
def test_control_flow_state_and_dynamic_shapes(build):
    delegate, _, _ = assert_delegate_matches_litert(
        build(), tolerance=int(build is graphs.build_streaming_int8), run_count=4
    )
    assert delegate.partitions or build is graphs.build_spectrogram
    assert all(
        group.backend == "delegate" or "tflite." in group.reason for group in delegate.declined
    )


def test_dynamic_output_alternates_between_empty_and_nonempty():
    _, delegated, reference = assert_delegate_matches_litert(graphs.build_data_dependent_shape())
    for value in (-1, 1, -1, -1, 1):
        feed = {"t0": np.full(12, value, np.float32)}
        assert_close(invoke_interpreter(delegated, feed), invoke_interpreter(reference, feed))


def test_loop_or_else_its_subgraphs_are_claimed():
    delegate, _, _ = assert_delegate_matches_litert(graphs.build_recurrent_loop())
    assert [partition.nodes for partition in delegate.partitions] == [["WHILE_0", "NEG_1"]]
    delegate, _, _ = assert_delegate_matches_litert(
        graphs.build_recurrent_loop(), exclude={"cpu": ["WHILE_0"]}
    )
    assert [partition.subgraph for partition in delegate.partitions] == [0, 1, 2]


def test_composite_inherits_decline_reasons_of_its_body(register):
    register(FakePlugin(supported_ops={"Add"}))
    delegate, _, _ = assert_delegate_matches_litert(graphs.build_composite(), backends=["fake"])
    assert get_decline_reasons(delegate)["STABLEHLO_COMPOSITE_0"] == "no kernel for Mul"


def test_scatter_region_is_not_delegated():
    net = [case.net for case in CASES if case.op_type == "STABLEHLO_SCATTER"][1]
    delegate, _, _ = assert_delegate_matches_litert(net, exclude={"cpu": ["STABLEHLO_SCATTER"]})
    assert delegate.partitions == []


@pytest.mark.parametrize("resolver", [BUILTIN, "AUTO"])
@pytest.mark.parametrize("mode", ["float32", "int8+"])
def test_declined_nodes_run_in_litert(mode, resolver):
    delegate, _, _ = assert_delegate_matches_litert(
        build_conv_chain(mode), resolver, 2, exclude={"cpu": ["TANH_2"]}
    )
    assert [partition.nodes for partition in delegate.partitions] == [
        ["CONV_2D_0", "CONV_2D_1"],
        ["CONV_2D_3", "MEAN_4"],
    ]
    assert [partition.backend for partition in delegate.partitions] == ["cpu", "cpu"]
    assert get_decline_reasons(delegate) == {"TANH_2": "excluded by the exclude option"}


def test_convolutions_are_claimed_without_transpose_support(register):
    fake = register(FakePlugin(supported_ops={"Conv"}))
    delegate, _, _ = assert_delegate_matches_litert(build_conv_chain(), backends=["fake"])
    assert [len(graph.ops) for graph in fake.graphs] == [2, 1]
    assert get_decline_reasons(delegate) == {
        "TANH_2": "no kernel for Tanh",
        "MEAN_4": "no kernel for ReduceMean",
    }


def test_no_partition_without_supported_operators(register):
    register(FakePlugin(supported_ops=set()))
    net = build_conv_chain()
    net.set_outputs(net.add_operator("RESHAPE", [net.specs[-1], make_constant([1, 3])]))  # A no-op.
    delegate, _, _ = assert_delegate_matches_litert(net, backends=["fake"])
    assert (delegate.partitions, len(get_decline_reasons(delegate))) == ([], 6)


def test_float16_weights_stay_constants_across_partitions(register):
    net, value = SubgraphWriter(), generate_input("float32", 2, 4)
    weights = (make_constant(generate_floats(4, 4).astype(np.float16)) for _ in range(2))
    first, second = (
        net.add_operator("DEQUANTIZE", [weight], make_scaled_output("float32"))
        for weight in weights
    )
    value = net.add_operator("TANH", [net.add_operator("FULLY_CONNECTED", [value, first, None])])
    net.set_outputs(net.add_operator("FULLY_CONNECTED", [value, second, None]))
    register(FakePlugin(supported_ops=lambda op: op.type == "Gemm" and op.inputs[1].is_constant))
    delegate, _, _ = assert_delegate_matches_litert(net, backends=["fake"])
    assert list(get_decline_reasons(delegate)) == ["TANH_3"]


@pytest.mark.parametrize("resolver", [BUILTIN, "AUTO"])
def test_inputs_can_be_resized(resolver):
    delegate, delegated, reference = assert_delegate_matches_litert(
        build_conv_chain(), resolver, exclude={"cpu": ["TANH"]}
    )
    for shape in ((3, 9, 7, 3), (1, 2, 2, 3), (3, 9, 7, 3)):
        feed = {"t0": generate_floats(*shape)}
        assert_close(invoke_interpreter(delegated, feed), invoke_interpreter(reference, feed))
    assert (len(delegate.partitions), delegate.error) == (2, None)


def test_convolution_is_claimed_when_initial_size_is_below_kernel_size():
    net, image = (
        SubgraphWriter(),
        make_input(generate_floats(1, 1, 1, 3), shapeSignature=[-1, -1, -1, 3]),
    )
    options = graphs.CONV_OPTIONS | {"padding": VALID}
    net.set_outputs(
        net.add_operator("CONV_2D", [image, *generate_weights("float32", (2, 5, 5, 3))], **options)
    )
    delegate, feed = Delegate(net.content, backends=["cpu"]), {"t0": generate_floats(2, 7, 9, 3)}
    delegated = Interpreter(model_content=net.content, experimental_delegates=[delegate])
    assert_close(
        invoke_interpreter(delegated, feed),
        invoke_interpreter(Interpreter(model_content=net.content), feed),
    )
    assert (len(delegate.partitions), delegate.declined) == (1, [])


@pytest.mark.parametrize(
    "options", [{"backends": None}, pytest.param({"isolate": True}, marks=pytest.mark.slow)]
)
def test_compile_options_are_applied(options, tmp_path):
    delegate, _, _ = assert_delegate_matches_litert(
        build_conv_chain(), run_count=2, cache=tmp_path, **options
    )
    assert [partition.backend for partition in delegate.partitions] == ["cpu"]
    assert any(tmp_path.iterdir())


def test_reset_all_variables_resets_delegated_state():
    net = next(case.net for case in CASES if case.op_type == "UNIDIRECTIONAL_SEQUENCE_LSTM")
    delegate, delegated, reference = assert_delegate_matches_litert(net, run_count=2)
    for interpreter in (delegated, reference):
        interpreter.reset_all_variables()
    assert_close(invoke_interpreter(delegated, net.feed), invoke_interpreter(reference, net.feed))
    assert len(delegate.partitions) == 1


def test_plugin_mapping_runs_custom_operator(register):
    net = graphs.build_custom_operator(flexbuffers.Dumps({"by": 2.5}))
    register(AcmeMapping(), "acme")
    interpreter = create_interpreter(net.content, "AUTO", Delegate(net.content, backends=["cpu"]))
    assert_close(invoke_interpreter(interpreter, net.feed), [-2.5 * np.abs(net.feed["t0"])])


def reverse_weights(net):
    net.model.buffers[1].data = net.model.buffers[1].data[::-1].copy()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (reverse_weights, "differs in its content"),
        (
            lambda net: setattr(
                net.graph.operators[1].builtinOptions, "fusedActivationFunction", RELU
            ),
            "option fused_activation_function",
        ),
        (lambda net: setattr(net.graph.tensors[0].quantization, "zeroPoint", [5]), "quantization"),
        (
            lambda net: net.set_outputs(net.add_operator("RELU", [net.specs[-1]])),
            "operators, not 5",
        ),
        (
            lambda net: setattr(
                net, "model", make_single_op_model("NEG", [generate_input("float32", 2)]).model
            ),
            "2 tensors",
        ),
    ],
)
def test_different_model_is_rejected(change, cause):
    net = build_conv_chain("int8+")
    delegate, other = Delegate(net.content), copy.deepcopy(net)
    change(other)
    with pytest.raises(RuntimeError, match=f"different model.*{cause}"):
        create_interpreter(other.content, BUILTIN, delegate)
    assert isinstance(delegate.error, hal.ModelError)


def test_misspelled_exclusion_is_rejected():
    with pytest.raises(
        RuntimeError, match=r"did you mean 'TANH_2'.*\n"
    ):  # LiteRT's message follows.
        assert_delegate_matches_litert(build_conv_chain(), exclude={"cpu": ["TANHH_2"]})


def test_constructor_rejects_invalid_arguments(tmp_path):
    content = build_conv_chain().content
    for options in ({"backend": "cpu"}, {"backends": ["nope"]}, {"shapes": {"t0": (1,)}}):
        with pytest.raises(hal.OptionError):
            Delegate(content, **options)
    for model in (tmp_path / "missing.tflite", content[:200], b"\x08\x08 not TFLite at all", 7):
        with pytest.raises(hal.ModelError):
            Delegate(model)


@pytest.mark.parametrize("version", ["1.1.2", "2.6.0", "3.0"])
def test_unsupported_version_is_rejected(version, monkeypatch):
    monkeypatch.setattr(ai_edge_litert, "__version__", version, raising=False)
    with pytest.raises(hal.UnsupportedError, match=f"1.2 to 2.5, but version {version} is"):
        Delegate(build_conv_chain().content)


def test_the_extra_allows_exactly_the_supported_releases():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert project["optional-dependencies"]["litert"] == [abi.REQUIREMENT]


def test_different_tensor_layout_is_rejected(monkeypatch):
    class Shifted(ctypes.Structure):
        _fields_ = [("new", ctypes.c_int64), *abi.Tensor._fields_[:-1]]

    class Context(ctypes.Structure):
        _fields_ = [
            (n, ctypes.POINTER(Shifted) if n == "tensors" else t) for n, t in abi.Context._fields_
        ]

    monkeypatch.setattr(abi, "Context", Context)
    with pytest.raises(RuntimeError, match="unsupported struct layout"):
        assert_delegate_matches_litert(build_conv_chain())


def test_invalid_context_is_not_dereferenced():
    delegate, zeros = Delegate(build_conv_chain().content), (ctypes.c_char * 256)()
    with pytest.warns(hal.HalWarning, match="unsupported struct layout"):
        status = delegate_module._PREPARE_DELEGATE(
            ctypes.addressof(zeros), delegate._get_native_delegate_pointer()
        )
    assert status == abi.ERROR


@pytest.mark.parametrize("resolver", [BUILTIN, "AUTO"])
@pytest.mark.parametrize("error_type", [ZeroDivisionError, KeyboardInterrupt])
@pytest.mark.parametrize("stage", ["compile", "run", "resize"])
def test_callback_exception_propagates_to_caller(stage, error_type, resolver, register):
    def raise_error(*_):
        raise error_type("100% %s broken")

    fake, net = register(FakePlugin(supported_ops={"Conv", "Transpose"})), build_conv_chain()
    feed = {"t0": generate_floats(2, 4, 4, 3)} if stage == "resize" else net.feed
    delegate = Delegate(net.content, backends=["fake"], cache=False)
    with pytest.raises(RuntimeError, match="100% %s broken"):
        fake.on_compile = raise_error if stage == "compile" else None
        interpreter = create_interpreter(net.content, resolver, delegate)
        fake.on_run, fake.on_compile = (
            (raise_error, None) if stage == "run" else (None, raise_error)
        )
        invoke_interpreter(interpreter, feed)
    assert "broken" in str(delegate.error)
    if stage == "run":
        fake.on_run = None
        assert_close(
            invoke_interpreter(interpreter, feed),
            invoke_interpreter(create_interpreter(net.content), feed),
        )


def test_delegate_is_shared_by_interpreters_and_freed_with_them():
    net, before = build_conv_chain(), len(delegate_module._kernels)
    delegate, first, reference = assert_delegate_matches_litert(net)
    second = Interpreter(model_content=net.content, experimental_delegates=[delegate])
    del delegate
    gc.collect()
    second.allocate_tensors()
    for interpreter, shape in ((second, (2, 3, 3, 3)), (first, (1, 6, 5, 3))):
        feed = {"t0": generate_floats(*shape)}
        assert_close(invoke_interpreter(interpreter, feed), invoke_interpreter(reference, feed))
    del first, second, interpreter
    assert len(delegate_module._kernels) <= before


def test_interpreter_alive_at_exit_causes_no_error(tmp_path):
    (tmp_path / "m.tflite").write_bytes(build_conv_chain().content)
    code = (
        "import hal, sys; from ai_edge_litert.interpreter import Interpreter;"
        "sys.interpreter = Interpreter('m.tflite', experimental_delegates=[hal.litert.Delegate('m.tflite')]);"
        "sys.interpreter.allocate_tensors(); sys.interpreter.invoke()"
    )
    result = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True
    )
    assert (result.returncode, "Exception" in result.stderr) == (0, False), result.stderr
