"""The serialized result of symbolic shape inference. It is part of the saved format."""

from hal.descriptors import FrozenModel, TensorDesc
from hal.errors import UnsupportedError


class GuardViolationError(UnsupportedError):
    """A program with symbolic shapes cannot run these sizes. A static program can."""


class FoldedValue(FrozenModel, defer_build=True):
    """Shape arithmetic that the core computes, for the app or a backend without symbolic shapes."""

    desc: TensorDesc
    elements: tuple[str, ...]
    """Serialized sizes, in row-major order."""


class SymbolTable(FrozenModel, defer_build=True):
    """How a run finds the values of the symbols, and what the compiled code assumes of them."""

    sources: tuple[tuple[str, str, int], ...]
    """(symbol, value name, axis). The value is an input of the model or a partition's output."""
    guards: tuple[str, ...]
    """Serialized sizes that must not be negative."""
    folded_values: tuple[FoldedValue, ...]
