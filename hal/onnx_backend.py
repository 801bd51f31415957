"""nnhal as an `onnx.backend`, for tools and test suites that are written against that interface.

Use the module itself, or its `Backend`. Keywords are the options of `hal.compile`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

import hal

_TEST_RUNNER_KEYWORDS = ("rtol", "atol")
"""onnx's test runner passes these to `prepare`. They are not compile options."""


class BackendRep(base.BackendRep):
    """A prepared model. `compiled` is its `hal.CompiledModel`."""

    def __init__(self, compiled: hal.CompiledModel, output_names: Sequence[str]) -> None:
        self.compiled = compiled
        self._output_names = list(output_names)
        self._result_type = base.namedtupledict("Outputs", self._output_names)

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Run on a list, a dict or one array. The outputs are accessible by index and by name."""
        if isinstance(inputs, list | tuple):
            names = [desc.name for desc in self.compiled.inputs]
            if len(inputs) != len(names):
                raise hal.InputError(f"the model takes the inputs {names}, but got {len(inputs)}")
            inputs = dict(zip(names, inputs, strict=True))
        results = self.compiled.run(inputs, **kwargs)
        return self._result_type(*(results[name] for name in self._output_names))


class Backend(base.Backend):
    """The device is always "CPU", which holds the arrays. `backends=` selects the hardware."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        """Return whether `device` is onnx's name for the host."""
        return device.partition(":")[0] == "CPU"

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        """Return whether the allowed backends support every node."""
        return cls.supports_device(device) and not hal.explain(model, **kwargs).unsupported

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> BackendRep:
        """Compile a model."""
        if not cls.supports_device(device):
            raise hal.OptionError(f'the device must be "CPU", not {device!r}: use backends=[...]')
        options = {name: kwargs[name] for name in kwargs if name not in _TEST_RUNNER_KEYWORDS}
        output_names = [value.name for value in model.graph.output]
        return BackendRep(hal.compile(model, **options), output_names)

    @classmethod
    def run_model(
        cls, model: onnx.ModelProto, inputs: Any, device: str = "CPU", **kwargs: Any
    ) -> tuple[Any, ...]:
        """Compile a model, run it once and close it."""
        prepared = cls.prepare(model, device, **kwargs)
        with prepared.compiled:
            return prepared.run(inputs)

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Any = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """Run one node on arrays, in the opset `opset_version`, or by default in the latest."""
        names = [name for name in node.input if name]
        values = inputs if isinstance(inputs, Mapping) else dict(zip(names, inputs, strict=True))
        feed = {name: np.asarray(value) for name, value in values.items()}
        graph = onnx.GraphProto(name=node.op_type, node=[node])
        for name, array in feed.items():
            element_type = helper.np_dtype_to_tensor_dtype(array.dtype)
            graph.input.append(helper.make_tensor_value_info(name, element_type, array.shape))
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in node.output if name)
        latest_version = 1 if node.domain else onnx.defs.onnx_opset_version()
        opset = helper.make_opsetid(node.domain, kwargs.pop("opset_version", latest_version))
        return cls.run_model(
            helper.make_model(graph, opset_imports=[opset]), feed, device, **kwargs
        )


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
