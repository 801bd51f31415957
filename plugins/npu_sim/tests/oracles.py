"""The runtimes whose results the NPU must match bit for bit."""

import pytest


def load_tflite_micro(content):
    """Return a function that maps a list of inputs to an int8 model's first output."""
    runtime = pytest.importorskip("tflite_micro.python.tflite_micro.runtime")
    interpreter = runtime.Interpreter.from_bytes(content, arena_size=64 << 20)

    def run(inputs):
        for index, array in enumerate(inputs):
            interpreter.set_input(array, index)
        interpreter.invoke()
        return interpreter.get_output(0)

    return run


def load_litert_reference(content):
    """Like `load_tflite_micro`, with LiteRT's reference kernels, which also support uint8."""
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    kernels = OpResolverType.BUILTIN_REF
    interpreter = Interpreter(
        model_content=content, num_threads=1, experimental_op_resolver_type=kernels
    )
    interpreter.allocate_tensors()
    input_details = interpreter.get_input_details()
    (first_output, *_) = interpreter.get_output_details()

    def run(inputs):
        for details, array in zip(input_details, inputs, strict=True):
            interpreter.set_tensor(details["index"], array)
        interpreter.invoke()
        return interpreter.get_tensor(first_output["index"])

    return run
