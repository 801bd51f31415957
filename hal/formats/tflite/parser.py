"""Parses a TFLite flatbuffer into `records`, validating every offset and length."""

from __future__ import annotations

import re
import struct
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import numpy as np
import onnx_ir as ir
import tflite
from flatbuffers.table import Table

from hal.descriptors import Array, to_dtype
from hal.errors import ModelError
from hal.formats.external_data import ReadFile, read_external_bytes
from hal.formats.tflite.budget import Budget
from hal.formats.tflite.records import (
    BlockQuantization,
    ModelFile,
    Operator,
    OperatorOptions,
    Quantization,
    Signature,
    Sparsity,
    Subgraph,
    TensorInfo,
)


def _get_enum_names(enum: type) -> dict[int, str]:
    return {value: name for name, value in vars(enum).items() if not name.startswith("_")}


_OPERATOR_NAMES = _get_enum_names(tflite.BuiltinOperator)
_OPTIONS_NAMES = _get_enum_names(tflite.BuiltinOptions)
_OPTIONS2_NAMES = _get_enum_names(tflite.BuiltinOptions2)
_TYPE_NAMES = _get_enum_names(tflite.TensorType)
# These types are newer than the schema package.
_TYPE_NAMES |= {19: "INT2", 20: "UINT4", 21: "FLOAT8_E4M3FN", 22: "FLOAT8_E5M2"}
_INDEX_VECTOR_CLASSES = {1: tflite.Int32Vector, 2: tflite.Uint16Vector, 3: tflite.Uint8Vector}
_BLOCKWISE_DETAILS_TYPE = 2
_MAX_RANK = 32
_MAX_CUSTOM_CODE_LENGTH = 256
_MAX_METADATA_BYTES = 256
_OFFSET_BYTES = 4
"""The size of the offset to a table, which is the minimum that a table adds to a file."""

_get_dtype = cache(to_dtype)


def parse_model(data: bytes, name: str, read_file: ReadFile | None = None) -> ModelFile:
    """Parse `data` in time and memory linear in its size, or raise a `ModelError` with `name`."""
    if data[4:8] != b"TFL3":
        raise ModelError(f"{name} is not a TFLite model")
    try:
        return _Parser(data, name, read_file).parse_file()
    except (struct.error, TypeError, OverflowError) as error:
        raise ModelError(f"{name} is truncated or corrupt: an offset is out of bounds") from error
    except ValueError as error:
        raise ModelError(f"{name} is truncated or corrupt: {error}") from error


