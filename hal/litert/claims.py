"""Selects the nodes of a subgraph that the delegate claims, with a reason for each other node."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator

from hal.descriptors import get_dtype_name
from hal.formats.tflite.records import TensorInfo, format_operator_name
from hal.formats.tflite.translator import LITERT_STATE_REASON
from hal.graph.view import get_user_name
from hal.litert.analysis import SubgraphAnalysis
from hal.litert.planning import drop_unused_exclusions, is_layout_op, plan_supported_ops
from hal.options import Options
from hal.planning.placement import Placement
from hal.planning.plan import Declined

_DELEGATE = "delegate"
"""The `Declined.backend` of a node that the delegate itself declines."""

DeclineReasons = dict[str, list[tuple[str, str]]]
"""Maps a node name to a (backend, reason) pair for each backend that declines it."""


def claim_nodes(
    analysis: SubgraphAnalysis, candidates: Iterable[int], options: Options
) -> tuple[list[int], list[Declined]]:
    """Return the claimed node indices among `candidates`, and the declined nodes by reason."""
    graph, names = analysis.graph, analysis.node_names
    model, session = analysis.import_subgraph()
    names_in_file = {
        name
        for subgraph_index, subgraph in enumerate(analysis.file.subgraphs)
        for index, operator in enumerate(subgraph.operators)
        for name in (operator.type, format_operator_name(subgraph_index, index, operator))
    }
    placement = plan_supported_ops(model, drop_unused_exclusions(model, options, names_in_file))
    reasons = _collect_backend_reasons(placement)
    reasons |= {name: [(_DELEGATE, reason)] for name, reason in session.decline_reasons.items()}
    for name, operator in zip(names, graph.operators, strict=True):
        tensors = (graph.tensors[i] for i in (*operator.inputs, *operator.outputs) if i >= 0)
        if reason := next(filter(None, map(_get_unshareable_reason, tensors)), None):
            reasons[name] = [(_DELEGATE, reason)]
    planned = {name for partition in placement.plan.partitions for name in partition.nodes}
    for name, nested in session.nested_operators:  # These may have been inlined.
        if inherited := [pair for other in sorted(nested) for pair in reasons.get(other, ())]:
            reasons[name] = list(dict.fromkeys([*reasons.get(name, ()), *inherited]))
        planned |= {name} if nested & planned else set()
    claimed = {index for index in candidates if names[index] not in reasons}
    for index, reason in _find_unprofitable_nodes(analysis, set(claimed), planned):
        claimed.remove(index)
        reasons[names[index]] = [(_DELEGATE, reason)]
    groups: dict[tuple[str, str], list[str]] = defaultdict(list)
    for name in names:
        for key in reasons.get(name, ()):
            groups[key].append(name)
    declined = [Declined(backend=b, reason=r, nodes=nodes) for (b, r), nodes in groups.items()]
    return sorted(claimed), declined


def _collect_backend_reasons(placement: Placement) -> DeclineReasons:
    unplaced = {get_user_name(op.node) for op in placement.unsupported_ops if not is_layout_op(op)}
    reasons: DeclineReasons = defaultdict(list)
    for declined in placement.plan.declined:
        for name in unplaced.intersection(declined.nodes):
            reasons[name].append((declined.backend, declined.reason))
    return {name: reasons[name] or [(_DELEGATE, "no backend is installed")] for name in unplaced}


def _find_unprofitable_nodes(
    analysis: SubgraphAnalysis, claimed: set[int], planned: set[str]
) -> Iterator[tuple[int, str]]:
    """Yield (index, reason) for each `claimed` node that runs on no backend and helps no other.

    `planned` holds the names of the nodes that do run on a backend.
    """
    operators, names = analysis.graph.operators, analysis.node_names
    backend_outputs = {t for i in claimed if names[i] in planned for t in operators[i].outputs}
    read_by_delegate: set[int] = set()
    read_by_litert = set(analysis.graph.outputs)
    for index, operator in reversed(list(enumerate(operators))):
        outputs, reason = set(operator.outputs), None
        if outputs <= analysis.constants.keys():
            reason = (
                "its output is a constant that LiteRT reads" if outputs & read_by_litert else None
            )
        elif names[index] not in planned and outputs.isdisjoint(read_by_delegate):
            is_isolated = backend_outputs.isdisjoint(operator.inputs)
            reason = "it is a no-op with no adjacent claimed node" if is_isolated else None
        if index in claimed and reason:
            yield index, reason
        is_delegated = index in claimed and not reason
        (read_by_delegate if is_delegated else read_by_litert).update(operator.inputs)


def _get_unshareable_reason(info: TensorInfo) -> str | None:
    """Return why LiteRT's buffer of a tensor cannot be viewed as an array, or None if it can."""
    if info.data is not None:
        return None
    if info.dtype is None:
        return LITERT_STATE_REASON
    if info.dtype.kind not in "biuf" or info.dtype.name.endswith(("int2", "int4")):
        return f"LiteRT's {get_dtype_name(info.dtype)} tensors cannot be shared"
    return None
