"""The package's exceptions, and helpers that format their messages."""

from collections.abc import Iterable


class HalError(Exception):
    """The base of all errors that applications see."""


class ModelError(HalError):
    """A model or saved file cannot be read, or is not a valid graph."""


class InputError(HalError):
    """A value given to a model does not fit it."""


class OptionError(HalError):
    """An option, hint or backend name is unknown or has a bad value."""


class UnsupportedError(HalError):
    """No allowed backend runs some of a model's nodes."""


class BackendError(HalError):
    """A backend failed to compile or run what it had accepted."""


class DeviceLostError(BackendError):
    """A device or its driver stopped responding or was removed."""


class DeadlineError(HalError):
    """A run did not finish within its timeout."""


class DeclineError(Exception):
    """A lowering or an importer has no translation for a valid operator. The message says why.

    The code that started the translation catches it and reports the reason. It is not a `HalError`,
    because applications never see it.
    """


class HalWarning(UserWarning):
    """An operation succeeded with a fallback or another outcome that the caller may not expect."""


def format_names(names: Iterable[str], max_count: int = 8) -> str:
    """Join up to `max_count` names for a message, followed by a count of the others."""
    items = list(names)
    suffix = f" and {len(items) - max_count} more" if len(items) > max_count else ""
    return ", ".join(items[:max_count]) + suffix if items else "none"


def format_choices(unknown_name: object, known_names: Iterable[str]) -> str:
    """Format the end of a message about an unknown name: the closest match and all names."""
    from difflib import get_close_matches  # only errors need it

    names = list(known_names)
    close_matches = get_close_matches(str(unknown_name), names, n=1)
    prefix = f"did you mean {close_matches[0]!r}? Known" if close_matches else "known"
    return f"{prefix}: {format_names(names, 20)}"
