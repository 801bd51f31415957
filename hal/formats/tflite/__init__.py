"""The TFLite importer.

`parser` reads a flatbuffer into `records`. `importer` builds an ONNX model from them: `translator`
visits each operator and calls its converter in `ops`, which adds nodes through `emitter`.
"""

import onnx_ir as ir

from hal.formats.external_data import ReadFile
from hal.formats.tflite.importer import import_model
from hal.formats.tflite.parser import parse_model


def read_model(
    data: bytes, name: str, signature: str | None, read_file: ReadFile | None
) -> ir.Model:
    """Convert the TFLite file in `data` to ONNX. `read_file` reads its external buffer files."""
    return import_model(parse_model(data, name, read_file), signature)
