"""Long-running checks for incorrect results and leaks: `python -m benchmarks.soak [--full]`."""

from itertools import product

import numpy as np
import onnx

import hal


def build_mlp(width: int, layer_count: int, seed: int = 0) -> onnx.ModelProto:
    """Return dense layers with ReLU and seeded weights. The input is `x0`."""
    rng = np.random.default_rng(seed)
    nodes = (f"g{i} = Gemm(x{i}, w{i}, b{i})  x{i + 1} = Relu(g{i})" for i in range(layer_count))
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 21]> mlp (float[N, {width}] x0) => '
        f"(float[N, {width}] x{layer_count}) {{ {' '.join(nodes)} }}"
    )
    for i, (name, shape) in product(range(layer_count), [("w", (width, width)), ("b", (width,))]):
        array = rng.standard_normal(shape, np.float32) * (2 / width) ** 0.5
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, f"{name}{i}"))
    return model


def build_small_model(backend: str) -> bytes:
    """Return two layers of width 16, quantized to int8 for npu_sim."""
    model = build_mlp(16, 2)
    if backend == "npu_sim":
        samples = np.random.default_rng(0).standard_normal((16, 1, 16), np.float32)
        model = hal.quantize(model, [{"x0": x} for x in samples]).to_proto()
    return model.SerializeToString()


def get_backend_names(backend: str) -> list[str]:
    """Return the `backends` option. npu_sim may need cpu to convert the inputs and outputs."""
    return [backend, "cpu"] if backend == "npu_sim" else [backend]
