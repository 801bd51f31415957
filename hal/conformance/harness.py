"""The part of the kit that runs in the worker process, with the driver."""

from __future__ import annotations

import copy
import gc
import re
import sys
import threading
import warnings
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import hal
from hal.conformance.case import Feed, RunOutputs
from hal.conformance.leaks import check_no_leak, iter_within_budget
from hal.conformance.ownership import check_identical, check_no_aliasing
from hal.conformance.report import BackendInfo
from hal.errors import BackendError, HalError, HalWarning, ModelError, UnsupportedError
from hal.plugin.executor import Executor
from hal.registry.hints import validate_hints

_THREAD_COUNT = 4
_MAX_RUNS_PER_THREAD = 50


class BackendHarness:
    """Compiles and runs models on one backend, with no fallback.

    Methods raise `UnsupportedError` for a decline, and any other exception for a failure.
    """

    def __init__(self, backend_name: str, hints: Mapping[str, Any]) -> None:
        Executor.trusted = True  # The core's defensive copies would mask ownership bugs.
        self._backend = hal.get_backend(backend_name)
        name = self._backend.name
        self._options = {"backends": [name], "cache": False, "hints": {name: dict(hints)}}
        validate_hints({name: hints})
        if self._backend.status == "offline":
            raise hal.OptionError(f"{name!r} is offline: {self._backend.offline_reason}")

    def get_backend_info(self) -> BackendInfo:
        """Return the identity of the backend under test."""
        backend, plugin = self._backend, self._backend.plugin
        return BackendInfo(
            backend=backend.name,
            plugin=plugin.name,
            plugin_version=plugin.version,
            device=backend.device,
        )

    def check_supported(self, model: onnx.ModelProto, feeds: Sequence[Feed]) -> None:
        """Plan `model` without compiling it, for each feed's shapes if they must be static."""
        loaded = _load_model(model)
        names = [d.name for d in loaded.inputs if d.static_shape is None and not d.sequence]
        dynamic_names = [] if self._backend.device.capabilities.dynamic_shapes else names
        for feed in feeds if dynamic_names else feeds[:1]:
            shapes = {name: feed[name].shape for name in dynamic_names if feed[name] is not None}
            _check_plan(hal.explain(loaded, shapes=shapes, **self._options))

    def run(self, model: onnx.ModelProto, feeds: Sequence[Feed], options: Any = None) -> RunOutputs:
        """Run each feed, at least two runs in all, and check the ownership of all arrays."""
        with self._compile_model(model, feeds, **(options or {})) as compiled:
            feed_copies = copy.deepcopy([*feeds, feeds[0]][: max(len(feeds), 2)])
            runs, snapshots = [], []
            for feed, original_feed in zip(feed_copies, cycle(feeds)):
                runs.append(list(compiled.run(feed).values()))
                snapshots.append(copy.deepcopy(runs[-1]))
                check_identical("a run changed its input", feed, original_feed)
            _check_plan(compiled.plan)
        check_no_aliasing(feed_copies, runs)
        check_identical("a later run, or close, changed the outputs of run", runs, snapshots)
        return snapshots[: len(feeds)]

    def run_bound(
        self, model: onnx.ModelProto, feeds: Sequence[Feed], on_device: bool
    ) -> RunOutputs:
        """Run each feed through one `bind`, on the backend's tensors or on numpy arrays."""
        with self._compile_model(model, feeds) as compiled, ExitStack() as stack:

            def create_buffer(array: Any) -> Any:
                if not on_device:
                    return np.zeros_like(array)
                desc = hal.TensorDesc(dtype=array.dtype, shape=array.shape)
                return stack.enter_context(self._backend.create_tensor(desc))

            inputs = {name: create_buffer(x) for name, x in feeds[0].items()}
            outputs = {name: create_buffer(y) for name, y in compiled.run(feeds[0]).items()}
            call, runs = compiled.bind(inputs, outputs), []
            for feed in feeds:
                for name, x in feed.items():
                    inputs[name].write(x) if on_device else np.copyto(inputs[name], x)
                call()
                runs.append([np.array(y) for y in outputs.values()])
                input_arrays = {name: np.asarray(x) for name, x in inputs.items()}
                check_identical("a bound run changed its input", input_arrays, feed)
        return runs

    def check_tensors(self, arrays: Sequence[Any]) -> None:
        """Check that tensors start at zero, copy on `write` and `numpy`, and share no memory."""
        create_tensor = self._backend.create_tensor
        for array in (*arrays, *arrays):  # The second pass may reuse the first one's memory.
            desc = hal.TensorDesc(dtype=array.dtype, shape=array.shape)
            with create_tensor(desc) as written_tensor, create_tensor(desc) as new_tensor:
                source = array.copy()
                written_tensor.write(source)
                source[...] = 0
                written_tensor.numpy()[...] = 0
                actual = {"written": written_tensor.numpy(), "new": new_tensor.numpy()}
                expected = {"written": array, "new": np.zeros_like(array)}
                check_identical(f"a {desc} tensor has the wrong content:", actual, expected)

    def run_concurrently(self, model: onnx.ModelProto, feeds: Sequence[Feed]) -> list[RunOutputs]:
        """Run two compiled copies of `model` from several threads.

        Each distinct result of each feed occurs in at least one item of the returned list.
        """
        distinct_outputs: list[dict[bytes, list[Any]]] = [{} for _ in feeds]
        barrier = threading.Barrier(_THREAD_COUNT)

        def run_feeds(compiled: hal.CompiledModel, thread_index: int) -> None:
            barrier.wait()
            for iteration in iter_within_budget(_MAX_RUNS_PER_THREAD):
                index = (thread_index + iteration) % len(feeds)
                outputs = list(compiled.run(feeds[index]).values())
                distinct_outputs[index].setdefault(b"".join(y.tobytes() for y in outputs), outputs)

        switch_interval = sys.getswitchinterval()
        with (
            self._compile_model(model, feeds) as shared_model,
            self._compile_model(model, feeds) as exclusive_model,
        ):
            models = [exclusive_model, *[shared_model] * (_THREAD_COUNT - 1)]
            sys.setswitchinterval(1e-5)
            try:
                with ThreadPoolExecutor(_THREAD_COUNT) as pool:
                    list(pool.map(run_feeds, models, range(_THREAD_COUNT)))
            finally:
                sys.setswitchinterval(switch_interval)
        results_by_feed = [list(outputs.values()) for outputs in distinct_outputs]
        return [
            [results[index % len(results)] for results in results_by_feed]
            for index in range(max(map(len, results_by_feed)))
        ]

    def run_after_close(self, model: onnx.ModelProto, feeds: Sequence[Feed]) -> RunOutputs:
        """Close one compiled copy of `model`, and then run another."""
        with self._compile_model(model, feeds) as open_model:
            with self._compile_model(model, feeds) as closed_model:
                closed_model.run(feeds[0])
            closed_model.close()
            try:
                closed_model.run(feeds[0])
            except HalError:
                del closed_model
                gc.collect()
                return [list(open_model.run(feed).values()) for feed in feeds]
        raise BackendError("a closed model still runs")

    def save_model(self, model: onnx.ModelProto, feeds: Sequence[Feed], path: Path) -> None:
        """Compile `model` for the shapes of all `feeds`, and save it to `path`."""
        with self._compile_model(model, feeds) as compiled:
            for feed in feeds:
                compiled.run(feed)
            compiled.save(path)

    def run_saved_model(self, path: Path, feeds: Sequence[Feed]) -> RunOutputs:
        """Load and run a saved model. The core's warning about recompiling it is a failure."""
        with warnings.catch_warnings(action="error", category=HalWarning):
            try:
                with hal.load_compiled(path, cache=False) as compiled:
                    return [list(compiled.run(feed).values()) for feed in feeds]
            except HalWarning as warning:
                raise BackendError(str(warning).removeprefix(f"{path}: ")) from None

    def check_run_leaks(self, model: onnx.ModelProto, feeds: Sequence[Feed]) -> None:
        """Check that repeated runs leak no resource."""
        with self._compile_model(model, feeds) as compiled:
            check_no_leak("run", lambda: compiled.run(feeds[0]), 200, 128 << 10)

    def check_model_leaks(self, model: onnx.ModelProto, feeds: Sequence[Feed]) -> None:
        """Check that closed models leak no resource."""
        description = "model that is compiled, run and closed"
        check_no_leak(description, lambda: self.run(model, feeds), 10, 512 << 10)

    @contextmanager
    def _compile_model(
        self, model: onnx.ModelProto, feeds: Sequence[Feed], **options: Any
    ) -> Iterator[hal.CompiledModel]:
        loaded = _load_model(model)
        try:
            compiled = hal.compile(loaded, **self._options, **options)
        except UnsupportedError as error:
            # Parse the reasons, because planning again would double the cost of a decline.
            pattern = rf"^  {re.escape(self._backend.name)}: (.*): "
            reasons = re.findall(pattern, str(error), re.MULTILINE) or [str(error)]
            raise _create_decline_error(reasons) from None
        try:
            with compiled:
                yield compiled
        except UnsupportedError as error:  # A static-shape backend compiles during the run.
            self.check_supported(model, feeds)
            if any(0 in getattr(value, "shape", ()) for feed in feeds for value in feed.values()):
                raise  # A dynamic size of 0 cannot be declined before the run.
            raise BackendError(
                f"the backend accepted the model, and then raised: {error}"
            ) from error


def _load_model(model: onnx.ModelProto) -> hal.Model:
    try:
        return hal.load(model, cache=False)
    except ModelError as error:
        raise UnsupportedError(f"the core cannot load the model: {error}") from None


def _create_decline_error(reasons: list[str]) -> HalError:
    """Return an `UnsupportedError`, or a `BackendError` if one of `reasons` is an exception.

    The core reports an exception in `supported` as a decline. The kit makes it a failure.
    """
    exceptions = [reason for reason in reasons if reason.startswith("its supported() raised")]
    return BackendError(exceptions[0]) if exceptions else UnsupportedError(reasons[0])


def _check_plan(plan: hal.Plan) -> None:
    if plan.unsupported:
        raise _create_decline_error([declined.reason for declined in plan.declined])
    if not plan.partitions:
        raise UnsupportedError("the core constant-folds the whole model")
