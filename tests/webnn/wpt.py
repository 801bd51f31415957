"""Reads and runs the WebNN conformance cases of web-platform-tests, as JSON."""

import json
import re
from dataclasses import dataclass
from functools import cache

import numpy as np

from hal import webnn

EXCLUSION_REASONS = {"int4-not-in-spec", "pad-symmetric-not-in-spec", "expected-values-wrong"}
_SPECIAL_FLOAT = re.compile(r"NaN|-?Infinity|-0")


def to_snake_case(name):
    name = name.replace("ND", "Nd").replace("NaN", "Nan")
    return re.sub("[A-Z]", lambda match: "_" + match[0].lower(), name)


@dataclass
class Case:
    file: str
    name: str
    graph: dict
    tolerance: dict
    reasons: set

    @property
    def is_float32(self):
        """Whether it has float32 tensors, and no float16 ones."""
        tensors = (*self.graph["inputs"].values(), *self.graph["expectedOutputs"].values())
        types = {tensor["descriptor"]["dataType"] for tensor in tensors}
        return "float32" in types and "float16" not in types

    @property
    def has_inputs(self):
        """Whether any operand is not constant. Otherwise, constant folding can bypass the device."""
        return not all(tensor.get("constant") for tensor in self.graph["inputs"].values())

    def build_outputs(self, builder, *, feed_first=False):
        """Return the output operands and the input arrays.

        With `feed_first`, the first operand is an input even if the case declares it constant.
        """
        operands, feed = {}, {}
        for name, tensor in self.graph["inputs"].items():
            array = to_array(tensor)
            if tensor.get("constant") and not (feed_first and not operands):
                operands[name] = builder.constant(array)
            else:
                operands[name] = builder.input(name, array.shape, array.dtype.name)
                feed[name] = array
        for operator in self.graph["operators"]:
            args, options = [], {}
            for argument in operator["arguments"]:
                for key, value in argument.items():
                    if key == "options":
                        options = {
                            to_snake_case(k): _parse_argument(v, operands) for k, v in value.items()
                        }
                    else:
                        args.append(_parse_argument(value, operands))
            if "rounding_type" in options:
                options["output_shape_rounding"] = options.pop("rounding_type")
            if "scale-rank-differs-from-input" in self.reasons and "Linear" in operator["name"]:
                args[1:] = [_expand_rank(builder, x, len(args[0].shape)) for x in args[1:]]
            results = getattr(builder, to_snake_case(operator["name"]))(*args, **options)
            names = operator["outputs"]
            operands |= (
                {names: results} if isinstance(names, str) else zip(names, results, strict=True)
            )
        return {name: operands[name] for name in self.graph["expectedOutputs"]}, feed

    def run(self, context, **build_options):
        """Return the plan's backends, and a description of the first mismatch or None."""
        builder = webnn.MLGraphBuilder(context)
        outputs, feed = self.build_outputs(builder, **build_options)
        with builder.build(outputs) as graph:
            results = context.compute(graph, {name: feed[name] for name in graph.inputs})
            backends = graph.plan.backends
        for name, tensor in self.graph["expectedOutputs"].items():
            expected = to_array(tensor)
            for actual in (outputs[name], results[name]):
                signature = getattr(actual, "data_type", None) or actual.dtype.name, actual.shape
                if signature != (expected.dtype.name, expected.shape):
                    return backends, f"{name} is {signature}"
            difference = compute_distance(results[name], expected, self.tolerance["metric"])
            if difference > self.tolerance["value"]:
                return backends, f"{name} differs by {difference} (tolerance {self.tolerance})"
        return backends, None


@cache
def load_cases(directory):
    """Return the cases in `directory`, except those that `EXCLUSION_REASONS` covers."""
    issues = json.loads((directory / "webnn-known-issues.json").read_bytes())
    reasons = {(issue["file"], issue["name"]): set(issue["reasons"]) for issue in issues}
    cases = [
        Case(path.stem, **case, reasons=reasons.get((path.name, case["name"]), set()))
        for path in sorted((directory / "webnn").glob("*.json"))
        for case in json.loads(path.read_bytes())
    ]
    return [case for case in cases if not case.reasons & EXCLUSION_REASONS]


def compute_distance(actual, expected, metric):
    """Return the maximum difference, in ULPs or as an absolute value. NaN matches only NaN."""
    is_different = (actual != expected) & ~((actual != actual) & (expected != expected))
    actual, expected = actual[is_different], expected[is_different]
    if (actual != actual).any() or (expected != expected).any():
        return np.inf
    if metric == "ULP" and actual.dtype.kind == "f":
        bits = f"u{actual.itemsize}"
        actual, expected = (
            np.abs(x).view(bits).astype(np.int64) * np.where(x < 0, -1, 1)
            for x in (actual, expected)
        )
    return max(
        (abs(a - b) for a, b in zip(actual.tolist(), expected.tolist(), strict=True)), default=0
    )


def _parse_number(value):
    if isinstance(value, str) and re.fullmatch(r"-?\d+n", value):
        return int(value[:-1])
    return float(value) if isinstance(value, str) and _SPECIAL_FLOAT.fullmatch(value) else value


def _parse_argument(value, operands):
    if isinstance(value, list):
        return [_parse_argument(item, operands) for item in value]
    return operands[value] if isinstance(value, str) and value in operands else _parse_number(value)


def to_array(tensor):
    shape, dtype, data = (
        tensor["descriptor"]["shape"],
        tensor["descriptor"]["dataType"],
        tensor["data"],
    )
    with np.errstate(over="ignore"):
        if isinstance(data, list):
            return np.array([_parse_number(item) for item in data], dtype).reshape(shape)
        return np.full(shape, _parse_number(data), dtype)


def _expand_rank(builder, operand, rank):
    return builder.reshape(operand, [1] * (rank - len(operand.shape)) + list(operand.shape))
