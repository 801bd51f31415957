"""Shows the progress of long operations on stderr, if it is a terminal."""

import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")

_DELAY_SECONDS = 1.0
_REFRESH_INTERVAL_SECONDS = 0.5


def track_progress(items: Iterable[T], description: str, total: int | None = None) -> Iterable[T]:
    """Iterate over `items` with a progress bar."""
    if not sys.stderr.isatty():
        return items
    from tqdm import tqdm

    return tqdm(items, description, total, leave=False, delay=_DELAY_SECONDS)


@contextmanager
def show_elapsed_time(description: str) -> Iterator[None]:
    """Show a timer while the block runs, for an operation of unknown length."""
    done_event = threading.Event()

    def refresh_timer() -> None:
        if not done_event.wait(_DELAY_SECONDS):
            from tqdm import tqdm

            with tqdm(desc=description, bar_format="{desc} {elapsed}", leave=False) as bar:
                while not done_event.wait(_REFRESH_INTERVAL_SECONDS):
                    bar.refresh()

    thread = threading.Thread(target=refresh_timer if sys.stderr.isatty() else None, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done_event.set()
        thread.join()
