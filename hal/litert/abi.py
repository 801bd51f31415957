"""LiteRT's C structs, as declared in its headers `common.h` and `c_api_types.h`.

They are not a stable ABI, so `check_version` and `hal.litert.validation` run before any use.
"""

from __future__ import annotations

import ctypes
import re
import sys
from collections.abc import Sequence
from ctypes import CFUNCTYPE, POINTER, c_bool, c_char_p, c_float, c_int, c_size_t, c_void_p
from functools import cache
from importlib import metadata
from typing import Any

from hal.errors import UnsupportedError

MIN_VERSION, MAX_VERSION = (1, 2), (2, 5)
"""The ai-edge-litert releases with these struct layouts. The `litert` extra has the same bounds."""
REQUIREMENT = (
    f"ai-edge-litert>={MIN_VERSION[0]}.{MIN_VERSION[1]},<{MAX_VERSION[0]}.{MAX_VERSION[1] + 1}"
)

OK, ERROR = 0, 1
READ_ONLY, DYNAMIC = 1, 4
"""Values of a tensor's `allocation_type`."""
AFFINE = 1
DELEGATE_OPERATOR = 51
ALLOW_DYNAMIC_TENSORS = 1

DTYPE_NAMES = {
    1: "float32",
    2: "int32",
    3: "uint8",
    4: "int64",
    5: "object",
    6: "bool",
    7: "int16",
    8: "complex64",
    9: "int8",
    10: "float16",
    11: "float64",
    12: "complex128",
    13: "uint64",
    16: "uint32",
    17: "uint16",
    18: "int4",
    19: "bfloat16",
}
"""numpy's names for the values of a tensor's `type`, which differ from those in a file."""


class Tensor(ctypes.Structure):
    _fields_ = [
        ("type", c_int),
        ("data", c_void_p),
        ("dims", c_void_p),
        ("scale", c_float),
        ("zero_point", c_int),
        ("allocation_type", c_int),
        ("bytes", c_size_t),
        ("allocation", c_void_p),
        ("name", c_char_p),
        ("delegate", c_void_p),
        ("buffer_handle", c_int),
        ("data_is_stale", c_bool),
        ("is_variable", c_bool),
        ("quantization_type", c_int),
        ("quantization", c_void_p),
        ("sparsity", c_void_p),
        ("dims_signature", c_void_p),
    ]


class AffineQuantization(ctypes.Structure):
    _fields_ = [("scales", c_void_p), ("zero_points", c_void_p), ("axis", c_int)]


class Node(ctypes.Structure):
    _fields_ = [
        ("inputs", c_void_p),
        ("outputs", c_void_p),
        ("intermediates", c_void_p),
        ("temporaries", c_void_p),
        ("user_data", c_void_p),
        ("builtin_data", c_void_p),
        ("custom_data", c_void_p),
        ("custom_size", c_int),
        ("delegate", c_void_p),
    ]


Init = CFUNCTYPE(c_void_p, c_void_p, c_void_p, c_size_t)
Free = CFUNCTYPE(None, c_void_p, c_void_p)
Callback = CFUNCTYPE(c_int, c_void_p, c_void_p)
"""Takes a context and a node or delegate, and returns a status."""


class Registration(ctypes.Structure):
    _fields_ = [
        ("init", Init),
        ("free", Free),
        ("prepare", Callback),
        ("invoke", Callback),
        ("profiling_string", c_void_p),
        ("builtin_code", c_int),
        ("custom_name", c_char_p),
        ("version", c_int),
        ("unused", c_void_p * 8),  # Three fields exist today, and 0 disables each of them.
    ]


class Delegate(ctypes.Structure):
    _fields_ = [
        ("data", c_void_p),
        ("prepare", Callback),
        ("buffer_callbacks", c_void_p * 3),
        ("flags", ctypes.c_int64),
        ("unused", c_void_p * 8),
    ]


class DelegateParams(ctypes.Structure):
    _fields_ = [
        ("delegate", POINTER(Delegate)),
        ("nodes", c_void_p),
        ("inputs", c_void_p),
        ("outputs", c_void_p),
    ]


