"""Compares a random graph on the default plan with the unoptimized engine and `reference`."""

import warnings

import numpy as np

import hal
from tests.random_graphs.generator import generate_graph

ENGINES = {
    "default": {},
    "unoptimized": {"hints": {"cpu": {"optimize": False}}},
    "reference": {"backends": "reference"},
}
_NOISE_SEED_COUNT = 16


def run_graph(graph, **options):
    with (
        warnings.catch_warnings(action="ignore", category=hal.HalWarning),  # reference fallbacks
        hal.compile(graph.build_model(), cache=False, threads=1, **options) as compiled,
    ):
        outputs = compiled.run(graph.feeds)
    return [outputs[value.name] for value in graph.outputs]


def find_mismatch(seed):
    """Return a description of the first wrong output or error in graph `seed`, or None."""
    graph, results = generate_graph(seed), {}
    for engine, options in ENGINES.items():
        try:
            results[engine] = run_graph(graph, **options)
        except hal.HalError as error:
            results[engine] = error
    if errors := {name: each for name, each in results.items() if isinstance(each, Exception)}:
        return f"{', '.join(errors)} raised {next(iter(errors.values()))!r}"
    expected = results.pop("reference")
    relative = 5e-3 if graph.uses_float16 else 2e-5
    tolerances = [relative * max(1, np.abs(y.astype(float)).max(initial=0)) for y in expected]
    mismatch = _compare_results(results, expected, tolerances)
    # A rounding error can cross a quantization step or a tie. Measure how far that moves each
    # output, on `reference` with rounding noise in every value.
    spreads = [0.0] * len(expected)
    for noise_seed in range(_NOISE_SEED_COUNT):
        if mismatch is None:
            break
        noisy = run_graph(generate_graph(seed, noise_seed), **ENGINES["reference"])
        spreads = list(map(max, spreads, map(compute_distance, noisy, expected)))
        limits = [each + 2 * spread for each, spread in zip(tolerances, spreads, strict=True)]
        mismatch = _compare_results(results, expected, limits)
    return mismatch


def compute_distance(actual, expected):
    """Return the largest absolute difference, which is infinite for a one-sided NaN."""
    actual, expected = actual.astype(float), expected.astype(float)
    differs = (actual != expected) & ~(np.isnan(actual) & np.isnan(expected))
    return float(
        np.nan_to_num(np.abs(actual[differs] - expected[differs]), nan=np.inf).max(initial=0)
    )


def _compare_results(results, expected_outputs, tolerances):
    messages = []
    for engine, outputs in results.items():
        for actual, expected, tolerance in zip(outputs, expected_outputs, tolerances, strict=True):
            if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
                messages.append(
                    f"{engine} gives {actual.dtype}{actual.shape}, "
                    f"reference {expected.dtype}{expected.shape}"
                )
            elif (distance := compute_distance(actual, expected)) > tolerance:
                messages.append(
                    f"{engine} differs from reference by {distance:.3g} (tolerance {tolerance:.3g})"
                )
    return "; ".join(messages) or None
