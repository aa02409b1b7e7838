"""The cases that are timed, and their names."""

from typing import NamedTuple

_SHORT_PREFILL_TOKENS = 512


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


class Prefill(NamedTuple):
    """One prompt, of which `tokens` are new and follow `cached` that are in the prefix cache."""

    tokens: int
    cached: int = 0

    @property
    def samples(self) -> int:
        """How often the clock times it. A short one is bound by the CPU, and varies most."""
        return 15 if self.tokens <= _SHORT_PREFILL_TOKENS else 3

    @property
    def key(self) -> str:
        """Its name in the results."""
        return f"{self.tokens}@{self.cached}" if self.cached else str(self.tokens)

    @property
    def title(self) -> str:
        """Its name in a table."""
        prefix = f" after {self.cached:,}" if self.cached else ""
        return f"Prefill, {self.tokens:,}{prefix}"


def prefills(*, tokens: int, short_tokens: int, prefix_tokens: int) -> list[Prefill]:
    """A model's prefills. A length of 0 leaves out the short one, or the one after a prefix."""
    short = [Prefill(short_tokens)] if short_tokens else []
    cached = [Prefill(tokens, cached=prefix_tokens)] if prefix_tokens else []
    return [Prefill(tokens), *short, *cached]
