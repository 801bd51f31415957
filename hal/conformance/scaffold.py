"""Writes a new plugin from the templates."""

import re
from pathlib import Path

import jinja2

from hal.errors import OptionError

_NAME_PATTERN = re.compile(r"[A-Za-z][A-Za-z0-9]*([_-][A-Za-z0-9]+)*")
_RESERVED_NAMES = ("cpu", "gpu", "npu_sim", "providers", "pytest", "reference")
"""nnhal's own backends, and modules that begin with hal_."""


def write_plugin(directory: Path) -> list[Path]:
    """Write a plugin package whose backend is named after `directory`, and return its files."""
    name = directory.name
    if not _NAME_PATTERN.fullmatch(name):
        raise OptionError(
            f"{name!r} is not a valid plugin name: start with a letter, and use letters and "
            "digits with single - or _ between them"
        )
    identifier = name.lower().replace("-", "_")
    if identifier in _RESERVED_NAMES:
        raise OptionError(f"the name {identifier!r} is reserved by nnhal: choose another")
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise OptionError(f"{directory} already exists: choose another name, or move it")
    variables = {
        "name": name,
        "module": f"hal_{identifier}",
        "distribution": f"nnhal-{identifier.replace('_', '-')}",
        "title": identifier.title().replace("_", ""),
    }
    paths = {
        "plugin.py": directory / f"hal_{identifier}" / "__init__.py",
        "test_conformance.py": directory / "tests" / "test_conformance.py",
        "pyproject.toml": directory / "pyproject.toml",
        "README.md": directory / "README.md",
    }
    loader = jinja2.PackageLoader("hal.conformance", "templates/plugin")
    environment = jinja2.Environment(loader=loader, keep_trailing_newline=True)
    for template, path in paths.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        text = environment.get_template(f"{template}.jinja").render(variables)
        path.write_text(text, encoding="utf-8")
    return list(paths.values())
