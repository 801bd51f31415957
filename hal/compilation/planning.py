"""The one driver of the planner, for `compile`, `explain`, backend selection and the tools."""

from collections.abc import Container
from dataclasses import replace
from typing import Any

from hal.artifacts.selection_result import SelectionResult
from hal.compilation.request import CompileRequest
from hal.descriptors import TensorDesc
from hal.formats.loading import ModelInput, load
from hal.graph.model import Model
from hal.options import Options
from hal.planning.candidates import Candidates, get_candidates
from hal.planning.placement import Placement
from hal.planning.plan import Plan, Shapes, StaticShapesRequired
from hal.planning.planner import plan_partitions

_DECLINED_INPUTS_REASON = "its executor declined the inputs of this run"
_MINIMUM_SHAPES_NOTE = (
    "a backend needs static shapes, so this plan is for the smallest sizes of the dynamic "
    "dimensions, and each other shape gets its own plan. The shapes option sets the sizes"
)
_ESTIMATE_NOTE = (
    "this plan is based on cost estimates: the first run measures each device, and may change it"
)


def explain(model: ModelInput, **options: Any) -> Plan:
    """Return the `Plan` that `compile` would follow with the same options, without compiling.

    Where `compile` would raise `UnsupportedError`, the plan lists the nodes as `unsupported`.
    """
    parsed_options = Options.parse(options)
    return explain_placement(load(model, cache=parsed_options.cache), parsed_options).plan


def explain_placement(model: Model, options: Options) -> Placement:
    """Return the placement behind `explain`. It follows a cached selection result, if any."""
    request = replace(CompileRequest.create(model, options), model=model)
    candidates = resolve_candidates(request)
    selection = find_selection_result(request, candidates)
    if selection:
        candidates = candidates.apply_order(selection.general_order)
    elif candidates.requires_benchmark:
        candidates.notes.append(_ESTIMATE_NOTE)
    placement = _plan_any_shape(request, candidates)
    if selection:
        placement.plan = selection.add_measurements(placement.plan)
    return placement


def plan_model(
    model: Model,
    options: Options,
    shapes: Shapes | None = None,
    *,
    backend_names: Container[str] | None = None,
) -> Placement:
    """Plan `model` by cost estimates alone, for a caller that only inspects the placement.

    `shapes` replaces the `shapes` option, and `backend_names` restricts the backends that `options`
    allow. Operators that no backend supports are listed in `Placement.unsupported_ops`.
    """
    request = replace(CompileRequest.create(model, options), model=model)
    candidates = resolve_candidates(request)
    if backend_names is not None:
        candidates.backends = [b for b in candidates.backends if b.name in backend_names]
    return _plan_any_shape(replace(request, shapes=shapes or request.shapes), candidates)


def resolve_candidates(request: CompileRequest) -> Candidates:
    """Return the backends that `request` may use, in its order of preference."""
    candidates = get_candidates(request.options, allow_offline=request.allow_offline)
    candidates = candidates.exclude_backends(
        dict.fromkeys(request.excluded_backends, _DECLINED_INPUTS_REASON)
    )
    return candidates.apply_order(request.backend_order) if request.backend_order else candidates


def find_selection_result(
    request: CompileRequest, candidates: Candidates
) -> SelectionResult | None:
    """Return the cached result of a finished benchmark between `candidates`, if there is one."""
    if not candidates.requires_benchmark:
        return None
    result = SelectionResult.load(request.store, request.normalize_hints().compute_cache_key())
    return result if result and result.is_final else None


def plan_request(
    request: CompileRequest, candidates: Candidates
) -> Placement | StaticShapesRequired:
    """Plan `request` on `candidates`, in which backend failures are recorded."""
    return plan_partitions(request.model.load_graph(), request.options, candidates, request.shapes)


def _plan_any_shape(request: CompileRequest, candidates: Candidates) -> Placement:
    """Plan for the request's shapes, or for the minimum shapes if a backend needs static ones."""
    placement = plan_request(request, candidates)
    if isinstance(placement, StaticShapesRequired):
        candidates.notes += filter(None, (_MINIMUM_SHAPES_NOTE, placement.reason))
        shapes = {d.name: _get_minimum_shape(d) for d in request.inputs if not d.sequence}
        placement = plan_request(replace(request, shapes=shapes), candidates)
    assert isinstance(placement, Placement)
    return placement


def _get_minimum_shape(desc: TensorDesc) -> tuple[int, ...]:
    """Return the shape with each dynamic dimension at 1, or at the lower bound of its range."""
    return tuple(
        dim if isinstance(dim, int) else max(1, desc.ranges.get(dim or "", (1, 1))[0])
        for dim in desc.shape or ()
    )
