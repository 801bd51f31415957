"""The quantization pipeline: calibrate, select nodes, build variants, and report on one."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from functools import cached_property
from itertools import chain, islice
from typing import Any, NamedTuple, get_args

import onnx_ir as ir

from hal.errors import ModelError, OptionError, format_choices, format_names
from hal.graph.model import Model
from hal.graph.traversal import get_name
from hal.graph.view import get_user_name
from hal.tools.progress import show_elapsed_time
from hal.tools.quantize import eligibility, layers, measurement
from hal.tools.quantize.equalization import equalize_channels
from hal.tools.quantize.histogram import CalibrationMethod, Histograms
from hal.tools.quantize.options import QuantizeOptions
from hal.tools.quantize.per_row import PerRowQuantizer
from hal.tools.quantize.preprocessing import preprocess_model
from hal.tools.quantize.qdq import QdqModel
from hal.tools.quantize.report import FloatNode, OutputError, Report, Sensitivity
from hal.tools.quantize.samples import Feed, SampleReader
from hal.tools.quantize.sensitivity import measure_sensitivities

_EQUALIZATION_RUN_COUNT = 8
"""Channel equalization uses the first runs only. Range calibration then uses all runs."""
_SENSITIVITY_RUN_COUNT, _SENSITIVITY_RUN_COUNT_WITH_MAX_ERROR = 2, 8
_NEGLIGIBLE_ERROR = 0.02
_FLOAT_TO_INT8_TIME_RATIO = 4
_QUANTIZED_OP_PREFIXES = (
    "Quantize",
    "Dequantize",
    "DynamicQuantize",
    "QLinear",
    "MatMulInteger",
    "MatMulNBits",
)
_ATTENTION_REASON = "it multiplies two activations, as in attention; the option static quantizes it"


class Variant(NamedTuple):
    """A quantized model with its measured errors."""

    model: ir.Model
    output_errors: tuple[OutputError, ...]
    skipped_nodes: Collection[ir.Node]
    """The eligible nodes that stay in float to reduce the error."""

    @property
    def error(self) -> float:
        """The largest relative error of any output."""
        return max(output.error for output in self.output_errors)


class Quantizer:
    """Calibrates `model` on construction, and builds quantized variants of it.

    `default_variant` is the result when no `max_error` applies.
    """

    def __init__(self, model: Model, samples: Any, options: QuantizeOptions) -> None:
        self.model, self._options = model, options
        self._samples = SampleReader(samples, model.inputs, options)
        self._float_model = preprocess_model(model)
        self._candidates = layers.find_candidates(self._float_model.graph)
        dynamic_nodes = [] if options.static else layers.find_matmuls_after_float(self._candidates)
        self._exclusions = {n: _ATTENTION_REASON for n in dynamic_nodes if not layers.is_dense(n)}
        """The nodes that stay in float in every variant, each with the reason."""
        self._exclusions |= self._resolve_keep_float()
        self._check_quantizable()

        feeds = iter(self._samples)
        first_feeds = list(islice(feeds, _EQUALIZATION_RUN_COUNT))
        if static_nodes := layers.select_nodes(self._candidates, dynamic_nodes):
            histograms, ineligible = self._calibrate_nodes(static_nodes, [], first_feeds)
            equalized_nodes = layers.select_nodes(static_nodes, {*ineligible, *self._exclusions})
            equalize_channels(self._float_model.graph, equalized_nodes, histograms)

        per_row_nodes = [node for node in dynamic_nodes if node not in self._exclusions]
        all_feeds = chain(first_feeds, feeds)
        self._histograms, ineligible = self._calibrate_nodes(static_nodes, per_row_nodes, all_feeds)
        self._exclusions = (
            eligibility.find_unprofitable_nodes(static_nodes, per_row_nodes, self._histograms)
            | ineligible
            | self._exclusions
        )
        self._check_quantizable()
        self._static_nodes = layers.select_nodes(static_nodes, self._exclusions)
        """The nodes whose activations get a fixed scale from calibration."""
        self._per_row_nodes = [node for node in per_row_nodes if node not in self._exclusions]
        """The dense layers whose input gets a scale for each row at run time."""

        with show_elapsed_time("Quantizing"):
            self._per_row = PerRowQuantizer(self._per_row_nodes, self._histograms, options)
            results = map(self._quantize_with_method, self._get_calibration_methods())
            variant, self._qdq_model = min(results, key=lambda result: result[0].error)
            self.default_variant = self._skip_stem_if_profitable(variant)

    def _calibrate_nodes(
        self, static_nodes: list[ir.Node], per_row_nodes: list[ir.Node], feeds: Iterable[Feed]
    ) -> tuple[Histograms, dict[ir.Node, str]]:
        """Run `feeds`, and return the nodes' activation histograms and the ineligible nodes."""
        values = layers.get_activations(static_nodes)
        values += [layers.get_operands(node)[0] for node in per_row_nodes]
        output_names = [desc.name for desc in self.model.outputs]
        histograms, self._reference_runs = measurement.calibrate_model(
            self._float_model, values, feeds, output_names
        )
        nodes = [*static_nodes, *per_row_nodes]
        return histograms, eligibility.find_ineligible_nodes(nodes, histograms)

    def _get_calibration_methods(self) -> list[CalibrationMethod]:
        """Return the methods to try. Clipping helps most CNNs, but some models need outliers."""
        if self._options.calibration != "auto":
            return [self._options.calibration]
        mse_ranges, minmax_ranges = (
            eligibility.compute_activation_ranges(self._static_nodes, self._histograms, method)
            for method in get_args(CalibrationMethod)
        )
        return ["minmax"] if mse_ranges == minmax_ranges else ["mse", "minmax"]

    def _quantize_with_method(self, method: CalibrationMethod) -> tuple[Variant, QdqModel]:
        qdq_model = QdqModel(
            self._float_model, self._static_nodes, self._histograms, self._options, method
        )
        return self._build_variant(qdq_model, ()), qdq_model

    def _build_variant(self, qdq_model: QdqModel, skipped_nodes: Collection[ir.Node]) -> Variant:
        model = qdq_model.build_variant(layers.select_nodes(self._static_nodes, skipped_nodes))
        per_row_names = {
            get_name(node) for node in self._per_row_nodes if node not in skipped_nodes
        }
        self._per_row.select_layers(per_row_names).rewrite_graph(model.graph)
        with measurement.compile_for_cpu(model.clone()) as compiled:
            output_errors = measurement.measure_errors(compiled, self._reference_runs)
        return Variant(model, output_errors, skipped_nodes)

    def _skip_stem_if_profitable(self, variant: Variant) -> Variant:
        """Return `variant`, or a variant that leaves all statically quantized nodes in float.

        The convolutional stem of a transformer can cause most of its error. The stem stays in float
        if it has less than half of the multiplications, and the error falls by a larger factor
        than the estimated run time rises.
        """
        static_macs = eligibility.count_macs(self._static_nodes, self._histograms)
        per_row_macs = eligibility.count_macs(self._per_row_nodes, self._histograms)
        if not (0 < static_macs < per_row_macs and variant.error > _NEGLIGIBLE_ERROR):
            return variant
        float_stem_time = _FLOAT_TO_INT8_TIME_RATIO * static_macs + per_row_macs
        slowdown = float_stem_time / (static_macs + per_row_macs)
        alternative = self._build_variant(self._qdq_model, set(self._static_nodes))
        return alternative if alternative.error * slowdown < variant.error else variant

    def _resolve_keep_float(self) -> dict[ir.Node, str]:
        """Return the nodes that the option `keep_float` matches, each with the reason."""

        def get_names(node: ir.Node) -> set[str]:
            return {node.op_type, get_name(node), get_user_name(node)}

        requested_names, graph = set(self._options.keep_float), self._float_model.graph
        source_nodes = self.model.read_graph().graph if requested_names else ()
        valid_names = {name for node in (*source_nodes, *graph) for name in get_names(node)}
        for name in requested_names - valid_names:
            raise OptionError(
                f"keep_float: no node or type {name!r}; {format_choices(name, sorted(valid_names))}"
            )
        # Preprocessing can change a node's type, so match types against the source graph too.
        names = requested_names | {
            get_name(node) for node in source_nodes if get_names(node) & requested_names
        }
        return {node: "listed in keep_float" for node in graph if get_names(node) & names}

    def _check_quantizable(self) -> None:
        """Raise ModelError if no `LINEAR_OPS` node would be quantized: only they become faster."""
        linear_nodes = [node for node in self._candidates if node.op_type in layers.LINEAR_OPS]
        if any(node not in self._exclusions for node in linear_nodes):
            return
        if any(node.op_type.startswith(_QUANTIZED_OP_PREFIXES) for node in self._float_model.graph):
            reason = "it is already quantized"
        elif linear_nodes:
            reason = format_names(
                (f"{node.name} stays in float: {self._exclusions[node]}" for node in linear_nodes),
                3,
            )
        else:
            reason = "it has no float32 convolution or matrix product outside of control flow"
        raise ModelError(f"{self.model.name} has nothing to quantize: {reason}")

    @cached_property
    def _sensitivities(self) -> list[Sensitivity]:
        run_count = _SENSITIVITY_RUN_COUNT
        if self._options.max_error is not None:
            run_count = _SENSITIVITY_RUN_COUNT_WITH_MAX_ERROR
        feeds = [feed for feed, _ in self._reference_runs[:run_count]]
        return measure_sensitivities(self._qdq_model, self._static_nodes, self._per_row, feeds)

    def find_variant_within(self, max_error: float) -> Variant:
        """Return a variant with an error of at most `max_error`, or raise ModelError.

        Bisects on the number of layers that stay in float, in order of decreasing sensitivity.
        """
        nodes_by_name = {get_name(n): n for n in (*self._static_nodes, *self._per_row_nodes)}
        ranked_nodes = [nodes_by_name[layer.name] for layer in self._sensitivities]
        failing_count = 0
        passing_count = 1 + max(
            index for index, node in enumerate(ranked_nodes) if node.op_type in layers.LINEAR_OPS
        )
        min_error, result = self.default_variant.error, None
        while passing_count - failing_count > 1:
            skipped_count = (failing_count + passing_count) // 2
            with show_elapsed_time("Measuring the error"):
                variant = self._build_variant(self._qdq_model, set(ranked_nodes[:skipped_count]))
            min_error = min(min_error, variant.error)
            if variant.error <= max_error:
                passing_count, result = skipped_count, variant
            else:
                failing_count = skipped_count
        if result is None:
            raise ModelError(
                f"{self.model.name} cannot be quantized within an error of {max_error:.3g}: the "
                f"smallest error measured with at least one 8-bit layer is {min_error:.3g}"
            )
        return result

    def build_report(self, variant: Variant) -> Report:
        """Return the report on `variant`, measuring layer sensitivities if necessary."""
        skip_reason = "too sensitive for max_error"
        if variant is self.default_variant:
            skip_reason = "fixed scales caused much of the error"
        exclusions = self._exclusions | dict.fromkeys(variant.skipped_nodes, skip_reason)
        static_nodes = layers.select_nodes(self._static_nodes, exclusions)
        quantized_nodes = {*static_nodes, *self._per_row_nodes} - exclusions.keys()
        graph = self._float_model.graph
        reasons = dict.fromkeys(layers.find_candidates(graph), "next to float nodes") | exclusions
        return Report(
            samples=self._samples.sample_count,
            calibration=self._qdq_model.calibration_method,
            weight_bits=self._options.weight_bits,
            error=variant.error,
            outputs=variant.output_errors,
            layers=tuple(self._sensitivities),
            quantized_nodes=len(quantized_nodes),
            scaled_by_row=len(quantized_nodes.intersection(self._per_row_nodes)),
            float_nodes=tuple(
                FloatNode(
                    name=get_name(node),
                    type=node.op_type,
                    reason=reasons.get(node, "no integer form"),
                )
                for node in graph
                if node not in quantized_nodes
                and any(value.dtype and value.dtype.is_floating_point() for value in node.outputs)
            ),
            notes=tuple(self._samples.notes),
        )
