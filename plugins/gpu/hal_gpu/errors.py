"""The errors that only this backend raises."""

from hal import BackendError


class OutOfMemoryError(BackendError):
    """The GPU has too little free memory for a model or a tensor."""
