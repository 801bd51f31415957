"""Random graphs of exact int8 operators, whose views, branches and outputs share buffers."""

import numpy as np
import pytest
from onnx import helper, numpy_helper

from plugins.npu_sim.tests.qdq import (
    Bias,
    Input,
    Weights,
    build_qdq_model,
    run_on_npu,
    run_unoptimized,
)


def generate_node(rng, name, shape):
    """Return a random operator for the rank-4 value `name`: its type, other inputs, attributes."""
    axis = int(rng.integers(4))
    kernel = [min(size, 2) for size in shape[2:]]
    return [
        ("Transpose", [], {"perm": rng.permutation(4).tolist()}),
        ("Reshape", [rng.permutation(shape)], {}),
        ("Slice", [[-1], [-99], [axis], [-int(rng.integers(1, 3))]], {}),
        ("Slice", [[shape[axis] // 3], [99], [axis]], {}),
        ("Pad", [rng.integers(0, 2, 8), np.int8(7)], {}),
        ("Gather", [rng.integers(0, shape[axis], 5)], {"axis": axis}),
        ("Concat", [name], {"axis": axis}),
        ("Clip", [np.int8(-100), np.int8(120)], {}),
        ("MaxPool", [], {"kernel_shape": kernel}),
        ("ReduceMin", [[axis]], {}),
        ("Max", None, {}),
    ][rng.integers(11)]


def generate_graph(seed):
    rng = np.random.default_rng(seed)
    x = rng.integers(-128, 128, rng.integers(2, 10, 4), np.int8)
    shapes, nodes, constants = {"x": x.shape}, [], []

    def create_model(outputs):
        input_infos = [helper.make_tensor_value_info("x", 3, x.shape)]
        output_infos = [helper.make_tensor_value_info(name, 3, None) for name in outputs]
        graph = helper.make_graph(nodes, "random", input_infos, output_infos, constants)
        return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])

    for index in range(12):
        source = str(rng.choice(list(shapes)[-3:]))
        op_type, operands, attributes = generate_node(rng, source, shapes[source])
        if operands is None:  # the earliest value that broadcasts against it
            is_broadcastable = {
                n: np.equal(s, shapes[source]) | np.equal(s, 1) for n, s in shapes.items()
            }
            operands = [next(name for name in shapes if is_broadcastable[name].all())]
        names = [
            operand if isinstance(operand, str) else f"c{index}_{i}"
            for i, operand in enumerate(operands)
        ]
        constants += (
            numpy_helper.from_array(np.asarray(operand), n)
            for operand, n in zip(operands, names, strict=True)
            if operand is not n
        )
        nodes.append(helper.make_node(op_type, [source, *names], [f"v{index}"], **attributes))
        shapes[f"v{index}"] = run_unoptimized(create_model([f"v{index}"]), {"x": x})[0].shape
    return create_model(sorted({"v11", *map(str, rng.choice(list(shapes)[1:], 3))})), {"x": x}


def create_seed_params(fast_count, total_count):
    return [
        *range(fast_count),
        *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(fast_count, total_count)),
    ]


@pytest.mark.parametrize("seed", create_seed_params(8, 40))
def test_a_random_graph_is_exact(seed):
    model, inputs = generate_graph(seed)
    for sram_kib in (1, 6, 512):
        np.testing.assert_equal(
            run_on_npu(model, inputs, sram_kib=sram_kib), run_unoptimized(model, inputs)
        )


@pytest.mark.parametrize("seed", create_seed_params(8, 40))
def test_a_random_convolution_does_not_depend_on_its_tiles(seed):
    rng = np.random.default_rng(seed)
    groups, input_channels, output_channels = (int(n) for n in rng.choice([1, 1, 2, 5, 17], 3))
    kernel, strides, dilations = rng.integers(1, 4, (3, 2)).tolist()
    op_type = ["Conv", "ConvTranspose"][seed % 2]
    channels = (
        (groups * input_channels, output_channels)
        if seed % 2
        else (groups * output_channels, input_channels)
    )
    model, inputs = build_qdq_model(
        op_type,
        Input((2, groups * input_channels, *rng.integers(8, 14, 2).tolist())),
        Weights((*channels, *kernel), symmetric=False),
        Bias(groups * output_channels),
        seed=seed,
        group=groups,
        strides=strides,
        dilations=dilations,
        pads=rng.integers(0, 4, 4).tolist(),
    )
    (result,), (expected,) = run_on_npu(model, inputs), run_unoptimized(model, inputs)
    assert np.abs(result.astype(int) - expected).max() <= 1
    rows, cols = rng.integers(1, 20, 2).tolist()
    np.testing.assert_equal(run_on_npu(model, inputs, sram_kib=1, rows=rows, cols=cols), [result])
