"""A graph with one set of tensors, which is validated and bound once and run many times."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from time import perf_counter

from hal.runtime.compiled_model import CompiledModel
from hal.webnn.tensor import MLTensor


class Dispatch:
    """A callable that runs `compiled`. `inputs` and `outputs` are keyed by the ONNX names."""

    def __init__(
        self,
        compiled: CompiledModel,
        inputs: Mapping[str, MLTensor],
        outputs: Mapping[str, MLTensor],
    ) -> None:
        self.inputs, self.outputs = tuple(inputs.values()), tuple(outputs.values())
        self.last_run_seconds = math.inf
        self._compiled = compiled
        self._input_storage = {name: tensor._storage for name, tensor in inputs.items()}
        self._output_storage = {name: tensor._storage for name, tensor in outputs.items()}
        self._binding: Callable[[], None] | None = None

    def __call__(self) -> None:
        if self._binding is None:
            self._binding = self._compiled.bind(self._input_storage, self._output_storage)
        start_time = perf_counter()
        self._binding()
        self.last_run_seconds = perf_counter() - start_time
