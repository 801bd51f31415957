"""The NPU's instruction set, and the command stream that is its compiled program.

DMA and compute commands run in two separate in-order queues. Only DMA accesses memory other than
SRAM. Images are [batch, height, width, channel], and the last axis of a compute command's operands
is contiguous.

Field names and tuple orders in this module are part of the saved model format.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import numpy as np
from pydantic import BaseModel, Field, NonNegativeInt

from hal_npu_sim.fixed_point import Scale
from hal_npu_sim.hardware import Hardware

Shape = tuple[int, ...]
Pair = tuple[int, int]
Memory = Literal["sram", "dram", "weights"]
"""`weights` is the read-only part of DRAM, which holds all constants."""
Reduction = Literal["sum", "max", "min"]
Function = Literal["add", "sub", "max", "min", "mul", "prelu"]

STREAM_FILE = "stream.json"
WEIGHTS_FILE = "weights.bin"
HEADROOM_BITS = 20
"""The left shift that an `Elementwise` applies to its inputs before rescaling them."""
FRACTION_BITS = 15
"""The number of fraction bits in the interpolation weights of a `Resize`."""


class Region(NamedTuple):
    """A strided array in one of the memories. `address` and `strides` are in bytes."""

    memory: Memory
    address: NonNegativeInt
    dtype: Literal["int8", "uint8", "int32", "int64", "float32"]
    shape: tuple[NonNegativeInt, ...]
    strides: Shape

    @property
    def itemsize(self) -> int:
        return np.dtype(self.dtype).itemsize

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize


class Output(NamedTuple):
    """The output stage of a computation: add the zero point, then clamp to [low, high]."""

    zero: int
    low: int
    high: int


class Window(NamedTuple):
    """A sliding window. Each field is a (height, width) pair."""

    size: Pair = (1, 1)
    stride: Pair = (1, 1)
    dilation: Pair = (1, 1)


@dataclass(frozen=True)
class Dma:
    """Copies a region. Strides express slicing, transposition, broadcasting and filling."""

    kind: Literal["dma"] = "dma"


@dataclass(frozen=True)
class Matrix:
    """A convolution on the systolic array. A matrix product is the 1x1 case.

    It reads an image, weights [height, width, in, out] and the channel table: three int32 rows of
    biases, multipliers, and `exponent << 8 | weight zero point & 255`. An int32 output receives the
    raw accumulators.
    """

    window: Window
    zero: int
    output: Output
    rounds_once: bool = False
    """Round once, instead of twice as `fixed_point.rescale` does."""
    kind: Literal["matrix"] = "matrix"


@dataclass(frozen=True)
class Depthwise:
    """A depthwise convolution on the vector unit: `Matrix` with [height, width, out] weights."""

    window: Window
    zero: int
    output: Output
    kind: Literal["depthwise"] = "depthwise"


@dataclass(frozen=True)
class Pool:
    """Max or average pooling. An average also reads a table of divisors for each spatial axis."""

    function: Literal["max", "average"]
    window: Window
    zero: int
    scale: Scale
    output: Output
    kind: Literal["pool"] = "pool"


@dataclass(frozen=True)
class Reduce:
    """Reduces the trailing axes that the input has and the output lacks."""

    function: Reduction
    zero: int
    scale: Scale
    output: Output
    kind: Literal["reduce"] = "reduce"


@dataclass(frozen=True)
class Search:
    """Finds the first or `last` index of the maximum or minimum along the last axis."""

    function: Literal["argmax", "argmin"]
    last: bool
    kind: Literal["search"] = "search"


@dataclass(frozen=True)
class Elementwise:
    """Combines two broadcastable inputs of rank 3. `scales` is (left, right, output).

    add, sub, max and min first rescale both inputs to a common scale with `HEADROOM_BITS` more
    bits. mul rescales only its result. prelu rescales positive values by `scales[0]` and products
    by `scales[2]`.
    """

    function: Function
    zeros: Pair
    scales: tuple[Scale, Scale, Scale]
    output: Output
    kind: Literal["elementwise"] = "elementwise"


@dataclass(frozen=True)
class Lookup:
    """Maps each byte through a lookup table of 256 entries."""

    kind: Literal["lookup"] = "lookup"


@dataclass(frozen=True)
class Softmax:
    """Softmax of each row, using a table of exp(x - row maximum) with 31 fraction bits."""

    sum_shift: int
    """The right shift applied to each term of the sum."""
    scale: Scale
    output: Output
    kind: Literal["softmax"] = "softmax"


@dataclass(frozen=True)
class Resize:
    """Interpolates an image. A table per axis holds (lower index, upper index, upper weight)."""

    zero: int
    scale: Scale
    output: Output
    in_float: bool = False
    """Interpolate the stored integers in float32. The weights are then float32 bit patterns."""
    kind: Literal["resize"] = "resize"


@dataclass(frozen=True)
class Convert:
    """Quantizes from or dequantizes to float32. It reads the data, scales and zero points."""

    ties: Literal["even", "away"]
    kind: Literal["convert"] = "convert"


Operation = (
    Dma
    | Matrix
    | Depthwise
    | Pool
    | Reduce
    | Search
    | Elementwise
    | Lookup
    | Softmax
    | Resize
    | Convert
)


class Partial(NamedTuple):
    """The int32 accumulators of a reduction that spans several commands."""

    region: Region
    first: bool
    last: bool


@dataclass(frozen=True, slots=True)
class Command:
    """One operation on one tile."""

    layer: int
    operation: Annotated[Operation, Field(discriminator="kind")]
    reads: tuple[Region, ...]
    write: Region
    waits: int = -1
    """The index of the other queue's command that must complete first, or -1."""
    origin: Shape = ()
    """The first window's (row, column) offset in the input tile. It is negative in the padding."""
    partial: Partial | None = None


class Layer(NamedTuple):
    """The operator from which a sequence of commands was compiled."""

    name: str
    type: str


class Allocation(NamedTuple):
    """A block of SRAM, with the indices of each queue's first and last command that uses it."""

    address: int
    size: int
    commands: Shape


class Stream(BaseModel):
    """A compiled program. The host writes the inputs to DRAM, and reads the outputs there."""

    hardware: Hardware
    dram_bytes: NonNegativeInt
    inputs: list[Region]
    outputs: list[Region]
    layers: list[Layer]
    allocations: list[Allocation]
    commands: list[Command]

    def save(self, directory: Path) -> None:
        (directory / STREAM_FILE).write_text(self.model_dump_json(), encoding="utf-8")

    @classmethod
    def load(cls, directory: Path) -> Stream:
        return cls.model_validate_json((directory / STREAM_FILE).read_bytes())
