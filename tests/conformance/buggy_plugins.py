"""A correct plugin, and subclasses that each have one bug that occurs in real drivers."""

import ctypes
import os
import time

import numpy as np
import onnx
import onnx_ir as ir

import hal
from hal.ops.kernels import Evaluator
from hal.plugin import Backend, Capabilities, Compiler, Device, Executor, HostTensor, hookimpl
from tests.fakes import UNRESTRICTED_CAPABILITIES

LEAKED_OBJECTS = []
IN_MEMORY_PROGRAMS = {}
GLOBAL_STATE = {}


class CorrectPlugin:
    """A subclass sets the `cases` that expose its bug, and the failure's `expected_message`."""

    cases = ("op/MatMul/float32/2",)
    expected_message = "elements are wrong"
    capabilities = {}
    thread_safe = False

    def check(self, op):
        return "not ONNX's" if op.domain else None

    def mutate_node(self, node, attributes):
        """Change a node, or its attributes, while compiling."""

    def write_artifact(self, directory, data):
        (directory / "model").write_bytes(data)

    def read_artifact(self, artifact):
        return (artifact.folder / "model").read_bytes()

    def run(self, executor, inputs):
        return executor.compute_outputs(inputs)

    def close(self):
        pass

    @hookimpl
    def hal_devices(self):
        return [
            Device(
                name="under_test",
                capabilities=Capabilities(**UNRESTRICTED_CAPABILITIES | self.capabilities),
            )
        ]

    @hookimpl
    def hal_create_backend(self, device):
        backend = Backend(device)
        backend.check = self.check
        return backend

    @hookimpl
    def hal_create_compiler(self):
        return _Compiler(self)

    @hookimpl
    def hal_create_executor(self, artifact):
        return _Executor(self, artifact)


class _Compiler(Compiler):
    def __init__(self, plugin):
        self.plugin = plugin

    def compile(self, graph, context):
        for node in list(graph.ir.graph):
            self.plugin.mutate_node(node, node.attributes)
        self.plugin.write_artifact(context.folder, ir.to_proto(graph.ir).SerializeToString())


class _Executor(Executor):
    def __init__(self, plugin, artifact):
        self.plugin, self.artifact, self.thread_safe = plugin, artifact, plugin.thread_safe
        self.evaluator = Evaluator(onnx.load_from_string(plugin.read_artifact(artifact)))
        self.state = None

    def compute_outputs(self, inputs):
        feed = {desc.name: x for desc, x in zip(self.artifact.inputs, inputs, strict=True)}
        return [np.array(y) for y in self.evaluator.compute(feed)]

    def run(self, inputs):
        return self.plugin.run(self, inputs)

    def close(self):
        self.plugin.close()


class IgnoresAlpha(CorrectPlugin):
    cases = ("op/LeakyRelu",)

    def mutate_node(self, node, attributes):
        attributes.pop("alpha", None)


class IgnoresCountIncludePad(CorrectPlugin):
    cases = ("op/AveragePool",)

    def mutate_node(self, node, attributes):
        attributes.pop("count_include_pad", None)


class PadsTheWrongSide(CorrectPlugin):
    cases = ("op/Conv/float32",)

    def mutate_node(self, node, attributes):
        if attributes.get_string("auto_pad") == "SAME_LOWER":
            attributes.add(ir.AttrString("auto_pad", "SAME_UPPER"))


class PadsMaxPoolWithZeros(CorrectPlugin):
    cases = ("op/MaxPool/float32",)

    def run(self, executor, inputs):
        (y, *other_outputs), x = executor.compute_outputs(inputs), inputs[0]
        if any(getattr(executor.evaluator.rt_nodes_[0], "pads", None) or ()) and x.max() < 0:
            y[..., 0] = 0
        return [y, *other_outputs]


class UsesTheNewSoftmaxInOldOpsets(CorrectPlugin):
    cases = ("op/Softmax",)

    def mutate_node(self, node, attributes):
        node.graph.opset_imports[""] = 13


class RoundsTiesAwayFromZero(CorrectPlugin):
    cases = ("op/QuantizeLinear",)

    def run(self, executor, inputs):
        return executor.compute_outputs([np.nextafter(inputs[0], 2 * inputs[0])])


class TruncatesWhenRequantizing(CorrectPlugin):
    """Its error is at most one quantization step."""

    cases, expected_message = ("quantized/MatMul",), "does not round to nearest"

    def mutate_node(self, node, attributes):
        if node.op_type == "QuantizeLinear":
            half = ir.tensor(node.inputs[1].const_value.numpy() * np.float32(0.499))
            offset = ir.Value(name="half", const_value=half)
            node.graph.register_initializer(offset)
            subtraction = ir.node("Sub", [node.inputs[0], offset])
            node.graph.insert_before(node, subtraction)
            node.replace_input_with(0, subtraction.outputs[0])


