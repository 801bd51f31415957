"""`op_support_limits`: builds each operator in each type and rank, and queries the planner."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

import numpy as np

from hal.compilation.planning import plan_model
from hal.graph.model import Model
from hal.options import Options
from hal.planning.candidates import get_candidates
from hal.webnn.arguments import Shape
from hal.webnn.datatypes import ALL_TYPES, MAX_RANK, MAX_TENSOR_BYTES, DataTypes, MLOperandDataType
from hal.webnn.errors import ValidationError
from hal.webnn.operand import MLOperand
from hal.webnn.operators.operator_set import OperatorSet
from hal.webnn.operators.specs import OPERATORS
from hal.webnn.state import ContextState

_OUTPUT_TYPE_ARGUMENTS: dict[str, DataTypes] = {
    "data_type": ALL_TYPES,
    "output_data_type": ("int32", "int64"),
}
_GATE_COUNTS = {"gru": 3, "lstm": 4}


@dataclass
class _Probe:
    """One operator call on minimal operands. The first is an input, and the others constants."""

    operator: str
    types: dict[str, MLOperandDataType]
    ranks: dict[str, int]
    """The rank of each operand that the call passes."""
    operands: dict[str, MLOperand] = field(default_factory=dict)
    """The call's operands and outputs by name. Empty until the call is built."""


def compute_support_limits(state: ContextState, options: Options) -> dict[str, Any]:
    """Return the specification's MLOpSupportLimits for the backends that `options` allow."""
    type_probes = (probe for name in OPERATORS for probe in _generate_type_probes(name))
    supported = _filter_supported_probes(state, options, type_probes)
    first_probes = {probe.operator: probe for probe in reversed(supported)}
    variations = [new for p in supported for new in _generate_optional_operand_probe(p)]
    variations += (new for p in first_probes.values() for new in _generate_rank_probes(p))
    supported += _filter_supported_probes(state, options, variations)

    operands_by_operator: dict[str, dict[str, list[MLOperand]]] = {
        operator: {name: [] for name in (*spec.operands, *_get_output_names(operator))}
        for operator, spec in OPERATORS.items()
    }
    for probe in supported:
        for name, operand in probe.operands.items():
            operands_by_operator[probe.operator][name].append(operand)
    all_operands = [operand for probe in supported for operand in probe.operands.values()]
    return {
        "preferred_input_layout": "nchw",
        "max_tensor_byte_length": max(
            min(backend.device.capabilities.max_tensor_bytes or MAX_TENSOR_BYTES, MAX_TENSOR_BYTES)
            for backend in get_candidates(options).backends
        ),
        "input": _summarize_operands([next(iter(probe.operands.values())) for probe in supported]),
        "constant": _summarize_operands(all_operands),
        "output": _summarize_operands([operand for operand in all_operands if operand._is_result]),
        **{
            operator: {name: _summarize_operands(operands) for name, operands in by_name.items()}
            for operator, by_name in sorted(operands_by_operator.items())
        },
    }


def _summarize_operands(operands: list[MLOperand]) -> dict[str, Any]:
    """Return the specification's MLTensorLimits that cover `operands`."""
    types, ranks = {o.data_type for o in operands}, {len(o.shape) for o in operands} or {0}
    return {
        "data_types": [name for name in ALL_TYPES if name in types],
        "rank_range": {"min": min(ranks), "max": max(ranks)},
    }


def _get_output_names(operator: str) -> list[str]:
    if output_count := {"gru": 2, "lstm": 3, "lstm_cell": 2}.get(operator):
        return [f"output{index}" for index in range(output_count)]
    return ["outputs" if operator == "split" else "output"]


def _get_default_ranks(operator: str, *, include_optional: bool) -> dict[str, int]:
    """Return the allowed rank that is nearest to 2, for each operand."""
    spec = OPERATORS[operator]
    return {
        name: min(operand.ranks, key=lambda rank: abs(rank - 2))
        for name, operand in spec.operands.items()
        if include_optional or not spec.is_optional(name)
    }


def _generate_type_probes(operator: str) -> Iterator[_Probe]:
    """Yield a call with only the required operands, for each combination of allowed types."""
    spec = OPERATORS[operator]
    operand_types = {name: operand.types for name, operand in spec.operands.items()}
    same_type_as = {name: types for name, types in operand_types.items() if isinstance(types, str)}
    type_choices = {n: types for n, types in operand_types.items() if not isinstance(types, str)}
    type_choices |= {
        n: t for n, t in _OUTPUT_TYPE_ARGUMENTS.items() if n in spec.signature.parameters
    }
    for combination in product(*type_choices.values()):
        types = dict(zip(type_choices, combination, strict=True))
        types |= {name: types[other] for name, other in same_type_as.items()}
        yield _Probe(operator, types, _get_default_ranks(operator, include_optional=False))


