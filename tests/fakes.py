"""Small models from text, and a configurable plugin, for tests."""

from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator

from hal.plugin import Backend, Capabilities, Compiler, Device, Executor, Tensor, hookimpl


def parse_model(text, opset=21, domains="", **weights):
    """Return a ModelProto from ONNX's text syntax, with `weights` as initializers."""
    proto = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": {opset}{domains}]> {text}'
    )
    for name, array in weights.items():
        proto.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    return proto


ROOT = Path(__file__).parents[1]
DIGITS = ROOT / "examples" / "digits.onnx"

UNRESTRICTED_CAPABILITIES = {"opsets": None, "domains": None, "quantized": True}
"""The capabilities with which a backend sees each operator as it is."""

CHAIN = """chain (float[N, 4] x) => (float[N, 4] y) {
    [relu] a = Relu(x)  [neg] b = Neg(a)  [add] c = Add(b, x)  [exp] y = Exp(c)
}"""


def compute_chain(x):
    """Return the expected output of `CHAIN`."""
    return np.exp(x - np.maximum(x, 0))


class FakeTensor(Tensor):
    """Device memory that records each upload and download in its plugin's `events`."""

    def __init__(self, desc, plugin, data=None):
        super().__init__(desc)
        self.plugin = plugin
        self.data = np.zeros(desc.shape, desc.dtype) if data is None else data
        plugin.tensor_count += 1

    def upload(self, array):
        self.plugin.events.append(("upload", self.desc.name))
        self.data = array.copy()

    def download(self):
        self.plugin.events.append(("download", self.desc.name))
        return self.data.copy()

    def release(self):
        self.plugin.tensor_count -= 1
        del self.data


class FakePlugin:
    """A backend on onnx.reference for `supported_ops`: a set of types, a predicate, or None for all.

    `on_compile(graph, context)` and `on_run(inputs)` are callbacks that can record calls or raise.
    `executor_count` and `tensor_count` count the executors and tensors that are not yet closed.
    """

    def __init__(
        self,
        name="fake",
        supported_ops=None,
        *,
        type="npu",
        version="1",
        on_compile=None,
        on_run=None,
        cost=None,
        simulated=False,
        **capabilities,
    ):
        self.__name__ = name
        self.device = Device(
            name=name,
            vendor="Test",
            version=version,
            type=type,
            simulated=simulated,
            capabilities=Capabilities(**UNRESTRICTED_CAPABILITIES | capabilities),
        )
        self.supported_ops = supported_ops
        self.on_compile, self.on_run, self.cost = on_compile, on_run, cost
        self.graphs, self.events = [], []
        self.executor_count = self.tensor_count = 0

    @hookimpl
    def hal_devices(self):
        return [self.device]

    @hookimpl
    def hal_create_backend(self, device):
        return _Backend(device, self)

    @hookimpl
    def hal_create_compiler(self):
        return _Compiler(self)

    @hookimpl
    def hal_create_executor(self, artifact):
        return _Executor(self, artifact)

    @hookimpl
    def hal_create_tensor(self, desc):
        return FakeTensor(desc, self) if self.device.capabilities.device_memory else None


class _Backend(Backend):
    def __init__(self, device, fake):
        super().__init__(device)
        self.fake = fake

    def check(self, op):
        ops = self.fake.supported_ops
        is_supported = ops is None or (ops(op) if callable(ops) else op.type in ops)
        return None if is_supported else f"no kernel for {op.type}"

    def cost(self, op):
        return self.fake.cost and self.fake.cost(op)


class _Compiler(Compiler):
    def __init__(self, fake):
        self.fake = fake

    def compile(self, graph, context):
        self.fake.graphs.append(graph)
        if self.fake.on_compile:
            self.fake.on_compile(graph, context)
        (context.folder / "model").write_bytes(ir.to_proto(graph.ir).SerializeToString())


class _Executor(Executor):
    def __init__(self, fake, artifact):
        self.fake, self.artifact = fake, artifact
        self.evaluator = ReferenceEvaluator((artifact.folder / "model").read_bytes())
        fake.executor_count += 1

    def run(self, inputs):
        on_device = self.fake.device.capabilities.device_memory
        arrays = [tensor.data for tensor in inputs] if on_device else inputs
        if self.fake.on_run:
            self.fake.on_run(arrays)
        feed = {desc.name: array for desc, array in zip(self.artifact.inputs, arrays, strict=True)}
        with np.errstate(all="ignore"):
            results = [np.array(result) for result in self.evaluator.run(None, feed)]
        if not on_device:
            return results
        pairs = zip(self.artifact.outputs, results, strict=True)
        return [FakeTensor(desc, self.fake, result) for desc, result in pairs]

    def close(self):
        self.fake.executor_count -= 1
