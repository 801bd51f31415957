"""The delegate that applications pass to LiteRT, and its C callbacks."""

from __future__ import annotations

import ctypes
import itertools
import os
import warnings
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from hal.errors import BackendError, HalWarning, ModelError, OptionError, UnsupportedError
from hal.fork import create_fork_safe_lock, leak_object
from hal.formats.file_type import diagnose_non_model
from hal.formats.tflite.parser import parse_model
from hal.formats.tflite.records import ModelFile
from hal.graph.model import Model
from hal.litert import abi, validation
from hal.litert.claims import claim_nodes
from hal.litert.kernel import DelegateKernel, DelegatePartition, InterpreterSubgraph
from hal.options import Options
from hal.planning.candidates import get_candidates
from hal.planning.plan import Declined

_REGION_INSPECTING_OPS = ("STABLEHLO_REDUCE_WINDOW", "STABLEHLO_SCATTER")
"""LiteRT's kernels read the operator type in their subgraph, so it must not be delegated."""


class Delegate:
    """Pass this to `Interpreter(model, experimental_delegates=[delegate])`, with the same `model`.

    `model` is the path or the bytes of a TFLite file, and `options` are those of `hal.compile`.
    The delegate claims the nodes that the backends support, and LiteRT runs the others. The
    interpreter raises a delegate error as a `RuntimeError`, and `error` holds the original.
    """

    def __init__(self, model: str | os.PathLike[str] | bytes | Model, **options: Any) -> None:
        abi.check_version()
        self.options = Options.parse(options)
        if self.options.shapes:
            raise OptionError("a delegate has no shapes option: call resize_tensor_input")
        get_candidates(self.options)  # Raises for an unknown backend or hint.
        self.error: BaseException | None = None
        """The most recent exception in a callback, with its traceback."""
        self._file = _load_model_file(model)
        self._partitions: dict[int, list[DelegatePartition]] = {}
        self._declined: dict[int, list[Declined]] = {}
        self._lock = create_fork_safe_lock()
        self._current_subgraph: InterpreterSubgraph | None = None
        self._init_results: list[DelegateKernel | BaseException] = []
        handle = next(_handles)
        _delegates[handle] = self
        self._native = abi.Delegate(handle, _PREPARE_DELEGATE, flags=abi.ALLOW_DYNAMIC_TENSORS)

    @property
    def partitions(self) -> list[DelegatePartition]:
        """The partitions claimed in the most recent interpreter. Empty before the first one."""
        return [item for _, items in sorted(self._partitions.items()) for item in items]

    @property
    def declined(self) -> list[Declined]:
        """The nodes that LiteRT runs, grouped by backend and decline reason."""
        return [group for _, groups in sorted(self._declined.items()) for group in groups]

    def _get_native_delegate_pointer(self) -> int:
        """Return the address of the TfLiteDelegate. LiteRT's interpreter calls this by name."""
        return ctypes.addressof(self._native)

    def _delegate_subgraph(self, context: abi.Context) -> None:
        """Claim the supported nodes of the subgraph in `context`, and compile their partitions."""
        validation.check_tensor_layout(context)
        index = validation.find_subgraph(context, self._file)
        if not self._file.subgraphs[index].operators or self._is_unreachable(index):
            return
        subgraph = InterpreterSubgraph(context, self._file, index, self.options)
        operators = subgraph.graph.operators
        candidates = [i for i in validation.get_execution_plan(context) if i < len(operators)]
        claimed, declined = claim_nodes(subgraph.initial_analysis, candidates, self.options)
        unclaimed = set(range(len(operators))).difference(claimed)
        subgraph.read_by_litert.update(
            subgraph.graph.outputs, *(operators[i].inputs for i in unclaimed)
        )
        with self._lock:  # Inside `replace_nodes`, LiteRT calls `_create_kernel` per partition.
            self._current_subgraph, self._init_results = subgraph, []
            nodes, native = abi.create_int_array(claimed), self._get_native_delegate_pointer()
            status = context.replace_nodes(ctypes.addressof(context), _REGISTRATION, nodes, native)
            results, self._current_subgraph, self._init_results = self._init_results, None, []
        partitions = []
        for result in results:
            if isinstance(result, BaseException):
                raise result
            partitions.append(result.describe_partition())
        if status != abi.OK:
            raise BackendError(f"LiteRT failed to replace the claimed nodes (status {status})")
        self._partitions[index], self._declined[index] = partitions, declined

    def _is_unreachable(self, subgraph_index: int) -> bool:
        """Whether LiteRT never runs a subgraph: each caller is claimed or only inspects it."""
        signatures = self._file.signatures.values()
        if subgraph_index in {0, *(signature.subgraph_index for signature in signatures)}:
            return False
        claimed = {(p.subgraph, index) for p in self.partitions for index in p.node_indices}
        return all(
            (caller, index) in claimed
            or operator.type in _REGION_INSPECTING_OPS
            or (caller < subgraph_index and self._is_unreachable(caller))
            for caller, graph in enumerate(self._file.subgraphs)
            for index, operator in enumerate(graph.operators)
            if subgraph_index in operator.subgraph_indices
        )

    def _create_kernel(self, params: abi.DelegateParams) -> int | None:
        """Create the kernel of one partition. Return its handle, or None after an error."""
        try:
            assert self._current_subgraph is not None
            kernel = DelegateKernel(self._current_subgraph, params)
        except BaseException as error:  # `init` returns no status, so the caller raises it later.
            self._init_results.append(error)
            return None
        self._init_results.append(kernel)
        handle = next(_handles)
        _kernels[handle] = (self, kernel)
        return handle

    def _report_error(self, context: int, error: BaseException) -> int:
        self.error = error
        # LiteRT appends its next message without a separator.
        message = f"hal: {type(error).__name__}: {error}\n"
        abi.report_error(abi.Context.from_address(context), message)
        return abi.ERROR


