"""Checks a backend's non-numerical guarantees, on a few models that it supports."""

from __future__ import annotations

import copy
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from hal.conformance import cases
from hal.conformance.case import CaseData
from hal.conformance.case_builder import DYNAMIC
from hal.conformance.cases.probes import iter_layer_probes, iter_pointwise_probes
from hal.conformance.harness_client import HarnessClient
from hal.conformance.tolerances import FLOAT16_TOLERANCE, check_outputs
from hal.descriptors import get_dtype_name
from hal.errors import BackendError, UnsupportedError, format_names
from hal.plugin.device import Capabilities

_MAX_PROBE_BYTES = 128 << 20
_NO_PROBE_MESSAGE = "the backend supports no model that this check can use"
_UNKNOWN_DOMAIN = "org.example.unknown"

Check = Callable[["ContractChecker"], None]
CONTRACT_CHECKS: dict[str, Check] = {}
"""The checks by case id. Each raises `UnsupportedError` if it does not apply to the backend."""


def _register_check(name: str) -> Callable[[Check], Check]:
    def register_method(method: Check) -> Check:
        CONTRACT_CHECKS[f"contract/{name}"] = method
        return method

    return register_method


class ContractChecker:
    """Runs the checks on one backend. Each method's docstring states the requirement."""

    def __init__(self, client: HarnessClient, capabilities: Capabilities, seed: int) -> None:
        self._client = client
        self._capabilities = capabilities
        self._seed = seed

    @cached_property
    def _supported_probes(self) -> list[CaseData]:
        """Up to three layers of a realistic size, or else any one supported case."""
        layers = self._find_supported(iter_layer_probes(self._seed), 3)
        return layers or self._find_supported(
            filter(_has_numeric_arrays, self._iter_all_cases()), 1
        )

    @property
    def _probes(self) -> list[CaseData]:
        if not self._supported_probes:
            raise UnsupportedError(_NO_PROBE_MESSAGE)
        return self._supported_probes

    def _iter_all_cases(self) -> Iterator[CaseData]:
        for group in ("op", "quantized", "node", "constant"):
            yield from (case.build() for case in cases.iter_cases(group, self._seed))

    def _find_supported(self, candidates: Iterable[CaseData], max_count: int) -> list[CaseData]:
        return list(islice(filter(self._client.is_supported, candidates), max_count))

    def _check_first_supported(self, candidates: Iterable[CaseData]) -> None:
        case = next(filter(self._client.is_supported, candidates), None)
        if case is None:
            raise UnsupportedError(_NO_PROBE_MESSAGE)
        self._client.check_case(case)

    @_register_check("runs-something")
    def check_runs_something(self) -> None:
        """The backend supports at least one case."""
        if not self._supported_probes:
            raise BackendError("the backend declines every case")

    @_register_check("ownership")
    def check_ownership(self) -> None:
        """Inputs stay unchanged and outputs alias nothing. Every other case checks this too."""
        for case in self._probes:
            self._client.check_case(case)

    @_register_check("declared-dtypes")
    def check_declared_dtypes(self) -> None:
        """For each of its `dtypes`, the backend supports a model that computes in that type."""
        unconfirmed_dtypes = set(self._capabilities.dtypes or ())
        if not unconfirmed_dtypes:
            raise UnsupportedError("the backend declares no dtypes")
        tried_dtypes = set()
        for case in self._iter_all_cases():
            case_dtypes = unconfirmed_dtypes & _get_dtypes(case)
            tried_dtypes |= case_dtypes
            if case_dtypes and self._client.is_supported(case):
                unconfirmed_dtypes -= case_dtypes
            if not unconfirmed_dtypes:
                return
        if names := sorted(map(get_dtype_name, unconfirmed_dtypes & tried_dtypes)):
            raise BackendError(
                f"the backend declares {format_names(names)} in dtypes, but declines all such cases"
            )

    @_register_check("declared-dynamic-shapes")
    def check_declared_dynamic_shapes(self) -> None:
        """With `dynamic_shapes`, one compiled model runs several batch sizes."""
        dynamic_probes = self._find_supported(iter_layer_probes(self._seed, DYNAMIC), 3)
        if not dynamic_probes and self._find_supported(iter_layer_probes(self._seed), 1):
            raise BackendError(
                "the backend declares dynamic_shapes, but declines a dynamic batch. With "
                "dynamic_shapes=False the core compiles for each shape"
            )
        for case in dynamic_probes or self._probes:
            self._client.check_case(case)

    @_register_check("declared-opsets")
    def check_declared_opsets(self) -> None:
        """The backend runs a model in the lowest of its `opsets`, and one in the highest."""
        if not self._capabilities.opsets:
            raise UnsupportedError("the backend declares no opsets")
        for opset in self._capabilities.opsets:
            opset = min(opset, onnx.defs.onnx_opset_version())
            probes = chain(iter_pointwise_probes((3, 5)), self._probes)
            results = (_convert_opset(p, opset) for p in probes if self._client.is_supported(p))
            converted = list(islice(filter(None, results), 3))
            supported = self._find_supported(converted, 3)
            if converted and not supported:
                raise BackendError(
                    f"the backend declares opset {opset}, but declines its operators in it"
                )
            for case in supported:
                self._client.check_case(case)

    @_register_check("declared-domains")
    def check_declared_domains(self) -> None:
        """The backend declines an unknown domain's operator that has an ONNX operator's name."""
        for case in self._probes:
            if self._client.is_supported(_move_to_unknown_domain(case)):
                raise BackendError(
                    f"the backend accepts operators of the domain {_UNKNOWN_DOMAIN}: "
                    "test op.domain, or list its domains in Capabilities.domains"
                )

    @_register_check("declared-fp16")
    def check_declared_fp16(self) -> None:
        """`allow_fp16` lowers precision at most to float16, and only if `fp16` is declared."""
        for case in self._probes:
            uses_float16 = self._capabilities.fp16 and _get_dtypes(case) == {np.dtype(np.float32)}
            relaxed_case = replace(case, tolerance=FLOAT16_TOLERANCE) if uses_float16 else case
            self._client.check_case(relaxed_case, allow_fp16=True)

    @_register_check("declared-modes")
    def check_declared_modes(self) -> None:
        """Results are correct in each declared power mode, and at each priority."""
        for power in self._capabilities.power_modes:
            self._client.check_case(self._probes[0], power=power)
        for priority in ("low", "high"):
            self._client.check_case(self._probes[0], priority=priority)

    @_register_check("declared-rank")
    def check_declared_rank(self) -> None:
        """Results are correct at `max_rank`, or at rank 8 if none is declared."""
        rank = min(self._capabilities.max_rank or 8, 16)
        self._check_first_supported(iter_pointwise_probes([2, 3, *[2] * rank][:rank]))

    @_register_check("declared-size")
    def check_declared_size(self) -> None:
        """Results are correct on a tensor of `max_tensor_bytes`, up to `_MAX_PROBE_BYTES`."""
        if not self._capabilities.max_tensor_bytes:
            raise UnsupportedError("the backend declares no max_tensor_bytes")
        byte_size = min(self._capabilities.max_tensor_bytes, _MAX_PROBE_BYTES)
        self._check_first_supported(iter_pointwise_probes(byte_size=byte_size))

    @_register_check("tensors")
    def check_tensors(self) -> None:
        """Tensors start at zero and retain written data, at odd sizes too."""
        inputs = [x for case in self._probes for x in case.feeds[0].values()]
        self._client.call("check_tensors", [*inputs, *(x.ravel()[:3] for x in inputs)])

    @_register_check("bind")
    def check_bind(self) -> None:
        """A bound call reads the current content of its buffers, both arrays and tensors."""
        for case in filter(_has_fixed_shapes, self._probes):
            for on_device in (False, True):
                check_outputs(case, self._client.call_with_case("run_bound", case, on_device))

    @_register_check("threads")
    def check_threads(self) -> None:
        """Runs from several threads, on one model and on two, return correct results."""
        for case in self._probes:
            for runs in self._client.call_with_case("run_concurrently", case):
                check_outputs(case, runs)

    @_register_check("close")
    def check_close(self) -> None:
        """A closed model raises when it is run, and other models are unaffected."""
        for case in self._probes:
            check_outputs(case, self._client.call_with_case("run_after_close", case))

    @_register_check("reload")
    def check_reload(self) -> None:
        """Artifacts load in a new process and from another directory, without compiling."""
        with tempfile.TemporaryDirectory() as directory:
            paths = [Path(directory, f"{index}.hal") for index in range(len(self._probes))]
            for case, path in zip(self._probes, paths, strict=True):
                self._client.call_with_case("save_model", case, path)
            self._client.close()
            for case, path in zip(self._probes, paths, strict=True):
                check_outputs(case, self._client.call("run_saved_model", path, case.feeds))

    @_register_check("memory")
    def check_memory(self) -> None:
        """Neither runs nor closed models leak memory, files or threads."""
        case = self._probes[0]
        self._client.close()  # Memory that earlier cases freed would mask a leak.
        self._client.call_with_case("check_run_leaks", case)
        self._client.call_with_case("check_model_leaks", case)