class UsesOneScaleForAllChannels(CorrectPlugin):
    cases = ("quantized/Gemm",)

    def mutate_node(self, node, attributes):
        if node.op_type == "DequantizeLinear":
            scales = node.inputs[1].const_value.numpy()
            node.inputs[1].const_value = ir.tensor(np.full_like(scales, scales.flat[0]))


class ComputesInFloat16(CorrectPlugin):
    def run(self, executor, inputs):
        return executor.compute_outputs([x.astype(np.float16).astype(x.dtype) for x in inputs])


class StoresInFloat16(CorrectPlugin):
    cases = ("op/Sigmoid/float32",)

    def run(self, executor, inputs):
        return [y.astype(np.float16).astype(y.dtype) for y in executor.compute_outputs(inputs)]


class AddsIntegersAsFloats(CorrectPlugin):
    cases = ("op/Add/int64",)

    def run(self, executor, inputs):
        return executor.compute_outputs([x.astype(np.float64).astype(x.dtype) for x in inputs])


class DropsTheLastPartialTile(CorrectPlugin):
    cases = ("op/MatMul/float32",)

    def run(self, executor, inputs):
        (y,) = executor.compute_outputs(inputs)
        if y.ndim and y.shape[-1] > 128:
            y[..., y.shape[-1] // 128 * 128 :] = 0
        return [y]


class EndsLongLoopsEarly(CorrectPlugin):
    cases = ("op/ReduceSum",)

    def run(self, executor, inputs):
        return executor.compute_outputs([inputs[0] * (np.arange(inputs[0].shape[-1]) < 65535)])


class OverflowsInSoftmax(CorrectPlugin):
    cases, expected_message = ("op/Softmax/float32",), "new NaN"

    def run(self, executor, inputs):
        return executor.compute_outputs([np.log(np.exp(inputs[0]))])


class FailsOnEmptyTensors(CorrectPlugin):
    cases, expected_message = ("op/Relu",), "an empty binding"

    def run(self, executor, inputs):
        if not inputs[0].size:
            raise ValueError("an empty binding")
        return executor.compute_outputs(inputs)


class ReturnsFloat64(CorrectPlugin):
    expected_message = "expected float32[67, 69], got float64[67, 69]"

    def run(self, executor, inputs):
        return [y.astype(np.float64) for y in executor.compute_outputs(inputs)]


class CachesItsFirstInput(CorrectPlugin):
    expected_message = "of run 2"

    def run(self, executor, inputs):
        executor.state = executor.state or [x.copy() for x in inputs]
        return executor.compute_outputs(executor.state)


class ModifiesItsInput(CorrectPlugin):
    expected_message = "a run changed its input 'x0'"

    def run(self, executor, inputs):
        outputs = executor.compute_outputs(inputs)
        inputs[0][0, 0] = 0
        return outputs


class ReusesItsOutput(CorrectPlugin):
    expected_message = "shares memory with another, or with an earlier run's"

    def run(self, executor, inputs):
        (y,) = executor.compute_outputs(inputs)
        executor.state = executor.state or [y]
        executor.state[0][...] = y
        return executor.state


class ReturnsAViewOfItsInput(CorrectPlugin):
    cases, expected_message = ("op/Reshape/float32",), "shares memory with an input"

    def run(self, executor, inputs):
        return [inputs[0].reshape(executor.compute_outputs(inputs)[0].shape)]


class LeaksInEachRun(CorrectPlugin):
    cases, expected_message = ("contract/memory",), "bytes of memory with each run"

    def run(self, executor, inputs):
        LEAKED_OBJECTS.append(os.urandom(16 << 10))
        return executor.compute_outputs(inputs)


class LeaksItsWeights(CorrectPlugin):
    cases, expected_message = ("contract/memory",), "bytes of memory with each model"

    def read_artifact(self, artifact):
        LEAKED_OBJECTS.append(super().read_artifact(artifact))
        return LEAKED_OBJECTS[-1]


class LeaksFiles(CorrectPlugin):
    cases, expected_message = ("contract/memory",), "open files with each model"

    def read_artifact(self, artifact):
        os.open(os.devnull, os.O_RDONLY)
        return super().read_artifact(artifact)


class IsNotThreadSafe(CorrectPlugin):
    cases, thread_safe = ("contract/threads",), True

    def run(self, executor, inputs):
        executor.state = inputs
        time.sleep(0)
        return executor.compute_outputs(executor.state)


class SharesScratchBetweenModels(CorrectPlugin):
    cases = ("contract/threads",)

    def run(self, executor, inputs):
        GLOBAL_STATE["inputs"] = inputs
        time.sleep(0)
        return executor.compute_outputs(GLOBAL_STATE["inputs"])


class ClosesTheWholeDriver(CorrectPlugin):
    cases, expected_message = ("contract/close",), "the driver is shut down"

    def read_artifact(self, artifact):
        GLOBAL_STATE["open"] = True
        return super().read_artifact(artifact)

    def close(self):
        GLOBAL_STATE["open"] = False

    def run(self, executor, inputs):
        if not GLOBAL_STATE["open"]:
            raise RuntimeError("the driver is shut down")
        return executor.compute_outputs(inputs)


class KeepsProgramsInMemory(CorrectPlugin):
    cases, expected_message = ("contract/reload",), "compiled again"

    def write_artifact(self, directory, data):
        IN_MEMORY_PROGRAMS[str(id(data))] = data
        (directory / "handle").write_text(str(id(data)))

    def read_artifact(self, artifact):
        return IN_MEMORY_PROGRAMS[(artifact.folder / "handle").read_text()]


class CreatesUninitializedTensors(CorrectPlugin):
    cases, expected_message = ("contract/tensors",), "tensor has the wrong content: 'new'"

    @hookimpl
    def hal_create_tensor(self, desc):
        return HostTensor(desc, np.ones(desc.shape, desc.dtype))


class Crashes(CorrectPlugin):
    cases, expected_message = ("op/Relu/float32/0", "op/Relu/float32/1"), "SIGSEGV"

    def run(self, executor, inputs):
        return [ctypes.string_at(0)] if inputs[0].ndim else executor.compute_outputs(inputs)


class Hangs(CorrectPlugin):
    cases, expected_message = Crashes.cases, "did not respond"

    def run(self, executor, inputs):
        time.sleep(600 if inputs[0].ndim else 0)
        return executor.compute_outputs(inputs)


class DeclaresUnsupportedDtype(CorrectPlugin):
    cases, expected_message = ("contract/declared-dtypes",), "declares float16 in dtypes"
    capabilities = {"dtypes": ["float32", "float16"]}

    def check(self, op):
        return (
            "no float16"
            if any(x and x.dtype == "float16" for x in op.inputs + op.outputs)
            else None
        )


class DeclaresUnsupportedDynamicShapes(CorrectPlugin):
    cases, expected_message = (
        ("contract/declared-dynamic-shapes",),
        "backend declares dynamic_shapes",
    )

    def check(self, op):
        return None if op.inputs[0].desc.static_shape else "needs static shapes"


class DeclaresUnsupportedOpsets(CorrectPlugin):
    cases, expected_message = ("contract/declared-opsets",), "backend declares opset 7"
    capabilities = {"opsets": (7, 21)}

    def check(self, op):
        return None if op.opset >= 13 else "too old"


class IgnoresDomains(CorrectPlugin):
    cases, expected_message = ("contract/declared-domains",), "test op.domain"

    def check(self, op):
        return None


class DeclaresUnsupportedRank(CorrectPlugin):
    cases, expected_message = ("contract/declared-rank",), "IndexError"
    capabilities = {"max_rank": 7}

    def run(self, executor, inputs):
        if inputs[0].ndim > 6:
            raise IndexError("the kernel has six strides")
        return executor.compute_outputs(inputs)


class LowersPrecisionUndeclared(ComputesInFloat16):
    cases = ("contract/declared-fp16",)

    def run(self, executor, inputs):
        is_lowered = executor.artifact.options.allow_fp16
        return super().run(executor, inputs) if is_lowered else executor.compute_outputs(inputs)


class AcceptsWhatItCannotCompile(CorrectPlugin):
    expected_message = "failed to compile nodes that it had accepted"

    def mutate_node(self, node, attributes):
        raise NotImplementedError(node.op_type)


class DeclinesAtRunTime(CorrectPlugin):
    expected_message = "backend accepted the model, and then raised"

    def run(self, executor, inputs):
        raise hal.UnsupportedError("unsupported at run time")


class RaisesInCheck(CorrectPlugin):
    expected_message = "its supported() raised KeyError"

    def check(self, op):
        return op.attrs["missing"]


class DeclinesEverything(CorrectPlugin):
    cases, expected_message = ("contract/runs-something",), "backend declines every case"

    def check(self, op):
        return "no"


def _list_subclasses(base):
    return [
        subclass
        for child in base.__subclasses__()
        for subclass in (child, *_list_subclasses(child))
    ]


BUGGY_PLUGINS = _list_subclasses(CorrectPlugin)
