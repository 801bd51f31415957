"""The `hal` command. Its subcommands are the modules of `hal.cli.commands`."""

import io
import pkgutil
import sys
import warnings
from importlib import import_module
from typing import Any

import click

from hal.cli import commands
from hal.cli.interrupts import INTERRUPTED_STATUS, report_interrupt
from hal.cli.printing import print_message
from hal.errors import BackendError, HalError, InputError
from hal.text import escape_control_characters
from hal.version import __version__


class _LazyGroup(click.Group):
    """Imports only the invoked command, and reports a user error without a traceback."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [module.name.replace("_", "-") for module in pkgutil.iter_modules(commands.__path__)]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        module = import_module(f"{commands.__name__}.{cmd_name.replace('-', '_')}")
        command: click.Command = module.run_command
        return command

    def invoke(self, ctx: click.Context) -> Any:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            try:
                return super().invoke(ctx)
            except KeyboardInterrupt:  # click would exit with 1, which means a failed check.
                report_interrupt()
                ctx.exit(INTERRUPTED_STATUS)
            except BrokenPipeError:
                raise
            except (HalError, OSError) as error:
                lines = list(map(escape_control_characters, str(error).splitlines()))
                is_run_error = isinstance(error, BackendError | InputError)
                if is_run_error and ctx.meta.get("has_random_inputs"):
                    lines.append("The inputs were random. Pass real ones with --input.")
                raise click.ClickException("\n".join(lines)) from error


def _show_warning(message: Warning | str, *args: Any, **kwargs: Any) -> None:
    print_message(f"Warning: {message}")


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="nnhal")
def main() -> None:
    """Run neural networks on whatever hardware is installed."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # A pipe on Windows cannot encode every name.
        sys.stdout.reconfigure(errors="backslashreplace")