def _has_numeric_arrays(case: CaseData) -> bool:
    """Return whether `case` has inputs, and all its values are nonempty numeric arrays."""
    values = [*case.feeds[0].values(), *(case.onnx_outputs or [[]])[0]]
    are_numeric = all(isinstance(x, np.ndarray) and x.size and x.dtype.kind != "O" for x in values)
    return are_numeric and bool(case.feeds[0])


def _has_fixed_shapes(case: CaseData) -> bool:
    runs = zip(case.feeds, case.compute_expected(), strict=True)
    return len({tuple(x.shape for x in (*feed.values(), *outputs)) for feed, outputs in runs}) == 1


def _get_dtypes(case: CaseData) -> set[np.dtype[Any]]:
    """Return the types of the inputs and of the computed values."""
    graph = onnx.shape_inference.infer_shapes(case.model).graph
    values = (*graph.input, *graph.value_info, *graph.output)
    element_types = filter(None, {value.type.tensor_type.elem_type for value in values})
    return set(map(onnx.helper.tensor_dtype_to_np_dtype, element_types))


def _move_to_unknown_domain(case: CaseData) -> CaseData:
    model = copy.deepcopy(case.model)
    model.opset_import.add(domain=_UNKNOWN_DOMAIN, version=1)
    for node in model.graph.node:
        node.domain = _UNKNOWN_DOMAIN
    return replace(case, model=model)


def _convert_opset(case: CaseData, opset: int) -> CaseData | None:
    """Return `case` with its nodes interpreted in `opset`, or None if they are invalid there."""
    model = copy.deepcopy(case.model)
    model.opset_import[0].version = opset
    try:
        onnx.checker.check_model(
            onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
        )
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        return None
    return None if case.onnx_outputs else replace(case, model=model)
