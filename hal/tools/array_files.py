"""Reads model inputs from .npy, .npz, .json and image files, and writes values to files."""

from __future__ import annotations

import json
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hal.arrays import convert_input
from hal.descriptors import Array, TensorDesc, get_integer_range, is_float
from hal.errors import InputError, OptionError, format_choices, format_names
from hal.storage.atomic_write import write_atomically
from hal.storage.output_paths import FileFormat, check_extension
from hal.text import to_json
from hal.tools.images import ImageOptions, read_image


def read_inputs(
    specs: Iterable[str], descs: Sequence[TensorDesc], image_options: ImageOptions | None = None
) -> dict[str, Any]:
    """Return the inputs in the files of `specs`, each of the form `NAME=FILE` or `FILE`.

    An .npz file or a JSON object names its own inputs. Any other unnamed file is the next input
    that has no value yet.
    """
    descs_by_name = {desc.name: desc for desc in descs}
    inputs: dict[str, Any] = {}
    named_paths = [_parse_spec(spec, descs_by_name) for spec in specs]
    for name, path in sorted(named_paths, key=lambda pair: pair[0] is None):
        desc = (
            descs_by_name[name] if name else next((d for d in descs if d.name not in inputs), None)
        )
        if desc is None:
            raise InputError(
                f"{path} is an extra input: the model takes {format_names(descs_by_name)}"
            )
        content = _read_file(path, desc, image_options)
        if isinstance(content, dict):
            content = _collect_sequences(content, descs)
        if isinstance(content, dict) and len(content) == 1 and (name or len(descs_by_name) == 1):
            content = next(iter(content.values()))  # np.savez(file, x) names it "arr_0".
        if not isinstance(content, dict):
            content = {desc.name: content}
        elif name and name in content:
            content = {name: content[name]}
        for key, value in content.items():
            if key not in descs_by_name:
                raise InputError(
                    f"{path} contains {key!r}, which is not an input; "
                    f"{format_choices(key, descs_by_name)}"
                )
            if key in inputs:
                raise InputError(f"input {key!r} is supplied twice, the second time by {path}")
            try:
                inputs[key] = convert_input(
                    _restore_dtype(value, descs_by_name[key]), descs_by_name[key]
                )
            except InputError as error:
                raise InputError(f"{path}: input {error}") from error
    return inputs


def _parse_spec(spec: str, descs_by_name: Mapping[str, TensorDesc]) -> tuple[str | None, Path]:
    """Split `NAME=FILE` by matching the input names, because both parts may contain "="."""
    for name in sorted(descs_by_name, key=len, reverse=True):
        if spec.startswith(f"{name}="):
            return name, Path(spec[len(name) + 1 :]).expanduser()
    name, separator, _ = spec.partition("=")
    if separator and not Path(spec).exists():
        raise InputError(f"the model has no input {name!r}; {format_choices(name, descs_by_name)}")
    return None, Path(spec).expanduser()


def _read_file(path: Path, desc: TensorDesc, image_options: ImageOptions | None) -> Any:
    """Return the file's array or dict of arrays. An image is converted to match `desc`."""
    try:
        if path.suffix.lower() == ".json":
            return json.loads(path.read_bytes(), object_pairs_hook=_reject_duplicate_keys)
        if path.suffix.lower() not in (".npy", ".npz"):
            return read_image(path, desc, image_options or ImageOptions())
        with path.open("rb") as file:
            content = np.load(file, allow_pickle=False)
            return content if isinstance(content, np.ndarray) else dict(content)
    except InputError:
        raise
    except json.JSONDecodeError as error:
        raise InputError(f"{path} is not valid JSON: {error}") from error
    except Exception as error:  # Each decoder raises its own types for a corrupt file.
        cause = getattr(error, "strerror", None) or str(error)
        if "allow_pickle" in cause:
            cause = (
                "it contains text or Python objects: save numeric arrays with np.save or np.savez"
            )
        raise InputError(f"cannot read {path}: {cause}") from error


def _collect_sequences(content: dict[str, Any], descs: Sequence[TensorDesc]) -> dict[str, Any]:
    """Collect the entries `x/0`, `x/1`, ... of each sequence input `x` into a list."""
    for name in (desc.name for desc in descs if desc.sequence and desc.name not in content):
        while (key := f"{name}/{len(content.get(name, ()))}") in content:
            content.setdefault(name, []).append(content.pop(key))
    return content


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    json_object = dict(pairs)
    if len(json_object) < len(pairs):
        raise ValueError(f"a key occurs twice among {format_names(key for key, _ in pairs)}")
    return json_object


def _restore_dtype(value: Any, desc: TensorDesc) -> Any:
    """Restore the element type of `desc` if the file format cannot represent it."""
    if isinstance(value, np.ndarray):
        is_raw = value.dtype.kind == "V" and desc.dtype is not None and desc.dtype.kind == "V"
        if is_raw and desc.dtype is not None and value.itemsize == desc.dtype.itemsize:
            return value.view(desc.dtype)  # .npy stores types such as bfloat16 as raw bytes.
    elif desc.dtype is not None and get_integer_range(desc.dtype) and not desc.quant:
        return _convert_integral_floats(value)
    return value


def _convert_integral_floats(value: Any) -> Any:
    """Convert floats such as 3.0 to int. JSON has one number type, and many writers emit these."""
    if isinstance(value, list):
        return list(map(_convert_integral_floats, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value


def flatten_values(values: dict[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Return a flat dict of arrays: item 0 of the sequence or map `y` becomes `y/0`."""
    arrays: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, list | dict):
            items = value if isinstance(value, dict) else dict(enumerate(value))
            arrays |= flatten_values(items, f"{prefix}{name}/")
        elif value is not None:
            arrays[f"{prefix}{name}"] = np.asarray(value)
    return arrays


def to_builtin_dtype(array: Array) -> Array:
    """Return the same values in a type that .npy can store without pickle."""
    if array.dtype.kind == "O":
        return array.astype(str)
    if array.dtype.isbuiltin != 1:
        return array.astype(np.float32 if is_float(array.dtype) else np.int8)
    return array


def get_array_format(path: Path) -> FileFormat:
    """Return the format in which `write_arrays` writes `path`."""
    extension = path.suffix.lower()
    is_selected = extension in (FileFormat.JSON, FileFormat.NPY)
    return FileFormat(extension) if is_selected else FileFormat.NPZ


def write_arrays(path: Path, values: dict[str, Any]) -> None:
    """Write inputs or outputs to an .npz file, or to .json or .npy by the extension."""
    arrays = {name: to_builtin_dtype(array) for name, array in flatten_values(values).items()}
    file_format = get_array_format(path)
    check_extension(path, file_format)
    if file_format is FileFormat.NPY and len(arrays) != 1:
        raise OptionError(f"{path} can store only one array, not {format_names(arrays)}: use .npz")
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        if file_format is FileFormat.JSON:
            file.write(to_json({name: array.tolist() for name, array in arrays.items()}))
        elif file_format is FileFormat.NPY:
            (array,) = arrays.values()
            np.save(file, array)
        else:  # np.savez takes names as keywords, so it cannot store a value named "file".
            with zipfile.ZipFile(file, "w") as archive:
                for name, array in arrays.items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        np.save(member, array)
