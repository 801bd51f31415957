"""The simplest plugin, which looks only at `op.type` and declares nothing, is right or declines."""

import numpy as np
import pytest

import hal
from hal.plugin import Backend, Capabilities, Compiler, Device, Executor, hookimpl
from tests.fakes import parse_model

X = np.float32([[-2, -1, 0], [1, 2, 3]])
EDGES = "g (float[2, 3] x) => (float[2, 3] y)"
QUANTIZED = parse_model(
    """g (int8[2, 3] x) => (int8[2, 3] y) {
        a = DequantizeLinear(x, scale, zero)  b = Add(a, a)  c = Relu(b)  y = QuantizeLinear(c, scale, zero)
    }""",
    17,
    scale=np.float32(0.5),
    zero=np.int8(1),
)
QUANTIZING = {
    "DequantizeLinear": lambda x, scale, zero: (x.astype(np.float32) - zero) * scale,
    "QuantizeLinear": lambda x, scale, zero: (np.rint(x / scale) + zero).astype(zero.dtype),
}


class Naive(Compiler):
    """A plugin and its compiler. Each kernel gets the operator's inputs, and no attributes."""

    def __init__(self, capabilities=None, **kernels):
        self.kernels, self.capabilities = kernels, Capabilities(**capabilities or {})

    def compile(self, graph, context):
        self.ops = graph.ops

    def run(self, artifact, inputs):
        values = {desc.name: x for desc, x in zip(artifact.inputs, inputs, strict=True)}
        for op in self.ops:
            operands = (x.constant if x.is_constant else values[x.name] for x in op.inputs)
            values[op.outputs[0].name] = self.kernels[op.type](*operands)
        return [values[desc.name] for desc in artifact.outputs]

    @hookimpl
    def hal_devices(self):
        return [Device(name="naive", capabilities=self.capabilities)]

    @hookimpl
    def hal_create_backend(self, device):
        backend = Backend(device)
        backend.check = lambda op: None if op.type in self.kernels else f"no kernel for {op.type}"
        return backend

    @hookimpl
    def hal_create_compiler(self):
        return self

    @hookimpl
    def hal_create_executor(self, artifact):
        executor = Executor()
        executor.run = lambda inputs: self.run(artifact, inputs)
        return executor


@pytest.fixture
def compiled(register):
    def compile_with(proto, capabilities=None, **kernels):
        register(Naive(capabilities, **kernels))
        return hal.compile(proto, backends=["naive"], cache=False)

    return compile_with


def test_a_quantized_group_is_declined_by_a_float_kernel(compiled):
    with pytest.raises(hal.UnsupportedError, match=r"DequantizeLinear.*quantized=True"):
        compiled(QUANTIZED, Add=np.add, Relu=np.abs)


def test_a_quantized_group_runs_as_its_plain_nodes(compiled):
    runner = compiled(QUANTIZED, Add=np.add, Relu=lambda x: np.maximum(x, 0), **QUANTIZING)
    assert runner.run(X.astype(np.int8))["y"].tolist() == [[1, 1, 1], [1, 3, 5]]


def test_an_operator_of_another_domain_is_not_taken_for_the_standard_one(compiled):
    proto = parse_model(f"{EDGES} {{ y = com.other.Neg(x) }}", 21, ', "com.other": 1')
    with pytest.raises(hal.UnsupportedError, match=r"Capabilities.domains does not list com.other"):
        compiled(proto, Neg=np.negative)


@pytest.mark.parametrize(("name", "domains"), [("Twice", []), ("Neg", ["com.acme"])])
def test_a_custom_operator_is_shown_if_its_name_is_new_or_its_domain_listed(
    compiled, name, domains
):
    proto = parse_model(f"{EDGES} {{ y = com.acme.{name}(x) }}", 21, ', "com.acme": 1')
    runner = compiled(proto, {"domains": domains}, **{name: lambda x: x + x})
    assert (runner.run(X)["y"] == 2 * X).all()


def test_an_old_definition_arrives_as_that_of_opset_21(compiled):
    proto = parse_model(f"{EDGES} {{ y = Clip<min=-1.0, max=1.0>(x) }}", 10)
    runner = compiled(proto, Clip=lambda x, low=-np.inf, high=np.inf: np.clip(x, low, high))
    assert runner.run(X)["y"].tolist() == [[-1, -1, 0], [1, 1, 1]]


BUFFER = np.zeros_like(X)


@pytest.mark.parametrize(
    "kernel",
    [
        lambda x: np.negative(x, out=x),
        lambda x: np.negative(x, out=BUFFER),
        lambda x: np.frombuffer((-x).tobytes(), x.dtype).reshape(x.shape),
        lambda x: np.asfortranarray(-x),
    ],
    ids=["in place", "one buffer", "read-only", "strided"],
)
def test_the_apps_arrays_are_its_own(compiled, kernel):
    runner, x = compiled(parse_model(f"{EDGES} {{ y = Neg(x) }}"), Neg=kernel), X.copy()
    y = runner.run(x)["y"]
    runner.run(2 * X)
    assert (x.tolist(), y.tolist()) == (X.tolist(), (-X).tolist())
    assert (y.flags.writeable, y.flags.c_contiguous) == (True, True)


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (
            lambda x: -x.astype(float),
            r"'y' must be float32\[2, 3\], but its executor returned float64",
        ),
        (lambda x: -x.T, r"returned float32\[3, 2\]"),
        (lambda x: -x.ravel(), r"returned float32\[6\]"),
        (lambda x: (-x).tolist(), "'y' is a list, not a numpy array"),
    ],
)
def test_an_output_of_the_wrong_kind_is_an_error(compiled, kernel, message):
    with pytest.raises(hal.BackendError, match=message):
        compiled(parse_model(f"{EDGES} {{ y = Neg(x) }}"), Neg=kernel).run(X)


def test_an_array_from_device_memory_is_an_error(compiled):
    runner = compiled(
        parse_model(f"{EDGES} {{ y = Neg(x) }}"), {"device_memory": True}, Neg=np.negative
    )
    with pytest.raises(hal.BackendError, match="'y' must be a Tensor"):
        runner.run(X)


def test_a_kernel_cannot_change_the_models_weights(compiled):
    proto = hal.load(parse_model(f"{EDGES} {{ y = Add(x, w) }}", w=X))
    with pytest.raises(hal.BackendError, match="read-only"):
        compiled(proto, Add=lambda x, w: np.add(x, w, out=w)).run(X)


def test_opsets_are_minimum_then_maximum():
    with pytest.raises(ValueError, match="minimum, maximum"):
        Capabilities(opsets=(21, 13))