class _Parser:
    def __init__(self, data: bytes, name: str, read_file: ReadFile | None) -> None:
        self.data, self.name, self.read_file = data, name, read_file
        # Many offsets can point to one table, so the bytes read are limited by the file size.
        self.budget = Budget(2 * len(data), "its tables overlap")
        self.model = model = tflite.Model.GetRootAs(data)
        self.buffers = list(map(self._parse_buffer, self._iterate_tables(model, "Buffers")))
        self.opcodes = list(map(self._parse_opcode, self._iterate_tables(model, "OperatorCodes")))
        self.external_groups = self._read_tables(model._tab, 8)
        self.external_buffers = {
            _read_scalar(table, 0, "<I"): table for table in self._read_tables(model._tab, 9)
        }
        self.external_sizes: dict[str, int] = {}
        """The end offset of the data read from each external file."""

    def parse_file(self) -> ModelFile:
        model = self.model
        if model.Version() != 3:
            raise ValueError(f"its schema version is {model.Version()}, expected 3")
        subgraphs = list(map(self._parse_subgraph, self._iterate_tables(model, "Subgraphs")))
        if not subgraphs:
            raise ValueError("it has no subgraph")
        file = ModelFile(self.name, len(self.data) + sum(self.external_sizes.values()), subgraphs)
        for table in self._iterate_tables(model, "SignatureDefs"):
            tensors = _get_item(subgraphs, table.SubgraphIndex(), "subgraph").tensors
            inputs = self._parse_tensor_map(table, "Inputs", tensors)
            outputs = self._parse_tensor_map(table, "Outputs", tensors)
            key = self._decode_string(table.SignatureKey())
            file.signatures[key] = Signature(table.SubgraphIndex(), inputs, outputs)
        for table in self._iterate_tables(model, "Metadata"):
            key = self._decode_string(table.Name())
            content = _get_item(self.buffers, table.Buffer(), "buffer")
            text = bytes(content[:_MAX_METADATA_BYTES]).rstrip(b"\0").decode(errors="replace")
            if len(content) <= _MAX_METADATA_BYTES and text.isascii() and text.isprintable():
                file.metadata[key] = text
        if description := self._decode_string(model.Description()):
            file.metadata["description"] = description
        return file

    def _iterate_tables(self, table: Any, field: str) -> Iterator[Any]:
        count = getattr(table, f"{field}Length")()
        if count * _OFFSET_BYTES > len(self.data):
            raise struct.error
        self.budget.consume(count * _OFFSET_BYTES)
        return map(getattr(table, field), range(count))

    def _read_tables(self, table: Table, slot: int) -> list[Table]:
        """Read a vector of tables that the schema package has no accessor for."""
        if not (offset := table.Offset(4 + 2 * slot)):
            return []
        start, byte_count = table.Vector(offset), table.VectorLen(offset) * _OFFSET_BYTES
        self.budget.consume(byte_count)
        positions = range(start, start + byte_count, _OFFSET_BYTES)
        return [Table(table.Bytes, table.Indirect(position)) for position in positions]

    def _read_string(self, table: Table, slot: int) -> str:
        return self._decode_string(_read_vector(table, slot, "u1").tobytes())

    def _read_external_buffer(self, buffer_id: int, tensor_name: str) -> Array:
        """Read an `ExternalBuffer`: a byte range of the file that its group's name identifies."""
        if (table := self.external_buffers.get(buffer_id)) is None:
            raise ValueError(f"tensor {tensor_name!r} has the unknown external buffer {buffer_id}")
        group_index = _read_scalar(table, 1, "<I")
        group = _get_item(self.external_groups, group_index, "external buffer group")
        location, packing = self._read_string(group, 0), self._read_string(table, 4)
        if packing not in ("", "unpacked"):
            raise ModelError(
                f"{self.name} stores tensor {tensor_name!r} in {location!r} with the packing "
                f"{packing!r}, but only 'unpacked' is supported"
            )
        offset, length = _read_scalar(table, 2, "<Q"), _read_scalar(table, 3, "<Q")
        tensor = ir.ExternalTensor(
            location, offset, length, ir.DataType.UINT8, shape=ir.Shape([length]), name=tensor_name
        )
        data = read_external_bytes(tensor, self.name, self.read_file)
        if length:  # An empty range does not prove that the file reaches `offset`.
            previous_end = self.external_sizes.get(location, 0)
            self.external_sizes[location] = max(previous_end, offset + length)
        return data

    def _read_ints(self, table: Any, field: str) -> tuple[int, ...]:
        array = _view_vector(table, field)
        self.budget.consume(array.nbytes)
        return tuple(array.tolist())

    def _decode_string(self, encoded: bytes | None) -> str:
        self.budget.consume(len(encoded or b""))
        return (encoded or b"").decode(errors="replace").replace("\0", "")

    def _view_appended_bytes(self, offset: int, size: int) -> Array:
        """Return bytes after the flatbuffer, where models above its 2 GB limit store their data."""
        if offset + size > len(self.data):
            raise struct.error
        return np.frombuffer(self.data, np.uint8, size, offset)

    def _parse_buffer(self, table: Any) -> Array:
        if table.Offset() > 1:
            return self._view_appended_bytes(table.Offset(), table.Size())
        return _view_vector(table, "Data")

    def _parse_opcode(self, table: Any) -> tuple[int, str]:
        # The package's `BuiltinCode` returns the deprecated field whenever the new one is small.
        code = max(_read_scalar(table._tab, 3, "<i"), table.DeprecatedBuiltinCode())
        if code == tflite.BuiltinOperator.CUSTOM:
            custom_code = self._decode_string(table.CustomCode())
            return code, custom_code[:_MAX_CUSTOM_CODE_LENGTH] or "CUSTOM"
        return code, _OPERATOR_NAMES.get(code, f"BUILTIN_{code}")

    def _parse_tensor_map(
        self, table: Any, field: str, tensors: list[TensorInfo]
    ) -> dict[str, int]:
        entries = self._iterate_tables(table, field)
        indices = {self._decode_string(entry.Name()): entry.TensorIndex() for entry in entries}
        for index in indices.values():
            _get_item(tensors, index, "tensor")
        return indices

    def _parse_subgraph(self, table: Any) -> Subgraph:
        blockwise: list[tuple[TensorInfo, Any]] = []
        tensors = [self._parse_tensor(t, blockwise) for t in self._iterate_tables(table, "Tensors")]
        for tensor, details in blockwise:
            scales, zero_points, size = (_read_scalar(details, slot, "<i") for slot in range(3))
            block_shape = _read_vector(details, 3, "<i4")[: _MAX_RANK + 1].tolist()
            tensor.block_quant = BlockQuantization(
                _get_item(tensors, scales, "tensor"),
                _get_item(tensors, zero_points, "tensor") if zero_points >= 0 else None,
                tuple(block_shape or [*[1] * (len(tensor.shape) - 1), size]),
            )
        operators = list(map(self._parse_operator, self._iterate_tables(table, "Operators")))
        inputs, outputs = self._read_ints(table, "Inputs"), self._read_ints(table, "Outputs")
        operands = [index for op in operators for index in (*op.inputs, *op.outputs) if index != -1]
        for index in (*inputs, *outputs, *operands):
            _get_item(tensors, index, "tensor")
        return Subgraph(self._decode_string(table.Name()), tensors, operators, inputs, outputs)

    def _parse_tensor(self, table: Any, blockwise: list[tuple[TensorInfo, Any]]) -> TensorInfo:
        """Parse a tensor. Blockwise details refer to other tensors, so they go to `blockwise`."""
        name = self._decode_string(table.Name())
        type_name = _TYPE_NAMES.get(table.Type(), "").lower()
        shape, signature = self._read_ints(table, "Shape"), self._read_ints(table, "ShapeSignature")
        if not type_name:
            raise ValueError(f"tensor {name!r} has the unknown type {table.Type()}")
        if len(shape) > _MAX_RANK or min(shape, default=0) < -1:
            raise ValueError(f"tensor {name!r} has a negative size or a rank above {_MAX_RANK}")
        signature = signature if len(signature) == len(shape) else shape
        tensor = TensorInfo(
            name,
            None if type_name in ("resource", "variant") else _get_dtype(type_name),
            shape,
            tuple(size if size >= 0 else None for size in signature),
            _get_item(self.buffers, table.Buffer(), "buffer") if table.Buffer() else None,
            bool(table.IsVariable()),
        )
        if external_buffer_id := _read_scalar(table._tab, 10, "<I"):
            tensor.data = self._read_external_buffer(external_buffer_id, name)
        if tensor.data is not None and not tensor.data.size:
            tensor.data = None
        if (quant := table.Quantization()) is not None:
            if not quant.DetailsType() or quant.Details() is None:
                tensor.quant = _parse_quantization(quant, tensor) if "int" in type_name else None
            elif quant.DetailsType() == _BLOCKWISE_DETAILS_TYPE and tensor.data is not None:
                blockwise.append((tensor, quant.Details()))
            else:
                tensor.has_unsupported_quant = True
        if (sparsity := table.Sparsity()) is not None:
            levels = list(map(_parse_sparse_level, self._iterate_tables(sparsity, "DimMetadata")))
            order = self._read_ints(sparsity, "TraversalOrder")
            tensor.sparsity = Sparsity(order, self._read_ints(sparsity, "BlockMap"), levels)
        return tensor

    def _parse_operator(self, table: Any) -> Operator:
        code, op_type = _get_item(self.opcodes, table.OpcodeIndex(), "operator code")
        options = OperatorOptions()
        for names, tag, union in (
            (_OPTIONS_NAMES, table.BuiltinOptionsType(), table.BuiltinOptions()),
            (_OPTIONS2_NAMES, table.BuiltinOptions2Type(), table.BuiltinOptions2()),
        ):
            if tag and tag in names and union is not None:
                options |= self._parse_options(_cast_union(getattr(tflite, names[tag]), union))
                if names[tag] == "FullyConnectedOptions" and _read_vector(union, 5, "u1").size:
                    options["quant_spec"] = True
        if (offset := table.LargeCustomOptionsOffset()) > 1:
            custom_options = self._view_appended_bytes(offset, table.LargeCustomOptionsSize())
        else:
            custom_options = _view_vector(table, "CustomOptions")
        self.budget.consume(custom_options.size)
        inputs, outputs = self._read_ints(table, "Inputs"), self._read_ints(table, "Outputs")
        return Operator(op_type, code, inputs, outputs, options, custom_options.tobytes())

    def _parse_options(self, table: Any) -> dict[str, Any]:
        options: dict[str, Any] = {}
        for key, accessor, is_vector in _list_fields(table.__class__):
            value = self._read_ints(table, accessor) if is_vector else getattr(table, accessor)()
            options[key] = self._decode_string(value) if isinstance(value, bytes) else value
        return options


