"""`hal bench`."""

from pathlib import Path
from typing import Any

import click

import hal
from hal import text
from hal.cli import models
from hal.cli.compile_options import add_compile_options
from hal.cli.inputs import InputLoader, add_input_loader_options
from hal.cli.printing import add_json_option, print_json
from hal.tools.benchmark import BenchmarkJob, BenchmarkResult, run_benchmark
from hal.tools.progress import show_elapsed_time, track_progress

_HEADERS = "backend", "ran on", "first result ms", "p50 ms", "p99 ms", "runs", "peak memory"


@click.command()
@models.add_model_argument
@add_input_loader_options
@click.option("--seconds", type=click.FloatRange(0), default=2.0, help="Duration per backend.")
@click.option("--runs", type=click.IntRange(1), help="Number of runs. Overrides --seconds.")
@add_compile_options
@add_json_option
def run_command(
    model_path: Path,
    load_inputs: InputLoader,
    seconds: float,
    runs: int | None,
    options: dict[str, Any],
    as_json: bool,
) -> None:
    """Compare backends on one model: first result, p50, p99 and peak memory.

    Each backend runs in a separate process, with those listed after it as its fallbacks.
    Without --backends, each installed backend runs with no fallback.
    """
    with show_elapsed_time(f"Reading {model_path.name}"):
        model = models.load_model(model_path, options)
        descs = models.get_input_descs(model, models.merge_saved_options(model_path, options))
        del model  # The worker processes load their own copies.
    job = BenchmarkJob(model_path, models.get_signature(), load_inputs(descs), seconds, runs)
    if requested_names := hal.Options.parse(options).backends:
        names = [hal.get_backend(name).name for name in requested_names]
        backend_lists = [names[start:] for start in range(len(names))]
    else:
        backend_lists = [[backend.name] for backend in hal.get_backends()]
    results = [
        run_benchmark(job, options | {"backends": backends})
        for backends in track_progress(backend_lists, "Timing backends")
    ]
    if as_json:
        print_json(results)
    else:
        click.echo(text.format_table(_HEADERS, [_format_row(r) for r in results if not r.error]))
        for result in results:
            if result.error:
                click.echo(
                    text.escape_control_characters(
                        f"{result.backend}: {result.error.splitlines()[0]}"
                    )
                )
    if all(result.error for result in results):
        raise hal.UnsupportedError("no backend ran the model; `hal explain` prints the reasons")


def _format_row(result: BenchmarkResult) -> list[object]:
    durations = result.first_result, result.p50, result.p99
    milliseconds = (f"{(seconds or 0) * 1e3:.3f}" for seconds in durations)
    ran_on = ", ".join(result.ran_on) + " (in software)" * result.simulated
    return [
        result.backend,
        ran_on,
        *milliseconds,
        result.runs,
        text.format_byte_size(result.peak_memory),
    ]
