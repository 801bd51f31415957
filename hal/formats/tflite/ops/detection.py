"""Non-maximum suppression, and the postprocessing operator of SSD detectors."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
from onnx_ir import Value

from hal.errors import DeclineError
from hal.formats.tflite.context import OperatorContext, register_converter
from hal.formats.tflite.emitter import SLICE_END, Emitter
from hal.formats.tflite.opaque import parse_flex_options

_LIMIT_OPTIONS = ("max_detections", "max_classes_per_detection", "num_classes")
_SCALE_OPTIONS = ("y_scale", "x_scale", "h_scale", "w_scale")
_REQUIRED_OPTIONS = (*_LIMIT_OPTIONS, "nms_score_threshold", "nms_iou_threshold", *_SCALE_OPTIONS)


def _pad_rows(emit: Emitter, rows: Value, row_count: Value | int, *row_shape: int) -> Value:
    """Zero-pad `rows` to `row_count` rows. A Reshape makes the resulting shape inferable."""
    padding = emit("Sub", emit.make_vector(row_count), emit.get_dims(rows, 0, 1))
    pads = emit.make_vector(0, *[0] * len(row_shape), padding, *[0] * len(row_shape))
    padded = emit("Pad", rows, pads)
    return emit("Reshape", padded, emit.make_vector(row_count, *row_shape), allowzero=1)


def _get_column(emit: Emitter, matrix: Value, index: int) -> Value:
    return emit("Gather", matrix, np.array(index), axis=1)


@register_converter("NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5")
def _convert_non_max_suppression(op: OperatorContext) -> None:
    emit, scores, max_outputs = op.emit, op.get_raw(1), op.emit.make_vector(op.get_raw(2))
    outputs_scores = op.type.endswith("V5")
    if outputs_scores and op.get_constant(5, "sigma").any():
        raise DeclineError("soft non-maximum suppression (sigma != 0) is not supported")
    thresholds = (emit.reshape(op.get_raw(index), [1]) for index in (3, 4))
    batch = emit("Unsqueeze", op.get_raw(0), [0]), emit("Unsqueeze", scores, [0, 1])
    selected = _get_column(emit, emit("NonMaxSuppression", *batch, max_outputs, *thresholds), 2)
    op.set_output(_pad_rows(emit, selected, max_outputs))
    if outputs_scores:
        op.set_output(_pad_rows(emit, emit("Gather", scores, selected), max_outputs), index=1)
    op.set_output(emit("Size", selected), index=1 + outputs_scores)


@register_converter("TFLite_Detection_PostProcess")
def _convert_detection_postprocess(op: OperatorContext) -> None:
    emit = op.emit
    options = {"detections_per_class": 100, "max_classes_per_detection": 1}
    options |= parse_flex_options(op.operator.custom_options)
    if missing := [key for key in _REQUIRED_OPTIONS if key not in options]:
        raise ValueError(f"the options {', '.join(missing)} are missing")
    max_detections, max_classes, class_count = limits = [int(options[k]) for k in _LIMIT_OPTIONS]
    if min(limits) < 1:
        raise ValueError(f"{', '.join(_LIMIT_OPTIONS)} must be positive, but are {limits}")
    boxes = _decode_boxes(op, options)
    # The first column may be the background class.
    scores = emit.slice_axis(emit("Squeeze", op.get_real(1), [0]), 1, -class_count, SLICE_END)

    def select_boxes(class_scores: Value, max_per_class: int) -> Value:
        # TFLite keeps a score that equals the threshold, and ONNX does not.
        min_score = np.nextafter(np.array([options["nms_score_threshold"]], np.float32), -np.inf)
        max_iou = np.array([options["nms_iou_threshold"]], np.float32)
        batch = (emit("Unsqueeze", value, [0]) for value in (boxes, class_scores))
        return emit("NonMaxSuppression", *batch, [max_per_class], max_iou, min_score)

    if options.get("use_regular_nms"):
        triples = select_boxes(emit.transpose(scores, (1, 0)), int(options["detections_per_class"]))
        classes, selected = _get_column(emit, triples, 1), _get_column(emit, triples, 2)
        flat_scores = emit.reshape(scores, [-1])
        offsets = emit("Add", emit("Mul", selected, class_count), classes)
        top_scores = emit("Gather", flat_scores, offsets)
        count = emit("Min", emit.get_dims(top_scores), max_detections)
        top_scores, order = emit.add_typed("TopK", 2, top_scores, count)
        classes, selected = emit("Gather", classes, order), emit("Gather", selected, order)
        box_indices = selected
    else:
        max_scores = emit("Unsqueeze", emit("ReduceMax", scores, [1], keepdims=0), [0])
        box_indices = selected = _get_column(emit, select_boxes(max_scores, max_detections), 2)
        selected_scores = emit("Gather", scores, selected)
        top_k = emit.add_typed("TopK", 2, selected_scores, [min(max_classes, class_count)])
        if max_classes > class_count:
            top_k = [emit("Pad", value, [0, 0, 0, max_classes - class_count]) for value in top_k]
        if max_classes > 1:
            box_indices = emit("Tile", emit("Unsqueeze", selected, [1]), [1, max_classes])
        top_scores, classes, box_indices = (emit.reshape(v, [-1]) for v in (*top_k, box_indices))
    row_count = max_detections * max_classes
    results = (
        _pad_rows(emit, emit("Gather", boxes, box_indices), row_count, 4),
        _pad_rows(emit, classes, row_count),
        _pad_rows(emit, top_scores, row_count),
    )
    for index, result in enumerate(results):
        op.set_output(emit("Unsqueeze", result, [0]), index=index)
    op.set_output(emit("Shape", selected), index=3)


def _decode_boxes(op: OperatorContext, options: dict[str, Any]) -> Value:
    """Apply the offsets to the (y, x, height, width) anchors. Return (top, left, bottom, right)."""
    emit = op.emit
    # With one row per coordinate, the arithmetic is vectorized over the anchors.
    anchors = emit.transpose(replace(op, inputs=[op[2]]).get_float32(0), (1, 0))
    offsets = emit.transpose(emit("Squeeze", op.get_real(0), [0]), (1, 0))
    scales = np.array([[options[key]] for key in _SCALE_OPTIONS], np.float32)
    offsets = emit("Div", emit.slice_axis(offsets, 0, 0, 4), scales)
    shifts, log_factors = emit.add_typed("Split", 2, offsets, [2, 2])
    sizes = emit.slice_axis(anchors, 0, 2, 4)
    centers = emit("Add", emit("Mul", shifts, sizes), emit.slice_axis(anchors, 0, 0, 2))
    half_sizes = emit("Mul", emit("Exp", log_factors), emit("Mul", sizes, 0.5))
    corners = emit("Sub", centers, half_sizes), emit("Add", centers, half_sizes)
    return emit.transpose(emit("Concat", *corners, axis=0), (1, 0))
