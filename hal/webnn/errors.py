"""The exceptions that the WebNN specification defines."""

from hal.errors import HalError, InputError


class ValidationError(HalError, TypeError):
    """The specification's TypeError: an argument of the call is invalid."""


class DataError(ValidationError, InputError):
    """An array does not match the type or shape of its input, output or tensor."""


class InvalidStateError(HalError):
    """The builder has already built its graph, or the graph or the context is destroyed."""


class ErrorPrefix:
    """A context manager that prefixes WebNN errors with `prefix`, the name of the API call.

    It also converts an `InputError` to a `DataError`. This is a class because the overhead of
    `contextlib.contextmanager` exceeds the run time of a small graph.
    """

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix

    def __enter__(self) -> None:
        pass

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            return
        if isinstance(error, ValidationError | InvalidStateError):
            error.args = (f"{self._prefix}: {error}",)
        elif isinstance(error, InputError):
            raise DataError(f"{self._prefix}: {error}") from error
