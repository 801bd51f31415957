"""The interface of graph passes: onnx_ir's `PassBase`, so that its passes and ours compose."""

from collections.abc import Callable, Iterable

import onnx_ir as ir

PassFunction = Callable[[ir.Model], bool | None]


class _FunctionPass(ir.passes.InPlacePass):
    def __init__(self, function: PassFunction) -> None:
        self._function = function
        self.__doc__ = function.__doc__

    def __repr__(self) -> str:
        return self._function.__name__

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        modified = self._function(model)
        return ir.passes.PassResult(model, modified is None or modified)


def graph_pass(function: PassFunction) -> ir.passes.InPlacePass:
    """Create a pass from a function that modifies a model in place.

    The function returns whether it modified the model. None counts as modified.
    """
    return _FunctionPass(function)


def run_passes(model: ir.Model, passes: Iterable[ir.passes.InPlacePass]) -> bool:
    """Apply `passes` to `model` in order, and return whether any of them modified it.

    Unlike `onnx_ir.passes.Sequential`, this propagates an exception with its type and message.
    """
    results = [current_pass(model) for current_pass in passes]
    return any(result.modified for result in results)
