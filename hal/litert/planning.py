"""Plans and compiles an imported subgraph or partition with the delegate's options."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from hal.compilation.planning import plan_model
from hal.errors import UnsupportedError
from hal.graph import metadata_keys
from hal.graph.model import Model
from hal.graph.view import Op, get_user_name
from hal.options import Options
from hal.planning.placement import Placement
from hal.registry.discovery import get_backends_by_name
from hal.runtime.compiled_model import CompiledModel, compile

_REFERENCE_BACKEND = "reference"


def compile_partition(model: Model, options: Options) -> CompiledModel:
    """Compile a claimed partition. Layout changes that no backend supports run on `reference`."""
    options = drop_unused_exclusions(model, options, set().union(*options.exclude.values()))
    arguments: dict[str, Any] = options.model_dump(exclude_unset=True)
    with suppress(UnsupportedError):
        return compile(model, **arguments)
    # A backend without Transpose must still get its convolutions.
    if all(map(is_layout_op, plan_supported_ops(model, options).unsupported_ops)):
        arguments["backends"] = [*(options.backends or ()), _REFERENCE_BACKEND]
    return compile(model, **arguments)


def drop_unused_exclusions(model: Model, options: Options, valid_names: set[str]) -> Options:
    """Remove from `exclude` the `valid_names` that match no node, which the planner rejects."""
    unused = set(valid_names)
    for node in model.load_graph().graph:
        source = node.metadata_props.get(metadata_keys.SOURCE, "").removeprefix("tflite.")
        unused -= {node.op_type, get_user_name(node), source}
    exclude = {
        backend: tuple(name for name in names if name not in unused)
        for backend, names in options.exclude.items()
    }
    return options.model_copy(update={"exclude": exclude})


def plan_supported_ops(model: Model, options: Options) -> Placement:
    """Plan `model`, and leave the operators that no backend supports unplaced."""
    # Automatic selection skips `reference`, because LiteRT's kernels are faster than numpy.
    names = None if options.backends else get_backends_by_name().keys() - {_REFERENCE_BACKEND}
    shapes = {d.name: tuple(size or 1 for size in d.shape or ()) for d in model.inputs}
    dynamic = any(desc.static_shape is None for desc in model.inputs)
    return plan_model(model, options, shapes if dynamic else None, backend_names=names)


def is_layout_op(op: Op) -> bool:
    """Whether `op` is a layout change or copy that the importer added for another operator."""
    moves_data = op.type in ("Identity", "Reshape", "Transpose", "Unsqueeze") and not op.quantized
    return moves_data and metadata_keys.SOURCE not in op.node.metadata_props
