"""SIMD vectors of 16 integers for numba, with Python's operators.

numba vectorizes only long loops, and a layer may have just 8 or 16 channels. These are LLVM's
portable vector types, which it lowers to the processor's instruction set.
"""

# mypy: allow-untyped-calls
# (numba annotates only part of its extension API)

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir  # type: ignore[import-untyped]
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

WIDTH = 16

_intrinsic: Callable[[Callable[..., Any]], Callable[..., Any]] = intrinsic
"""Callers omit the first argument, which is numba's typing context."""


class Lanes(types.Type):
    """numba's type for `WIDTH` signed integers of `bits` bits each."""

    def __init__(self, bits: int) -> None:
        self.bits = bits
        super().__init__(f"Lanes({bits})")


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        super().__init__(manager, lanes, _create_vector_type(lanes.bits))


def _create_vector_type(bits: int) -> Any:
    return ir.VectorType(ir.IntType(bits), WIDTH)


def _cast_lanes(builder: Any, value: Any, bits: int, *, signed: bool = True) -> Any:
    """Convert `value` to a vector with lanes of `bits` bits. A scalar is broadcast."""
    if not isinstance(value.type, ir.VectorType):
        empty = ir.Constant(ir.VectorType(value.type, WIDTH), None)
        first = builder.insert_element(empty, value, ir.IntType(32)(0))
        value = builder.shuffle_vector(first, empty, ir.Constant(_create_vector_type(32), None))
    if value.type.element.width == bits:
        return value
    widen = builder.sext if signed else builder.zext
    return (widen if value.type.element.width < bits else builder.trunc)(
        value, _create_vector_type(bits)
    )


def _get_vector_pointer(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """Return the address of `array[index]` (the first two arguments) as a vector pointer."""
    numba_type, index_types = signature.args[:2]
    array = context.make_array(numba_type)(context, builder, arguments[0])
    index = [
        context.cast(builder, value, index_type, types.intp)
        for value, index_type in zip(
            cgutils.unpack_tuple(builder, arguments[1]), index_types, strict=True
        )
    ]
    pointer = cgutils.get_item_pointer(context, builder, numba_type, array, index)
    return builder.bitcast(pointer, _create_vector_type(numba_type.dtype.bitwidth).as_pointer())


@_intrinsic
def load_lanes(typing_context: Any, array: Any, index: Any) -> Any:
    """Load the elements starting at `array[index]` as 32-bit lanes, without a bounds check."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = _get_vector_pointer(context, builder, signature, arguments)
        elements = builder.load(pointer, align=1, typ=_create_vector_type(array.dtype.bitwidth))
        return _cast_lanes(builder, elements, 32, signed=array.dtype.signed)

    return Lanes(32)(array, index), generate_code


@_intrinsic
def store_lanes(typing_context: Any, array: Any, index: Any, lanes: Any, count: Any) -> Any:
    """Store up to `count` lanes starting at `array[index]`, truncated to the element type."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = _get_vector_pointer(context, builder, signature, arguments)
        elements = _cast_lanes(builder, arguments[2], array.dtype.bitwidth)
        lane_count = context.cast(builder, arguments[3], count, types.intp)
        is_full = builder.icmp_signed(">=", lane_count, lane_count.type(WIDTH))
        with builder.if_else(is_full) as (full_store, partial_store):
            with full_store:
                builder.store(elements, pointer, align=1)
            with partial_store:
                stack_copy = cgutils.alloca_once_value(builder, elements)
                target, source = (
                    builder.bitcast(address, elements.type.element.as_pointer())
                    for address in (pointer, stack_copy)
                )
                cgutils.raw_memcpy(builder, target, source, lane_count, array.dtype.bitwidth // 8)

    return types.none(array, index, lanes, count), generate_code


def _create_converter(bits: int) -> Any:
    def convert_lanes(typing_context: Any, value: Any) -> Any:
        def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return _cast_lanes(builder, arguments[0], bits)

        return Lanes(bits)(value), generate_code

    return intrinsic(convert_lanes)


to_lanes32, to_lanes64 = _create_converter(32), _create_converter(64)
"""Convert a scalar or a vector to 32-bit lanes, or to 64-bit lanes."""


def _overload_binary(function: Any, build: Callable[[Any, Any, Any], Any]) -> None:
    """Overload a binary `function` for `Lanes`. A scalar operand takes the other's width."""

    def define_intrinsic(typing_context: Any, a: Any, b: Any) -> Any:
        bits = max(numba_type.bits for numba_type in (a, b) if isinstance(numba_type, Lanes))

        def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return build(builder, *(_cast_lanes(builder, value, bits) for value in arguments))

        return Lanes(bits)(a, b), generate_code

    binary_intrinsic = _intrinsic(define_intrinsic)

    def select_overload(a: Any, b: Any) -> Any:
        def call_intrinsic(a: Any, b: Any) -> Any:
            return binary_intrinsic(a, b)

        return call_intrinsic if isinstance(a, Lanes) or isinstance(b, Lanes) else None

    overload(function)(select_overload)


def max_lanes(a: Any, b: Any) -> Any:
    """Return the lane-wise maximum."""
    return max(a, b)


def min_lanes(a: Any, b: Any) -> Any:
    """Return the lane-wise minimum."""
    return min(a, b)


_overload_binary(operator.add, ir.IRBuilder.add)
_overload_binary(operator.sub, ir.IRBuilder.sub)
_overload_binary(operator.mul, ir.IRBuilder.mul)
_overload_binary(operator.floordiv, ir.IRBuilder.sdiv)  # rounds toward zero
_overload_binary(operator.and_, ir.IRBuilder.and_)
_overload_binary(operator.xor, ir.IRBuilder.xor)
_overload_binary(operator.lshift, ir.IRBuilder.shl)
_overload_binary(operator.rshift, ir.IRBuilder.ashr)
_overload_binary(
    max_lanes, lambda builder, a, b: builder.select(builder.icmp_signed(">", a, b), a, b)
)
_overload_binary(
    min_lanes, lambda builder, a, b: builder.select(builder.icmp_signed("<", a, b), a, b)
)
