"""Combines several click options into one argument of a command."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

Command = Callable[..., Any]
Decorator = Callable[[Command], Command]


def create_option_group(name: str, parse: Callable[..., Any], *options: Decorator) -> Decorator:
    """Return a decorator that adds `options`, and passes the result of `parse` as `name`.

    `parse` consumes the command's arguments that have the names of its parameters.
    """
    parameter_names = list(inspect.signature(parse).parameters)

    def decorate_command(command: Command) -> Command:
        @functools.wraps(command)
        def invoke_command(**arguments: Any) -> Any:
            value = parse(**{key: arguments.pop(key) for key in parameter_names})
            return command(**arguments, **{name: value})

        decorated: Command = invoke_command
        for add_option in reversed(options):
            decorated = add_option(decorated)
        return decorated

    return decorate_command
