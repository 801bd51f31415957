import os

import numpy as np
import onnx
import pytest

import hal
from hal import webnn


@pytest.fixture
def context():
    with webnn.create_context(backends=["cpu", "reference"], cache=False, threads=1) as context:
        yield context


@pytest.fixture
def gpu_context():
    if not os.environ.get("HAL_REQUIRE_GPU") and not hal.get_backends("gpu"):
        pytest.skip("there is no GPU driver")
    with webnn.create_context(backends=["gpu", "cpu", "reference"], cache=False) as context:
        yield context


@pytest.fixture
def builder(context):
    return webnn.MLGraphBuilder(context)


@pytest.fixture
def run_operator(context):
    """A function that runs one operator, with each array as a graph input, and returns its outputs."""

    def call_operator(operator, *args, **options):
        builder, feed = webnn.MLGraphBuilder(context), {}

        def convert_argument(value):
            if not isinstance(value, np.ndarray):
                return value
            feed[name := f"x{len(feed)}"] = value
            return builder.input(name, value.shape, value.dtype)

        args = [convert_argument(value) for value in args]
        result = getattr(builder, operator)(
            *args, **{k: convert_argument(v) for k, v in options.items()}
        )
        outputs = {
            f"y{i}": y for i, y in enumerate(result if isinstance(result, list) else [result])
        }
        with builder.build(outputs) as graph:
            onnx.checker.check_model(graph.model.to_proto(), full_check=True)
            results = context.compute(graph, feed)
        for name, y in outputs.items():
            assert (y.shape, y.data_type) == (results[name].shape, results[name].dtype.name)
        return list(results.values()) if isinstance(result, list) else results["y0"]

    return call_operator
