"""The evaluator of `onnx.reference`, extended with the registered kernels."""

from __future__ import annotations

import importlib
import inspect
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any, TypeVar

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun, RuntimeContextError
from onnx.reference.ops import load_op

Kernel = Callable[..., Any]
_KernelT = TypeVar("_KernelT", bound=Kernel)

_KERNELS: dict[tuple[str, str], Kernel] = {}
_ONNX_KERNEL_MODULES = {
    "": "onnx.reference.ops",
    "ai.onnx.ml": "onnx.reference.ops.aionnxml",
    "ai.onnx.preview": "onnx.reference.ops.aionnx_preview",
    "ai.onnx.preview.training": "onnx.reference.ops.aionnx_preview_training",
}
_FLOAT32_OPERATOR_PREFIXES = (
    *("AveragePool", "BatchNormalization", "Celu", "Conv", "Cum", "Det", "Einsum", "Elu", "Erf"),
    *("GRU", "Gemm", "Global", "GridSample", "HardSigmoid", "InstanceNormalization", "LSTM"),
    *("LayerNormalization", "Lp", "MatMul", "Mean", "RNN", "Reduce", "Resize", "RoiAlign", "Selu"),
    *("Sigmoid", "Softmax", "Softplus", "Softsign", "Sum", "Upsample"),
)
"""These round several times, so they compute 16-bit floats in float32."""
_FLOAT64_OPERATORS = frozenset(
    {"CumSum", "GlobalAveragePool", "GlobalLpPool", "InstanceNormalization", "LpNormalization"}
    | {"ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceMean", "ReduceSum"}
    | {"Einsum", "ReduceSumSquare"}
)
"""These compute float32 in float64, because numpy sums pairwise only along a contiguous axis."""


def register_kernel(*op_types: str, domain: str = "") -> Callable[[_KernelT], _KernelT]:
    """Register the decorated function for `op_types` of `domain`, in all opsets.

    It receives the inputs by position, and the attributes that it declares as keyword-only
    parameters. It may also declare `opset`, `output_count`, `context` (the values that its
    subgraphs may capture) and `onnx_kernel` (the kernel of `onnx.reference` for the same node).
    """

    def register(function: _KernelT) -> _KernelT:
        _KERNELS.update({(domain, op_type): function for op_type in op_types})
        return function

    return register


@cache
def is_implemented(domain: str, op_type: str, opset: int) -> bool:
    """Return whether `Evaluator` has a kernel or a function body for the operator."""
    if domain not in _ONNX_KERNEL_MODULES or not onnx.defs.has(op_type, opset, domain):
        return False
    if (domain, op_type) in _KERNELS:
        return op_type != "Scan" or opset >= 9  # Scan-8 has a batch axis and different inputs.
    load_kernel = importlib.import_module(_ONNX_KERNEL_MODULES[domain]).load_op
    try:
        load_kernel(domain, op_type, opset, **({} if domain else {"evaluator_cls": Evaluator}))
    except RuntimeContextError:  # The function body depends on the input types.
        return True
    except (NotImplementedError, RuntimeError, ValueError):
        return False
    return True


class Evaluator(ReferenceEvaluator):
    """Evaluates a model or a graph. Call `compute`: the inherited `run` is for onnx's kernels."""

    def compute(self, feed: Mapping[str, Any]) -> list[Any]:
        """Return the outputs, which may be views of inputs or weights.

        Each intermediate value is released after its last use.
        """
        values = {"": None, **feed, **self.rt_inits_}
        with np.errstate(all="ignore"):
            for node, dead_names in zip(self.rt_nodes_, self._dead_names, strict=True):
                context = {"context": values} if node.need_context() else {}
                results = node.run(*(values[name] for name in node.input), **context)
                values.update(pair for pair in zip(node.output, results, strict=False) if pair[0])
                for name in dead_names:
                    values.pop(name, None)
        return [values[name] for name in self.output_names]

    def _init(self) -> None:
        super()._init()
        last_uses: dict[str, int] = {}
        for index, node in enumerate(self.rt_nodes_):
            if node.op_type in _FLOAT64_OPERATORS and not node.domain:
                node.run = partial(_run_in_float64, node.run)
            if node.op_type.startswith(_FLOAT32_OPERATOR_PREFIXES) and not node.domain:
                # The optional outputs of LayerNormalization are always float32.
                rounded_count = 1 if node.op_type == "LayerNormalization" else 3
                node.run = partial(_run_in_float32, node.run, rounded_count)
            last_uses |= dict.fromkeys([*_list_input_names(node.onnx_node), *node.output], index)
        self._dead_names: list[list[str]] = [[] for _ in self.rt_nodes_]
        for name in last_uses.keys() - {"", *self.output_names}:
            self._dead_names[last_uses[name]].append(name)

    def _load_impl(self, node: onnx.NodeProto, input_types: Any = None) -> Any:
        if (node.domain, node.op_type) in _KERNELS:
            return _KernelAdapter
        return super()._load_impl(node, input_types)


