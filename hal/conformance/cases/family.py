"""A family is a function that builds a case for each of its operator types, dtypes and indices."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product

from hal.conformance.case import Case, CaseData
from hal.conformance.case_builder import CaseBuilder

BuildFunction = Callable[[CaseBuilder], object]


@dataclass(frozen=True)
class _Family:
    name: str
    build: BuildFunction
    group: str
    op_types: list[str]
    counts: dict[str, int]
    kind: str


_FAMILIES: list[_Family] = []


def register_family(
    name: str, op_types: str, *, group: str = "op", kind: str = "", **counts: int
) -> Callable[[BuildFunction], BuildFunction]:
    """Register the decorated function, which builds `GROUP/OP_TYPE/DTYPE[/KIND]/NUMBER`.

    Args:
        name: Part of the random seed. Never change it: the same ids would identify other cases,
            which invalidates vendors' lists of known failures.
        op_types: The operator types, separated by whitespace.
        counts: The number of cases for each dtype.
    """

    def register_function(build: BuildFunction) -> BuildFunction:
        _FAMILIES.append(_Family(name, build, group, op_types.split(), counts, kind))
        return build

    return register_function


def iter_generated_cases(group: str, seed: int) -> Iterator[Case]:
    """Yield the cases of the families in `group`. Each prefix is numbered across families."""
    case_counts: Counter[str] = Counter()
    for family in (family for family in _FAMILIES if family.group == group):
        for op_type, (dtype, count) in product(family.op_types, family.counts.items()):
            prefix = "/".join(filter(None, (group, op_type, dtype, family.kind)))
            for index in range(count):
                yield Case(
                    f"{prefix}/{case_counts[prefix]}",
                    partial(_build_case, family, op_type, dtype, index, seed),
                    operator="" if group == "graph" else op_type,
                    dtype=f"QDQ {dtype}" if group == "quantized" else dtype,
                )
                case_counts[prefix] += 1


def _build_case(family: _Family, op_type: str, dtype: str, index: int, seed: int) -> CaseData:
    builder = CaseBuilder(family.name, op_type, dtype, index, seed)
    family.build(builder)
    return builder.build()
