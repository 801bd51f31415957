"""The conditions on the symbols under which the inferred sizes are correct."""

from collections.abc import Iterable, Sequence

from hal.ops.sizes import Size, compute_lower_bound, get_symbols, substitute_symbols


class UnresolvedError(Exception):
    """A rule cannot express its result, or the node is invalid for all values of the symbols."""


class Guards:
    """Collects each assumption that is not proved, to be checked at run time.

    An equality that has one of `unifiable_symbols` as one side also eliminates that symbol from
    later results, so that equal sizes have equal expressions.
    """

    def __init__(self, unifiable_symbols: Iterable[str] = ()) -> None:
        self.conditions: dict[Size, None] = {}
        """The ordered set of sizes that must not be negative."""
        self._unifiable_symbols = set(unifiable_symbols)
        self._replacements: dict[str, Size] = {}

    def resolve(self, size: Size) -> Size:
        """Return `size` without the eliminated symbols."""
        if isinstance(size, int) or not self._replacements:
            return size
        return substitute_symbols(size, self._replacements)

    def require_at_most(self, smaller: Size, larger: Size) -> None:
        """Assume `smaller <= larger`. Raises `UnresolvedError` if that is provably false."""
        difference = self.resolve(larger - smaller)
        if difference in self.conditions or compute_lower_bound(difference) >= 0:
            return
        if compute_lower_bound(-difference) > 0:
            raise UnresolvedError(f"{smaller} exceeds {larger}")
        self.conditions[difference] = None

    def require_equal(self, left: Size, right: Size) -> Size:
        """Assume `left == right`, and return the simpler of the two."""
        left, right = self.resolve(left), self.resolve(right)
        if left == right:
            return left
        self.require_at_most(left, right)
        self.require_at_most(right, left)
        for symbol, replacement in ((right, left), (left, right)):
            name, other_names = str(symbol), get_symbols(replacement)
            if name in self._unifiable_symbols and other_names <= self._unifiable_symbols - {name}:
                self._replacements = {
                    key: substitute_symbols(size, {name: replacement})
                    for key, size in self._replacements.items()
                } | {name: replacement}
                return replacement
        return min(left, right, key=lambda size: (not isinstance(size, int), len(str(size))))

    def require_equal_shapes(self, left: Sequence[Size], right: Sequence[Size]) -> None:
        """Assume that two shapes are equal."""
        for left_size, right_size in zip(left, right, strict=True):
            self.require_equal(left_size, right_size)

    def broadcast_shapes(self, *shapes: Sequence[Size]) -> list[Size]:
        """Return the broadcast shape, assuming that only the integer 1 is stretched."""
        result: list[Size] = [1] * max(map(len, shapes))
        for shape in shapes:
            for axis, size in enumerate(shape, -len(shape)):
                if self.resolve(result[axis]) == 1:
                    result[axis] = size
                elif self.resolve(size) != 1:
                    result[axis] = self.require_equal(result[axis], size)
        return result
