"""Identifies a file by its first bytes, and diagnoses files that are not models."""

ARCHIVE_MARKER = "nnhal-format"
"""The name of the first member in a saved compiled model."""

_EXPORT_ADVICE = "Export the network to ONNX (torch.onnx.export, or optimum-cli export onnx)"

_MAGIC_NUMBERS = (
    (
        b"version https://git-lfs",
        "is a Git LFS pointer, not the model. Fetch the file with `git lfs pull`",
    ),
    (b"\x89HDF", "is an HDF5 (Keras) file. Convert it to TFLite or ONNX"),
    (b"GGUF", "is a GGUF file, which holds weights but no graph"),
    (b"\x1f\x8b", "is a gzip archive. Unpack it"),
    (b"\x93NUMPY", "is a numpy array, not a model"),
    *(
        (b"\x80" + bytes([n]), f"is a pickle, such as a PyTorch checkpoint. {_EXPORT_ADVICE}")
        for n in (2, 3, 4, 5)
    ),
)


def is_archive_header(header: bytes) -> bool:
    """Return whether a file that starts with `header` is a saved compiled model."""
    return header.startswith(b"PK\x03\x04") and header[30:].startswith(ARCHIVE_MARKER.encode())


def is_tflite(header: bytes) -> bool:
    """Return whether a file that starts with `header` has TFLite's file identifier."""
    return header[4:8] == b"TFL3"


def diagnose_non_model(header: bytes) -> str | None:
    """Describe a recognized file type that is not a model, with advice, or return None.

    `header` is the first kilobyte. The description is meant to follow the file's name.
    """
    if not header:
        return "is empty. Download or export it again"
    for magic, diagnosis in _MAGIC_NUMBERS:
        if header.startswith(magic):
            return diagnosis
    if is_archive_header(header):
        return "is a saved compiled model. Open it with hal.load_compiled, or `hal run`"
    if header.startswith(b"PK\x03\x04"):
        if b"data.pkl" in header:
            return f"is a PyTorch checkpoint (a zip archive), not an ONNX graph. {_EXPORT_ADVICE}"
        return "is a zip archive, perhaps a PyTorch or Keras checkpoint. Unpack it, or export ONNX"
    if header[4:10] == b'\0\0\0\0{"':
        return f"is a safetensors checkpoint, which holds weights but no graph. {_EXPORT_ADVICE}"
    if header[4:8] == b"ORTM":
        return "is in ONNX Runtime's own .ort format. Use the .onnx file that it was converted from"
    text = header.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if text.startswith((b"<!doctype", b"<html", b"<head", b"<?xml", b"<!--")):
        return "is an HTML page, not a model. Download the file itself, not the page that shows it"
    if text.startswith((b'{"', b"{\n", b"{\r")):
        return "is JSON text, not a model"
    return None
