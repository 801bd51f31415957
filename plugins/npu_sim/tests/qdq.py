"""Builds single-operator ONNX QDQ models whose outputs span their full quantized range."""

from dataclasses import dataclass

import numpy as np
import onnxruntime as ort
from onnx import TensorProto, helper, numpy_helper

import hal


@dataclass
class Input:
    """A quantized input of the model."""

    shape: tuple
    scale: float | None = None


@dataclass
class Weights:
    """A quantized constant, with per-channel scales along `axis` if that is set."""

    shape: tuple
    axis: int | None = None
    symmetric: bool = True


@dataclass
class Bias:
    """An int32 bias, whose scale is the product of the first two inputs' scales."""

    count: int


def run_unoptimized(model, inputs):
    """Return ONNX Runtime's outputs with optimization disabled, so that groups run in float."""
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    return ort.InferenceSession(model.SerializeToString(), options).run(None, inputs)


def run_on_npu(model, inputs, **hints):
    with hal.compile(
        model, backends=["npu_sim"], hints={"npu_sim": hints}, cache=False
    ) as compiled:
        return list(compiled.run(inputs).values())


def build_qdq_model(
    op_type, *operands, dtype="int8", seed=0, outputs=1, activation=None, opset=21, **attributes
):
    """Return a model and its inputs. An operand of any other class becomes a plain constant."""
    rng, limits = np.random.default_rng(seed), np.iinfo(dtype)
    nodes, constants, feed, input_names, scales = [], {}, {}, [], []

    def create_integers(shape):
        return rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)

    for index, operand in enumerate(operands):
        name, axis = f"x{index}", getattr(operand, "axis", None)
        input_names.append("" if operand is None else name)
        if isinstance(operand, Input):
            feed[f"{name}q"] = create_integers(operand.shape)
            scale, zero_point = operand.scale or rng.uniform(0.02, 0.06), create_integers(()) // 2
        elif isinstance(operand, Weights):
            constants[f"{name}q"] = create_integers(operand.shape)
            scale = rng.uniform(0.005, 0.02, () if axis is None else operand.shape[axis])
            zero_point = create_integers(np.shape(scale))
            if operand.symmetric:
                zero_point = np.full_like(zero_point, limits.min + 128)
        elif isinstance(operand, Bias):
            constants[f"{name}q"] = rng.integers(-9000, 9000, operand.count, np.int32)
            scale, axis = np.resize(scales[0] * scales[1], operand.count), 0
            zero_point = np.zeros(operand.count, np.int32)
        else:
            constants |= {} if operand is None else {name: np.asarray(operand)}
            continue
        scales.append(np.asarray(scale, np.float32))
        constants |= {f"{name}s": scales[-1], f"{name}z": np.asarray(zero_point)}
        node_inputs = [name + part for part in "qsz"]
        nodes.append(helper.make_node("DequantizeLinear", node_inputs, [name], axis=axis))
    output_names = [f"y{index}" for index in range(outputs)]
    nodes.append(helper.make_node(op_type, input_names, output_names, "main", **attributes))
    if activation:
        nodes.append(helper.make_node(activation, output_names, ["clamped"]))
        output_names = ["clamped"]

    def create_model():
        input_infos = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feed.items()
        ]
        weights = [numpy_helper.from_array(x, name) for name, x in constants.items()]
        output_infos = [
            helper.make_tensor_value_info(name, TensorProto.UNDEFINED, None)
            for name in output_names
        ]
        for info in output_infos:
            info.ClearField("type")
        graph = helper.make_graph(nodes, op_type, input_infos, output_infos, weights)
        return helper.make_model(
            graph, ir_version=10, opset_imports=[helper.make_opsetid("", opset)]
        )

    for index, values in enumerate(run_unoptimized(create_model(), feed)):
        if values.dtype == np.float32:
            name, finite = output_names[index], values[np.isfinite(values)]
            low, high = finite.min(initial=0) * 0.9, finite.max(initial=0) * 0.9  # some saturate
            scale = np.float32((high - low) / 255 or 1)
            zero_point = np.asarray(round(limits.min - low / scale), dtype)
            constants |= {f"{name}s": np.asarray(scale), f"{name}z": zero_point}
            node_inputs = [name, f"{name}s", f"{name}z"]
            nodes.append(helper.make_node("QuantizeLinear", node_inputs, [f"{name}q"]))
            output_names[index] += "q"
    return create_model(), feed