def _generate_optional_operand_probe(probe: _Probe) -> Iterator[_Probe]:
    """Yield `probe` with all optional operands added, if its operator has any."""
    ranks = _get_default_ranks(probe.operator, include_optional=True)
    if ranks != probe.ranks:
        yield replace(probe, ranks=ranks)


def _generate_rank_probes(probe: _Probe) -> Iterator[_Probe]:
    """Yield `probe` at each rank. Some of these calls are invalid."""
    defaults = _get_default_ranks(probe.operator, include_optional=True)
    operands = OPERATORS[probe.operator].operands
    for rank in range(MAX_RANK + 1):
        if names := [n for n in defaults if rank in operands[n].ranks and rank != defaults[n]]:
            yield replace(probe, ranks=defaults | dict.fromkeys(names, rank))
        # The output rank of a gather grows with each operand's, so pair high ranks with low ones.
        if "indices" in defaults:
            for ranks in product({rank, 1, 2}, repeat=len(defaults)):
                yield replace(probe, ranks=dict(zip(defaults, ranks, strict=True)))


def _filter_supported_probes(
    state: ContextState, options: Options, probes: Iterable[_Probe]
) -> list[_Probe]:
    """Return the `probes` that are valid and whose nodes are all supported by some backend."""
    builder = OperatorSet(state)
    valid_probes, graph_outputs = {}, dict[str, MLOperand]()
    for index, probe in enumerate(probes):
        label = f"{probe.operator}#{index}"
        try:
            operands, outputs = _build_probe(builder, probe, label)
        except ValidationError:
            continue
        valid_probes[label] = replace(probe, operands=operands | outputs)
        graph_outputs |= {f"{label} {name}": output for name, output in outputs.items()}
    if not graph_outputs:
        return []
    model = Model.from_ir(builder._finalize_model(graph_outputs)[0])
    options = options.model_copy(update={"max_partitions": None, "exclude": {}})
    placement = plan_model(model, options)
    # A call that emits no node gets an Identity that is named after its output, "label name".
    unsupported = {name.split()[0] for op in placement.unsupported_ops for name in op.user_names}
    return [probe for label, probe in valid_probes.items() if label not in unsupported]


def _build_probe(
    builder: OperatorSet, probe: _Probe, label: str
) -> tuple[dict[str, MLOperand], dict[str, MLOperand]]:
    """Call the operator of `probe` on `builder`, and return its operands and its outputs."""
    spec, operands = OPERATORS[probe.operator], dict[str, MLOperand]()
    for name, rank in probe.ranks.items():
        shape, data_type = _get_minimal_shape(probe.operator, name, rank), probe.types[name]
        operands[name] = (
            builder.constant(np.full(shape, name != "zero_point", data_type))
            if operands
            else builder.input(label, shape, data_type)
        )
    ones = [1] * next(iter(probe.ranks.values()))
    values = {
        **probe.types,
        **dict.fromkeys(("splits", "steps", "hidden_size", "return_sequence"), 1),
        **dict.fromkeys(("new_shape", "sizes", "repetitions", "ending_padding"), ones),
        **dict.fromkeys(("starts", "beginning_padding"), [0] * len(ones)),
        **({"sizes": [2, 2]} if probe.operator == "resample2d" else {"axes": range(len(ones))}),
        **dict.fromkeys(spec.operands),
        **{name: [x, x] if spec.operands[name].is_list else x for name, x in operands.items()},
        "keep_dimensions": len(ones) > 1,
        "axis": 0,
        "label": label,
    }
    arguments = {name: value for name, value in values.items() if name in spec.signature.parameters}
    result = getattr(builder, probe.operator)(**arguments)
    outputs = result if isinstance(result, list) else [result]
    return operands, dict(zip(_get_output_names(probe.operator), outputs, strict=True))


def _get_minimal_shape(operator: str, operand_name: str, rank: int) -> Shape:
    """Return a shape of ones, except for the gate axis of a recurrent operator's parameters."""
    shape, gate_count = [1] * rank, _GATE_COUNTS.get(operator.removesuffix("_cell"))
    if gate_count and operand_name.endswith(("weight", "bias")):
        axis = -2 if operand_name in ("weight", "recurrent_weight") else -1
        shape[axis] = 3 if operand_name == "peephole_weight" else gate_count
    return tuple(shape)
