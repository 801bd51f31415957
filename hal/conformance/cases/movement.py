"""Data movement operators, whose results are exact."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from hal.conformance.case_builder import DYNAMIC, CaseBuilder
from hal.conformance.cases.family import BuildFunction, register_family
from hal.conformance.distributions import Uniform

_INT64_MAX = 2**63 - 1


def _register_for_all_dtypes(
    name: str, op_types: str, count: int
) -> Callable[[BuildFunction], BuildFunction]:
    """Register `count` cases in float32, and one in each other dtype."""
    return register_family(
        name, op_types, float32=count, float16=1, int8=1, uint8=1, int32=1, int64=1, bool=1
    )


@_register_for_all_dtypes("transpose", "Transpose", 7)
def build_transpose(case: CaseBuilder) -> None:
    case.choose_opset()
    shape, permutation = case.choose(
        ((DYNAMIC, 3, 5, 7), [0, 2, 3, 1]),
        ((2, 5, 3, 8), [0, 2, 1, 3]),
        ((67, 35), None),
        ((2, 3, 4), None),
        ((2, 3, 1, 4, 5, 2), [5, 0, 3, 1, 4, 2]),
        ((3, 0, 2), [2, 0, 1]),
        ((3, 4, 5), [1, 2, 0]),
    )
    case.add("Transpose", case.add_input(shape), perm=permutation)


@_register_for_all_dtypes("reshape", "Reshape", 6)
def build_reshape(case: CaseBuilder) -> None:
    case.choose_opset(14)
    input_shape, target_shape, allow_zero = case.choose(
        ((DYNAMIC, 3, 4), [0, -1], None),
        ((2, 3, 4), [4, 0, 2], None),
        ((1, 1), [], None),
        ((5, 7), [-1], None),
        ((3, 0, 2), [0, 6], 1),
        ((), [1, 1], None),
    )
    x = case.add_input(input_shape)
    case.add("Reshape", x, case.constant(target_shape, np.int64), allowzero=allow_zero)


@_register_for_all_dtypes("flatten", "Flatten", 5)
def build_flatten(case: CaseBuilder) -> None:
    case.choose_opset()
    x = case.add_input((case.choose_batch_size(), 3, 4, 5))
    case.add("Flatten", x, axis=case.choose(None, 0, 2, -1, 4))


@_register_for_all_dtypes("squeeze", "Squeeze Unsqueeze", 6)
def build_squeeze(case: CaseBuilder) -> None:
    case.choose_opset()
    axes = case.choose([0], [-2, 0], [2] if case.op_type == "Unsqueeze" else None)
    x = case.add_input((1, 3, 1, 5))
    if case.opset < 13 or axes is None:
        case.add(case.op_type, x, axes=axes)
    else:
        case.add(case.op_type, x, case.constant(axes))


@_register_for_all_dtypes("concat", "Concat", 8)
def build_concat(case: CaseBuilder) -> None:
    case.choose_opset()
    axis, sizes = (
        case.choose(1, -1, 0, 2),
        case.choose((3, 5), (1, 7, 2), (4,), (2, 0, 3), (1, 2) * 6),
    )
    shapes = [np.where(np.arange(4) == axis % 4, size, (2, 3, 4, 5)).tolist() for size in sizes]
    case.add("Concat", case.add_input(shapes[0]), *map(case.add_operand, shapes[1:]), axis=axis)


@_register_for_all_dtypes("split", "Split", 8)
def build_split(case: CaseBuilder) -> None:
    case.choose_opset()
    x, axis = case.add_input((7, 7, 7)), case.choose(None, 1, -1)
    sizes = case.choose([2, 5], [1, 3, 3], [3, 0, 4], None)
    if sizes is None:
        case.opset = max(case.opset, 18)
        case.add_multi_output("Split", 3, x, axis=axis, num_outputs=3)
    elif case.opset < 13:
        case.add_multi_output("Split", len(sizes), x, axis=axis, split=sizes)
    else:
        case.add_multi_output("Split", len(sizes), x, case.constant(sizes), axis=axis)


@_register_for_all_dtypes("slices", "Slice", 9)
def build_slice(case: CaseBuilder) -> None:
    case.choose_opset()
    parameters: tuple[list[int], ...] = case.choose(  # starts, ends, axes, steps
        ([1], [4], [1]),
        ([0, 2], [2, _INT64_MAX]),
        ([-3], [-1], [-1]),
        ([0, 1], [_INT64_MAX, _INT64_MAX], [2, 3], [2, 2]),
        ([-1], [-_INT64_MAX], [2], [-1]),
        ([100, 5], [-100, 0], [3, 1], [-3, -2]),
        ([4], [2], [1]),
        ([-100], [100], [2], [5]),
        ([1, 1, 1, 1], [2, 5, 6, 8], [3, 2, 1, 0]),
    )
    case.add("Slice", case.add_input((3, 6, 7, 9)), *map(case.constant, parameters))


@_register_for_all_dtypes("pad", "Pad", 16)
def build_pad(case: CaseBuilder) -> None:
    mode = case.choose(None, "reflect", "edge", "wrap")
    case.choose_opset(19 if mode == "wrap" else 13)
    pads = case.choose(
        [0, 0, 1, 2, 0, 0, 3, 0], [0, 1, 2, 2, 0, 2, 2, 2], [0, 0, -1, 2, 0, 0, 1, -2]
    )
    value = case.add_weight(()) if mode is None and case.choose(True, False) else None
    x = case.add_input((case.choose_batch_size(), 3, 6, 7))
    if case.opset >= 18 and case.choose(True, False):
        case.add("Pad", x, case.constant(pads[2:4] + pads[6:]), value, [-2, 3], mode=mode)
    else:
        case.add("Pad", x, case.constant(pads), value, mode=mode)


@_register_for_all_dtypes("expand", "Expand", 4)
def build_expand(case: CaseBuilder) -> None:
    input_shape, target_shape = case.choose(
        ((3, 1), [2, 1, 5]), ((1, 4, 1), [3, 4, 7]), ((), [2, 3]), ((2, 3, 1), [1])
    )
    case.add("Expand", case.add_input(input_shape), case.constant(target_shape))


@_register_for_all_dtypes("tile", "Tile", 3)
def build_tile(case: CaseBuilder) -> None:
    x = case.add_input((2, 3, 5))
    case.add("Tile", x, case.constant(case.choose([2, 1, 3], [1, 4, 1], [1, 0, 2])))


@_register_for_all_dtypes("gather", "Gather", 9)
def build_gather(case: CaseBuilder) -> None:
    """Gathers from a constant, as an embedding does, or from an input. Indices may be negative."""
    case.choose_opset()
    shape, index_dtype = (
        case.choose((), (DYNAMIC, 5), (3,), (0,), (2, 1, 2)),
        case.choose("int64", "int32"),
    )
    if case.choose(True, False, False):
        data, indices = (
            case.add_weight((7, 7, 9)),
            case.add_input(shape, Uniform(-7, 7), index_dtype),
        )
    else:
        data, indices = (
            case.add_input((7, 7, 9)),
            case.add_operand(shape, Uniform(-7, 7), index_dtype),
        )
    case.add("Gather", data, indices, axis=case.choose(None, 1, -1))


@register_family("gather_elements", "GatherElements", float32=3, int32=1)
def build_gather_elements(case: CaseBuilder) -> None:
    indices = case.add_operand((3, 2, 4), Uniform(-4, 4), "int64")
    case.add(case.op_type, case.add_input((4, 5, 6)), indices, axis=case.choose(None, 1, -1))


@register_family("gather_nd", "GatherND", float32=4, int32=1)
def build_gather_nd(case: CaseBuilder) -> None:
    case.choose_opset(12)
    indices = case.add_operand((3, 4, case.choose(1, 2)), Uniform(-3, 3), "int64")
    case.add(case.op_type, case.add_input((3, 4, 5)), indices, batch_dims=case.choose(None, 1))


@register_family("scatter", "ScatterElements ScatterND", float32=5, int32=2)
def build_scatter(case: CaseBuilder) -> None:
    """Indices repeat only under a reduction, since the result is undefined otherwise."""
    case.choose_opset(18)
    reduction = case.choose(None, "add", "mul", "max", "min")
    positions = np.array([3, -1, 0] if reduction is None else [3, 0, 3])
    if case.op_type == "ScatterND":
        indices, updates_shape, axis = positions[:, None], (3, 5), None
    else:
        axis = case.choose(None, -1)
        indices = np.tile(positions, (3, 1)) if axis else np.tile(positions, (3, 1)).T
        updates_shape = (3, 3)
    x = case.add_input((5, 5))
    case.add(
        case.op_type,
        x,
        case.constant(indices),
        case.add_input(updates_shape),
        axis=axis,
        reduction=reduction,
    )


@register_family("blocks", "DepthToSpace SpaceToDepth", float32=4, uint8=1)
def build_block_rearrangement(case: CaseBuilder) -> None:
    case.choose_opset()
    size, mode = (
        case.choose(2, 3),
        case.choose(None, "CRD") if case.op_type == "DepthToSpace" else None,
    )
    if case.op_type == "SpaceToDepth" and case.opset >= 28:
        mode = "CRD"
    x = case.add_input((case.choose_batch_size(), 2 * size**2, 2 * size, 3 * size))
    case.add(case.op_type, x, blocksize=size, mode=mode)


@register_family("triangle", "Trilu", float32=4, int64=1, bool=1)
def build_trilu(case: CaseBuilder) -> None:
    offset = case.choose(None, 2, -1, 9)
    x = case.add_input((2, 5, 7))
    case.add(
        "Trilu", x, None if offset is None else case.constant(offset), upper=case.choose(None, 0)
    )


@register_family("one_hot", "OneHot", int64=3)
def build_one_hot(case: CaseBuilder) -> None:
    indices, values = case.add_input((3, 4), Uniform(-5, 5)), case.constant([0.5, 2], np.float32)
    case.add("OneHot", indices, case.constant(5), values, axis=case.choose(None, 0, 1))
