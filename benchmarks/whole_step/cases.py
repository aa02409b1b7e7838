"""A decode case, and its names."""

from typing import NamedTuple


class Case(NamedTuple):
    """Requests that decode together, with the model's usual context unless a long one is given."""

    requests: int
    long_context: int | None = None

    @property
    def key(self) -> str:
        """Its name in the results."""
        return f"{self.requests}@{self.long_context}" if self.long_context else str(self.requests)

    @property
    def title(self) -> str:
        """Its name in a table."""
        context = f" at {self.long_context:,}" if self.long_context else ""
        return f"Decode, {self.requests}{context}"
