"""Pauses the garbage collector while a large graph is built or a driver is imported."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Disable collection in a block that creates many long-lived objects, to avoid rescans."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def skip_young_collection() -> Iterator[None]:
    """Pause collection, and then move all objects to the oldest generation without a scan.

    This is for imports, whose objects stay alive. `gc.unfreeze` would also release the objects that
    an application has frozen, so in that case collection is only paused.
    """
    with pause_garbage_collection():
        yield
        if not gc.get_freeze_count():
            gc.freeze()
            gc.unfreeze()
