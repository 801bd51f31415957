"""Writes self-contained HTML pages from the Jinja templates that ship in the package."""

from pathlib import Path
from typing import Any

import jinja2

from hal import text
from hal.storage.atomic_write import write_atomically
from hal.storage.output_paths import FileFormat, check_extension


def write_page(path: Path, template_name: str, **variables: Any) -> None:
    """Render a template that extends "tools/templates/page.html", and write it to `path`.

    `template_name` is relative to the `hal` package. Every variable is HTML-escaped.
    """
    check_extension(Path(path), FileFormat.HTML)
    loader = jinja2.PackageLoader("hal", ".")
    environment = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    environment.filters["size"] = text.format_byte_size
    page = environment.get_template(template_name).render(variables)
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(page, encoding="utf-8")