def _parse_quantization(table: Any, tensor: TensorInfo) -> Quantization | None:
    # Converters share these vectors between tensors, so they stay views and consume no budget.
    scales, zero_points = _view_vector(table, "Scale"), _view_vector(table, "ZeroPoint")
    if not scales.size or (scales.size == 1 and scales[0] == 0):
        return None
    # Some converters copied the weights' quantized dimension to the bias.
    axis = 0 if len(tensor.shape) == 1 else table.QuantizedDimension()
    prefix = f"tensor {tensor.name!r} has {scales.size} scales"
    if scales.size > 1 and tensor.shape[axis : axis + 1 or None] != (scales.size,):
        raise ValueError(f"{prefix} for axis {axis} of the shape {list(tensor.shape)}")
    if zero_points.size not in (0, 1, scales.size):
        raise ValueError(f"{prefix} but {zero_points.size} zero points")
    zero_points = np.broadcast_to(zero_points if zero_points.size else 0, scales.shape)
    return Quantization(scales, zero_points, axis % len(tensor.shape) if scales.size > 1 else None)


def _parse_sparse_level(table: Any) -> int | tuple[Array, Array]:
    if table.Format() == tflite.DimensionType.DENSE:
        return int(table.DenseSize())
    vectors = []
    for field in ("ArraySegments", "ArrayIndices"):
        tag, union = getattr(table, f"{field}Type")(), getattr(table, field)()
        if tag not in _INDEX_VECTOR_CLASSES or union is None:
            raise ValueError("a sparse tensor has no segments or no indices")
        vectors.append(_view_vector(_cast_union(_INDEX_VECTOR_CLASSES[tag], union), "Values"))
    return vectors[0], vectors[1]


