"""`hal.compile`, and the compiled model that applications run."""

from __future__ import annotations

import os
from collections.abc import Callable, Coroutine, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from hal.compilation.request import CompileRequest
from hal.descriptors import TensorDesc
from hal.formats.loading import ModelInput, load
from hal.graph.model import Model
from hal.options import Options, Priority
from hal.planning.plan import Plan
from hal.runtime.binding import bind_buffers
from hal.runtime.model_runner import ModelRunner
from hal.runtime.stream import Stream

if TYPE_CHECKING:
    from hal.runtime.profiling import Profile
    from hal.runtime.scheduling.request import Request


def compile(model: ModelInput, **options: Any) -> CompiledModel:
    """Assign a model's nodes to backends, and compile it. `model` is anything that `load` accepts.

    `options` are the fields of `hal.Options`, and an unknown one raises `OptionError`. Raises
    `UnsupportedError`, with the nodes and the reasons, if the allowed backends cannot run it.
    """
    parsed = Options.parse(options)
    # No frame may hold the loaded model, or its weights could not be freed after compilation.
    return CompiledModel(CompileRequest.create(load(model, cache=parsed.cache), parsed))


class CompiledModel:
    """A model that is ready to run. It is safe to share between threads, to pickle and to fork."""

    def __init__(self, request: CompileRequest) -> None:
        self._runner = ModelRunner(request)
        self.inputs: list[TensorDesc] = self._runner.inputs
        """The inputs of `run`, with the sizes and ranges that the `shapes` option sets."""
        self.outputs: list[TensorDesc] = self._runner.outputs
        """The outputs of `run`, in order, with the sizes that follow from the `shapes` option."""

    @property
    def plan(self) -> Plan:
        """Where each node runs and why, for the latest input shapes."""
        return self._runner.supervisor.get_plan()

    def run(
        self,
        inputs: Any = None,
        outputs: Sequence[str] | None = None,
        hints: Mapping[str, Any] | None = None,
        timeout: float | None = None,
    ) -> dict[str, Any]:
        """Run on a dict of inputs (a single input needs no name), and return a dict of new arrays.

        `outputs` selects outputs by name. The model's variables, if any, start at zero. With a
        `timeout` in seconds, the run goes through the device's queue, as with `submit`.
        """
        runner = self._runner
        if outputs is None and hints is None and timeout is None and not runner.has_state:
            results = runner.supervisor.run(runner.input_validator.validate(inputs))
            named_results = {}
            for name, index in runner.engine_output_indices.items():  # faster than dict(zip())
                named_results[name] = results[index]
            return named_results
        values = runner.prepare_inputs(inputs)
        return runner.run(values, runner.select_outputs(outputs), hints, timeout)

    def submit(
        self,
        inputs: Any = None,
        outputs: Sequence[str] | None = None,
        hints: Mapping[str, Any] | None = None,
        timeout: float | None = None,
        *,
        priority: Priority | None = None,
    ) -> Request:
        """Add a run to the device's queue, and return a `concurrent.futures.Future` of its outputs.

        `inputs` are validated and copied now, and the call blocks while the queue is full.
        `timeout` covers waiting and running, and raises `DeadlineError`. `priority` overrides the
        model's.
        """
        request = self._runner.create_request(inputs, outputs, hints, timeout, priority)
        return self._runner.submitter.submit(request)

    def run_async(
        self,
        inputs: Any = None,
        outputs: Sequence[str] | None = None,
        hints: Mapping[str, Any] | None = None,
        timeout: float | None = None,
        *,
        priority: Priority | None = None,
    ) -> Coroutine[Any, Any, dict[str, Any]]:
        """Like `submit`, for asyncio: validate and copy `inputs` now, and return a coroutine.

        The run and its `timeout` start when the coroutine does. Cancelling the task stops the run.
        """
        request = self._runner.create_request(inputs, outputs, hints, timeout, priority)
        return self._runner.submitter.run_async(request)

    def bind(
        self, inputs: Any, outputs: Any, hints: Mapping[str, Any] | None = None
    ) -> Callable[[], None]:
        """Validate dicts of arrays or `Tensor`s once, and return a function that runs on them.

        Each call reads the current content of `inputs`, and writes into `outputs`.
        """
        return bind_buffers(self._runner, inputs, outputs, hints)

    def stream(self, feedback: Mapping[str, str] | None = None) -> Stream:
        """Return a `Stream` whose state is the model's variables and `feedback`.

        `feedback` maps an output's name to the input that receives it in the next run.
        """
        return Stream(self._runner, feedback or {})

    def profile(self, inputs: Any = None, *, runs: int = 5) -> Profile:
        """Time each partition, transfer and node: the median of `runs`, after one warm-up run."""
        runner = self._runner
        return runner.supervisor.call(runner.engine.profile, runner.prepare_inputs(inputs), runs)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the graph, plan and artifacts to one file, for `hal.load_compiled`."""
        self._runner.supervisor.call(self._runner.engine.save, Path(path))

    def close(self, *, cancel: bool = False) -> None:
        """Finish the submitted requests, or `cancel` them, and free the executors.

        It may be called twice. A `with` block that ends in an exception cancels.
        """
        self._runner.close(cancel=cancel)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exception_type: object, *exception: object) -> None:
        self.close(cancel=exception_type is not None)

    def __reduce__(self) -> tuple[Callable[..., CompiledModel], tuple[Model, Options]]:
        request = self._runner.engine.request
        return _unpickle_compiled_model, (request.model, request.options)

    def __repr__(self) -> str:
        return f"<CompiledModel of {self._runner.engine.request.model!r}>"


def get_runner(compiled: CompiledModel) -> ModelRunner:
    """Return the implementation of `compiled`, for this package's tools and tests."""
    return compiled._runner


def _unpickle_compiled_model(model: Model, options: Options) -> CompiledModel:
    return CompiledModel(CompileRequest.create(model, options))
