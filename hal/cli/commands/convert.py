"""`hal convert`."""

from pathlib import Path

import click

import hal
from hal.cli import models
from hal.cli.paths import PATH, register_output
from hal.cli.printing import add_json_option, print_json, print_message
from hal.storage.output_paths import FileFormat
from hal.tools.progress import show_elapsed_time


@click.command()
@models.add_model_argument
@click.option("--output", type=PATH, required=True, help="The ONNX file to write.")
@add_json_option
def run_command(model_path: Path, output: Path, as_json: bool) -> None:
    """Convert a model, such as a TFLite one, to ONNX."""
    register_output(output, FileFormat.ONNX)
    with show_elapsed_time(f"Converting {model_path.name}"):
        model = models.load_model(model_path, {})
        models.register_weights_output(model, output)
        model.save(output)
    notes = _list_portability_notes(model)
    if as_json:
        descs = {"inputs": model.inputs, "outputs": model.outputs}
        print_json({"output": output, **descs, "state": model.interface.state, "notes": notes})
        return
    for note in notes:
        print_message(f"Note: {note}")
    click.echo(f"Wrote {output}")


def _list_portability_notes(model: hal.Model) -> list[str]:
    """Return what a user must know to run the converted `model` in another runtime."""
    from hal.graph import metadata_keys
    from hal.graph.traversal import iter_nodes
    from hal.graph.view import get_user_name

    nodes = list(iter_nodes(model.load_graph().graph))
    notes = [
        f"{get_user_name(n)}: {note}"
        for n in nodes
        if (note := n.metadata_props.get(metadata_keys.NOTE))
    ]
    if op_types := {f"{n.domain}.{n.op_type}" for n in nodes if n.domain.startswith("tflite")}:
        names = ", ".join(sorted(op_types))
        notes.append(f"these operators are not ONNX's, and need a plugin: {names}")
    if state := model.interface.state:
        pairs = ", ".join(f"{source} -> {target}" for source, target in state.items())
        notes.append(f"other runtimes must start these inputs at zero and feed them back: {pairs}")
    return notes