class Context(ctypes.Structure):
    _fields_ = [
        ("tensors_size", c_size_t),
        ("get_execution_plan", CFUNCTYPE(c_int, c_void_p, c_void_p)),
        ("tensors", POINTER(Tensor)),
        ("impl", c_void_p),
        ("resize_tensor", CFUNCTYPE(c_int, c_void_p, c_void_p, c_void_p)),
        ("report_error", CFUNCTYPE(None, c_void_p, c_char_p)),
        ("add_tensors", c_void_p),
        ("get_node", CFUNCTYPE(c_int, c_void_p, c_int, c_void_p, c_void_p)),
        ("replace_nodes", CFUNCTYPE(c_int, c_void_p, Registration, c_void_p, c_void_p)),
    ]


def check_version() -> None:
    """Raise `UnsupportedError` unless the installed LiteRT has the struct layouts above."""
    try:
        version = getattr(sys.modules.get("ai_edge_litert"), "__version__", None)
        version = version or metadata.version("ai-edge-litert")
    except metadata.PackageNotFoundError:
        raise UnsupportedError(f'the delegate needs LiteRT: pip install "{REQUIREMENT}"') from None
    release = tuple(map(int, re.findall(r"\d+", version)[:2]))
    if not MIN_VERSION <= release <= MAX_VERSION or ctypes.sizeof(c_void_p) != 8:
        supported = " to ".join(".".join(map(str, bound)) for bound in (MIN_VERSION, MAX_VERSION))
        raise UnsupportedError(
            f"the delegate supports 64-bit LiteRT {supported}, but version {version} is installed. "
            f'Run pip install "{REQUIREMENT}", or run the model with hal.compile'
        )


def read_array(address: int | None, item_type: Any = c_int) -> tuple[Any, ...]:
    """Read a TfLiteIntArray or a TfLiteFloatArray: an int length, followed by the items."""
    if not address:
        return ()
    return tuple((item_type * c_int.from_address(address).value).from_address(address + 4)[:])


def create_int_array(items: Sequence[int]) -> ctypes.Array[c_int]:
    """Return a TfLiteIntArray whose memory Python owns."""
    return (c_int * (len(items) + 1))(len(items), *items)


def resize_tensor(context: Context, index: int, shape: tuple[int, ...]) -> None:
    """Set the shape of tensor `index`. LiteRT allocates a dynamic tensor now, and others later."""
    tensor = context.tensors[index]
    if read_array(tensor.dims) == shape and (tensor.data or tensor.allocation_type != DYNAMIC):
        return
    dims = create_int_array(shape)
    dims_copy = _load_libc().malloc(ctypes.sizeof(dims))  # LiteRT frees it.
    if not dims_copy:
        raise MemoryError
    ctypes.memmove(dims_copy, dims, ctypes.sizeof(dims))
    if context.resize_tensor(ctypes.addressof(context), ctypes.addressof(tensor), dims_copy) != OK:
        raise UnsupportedError(f"LiteRT cannot resize tensor {index} to {list(shape)}")
    if tensor.allocation_type == DYNAMIC and not tensor.bytes:
        _load_libc().free(tensor.data)  # `get_tensor` rejects an allocated empty tensor.
        tensor.data = None


def make_dynamic(tensor: Tensor) -> None:
    """Remove a tensor from the arena, for one whose size is known only after a run."""
    if tensor.allocation_type != DYNAMIC:
        tensor.allocation_type, tensor.data = DYNAMIC, None


def report_error(context: Context, message: str) -> None:
    """Set the message of the error that the interpreter will raise."""
    text = message.encode(errors="replace").replace(b"\0", b"")[:900]  # Its buffer has 1024 bytes.
    context.report_error(ctypes.addressof(context), text.replace(b"%", b"%%"))  # A printf format.


@cache
def _load_libc() -> Any:
    library = ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)
    library.malloc.argtypes, library.malloc.restype = [c_size_t], c_void_p
    library.free.argtypes, library.free.restype = [c_void_p], None
    return library
