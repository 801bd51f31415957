"""Writes the model, inputs, expected outputs and report that reproduce a failure."""

import tempfile
from pathlib import Path

from hal.errors import OptionError, format_names
from hal.storage.atomic_write import write_atomically
from hal.storage.output_paths import check_outputs_distinct
from hal.text import to_json
from hal.tools.array_files import write_arrays
from hal.tools.verify.failure import Failure
from hal.tools.verify.report import Report

_FILE_NAMES = "model.onnx", "model.onnx.data", "inputs.npz", "expected.npz", "nnhal-report.json"


def list_reproducer_paths(directory: Path) -> list[Path]:
    """Return the files that a reproducer in `directory` may write."""
    return [directory / name for name in _FILE_NAMES]


def check_reproducer_directory(directory: Path) -> None:
    """Raise `OptionError` if a reproducer would replace anything except an earlier reproducer."""
    if directory.exists() and not directory.is_dir():
        raise OptionError(f"the output {directory} must be a directory")
    *data_paths, report_path = paths = list_reproducer_paths(directory)
    existing_names = [path.name for path in data_paths if path.exists()]
    if existing_names and not report_path.exists():
        raise OptionError(
            f"a reproducer would replace {format_names(existing_names)} in {directory}: "
            "choose another output directory"
        )
    check_outputs_distinct(paths)


def write_reproducer(failure: Failure, report: Report, directory: Path | None) -> Report:
    """Write to `directory` or a new temporary one, and return `report` with that path."""
    directory = directory or Path(tempfile.mkdtemp(prefix="nnhal-verify-"))
    directory.mkdir(parents=True, exist_ok=True)
    report = report.model_copy(update={"reproducer": directory})
    model_path, _, inputs_path, expected_path, report_path = list_reproducer_paths(directory)
    with write_atomically(report_path) as temporary_path:
        temporary_path.write_bytes(to_json(report, indent=2))
    failure.model.save(model_path)
    write_arrays(inputs_path, failure.inputs)
    write_arrays(expected_path, failure.expected)
    return report
