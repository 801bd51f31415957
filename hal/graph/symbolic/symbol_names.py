"""Names the symbols of a graph."""

import re
from itertools import count

import onnx_ir as ir

from hal.graph.traversal import get_name
from hal.ops.sizes import Size, create_symbol, is_symbol_name


class SymbolNamer:
    """Creates a valid and unique symbol for each dimension name, and for each unnamed axis."""

    def __init__(self) -> None:
        self.sources: list[tuple[str, str, int]] = []
        self._symbols: dict[object, str] = {}

    def bind_axis(self, value: ir.Value, axis: int, name: object = None) -> Size:
        """Return the symbol of the dimension `name`, and record `axis` of `value` as its source."""
        key = name or (value.name, axis)
        if key not in self._symbols:
            stem = re.sub(r"\W+", "_", str(name or f"{value.name}_{axis}"), flags=re.ASCII)[-40:]
            stem = stem if is_symbol_name(stem) else f"_{stem}"
            candidates = (f"{stem}_{index}" if index else stem for index in count())
            self._symbols[key] = next(c for c in candidates if c not in self._symbols.values())
        self.sources.append((self._symbols[key], get_name(value), axis))
        return create_symbol(self._symbols[key])