def _load_model_file(model: object) -> ModelFile:
    if isinstance(model, Model):
        model = getattr(model.source, "data", None) or getattr(model.source, "path", model)
    if isinstance(model, bytes | bytearray | memoryview):
        data, name = bytes(model), "the model in bytes"
    elif isinstance(model, str | os.PathLike):
        name = os.fspath(model)
        try:
            data = Path(name).expanduser().read_bytes()
        except OSError as error:
            raise ModelError(f"{name} cannot be read: {error.strerror}") from error
    else:
        raise ModelError(f"model must be the path or bytes of a TFLite file, not {model!r:.80}")
    if diagnosis := diagnose_non_model(data[:1024]):
        raise ModelError(f"{name} {diagnosis}")

    def reject_external_file(location: str) -> NoReturn:
        raise UnsupportedError(
            f"{name} has external buffers in {location!r}, which LiteRT's Interpreter does not "
            "load. Run the model with hal.compile"
        )

    return parse_model(data, name, reject_external_file)


# C code holds integer handles. A kernel lives until LiteRT frees it, and references its delegate.
_handles = itertools.count(1)
_delegates: weakref.WeakValueDictionary[int, Delegate] = weakref.WeakValueDictionary()
_kernels: dict[int, tuple[Delegate, DelegateKernel]] = {}
_USER_DATA_OFFSET = abi.Node.user_data.offset
_read_pointer = ctypes.c_void_p.from_address


def _prepare_delegate(context: int, native: int) -> int:
    delegate = _delegates[abi.Delegate.from_address(native).data]
    if not validation.is_valid_context(context):  # Its `report_error` cannot be called either.
        delegate.error = UnsupportedError(validation.LAYOUT_ERROR_MESSAGE)
        warnings.warn(validation.LAYOUT_ERROR_MESSAGE, HalWarning, stacklevel=2)
        return abi.ERROR
    try:
        delegate._delegate_subgraph(abi.Context.from_address(context))
    except BaseException as error:
        return delegate._report_error(context, error)
    return abi.OK


def _init_kernel(_context: int, buffer: int, _length: int) -> int | None:
    params = abi.DelegateParams.from_address(buffer)
    return _delegates[params.delegate.contents.data]._create_kernel(params)


def _free_kernel(_context: int, handle: int, kernels: dict[int, Any] = _kernels) -> None:
    kernels.pop(handle, None)  # A default argument, because globals are cleared at shutdown.


def _create_callback(method: Callable[[DelegateKernel], None]) -> Any:
    """Return a C callback that calls `method` of a node's kernel and reports any exception."""

    def call_method(context: int, node: int) -> int:
        delegate, kernel = _kernels[_read_pointer(node + _USER_DATA_OFFSET).value or 0]
        try:
            method(kernel)
        except BaseException as error:
            return delegate._report_error(context, error)
        return abi.OK

    return abi.Callback(call_method)


_PREPARE_DELEGATE = abi.Callback(_prepare_delegate)
_REGISTRATION = abi.Registration(
    abi.Init(_init_kernel),
    abi.Free(_free_kernel),
    _create_callback(DelegateKernel.prepare),
    _create_callback(DelegateKernel.invoke),
    builtin_code=abi.DELEGATE_OPERATOR,
    custom_name=b"hal",
    version=1,
)
# An interpreter may outlive this module and still call `_free_kernel`.
leak_object((_PREPARE_DELEGATE, _REGISTRATION))
