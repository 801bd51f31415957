"""Small models and inspection functions for the quantization tests."""

import numpy as np

import hal
from hal.plugin import Graph
from tests.fakes import parse_model


def make_normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def run_on_cpu(source, inputs):
    with hal.compile(source, backends=["cpu"], cache=False) as compiled:
        return list(compiled.run(inputs).values())


def compute_relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def get_float_op_types(quantized):
    ops = (op for op in Graph(quantized.ir).ops if not op.quantized)
    return [op.type for op in ops if not op.type.endswith("uantizeLinear")]


def get_quantized_op_names(quantized):
    return [op.name for op in Graph(quantized.ir).ops if op.quantized or op.type == "MatMulInteger"]


def get_kernel_types(quantized, inputs):
    with hal.compile(quantized, backends=["cpu"], cache=False) as compiled:
        return {node.type for node in compiled.profile(inputs, runs=1).partitions[0].nodes}


MATRIX, KERNEL = make_normal(8, 8) / 3, make_normal(4, 4, 3, 3) / 6
IMAGE_SHAPE, VECTOR_SHAPE, SEQUENCE_SHAPE = (4, 6, 6), (8,), (5, 8)


def build_model(shape, body, constants=None, opset=21, outputs="float[] y"):
    """Build a model with input `x` of shape [N, *shape], and constants `w`, `k` and `constants`."""
    arrays = {"w": MATRIX, "k": KERNEL} | (constants or {})
    weights = {
        name: array if getattr(array, "dtype", None) == np.int64 else np.asarray(array, np.float32)
        for name, array in arrays.items()
    }
    dims = ", ".join(map(str, shape))
    return parse_model(f"g (float[N, {dims}] x) => ({outputs}) {{ {body} }}", opset, **weights)
