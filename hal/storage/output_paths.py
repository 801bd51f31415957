"""Validates output paths before anything is written: their extensions, and what they overwrite."""

import os
from collections.abc import Iterable, Sequence
from enum import StrEnum
from itertools import combinations
from pathlib import Path

from hal.errors import OptionError


class FileFormat(StrEnum):
    """A format that nnhal reads or writes. The value is its usual extension."""

    ONNX = ".onnx"
    TFLITE = ".tflite"
    COMPILED = ".hal"
    NPY = ".npy"
    NPZ = ".npz"
    JSON = ".json"
    HTML = ".html"


_EXTENSIONS_BY_FORMAT_NAME = {
    "ONNX": ".onnx .pb",
    "TFLite": ".tflite .lite .tfl .litert",
    "compiled model": ".hal",
    "NumPy array": ".npy",
    "NumPy archive": ".npz",
    "JSON": ".json",
    "HTML": ".html .htm",
    "ONNX text": ".onnxtxt .onnxtext .onnxjson .textproto .txtpb .prototxt .pbtxt",
    "ONNX Runtime": ".ort",
    "PyTorch": ".pt .pth .pt2 .ptl .pte .ckpt",
    "Keras or HDF5": ".keras .h5 .hdf5",
    "Core ML": ".mlmodel .mlpackage",
    "TensorRT": ".engine .trt",
    "safetensors": ".safetensors",
    "GGUF": ".gguf",
    "pickle": ".pkl .pickle",
    "table": ".csv .tsv .xlsx .parquet .mat",
    "text": ".txt .md .jsonl .toml .yaml .yml .xml .dot .py",
    "image": ".png .jpg .jpeg .gif .bmp .tif .tiff .webp .svg",
    "PDF": ".pdf",
    "audio": ".wav .flac .mp3",
    "tar or compressed": ".tar .tgz .gz .bz2 .xz .zst",
}
_FORMAT_NAMES = {
    extension: format_name
    for format_name, extensions in _EXTENSIONS_BY_FORMAT_NAME.items()
    for extension in extensions.split()
}


def resolve_path(path: Path) -> Path:
    """Return the file that writing to `path` replaces. It need not exist."""
    return Path(os.path.realpath(path))


def is_same_file(first_path: Path, second_path: Path) -> bool:
    """Return whether two paths name one file, through symbolic links, hard links or `..`."""
    first_path, second_path = resolve_path(first_path), resolve_path(second_path)
    try:
        return first_path.samefile(second_path)
    except OSError:
        return first_path == second_path


def check_extension(path: Path, file_format: FileFormat) -> None:
    """Raise `OptionError` if `path`, or the target of that link, has another format's extension.

    An extension that identifies no format, such as `.bin`, is accepted.
    """
    expected_name = _FORMAT_NAMES[file_format]
    # The target of /dev/stdout is a shell redirection, whose name is not our concern.
    for candidate in (path,) if path.is_relative_to("/dev") else (path, resolve_path(path)):
        actual_name = _FORMAT_NAMES.get(candidate.suffix.lower(), expected_name)
        if actual_name != expected_name:
            raise OptionError(
                f"cannot write {candidate}: the extension {candidate.suffix} is for {actual_name} "
                f"files, but the output is in {expected_name} format. Use {file_format}"
            )


def check_inputs_preserved(output_paths: Iterable[Path], input_paths: Iterable[Path]) -> None:
    """Raise `OptionError` if one of `output_paths` is a regular file among `input_paths`."""
    existing_paths = [path for path in output_paths if os.path.isfile(resolve_path(path))]
    for input_path in input_paths if existing_paths else ():
        for output_path in existing_paths:
            if is_same_file(output_path, input_path):
                raise OptionError(
                    f"the output {output_path} would replace the input file {input_path}: "
                    "choose another output path"
                )


def check_outputs_distinct(output_paths: Sequence[Path]) -> None:
    """Raise `OptionError` if two of `output_paths` are one file."""
    for first_path, second_path in combinations(output_paths, 2):
        if is_same_file(first_path, second_path):
            raise OptionError(
                f"the outputs {first_path} and {second_path} cannot both be written: "
                "they are the same file"
            )