@cache
def _list_fields(table_class: type) -> list[tuple[str, str, bool]]:
    """Return (schema name, accessor name, is_vector) for each field of a generated class."""
    members = vars(table_class)
    accessors = [
        name
        for name, member in members.items()
        if name[0].isupper()
        and callable(member)
        and not re.fullmatch(r"Init|.+(AsNumpy|Length|IsNone)", name)
    ]
    return [
        (re.sub(r"(?<!^)(?=[A-Z])", "_", name).lower(), name, f"{name}AsNumpy" in members)
        for name in accessors
    ]


def _cast_union(table_class: Callable[[], Any], union: Any) -> Any:
    table = table_class()
    table.Init(union.Bytes, union.Pos)
    return table


def _view_vector(table: Any, field: str) -> Array:
    """Return a vector field without copying it. An absent field is empty."""
    try:
        vector = getattr(table, f"{field}AsNumpy")()
    except ValueError as error:
        raise struct.error from error
    return vector if isinstance(vector, np.ndarray) else np.empty(0, np.uint8)


def _read_scalar(table: Any, slot: int, struct_format: str) -> int:
    """Read an integer field that the schema package has no accessor for, by its vtable slot."""
    if not (offset := table.Offset(4 + 2 * slot)):
        return 0
    return int(struct.unpack_from(struct_format, table.Bytes, table.Pos + offset)[0])


def _read_vector(table: Any, slot: int, dtype: str) -> Array:
    """Read a vector field that the schema package has no accessor for, by its vtable slot."""
    if not (offset := table.Offset(4 + 2 * slot)):
        return np.empty(0, dtype)
    return np.frombuffer(table.Bytes, dtype, table.VectorLen(offset), table.Vector(offset))


def _get_item(items: list[Any], index: int, item_name: str) -> Any:
    if not 0 <= index < len(items):
        raise ValueError(f"{item_name} {index} is out of range: there are {len(items)}")
    return items[index]
