"""Builds a random ONNX graph node by node, and tracks each value's type and run-time shape."""

import random
from dataclasses import dataclass, replace

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

FLOAT32 = np.dtype(np.float32)
NOISE_LEVELS = {np.dtype(np.float16): 2e-3, FLOAT32: 4e-6, np.dtype(np.float64): 1e-9}
"""A few rounding errors of each type, relative to the value."""
_AXES_INPUT_OPSETS = {"ReduceSum": 13, "Squeeze": 13, "Unsqueeze": 13}


@dataclass(frozen=True)
class Value:
    name: str
    dtype: np.dtype
    shape: tuple[int, ...]

    @property
    def rank(self):
        return len(self.shape)


def get_tensor_type(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


class GraphBuilder:
    """With `noise_seed`, it builds the same graph with rounding noise added to each float value."""

    def __init__(self, seed, noise_seed=None):
        self.random = random.Random(seed)
        self.rng = np.random.default_rng(seed)
        self.noise_rng = None if noise_seed is None else np.random.default_rng(noise_seed)
        self.opset = self.random.choice([11, 12, 13, 14, 17, 17, 18, 19, 21, 21, 23])
        self.mutation_rate = self.random.choice([0, 0.03, 0.1])
        self.dynamic_rate = self.random.choice([0, 0, 0.5, 1])
        self.nodes, self.inputs, self.outputs, self.feeds = [], [], [], {}
        self.initializers = {}
        self.depth = 0
        self.uses_float16 = False
        self._name_count = 0

    def choose(self, *options):
        return self.random.choice(options)

    def draw_bool(self, probability):
        return self.random.random() < probability

    def draw_variant(self, usual, *near_misses):
        """Return `usual`, or occasionally one of `near_misses`."""
        return self.choose(*near_misses) if self.draw_bool(2 * self.mutation_rate) else usual

    def create_name(self):
        self._name_count += 1
        return f"v{self._name_count}"

    def create_array(self, shape, dtype=FLOAT32):
        return self.rng.standard_normal(shape).astype(dtype)

    def add_input(self, array):
        value = Value(self.create_name(), array.dtype, array.shape)
        dimensions = [
            self.choose(None, f"size{size}") if self.draw_bool(self.dynamic_rate) else size
            for size in array.shape
        ]
        tensor_type = get_tensor_type(array.dtype)
        self.inputs.append(helper.make_tensor_value_info(value.name, tensor_type, dimensions))
        self.feeds[value.name] = array
        return value

    def add_constant(self, array):
        array = np.asarray(array)
        value = Value(self.create_name(), array.dtype, array.shape)
        self.initializers[value.name] = numpy_helper.from_array(array, value.name)
        return value

    def add_parameter(self, array):
        """Add a constant, which is occasionally fed or computed instead."""
        array = np.asarray(array)
        form = self.draw_variant("constant", "constant", "input", "copy", "computed")
        if form == "input" and array.dtype.isbuiltin == 1:
            return self.add_input(array)
        if form == "computed" and array.dtype == FLOAT32:
            return self.add_node("Neg", self.add_constant(-array), noise=False)
        value = self.add_constant(array)
        if form == "copy" and array.dtype.isbuiltin == 1:
            return self.add_node("Identity", value, noise=False)
        return value

    def add_scalar(self, number, like):
        shape = self.draw_variant((), (1,), (1,) * min(like.rank + 1, 5))
        return self.add_parameter(np.full(shape, self.draw_variant(number, number * 2), like.dtype))

    def add_node(self, op_type, *inputs, shape=None, output_count=1, noise=True, **attributes):
        """Add a node without mutation. An input that is a list or an array becomes a constant."""
        if "axes" in attributes and self.opset >= _AXES_INPUT_OPSETS.get(op_type, 18):
            inputs = (*inputs, attributes.pop("axes"))
        values = [x if x is None or isinstance(x, Value) else self.add_constant(x) for x in inputs]
        while values and values[-1] is None:
            values.pop()
        names = [self.create_name() for _ in range(output_count)]
        node = helper.make_node(op_type, [x.name if x else "" for x in values], names, **attributes)
        types = {
            x.name: helper.make_tensor_type_proto(get_tensor_type(x.dtype), x.shape)
            for x in filter(None, values)
        }
        data = {name: self.initializers[name] for name in types if name in self.initializers}
        inferred = onnx.shape_inference.infer_node_outputs(
            onnx.defs.get_schema(op_type, self.opset), node, types | {"": onnx.TypeProto()}, data
        )
        self.nodes.append(node)
        outputs = []
        for name in names:
            tensor = inferred[name].tensor_type
            sizes = tuple(d.dim_value for d in tensor.shape.dim) if shape is None else tuple(shape)
            value = Value(name, helper.tensor_dtype_to_np_dtype(tensor.elem_type), sizes)
            self.uses_float16 |= value.dtype == np.float16
            outputs.append(self.add_noise(value) if noise else value)
        return outputs[0] if output_count == 1 else outputs

    def add_noise(self, x, absolute=0.0):
        if self.noise_rng is None or x.dtype not in NOISE_LEVELS:
            return x
        relative = NOISE_LEVELS[x.dtype]
        factors, offsets = self.noise_rng.choice([-1.0, 1.0], (2, *x.shape))
        for op_type, array in (
            ("Mul", 1 + relative * factors),
            ("Add", (absolute + relative / 8) * offsets),
        ):
            constant = self.add_constant(np.asarray(array, x.dtype))
            self.nodes.append(
                helper.make_node(op_type, [x.name, constant.name], [constant.name + "n"])
            )
            x = replace(x, name=constant.name + "n")
        return x

    def __call__(self, op_type, *inputs, **attributes):
        """Add a node, occasionally with swapped operands, a no-op after it or another reader."""
        if op_type in ("Add", "Mul", "Sub") and self.draw_variant(False, True):
            inputs = inputs[::-1]
        y = self.add_node(op_type, *inputs, **attributes)
        if isinstance(y, list) or y.dtype not in NOISE_LEVELS:
            return y
        if self.draw_bool(self.mutation_rate):
            y = self._add_no_op(y)
        if self.draw_bool(self.mutation_rate / 2) and not self.depth:
            is_captured = self.draw_bool(0.5)
            self.add_output(self.add_if(lambda: self.add_node("Abs", y)) if is_captured else y)
        return y

    def _add_no_op(self, x):
        kind = self.choose("Identity", "Dropout", "Cast", "round trip", "Transpose", "Expand", "If")
        if kind == "Cast":
            return self.add_cast(x, x.dtype)
        if kind == "round trip":
            return self.add_cast(self.add_cast(x, np.float64), x.dtype)
        if kind == "Transpose":
            return self.add_node("Transpose", self.add_node("Transpose", x))
        if kind == "Expand":
            return self.add_node("Expand", x, np.ones(x.rank, np.int64), shape=x.shape)
        if kind == "If":
            return self.add_if(lambda: self.add_node("Identity", x))
        return self.add_node(kind, x)

    def add_cast(self, x, dtype):
        return self.add_node("Cast", x, to=get_tensor_type(dtype))

    def add_output(self, value):
        if value not in self.outputs and value.name not in self.feeds:
            self.outputs.append(value)

    def _build_subgraph(self, build, inputs=(), outputs=()):
        outer_nodes, self.nodes = self.nodes, []
        self.depth += 1
        result = build()
        if not any(result.name in node.output for node in self.nodes):
            result = self.add_node("Identity", result)
        self.depth -= 1
        nodes, self.nodes = self.nodes, outer_nodes
        info = helper.make_tensor_value_info(result.name, get_tensor_type(result.dtype), None)
        return helper.make_graph(nodes, self.create_name(), inputs, [*outputs, info]), result

    def add_if(self, build):
        """Add an If whose selected branch is `build()`. The condition is fed or constant."""
        flag = np.array(self.draw_bool(0.5))
        condition = self.add_constant(flag) if self.draw_bool(0.4) else self.add_input(flag)
        selected, result = self._build_subgraph(build)
        other, _ = self._build_subgraph(
            lambda: self.add_node("Identity", np.zeros(result.shape, result.dtype))
        )
        branches = (selected, other) if flag else (other, selected)
        result = replace(result, name=self.create_name())
        node = helper.make_node(
            "If", [condition.name], [result.name], then_branch=branches[0], else_branch=branches[1]
        )
        self.nodes.append(node)
        return result

    def add_loop(self, build):
        """Add a Loop that computes `build()` twice, and return the second result."""
        iteration, condition, next_condition = (
            helper.make_tensor_value_info(self.create_name(), tensor_type, [])
            for tensor_type in (TensorProto.INT64, TensorProto.BOOL, TensorProto.BOOL)
        )
        body, result = self._build_subgraph(build, [iteration, condition], [next_condition])
        body.node.append(helper.make_node("Identity", [condition.name], [next_condition.name]))
        stacked = Value(self.create_name(), result.dtype, (2, *result.shape))
        inputs = [self.add_constant(x).name for x in (np.int64(2), True)]
        self.nodes.append(helper.make_node("Loop", inputs, [stacked.name], body=body))
        return self.add_node("Gather", stacked, np.int64(1))

    def build_model(self):
        outputs = [
            helper.make_tensor_value_info(y.name, get_tensor_type(y.dtype), [None] * y.rank)
            for y in self.outputs
        ]
        graph = helper.make_graph(self.nodes, "g", self.inputs, outputs, self.initializers.values())
        return helper.make_model(
            graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=11
        )
