"""The ways to divide a matrix product among threads."""

from dataclasses import dataclass

from hal_gpu.target import Target

STAGED_VECTORS = 4
"""The vectors of depth that a shared tiling stages at once."""
_MIN_SUBGROUP_SIZE = 32
"""The threads that most real GPUs run in lockstep. A smaller workgroup leaves the others idle."""


@dataclass(frozen=True)
class Tiling:
    """How a workgroup divides a block of a matrix product among its threads."""

    rows: int
    columns: int
    """With `rows`, the results that one thread holds in registers. A multiple of 4."""
    threads_m: int
    threads_n: int
    """With `threads_m`, the threads of a layer. If it is 1, they all read the same weights."""
    split_k: int = 1
    """The layers of a workgroup. Each sums part of the depth, so few results can fill a GPU."""
    shared: bool = False
    """Whether the threads stage both operands in workgroup memory."""

    @property
    def name(self) -> str:
        """Its value of the hint `tiling`."""
        shape = f"{self.rows}x{self.columns}-{self.threads_m}x{self.threads_n}"
        if self.split_k > 1:
            return f"split-{shape}x{self.split_k}"
        return f"{'shared' if self.shared else 'direct'}-{shape}"

    @property
    def block(self) -> tuple[int, int]:
        """The rows and columns of one workgroup."""
        return self.rows * self.threads_m, self.columns * self.threads_n

    @property
    def threads(self) -> int:
        """The size of a workgroup."""
        return self.threads_m * self.threads_n * self.split_k

    @property
    def shared_vectors(self) -> int:
        """The number of 4-element vectors that it needs in workgroup memory."""
        if self.split_k > 1:
            return self.threads * self.rows * self.columns // 4
        return sum(self.block) * STAGED_VECTORS if self.shared else 0

    def is_within_limits(self, target: Target, itemsize: int = 4) -> bool:
        """Return whether the adapter can run it on elements of `itemsize` bytes."""
        shared_bytes = 4 * itemsize * self.shared_vectors
        return self.threads <= target.threads and shared_bytes <= target.shared_bytes

    def is_candidate(self, target: Target) -> bool:
        """Return whether it is worth measuring. Barriers are slow on a software adapter."""
        return not self.shared_vectors if target.software else self.threads >= _MIN_SUBGROUP_SIZE


TILINGS = {
    tiling.name: tiling
    for tiling in (
        Tiling(4, 4, 8, 8),
        Tiling(1, 4, 1, 64),
        Tiling(8, 8, 8, 8),
        Tiling(4, 16, 8, 1),
        Tiling(7, 16, 8, 1),
        Tiling(8, 8, 8, 1),
        Tiling(4, 4, 16, 16, shared=True),
        Tiling(8, 8, 16, 8, shared=True),
        Tiling(1, 4, 1, 4, split_k=32),
        Tiling(4, 4, 4, 4, split_k=8),
    )
}
