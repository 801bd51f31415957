"""A compiled program, and its form on disk."""

from __future__ import annotations

from pathlib import Path

from pydantic import BaseModel

from hal_gpu.runtime import weights
from hal_gpu.target import pad_buffer_size

_PROGRAM = "program.json"


SerializedSize = int | str
"""An integer, or the serialized form of a size that depends on the model's dimensions."""


class Slot(BaseModel):
    """A buffer on the device."""

    byte_sizes: list[SerializedSize]
    """The unpadded sizes of the tensors that it holds, one at a time."""
    digest: str | None = None
    """The hash of a constant's content. Programs on one device share equal constants."""


class Dispatch(BaseModel):
    """One kernel's use of a shader. Binding 0 is the uniform `launch`, and the slots follow it."""

    shader: int
    reads: list[int]
    writes: list[int]
    is_selected: SerializedSize
    """0 where another schedule of the same kernel runs instead, and otherwise 1."""
    workgroups: SerializedSize
    work: SerializedSize
    """The estimated work of all workgroups, in the unit of `MAX_WORK_PER_SUBMIT`."""
    extent: SerializedSize
    """The outermost size. It is not in the source, so that other batch sizes share the shader."""
    words: list[SerializedSize]
    """The uniforms: dynamic sizes, and the constants in which similar layers differ."""
    kind: str
    nodes: list[str]
    floats: list[tuple[int, str, SerializedSize]] = []
    """The slot, type and element count of each floating-point result that it completes."""


class Program(BaseModel):
    """Everything needed to run a graph, except the constants' content."""

    slots: list[Slot]
    shaders: list[str]
    dispatches: list[Dispatch]
    inputs: list[int]
    outputs: list[int]
    output_shapes: list[list[SerializedSize]]
    guards: dict[str, str]
    """The serialized sizes that must not be negative, each with the assumption that it checks."""
    max_workgroups: int
    """The limit for one launch. Further launches run a dispatch's remaining workgroups."""
    error_buffer: int | None = None
    """The slot in which a kernel that reads an invalid index writes a 1-based message index."""
    error_messages: list[str] = []

    @property
    def constants(self) -> dict[str, int]:
        """The size of each constant, by its digest."""
        return {s.digest: pad_buffer_size(int(s.byte_sizes[0])) for s in self.slots if s.digest}

    def list_sizes(self) -> list[SerializedSize]:
        """Return the distinct sizes of all slots, dispatches and outputs."""
        sizes = [size for slot in self.slots for size in slot.byte_sizes]
        sizes += (size for shape in self.output_shapes for size in shape)
        for dispatch in self.dispatches:
            sizes += dispatch.is_selected, dispatch.workgroups, dispatch.work, dispatch.extent
            sizes += *dispatch.words, *(count for _, _, count in dispatch.floats)
        return list(dict.fromkeys(sizes))

    def save(self, directory: Path, contents: weights.Weights) -> None:
        """Write the program and its constants."""
        (directory / _PROGRAM).write_text(self.model_dump_json(), "utf-8")
        weights.save_weights(directory, self.constants, contents)

    @classmethod
    def load(cls, directory: Path) -> tuple[Program, weights.Weights]:
        """Read what `save` wrote."""
        program = cls.model_validate_json((directory / _PROGRAM).read_bytes())
        return program, weights.load_weights(directory, program.constants)
