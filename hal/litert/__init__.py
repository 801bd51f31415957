"""A LiteRT delegate that runs the supported nodes of a model on hal's backends."""

from hal.litert.delegate import Delegate
from hal.litert.kernel import DelegatePartition

__all__ = ["Delegate", "DelegatePartition"]