def evaluate_node(
    node: onnx.NodeProto, opsets: Mapping[str, int], feed: Mapping[str, Any]
) -> list[Any]:
    """Return the values of the named outputs of `node`."""
    outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
    graph = onnx.GraphProto(node=[node], output=outputs)
    return Evaluator(graph, opsets=dict(opsets)).compute(feed)


class _KernelAdapter(OpRun):
    """Calls a registered kernel with the attributes that `OpRun` parsed from the node."""

    def __init__(self, node: onnx.NodeProto, run_params: dict[str, Any]) -> None:
        opset = run_params["opsets"][node.domain]
        super().__init__(node, run_params, onnx.defs.get_schema(node.op_type, opset, node.domain))
        self._function = _KERNELS[node.domain, node.op_type]
        self._signature = _get_signature(self._function)
        extras = {
            "opset": opset,
            "output_count": len(node.output),
            "onnx_kernel": self._run_onnx_kernel,
        }
        self._extras = {name: extras[name] for name in extras.keys() & self._signature.kwonlyargs}

    def need_context(self) -> bool:
        return "context" in self._signature.kwonlyargs

    def _check_and_fix_outputs(self, res: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(np.asarray(value) if np.isscalar(value) else value for value in res)

    def _run(self, *inputs: Any, **attributes: Any) -> tuple[Any, ...]:
        keywords = dict(self._extras)
        for name, value in attributes.items():
            if value is not None and (self._signature.varkw or name in self._signature.kwonlyargs):
                keywords[name] = value
        results = self._function(*inputs, **keywords)
        return results if isinstance(results, tuple) else (results,)

    def _run_onnx_kernel(self, *inputs: Any) -> Any:
        kernel_class = load_op("", self.op_type, self.run_params["opsets"][""])
        return kernel_class(self.onnx_node, self.run_params).run(*inputs)


_get_signature = cache(inspect.getfullargspec)


def _list_input_names(node: onnx.NodeProto) -> list[str]:
    """Return every name that `node` or its subgraphs read."""
    names = list(node.input)
    for graph in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
        names += (name for inner_node in graph.node for name in _list_input_names(inner_node))
        names += (output.name for output in graph.output)
    return names


def _run_in_float32(run: Kernel, rounded_count: int, *inputs: Any, **keywords: Any) -> Any:
    """Compute 16-bit floats in float32, and round the first `rounded_count` outputs once."""
    if not _is_16_bit_float(inputs[0]):
        return run(*inputs, **keywords)
    results = run(*(x.astype(np.float32) if _is_16_bit_float(x) else x for x in inputs), **keywords)
    return (*(y.astype(inputs[0].dtype) for y in results[:rounded_count]), *results[rounded_count:])


def _run_in_float64(run: Kernel, *inputs: Any, **keywords: Any) -> Any:
    """Compute in float64 if the first input is float32, and round the outputs once."""
    if inputs[0].dtype != np.float32:
        return run(*inputs, **keywords)
    wide = (x.astype(np.float64) if x is not None and x.dtype == np.float32 else x for x in inputs)
    return tuple(y.astype(np.float32) for y in run(*wide, **keywords))


def _is_16_bit_float(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.name in ("float16", "bfloat16")
