"""Derives the values that move between partitions, for both the plan and the schedule."""

from collections.abc import Hashable, Iterable
from typing import TypeVar

Location = TypeVar("Location", bound=Hashable)


def route_values(
    partitions: Iterable[tuple[Location, Iterable[str], Iterable[str]]],
    output_names: Iterable[str],
    host: Location,
) -> list[list[tuple[str, Location, Location]]]:
    """Return the `(value name, source, target)` routes that precede each partition.

    `partitions` has the location, input names and output names of each partition, in execution
    order. A value that no partition produces starts at `host`, and a value moves to each location
    at most once. An additional last list moves `output_names` to `host`.
    """
    sources: dict[str, Location] = {}
    delivered: set[tuple[str, Location]] = set()
    routes = []
    for target, input_names, produced_names in (*partitions, (host, output_names, ())):
        names = [name for name in dict.fromkeys(input_names) if (name, target) not in delivered]
        delivered.update((name, target) for name in names)
        candidates = ((name, sources.get(name, host), target) for name in names)
        routes.append([route for route in candidates if route[1] != target])
        sources |= dict.fromkeys(produced_names, target)
    return routes
