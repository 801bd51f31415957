"""Renders a profile as an HTML page: timelines of the run and of each partition, and SRAM usage."""

from pathlib import Path

from hal.runtime.profiling import PartitionTime, Profile, format_counter
from hal.tools.pages import write_page


def write_profile_page(path: Path, model_name: str, profile: Profile) -> None:
    """Write a self-contained page.

    A node's counters `cycles` and `stall_cycles` shade its bar. `peak_sram_bytes` is charted
    against the partition's `sram_size_bytes`.
    """
    write_page(
        path,
        "tools/templates/profile.html",
        title=f"Profile of {model_name}",
        profile=profile,
        partitions=[
            (p, _get_time_axis_length(p), _get_sram_axis_length(p)) for p in profile.partitions
        ],
        format_counter=format_counter,
    )


def _get_time_axis_length(partition: PartitionTime) -> float:
    """Return the end time of the last node, in seconds on the backend's clock."""
    return max((node.start + node.seconds for node in partition.nodes), default=0) or 1e-9


def _get_sram_axis_length(partition: PartitionTime) -> float:
    """Return the height of the SRAM chart in bytes, or 0 if the backend has no SRAM counters."""
    peak = max((float(n.counters.get("peak_sram_bytes", 0)) for n in partition.nodes), default=0)
    capacity = float(partition.counters.get("sram_size_bytes", 0))
    return max(capacity, peak) if capacity < 4 * peak else peak  # Low usage must stay visible.
