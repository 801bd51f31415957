"""`hal quantize`."""

from pathlib import Path
from typing import Any

import click

from hal.cli import models
from hal.cli.inputs import add_image_options
from hal.cli.paths import PATH, register_inputs, register_output
from hal.cli.printing import add_json_option, print_json, print_message
from hal.storage.output_paths import FileFormat
from hal.tools.images import ImageOptions


@click.command()
@models.add_model_argument
@click.option(
    "--samples",
    type=PATH,
    required=True,
    help="A directory of representative inputs (.npz, .npy, .json or images), or one such file.",
)
@click.option("--output", type=PATH, help="The file to write. Default: NAME.int8.onnx.")
@click.option(
    "--max-error",
    type=float,
    help="Keep layers in float until the error is below this, such as 0.05.",
)
@click.option("--keep-float", multiple=True, metavar="TYPE,NODE", help="Keep these nodes in float.")
@click.option("--static", is_flag=True, help="Use only static scales, which lowers accuracy.")
@click.option("--calibration", type=click.Choice(["auto", "mse", "minmax"]), help="Default: auto.")
@click.option("--activations", type=click.Choice(["uint8", "int8"]), help="Default: uint8.")
@click.option("--weight-bits", type=click.IntRange(7, 8), help="Default: 7 on x86 without VNNI.")
@add_image_options
@add_json_option
def run_command(
    model_path: Path,
    samples: Path,
    output: Path | None,
    keep_float: tuple[str, ...],
    image_options: ImageOptions,
    as_json: bool,
    **options: Any,
) -> None:
    """Quantize a float model to 8 bits, and report the resulting error."""
    from hal.tools.quantize import quantize
    from hal.tools.quantize.samples import list_sample_files

    if output is None:
        output = Path(f"{model_path.stem}.int8.onnx")
        if output.exists():
            raise click.ClickException(f"{output} exists: pass it as --output to replace it")
    register_inputs(list_sample_files(samples.expanduser())[0])
    register_output(output, FileFormat.ONNX)
    float_model = models.load_model(model_path, {})
    models.register_weights_output(float_model, output)
    quantized = quantize(
        float_model,
        samples,
        keep_float=[name.strip() for names in keep_float for name in names.split(",")],
        **dict(image_options),
        **{name: value for name, value in options.items() if value is not None},
    )
    quantized.save(output)
    if as_json:
        print_json({"output": output, **dict(quantized.report)})
    else:
        click.echo(f"{quantized.report}\n")
        print_message(f"Wrote {output}")
