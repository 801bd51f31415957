"""Formats tables, byte sizes and JSON."""

from collections.abc import Iterable, Sequence

import pydantic_core


def format_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Format an aligned table, with control characters in its cells escaped."""
    from tabulate import tabulate  # slow to import, and a plain run prints nothing

    cells = [[escape_control_characters(str(cell)) for cell in row] for row in rows]
    return tabulate(cells, headers, disable_numparse=True)


def escape_control_characters(text: str) -> str:
    """Escape control characters, so that a model's names cannot send commands to a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def to_json(data: object, indent: int | None = None) -> bytes:
    """Serialize data or pydantic models as strict JSON, with NaN and infinities as strings."""
    return pydantic_core.to_json(data, indent=indent, inf_nan_mode="strings")


def format_byte_size(count: int | None) -> str:
    """Format a number of bytes, or return "?" for None."""
    from humanize import naturalsize

    return "?" if count is None else naturalsize(count)
