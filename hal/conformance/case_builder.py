"""Builds the seeded model and inputs of one generated case."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import DTypeLike

from hal.compare import Tolerance
from hal.conformance.case import CaseData, Feed
from hal.conformance.distributions import Distribution, Normal, Uniform
from hal.descriptors import Array, get_integer_range, is_float, to_dtype
from hal.graph.builder import GraphBuilder, convert_to_onnx_dtype

T = TypeVar("T")
Shape = Sequence[Any]
"""Integer sizes, and `DYNAMIC`."""

DYNAMIC = "N"
_DYNAMIC_SIZES = (2, 5)
"""The size of `DYNAMIC` in each of a case's feeds."""
_OPSETS = (21, 13, 17, 11, 21, 18, onnx.defs.onnx_opset_version(), 21)


class CaseBuilder(GraphBuilder):
    """Builds case number `index` of a family, for one operator type and one dtype.

    All random choices depend only on the constructor's arguments. Node results that no node reads
    become the graph's outputs.
    """

    def __init__(
        self, family_name: str, op_type: str, dtype: str, index: int = 0, seed: int = 0
    ) -> None:
        super().__init__()
        self.op_type = op_type
        self.dtype = to_dtype(dtype)
        self.index = index
        self.opset = 21
        self.tolerance: Tolerance | None = None
        self.extra_outputs: list[ir.Value] = []
        """Values that are graph outputs although a node reads them."""
        self._entropy = [zlib.crc32(f"{family_name} {op_type} {dtype}".encode()), seed]
        self.rng = np.random.default_rng([*self._entropy, index])
        self._choice_count = 0
        self._inputs: list[ir.Value] = []
        self._feeds: list[Feed] = [{} for _ in _DYNAMIC_SIZES]

    def choose(self, *options: T) -> T:
        """Return one of `options`. Each block of `len(options)` cases covers all of them."""
        self._choice_count += 1
        block, offset = divmod(self.index, len(options))
        rng = np.random.default_rng([*self._entropy, self._choice_count, block])
        return options[int(rng.permutation(len(options))[offset])]

    def choose_opset(self, min_opset: int = 11) -> None:
        """Set `opset` to a commonly exported version, but not below `min_opset`."""
        self.opset = max(self.choose(*_OPSETS), min_opset)

    def choose_batch_size(self) -> int | str:
        """Return a size for the first axis, which may be `DYNAMIC`."""
        return self.choose(1, 1, 1, 2, 3, 0) or DYNAMIC

    def draw_integers(self, low: int, high: int, count: int) -> list[int]:
        """Return `count` random integers from `low` to `high` inclusive."""
        return list(map(int, self.rng.integers(low, high + 1, count)))

    def add_input(
        self, shape: Shape, distribution: Distribution | None = None, dtype: DTypeLike | None = None
    ) -> ir.Value:
        """Add a graph input, with different random values in each feed."""
        name = f"x{len(self._inputs)}"
        for feed, dynamic_size in zip(self._feeds, _DYNAMIC_SIZES, strict=True):
            sizes = [dynamic_size if size == DYNAMIC else size for size in shape]
            feed[name] = self._draw_array(sizes, distribution, dtype)
        tensor_type = ir.TensorType(convert_to_onnx_dtype(self._feeds[0][name].dtype))
        self._inputs.append(ir.Value(name=name, type=tensor_type, shape=ir.Shape(shape)))
        return self._inputs[-1]

    def add_weight(
        self, shape: Shape, distribution: Distribution | None = None, dtype: DTypeLike | None = None
    ) -> ir.Value:
        """Add a random constant."""
        return self.constant(self._draw_array(shape, distribution, dtype))

    def add_operand(
        self, shape: Shape, distribution: Distribution | None = None, dtype: DTypeLike | None = None
    ) -> ir.Value:
        """Add a random constant in two of three cases, and an input otherwise."""
        is_constant = self.choose(True, True, False) and DYNAMIC not in shape
        return (self.add_weight if is_constant else self.add_input)(shape, distribution, dtype)

    def add(self, op_type: str, *inputs: Any, **attrs: Any) -> ir.Value:
        """Add a node that has one output, and return that output."""
        return self.add_multi_output(op_type, 1, *inputs, **attrs)[0]

    def add_multi_output(
        self, op_type: str, output_count: int, *inputs: Any, **attrs: Any
    ) -> Sequence[ir.Value]:
        """Add a node that has `output_count` outputs, and return them."""
        prefix = f"y{len(self.nodes)}"
        outputs = [ir.Value(name=f"{prefix}_{index}") for index in range(output_count)]
        return self.add_node(op_type, inputs, attrs, outputs=outputs, name=prefix)

    def create_name(self) -> str:
        """Return the name of the next constant."""
        return f"c{len(self.initializers)}"

    def build(self) -> CaseData:
        """Return the model and its feeds."""
        outputs = [value for node in self.nodes for value in node.outputs if not value.uses()]
        graph = ir.Graph(
            self._inputs,
            outputs + self.extra_outputs,
            nodes=self.nodes,
            initializers=self.initializers,
            name=self.op_type,
        )
        proto = ir.serde.serialize_graph(graph)
        proto.ClearField("value_info")  # onnx_ir repeats each initializer's type there.
        for node in proto.node:
            node.ClearField("name")
        opsets = [onnx.helper.make_opsetid("", self.opset)]
        model = onnx.helper.make_model_gen_version(proto, opset_imports=opsets)
        return CaseData(model, self._feeds, tolerance=self.tolerance)

    def _draw_array(
        self, shape: Shape, distribution: Distribution | None, dtype: DTypeLike | None
    ) -> Array:
        """Return a random array.

        The default distribution is standard normal for floats, and within 100 for integers.
        """
        dtype = self.dtype if dtype is None else to_dtype(dtype)
        if distribution is None:
            low, high = get_integer_range(dtype) or (0, 2)
            distribution = Normal() if is_float(dtype) else Uniform(max(low, -100), min(high, 100))
        values = np.asarray(distribution(self.rng, tuple(shape)))
        if values.dtype.kind == "f" and not is_float(dtype):
            values = np.floor(values)
        return np.asarray(values).astype(dtype)
