"""Resource limits that keep the cost of importing a file proportional to its size."""


class Budget:
    """A quota of `limit` units, such as bytes or nodes."""

    def __init__(self, limit: int, error_message: str) -> None:
        self._remaining = limit
        self._error_message = error_message

    def consume(self, amount: int) -> None:
        """Subtract `amount`, or raise `ValueError(error_message)` if less than that remains."""
        if amount > self._remaining:
            raise ValueError(self._error_message)
        self._remaining -= amount
