"""`hal run`."""

from pathlib import Path
from typing import Any

import click

from hal import text
from hal.cli import models
from hal.cli.compile_options import add_compile_options
from hal.cli.inputs import InputLoader, add_input_loader_options
from hal.cli.paths import INPUT_PATH, PATH, register_output
from hal.cli.printing import add_json_option, print_json
from hal.descriptors import Array, get_dtype_name
from hal.tools.array_files import flatten_values, get_array_format, to_builtin_dtype, write_arrays
from hal.tools.labels import Prediction, find_top_classes, read_labels
from hal.tools.progress import show_elapsed_time

_PREVIEW_VALUE_COUNT = 6


@click.command()
@models.add_model_argument
@add_input_loader_options
@click.option("--output", type=PATH, help="Write the outputs to this .npz, .npy or .json file.")
@click.option(
    "--labels",
    "labels_path",
    type=INPUT_PATH,
    help="Print the top classes with the names in this .txt or .json file.",
)
@click.option("--top", type=click.IntRange(1), default=5, help="Number of classes to print.")
@add_compile_options
@add_json_option
def run_command(
    model_path: Path,
    load_inputs: InputLoader,
    output: Path | None,
    labels_path: Path | None,
    top: int,
    options: dict[str, Any],
    as_json: bool,
) -> None:
    """Run a model file or a saved compiled model."""
    register_output(output, get_array_format(output) if output else None)
    labels = read_labels(labels_path) if labels_path else None
    with models.compile_model(model_path, options) as compiled:
        inputs = load_inputs(compiled.inputs)
        with show_elapsed_time(f"Running {model_path.name}"):
            results = compiled.run(inputs)
        backends = compiled.plan.backends
    arrays = flatten_values(results)
    if output:
        write_arrays(output, results)
    predictions = find_top_classes(results, compiled.outputs, labels, top) if labels else []
    if as_json:
        outputs = {
            name: {"dtype": get_dtype_name(array.dtype), "shape": array.shape}
            | ({} if output else {"values": to_builtin_dtype(array).tolist()})
            for name, array in arrays.items()
        }
        print_json({"backends": backends, "outputs": outputs, "top": predictions})
        return
    click.echo(f"Ran on {', '.join(backends) or 'no backend: the model has no computation'}")
    click.echo(
        text.format_table(["output", "type", "values"], map(_format_row, arrays, arrays.values()))
    )
    if predictions:
        click.echo("\n" + _format_predictions(predictions))


def _format_row(name: str, array: Array) -> list[str]:
    values = to_builtin_dtype(array.flat[:_PREVIEW_VALUE_COUNT]).tolist()
    texts = (f"{value:.4g}" if isinstance(value, float) else str(value) for value in values)
    preview = " ".join(texts) + (" ..." if array.size > _PREVIEW_VALUE_COUNT else "")
    return [name, f"{get_dtype_name(array.dtype)}{list(array.shape)}", preview]


def _format_predictions(predictions: list[Prediction]) -> str:
    """Return a table, without the column "row" if the batch has only one."""
    first_column = int(predictions[-1].row == 0)
    headers = "row", "label", "class", "score"
    rows = [(p.row, p.label, p.index, f"{p.score:.4g}")[first_column:] for p in predictions]
    return text.format_table(headers[first_column:], rows)
