"""`hal cache`."""

import click

from hal import text
from hal.artifacts.eviction import get_size_limit, list_cache_items, prune_cache
from hal.cli.printing import add_json_option, print_json
from hal.storage.record_store import RecordStore


@click.command()
@click.argument("action", type=click.Choice(["show", "clear"]), default="show")
@add_json_option
def run_command(action: str, as_json: bool) -> None:
    """Show the compile cache's directory and size, or clear it."""
    store, max_bytes = RecordStore(), get_size_limit()
    if action == "clear":
        prune_cache(store, 0)
    artifacts, records = (list_cache_items(store, area) for area in ("artifacts", "records"))
    total_bytes = sum(size for _, size, _ in artifacts + records)
    entry_count = sum(path.is_dir() for _, _, path in artifacts)
    if as_json:
        print_json(
            {
                "folder": store.directory,
                "entries": entry_count,
                "bytes": total_bytes,
                "limit": max_bytes,
            }
        )
    else:
        usage = f"{text.format_byte_size(total_bytes)} of {text.format_byte_size(max_bytes)}"
        click.echo(f"{store.directory}\n{entry_count} compiled models, {usage}")
