"""Narrows input descriptors by the `shapes` option and by the limits of executors."""

from collections.abc import Mapping, Sequence

from hal.descriptors import Dim, TensorDesc
from hal.errors import OptionError, format_choices
from hal.options import DimChoice


def narrow_input_shapes(
    inputs: Sequence[TensorDesc], shapes: Mapping[str, Sequence[DimChoice]]
) -> list[TensorDesc]:
    """Return `inputs` with the sizes, ranges and dimension names of the `shapes` option."""
    descs = {desc.name: desc for desc in inputs}
    for name, shape in shapes.items():
        if name not in descs:
            raise OptionError(
                f"shapes: the model has no input {name!r}; {format_choices(name, descs)}"
            )
        descs[name] = _narrow_shape(descs[name], shape)
    return list(descs.values())


def apply_input_ranges(
    inputs: Sequence[TensorDesc], ranges: Mapping[str, Mapping[int, tuple[int, int]]]
) -> list[TensorDesc]:
    """Return `inputs` with their ranges intersected with an executor's `input_ranges`."""
    narrowed_inputs = []
    for desc in inputs:
        for axis, (low, high) in ranges.get(desc.name, {}).items():
            if desc.shape and not isinstance(dim := desc.shape[axis], int):
                minimum, maximum = desc.ranges.get(dim or "", (low, high))
                shape: list[DimChoice] = [None] * len(desc.shape)
                shape[axis] = max(low, minimum), min(high, maximum)
                desc = _narrow_shape(desc, shape)
        narrowed_inputs.append(desc)
    return narrowed_inputs


def _narrow_shape(desc: TensorDesc, requested_shape: Sequence[DimChoice]) -> TensorDesc:
    old_shape = (None,) * len(requested_shape) if desc.shape is None else desc.shape
    message = f"shapes: {desc.name!r} is {desc}, which cannot become {tuple(requested_shape)}"
    if len(old_shape) != len(requested_shape) or desc.sequence:
        raise OptionError(message)
    shape: list[Dim] = []
    ranges = dict(desc.ranges)
    for axis, (dim, requested) in enumerate(zip(old_shape, requested_shape, strict=True)):
        low, high = requested if isinstance(requested, tuple) else (requested, requested)
        if isinstance(low, int) and isinstance(high, int):
            bounds = (dim, dim) if isinstance(dim, int) else ranges.get(dim or "", (low, high))
            if not bounds[0] <= low <= high <= bounds[1]:
                raise OptionError(message)
        if requested is None or isinstance(dim, int):
            shape.append(dim)
        elif isinstance(requested, tuple):
            name = dim if dim and old_shape.count(dim) == 1 else f"{desc.name}.{axis}"
            ranges[name] = requested
            shape.append(name)
        else:
            shape.append(requested)
    ranges = {name: bounds for name, bounds in ranges.items() if name in shape}
    return desc.model_copy(update={"shape": tuple(shape), "ranges": ranges})
